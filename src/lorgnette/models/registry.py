"""From a model's name to its family."""

from functools import partial

from lorgnette.checkpoints import hub
from lorgnette.checkpoints.checkpoint import Checkpoint
from lorgnette.core.engine_args import EngineArgs
from lorgnette.core.errors import CheckpointError
from lorgnette.layers.shard import check_parallel_sizes
from lorgnette.models.family import Family
from lorgnette.models.granite import Granite
from lorgnette.models.idefics3 import Idefics3
from lorgnette.models.internvl import InternVL
from lorgnette.models.lightonocr import LightOnOcr
from lorgnette.models.ovis import Ovis
from lorgnette.models.text import TextOnly

# The family of each name that config.json may list under `architectures`.
FAMILIES: dict[str, type[Family]] = {
    "Idefics3ForConditionalGeneration": Idefics3,
    "H2OVLChatModel": InternVL,
    "InternVLChatModel": InternVL,
    "InternVLForConditionalGeneration": InternVL,
    "Ovis": Ovis,
    "Ovis2ForConditionalGeneration": Ovis,
    "LightOnOCRForConditionalGeneration": LightOnOcr,
    "LightOnOcrForConditionalGeneration": LightOnOcr,
    "Mistral3ForConditionalGeneration": LightOnOcr,
    "Granite4VisionForConditionalGeneration": Granite,
    "LlamaForCausalLM": TextOnly,
    "MistralForCausalLM": TextOnly,
    "Qwen2ForCausalLM": TextOnly,
    "Qwen3ForCausalLM": TextOnly,
    "Gemma2ForCausalLM": TextOnly,
    "GraniteForCausalLM": TextOnly,
}


def open_family(args: EngineArgs) -> Family:
    """Reads a model's configs and refuses what cannot be served. It fetches no weights."""
    checkpoint = _open_checkpoint(args)
    family_class = _family_class(checkpoint)
    if checkpoint.read("adapter_config.json") and not family_class.ships_adapter:
        raise CheckpointError(
            f"{args.model} holds an adapter. Name its base model, and pass it as lora_request."
        )
    try:
        family = family_class(checkpoint)
    except KeyError as error:
        raise CheckpointError(
            f"The configuration of {args.model} lacks {error}. Add it with hf_overrides."
        ) from error
    check_parallel_sizes(family.decoder, args.tensor_parallel_size, args.pipeline_parallel_size)
    return family


def _open_checkpoint(args: EngineArgs) -> Checkpoint:
    locate = partial(hub.locate, cache=args.download_dir, token=args.hf_token)
    folder = locate(args.model, hub.SETTINGS, revision=args.revision)
    tokenizer_folder = folder
    if args.tokenizer not in (None, args.model) or args.tokenizer_revision:
        tokenizer = args.tokenizer or args.model
        tokenizer_folder = locate(tokenizer, hub.SETTINGS, revision=args.tokenizer_revision)
    fetch_weights = partial(locate, args.model, hub.WEIGHTS, revision=args.revision)
    return Checkpoint(args.model, folder, tokenizer_folder, fetch_weights, args.hf_overrides or {})


def _family_class(checkpoint: Checkpoint) -> type[Family]:
    architectures = checkpoint.config.get("architectures") or []
    for architecture in architectures:
        if architecture in FAMILIES:
            return FAMILIES[architecture]
    raise CheckpointError(
        f"{checkpoint.name} has architecture {', '.join(architectures) or 'none'}, which is not "
        "supported. Choose Idefics3, InternVL, H2OVL, Ovis1.6 or Ovis2 (not Ovis2.5), "
        "LightOnOCR 1 or 2 (not 3), Granite Vision 4, or one of their decoders."
    )
