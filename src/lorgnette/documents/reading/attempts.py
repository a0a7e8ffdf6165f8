"""One reading of a page, and the rule by which another may replace it."""

from dataclasses import dataclass

from lorgnette.core.outputs import CompletionOutput
from lorgnette.documents.elements import Element
from lorgnette.documents.reading.doubts import written_words
from lorgnette.documents.reading.words import count_letters
from lorgnette.documents.transcript import Transcript

# Costs are rough, so a retry that is still doubtful must cut the cost to this share of it.
_CLEARLY_LOWER_COST = 0.7
# An attempt of a lower cost than this is right for the most part, so a retry is held against it.
_MOSTLY_RIGHT_COST = 0.25
_LEAST_KEPT_LETTERS = 0.95
_PASSAGE_WORDS = 6


@dataclass(frozen=True)
class Attempt:
    transcript: Transcript
    cost: float  # the sum of the costs of those doubts that no repair settles
    elements: list[Element]
    answers: list[CompletionOutput]  # one for each part of the page that was read by itself


def is_clearly_better(retry: Attempt, best: Attempt, *, has_text_layer: bool) -> bool:
    if retry.cost >= _CLEARLY_LOWER_COST * best.cost:
        return False
    if has_text_layer or best.cost >= _MOSTLY_RIGHT_COST:
        return True
    # Without a text layer, no doubt sees a sentence that is lost inside a box or written twice.
    words = written_words(best.elements)
    new_words = written_words(retry.elements)
    keeps_the_text = count_letters(new_words) >= _LEAST_KEPT_LETTERS * count_letters(words)
    return keeps_the_text and _repeated_passages(new_words) <= _repeated_passages(words)


def _repeated_passages(words: list[str]) -> int:
    starts = range(len(words) - _PASSAGE_WORDS + 1)
    return len(starts) - len({tuple(words[start : start + _PASSAGE_WORDS]) for start in starts})
