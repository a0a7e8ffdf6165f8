"""One reading of a page, and the rule by which another may replace it."""

import re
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
_SURE_LOGPROB = -0.1
_WORD = re.compile(r"\s?[^\W\d_]{2,}")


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


def is_more_legible(first: Attempt, turned: Attempt) -> bool:
    """Whether a page was the right way up, though its turned reading has fewer doubts.

    A model may loop on a page that is upright. It is then sure of many words, while on one that is
    upside down it is sure of few.
    """
    return turned.cost > 0 and _sure_words(first) > _sure_words(turned)


def _sure_words(attempt: Attempt) -> int:
    """Counts different tokens, since the model is also sure of each turn of a loop."""
    tokens = set()
    for answer in attempt.answers:
        for token_id, candidates in zip(answer.token_ids, answer.logprobs or [], strict=False):
            token = candidates[token_id]
            if token.logprob > _SURE_LOGPROB and _WORD.fullmatch(token.decoded_token or ""):
                tokens.add(token_id)
    return len(tokens)


def _repeated_passages(words: list[str]) -> int:
    starts = range(len(words) - _PASSAGE_WORDS + 1)
    return len(starts) - len({tuple(words[start : start + _PASSAGE_WORDS]) for start in starts})
