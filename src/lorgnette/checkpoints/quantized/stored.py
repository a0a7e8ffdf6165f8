"""The tensors that the files hold for one quantized module."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from safetensors import safe_open
from torch import Tensor

from lorgnette.core.errors import CheckpointError

FLOAT_DTYPES = ("F64", "F32", "F16", "BF16")
FP8_DTYPES = ("F8_E4M3", "F8_E5M2")

Shape = tuple[int, ...]


@dataclass(frozen=True)
class StoredModule:
    """Its tensors go by their keys, which follow the module's name: `qweight` or `scales`, say."""

    name: str  # as in the files
    files: Mapping[str, safe_open]  # the file of each key

    def __contains__(self, key: str) -> bool:
        return key in self.files

    def dtype(self, key: str) -> str:
        return str(self._file(key).get_slice(f"{self.name}.{key}").get_dtype())

    def shape(self, key: str) -> Shape:
        return tuple(self._file(key).get_slice(f"{self.name}.{key}").get_shape())

    def check(self, key: str, dtypes: Sequence[str], *shapes: Shape) -> None:
        """Refuses a tensor that is missing, or has none of the dtypes, or none of the shapes."""
        if self.dtype(key) not in dtypes:
            raise self.mismatch(key, f"is {self.dtype(key)}", " or ".join(dtypes))
        if shapes and self.shape(key) not in shapes:
            raise self.misshapen(key, *shapes)

    def read(self, key: str) -> Tensor:
        tensor: Tensor = self._file(key).get_tensor(f"{self.name}.{key}")
        return tensor

    def read_finite(self, key: str) -> Tensor:
        """Returns scales in float32. One NaN among them would spread to every logit."""
        values = self.read(key).float()
        if not torch.isfinite(values).all():
            raise self.damaged(key, "holds a NaN or an infinite value")
        return values

    def read_eight_bits(self, key: str) -> Tensor:
        """Returns weights of 8 bits as they are stored. Those in FP8 can be NaN."""
        values = self.read(key)
        if values.is_floating_point():
            # Only 256 values exist, so each is looked at once, and no matrix of floats is made.
            present = values.view(torch.uint8).flatten().bincount().nonzero().to(torch.uint8)
            if not present.view(values.dtype).float().isfinite().all():
                raise self.damaged(key, "holds a NaN or an infinite value")
        return values

    def damaged(self, key: str, fault: str) -> CheckpointError:
        return CheckpointError(
            f"Tensor {self.name}.{key} {fault}. "
            "Fetch the checkpoint again, or quantize the model again."
        )

    def misshapen(self, key: str, *expected: Shape) -> CheckpointError:
        listing = " or ".join(str(list(shape)) for shape in dict.fromkeys(expected))
        return self.mismatch(key, f"has shape {list(self.shape(key))}", listing)

    def mismatch(self, key: str, found: str, expected: str) -> CheckpointError:
        return CheckpointError(
            f"Tensor {self.name}.{key} {found}, but the config implies {expected}. "
            "Check that the weights belong to this config.json and its quantization_config."
        )

    def _file(self, key: str) -> safe_open:
        if key not in self.files:
            raise self.damaged(key, "is missing")
        return self.files[key]
