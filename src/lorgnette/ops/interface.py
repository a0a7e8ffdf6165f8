"""What a layer may ask of a backend. `reference.py` defines each result; other backends are tested against it.

Activations are float32 matrices on the backend's device, with a row per token. Weights are prepared once, from the
CPU's memory, into handles that only their backend reads. An op takes a list of handles and `slots`, an int32 index into
that list for each row; a list of one needs none.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import Enum
from typing import Any, Literal

import torch
from torch import Tensor

from lorgnette.core.batch import BlockTables
from lorgnette.core.errors import InputError

Activation = Literal["none", "silu", "gelu", "gelu_tanh", "soft_cap"]
Handle = Any


class NumberFormat(Enum):
    """How a backend that quantizes rounds a layer. docs/performance.md describes both formats."""

    CAREFUL = "careful"  # a scale for every 64 inputs
    FAST = "fast"  # one scale for a row, and attention in integers


class Ops(ABC):
    description: str
    device = torch.device("cpu")
    gpu = False  # whether work should come in large pieces, and logits stay where they are
    captures = 4  # worth keeping at once

    @abstractmethod
    def matrix(
        self,
        parts: Sequence[Tensor],
        *,
        gated: bool = False,
        number_format: NumberFormat = NumberFormat.CAREFUL,
    ) -> Handle:
        """Stacks (outputs, inputs) weights. The outputs of a `gated` one are gates, then as many values."""

    @abstractmethod
    def projection(
        self,
        matrix: Handle,
        low_rank: tuple[Tensor, Tensor] | None = None,
        scale: Tensor | None = None,
        bias: Tensor | None = None,
    ) -> Handle:
        """The map `scale * (matrix @ x + up @ down @ x) + bias`, where `low_rank` is (down, up)."""

    @abstractmethod
    def norm_weights(
        self, weight: Tensor, bias: Tensor | None, eps: float, *, centred: bool
    ) -> Handle:
        """A LayerNorm if `centred`, else an RMSNorm."""

    @abstractmethod
    def kv_cache(self, blocks: int, kv_heads: int, dim: int) -> Handle:
        """One layer's keys and values. A CPU commits the memory as blocks are first written."""

    @abstractmethod
    def kv_bytes(self, kv_heads: int, dim: int) -> int:
        """For one token in one layer."""

    @abstractmethod
    def linear(
        self,
        x: Tensor,
        projections: Sequence[Handle],
        slots: Tensor | None = None,
        *,
        norms: Sequence[Handle] = (),
        activation: Activation = "none",
        cap: float = 0.0,
        residual: Tensor | None = None,
    ) -> Tensor:
        """`residual + activation(projection(norm(x)))`. In a gated matrix, activated gates multiply the values."""

    @abstractmethod
    def norm(
        self,
        x: Tensor,
        norms: Sequence[Handle],
        slots: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        """`residual + norm(x)`."""

    @abstractmethod
    def rotate(
        self,
        x: Tensor,
        cos: Tensor,
        sin: Tensor,
        norms: Sequence[Handle] = (),
        slots: Tensor | None = None,
    ) -> None:
        """In place: norms each head, then turns its channels i and i + dim/2 by the row's angle i."""

    @abstractmethod
    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        dim: int,
        scale: float,
        *,
        segments: int = 1,
        number_format: NumberFormat = NumberFormat.CAREFUL,
    ) -> Tensor:
        """Unmasked, within each of `segments` equal runs of rows. `dim` is the head size."""

    @abstractmethod
    def paged_attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cache: Handle,
        block_tables: BlockTables,
        scale: float,
        cap: float,
        window: int,
    ) -> Tensor:
        """Stores k and v, then attends causally. Scores are soft-capped, and keys limited to a window, unless 0."""

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Explains a device that is too small for the weights."""
        try:
            yield
        except torch.OutOfMemoryError:
            raise InputError(
                "The weights do not fit on the GPU. Free it of other programs, or split the model with "
                "tensor_parallel_size or pipeline_parallel_size."
            ) from None

    def spare_bytes(self, share: float) -> int | None:
        """What this backend may still allocate before it fills that share of a GPU. None without one."""
        return None

    def captured_rows(self, rows: int) -> int:
        """The size of the capture that serves a step of this many rows."""
        return rows

    def capture(self, compute: Callable[[], Tensor]) -> Callable[[int], Tensor]:
        """`compute`, cheaper to repeat. Its tensors must stay where they are, and it may run at once.

        It may use only these ops and views, and on a GPU whatever else a graph can hold. Each call says how many of
        the rows matter. Its result is valid until the next replay of any capture.
        """
        return lambda _: compute()

    def uncaptured(self, action: Callable[[], object]) -> None:
        """Runs `action`. Inside a GPU's capture it is instead left for each replay to call at this point."""
        action()
