"""Takes adapters' tokenizers to the engine process once, rather than with every request.

A tokenizer is megabytes of JSON, and slow to parse. So the engine process keeps a few in numbered
slots. The parent alone decides what each slot holds, and its messages arrive in order.
"""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, replace

from tokenizers import Tokenizer

from lorgnette.core.request import Request


@dataclass(frozen=True)
class SlottedRequest:
    """A request whose tokenizer has been taken out."""

    request: Request
    slot: int
    tokenizer: Tokenizer | None  # what the slot holds from now on, or None if it stays as it is


class TokenizerSender:
    def __init__(self, send: Callable[[object], None], num_slots: int) -> None:
        self._send = send
        self._num_slots = num_slots
        self._slots: OrderedDict[Tokenizer, int] = OrderedDict()  # the least recently used first

    def send(self, request: Request) -> None:
        tokenizer = request.vocabulary.tokenizer if request.vocabulary else None
        if tokenizer is None:
            self._send(request)
            return
        stripped = _with_tokenizer(request, None)
        if tokenizer in self._slots:
            self._slots.move_to_end(tokenizer)
            self._send(SlottedRequest(stripped, self._slots[tokenizer], None))
            return

        is_full = len(self._slots) == self._num_slots
        slot = next(iter(self._slots.values())) if is_full else len(self._slots)
        # Sending comes first, because if it fails, the engine's slots stay as they were.
        self._send(SlottedRequest(stripped, slot, tokenizer))
        if is_full:
            self._slots.popitem(last=False)
        self._slots[tokenizer] = slot


class TokenizerReceiver:
    def __init__(self) -> None:
        self._tokenizers: dict[int, Tokenizer] = {}

    def restore(self, message: SlottedRequest) -> Request:
        if message.tokenizer is not None:
            self._tokenizers[message.slot] = message.tokenizer
        return _with_tokenizer(message.request, self._tokenizers[message.slot])


def _with_tokenizer(request: Request, tokenizer: Tokenizer | None) -> Request:
    if request.vocabulary is None:
        return request
    return replace(request, vocabulary=replace(request.vocabulary, tokenizer=tokenizer))
