"""Tells a model that is going round in circles from a page that repeats itself."""

import re
from collections import Counter
from dataclasses import dataclass
from statistics import median

from lorgnette.documents.witness import letters, words

_BOX = re.compile(r"<loc_\d+>")
_TAG = re.compile(r"</?\w+>")
_CUT_TAG = re.compile(r"<[^<>]{0,8}$")
_LONGEST_UNIT = 4000


@dataclass(frozen=True)
class LoopWatch:
    """The engine asks it about the answer so far. Tokens alone cannot tell: sixty equal rows look like any loop."""

    room: int  # about how many letters the page holds
    known: Counter[str] | None = None  # the words of a text layer that covers the page

    def __call__(self, answer: str) -> bool:
        unit, count = repeated_end(answer)
        if count >= 3 and count * len(unit) > 150 and _BOX.search(unit):
            return True  # no page has the same thing three times in the same place
        answer = _BOX.sub("", _CUT_TAG.sub("", answer))
        written = letters(words(_TAG.sub(" ", answer)))
        if written > 3 * self.room + 1000:
            return True  # a loop that counts, or drifts
        unit, count = repeated_end(answer)
        if count < 3 or (span := count * len(unit)) < 200:
            return False
        # The unit may start inside a word or a tag, so its words are those of a second copy.
        inner = Counter(words(_TAG.sub(" ", unit * 2))) - Counter(words(_TAG.sub(" ", unit)))
        if not inner:
            return span > 3000  # empty cells, or a row of dots
        if self.known is not None:
            return count > median(self.known[word] / each for word, each in inner.items()) + (
                1 if len(unit) > 100 else 3
            )
        in_rows = "\n" in unit or _TAG.search(unit * 2)
        return written > 1.5 * self.room + 200 or (not in_rows and count >= 8 and span > 600)


def repeated_end(text: str) -> tuple[str, int]:
    """The unit whose copies make up the longest end of `text`, and their number."""
    best, probe, before = ("", 0), text[-16:], len(text) - 1
    for _ in range(64):
        found = text.rfind(probe, max(0, len(text) - _LONGEST_UNIT), max(0, before))
        if found < 0 or not (size := len(text) - len(probe) - found):
            break
        unit, count, before = text[-size:], 1, found + len(probe) - 1
        while (count + 1) * size <= len(text) and text.endswith(unit, 0, len(text) - count * size):
            count += 1
        if count > 1 and count * size > len(best[0]) * best[1]:
            best = unit, count
    return best


def without_loop(answer: str) -> str:
    """Keeps one copy of what was repeated at the end."""
    unit, count = repeated_end(_BOX.sub("", answer := _CUT_TAG.sub("", answer)))
    surplus, end = len(unit) * (count - 1) if count >= 3 else 0, len(answer)
    for box in reversed(list(_BOX.finditer(answer))):
        if end - box.end() >= surplus:
            break
        surplus, end = surplus - (end - box.end()), box.start()
    return re.sub(r"</?\w*$", "", answer[: end - surplus])
