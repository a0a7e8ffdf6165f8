"""Rewrites a paragraph, a heading, a list item or a listing from the PDF's words."""

from dataclasses import replace
from statistics import median

from rapidfuzz.distance import Indel

from lorgnette.documents.elements import Box, Element
from lorgnette.documents.reconcile.block import Block
from lorgnette.documents.reconcile.drawn_text import DrawnText
from lorgnette.documents.reconcile.lines import Line, spell, split_lines
from lorgnette.documents.reconcile.markers import has_checkbox, take_marker
from lorgnette.documents.reconcile.merged_text import merge_text
from lorgnette.documents.reconcile.segments import find_segments
from lorgnette.documents.reconcile.styled import with_text
from lorgnette.documents.reconcile.tokens import count_letters, keys_of_words

LOST_GLYPHS = "has characters that neither the PDF nor the model names, written as U+FFFD"


def rewrite_prose(block: Block, region: Box, drawn: DrawnText) -> Element:
    """`region` is where the block's text may be drawn."""
    element = block.element
    lines = _lines(block)
    if element.kind == "list_item":
        element, first_line = take_marker(element, lines[0])
        lines = list(filter(None, [first_line, *lines[1:]]))
    if element.kind == "code":
        pdfs = _listing(lines, element.text)
    else:
        pdfs = spell(lines, element.text)
    merged = merge_text(pdfs, element.text, lambda letters: drawn.could_hold(letters, region))
    text = merged.text
    if element.kind == "code" and not merged.models_letters and not merged.has_lost_glyphs:
        text = pdfs  # Merging would mix the line breaks of both.
    element = with_text(element, text)
    if merged.has_lost_glyphs:
        element = replace(element, problems=(*element.problems, LOST_GLYPHS))
    is_tick_drawn = element.checked is not None and not has_checkbox(block.words)
    if merged.models_letters == 0 and not is_tick_drawn:
        return replace(element, origin="pdf")
    if merged.models_letters < count_letters(text):
        return replace(element, origin="both")
    return element


def _lines(block: Block) -> list[Line]:
    """A block that goes on in another column must not be read straight across the page."""
    across = split_lines(block.words)
    as_drawn = [segment.words for segment in find_segments(block.words)]
    if len(across) == 1 or across == as_drawn:
        return across

    def likeness(lines: list[Line]) -> int:
        keys = keys_of_words(word for line in lines for word in line)
        return int(Indel.similarity(keys, block.keys))

    return max(across, as_drawn, key=likeness)


def _listing(lines: list[Line], models: str) -> str:
    """Code keeps its lines, and is indented as it is drawn."""
    words = [word for line in lines for word in line]
    has_same_characters = "".join(word.text for word in words) == "".join(models.split())
    if has_same_characters and (len(lines) == 1 or "\n" in models):
        return models
    advance = median(word.box.width / len(word.text) for word in words) or 1
    left = min(word.box.left for word in words)
    texts = []
    for line in lines:
        indent = " " * round((line[0].box.left - left) / advance)
        texts.append(indent + " ".join(word.text for word in line))
    return "\n".join(texts)
