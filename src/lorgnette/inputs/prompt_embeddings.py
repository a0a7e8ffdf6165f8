"""Text that arrives as embeddings, which is vLLM's `prompt_embeds`."""

import re
from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray

from lorgnette.core import checks
from lorgnette.core.errors import InputError
from lorgnette.inputs.media.saved_tensor import decode_tensor
from lorgnette.layers.decoder_config import DecoderConfig
from lorgnette.system.concurrency import CancellationToken

Rows = NDArray[np.float32]

# A mark stands in a message's text for a part's embeddings, and passes through the chat template.
# Its ends are lone surrogates, which checked input never holds.
MARKS = re.compile("\ud801(\\d+)\ud802")
_PARAM = "prompt_embeds"


class EmbeddingsMark(str):
    """Its type tells that lorgnette wrote it."""


def is_embeddings_part(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") == _PARAM


class MarkedEmbeddings:
    """Collects the unread embeddings of one conversation. A mark holds an index of `given`."""

    def __init__(self) -> None:
        self.given: list[object] = []

    def mark(self, part: Mapping[str, object]) -> EmbeddingsMark:
        self.given.append(part.get("data"))
        return EmbeddingsMark(f"\ud801{len(self.given) - 1}\ud802")


def read_rows(
    given: object, decoder: DecoderConfig, max_rows: int, cancellation: CancellationToken
) -> Rows:
    """Takes what transformers takes as `inputs_embeds`, and returns what the first layer reads."""
    tensor = decode_tensor(given, cancellation) if isinstance(given, str) else given
    if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided or tensor.is_meta:
        raise InputError(
            "prompt_embeds must be a dense tensor, or the base64 of what torch.save writes for "
            f"one, got {checks.show(given)}.",
            _PARAM,
        )
    if tensor.ndim == 3 and len(tensor) == 1:
        tensor = tensor[0]
    has_shape = tensor.ndim == 2 and len(tensor) > 0 and tensor.shape[1] == decoder.hidden_size
    if not has_shape or not tensor.is_floating_point():
        raise InputError(
            f"prompt_embeds must be floats of shape (tokens, {decoder.hidden_size}), got "
            f"{tensor.dtype} of {tuple(tensor.shape)}. Make them for this model.",
            _PARAM,
        )
    if len(tensor) > max_rows:
        raise InputError(
            "This model's maximum context length is exceeded by prompt_embeds. Give fewer rows.",
            _PARAM,
        )
    # A small file could otherwise describe a large view, which the copy below would fill.
    if isinstance(given, str) and tensor.nbytes > tensor.untyped_storage().nbytes():
        raise InputError("prompt_embeds repeats its values. Save it with .contiguous().", _PARAM)
    rows = tensor.detach().to("cpu", torch.float32) * decoder.input_embeddings_multiplier
    if not rows.isfinite().all():
        raise InputError("prompt_embeds holds NaN or infinity. Make it again, in float32.", _PARAM)
    return rows.contiguous().numpy()
