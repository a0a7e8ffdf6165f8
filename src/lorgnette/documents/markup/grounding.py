"""Parses LightOnOCR-3's grounding mode: Markdown with a label and a box before each block.

A block looks like `![text](112,640,882,698) Words`, and runs to the next such marker.
"""

import re
from dataclasses import replace

from lorgnette.documents.elements import Box, Element, ElementKind
from lorgnette.documents.markup import markdown, styled_text

_EDGES = r"\s{0,2}\d{1,9}\s{0,2}(?:,\s{0,2}\d{1,9}\s{0,2}){3}"
# A + after the label says that the block continues the one before.
MARKER = re.compile(rf"!\[(?P<label>[A-Za-z_][\w-]{{0,40}})(?P<plus>\+?)\]\((?P<edges>{_EDGES})\)")
CUT_OFF_MARKER = re.compile(r"^!(?:\[[\w+-]{0,40}(?:\](?:\([\d, ]{0,40})?)?)?\Z", re.MULTILINE)

_PICTURES = {"image", "figure", "chart", "header_image", "footer_image"}
_HEADING_LEVELS = {"title": 1, "section": 2}  # for a heading that has no # of its own
_KINDS: dict[str, ElementKind] = {
    "caption": "caption",
    "figure_title": "caption",
    "footnote": "footnote",
    "page_footnote": "footnote",
    "header": "page_header",
    "page_header": "page_header",
    "footer": "page_footer",
    "page_footer": "page_footer",
}
_FENCES = ("```", "~~~")


def is_grounded(answer: str) -> bool:
    return MARKER.search(answer) is not None


def parse(answer: str) -> list[Element]:
    answer = CUT_OFF_MARKER.sub("", answer)
    markers = list(MARKER.finditer(answer))
    starts = [*(marker.start() for marker in markers), len(answer)]
    elements = markdown.parse(answer[: starts[0]])
    for marker, end in zip(markers, starts[1:], strict=True):
        box = markdown.to_box(marker["edges"])
        block = _elements(marker["label"].lower(), answer[marker.end() : end], box)
        if marker["plus"] and block:
            block[0] = replace(block[0], continues=True)
        elements += block
    return elements


def move_boxes(answer: str, part: Box) -> str:
    """Takes what the model read in a part of a page, and places its boxes on the whole page."""

    def move(marker: re.Match[str]) -> str:
        edges = markdown.moved_edges(marker["edges"], part)
        return f"![{marker['label']}{marker['plus']}]({edges})"

    return MARKER.sub(move, CUT_OFF_MARKER.sub("", answer))


def _elements(label: str, content: str, box: Box) -> list[Element]:
    """A block may hold several of Markdown's, which then share its box."""
    text = content.strip()
    if label == "code" and text and not text.startswith(_FENCES):
        return [Element("code", content.removeprefix(" ").strip("\n").rstrip(), box)]
    if label == "formula" and text and "$" not in text and not text.startswith(("\\[", "\\(")):
        return [Element("formula", text, box)]
    elements = [replace(element, box=box) for element in markdown.parse(text)]
    if label in _PICTURES:
        return _picture(elements, box)
    return [_as_labelled(element, label, box) for element in elements]


def _picture(elements: list[Element], box: Box) -> list[Element]:
    """The model describes an image in words, and a chart as a table of values that it estimates."""
    words = " ".join(element.text for element in elements if not element.cells).split()
    tables = [replace(element, is_description=True) for element in elements if element.cells]
    return [markdown.picture(" ".join(words), box), *tables]


def _as_labelled(element: Element, label: str, box: Box) -> Element:
    if element.cells or element.kind in ("picture", "code"):
        return element
    if label == "formula" and element.kind == "text":
        latex = element.text.removeprefix("$").removesuffix("$")
        return element if "$" in latex else Element("formula", latex, box)
    if label in _HEADING_LEVELS and element.kind != "heading":
        level = _HEADING_LEVELS[label]
        # The model's line may also have been taken for a list, as "1. Introduction" is.
        line = " ".join(element.models_markdown.split())
        text = styled_text.read(f"# {line}").whole.text
        if text:
            return Element("heading", text, box, level, models_markdown=f"{'#' * level} {line}")
    kind = _KINDS.get(label)
    if label == "page_number":
        kind = "page_header" if box.centre[1] < 0.5 else "page_footer"
    if kind is None or element.kind == "formula":
        return element
    if element.kind == "list":
        # A footnote's "1." and the dashes of "- 3 -" are its text, and start no list.
        return Element(kind, element.models_markdown, box)
    return replace(element, kind=kind)
