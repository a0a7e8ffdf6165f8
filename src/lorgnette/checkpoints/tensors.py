"""The tensors in a folder of safetensors files."""

from collections.abc import Iterable, Sequence
from itertools import dropwhile
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor

from lorgnette.checkpoints.checkpoint import read_json
from lorgnette.checkpoints.names import Rename, our_names
from lorgnette.checkpoints.quantized.schemes import Scheme
from lorgnette.core.errors import CheckpointError

_FLOAT_DTYPES = ("F64", "F32", "F16", "BF16")


def weight_files(folder: Path) -> list[Path]:
    """Returns a model's one safetensors file, or the shards that its index lists."""
    single = folder / "model.safetensors"
    if single.is_file():
        return [single]
    weight_map = read_json(folder / "model.safetensors.index.json").get("weight_map")
    if weight_map:
        return [folder / name for name in sorted(set(weight_map.values()))]
    raise CheckpointError(
        "The checkpoint has no model.safetensors, nor an index of shards. If a download was cut "
        "short, run again online. Pickled .bin and .pt weights can run code and are never read: "
        "load them with transformers and call save_pretrained."
    )


def same_shape(first: Sequence[int], second: Sequence[int]) -> bool:
    """Compares shapes but for leading ones, since some layouts give a table a batch dimension."""
    return _without_leading_ones(first) == _without_leading_ones(second)


def _without_leading_ones(shape: Sequence[int]) -> list[int]:
    return list(dropwhile(lambda size: size == 1, shape))


class _Location(NamedTuple):
    """Where a tensor is stored. A fused tensor holds several of ours, as equal runs of its rows."""

    file: safe_open
    stored_name: str
    part: int
    num_parts: int


class Tensors:
    """Reads one tensor at a time, so that loading needs little more memory than the model."""

    def __init__(
        self, files: Iterable[Path], renames: Sequence[Rename] = (), scheme: Scheme | None = None
    ) -> None:
        self._scheme = scheme
        self._locations: dict[str, _Location] = {}
        for path in files:
            file = _open(path)
            for stored_name in file.keys():  # noqa: SIM118 (it is not a dict)
                names = our_names(stored_name, renames)
                for part, name in enumerate(names):
                    if name in self._locations:
                        raise CheckpointError(
                            f"Tensor {stored_name} is stored twice. Save the checkpoint again."
                        )
                    self._locations[name] = _Location(file, stored_name, part, len(names))

    @property
    def names(self) -> Iterable[str]:
        """Our names for all the tensors."""
        return self._locations.keys()

    def stored_name(self, name: str) -> str:
        """Returns what the files call a tensor, or `name` itself if they do not hold it."""
        if name not in self._locations:
            return name
        return self._locations[name].stored_name

    def check(self, name: str, shape: tuple[int, ...] | None = None) -> None:
        """Refuses a tensor that is missing, not of floats or not of `shape`. It reads no data."""
        if name not in self._locations:
            raise CheckpointError(
                f"Tensor {name} is missing. Check that the weights belong to this config.json."
            )
        location = self._locations[name]
        header = location.file.get_slice(location.stored_name)
        if header.get_dtype() not in _FLOAT_DTYPES:
            raise CheckpointError(
                f"Tensor {location.stored_name} is {header.get_dtype()}. "
                "Use the model's unquantized checkpoint."
            )
        if shape is None:
            return
        fused_shape = [shape[0] * location.num_parts, *shape[1:]]
        if not same_shape(header.get_shape(), fused_shape):
            raise CheckpointError(
                f"Tensor {location.stored_name} has shape {header.get_shape()}, but config.json "
                f"implies {fused_shape}. Check that the weights belong to this config.json."
            )

    def read(self, name: str, shape: tuple[int, ...] | None = None) -> Tensor:
        """Returns a tensor in its stored dtype, and in `shape` if that is given."""
        self.check(name, shape)
        location = self._locations[name]
        tensor: Tensor = location.file.get_tensor(location.stored_name)
        if shape is None:
            return tensor
        return tensor.view(location.num_parts, *shape)[location.part]


def _open(path: Path) -> safe_open:
    try:
        return safe_open(path, framework="pt", backend="pread")
    except (SafetensorError, OSError) as error:
        raise CheckpointError(
            f"{path.name} is missing, cut or damaged ({error}). Fetch it again."
        ) from error
