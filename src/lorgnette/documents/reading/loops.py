"""Tells a model that is stuck in a loop from a page that really repeats itself.

The engine's `repetition_detection` sees only tokens, to which sixty equal rows of a table look like
any loop. This also knows how much text the page has. Lengths are in characters.
"""

import re
from collections import Counter
from dataclasses import dataclass
from statistics import median

from lorgnette.documents.markup import grounding
from lorgnette.documents.reading.words import count_letters, split_words

_BOX_EDGE = re.compile(rf"<loc_\d+>|{grounding.MARKER.pattern}")  # or a whole box, in Markdown
_TAG = re.compile(r"</?\w+(?: [\w-]+=[^<>]*)?/?>|&nbsp;")
# An empty cell in HTML takes many times the characters of one in pipes, the more so when indented.
_HTML_CELL_OR_ROW = re.compile(r"<t[dhr](?: [^<>]*)?>\s{0,40}|</t[dhr]>\s{0,40}|&nbsp;")
_UNFINISHED_TAG = re.compile(r"<[^<>]{0,8}$")

_LEAST_COPIES = 3
_SHORTEST_LOOP = 200
_SHORTEST_LOOP_WITH_BOXES = 150
_SHORTEST_LOOP_WITHOUT_WORDS = 3000  # Empty cells and rows of dots honestly run on for long.
_SHORTEST_LOOP_IN_A_LINE = 600
_LEAST_COPIES_IN_A_LINE = 8
_LONG_UNIT = 100  # Such a unit may stand once more than in the text layer, and a shorter thrice.

# Finding the repeated unit: earlier copies of the answer's last characters mark its candidates.
_PROBE_LENGTH = 16
_MOST_CANDIDATES = 64
_LONGEST_UNIT = 4000


@dataclass(frozen=True)
class Repetition:
    """A text ends with `count` copies of `unit`."""

    unit: str = ""
    count: int = 0

    @property
    def length(self) -> int:
        return len(self.unit) * self.count


@dataclass(frozen=True)
class LoopDetector:
    """The engine calls it with the answer so far, and stops the answer if it returns True."""

    page_letters: int  # about how many the page holds
    layer_words: Counter[str] | None = None  # of a text layer that covers the whole page

    def __call__(self, answer: str) -> bool:
        if _repeats_in_one_place(answer):
            return True
        answer = _BOX_EDGE.sub("", _without_unfinished_markup(answer))
        written_letters = count_letters(_words(answer))
        if written_letters > 3 * self.page_letters + 1000:
            return True  # This catches a loop that counts or drifts, and so never repeats exactly.
        repetition = find_repetition(answer)
        if repetition.count < _LEAST_COPIES or repetition.length < _SHORTEST_LOOP:
            return False

        # The unit may start inside a word or a tag, so its words are those that a second copy adds.
        unit = repetition.unit
        unit_words = Counter(_words(unit * 2)) - Counter(_words(unit))
        if not unit_words:
            length = len(_HTML_CELL_OR_ROW.sub("|", unit * repetition.count))
            return length > _SHORTEST_LOOP_WITHOUT_WORDS
        if self.layer_words is not None:
            copies_in_layer = median(self.layer_words[word] / n for word, n in unit_words.items())
            allowance = 1 if len(unit) > _LONG_UNIT else 3
            return repetition.count > copies_in_layer + allowance
        if written_letters > 1.5 * self.page_letters + 200:
            return True
        if "\n" in unit or _TAG.search(unit * 2):
            return False  # Rows and lines repeat on real pages.
        is_long = repetition.length > _SHORTEST_LOOP_IN_A_LINE
        return is_long and repetition.count >= _LEAST_COPIES_IN_A_LINE


def find_repetition(text: str) -> Repetition:
    """Finds the unit whose copies make up the longest end of `text`."""
    best = Repetition()
    probe = text[-_PROBE_LENGTH:]
    search_start = max(0, len(text) - _LONGEST_UNIT)
    search_end = len(text) - 1
    for _ in range(_MOST_CANDIDATES):
        earlier_copy = text.rfind(probe, search_start, max(0, search_end))
        unit_length = len(text) - len(probe) - earlier_copy
        if earlier_copy < 0 or unit_length == 0:
            break
        unit = text[-unit_length:]
        count = 1
        while text.endswith(unit, 0, len(text) - count * unit_length):
            count += 1
        if count > 1 and count * unit_length > best.length:
            best = Repetition(unit, count)
        search_end = earlier_copy + len(probe) - 1
    return best


def remove_loop(answer: str) -> str:
    """Keeps one copy of what the answer repeats at its end."""
    answer = _without_unfinished_markup(answer)
    # The copies may differ in their boxes, so boxes neither count nor stop the removal.
    repetition = find_repetition(_BOX_EDGE.sub("", answer))
    surplus = 0
    if repetition.count >= _LEAST_COPIES:
        surplus = repetition.length - len(repetition.unit)
    end = len(answer)
    for edge in reversed(list(_BOX_EDGE.finditer(answer))):
        after_edge = end - edge.end()
        if after_edge >= surplus:
            break
        surplus -= after_edge
        end = edge.start()
    # The cut may fall inside a tag of any length.
    return re.sub(r"</?\w*$", "", answer[: end - surplus])


def _without_unfinished_markup(answer: str) -> str:
    return grounding.CUT_OFF_MARKER.sub("", _UNFINISHED_TAG.sub("", answer))


def _repeats_in_one_place(answer: str) -> bool:
    """No page has the same thing three times in the same box."""
    repetition = find_repetition(answer)
    if repetition.count < _LEAST_COPIES or repetition.length <= _SHORTEST_LOOP_WITH_BOXES:
        return False
    return _BOX_EDGE.search(repetition.unit) is not None


def _words(markup: str) -> list[str]:
    return split_words(_TAG.sub(" ", markup))
