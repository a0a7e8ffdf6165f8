"""Words the problems of a page's elements, for every output."""

from collections.abc import Iterable
from pathlib import Path

from lorgnette.documents.elements import Element, PageContent
from lorgnette.system.notices import printable


def note_of(source: Path, page: int | None, problem: str) -> str:
    """A problem as it stands within a document's text."""
    place = source.name if page is None else f"page {page}"
    return printable(f"lorgnette: {place}: {problem}")


def page_problems(page: PageContent) -> tuple[str, ...]:
    """The page's own problems, and then those of each of its elements."""
    problems = list(page.problems)
    for index, element in enumerate(page.elements):
        problems += placed_problems(element, index)
    return tuple(dict.fromkeys(problems))


def placed_problems(element: Element, index: int) -> list[str]:
    """Each says which block it is about. `index` is the element's among those of its page."""
    place = f"block {index + 1}"
    if element.box is not None:
        place += f", {element.box.top:.0%} of the way down"
    kind = element.kind.replace("_", " ")
    return [f"{kind} ({place}): {problem}" for problem in dict.fromkeys(element.problems)]


def on_page(page: int | None, problems: Iterable[str]) -> list[str]:
    """Each says which page it is about, for where several pages' problems stand together."""
    return [problem if page is None else f"page {page}: {problem}" for problem in problems]
