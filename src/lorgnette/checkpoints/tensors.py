"""The tensors in a folder of safetensors files."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import dropwhile
from pathlib import Path
from typing import NamedTuple, cast

from safetensors import SafetensorError, safe_open
from torch import Tensor

from lorgnette.checkpoints.checkpoint import read_json
from lorgnette.checkpoints.names import Rename, our_names
from lorgnette.checkpoints.quantized.modules import (
    PACKED_KEYS,
    QuantizedModule,
    gather_modules,
    is_filler_bias,
)
from lorgnette.checkpoints.quantized.schemes import Scheme
from lorgnette.checkpoints.quantized.stored import FLOAT_DTYPES
from lorgnette.checkpoints.quantized.unpacked import Unpacked, dequantize
from lorgnette.core.errors import CheckpointError
from lorgnette.core.four_bit import FourBitWeight


def weight_files(folder: Path) -> list[Path]:
    """Returns a model's one safetensors file, or the shards that its index lists."""
    for stem in _weight_file_stems(folder):
        single = folder / f"{stem}.safetensors"
        if single.is_file():
            return [single]
        weight_map = read_json(folder / f"{stem}.safetensors.index.json").get("weight_map")
        if weight_map:
            return [folder / name for name in sorted(set(weight_map.values()))]
    raise CheckpointError(
        "The checkpoint has no model.safetensors, nor an index of shards. If a download was cut "
        "short, run again online. Pickled .bin and .pt weights can run code and are never read: "
        "load them with transformers and call save_pretrained."
    )


def _weight_file_stems(folder: Path) -> Iterator[str]:
    yield "model"
    # AutoGPTQ names its file after its settings, unless it is given a name.
    gptq = read_json(folder / "quantize_config.json")
    if gptq.get("model_file_base_name"):
        yield Path(str(gptq["model_file_base_name"])).name
    if "bits" in gptq:
        yield Path(f"gptq_model-{gptq['bits']}bit-{gptq.get('group_size')}g").name


def same_shape(first: Sequence[int], second: Sequence[int]) -> bool:
    """Compares shapes but for leading ones, since some layouts give a table a batch dimension."""
    return _without_leading_ones(first) == _without_leading_ones(second)


def _without_leading_ones(shape: Sequence[int]) -> list[int]:
    return list(dropwhile(lambda size: size == 1, shape))


class _Location(NamedTuple):
    """Where a tensor is stored. A fused tensor holds several of ours, as equal runs of its rows."""

    source: safe_open | QuantizedModule
    stored_name: str
    part: int
    num_parts: int

    def matrix_shape(self, shape: tuple[int, ...]) -> tuple[int, int]:
        """Returns the outputs and inputs of the quantized matrix that has a part of `shape`."""
        while len(shape) > 2 and shape[0] == 1:
            shape = shape[1:]
        return shape[0] * self.num_parts, math.prod(shape[1:])


class Tensors:
    """Reads one tensor at a time, so that loading needs little more memory than the model.

    With a `scheme`, all the tensors of a quantized module `X` appear as one, named `X.weight`.
    """

    def __init__(
        self, files: Iterable[Path], renames: Sequence[Rename] = (), scheme: Scheme | None = None
    ) -> None:
        file_of_tensor = _open_all(files)
        sources: Mapping[str, safe_open | QuantizedModule] = file_of_tensor
        if scheme is not None:
            sources = gather_modules(file_of_tensor, scheme)
        # A model that was merged into floats often keeps the config of its quantized base.
        is_quantized = any(isinstance(source, QuantizedModule) for source in sources.values())
        self.scheme = scheme if is_quantized else None

        self._locations: dict[str, _Location] = {}
        for stored_name, source in sources.items():
            names = our_names(stored_name, renames)
            for part, name in enumerate(names):
                if name in self._locations:
                    raise _stored_twice(stored_name)
                self._locations[name] = _Location(source, stored_name, part, len(names))

        # A filler is not listed, so that it is no leftover. A model that has the bias can read it.
        self._listed = {
            name: location
            for name, location in self._locations.items()
            if not is_filler_bias(location.stored_name, sources)
        }

    @property
    def names(self) -> Iterable[str]:
        """Our names for all the tensors."""
        return self._listed.keys()

    def stored_name(self, name: str) -> str:
        """Returns what the files call a tensor, or `name` itself if they do not hold it."""
        if name not in self._locations:
            return name
        return self._locations[name].stored_name

    def check(self, name: str, shape: tuple[int, ...] | None = None) -> None:
        """Refuses a tensor that is missing, or has a wrong dtype or shape. It reads no data."""
        location = self._locate(name)
        if isinstance(location.source, QuantizedModule):
            if shape is not None:
                location.source.check(location.matrix_shape(shape))
            return

        header = location.source.get_slice(location.stored_name)
        if header.get_dtype() not in FLOAT_DTYPES:
            raise CheckpointError(
                f"Tensor {location.stored_name} is {header.get_dtype()}, and no config says how "
                "to read that. Use the config.json that was saved with it, or unquantized weights."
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
        """Returns a tensor in its stored dtype, and in `shape` if that is given.

        A quantized weight comes in float32. It needs `shape`, which packed words do not tell.
        """
        self.check(name, shape)
        location = self._locations[name]
        if isinstance(location.source, QuantizedModule):
            if shape is None:
                raise TypeError(f"{name} is quantized, so it cannot be read without its shape.")
            return dequantize(_unpack_part(location.source, location, shape)).view(shape)

        tensor: Tensor = location.source.get_tensor(location.stored_name)
        if shape is None:
            return tensor
        return tensor.view(location.num_parts, *shape)[location.part]

    def read_four_bit(self, name: str, shape: tuple[int, ...]) -> FourBitWeight | None:
        """Returns a matrix's own codes if they have 4 bits or fewer, or else reads nothing."""
        self.check(name, shape)
        location = self._locations[name]
        module = location.source
        if not isinstance(module, QuantizedModule):
            return None
        if module.check(location.matrix_shape(shape)) > 4:
            return None
        return cast(FourBitWeight, _unpack_part(module, location, shape))

    def _locate(self, name: str) -> _Location:
        if name in self._locations:
            return self._locations[name]
        for key in PACKED_KEYS:
            packed = self._locations.get(name.removesuffix("weight") + key)
            if packed is not None:
                raise CheckpointError(
                    f"Tensor {packed.stored_name} is packed, and no quantization_config says how "
                    "to read it. Use the config.json that was saved with it."
                )
        raise CheckpointError(
            f"Tensor {name} is missing. Check that the weights belong to this config.json."
        )


def _unpack_part(module: QuantizedModule, location: _Location, shape: tuple[int, ...]) -> Unpacked:
    outputs, inputs = location.matrix_shape(shape)
    rows = outputs // location.num_parts
    start = location.part * rows
    return module.unpack((outputs, inputs))[start : start + rows, :]


def _open_all(paths: Iterable[Path]) -> dict[str, safe_open]:
    """Returns the file of each tensor. A quantized module's tensors may lie in several."""
    file_of_tensor: dict[str, safe_open] = {}
    for path in paths:
        file = _open(path)
        for stored_name in file.keys():  # noqa: SIM118 (it is not a dict)
            if stored_name in file_of_tensor:
                raise _stored_twice(stored_name)
            file_of_tensor[stored_name] = file
    return file_of_tensor


def _stored_twice(stored_name: str) -> CheckpointError:
    return CheckpointError(f"Tensor {stored_name} is stored twice. Save the checkpoint again.")


def _open(path: Path) -> safe_open:
    try:
        return safe_open(path, framework="pt", backend="pread")
    except (SafetensorError, OSError) as error:
        raise CheckpointError(
            f"{path.name} is missing, cut or damaged ({error}). Fetch it again."
        ) from error
