"""From a model's name to its family, and on to its weights."""

from collections.abc import Callable
from functools import partial

from lorgnette.checkpoints import hub
from lorgnette.checkpoints.checkpoint import Checkpoint
from lorgnette.checkpoints.dummy import DummyTensors
from lorgnette.checkpoints.tensors import Tensors, weight_files
from lorgnette.core.errors import CheckpointError
from lorgnette.core.options import EngineArgs
from lorgnette.layers.decoder import Decoder
from lorgnette.layers.loader import Loader
from lorgnette.layers.shard import Shard
from lorgnette.lora.sites import Sites
from lorgnette.models.family import Family, Model
from lorgnette.models.granite import Granite
from lorgnette.models.idefics3 import Idefics3
from lorgnette.models.internvl import InternVL
from lorgnette.models.lightonocr import LightOnOcr
from lorgnette.models.ovis import Ovis
from lorgnette.models.text import Text
from lorgnette.ops.interface import Ops

FAMILIES: dict[str, type[Family]] = {
    "Idefics3ForConditionalGeneration": Idefics3,
    **dict.fromkeys(
        ["H2OVLChatModel", "InternVLChatModel", "InternVLForConditionalGeneration"], InternVL
    ),
    **dict.fromkeys(["Ovis", "Ovis2ForConditionalGeneration"], Ovis),
    **dict.fromkeys(
        [f"{name}ForConditionalGeneration" for name in ("LightOnOCR", "LightOnOcr", "Mistral3")],
        LightOnOcr,
    ),
    "Granite4VisionForConditionalGeneration": Granite,
    **dict.fromkeys(
        [
            f"{name}ForCausalLM"
            for name in ("Llama", "Mistral", "Qwen2", "Qwen3", "Gemma2", "Granite")
        ],
        Text,
    ),
}


def open_family(args: EngineArgs) -> Family:
    locate = partial(hub.locate, cache=args.download_dir, token=args.hf_token)
    folder = tokenizer_folder = locate(args.model, hub.SETTINGS, revision=args.revision)
    if args.tokenizer not in (None, args.model) or args.tokenizer_revision:
        tokenizer_folder = locate(
            args.tokenizer or args.model, hub.SETTINGS, revision=args.tokenizer_revision
        )
    weights = partial(locate, args.model, hub.WEIGHTS, revision=args.revision)
    checkpoint = Checkpoint(args.model, folder, tokenizer_folder, weights, args.hf_overrides or {})

    architectures = checkpoint.config.get("architectures") or []
    family = next((FAMILIES[name] for name in architectures if name in FAMILIES), None)
    if family is None:
        raise CheckpointError(
            f"{args.model} has architecture {', '.join(architectures) or 'none'}, which is not supported. "
            "Choose Idefics3, InternVL, H2OVL, Ovis1.6 or Ovis2 (not Ovis2.5), LightOnOCR 1 or 2 (not 3), "
            "Granite Vision 4, or one of their decoders."
        )
    config = checkpoint.config
    if any(
        part.get("quantization_config")
        for part in (config, *config.values())
        if isinstance(part, dict)
    ):
        raise CheckpointError(
            f"{args.model} is already quantized. Load the original; lorgnette quantizes it itself."
        )
    if checkpoint.read("adapter_config.json") and not family.ships_adapter:
        raise CheckpointError(
            f"{args.model} holds an adapter. Name its base model, and pass it as lora_request."
        )
    try:
        opened = family(checkpoint)
    except KeyError as error:
        raise CheckpointError(
            f"The configuration of {args.model} lacks {error}. Add it with hf_overrides."
        ) from error
    Shard(
        opened.decoder, args.tensor_parallel_size, args.pipeline_parallel_size
    )  # refuses sizes that do not fit
    return opened


def open_tensors(family: Family, *, dummy: bool = False) -> Callable[[], Tensors | DummyTensors]:
    """Fetches the weights. The result opens them, also in another process."""
    if dummy:
        return DummyTensors
    return partial(Tensors, weight_files(family.checkpoint.fetch_weights()), family.spellings)


def load_model(
    family: Family,
    ops: Ops,
    tensors: Tensors | DummyTensors | None = None,
    shard: Shard | None = None,
) -> Model:
    sites = Sites(spellings=family.spellings, token_id=family.checkpoint.tokenizer.token_to_id)
    loader = Loader(tensors or open_tensors(family)(), ops, sites)
    decoder = Decoder(loader, family.decoder_name, shard or Shard(family.decoder))
    vision = family.load_vision(loader)
    loader.finish()
    return Model(decoder, vision, sites)
