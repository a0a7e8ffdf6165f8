"""From the base64 of a file of `torch.save` or `numpy.save` to the one tensor that it holds.

`torch.load` is not used. Even with `weights_only`, it inflates compressed members, and lets a file
of a few bytes call constructors that allocate gigabytes. Here the file only describes a tensor, and
that tensor has no more values than the file holds.
"""

import io
import math
import pickle
import pickletools
import zipfile
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lorgnette.core import checks
from lorgnette.core.errors import InputError
from lorgnette.inputs.media.data_url import decode_data_url
from lorgnette.system.concurrency import CancellationToken

_MOST_DIMENSIONS = 4
_MOST_MEMBERS = 16  # torch.save writes seven for one tensor.
_LONGEST_PICKLE = 4096  # One tensor's has some 200 bytes.
_ZIP_START = b"PK\x03\x04"
_ZIP_DIRECTORY_ENTRY = b"PK\x01\x02"
_NUMPY_START = np.lib.format.MAGIC_PREFIX + b"\x01\x00"  # numpy writes version 1 for plain arrays.

# The integers are for `image_sizes`.
_TORCH_DTYPES = {
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "FloatStorage": torch.float32,
    "DoubleStorage": torch.float64,
    "IntStorage": torch.int32,
    "LongStorage": torch.int64,
}
_NUMPY_DTYPES = {
    "<f2": torch.float16,
    "<f4": torch.float32,
    "<f8": torch.float64,
    "<i4": torch.int32,
    "<i8": torch.int64,
}
# These write numbers, strings, tuples and calls. Among those left out are the ones for dicts and
# sets, which can take exponential time to hash a key, and LONG_BINPUT, whose index sizes a table.
_OPCODES = frozenset(
    {
        *("PROTO", "FRAME", "STOP", "MARK", "BINPUT", "BINGET", "MEMOIZE"),
        *("BININT", "BININT1", "BININT2", "LONG1", "NEWTRUE", "NEWFALSE"),
        *("BINUNICODE", "SHORT_BINUNICODE", "EMPTY_TUPLE", "TUPLE", "TUPLE1", "TUPLE2", "TUPLE3"),
        *("GLOBAL", "STACK_GLOBAL", "REDUCE", "BINPERSID"),
    }
)

_NOT_ONE_TENSOR = (
    "The file must hold one dense tensor of float16, bfloat16, float32 or float64, "
    "and nothing else. Save tensor.float().cpu()."
)


class _SavedStorage(NamedTuple):
    """What torch.save writes in place of a tensor's values."""

    kind: str
    dtype: torch.dtype
    key: str  # the name of the member that holds the values
    device: str
    length: int


class _SavedTensor(NamedTuple):
    """The arguments that torch.save writes for the function that would rebuild a tensor."""

    storage: _SavedStorage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    requires_grad: bool
    hooks: None


class _DescriptionReader(pickle.Unpickler):
    """It imports nothing. Each name that a tensor's pickle uses stands for plain data here."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in _TORCH_DTYPES:
            return _TORCH_DTYPES[name]
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return _SavedTensor
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda tensor, _requires_grad, _hooks: tensor
        if (module, name) == ("collections", "OrderedDict"):
            return lambda: None  # These are the tensor's hooks, which are always saved empty.
        raise InputError(_NOT_ONE_TENSOR)

    def persistent_load(self, fields: Any) -> _SavedStorage:
        return _SavedStorage(*fields)


def decode_tensor(text: str, cancellation: CancellationToken) -> Tensor:
    try:
        data = decode_data_url(f"data:;base64,{text}", cancellation)
    except (InputError, UnicodeEncodeError):
        cancellation.check()
        raise InputError(
            "The string is not valid base64 of at most 2 GiB. "
            "Give the base64 of what torch.save writes, with no prefix."
        ) from None

    try:
        if data.startswith(_ZIP_START):
            return _read_torch_file(data)
        if data.startswith(_NUMPY_START):
            return _read_numpy_file(data)
    except InputError:
        raise
    except Exception:  # zipfile, pickle, numpy and torch raise a dozen types between them.
        raise InputError("The tensor's file is damaged. Save and encode it again.") from None
    raise InputError(
        "The base64 holds no file of torch.save, in its default zip format, or of numpy.save. "
        "Encode such a file, not the tensor's bare bytes."
    )


def _read_torch_file(data: bytes) -> Tensor:
    # Opening an archive makes an object of each entry, whatever number the archive declares.
    if data.count(_ZIP_DIRECTORY_ENTRY) > _MOST_MEMBERS:
        raise InputError(_NOT_ONE_TENSOR)
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist()):
            raise InputError("The tensor's file is compressed. Send it as torch.save wrote it.")
        folder = archive.namelist()[0].partition("/")[0]
        byte_order = f"{folder}/byteorder"
        if byte_order in archive.namelist() and archive.read(byte_order) != b"little":
            raise InputError("The tensor's file is not little-endian. Save it on such a machine.")
        saved = _read_description(archive.read(f"{folder}/data.pkl"))
        values = archive.read(f"{folder}/data/{saved.storage.key}")
    storage = _storage(values, saved.storage.dtype, saved.shape)
    # torch refuses an offset or strides that reach outside the storage.
    return storage.as_strided(saved.shape, saved.strides, saved.offset)


def _read_description(pickled: bytes) -> _SavedTensor:
    if len(pickled) > _LONGEST_PICKLE:
        raise InputError(_NOT_ONE_TENSOR)
    if any(opcode.name not in _OPCODES for opcode, _, _ in pickletools.genops(pickled)):
        raise InputError(_NOT_ONE_TENSOR)
    saved = _DescriptionReader(io.BytesIO(pickled)).load()
    if not isinstance(saved, _SavedTensor) or not isinstance(saved.storage, _SavedStorage):
        raise InputError(_NOT_ONE_TENSOR)
    # Tuples that share their items are short in a pickle, but endless once they are printed. So
    # no field may reach a message, not even one of torch's, before its type is known.
    numbers = [saved.offset, *saved.shape, *saved.strides]
    is_plain = (
        isinstance(saved.storage.key, str)
        and isinstance(saved.storage.dtype, torch.dtype)
        and all(isinstance(number, int) and number >= 0 for number in numbers)
    )
    if not is_plain:
        raise InputError(_NOT_ONE_TENSOR)
    return saved


def _read_numpy_file(data: bytes) -> Tensor:
    file = io.BytesIO(data)
    np.lib.format.read_magic(file)
    shape, fortran_order, dtype = np.lib.format.read_array_header_1_0(file)
    if dtype.str not in _NUMPY_DTYPES:
        raise InputError(_NOT_ONE_TENSOR)
    storage = _storage(file.read(), _NUMPY_DTYPES[dtype.str], shape)
    if fortran_order:
        reversed_axes = list(reversed(range(len(shape))))
        return storage.view(shape[::-1]).permute(reversed_axes)
    return storage.view(shape)


def _storage(values: bytes, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    """Returns the values as a flat tensor, if there are enough of them to fill `shape`."""
    if len(shape) > _MOST_DIMENSIONS:
        raise InputError(
            f"The tensor has {len(shape)} dimensions. Give it the shape (rows, width)."
        )
    if any(length < 1 for length in shape):
        raise InputError("The tensor is empty. Give it the shape (rows, width).")
    needed = math.prod(shape)
    stored = len(values) // dtype.itemsize
    if needed > stored:
        raise InputError(
            f"The tensor's shape needs {checks.show(needed)} values, but its file holds {stored}. "
            "Save tensor.contiguous()."
        )
    return torch.frombuffer(bytearray(values), dtype=dtype)
