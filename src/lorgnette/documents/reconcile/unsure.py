"""Names at each block the numbers that the model was unsure of."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from lorgnette.documents.elements import Element, Span
from lorgnette.documents.output.text import render_text
from lorgnette.documents.transcript import Transcript
from lorgnette.documents.written_numbers import find_numbers

# A number is unsure if one of its tokens was less likely than this. It was chosen for
# granite-docling, and docs/performance.md has the measurements.
UNSURE_PROBABILITY = 0.8
_MOST_NAMED = 12  # in one block's problem
_LONGEST_NAMED = 40  # characters of one number


class _Occurrence(NamedTuple):
    """A number in an element. It is counted from the end, since an item's own number may lead."""

    text: str
    later_copies: int


def mark_unsure_numbers(
    elements: Sequence[Element], transcript: Transcript, pdfs_text: str
) -> list[Element]:
    """Adds a problem to each block that holds such numbers, unless they are the PDF's own."""
    pdfs_numbers = {number.text for number in find_numbers(pdfs_text)}
    marked = []
    for element, numbers in zip(elements, _find_unsure(elements, transcript), strict=True):
        if element.origin == "both":
            numbers = [number for number in numbers if number.text not in pdfs_numbers]
        if numbers and element.origin != "pdf":
            problem = _describe([number.text for number in numbers])
            element = replace(element, problems=(*element.problems, problem))
            element = element.with_spans(_spans(element, numbers))
        marked.append(element)
    return marked


def find_unsure_numbers(
    elements: Sequence[Element], transcript: Transcript, threshold: float = UNSURE_PROBABILITY
) -> list[list[str]]:
    """Gives each element's unsure numbers, in the order in which it has them."""
    found = _find_unsure(elements, transcript, threshold)
    return [[number.text for number in numbers] for numbers in found]


def _find_unsure(
    elements: Sequence[Element], transcript: Transcript, threshold: float = UNSURE_PROBABILITY
) -> list[list[_Occurrence]]:
    unsure = [number for number in transcript.numbers if number.probability < threshold]
    if not unsure:
        return [[] for _ in elements]
    numbers = [list(find_numbers(render_text(element))) for element in elements]
    # A place is the index of an element, and the index of a number in it.
    places: dict[str, dict[str, list[tuple[int, int]]]] = defaultdict(lambda: defaultdict(list))
    for element_index, own_numbers in enumerate(numbers):
        for number_index, number in enumerate(own_numbers):
            places[number.text][number.previous_word].append((element_index, number_index))

    chosen = set()
    for text, previous_word in {(number.text, number.previous_word) for number in unsure}:
        by_previous_word = places[text]
        # The first number of a block has no previous word there. If it is not such a one either,
        # the word was changed after the model wrote it, and any of the copies may be the one.
        found = by_previous_word.get(previous_word) or by_previous_word.get("")
        chosen.update(found or [place for each in by_previous_word.values() for place in each])

    result = []
    for element_index, own_numbers in enumerate(numbers):
        occurrences = enumerate(_occurrences([number.text for number in own_numbers]))
        result.append([each for index, each in occurrences if (element_index, index) in chosen])
    return result


def _occurrences(numbers: Sequence[str]) -> list[_Occurrence]:
    remaining = Counter(numbers)
    occurrences = []
    for text in numbers:
        remaining[text] -= 1
        occurrences.append(_Occurrence(text, later_copies=remaining[text]))
    return occurrences


def _spans(element: Element, unsure: Sequence[_Occurrence]) -> dict[int | None, list[Span]]:
    numbers = [(cell, number) for cell, text in element.texts for number in find_numbers(text)]
    occurrences = _occurrences([number.text for _, number in numbers])
    wanted = set(unsure)
    spans = defaultdict(list)
    for (cell, number), occurrence in zip(numbers, occurrences, strict=True):
        if occurrence in wanted:
            spans[cell].append(Span(number.start, number.start + len(number.text), "unsure"))
    return spans


def _describe(numbers: list[str]) -> str:
    distinct = [number[:_LONGEST_NAMED] for number in dict.fromkeys(numbers)]
    if len(distinct) == 1:
        return f"the model was unsure of the number {distinct[0]}"
    # Numbers have commas of their own.
    named = "; ".join(distinct[:_MOST_NAMED])
    if len(distinct) > _MOST_NAMED:
        named += f" and {len(distinct) - _MOST_NAMED} more"
    return f"the model was unsure of the numbers {named}"
