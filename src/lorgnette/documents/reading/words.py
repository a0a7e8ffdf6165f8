"""Compares two texts as bags of words."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

# In Thai, Lao, Japanese, Chinese and Korean, each character counts as a word.
_UNSPACED_SCRIPTS = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
_WORD = re.compile(rf"[{_UNSPACED_SCRIPTS}]|[^\W_{_UNSPACED_SCRIPTS}]+")
_PASSAGE_WORDS = 20


class Unmatched(NamedTuple):
    """How much of one text another lacks."""

    letters: int
    share: float  # of the whole text's letters
    passage_share: float  # the same within the passage of 20 words that lacks most
    passage_start: int  # the index of that passage's first unmatched word


def split_words(text: str) -> list[str]:
    """Returns the words without punctuation, in one case and one Unicode form."""
    return _WORD.findall(unicodedata.normalize("NFKC", text).casefold())


def count_letters(words: Sequence[str]) -> int:
    return sum(map(len, words))


def find_unmatched(words: Sequence[str], others: Sequence[str]) -> Unmatched:
    """Measures what `others` lacks of `words`, in whatever order they stand."""
    unmatched = _unmatched_lengths(words, others)
    worst_share = -1.0
    worst_start = 0
    for start in range(max(1, len(words) - _PASSAGE_WORDS + 1)):
        passage = slice(start, start + _PASSAGE_WORDS)
        share = sum(unmatched[passage]) / max(1, count_letters(words[passage]))
        if share > worst_share:
            worst_share = share
            worst_start = start
    indices = range(worst_start, len(words))
    first_unmatched = next((index for index in indices if unmatched[index]), 0)
    letters = sum(unmatched)
    return Unmatched(letters, letters / max(1, count_letters(words)), worst_share, first_unmatched)


def _unmatched_lengths(words: Sequence[str], others: Sequence[str]) -> list[int]:
    """For each word, its length if it has no partner in `others`, and otherwise 0."""
    spare = Counter(others)
    run_together = "".join(others)
    lengths = []
    for word in words:
        if word in spare:
            is_matched = spare[word] > 0
            spare[word] -= 1
        else:
            is_matched = word in run_together  # The other text may split or join words otherwise.
        lengths.append(0 if is_matched else len(word))
    return lengths
