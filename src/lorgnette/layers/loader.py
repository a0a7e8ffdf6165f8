"""Hands a checkpoint's tensors to the layers, and notices any that no layer took."""

from torch import Tensor

from lorgnette.checkpoints.tensors import Tensors
from lorgnette.core.errors import CheckpointError
from lorgnette.ops.interface import Ops


class Loader:
    def __init__(self, tensors: Tensors, ops: Ops) -> None:
        self.ops = ops
        self._tensors = tensors
        # Older transformers saved the rotary frequencies, which follow from the config.
        self._left = {name for name in tensors.names if not name.endswith("rotary_emb.inv_freq")}

    def has(self, name: str) -> bool:
        return name in self._tensors.names

    def take(self, name: str, *shape: int) -> Tensor:
        self._left.discard(name)
        return self._tensors.read(name, shape)

    def finish(self) -> None:
        if left := sorted(self._left):
            more = f" and {len(left) - 5} more" if len(left) > 5 else ""
            raise CheckpointError(
                f"The model has no place for tensor {', '.join(left[:5])}{more}. "
                "Check that the weights belong to this config.json."
            )
