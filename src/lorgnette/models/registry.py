"""From a model's name to its family, and on to its weights."""

from collections.abc import Callable
from functools import partial

from lorgnette.checkpoints import hub
from lorgnette.checkpoints.checkpoint import Checkpoint, Json
from lorgnette.checkpoints.dummy import DummyTensors
from lorgnette.checkpoints.tensors import Tensors, weight_files
from lorgnette.core.engine_args import EngineArgs
from lorgnette.core.errors import CheckpointError
from lorgnette.layers.decoder import Decoder
from lorgnette.layers.loader import Loader
from lorgnette.layers.shard import Shard, check_parallel_sizes
from lorgnette.lora.sites import Sites
from lorgnette.models.family import Family, Model
from lorgnette.models.granite import Granite
from lorgnette.models.idefics3 import Idefics3
from lorgnette.models.internvl import InternVL
from lorgnette.models.lightonocr import LightOnOcr
from lorgnette.models.ovis import Ovis
from lorgnette.models.text import TextOnly
from lorgnette.ops.interface import Ops
from lorgnette.ops.reference import Reference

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
    if _is_quantized(checkpoint.config):
        raise CheckpointError(
            f"{args.model} is already quantized. Load the original; lorgnette quantizes it itself."
        )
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


def _is_quantized(config: Json) -> bool:
    """Tells whether a config has a `quantization_config`, at its top level or in a section."""
    sections = [value for value in config.values() if isinstance(value, dict)]
    return any(section.get("quantization_config") for section in [config, *sections])


def open_tensors(family: Family, *, dummy: bool = False) -> Callable[[], Tensors | DummyTensors]:
    """Fetches the weights. Returns a function that opens them, also in another process."""
    if dummy:
        return DummyTensors
    files = weight_files(family.checkpoint.fetch_weights())
    return partial(Tensors, files, family.renames)


def list_sites(family: Family, tensors: Tensors | DummyTensors | None = None) -> Sites:
    """Returns the sites of the whole model, reading only the headers of its tensors.

    It refuses a checkpoint with a missing, misshapen or leftover tensor.
    """
    if tensors is None:
        tensors = open_tensors(family)()
    sites = Sites(renames=family.renames, token_id=family.checkpoint.tokenizer.token_to_id)
    # Layers without weights never ask anything of their backend, so any will do.
    loader = Loader(tensors, Reference(), sites, with_weights=False)
    model = _build_model(family, loader, Shard(family.decoder), sites)
    loader.refuse_leftovers()
    return model.sites


def load_model(
    family: Family,
    ops: Ops,
    tensors: Tensors | DummyTensors | None = None,
    shard: Shard | None = None,
) -> Model:
    """Loads the whole model, or with `shard` the part of it that the first process holds."""
    if tensors is None:
        tensors = open_tensors(family)()
    if shard is None:
        shard = Shard(family.decoder)
    # Adapters are fitted to the whole model in this process, so it starts with every site. The
    # layers that it loads register theirs again, and those of other processes stay without owner.
    sites = list_sites(family, tensors)
    return _build_model(family, Loader(tensors, ops, sites), shard, sites)


def _build_model(family: Family, loader: Loader, shard: Shard, sites: Sites) -> Model:
    decoder = Decoder(loader, family.decoder_name, shard)
    vision = family.load_vision(loader)
    return Model(decoder, vision, sites)
