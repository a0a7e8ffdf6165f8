"""Whether a text holds a value, which a model may have written in another form than the page."""

import calendar
import re
import unicodedata
from decimal import Decimal
from itertools import accumulate

from lorgnette.documents.reading.words import split_words

_NUMBER = re.compile(r"[0-9]+(?:[.,][0-9]+)*")
# Thousands may also be set apart by a space or an apostrophe.
_SPACED_NUMBER = re.compile(
    r"(?<![0-9.,])[0-9]{1,3}(?:[ '\u2019][0-9]{3})+(?:[.,][0-9]+)?(?![0-9])"
)
_LETTERS = re.compile(r"[^\W0-9_]+")
_TERM = re.compile(r"[0-9]+|[^\W0-9_]+")
_ISO_DATE = re.compile(r"([0-9]{4})-([0-9]{2})-([0-9]{2})")
_BETWEEN_A_DATES_PARTS = frozenset({"st", "nd", "rd", "th", "er", "of", "de", "年", "月", "日"})
_MONTHS = {name.casefold(): number for number, name in enumerate(calendar.month_abbr) if name}


class PrintedText:
    """It ignores case, punctuation and signs, but never takes one number for a part of another."""

    def __init__(self, text: str) -> None:
        text = unicodedata.normalize("NFKC", text).casefold()
        self._numbers = set(_NUMBER.findall(text))
        self._amounts: set[Decimal] = set()
        for number in [*self._numbers, *_SPACED_NUMBER.findall(text)]:
            self._amounts |= _readings(re.sub(r"[ '\u2019]", "", number))
        self._terms = [term for term in _TERM.findall(text) if term not in _BETWEEN_A_DATES_PARTS]
        self._words = set(_letter_words(text))
        pieces = _pieces(text)
        self._run_together = "".join(pieces)
        self._edges = {0, *accumulate(map(len, pieces))}

    def holds(self, value: str | int | float) -> bool:
        if not isinstance(value, str):
            return abs(Decimal(str(value))) in self._amounts
        value = unicodedata.normalize("NFKC", value).casefold().strip()
        date = _ISO_DATE.fullmatch(value)
        if date is not None:
            return self._holds_date(*map(int, date.groups()))
        if self._holds_in_one_piece(value):
            return True
        numbers = _NUMBER.findall(value)
        words = _letter_words(value)
        # An address may stand in several lines, with another column's text between them. A date or
        # a code has no spaces, and each of its parts could be found anywhere.
        if " " not in value and len(numbers) > 1:
            return False
        return all(map(self._holds_number, numbers)) and self._words.issuperset(words)

    def _holds_in_one_piece(self, value: str) -> bool:
        """Spaces do not count, since the PDF and the model may set them differently."""
        wanted = "".join(_pieces(value))
        start = self._run_together.find(wanted)
        is_one_number = _NUMBER.fullmatch(value) is not None
        while start >= 0 and not is_one_number:
            if start in self._edges and start + len(wanted) in self._edges:
                return True
            start = self._run_together.find(wanted, start + 1)
        return False

    def _holds_number(self, number: str) -> bool:
        if number in self._numbers:
            return True
        if re.match(r"0[0-9]", number):
            return False  # It is a code, in which each zero counts.
        return not _readings(number).isdisjoint(self._amounts)

    def _holds_date(self, year: int, month: int, day: int) -> bool:
        years = (str(year), str(year)[2:])
        if f"{year:04}{month:02}{day:02}" in self._numbers:
            return True
        for first, second, third in zip(
            self._terms, self._terms[1:], self._terms[2:], strict=False
        ):
            orders = [(first, second, third), (third, second, first), (third, first, second)]
            for its_year, its_month, its_day in orders:
                is_the_day = its_day.lstrip("0") == str(day)
                if its_year in years and is_the_day and _may_be_month(its_month, month):
                    return True
        return False


def _may_be_month(term: str, month: int) -> bool:
    """A word that is no English month's name may be this month's in another language."""
    if term.isdigit():
        return term.lstrip("0") == str(month)
    return _MONTHS.get(term[:3], month) == month


def _letter_words(text: str) -> list[str]:
    return split_words(" ".join(_LETTERS.findall(text)))


def _pieces(text: str) -> list[str]:
    """Returns the words and the numbers in order. A number keeps its separators."""
    pieces: list[str] = []
    for index, part in enumerate(re.split(f"({_NUMBER.pattern})", text)):
        is_number = index % 2 == 1
        pieces += [part] if is_number else split_words(part)
    return pieces


def _readings(number: str) -> set[Decimal]:
    """The amounts that a number may mean, with a decimal point or with a decimal comma."""
    readings = set()
    for point, separator in (".,", ",."):
        whole, _, fraction = number.partition(point)
        first, *groups = whole.split(separator)
        # India's groups have two digits, but for the last.
        are_groups = not groups or (len(groups[-1]) == 3 and len(first) <= 3)
        if are_groups and (fraction.isdigit() or not fraction):
            readings.add(Decimal(f"{first}{''.join(groups)}.{fraction}"))
    return readings
