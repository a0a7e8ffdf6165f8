"""The tensors in a folder of safetensors files."""

from collections.abc import Iterable, Sequence
from itertools import dropwhile
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor

from lorgnette.checkpoints.checkpoint import read_json
from lorgnette.checkpoints.names import Respelling, respell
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


def same_shape(a: Sequence[int], b: Sequence[int]) -> bool:
    """Layouts differ in whether they give a table a leading batch dimension."""
    return list(dropwhile(lambda n: n == 1, a)) == list(dropwhile(lambda n: n == 1, b))


class _Place(NamedTuple):
    file: Any
    name: str
    part: int  # of a fused tensor's equal runs of rows
    parts: int


class Tensors:
    """Reads one tensor at a time, so that loading needs little more memory than the loaded model."""

    def __init__(self, files: Iterable[Path], spellings: Sequence[Respelling] = ()) -> None:
        self._places: dict[str, _Place] = {}
        for path in files:
            try:
                file = safe_open(path, framework="pt", backend="pread")
            except (SafetensorError, OSError) as error:
                raise CheckpointError(
                    f"{path.name} is missing, cut or damaged ({error}). Fetch it again."
                ) from error
            for stored in file.keys():  # noqa: SIM118 (not a dict)
                for part, name in enumerate(names := respell(stored, spellings)):
                    if name in self._places:
                        raise CheckpointError(
                            f"Tensor {stored} is stored twice. Save the checkpoint again."
                        )
                    self._places[name] = _Place(file, stored, part, len(names))

    @property
    def names(self) -> Iterable[str]:
        return self._places.keys()

    def stored_name(self, name: str) -> str:
        return self._places[name].name if name in self._places else name

    def read(self, name: str, shape: tuple[int, ...] | None = None) -> Tensor:
        if name not in self._places:
            raise CheckpointError(
                f"Tensor {name} is missing. Check that the weights belong to this config.json."
            )
        file, stored, part, parts = self._places[name]
        header = file.get_slice(stored)
        if header.get_dtype() not in _FLOATS:
            raise CheckpointError(
                f"Tensor {stored} is {header.get_dtype()}. Use the model's unquantized checkpoint."
            )
        if shape is not None and not same_shape(
            header.get_shape(), whole := [shape[0] * parts, *shape[1:]]
        ):
            raise CheckpointError(
                f"Tensor {stored} has shape {header.get_shape()}, but config.json implies {whole}. "
                "Check that the weights belong to this config.json."
            )
        tensor: Tensor = file.get_tensor(stored)
        return tensor if shape is None else tensor.view(parts, *shape)[part]
