"""From tokens to text, one token at a time, watching for stop strings."""

from collections.abc import Sequence

from tokenizers import Tokenizer

from lorgnette.core.sampling import SamplingParams
from lorgnette.core.tokens import special_tokens
from lorgnette.engine.stopping import StopStrings

_UNFINISHED = "\ufffd"  # what the first bytes of a character decode to
_MAX_CHARACTER_TOKENS = 4  # A character has at most four bytes, and so at most four tokens.
# Tokens that each end inside a character could go on for ever, so text waits only for this many.
_MAX_PENDING_TOKENS = 2 * _MAX_CHARACTER_TOKENS


class Detokenizer:
    """Decodes each token together with the few before it, which are its context.

    They decide whether it has a leading space, and may hold the first bytes of its character.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        params: SamplingParams,
        prompt_ids: Sequence[int],
        markup_ids: frozenset[int],
        stop_strings: StopStrings,
    ) -> None:
        self._tokenizer = tokenizer
        self._params = params
        self._special_tokens = special_tokens(tokenizer)
        self._markup_ids = markup_ids
        self._stop_strings = stop_strings
        # The text is the pieces and then the tail. A stop string can only have begun in the tail.
        self._pieces: list[str] = []
        self._tail = ""
        self._closed = False
        self._previous_was_special = False

        last_prompt_ids = prompt_ids[-_MAX_CHARACTER_TOKENS:]
        self._context = [token for token in last_prompt_ids if self._is_shown(token)]
        if _UNFINISHED in self._decode(self._context):
            self._context = []
        # How many characters of the decoded context belong to earlier text.
        self._context_length = len(self._decode(self._context))
        self._pending: list[int] = []  # the tokens after the context, which have given no text yet

    @property
    def text(self) -> str:
        """The text so far. It only grows, since it lacks what may yet become a stop string."""
        if self._closed or self._params.include_stop_str_in_output:
            return "".join(self._pieces) + self._tail
        if self._tail:
            # A character that is safe stays safe, so no later call has to look at it again.
            self._settle(self._stop_strings.num_safe_characters(self._tail))
        return "".join(self._pieces)

    def push(self, token: int, *, may_stop: bool = True) -> str | None:
        """Adds a token. If it completes a stop string, ends the text and returns that string."""
        if not self._is_shown(token):
            return None
        piece = self._next_piece(token)
        is_special = token in self._special_tokens
        follows_special = is_special and self._previous_was_special
        if follows_special and not self._params.spaces_between_special_tokens:
            piece = self._special_tokens[token]
        self._previous_was_special = is_special

        if not self._params.stop:
            self._pieces.append(piece)
            return None
        num_searched = len(self._tail)
        self._tail += piece
        match = self._stop_strings.first_match(self._tail, num_searched) if may_stop else None
        if match is not None:
            end = match.end if self._params.include_stop_str_in_output else match.start
            self._tail = self._tail[:end]
            self._closed = True
            return match.string
        self._settle(max(0, len(self._tail) - self._stop_strings.max_prefix_length))
        return None

    def close(self) -> None:
        """Releases what was held back. An unfinished character becomes U+FFFD, as in `decode`."""
        if not self._closed:
            self._tail += self._decode(self._context + self._pending)[self._context_length :]
            self._closed = True

    def _settle(self, length: int) -> None:
        """Moves that many characters from the start of the tail to the pieces."""
        if length:
            self._pieces.append(self._tail[:length])
            self._tail = self._tail[length:]

    def _is_shown(self, token: int) -> bool:
        if token not in self._special_tokens:
            # A model's head may be padded past its tokenizer's vocabulary.
            return self._tokenizer.id_to_token(token) is not None
        if self._params.skip_special_tokens is None:
            return token in self._markup_ids
        return not self._params.skip_special_tokens

    def _next_piece(self, token: int) -> str:
        self._pending.append(token)
        text = self._decode(self._context + self._pending)
        num_unfinished = 0
        if text.endswith(_UNFINISHED):
            if len(self._pending) < _MAX_PENDING_TOKENS:
                return ""
            num_unfinished = 1  # All characters before the last one are complete.
        piece = text[self._context_length : len(text) - num_unfinished]
        self._context = self._pending
        self._pending = []
        self._context_length = len(self._decode(self._context)) - num_unfinished
        return piece

    def _decode(self, token_ids: list[int]) -> str:
        text: str = self._tokenizer.decode(token_ids, skip_special_tokens=False)
        return text
