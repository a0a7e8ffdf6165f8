"""Names at each block the numbers that the model was unsure of."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from lorgnette.documents.elements import Element
from lorgnette.documents.output.text import render_text
from lorgnette.documents.transcript import Transcript
from lorgnette.documents.written_numbers import find_numbers

# A number is unsure if one of its tokens was less likely than this. It was chosen for
# granite-docling, and docs/performance.md has the measurements.
UNSURE_PROBABILITY = 0.8
_MOST_NAMED = 12  # in one block's problem
_LONGEST_NAMED = 40  # characters of one number


def mark_unsure_numbers(
    elements: Sequence[Element], transcript: Transcript, pdfs_text: str
) -> list[Element]:
    """Adds a problem to each block that holds such numbers, unless they are the PDF's own."""
    pdfs_numbers = {number.text for number in find_numbers(pdfs_text)}
    marked = []
    for element, numbers in zip(elements, find_unsure_numbers(elements, transcript), strict=True):
        if element.origin == "both":
            numbers = [number for number in numbers if number not in pdfs_numbers]
        if numbers and element.origin != "pdf":
            marked.append(replace(element, problems=(*element.problems, _describe(numbers))))
        else:
            marked.append(element)
    return marked


def find_unsure_numbers(
    elements: Sequence[Element], transcript: Transcript, threshold: float = UNSURE_PROBABILITY
) -> list[list[str]]:
    """Gives each element's unsure numbers, in the order in which it has them."""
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

    result: list[list[str]] = [[] for _ in elements]
    for element_index, number_index in sorted(chosen):
        result[element_index].append(numbers[element_index][number_index].text)
    return result


def _describe(numbers: list[str]) -> str:
    distinct = [number[:_LONGEST_NAMED] for number in dict.fromkeys(numbers)]
    if len(distinct) == 1:
        return f"the model was unsure of the number {distinct[0]}"
    # Numbers have commas of their own.
    named = "; ".join(distinct[:_MOST_NAMED])
    if len(distinct) > _MOST_NAMED:
        named += f" and {len(distinct) - _MOST_NAMED} more"
    return f"the model was unsure of the numbers {named}"
