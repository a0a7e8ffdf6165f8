"""The tensors in a folder of safetensors files."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from lorgnette.checkpoints.checkpoint import read_json
from lorgnette.core.errors import CheckpointError

_FLOATS = ("F64", "F32", "F16", "BF16")


def weight_files(folder: Path) -> list[Path]:
    if (single := folder / "model.safetensors").is_file():
        return [single]
    if shards := read_json(folder / "model.safetensors.index.json").get("weight_map"):
        return [folder / name for name in sorted(set(shards.values()))]
    raise CheckpointError(
        "The checkpoint has no model.safetensors, nor an index of shards. If a download was cut short, run again "
        "online. Pickled .bin and .pt weights can run code and are never read: load them with transformers and call "
        "save_pretrained."
    )


class Tensors:
    """Reads one tensor at a time, so that loading needs little more memory than the loaded model."""

    def __init__(self, files: Iterable[Path]) -> None:
        self._files: dict[str, Any] = {}
        for path in files:
            try:
                file = safe_open(path, framework="pt", backend="pread")
            except (SafetensorError, OSError) as error:
                raise CheckpointError(f"{path.name} is missing, cut or damaged ({error}). Fetch it again.") from error
            for name in file.keys():  # noqa: SIM118 (not a dict)
                if self._files.setdefault(name, file) is not file:
                    raise CheckpointError(f"Tensor {name} is in two files. Save the checkpoint again.")

    @property
    def names(self) -> Iterable[str]:
        return self._files.keys()

    def read(self, name: str, shape: tuple[int, ...] | None = None) -> Tensor:
        if name not in self._files:
            raise CheckpointError(f"Tensor {name} is missing. Check that the weights belong to this config.json.")
        header = self._files[name].get_slice(name)
        if header.get_dtype() not in _FLOATS:
            raise CheckpointError(f"Tensor {name} is {header.get_dtype()}. Use the model's unquantized checkpoint.")
        if shape is not None and tuple(header.get_shape()) != shape:
            raise CheckpointError(
                f"Tensor {name} has shape {header.get_shape()}, but config.json implies {list(shape)}. "
                "Check that the weights belong to this config.json."
            )
        tensor: Tensor = self._files[name].get_tensor(name)
        return tensor
