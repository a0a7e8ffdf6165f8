"""Tells by its characters what part a piece of text can play in a table."""

import re
import unicodedata

_DASHES = "\\-\u2010-\u2015\u2212"
_NUMBER = re.compile(rf"[(\[]?[{_DASHES}+<>~$€£¥]{{0,2}}\.?\d(?:[\d.,']*\d)?%?[)\]]?[*†‡]*")
_PLACEHOLDER = re.compile(rf"(?i)[{_DASHES}.…*†‡#x✓✔✗]{{1,3}}|\(?n[./]? ?[ad]\.?\)?|\(x\)")
_YEAR = re.compile(rf"(?:19|20)\d\d(?:[{_DASHES}/]\d{{2,4}})?\D{{0,2}}")
_BULLET = re.compile("[•◦▪■●○‣·►➢\ue000-\uf8ff]")
_LIST_MARKER = re.compile(r"\(?(?:\d{1,3}|[a-zA-Z]|[ivx]+)[.)]|\[\d+\]|[^\w%]")
_CAPTION = re.compile(
    r"(?i)(?:(?:appendix|supplementary) )?"
    r"(?:table|tab\.|exhibit|figure|schedule|tabelle|tableau|tabla|tabella|tabel|таблица|表)"
    r"(?: ?[a-z]{0,3}[-.]?\d| [ivx]+\b|[.:])"
)
_NOTE = re.compile(
    r"(?i)(?:sources?|notes?|abbreviations?|quellen?|fuente|fonte|注|资料来源) ?[:.\uff1a]"
    r"|[*†‡§¹²³⁴⁵⁶⁷⁸⁹]+ ?[^\W\d]{2}"
)
_MOST_LETTERS_OF_A_VALUE = 2  # a short unit, or the mark of a note


def is_number(text: str) -> bool:
    return _NUMBER.fullmatch(text) is not None


def is_value(text: str) -> bool:
    """A number, a date, a range or a sign for a missing one. These seldom take two lines."""
    if any(map(str.isdigit, text)):
        return sum(map(str.isalpha, text)) <= _MOST_LETTERS_OF_A_VALUE
    return _PLACEHOLDER.fullmatch(text) is not None


def is_year(text: str) -> bool:
    return _YEAR.fullmatch(text) is not None


def is_bullet(text: str) -> bool:
    return _BULLET.fullmatch(text) is not None


def is_list_marker(text: str) -> bool:
    return _LIST_MARKER.fullmatch(text) is not None


def is_currency(text: str) -> bool:
    """A sign such as "$" or "US$"."""
    return len(text) <= 3 and unicodedata.category(text[-1]) == "Sc" and not text[0].isdigit()


def starts_caption(text: str) -> bool:
    return _CAPTION.match(text) is not None


def starts_note(text: str) -> bool:
    return _NOTE.match(text) is not None
