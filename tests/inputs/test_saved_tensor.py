"""A tensor's file gives its tensor or a short refusal, and never runs code."""

import io
import os
import pickle
import random
import warnings
import zipfile

import numpy as np
import pytest
import torch

from lorgnette.core.errors import InputError
from lorgnette.inputs.media.saved_tensor import decode_tensor
from lorgnette.system.concurrency import CancellationToken
from payloads import as_base64, saved

ROWS = torch.arange(24.0).view(4, 6)


def decode(data):
    return decode_tensor(as_base64(data), CancellationToken())


def numpy_saved(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def members_of(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


def rezipped(changes, compression=zipfile.ZIP_STORED):
    """The file of ROWS, with some members changed or added."""
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", compression) as archive:
        for name, content in (members_of(saved(ROWS)) | changes).items():
            archive.writestr(f"archive/{name}", content)
    return file.getvalue()


def repickled(old, new):
    pickled = members_of(saved(ROWS))["data.pkl"]
    assert pickled.count(old) == 1
    return rezipped({"data.pkl": pickled.replace(old, new)})


def quantized():
    with warnings.catch_warnings(action="ignore"):  # torch has deprecated these tensors.
        return saved(torch.quantize_per_tensor(ROWS, 1.0, 0, torch.qint8))


class Call:
    def __init__(self, function, *arguments):
        self.call = (function, arguments)

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize(
    "tensor",
    [
        *(ROWS.to(dtype) for dtype in (torch.half, torch.bfloat16, torch.double, torch.long)),
        ROWS[None],
        ROWS.T,
        ROWS[1:, 2::2],
        ROWS.clone().requires_grad_(),
        torch.nn.Parameter(ROWS),
    ],
)
@pytest.mark.parametrize("protocol", [2, 5])
def test_a_file_of_torch_gives_its_tensor(tensor, protocol):
    decoded = decode(saved(tensor, pickle_protocol=protocol))
    assert decoded.dtype == tensor.dtype
    assert torch.equal(decoded, tensor)


def test_a_tensor_that_was_saved_on_a_gpu_needs_none():
    data = repickled(b"X\x03\x00\x00\x00cpu", b"X\x06\x00\x00\x00cuda:0")
    assert torch.equal(decode(data), ROWS)


@pytest.mark.parametrize("tensor", [ROWS, ROWS.half(), ROWS.T, ROWS.view(2, 3, 4).permute(2, 1, 0)])
def test_a_file_of_numpy_gives_its_tensor(tensor):
    assert torch.equal(decode(numpy_saved(tensor.numpy())), tensor)


def test_no_code_runs(tmp_path):
    call = Call(os.mkdir, str(tmp_path / "ran"))
    for data in (saved(call), pickle.dumps(call), numpy_saved(np.array([call]))):
        with pytest.raises(InputError):
            decode(data)
    assert not list(tmp_path.iterdir())


SHAPE = b"K\x04K\x06\x86"
STRIDES = b"K\x06K\x01\x86"
# Each step pairs a tuple with itself, so the last one would be printed as 2**60 items.
DOUBLING_TUPLES = b")" + b"q\xf0h\xf0\x86" * 60
BAD_FILES = {
    "nothing": (b"", "no file of torch.save"),
    "bare bytes": (ROWS.numpy().tobytes(), "bare bytes"),
    "old format": (saved(ROWS, _use_new_zipfile_serialization=False), "zip format"),
    "truncated": (saved(ROWS)[:-40], "damaged"),
    "compressed": (rezipped({}, zipfile.ZIP_DEFLATED), "compressed"),
    "many members": (rezipped({str(index): b"" for index in range(20)}), "one dense"),
    "big-endian": (rezipped({"byteorder": b"big"}), "little-endian"),
    "short storage": (rezipped({"data/0": bytes(8)}), "needs 24 values, but its file holds 2"),
    "stride 0": (saved(torch.zeros(1).expand(10**9, 96)), "needs 96000000000 values"),
    "strides past the end": (repickled(STRIDES, b"K\x07K\x01\x86"), "damaged"),
    "overflowing strides": (
        repickled(STRIDES, b"\x8a\x08" + b"\x55" * 8 + b"K\x01\x86"),
        "damaged",
    ),
    "negative shape": (repickled(SHAPE, b"J\xff\xff\xff\xffK\x06\x86"), "one dense"),
    "endless key": (repickled(b"X\x01\x00\x00\x000", DOUBLING_TUPLES), "one dense"),
    "huge memo": (rezipped({"data.pkl": b"\x80\x02)r\xff\xff\xff\x7f."}), "one dense"),
    "long pickle": (saved("a" * 5000), "one dense"),
    "allocation": (saved(Call(bytearray, 1 << 40)), "one dense"),
    "dict": (saved({"image_embeds": ROWS}), "one dense"),
    "tuple": (saved((ROWS, ROWS)), "one dense"),
    "sparse": (saved(ROWS.to_sparse()), "one dense"),
    "meta": (saved(ROWS.to("meta")), "one dense"),
    "quantized": (quantized(), "one dense"),
    "complex": (saved(ROWS.cfloat()), "one dense"),
    "bytes": (saved(ROWS.byte()), "one dense"),
    "empty": (saved(ROWS[:0]), "empty"),
    "dimensions": (saved(torch.zeros([1] * 50)), "50 dimensions"),
    "short numpy": (numpy_saved(ROWS.numpy())[:-4], "needs 24 values"),
    "big-endian numpy": (numpy_saved(ROWS.numpy().astype(">f4")), "one dense"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_is_refused_by_its_cause(name):
    data, words = BAD_FILES[name]
    with pytest.raises(InputError, match=words):
        decode(data)


@pytest.mark.parametrize("text", ["not base64!", "\ud800", "é", "data:;base64,AAAA"])
def test_other_text_is_refused(text):
    with pytest.raises(InputError, match="not valid base64"):
        decode_tensor(text, CancellationToken())


def test_a_changed_pickle_gives_a_short_refusal_or_no_more_values_than_are_stored():
    generator = random.Random(0)
    pickled = members_of(saved(ROWS))["data.pkl"]
    for _ in range(300):
        changed = bytearray(pickled)
        changed[generator.randrange(len(changed))] = generator.randrange(256)
        try:
            is_bounded = decode(rezipped({"data.pkl": bytes(changed)})).numel() <= ROWS.numel()
        except InputError as error:
            is_bounded = len(str(error)) < 300
        assert is_bounded
