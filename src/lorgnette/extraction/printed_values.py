"""Whether a text holds a value, which a model may have written in another form than the page."""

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
_BETWEEN_LINES = re.compile(r",\s(?![0-9]{4}\b)|\n")  # A year stays with its date.
_LETTERS = re.compile(r"[^\W0-9_]+")
_TERM = re.compile(r"[0-9]+|[^\W0-9_]+")
_ISO_DATE = re.compile(r"([0-9]{4})-([0-9]{2})-([0-9]{2})")
_BETWEEN_A_DATES_PARTS = frozenset({"st", "nd", "rd", "th", "er", "of", "de", "年", "月", "日"})
# How each month's name starts in English, German, French, Spanish, Italian, Portuguese and Dutch.
_MONTHS = (
    ("jan", "jän", "ene", "gen"),
    ("feb", "fév", "fev"),
    ("mar", "mär", "mrz", "maa", "mrt"),
    ("apr", "avr", "abr"),
    ("may", "mai", "mag", "mei"),
    ("jun", "juin", "giu"),
    ("jul", "juil", "lug"),
    ("aug", "aoû", "ago"),
    ("sep", "set"),
    ("oct", "okt", "ott", "out"),
    ("nov",),
    ("dec", "dez", "déc", "dic"),
)
_FEWEST_PIECES_OF_PROSE = 6


class PrintedText:
    """It ignores case, punctuation and signs, but does not find 7.50 in 17.50."""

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
        if date is not None and self._holds_date(*map(int, date.groups())):
            return True
        # An address may stand in several lines, with another column's text between them.
        if all(map(self._holds_in_one_piece, _BETWEEN_LINES.split(value))):
            return True
        # Each number of a date or a code could be found somewhere, so those must be in one piece.
        numbers = _NUMBER.findall(value)
        is_prose = " " in value and len(_pieces(value)) >= _FEWEST_PIECES_OF_PROSE
        if len(numbers) > 1 and not is_prose:
            return False
        has_words = self._words.issuperset(_letter_words(value))
        return has_words and all(map(self._holds_number, numbers))

    def _holds_in_one_piece(self, value: str) -> bool:
        """Spaces do not count, since the PDF and the model may set them differently."""
        pieces = _pieces(value)
        wanted = "".join(pieces)
        if _NUMBER.fullmatch(wanted) and len(pieces) == 1:
            return self._holds_number(wanted)  # Two printed numbers do not make it.
        edges = set(accumulate(map(len, pieces)))
        between_digits = [at for at in range(1, len(wanted)) if wanted[at - 1 : at + 1].isdigit()]
        gaps = edges.intersection(between_digits)
        start = self._run_together.find(wanted)
        while start >= 0:
            is_whole = start in self._edges and start + len(wanted) in self._edges
            printed_gaps = {at for at in between_digits if start + at in self._edges}
            # Either may leave out gaps between digits, but 1/12 is not 11/2.
            if is_whole and (gaps <= printed_gaps or printed_gaps <= gaps):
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
                if its_year in years and is_the_day and _is_month(its_month, month):
                    return True
        return False


def _is_month(term: str, month: int) -> bool:
    if term.isdigit():
        return term.lstrip("0") == str(month)
    return 1 <= month <= len(_MONTHS) and term.startswith(_MONTHS[month - 1])


def _letter_words(text: str) -> list[str]:
    return split_words(" ".join(_LETTERS.findall(text)))


def _pieces(text: str) -> list[str]:
    """Returns the words and the numbers in order. An amount keeps its separators."""
    pieces: list[str] = []
    for index, part in enumerate(re.split(f"({_NUMBER.pattern})", text)):
        if index % 2 == 0:
            pieces += split_words(part)
        elif _readings(part):
            pieces.append(part)
        else:
            pieces += re.split("[.,]", part)  # It is a date or a code, such as 05.03.2024.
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
