"""Guesses one answer's next tokens.

There are two sources of guesses: a text that the answer is expected to follow, and a lookup of the
newest n-gram among the earlier tokens. After every real token, each source learns whether it would
have been right. That costs the model nothing, so a useless source soon stops being drafted.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from lorgnette.engine.drafts import doctags
from lorgnette.engine.drafts.expected_text import Cursor, ExpectedText
from lorgnette.engine.drafts.vocabulary import DraftVocabulary

_INDEXED_PROMPT_TOKENS = 2048  # Only the end of a long prompt is indexed, which bounds the cost.
_AVERAGED_GUESSES = 16  # A success rate follows about this many of the latest guesses.

_Ngram = tuple[int, ...]
# The source of a guess and the strength of its reasons. Each has a success rate of its own.
_Evidence = Hashable


@dataclass
class _SuccessRate:
    """A moving average, whose starting value counts as one guess."""

    value: float = 0.25
    num_guesses: int = 1

    def update(self, was_right: bool) -> None:
        outcome = 1.0 if was_right else 0.0
        self.value += (outcome - self.value) / (self.num_guesses + 1)
        if self.num_guesses < _AVERAGED_GUESSES:
            self.num_guesses += 1


class Drafter:
    def __init__(
        self,
        vocabulary: DraftVocabulary,
        prompt_ids: Sequence[int],
        expected_text: str,
        min_ngram_size: int,
        max_ngram_size: int,
    ) -> None:
        self.answer: list[int] = []
        self._vocabulary = vocabulary
        self._rates: defaultdict[_Evidence, _SuccessRate] = defaultdict(_SuccessRate)
        self._expected = ExpectedText(expected_text, vocabulary)
        self._cursor = self._expected.start

        sizes = {min(max_ngram_size, max(min_ngram_size, size)) for size in doctags.NGRAM_SIZES}
        self._ngram_sizes = sorted(sizes, reverse=True)
        self._token_after: dict[_Ngram, int] = {}  # what followed each n-gram most recently
        self._context: _Ngram = ()  # the newest tokens, as many as the longest n-gram has
        for token in prompt_ids[-_INDEXED_PROMPT_TOKENS:]:
            self._index(token)

    def draft(self, limit: int, min_chance: float) -> list[int]:
        """Returns up to `limit` tokens whose chance of all being right reaches `min_chance`."""
        drafts: list[int] = []
        context = self._context
        cursor = self._cursor
        chance = 1.0
        while len(drafts) < limit:
            guesses = self._guesses(context, cursor)
            if not guesses:
                break
            rated = [(self._rates[evidence].value, token) for evidence, token in guesses.items()]
            rate, token = max(rated)
            chance *= rate
            if chance < min_chance:
                break
            drafts.append(token)
            context = self._extend(context, token)
            cursor = self._expected.advance(cursor, self.answer, drafts)
        return drafts

    def accept(self, token: int) -> None:
        """Takes the answer's real next token."""
        for evidence, guess in self._guesses(self._context, self._cursor).items():
            self._rates[evidence].update(guess == token)
        self._cursor = self._expected.advance(self._cursor, self.answer, [token])
        self.answer.append(token)
        self._index(token)

    def _guesses(self, context: _Ngram, cursor: Cursor) -> dict[_Evidence, int]:
        """Returns each source's guess at the next token, if it has one."""
        guesses: dict[_Evidence, int] = {}
        if cursor.next_tokens:
            guesses["expected text", cursor.trust, cursor.at_word_start] = cursor.next_tokens[0]
        context_size = len(context)
        for size in self._ngram_sizes:  # The longest n-gram that has occurred before decides.
            if size > context_size:
                continue
            token = self._token_after.get(context[-size:])
            if token is not None:
                guesses["n-gram", size, self._vocabulary.token_class(token)] = token
                break
        return guesses

    def _extend(self, context: _Ngram, token: int) -> _Ngram:
        extended = (*context, self._vocabulary.ngram_token(token))
        return extended[-self._ngram_sizes[0] :]

    def _index(self, token: int) -> None:
        for size in self._ngram_sizes:
            self._token_after[self._context[-size:]] = token
        self._context = self._extend(self._context, token)
