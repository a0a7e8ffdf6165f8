"""Guesses at an answer's next tokens, which the model then checks in one step.

Two sources guess: a text that the answer is expected to follow, and the tokens so far. After every real token, each
learns whether it would have been right. That costs the model nothing, so a useless source soon stops being drafted.
"""

import re
from array import array
from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

from tokenizers import Tokenizer

_ORDERS = (20, 12, 8, 4, 2, 1)  # 4, 8 and 12 tell the four numbers of a DocTags box apart
_NUMBER = -1  # stands for any in a context: what follows a number seldom depends on its value
_INDEXED = 2048  # of a prompt's last tokens
_MEMORY = 16  # guesses over which a success rate is averaged
_TAG = re.compile(r"<[^<>\s]*>")
_OPEN_TAG = re.compile(r"<[^<>\s]{0,12}$")
_WORD = re.compile(r"\s{0,80}\S{1,40}")
_MATCHES = (20, 10, 5, 3)  # characters that place the answer in the expected text


@dataclass(frozen=True)
class _Place:
    """In the expected text."""

    tokens: tuple[int, ...]  # the rest of a word; empty if there is no telling
    end: int  # of that word
    trust: int  # 0 to 4: how well the answer has matched up to here
    fresh: bool = True  # whether the word is still whole


class Vocabulary:
    """What the drafters of all requests share."""

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self.decode: Callable[[list[int]], str] = partial(
            tokenizer.decode, skip_special_tokens=False
        )
        self.kind = lru_cache(None)(
            lambda token: _NUMBER if (tokenizer.id_to_token(token) or "").isdecimal() else token
        )
        self.group = lru_cache(None)(self._group)
        self.encode = lru_cache(1 << 14)(
            lambda word: tuple(
                token
                for token in tokenizer.encode(word, add_special_tokens=False).ids
                if token < size
            )
        )

    def _group(self, token: int) -> int | None:
        """Guesses are scored together: all numbers, all words, but each piece of markup by itself."""
        return (
            self.kind(token)
            if re.fullmatch(r"\d+|loc|_|[<>].*", self.decode([token]), re.DOTALL)
            else None
        )


@lru_cache(4)  # for the other choices and prompts of a request
def _without_spaces(text: str) -> tuple[str, "array[int]"]:
    """Also the offset in `text` past each character that remains."""
    return "".join(text.split()), array("I", (match.end() for match in re.finditer(r"\S", text)))


class Drafter:
    def __init__(
        self,
        vocabulary: Vocabulary,
        prompt: Sequence[int],
        expected: str,
        shortest: int,
        longest: int,
    ) -> None:
        """`shortest` and `longest` bound the contexts that are looked up among the tokens so far."""
        self._vocabulary, self._expected = vocabulary, expected
        self._orders = sorted(
            {min(longest, max(shortest, order)) for order in _ORDERS}, reverse=True
        )
        self._letters, self._offsets = _without_spaces(expected)
        self._follower: dict[tuple[int, ...], int] = {}
        self._rates: dict[Hashable, tuple[float, int]] = {}
        self._answer: list[int] = []
        self._context: tuple[int, ...] = ()
        for token in prompt[-_INDEXED:]:
            self._remember(token)
        self._place = self._word_at(0, 0)

    def draft(self, most: int, threshold: float) -> list[int]:
        """As many tokens as will all be right with a chance above `threshold`."""
        drafts: list[int] = []
        context, place, chance = self._context, self._place, 1.0
        while len(drafts) < most:
            guesses = (
                (self._rate(source), token) for source, token in self._guesses(context, place)
            )
            rate, token = max(guesses, default=(0.0, 0))
            if (chance := chance * rate) < threshold:
                break
            drafts.append(token)
            context, place = self._extended(context, token), self._moved(place, token, drafts)
        return drafts

    def accept(self, token: int) -> None:
        """Takes the answer's real next token."""
        for source, guess in self._guesses(self._context, self._place):
            rate, count = self._rates.get(source, (0.25, 1))
            self._rates[source] = (
                rate + ((guess == token) - rate) / (count + 1),
                min(_MEMORY, count + 1),
            )
        self._place = self._moved(self._place, token, [token])
        self._answer.append(token)
        self._remember(token)

    def _rate(self, source: Hashable) -> float:
        return self._rates.get(source, (0.25, 1))[0]

    def _guesses(self, context: tuple[int, ...], place: _Place) -> Iterator[tuple[Hashable, int]]:
        """Each with the kind of evidence behind it."""
        if place.tokens:
            yield (place.trust, place.fresh), place.tokens[0]
        for order in self._orders:
            if (
                len(context) >= order
                and (token := self._follower.get(context[-order:])) is not None
            ):
                yield (order, self._vocabulary.group(token), "so far"), token
                break

    def _extended(self, context: tuple[int, ...], token: int) -> tuple[int, ...]:
        return (*context, self._vocabulary.kind(token))[-self._orders[0] :]

    def _remember(self, token: int) -> None:
        for order in self._orders:
            self._follower[self._context[-order:]] = token
        self._context = self._extended(self._context, token)

    def _word_at(self, start: int, trust: int, *, spaced: bool = True) -> _Place:
        if not (word := _WORD.match(self._expected, start)):
            return _Place((), start, 0)
        return _Place(
            self._vocabulary.encode(word[0] if spaced else word[0].lstrip()), word.end(), trust
        )

    def _moved(self, place: _Place, token: int, added: list[int]) -> _Place:
        """`added` are the tokens past the answer so far, of which `token` is the last."""
        if not self._letters:
            return place
        if place.tokens[:1] == (token,):
            trust = min(4, place.trust + 1)
            return (
                _Place(place.tokens[1:], place.end, trust, False)
                if place.tokens[1:]
                else self._word_at(place.end, trust)
            )
        text = self._vocabulary.decode([*self._answer[-48:], *added])
        if _OPEN_TAG.search(text) or text.endswith("\ufffd"):
            return _Place((), place.end, 0)
        written = "".join(_TAG.sub("", text).split())
        near = max(0, bisect_left(self._offsets, place.end) - 60)
        for rank, size in enumerate(_MATCHES):
            if len(end := written[-size:]) == size or rank == len(_MATCHES) - 1:
                found = self._letters.find(end, near)
                if end and (found := found if found >= 0 else self._letters.find(end)) >= 0:
                    after_tag = text.endswith(">") or text[-1].isspace()
                    return self._word_at(
                        self._offsets[found + len(end) - 1], max(0, 3 - rank), spaced=not after_tag
                    )
        return _Place((), place.end, 0) if written else self._word_at(0, 0)
