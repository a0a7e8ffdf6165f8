"""What the option `quantization` means for a checkpoint. docs/number-formats.md has the table."""

import logging

import torch

from lorgnette.checkpoints.dummy import DummyTensors
from lorgnette.checkpoints.tensors import Tensors
from lorgnette.core.engine_args import EngineArgs
from lorgnette.core.errors import InputError
from lorgnette.core.hashing import digest
from lorgnette.core.rounding import round_to_int4, round_to_nf4
from lorgnette.layers.quantization import Quantization
from lorgnette.lora.sites import Sites
from lorgnette.models.family import Family
from lorgnette.models.weights import list_sites
from lorgnette.ops.interface import NumberFormat, Ops

log = logging.getLogger(__name__)

# The values of the option that mean 8 bits, each with the format of the tower's layers.
_EIGHT_BIT_FORMATS = {
    "int8": NumberFormat.CAREFUL,
    "int8_balanced": NumberFormat.BALANCED,
    "int8_fast": NumberFormat.FAST,
}
_ROUNDINGS = {"int4": round_to_int4, "bitsandbytes": round_to_nf4}

# The towers that have passed the quality gate in the fast format, by their `tower_digest`. A model
# that was trained from one of these, with the tower frozen, has the same digest.
GATED_TOWERS = {
    "ibm-granite/granite-docling-258M": "c3b22d882a23155b",
}
_LAST_LAYER_OF_GATED_TOWERS = "model.vision_model.encoder.layers.11."
_DIGEST_HEX_DIGITS = 16


def check_quantization(family: Family, args: EngineArgs) -> None:
    """Refuses a value that does not suit the checkpoint. It needs no weights."""
    name = args.quantization
    scheme = family.scheme
    if name in ("auto", *_EIGHT_BIT_FORMATS):
        return
    if scheme is not None and name == scheme.method:
        return
    # Random weights are floats, whatever the config says, so they may be rounded.
    if scheme is not None and args.load_format != "dummy":
        raise InputError(
            f'quantization="{name}" does not suit {args.model}, whose config says that it is '
            f"already quantized with {scheme.method}. Leave the option out. If the weights are "
            'floats after all, pass hf_overrides={"quantization_config": None}.'
        )
    if name not in ("fp8", *_ROUNDINGS):
        raise InputError(
            f'quantization="{name}" is for a checkpoint that was saved so, but {args.model} is '
            'not quantized. Load such a checkpoint, or choose "int4" to round this one.'
        )


def choose_quantization(
    family: Family, args: EngineArgs, tensors: Tensors | DummyTensors
) -> Quantization:
    """`check_quantization` must have accepted the option."""
    name = args.quantization
    if name in _EIGHT_BIT_FORMATS:
        return Quantization(name, _EIGHT_BIT_FORMATS[name])

    default_name = _default_format(family, tensors)
    tower_format = _EIGHT_BIT_FORMATS[default_name]
    if tensors.scheme is not None:
        method = tensors.scheme.method
        return Quantization(method, tower_format, keeps_four_bits=True, embeds_from_head=True)
    if name in _ROUNDINGS:
        return Quantization(name, tower_format, rounding=_ROUNDINGS[name], embeds_from_head=True)
    return Quantization(default_name, tower_format)


def _default_format(family: Family, tensors: Tensors | DummyTensors) -> str:
    """One scale for a row is at the mercy of outliers, so only a gated tower gets "int8_fast"."""
    if family.placeholder is None:
        return "int8"
    if tower_digest(list_sites(family, tensors)) in GATED_TOWERS.values():
        return "int8_fast"
    return "int8_balanced"


def describe_quantization(quantization: Quantization, ops: Ops) -> str | None:
    """Returns words for the log, or None if the backend keeps all weights as floats."""
    if quantization.name in _EIGHT_BIT_FORMATS:
        return quantization.name if ops.has_eight_bits else None
    if ops.has_eight_bits and quantization.tower_format is not NumberFormat.CAREFUL:
        names = {number_format: name for name, number_format in _EIGHT_BIT_FORMATS.items()}
        return f"{quantization.name}, and {names[quantization.tower_format]} for the tower"
    return quantization.name


def log_quantization(
    family: Family, args: EngineArgs, tensors: Tensors | DummyTensors, ops: Ops
) -> None:
    """Says what the checkpoint holds, and where the option cannot have its usual effect."""
    name = args.quantization
    if tensors.scheme is not None:
        log.info("The checkpoint is %s.", tensors.scheme.description)
    elif family.scheme is not None and name not in _ROUNDINGS:
        log.warning(
            'Its config names %s, but its weights are floats. quantization="int4" rounds floats.',
            family.scheme.method,
        )

    if name in _ROUNDINGS and tensors.scheme is None and args.load_format != "dummy":
        log.warning("Rounding to 4 bits costs accuracy, and can ruin a small model's answers.")

    asks_for_fp8 = name == "fp8" and tensors.scheme is None
    if not ops.has_eight_bits and (asks_for_fp8 or name in _EIGHT_BIT_FORMATS):
        log.warning('This path has no 8-bit format, so quantization="%s" leaves floats.', name)
    elif asks_for_fp8:
        log.warning('There is no FP8 on a CPU, so quantization="fp8" gives 8-bit integers.')
    elif name in ("int8_balanced", "int8_fast") and family.placeholder is None:
        log.warning('This model has no tower, so quantization="%s" is the same as "int8".', name)


def tower_digest(sites: Sites) -> str:
    """Tells Idefics3 towers apart by the first row of each matrix in their twelfth layer."""
    samples = []
    for name, site in sorted(sites.by_name.items()):
        if name.startswith(_LAST_LAYER_OF_GATED_TOWERS) and site.kind == "linear":
            # Copies of a bfloat16 model in float16 and in float32 give the same halves as it does.
            first_row = site.read_weight()[0].to(torch.float16)
            samples.append(first_row.numpy().tobytes())
    return digest(*samples).hex()[:_DIGEST_HEX_DIGITS]
