"""How many bits each of a model's weights is kept in. `models/quantization.py` chooses this."""

from dataclasses import dataclass

from lorgnette.core.rounding import Rounding
from lorgnette.ops.interface import NumberFormat


@dataclass(frozen=True)
class Quantization:
    name: str = "int8"  # as the option `quantization` would say it
    tower_format: NumberFormat = NumberFormat.CAREFUL  # of the tower's layers of floats
    # Whether a checkpoint's 4-bit weights stay so, rather than being treated as floats.
    keeps_four_bits: bool = False
    # This makes 4-bit weights of the floats in the decoder's layers.
    rounding: Rounding | None = None
    # Whether tokens are looked up in a tied head's matrix, so that no table of floats is kept. That
    # saves 1.8 GB of Gemma 2's 9B, but the embeddings then have only the head's precision.
    embeds_from_head: bool = False


DEFAULT_QUANTIZATION = Quantization()
