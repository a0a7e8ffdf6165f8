"""Decides what is still doubtful about a whole page, once it has been repaired."""

from collections.abc import Iterable

from PIL.Image import Image

from lorgnette.documents.doubt import COMPARE, TEXT_LAYER, Doubt
from lorgnette.documents.elements import Box
from lorgnette.documents.ink import pixels
from lorgnette.documents.ink.unread import find_unread_text
from lorgnette.documents.reconcile.lines import are_level
from lorgnette.documents.reconcile.repair import Repaired
from lorgnette.documents.reconcile.tables import text_kinds

# No character is lost with skipped text, but from this much on the page's layout is a guess.
_MOST_SKIPPED_SHARE = 0.3
_FEWEST_SKIPPED_LETTERS = 200
# A page counts as written by the PDF with up to this much beside its text, as in a logo.
_MOST_MODELS_SHARE = 0.1
_MOST_UNREAD_LETTERS = 100
_FEWEST_UNREAD_GLYPHS = 30  # Fewer may be a logo or a signature.
_FEWEST_GLYPHS_OF_A_SCAN = 300
_FEWEST_VALUES_OF_A_ROW = 3
_FEWEST_ROWS = 2


def doubts_after_repair(doubts: Iterable[Doubt], repaired: Repaired) -> list[Doubt]:
    """`doubts` are those about the model's answer, such as a loop."""
    remaining = []
    if not _is_written_by_pdf(repaired):
        remaining = [doubt for doubt in doubts if TEXT_LAYER not in doubt.message]
    if not remaining:
        remaining += filter(None, [_unread_drawn_text(repaired), _scan_as_picture(repaired)])
    remaining += filter(None, [_scattered_values(repaired)])
    share = repaired.skipped_letters / max(1, repaired.pdfs_letters)
    if share >= _MOST_SKIPPED_SHARE and repaired.skipped_letters >= _FEWEST_SKIPPED_LETTERS:
        message = f"the model skipped {share:.0%} of {TEXT_LAYER}, so its layout is a guess"
        remaining.append(Doubt(f"{message}. {COMPARE}", share))
    return remaining


def _is_written_by_pdf(repaired: Repaired) -> bool:
    """Whether the text layer holds all that the page says, so that it mends any answer."""
    is_small = repaired.models_letters <= _MOST_MODELS_SHARE * repaired.pdfs_letters
    return is_small and repaired.unread_letters <= _MOST_UNREAD_LETTERS


def _scattered_values(repaired: Repaired) -> Doubt | None:
    """Rows of values that are each a paragraph belong to a table that nobody found."""
    boxes = [
        element.box
        for element in repaired.elements
        if element.kind == "text" and element.box and text_kinds.is_value(element.text)
    ]
    rows: list[list[Box]] = []
    for box in sorted(boxes, key=lambda box: box.centre[1]):
        if not rows or not are_level(rows[-1][0], box):
            rows.append([])
        rows[-1].append(box)
    full = [row for row in rows if len(row) >= _FEWEST_VALUES_OF_A_ROW]
    if len(full) < _FEWEST_ROWS:
        return None
    place = f"{full[0][0].top:.0%} of the way down"
    return Doubt(f"has rows of values outside any table, from {place}. {COMPARE}", 0.2)


def _unread_drawn_text(repaired: Repaired) -> Doubt | None:
    """Lines of text that are only drawn, as in a pasted scan, and that no block covers."""
    boxes = [element.box for element in repaired.elements if element.box is not None]
    if repaired.unread_letters < _FEWEST_UNREAD_GLYPHS or len(boxes) < len(repaired.elements):
        return None
    unread = find_unread_text(pixels.find_strokes(repaired.drawn.graphics), boxes)
    if unread is None or unread.glyphs < _FEWEST_UNREAD_GLYPHS:
        return None
    return Doubt(unread.message, unread.glyphs / (unread.glyphs + repaired.pdfs_letters))


def _scan_as_picture(repaired: Repaired) -> Doubt | None:
    """A screenshot may stay a picture, but not one that holds most of the page's text."""
    graphics = repaired.drawn.graphics
    least = max(_FEWEST_GLYPHS_OF_A_SCAN, repaired.pdfs_letters)
    for element in repaired.elements:
        if element.kind != "picture" or element.box is None:
            continue
        may_hold_text = repaired.drawn.could_hold(least, element.box.scaled(*graphics.size))
        if may_hold_text and _glyphs_in_lines(graphics, element.box) >= least:
            place = f"{element.box.top:.0%} of the way down"
            return Doubt(f"has most of its text in the picture at {place}. {COMPARE}", 0.5)
    return None


def _glyphs_in_lines(graphics: Image, box: Box) -> int:
    ink = pixels.measure_ink(graphics.crop(box.in_pixels(graphics.size)))
    return ink.glyphs if ink.rotation_is_sure else 0
