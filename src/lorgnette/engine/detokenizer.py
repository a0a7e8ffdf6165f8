"""From tokens to text, one token at a time, watching for stop strings."""

from collections.abc import Sequence

from tokenizers import Tokenizer

from lorgnette.core.sampling import SamplingParams
from lorgnette.core.tokens import special_tokens

_UNFINISHED = "\ufffd"  # what the first bytes of a character decode to
_CHARACTER = 4  # the most bytes, hence tokens, in a character


class Detokenizer:
    """Decodes each token behind the few before it, which decide its leading space and may hold its first bytes."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        params: SamplingParams,
        prompt_ids: Sequence[int],
        markup_ids: frozenset[int],
    ) -> None:
        self._tokenizer = tokenizer
        self._params = params
        self._special = special_tokens(tokenizer)
        self._markup_ids = markup_ids
        self._stops = list(params.stop or ())
        self._reach = max(map(len, self._stops), default=1) - 1
        self._pieces: list[str] = []
        self._tail = ""  # the text's last `_reach` characters, where a stop string may have begun
        self._closed = False
        self._after_special = False

        self._context = [token for token in prompt_ids[-_CHARACTER:] if self._shown(token)]
        if _UNFINISHED in self._decode(self._context):
            self._context = []
        self._known = len(
            self._decode(self._context)
        )  # characters of the context that are accounted for
        self._pending: list[int] = []

    @property
    def text(self) -> str:
        """Only ever grows: until the end, it lacks whatever may yet turn out to be part of a stop string."""
        text = "".join(self._pieces)
        if not self._closed and not self._params.include_stop_str_in_output:
            for start in range(len(self._tail)):
                if any(stop.startswith(self._tail[start:]) for stop in self._stops):
                    return text + self._tail[:start]
        return text + self._tail

    def push(self, token: int, *, may_stop: bool = True) -> str | None:
        """Adds a token. If it completes a stop string, ends the text there and returns that string."""
        if not self._shown(token):
            return None
        piece = self._next_piece(token)
        if (
            token in self._special
            and self._after_special
            and not self._params.spaces_between_special_tokens
        ):
            piece = self._special[token]
        self._after_special = token in self._special

        recent = self._tail + piece
        found = [
            (start + len(stop), start, stop)
            for stop in (self._stops if may_stop else ())
            if (start := recent.find(stop, max(0, len(self._tail) - len(stop) + 1))) >= 0
        ]
        if found:
            end, start, stop = min(found)
            self._tail = recent[: end if self._params.include_stop_str_in_output else start]
            self._closed = True
            return stop
        settled = max(0, len(recent) - self._reach)
        self._pieces.append(recent[:settled])
        self._tail = recent[settled:]
        return None

    def close(self) -> None:
        """Releases what was held back. A character left unfinished becomes U+FFFD, as in a one-shot decode."""
        if not self._closed:
            self._tail += self._decode(self._context + self._pending)[self._known :]
            self._closed = True

    def _shown(self, token: int) -> bool:
        if token not in self._special:
            return (
                self._tokenizer.id_to_token(token) is not None
            )  # a head may be padded past the vocabulary
        skip = self._params.skip_special_tokens
        return token in self._markup_ids if skip is None else not skip

    def _next_piece(self, token: int) -> str:
        self._pending.append(token)
        text = self._decode(self._context + self._pending)
        unfinished = text.endswith(_UNFINISHED)
        if unfinished and len(self._pending) < 2 * _CHARACTER:
            return ""
        # In a long run of tokens that each end inside a character, all but the last character is settled.
        piece = text[self._known : len(text) - unfinished]
        self._context, self._pending = self._pending, []
        self._known = len(self._decode(self._context)) - unfinished
        return piece

    def _decode(self, tokens: list[int]) -> str:
        text: str = self._tokenizer.decode(tokens, skip_special_tokens=False)
        return text
