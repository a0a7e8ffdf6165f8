"""From a model's name to its family, and on to its weights."""

from dataclasses import replace
from functools import partial

from lorgnette.checkpoints import hub
from lorgnette.checkpoints.checkpoint import Checkpoint
from lorgnette.checkpoints.tensors import Tensors, weight_files
from lorgnette.core.errors import CheckpointError
from lorgnette.core.options import EngineArgs
from lorgnette.layers.loader import Loader
from lorgnette.lora.sites import Sites
from lorgnette.models.family import Family, Model
from lorgnette.models.idefics3 import Idefics3
from lorgnette.models.text import Text
from lorgnette.ops.interface import Ops

FAMILIES: dict[str, type[Family]] = {"Idefics3ForConditionalGeneration": Idefics3, "LlamaForCausalLM": Text}


def open_family(args: EngineArgs) -> Family:
    locate = partial(hub.locate, cache=args.download_dir, token=args.hf_token)
    folder = tokenizer_folder = locate(args.model, hub.SETTINGS, revision=args.revision)
    if args.tokenizer not in (None, args.model) or args.tokenizer_revision:
        tokenizer_folder = locate(args.tokenizer or args.model, hub.SETTINGS, revision=args.tokenizer_revision)
    weights = partial(locate, args.model, hub.WEIGHTS, revision=args.revision)
    checkpoint = Checkpoint(args.model, folder, tokenizer_folder, weights, args.hf_overrides or {})

    architectures = checkpoint.config.get("architectures") or []
    family = next((FAMILIES[name] for name in architectures if name in FAMILIES), None)
    if family is None:
        raise CheckpointError(
            f"{args.model} has architecture {', '.join(architectures) or 'none'}, which is not supported. "
            f"Choose a model of {', '.join(FAMILIES)}."
        )
    if checkpoint.config.get("quantization_config"):
        raise CheckpointError(f"{args.model} is already quantized. Load the original; lorgnette quantizes it itself.")
    if checkpoint.read("adapter_config.json"):
        raise CheckpointError(f"{args.model} holds an adapter. Name its base model, and pass it as lora_request.")
    try:
        return family(checkpoint)
    except KeyError as error:
        raise CheckpointError(f"The configuration of {args.model} lacks {error}. Add it with hf_overrides.") from error


def load_model(family: Family, ops: Ops) -> Model:
    sites = Sites(spellings=family.spellings, token_id=family.checkpoint.tokenizer.token_to_id)
    loader = Loader(Tensors(weight_files(family.checkpoint.fetch_weights())), ops, sites)
    model = family.load(loader)
    loader.finish()
    return replace(model, sites=sites)
