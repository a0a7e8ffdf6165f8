"""Bounds what a backward pass keeps in memory, by computing a long example's layers twice."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

# What a trained layer keeps for the backward pass, as a multiple of its input. In granite-docling
# that is 19 for the decoder and 16 for the tower, and a wider MLP keeps more.
_KEPT_MULTIPLE = 24
_MOST_KEPT_BYTES = 4 << 30  # for the tower, and as much again for the decoder


def recompute_when_large(layers: Sequence[nn.Module]) -> None:
    """Where these layers would keep too much, each keeps its input alone and runs again later."""
    for layer in layers:
        layer.forward = partial(_run, layer.forward, len(layers))


def _run(
    forward: Callable[..., Any], layer_count: int, hidden_states: Tensor, *args: Any, **kwargs: Any
) -> Any:
    if _KEPT_MULTIPLE * layer_count * hidden_states.nbytes <= _MOST_KEPT_BYTES:
        return forward(hidden_states, *args, **kwargs)
    return checkpoint(forward, hidden_states, *args, use_reentrant=False, **kwargs)
