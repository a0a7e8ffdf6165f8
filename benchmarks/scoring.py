"""How outputs are compared, and the quality gate's limits."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from benchmarks.job import Answer
from benchmarks.pages import Page

MIN_AGREEMENT = 0.99
MAX_KL = 0.003
MAX_MEAN_F1_LOSS = 0.005
MAX_PAGE_F1_LOSS = 0.03

# The scorer removes DocTags without lorgnette's parser. A score thus depends only on what a model
# wrote, and stays comparable when the parser or the renderers change.
_TAG = re.compile(
    r"""</?(?:
        doctag | page_break | page_header | page_footer | group | inline | form | key_value_region
        | title | section_header_level_[1-6] | text | paragraph | references | caption | footnote
        | formula | code | smiles | picture | chart | checkbox_selected | checkbox_unselected
        | ordered_list | unordered_list | list_item
        | otsl | document_index | fcel | ecel | lcel | ucel | xcel | ched | rhed | srow | nl
        | (?:loc|key|value|link|rec)_\d{1,9}
    )>""",
    re.VERBOSE,
)
# A location tag is spelled in several tokens, so the token limit can cut the last one in two.
_CUT_OFF_TAG = re.compile(r"<(?:l|lo|loc|loc_\d*)?$")


class WordScores(NamedTuple):
    precision: float
    recall: float
    f1: float


class PageLoss(NamedTuple):
    name: str
    loss: float  # float32's word F1, less that of the path under test


def plain_text(doctags: str) -> str:
    """Returns all that the model wrote, with a space in place of each tag."""
    return _TAG.sub(" ", _CUT_OFF_TAG.sub("", doctags))


def words(text: str) -> Counter[str]:
    """Counts the runs of letters and digits, whatever their case."""
    text = unicodedata.normalize("NFKC", text)
    return Counter(re.findall(r"[^\W_]+", text.casefold()))


def word_scores(doctags: str, text_layer: str) -> WordScores | None:
    """Returns None if the text layer has no words.

    The order of the words is ignored, because a text layer's order is not the reading order.
    """
    found = words(plain_text(doctags))
    expected = words(text_layer)
    if not expected:
        return None
    correct = (found & expected).total()
    return WordScores(
        precision=correct / max(found.total(), 1),
        recall=correct / expected.total(),
        f1=2 * correct / (found.total() + expected.total()),
    )


def word_f1(doctags: str, text_layer: str) -> float | None:
    scores = word_scores(doctags, text_layer)
    if scores is None:
        return None
    return scores.f1


def mean_word_f1(answers: Sequence[Answer], pages: Sequence[Page]) -> float | None:
    """Returns the mean over the pages that have a text layer, or None if none has."""
    scores = []
    for answer, page in zip(answers, pages, strict=True):
        f1 = word_f1(answer.text, page.text_layer)
        if f1 is not None:
            scores.append(f1)
    if not scores:
        return None
    return fmean(scores)


def first_difference(ours: Sequence[int], theirs: Sequence[int]) -> int | None:
    if ours == theirs:
        return None
    shared_length = min(len(ours), len(theirs))
    for index in range(shared_length):
        if ours[index] != theirs[index]:
            return index
    return shared_length


def forced_failures(agreement: float, kl: float) -> list[str]:
    failures = []
    if math.isnan(agreement) or agreement < MIN_AGREEMENT:
        failures.append(f"{agreement:.2%} of top tokens agree, below {MIN_AGREEMENT:.0%}")
    if math.isnan(kl) or kl > MAX_KL:
        failures.append(f"the mean KL is {kl:.5f}, above {MAX_KL}")
    return failures


def free_failures(losses: Sequence[PageLoss]) -> list[str]:
    failures = []
    for name, loss in losses:
        if loss > MAX_PAGE_F1_LOSS:
            failures.append(f"word F1 is {loss:.4f} lower on {name}, more than {MAX_PAGE_F1_LOSS}")
    mean_loss = fmean(page.loss for page in losses)
    if mean_loss > MAX_MEAN_F1_LOSS:
        failures.append(
            f"word F1 is {mean_loss:.4f} lower on average, more than {MAX_MEAN_F1_LOSS}"
        )
    return failures
