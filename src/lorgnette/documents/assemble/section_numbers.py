"""Reads the number with which a heading begins, such as "2.1", "Chapter 3" or "IV."."""

import re
from itertools import pairwise
from typing import NamedTuple

PART = "part"
CHAPTER = "chapter"
DECIMAL = "decimal"
WORD = "word"

_PART_WORDS = "part|book|volume|title|teil|partie|parte|deel|часть"
_CHAPTER_WORDS = (
    "chapter|appendix|annex|kapitel|anhang|chapitre|annexe|capítulo|anexo|capitolo|appendice"
    "|hoofdstuk|bijlage|глава|приложение"
)
_SECTION_WORDS = "section|article|clause|artikel|abschnitt|статья"
_ROMAN = r"(?=[IVX])X{0,3}(?:IX|IV|V?I{0,3})"
_COUNT = rf"(?P<count>\d{{1,3}}|{_ROMAN}|[A-Z])\b"
_IDEOGRAPHIC = "[一二三四五六七八九十百\\d]{1,5}"
# The first that matches names the scheme. Headings in one scheme tend to be on one level.
_SCHEMES = {
    DECIMAL: r"(?:§ ?)?(?P<count>(?:\d{1,3}|[A-Z]\d{0,2})(?:\.\d{1,3})+)(?![\d%])",
    PART: rf"(?i:{_PART_WORDS}) {_COUNT}",
    CHAPTER: rf"(?i:{_CHAPTER_WORDS}) {_COUNT}",
    "section": rf"(?:(?i:{_SECTION_WORDS}) |§ ?){_COUNT}",
    "1": r"(?P<count>\d{1,3})(?:\.(?!\d)|\s)",
    "1)": r"\(?(?P<count>\d{1,3})\)",
    "I": rf"(?P<count>{_ROMAN})[.)]\s",
    "A": r"(?P<count>[A-Z])[.)]\s",
    "a": r"\(?(?P<count>[a-z])[.)]\s",
    "章": rf"第 ?(?P<count>{_IDEOGRAPHIC}) ?章",
    "节": rf"第 ?(?P<count>{_IDEOGRAPHIC}) ?[节節]",
    "一": rf"(?P<count>{_IDEOGRAPHIC})、",
    "(一)": rf"[(\uff08](?P<count>{_IDEOGRAPHIC})[)\uff09]",
    WORD: r"[^\W\d_]+ (?P<count>\d{1,3})(?=$|[:.] )",  # as in "Day 2" or "Step 3: Drain"
}
_PATTERNS = {scheme: re.compile(pattern) for scheme, pattern in _SCHEMES.items()}
_SEQUENCES = (
    [
        tens + ones
        for tens in ("", "X", "XX", "XXX")
        for ones in ("", "I", "II", "III", "IV", "V", "VI", "VII", "VIII", "IX")
    ],
    list("ABCDEFGHIJKLMNOPQRSTUVWXYZ"),
    list("一二三四五六七八九十"),
)


class SectionNumber(NamedTuple):
    scheme: str
    counts: tuple[str, ...]  # "2.1" has two, and any other scheme one
    end: int  # where it ends in the heading

    @property
    def is_first(self) -> bool:
        return self.counts[-1] in ("1", "I", "A", "a", "一")


def read_number(heading: str) -> SectionNumber | None:
    for scheme, pattern in _PATTERNS.items():
        match = pattern.match(heading)
        if match:
            return SectionNumber(scheme, tuple(match["count"].split(".")), match.end())
    return None


def is_next(earlier: str, later: str) -> bool:
    """Whether one count follows the other, in digits, letters or Roman numerals."""
    if earlier.isdecimal() and later.isdecimal():
        return int(later) == int(earlier) + 1
    if earlier.islower() != later.islower():
        return False
    return any((earlier.upper(), later.upper()) in pairwise(counts) for counts in _SEQUENCES)
