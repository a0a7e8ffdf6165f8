"""What both the web page and the review file show of a page: its picture, blocks and doubts."""

import base64
import io
import math
from collections import Counter
from typing import NamedTuple

from PIL.Image import Image

from lorgnette.documents.elements import Element, PageContent
from lorgnette.documents.output.html import render_html
from lorgnette.documents.output.problems import placed_problems

# Small print on a letter page is legible at this size. It bounds the area rather than a side, so
# that a long screenshot keeps a useful width.
_PREVIEW_PIXELS = 2_000_000
_PREVIEW_SIDE = 16_000  # JPEG and some browsers refuse much more.
_PREVIEW_QUALITY = 75


class ListedDoubt(NamedTuple):
    """An entry of the list that leads to what a person should check."""

    block: int | None  # as in `render_blocks`; None stands for the whole page
    text: str


def preview_url(image: Image) -> str:
    """A small copy of a page's picture, as a data: URL."""
    scale = math.sqrt(_PREVIEW_PIXELS / (image.width * image.height))
    side = min(_PREVIEW_SIDE, math.ceil(max(image.size) * scale))
    preview = image.copy()
    preview.thumbnail((side, side))
    file = io.BytesIO()
    preview.save(file, "JPEG", quality=_PREVIEW_QUALITY)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


def render_blocks(page: PageContent, *, body_only: bool, with_ids: bool) -> str:
    """Gives each element as a block that can be pointed at. Blocks count from 1 on each page.

    The web page shows a page once for each model, so it cannot have ids.
    """
    shown = [
        (number, element)
        for number, element in enumerate(page.elements, 1)
        if element.in_body or not body_only
    ]

    def wrap(index: int, html: str) -> str:
        number, element = shown[index]
        attributes = _block_attributes(element, number)
        if with_ids:
            attributes += f' id="{anchor(page, number)}"'
        return f"<div {attributes}>{html}</div>\n"

    html = render_html((element for _, element in shown), wrap)
    if not html and page.number is not None:
        html = '<p class="remark">No text.</p>\n'
    return html + _left_out(page)


def list_doubts(page: PageContent, *, body_only: bool) -> list[ListedDoubt]:
    """The doubts about a block that is not shown count as the page's."""
    doubts = [ListedDoubt(None, problem) for problem in dict.fromkeys(page.problems)]
    for index, element in enumerate(page.elements):
        if body_only and not element.in_body:
            doubts += [ListedDoubt(None, text) for text in placed_problems(element, index)]
        elif element.problems:
            kind = element.kind.replace("_", " ")
            problems = "; ".join(dict.fromkeys(element.problems))
            doubts.append(ListedDoubt(index + 1, f"{kind}: {problems}"))
    return doubts


def anchor(page: PageContent, block: int | None = None) -> str:
    """The id of a page in the review file, or of one of its blocks."""
    page_id = f"page-{page.number or 0}"
    return page_id if block is None else f"{page_id}-block-{block}"


def _block_attributes(element: Element, number: int) -> str:
    classes = "block doubtful" if element.problems else "block"
    attributes = f'class="{classes}" tabindex="0" data-block="{number}"'
    if element.box is not None:
        edges = " ".join(f"{edge:.4f}" for edge in element.box)
        attributes += f' data-box="{edges}"'
    return attributes


def _left_out(page: PageContent) -> str:
    if not page.left_out:
        return ""
    counts = Counter(page.left_out)
    names = [f"{count} {kind}{'' if count == 1 else 's'}" for kind, count in counts.items()]
    verb = "is" if len(page.left_out) == 1 else "are"
    return f'<p class="remark">{" and ".join(names)} {verb} left out.</p>\n'
