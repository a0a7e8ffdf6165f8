"""Keeps track of where an answer is in a text that it is expected to follow.

That text is a PDF's text layer or a request's `prediction`. The answer may add markup to it, space
it differently, and skip or reorder passages.
"""

import re
from array import array
from bisect import bisect_left
from functools import lru_cache
from typing import NamedTuple

from lorgnette.engine.drafts import doctags
from lorgnette.engine.drafts.vocabulary import DraftVocabulary

# A word with the space before it. The bounds keep the cost of tokenizing it small in any text.
_WORD = re.compile(r"\s{0,80}\S{1,40}")
_MAX_TRUST = 4
# After a miss, the answer's last characters are searched for in the text. This lists how many to
# try, and the trust that a match of that length earns.
_TRUST_BY_MATCH_LENGTH = {20: 3, 10: 2, 5: 1, 3: 0}
_SHORTEST_MATCH = min(_TRUST_BY_MATCH_LENGTH)
_DECODED_TOKENS = 48  # of the answer's end, so that the longest match remains without its tags
# The search starts this many characters before the place of the miss, to prefer a match nearby.
_LOOK_BACK = 60


class Cursor(NamedTuple):
    """A place in the expected text."""

    next_tokens: tuple[int, ...]  # the rest of the current word; empty if the place is not known
    word_end: int  # the offset in the text just past that word
    trust: int = 0  # from 0 to `_MAX_TRUST`: how well the answer has matched up to here
    at_word_start: bool = True


class _SpacelessText(NamedTuple):
    characters: str
    end_offsets: "array[int]"  # in the original text, just past each of the characters


@lru_cache(4)  # The choices and prompts of one call usually share their text.
def _without_spaces(text: str) -> _SpacelessText:
    end_offsets = array("I", (match.end() for match in re.finditer(r"\S", text)))
    return _SpacelessText("".join(text.split()), end_offsets)


class ExpectedText:
    def __init__(self, text: str, vocabulary: DraftVocabulary) -> None:
        self._text = text
        self._spaceless = _without_spaces(text)
        self._vocabulary = vocabulary
        self.start = self._word_at(0, trust=0)

    def advance(self, cursor: Cursor, answer: list[int], added: list[int]) -> Cursor:
        """Moves the cursor past the last token of `added`, which are the tokens after `answer`."""
        if not self._spaceless.characters:
            return cursor
        if not cursor.next_tokens or cursor.next_tokens[0] != added[-1]:
            recent_text = self._vocabulary.decode(answer[-_DECODED_TOKENS:] + added)
            return self._search(recent_text, cursor)
        trust = min(_MAX_TRUST, cursor.trust + 1)
        if len(cursor.next_tokens) == 1:
            return self._word_at(cursor.word_end, trust)
        return Cursor(cursor.next_tokens[1:], cursor.word_end, trust, at_word_start=False)

    def _search(self, recent_text: str, missed: Cursor) -> Cursor:
        """Finds the answer's place again, from the text at its end."""
        unknown = Cursor((), missed.word_end)
        # Inside a tag or inside a character's bytes, no word can come next.
        if doctags.UNFINISHED_TAG.search(recent_text) or recent_text.endswith("\ufffd"):
            return unknown
        written = "".join(doctags.TAG.sub("", recent_text).split())
        if not written:
            return self.start

        characters, end_offsets = self._spaceless
        nearby = max(0, bisect_left(end_offsets, missed.word_end) - _LOOK_BACK)
        for length, trust in _TRUST_BY_MATCH_LENGTH.items():
            if len(written) < length and length != _SHORTEST_MATCH:
                continue
            ending = written[-length:]
            index = characters.find(ending, nearby)
            if index < 0:
                index = characters.find(ending)
            if index >= 0:
                offset = end_offsets[index + len(ending) - 1]
                is_separated = recent_text.endswith(doctags.TAG_END) or recent_text[-1].isspace()
                return self._word_at(offset, trust, keep_space=not is_separated)
        return unknown

    def _word_at(self, offset: int, trust: int, *, keep_space: bool = True) -> Cursor:
        match = _WORD.match(self._text, offset)
        if match is None:
            return Cursor((), offset)
        word = match[0] if keep_space else match[0].lstrip()
        return Cursor(self._vocabulary.encode_word(word), match.end(), trust)
