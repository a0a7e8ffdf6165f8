"""Merges the PDF's text of one block with the model's.

The PDF's characters win. The model's stay only where the PDF has none to give: in formulas, for
glyphs that a font does not name, and for text that is only drawn.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from rapidfuzz.distance import Indel

from lorgnette.documents.reconcile.tokens import (
    FORMULA,
    count_letters,
    digits_of,
    keeps_numbers,
    keys_of,
    tokenize,
    tokenize_prose,
)
from lorgnette.documents.sources.text_layer import UNKNOWN

_RAISED_DIGITS = re.compile(r"\$\s*[_^]\{?[\d\s,+()*-]+\}?\s*\$")  # The PDF's text has these.
_LONE_UNKNOWN = re.compile(rf"(?<!\S){UNKNOWN}(?!\S) ?")
_SPACES = re.compile(r"(\s+)")
_FEWEST_SPACED_DIGITS = 4
_LETTERS_OF_A_GLYPH = 3  # at most, as in the ligature "ffi"


class MergedText(NamedTuple):
    text: str
    models_letters: int  # how many of its letters and digits are the model's
    has_lost_glyphs: bool  # whether neither the PDF nor the model says what some glyph is


class _Piece(NamedTuple):
    """What each text has at one place."""

    pdfs: str
    models: str


def merge_text(pdfs: str, models: str, is_drawn: Callable[[int], bool]) -> MergedText:
    """`is_drawn` tells whether the block has ink for so many letters beside the PDF's words."""
    whole = _Piece(pdfs, models)
    pieces = [whole] if _is_spaced_out(whole) else list(_align(pdfs, models))
    surplus = sum(_surplus(piece) for piece in pieces)
    keeps_surplus = surplus > 0 and is_drawn(surplus)
    parts = []
    models_letters = 0
    for piece in pieces:
        if _is_spaced_out(piece):
            parts.append(piece.models)
        elif _prefers_model(piece) or (keeps_surplus and _is_only_the_models(piece)):
            parts.append(piece.models)
            models_letters += max(1, count_letters(piece.models))
        elif keeps_surplus and _surplus(piece):
            # Neither reading of this place may be lost.
            parts += [piece.pdfs.rstrip(), " ", piece.models.lstrip()]
            models_letters += count_letters(piece.models)
        elif "\n" in piece.models and piece.pdfs.strip() == piece.models.strip():
            parts.append(piece.models)  # It keeps the lines of an address apart.
        else:
            parts.append(piece.pdfs)
    text, has_lost_glyphs = without_ornaments("".join(parts))
    return MergedText(text, models_letters, has_lost_glyphs)


def without_ornaments(text: str) -> tuple[str, bool]:
    """Leaves out unknown glyphs that stand alone, and tells whether any others remain.

    Alone they are bullets and icons. Before a number, though, one may be a sign.
    """

    def remove(glyph: re.Match[str]) -> str:
        is_before_number = text[glyph.end() : glyph.end() + 1].isdigit()
        return glyph[0] if is_before_number and glyph.start() > 0 else ""

    text = _LONE_UNKNOWN.sub(remove, text).strip()
    return text, UNKNOWN in text


def _align(pdfs: str, models: str) -> Iterator[_Piece]:
    """Yields the tokens that both have, and between them all that differs."""
    pdfs_tokens = tokenize(pdfs)
    models_tokens = tokenize_prose(models)
    edits = Indel.opcodes([t.key for t in pdfs_tokens], [t.key for t in models_tokens])
    pdfs_end = 0
    models_end = 0
    for pdfs_first, models_first, length in edits.as_matching_blocks():
        for step in range(length):
            in_pdf = pdfs_tokens[pdfs_first + step]
            in_model = models_tokens[models_first + step]
            yield from _by_word(pdfs[pdfs_end : in_pdf.start], models[models_end : in_model.start])
            yield _Piece(pdfs[in_pdf.start : in_pdf.end], models[in_model.start : in_model.end])
            pdfs_end = in_pdf.end
            models_end = in_model.end
    yield from _by_word(pdfs[pdfs_end:], models[models_end:])


def _by_word(pdfs: str, models: str) -> list[_Piece]:
    """Parts a number that the PDF knows from the unknown words beside it, if the words pair off."""
    if UNKNOWN in pdfs and not _keeps_known_numbers(pdfs, models) and not FORMULA.search(models):
        pdfs_words = _SPACES.split(pdfs)
        models_words = _SPACES.split(models)
        if len(pdfs_words) == len(models_words):
            return list(map(_Piece, pdfs_words, models_words))
    return [_Piece(pdfs, models)]


def _keeps_known_numbers(pdfs: str, models: str) -> bool:
    return keeps_numbers(" ".join(word for word in pdfs.split() if UNKNOWN not in word), models)


def _surplus(piece: _Piece) -> int:
    """The letters that the model wrote here, if they are too many to be a misreading."""
    if piece.pdfs == piece.models or UNKNOWN in piece.pdfs:
        return 0
    letters = count_letters(piece.models)
    if letters <= 2 * count_letters(piece.pdfs) or _prefers_model(piece):
        return 0
    return letters


def _is_only_the_models(piece: _Piece) -> bool:
    return _surplus(piece) > 0 and "".join(keys_of(piece.pdfs)) in "".join(keys_of(piece.models))


def _prefers_model(piece: _Piece) -> bool:
    if piece.pdfs == piece.models or not piece.pdfs.strip():
        return False
    if UNKNOWN in piece.pdfs:
        return _names_unknown_glyphs(piece)
    has_formula = FORMULA.search(_RAISED_DIGITS.sub("", piece.models)) is not None
    return has_formula and _is_faithful_formula(piece)


def _names_unknown_glyphs(piece: _Piece) -> bool:
    """Whether the model wrote all that is known of this place, and something for the rest."""
    pdfs = _compact(piece.pdfs)
    models = _compact(piece.models)
    known = pdfs.replace(UNKNOWN, "")
    unknown = len(pdfs) - len(known)
    if unknown > len(known):
        return 2 * len(models) >= len(pdfs) and _keeps_known_numbers(piece.pdfs, piece.models)
    if FORMULA.search(piece.models):
        return _is_faithful_formula(piece)
    added = len(models) - len(known)
    has_all_known = Indel.distance(known, models) == added
    return has_all_known and 0 < added <= _LETTERS_OF_A_GLYPH * unknown


def _is_faithful_formula(piece: _Piece) -> bool:
    """LaTeX says more than the PDF's row of symbols, but must lose no letter, digit or minus."""
    if digits_of(piece.pdfs) != digits_of(piece.models):
        return False
    if not keeps_numbers(piece.pdfs, piece.models):
        return False
    pdfs = _compact(piece.pdfs).replace("\u2212", "-")
    wanted = Counter(re.findall("[A-Za-z<>=+-]", pdfs))
    if wanted - Counter(_compact(piece.models).replace("\u2212", "-")):
        return False
    prose = keys_of(FORMULA.sub(" ", piece.models))
    pdfs_letters = "".join(keys_of(piece.pdfs))
    return all(key in pdfs_letters for key in prose)


def _is_spaced_out(piece: _Piece) -> bool:
    """Whether the PDF has the same words, but with spaces between their letters."""
    parts = piece.pdfs.split()
    models_parts = piece.models.split()
    if not piece.models.isascii() or "".join(parts) != "".join(models_parts):
        return False
    singles = [part for part in parts if len(part) == 1]
    if len(singles) < _FEWEST_SPACED_DIGITS:  # A few digits may well be numbers of their own.
        singles = list(filter(str.isalpha, singles))
    return len(models_parts) < len(parts) and 2 * len(singles) >= len(parts)


def _compact(text: str) -> str:
    return "".join(unicodedata.normalize("NFKC", text).split())
