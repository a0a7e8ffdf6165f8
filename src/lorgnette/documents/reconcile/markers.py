"""The bullets, numbers and boxes with which the items of a list begin."""

import re
import unicodedata
from dataclasses import replace

from lorgnette.documents.elements import Element
from lorgnette.documents.reconcile.lines import Line
from lorgnette.documents.sources.text_layer import UNKNOWN

_BULLETS = f"•●○◦▪■▫◆◇♦❖►▶▸‣➢➤→·\u2219\u2043{UNKNOWN}"
_DASHES = "-*\u2013\u2014\u2212"
_CHECKBOXES = {"☐": False, "☑": True, "☒": True}
_NUMBER = re.compile(r"\d{1,9}[.)]")
_WORD_OF_ONE_SIGN = re.compile(r"[\dA-Za]")
# Also "a)", "(iv)", "[12]" and a section's "2.1".
_LABEL = re.compile(r"[(\[]?(?:\d{1,3}|[A-Za-z]|[ivx]{2,4})[.)\]]|\d{1,2}(?:\.\d{1,2})+\.?")


def is_marker(text: str) -> bool:
    is_sign = len(text) == 1 and (text in _BULLETS + _DASHES or text in _CHECKBOXES)
    return is_sign or _LABEL.fullmatch(text) is not None


def is_label(text: str) -> bool:
    """Whether it counts an item in a way that Markdown cannot, and is no decimal number."""
    return _LABEL.fullmatch(text) is not None and not text[-1].isdigit()


def starts_with_bullet(line: Line) -> bool:
    return line[0].text[0] in _BULLETS.removesuffix(UNKNOWN)


def has_checkbox(line: Line) -> bool:
    return any(word.text in _CHECKBOXES for word in line)


def take_marker(item: Element, line: Line) -> tuple[Element, Line]:
    """Takes the marker off an item's first line, and gives the item the PDF's number or tick."""
    first, *rest = line
    if _NUMBER.fullmatch(first.text):
        return replace(item, number=first.text), rest
    if first.text in _CHECKBOXES:
        return replace(item, number="", checked=_CHECKBOXES[first.text]), rest
    # The model only counts the items, so its number is no number of the page's.
    item = replace(item, number="")
    if len(first.text) == 1 and rest and not _is_sign_of(first.text, rest[0].text, item.text):
        # A symbol font draws its bullets for letters, such as "o" and "Ø".
        is_symbol = first.font != rest[0].font and not _WORD_OF_ONE_SIGN.fullmatch(first.text)
        is_unread_symbol = is_symbol and not item.text.startswith(first.text)
        # An asterisk stays, since it more often ties a note to its value.
        if first.text != "*" and (first.text in _BULLETS + _DASHES or is_unread_symbol):
            return item, rest
    if starts_with_bullet(line) and len(first.text) > 1:
        return item, [first._replace(text=first.text[1:]), *rest]
    return item, line


def _is_sign_of(sign: str, following: str, models_text: str) -> bool:
    """Whether a minus, a currency or the like belongs to the number after it."""
    if sign in _BULLETS or not following[0].isdigit():
        return False
    is_read_as_minus = sign in _DASHES and models_text.startswith(tuple(_DASHES))
    return is_read_as_minus or unicodedata.category(sign) in ("Sm", "Sc")
