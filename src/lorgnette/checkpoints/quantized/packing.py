"""Takes apart codes that are packed into bytes or words, without a wide copy of the matrix."""

import torch
from torch import Tensor
from torch.nn import functional

from lorgnette.core.arithmetic import ceil_div

_WORD_BITS = 32
_LOW_NIBBLES = 0x0F0F


def num_words(num_codes: int, bits: int) -> int:
    """Returns how many int32 words hold that many codes."""
    return ceil_div(num_codes * bits, _WORD_BITS)


def unpack_rows(words: Tensor, bits: int, num_codes: int) -> Tensor:
    """Returns the first codes of each row, one in each byte.

    A row is one stream of bits, from the lowest bit of its first word on. A code may straddle two
    words.
    """
    stream = words.contiguous().flatten().view(torch.uint8).view(len(words), -1)
    if bits == 8:
        codes = stream
    elif bits == 4:
        codes = _split_low_first(stream)
    else:
        codes = _split_stream(stream, bits)
    return codes[:, :num_codes].contiguous()


def split_high_first(packed: Tensor) -> Tensor:
    """Returns the high and then the low four bits of each byte."""
    pairs = packed.to(torch.int16)
    pairs <<= 8
    pairs |= packed >> 4
    pairs &= _LOW_NIBBLES
    return pairs.view(torch.uint8)


def _split_low_first(packed: Tensor) -> Tensor:
    # Each byte is widened to two, and its high half moved into the second. Unlike writing to every
    # other byte of the result, these steps are vectorized.
    pairs = packed.to(torch.int16)
    pairs |= pairs << 4
    pairs &= _LOW_NIBBLES
    return pairs.view(torch.uint8)


def _split_stream(stream: Tensor, bits: int) -> Tensor:
    """Serves any width, because every run of `bits` bytes holds eight whole codes."""
    padding = -stream.shape[1] % bits
    runs = functional.pad(stream, (0, padding)).unflatten(1, (-1, bits))
    codes = torch.empty(*runs.shape[:2], 8, dtype=torch.uint8)
    for place in range(8):
        byte, shift = divmod(place * bits, 8)
        code = runs[..., byte] >> shift
        if shift + bits > 8:
            code |= runs[..., byte + 1] << (8 - shift)
        codes[..., place] = code
    codes &= (1 << bits) - 1
    return codes.flatten(1)
