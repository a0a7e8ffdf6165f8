"""Renders a page's content as the `Page` that Python callers get, and as its JSON object."""

from collections import Counter
from dataclasses import asdict
from typing import Any

from lorgnette.documents.elements import Element, PageContent
from lorgnette.documents.output.markdown import render_markdown
from lorgnette.documents.output.passages import write_page
from lorgnette.documents.output.problems import page_problems
from lorgnette.documents.output.syntax import MarkdownSyntax, TextSyntax
from lorgnette.documents.output.text import render_labelled_text
from lorgnette.documents.page import Block, Page


def to_page(content: PageContent) -> Page:
    return Page(
        source=content.source,
        number=content.number,
        markdown=write_page(content, MarkdownSyntax()),
        text=write_page(content, TextSyntax()),
        blocks=tuple(map(_to_block, content.elements)),
        problems=page_problems(content),
        rotation=content.rotation,
        raw=content.raw,
    )


def to_json(content: PageContent) -> dict[str, Any]:
    """This is a released format, so keys may be added but not changed."""
    page = to_page(content)
    blocks = [asdict(block) for block in page.blocks]
    for block in blocks:
        if not block["cells"]:
            del block["cells"]
    return {
        "page": page.number,
        "problems": page.problems,
        "rotation": page.rotation,
        "markdown": page.markdown,
        "blocks": blocks,
        "left_out": dict(Counter(content.left_out)),
    }


def _to_block(element: Element) -> Block:
    box = None if element.box is None else element.box[:]  # The slice is a plain tuple.
    cells = element.cells if element.kind == "table" else ()
    return Block(
        kind=element.kind,
        markdown=render_markdown(element),
        text=render_labelled_text(element),
        box=box,
        cells=cells,
        origin=element.origin,
        problems=tuple(dict.fromkeys(element.problems)),
        is_description=element.is_description,
        level=element.level if element.kind == "heading" else None,
        depth=element.depth if element.kind == "list_item" else None,
        continues=element.joint is not None,
    )
