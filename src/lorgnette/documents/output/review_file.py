"""The review file: each page's picture beside its text, in one HTML file with no scripts.

It is written a page at a time. So its list of doubts comes last, and CSS shows that list first.
"""

from html import escape
from importlib.resources import files

from PIL.Image import Image

from lorgnette.documents.elements import Box, PageContent
from lorgnette.documents.output.review import (
    ListedDoubt,
    anchor,
    list_doubts,
    preview_url,
    render_blocks,
)

# These two bound the memory that the list takes until the file ends.
_MOST_LISTED = 10_000
_LONGEST_ENTRY = 300  # characters

_HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'; base-uri 'none'">
<meta http-equiv="x-dns-prefetch-control" content="off">
<title>{name}</title>
<style>
{style}</style>
<body class="review-file">
<header><h1>{name}</h1><a class="skip" href="#doubts">Go to the list of doubts</a></header>
"""
_LEGEND = """<p class="legend">
<span><span class="repaired">Repaired</span> from the PDF's own text</span>
<span><span class="unsure">Unsure</span> number</span>
<span>Point at a block to see its place on the page, and at a mark to see why it is there.</span>
</p>"""
_WIDEN = '<label class="widen"><input type="checkbox"> Wide text</label>'
# With no script, only a rule for each block's number can lead from a block to its box.
_SHOW_BOX = '.page:has([data-block="{0}"]:is(:hover, :focus-within)) .box-{0} {{ display: block }}'


class ReviewFile:
    """A file is its `head`, a `section` for each page, and its `tail`."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._entries: list[str] = []  # of the list of doubts
        self._unlisted = 0
        self._pages = 0
        self._doubtful_pages = 0
        self._has_text = False
        self._most_blocks = 0  # of one page

    def head(self) -> str:
        style = (files(__package__) / "review.css").read_text(encoding="utf-8")
        return _HEAD.format(name=escape(self._name), style=style)

    def section(self, page: PageContent, image: Image | None) -> str:
        self._note(page)
        problems = "".join(f'<p class="problem">{escape(text)}</p>' for text in page.problems)
        if page.number is None:
            return f'<section id="{anchor(page)}" tabindex="-1">{problems}</section>'
        blocks = render_blocks(page, body_only=False, with_ids=True)
        return (
            f'<section class="page" id="{anchor(page)}" tabindex="-1">{_picture(page, image)}\n'
            f'<article class="answer card">{problems}<div class="markdown">{blocks}</div></article>'
            "</section>"
        )

    def tail(self) -> str:
        entries = "".join(self._entries)
        if self._unlisted:
            entries += f"<li>{self._unlisted:,} more are marked on the later pages.</li>\n"
        if entries:
            entries = f"<ul>\n{entries}</ul>"
        rules = "\n".join(_SHOW_BOX.format(block + 1) for block in range(self._most_blocks))
        return (
            f'\n<nav id="doubts" class="doubts card" aria-label="Doubts" tabindex="-1">'
            f"<h2>{self._verdict()}</h2>\n{entries}{_LEGEND}</nav>\n<style>\n{rules}\n</style>\n"
        )

    def _note(self, page: PageContent) -> None:
        doubts = list_doubts(page, body_only=False)
        room = _MOST_LISTED - len(self._entries)
        self._entries += [_entry(page, doubt) for doubt in doubts[:room]]
        self._unlisted += len(doubts[room:])
        if page.number is not None:
            self._pages += 1
            self._doubtful_pages += bool(doubts)
        self._has_text = self._has_text or bool(page.elements)
        self._most_blocks = max(self._most_blocks, len(page.elements))

    def _verdict(self) -> str:
        if not self._has_text:
            return "Nothing could be read" if self._entries else "No text was found"
        if self._doubtful_pages == 0:
            return "Only a part of the file was read" if self._entries else "No page is doubtful"
        if self._pages == 1:
            return "The page is doubtful"
        verb = "is" if self._doubtful_pages == 1 else "are"
        return f"{self._doubtful_pages:,} of {self._pages:,} pages {verb} doubtful"


def _entry(page: PageContent, doubt: ListedDoubt) -> str:
    place = "The file" if page.number is None else f"Page {page.number}"
    text = doubt.text[:_LONGEST_ENTRY]
    if text != doubt.text:
        text += "…"
    link = f'<a href="#{anchor(page, doubt.block)}"><b>{place}</b> {escape(text)}</a>'
    return f"<li>{link}</li>\n"


def _picture(page: PageContent, image: Image | None) -> str:
    title = f"<h2>Page {page.number}</h2>"
    if image is None:
        return f'<div class="picture card"><div class="bar">{title}</div></div>'
    boxes = [
        _box(number, element.box)
        for number, element in enumerate(page.elements, 1)
        if element.box is not None
    ]
    frame = f"{anchor(page)}-picture"
    return (
        f'<div class="picture card"><div class="bar">{title}{_WIDEN}'
        f'<button class="enlarge" popovertarget="{frame}">Enlarge</button></div>'
        f'<div class="frame" id="{frame}" popover>'
        f'<button class="close" popovertarget="{frame}" popovertargetaction="hide">Close</button>'
        f'<div class="sheet" style="--ratio: {image.width / image.height:.5f}">'
        f'<img alt="Page {page.number}" loading="lazy" src="{preview_url(image)}">'
        f"{''.join(boxes)}</div></div></div>"
    )


def _box(block: int, box: Box) -> str:
    inset = f"{box.top:.2%} {1 - box.right:.2%} {1 - box.bottom:.2%} {box.left:.2%}"
    return f'<span class="box box-{block}" style="inset: {inset}"></span>'
