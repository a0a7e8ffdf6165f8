"""How outputs are compared, and the quality gate's limits."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from statistics import fmean

from lorgnette.documents.markup import doctags
from lorgnette.documents.output.text import render_text
from lorgnette.documents.sources.text_layer import join_broken_words

MIN_AGREEMENT = 0.99
MAX_KL = 0.003
MAX_MEAN_F1_LOSS = 0.005
MAX_PAGE_F1_LOSS = 0.03


def plain_text(answer: str) -> str:
    return "\n".join(map(render_text, doctags.parse(answer)))


def words(text: str) -> Counter[str]:
    """Runs of letters and digits."""
    text = unicodedata.normalize("NFKC", join_broken_words(text))
    return Counter(re.findall(r"[^\W_]+", text.casefold()))


def word_f1(doctags: str, text_layer: str) -> float | None:
    """Order is ignored, since a text layer's order is not the reading order. None without a text layer."""
    found, wanted = words(plain_text(doctags)), words(text_layer)
    return 2 * (found & wanted).total() / (found.total() + wanted.total()) if wanted else None


def first_difference(ours: Sequence[int], theirs: Sequence[int]) -> int | None:
    for index, (a, b) in enumerate(zip(ours, theirs, strict=False)):
        if a != b:
            return index
    return None if len(ours) == len(theirs) else min(len(ours), len(theirs))


def forced_failures(agreement: float, kl: float) -> list[str]:
    """Written with `not`, so that NaN fails."""
    failures = []
    if not agreement >= MIN_AGREEMENT:
        failures.append(f"{agreement:.2%} of top tokens agree, below {MIN_AGREEMENT:.0%}")
    if not kl <= MAX_KL:
        failures.append(f"the mean KL is {kl:.5f}, above {MAX_KL}")
    return failures


def free_failures(losses: Sequence[tuple[str, float]]) -> list[str]:
    """`losses` has, for each page, its name and float32's word F1 less ours."""
    failures = [
        f"word F1 is {loss:.4f} lower on {name}, more than {MAX_PAGE_F1_LOSS}"
        for name, loss in losses
        if loss > MAX_PAGE_F1_LOSS
    ]
    if (mean := fmean(loss for _, loss in losses)) > MAX_MEAN_F1_LOSS:
        failures.append(f"word F1 is {mean:.4f} lower on average, more than {MAX_MEAN_F1_LOSS}")
    return failures
