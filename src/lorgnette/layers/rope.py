"""The frequencies of rotary position embeddings (rope)."""

import math

import torch
from torch import Tensor

from lorgnette.checkpoints.checkpoint import Json
from lorgnette.core.errors import CheckpointError

# Dynamic scaling begins only past max_position_embeddings, where no request goes, so for us it is
# the same as the default.
_ROPE_TYPES = ("default", "dynamic", "llama3")
_DEFAULT_THETA = 1e4


def rope_frequencies(config: Json, head_dim: int) -> Tensor:
    """Returns `inv_freq`: the radians per position for each pair of a head's channels."""
    parameters = config.get("rope_parameters") or {}
    rope = config.get("rope_scaling") or parameters
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    if rope_type not in _ROPE_TYPES or rope.get("partial_rotary_factor", 1) != 1:
        raise CheckpointError(
            f"Rotary settings {rope} are not supported. Use a model with plain or llama3 ones."
        )
    # Older configs have rope_theta at the top level, and `hf_overrides` may put it there too.
    theta = config.get("rope_theta") or (parameters | rope).get("rope_theta", _DEFAULT_THETA)
    exponents = torch.arange(0, head_dim, 2).float() / head_dim
    frequencies: Tensor = 1 / theta**exponents
    if rope_type == "llama3":
        return _llama3_scaled(frequencies, rope)
    return frequencies


def _llama3_scaled(frequencies: Tensor, rope: Json) -> Tensor:
    """Divides the low frequencies by `factor`, keeps the high ones, and blends those between."""
    cycles_in_context = frequencies * rope["original_max_position_embeddings"] / math.tau
    low = rope["low_freq_factor"]
    high = rope["high_freq_factor"]
    share_kept = ((cycles_in_context - low) / (high - low)).clamp(0, 1)
    return torch.lerp(frequencies / rope["factor"], frequencies, share_kept)
