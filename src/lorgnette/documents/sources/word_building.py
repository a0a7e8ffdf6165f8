"""Joins a page's glyphs into words, spelled as a person would type them."""

import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby, pairwise

from lorgnette.documents.elements import Box, bounds
from lorgnette.documents.sources import right_to_left
from lorgnette.documents.sources.glyph_order import NARROWEST_SPACE, in_drawn_order
from lorgnette.documents.sources.glyphs import Glyph
from lorgnette.documents.sources.text_layer import Word

# These distances are shares of the font's size.
_WORD_GAP = 0.5  # parts two glyphs even where the PDF has no space
_LINE_STEP = 0.7  # between the baselines of two lines
_ASCENT = 0.8
_DESCENT = 0.2
_COPY_OFFSET = 0.12  # Text is made bold by drawing it again this near.
_SHADOW_OFFSET = 0.3  # A shadow lies farther off. The second "l" of "ll" may too, but on one line.
_SAME_BASELINE = 0.04

# A superscript or a subscript, against the text beside it.
_SCRIPT_SIZE = 0.88
_SCRIPT_GAP = 0.6
_SUPERSCRIPT_RISE = 0.2
_SUBSCRIPT_DROP = 0.08
_SCRIPT_CHARACTERS = "0123456789+-\u2212\u2013()"
_SUPERSCRIPTS = str.maketrans(_SCRIPT_CHARACTERS, "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻⁻⁻⁽⁾")
_SUBSCRIPTS = str.maketrans(_SCRIPT_CHARACTERS, "₀₁₂₃₄₅₆₇₈₉₊₋₋₋₍₎")
_SCRIPT_FORMS = {"sup": _SUPERSCRIPTS, "sub": _SUBSCRIPTS}
# A longer stretch is rather a line of text beside a large initial.
_SCRIPT_WITH_LETTERS = re.compile(r"(?=.*[^\W\d_]).{1,12}")
_SCRIPT = re.compile(rf"[{re.escape(_SCRIPT_CHARACTERS)},*]*\d[{re.escape(_SCRIPT_CHARACTERS)},*]*")

# Ligatures, the shapes of Arabic letters, and radicals that fonts give for Chinese characters.
_PRESENTATION_FORM = re.compile("[\u2e80-\u2fdf\ufb00-\ufdff\ufe70-\ufefc]")
# TeX draws an accent as a glyph of its own.
_ACCENTS = {
    "`": "\u0300",
    "\u00b4": "\u0301",
    "\u02c6": "\u0302",
    "\u02dc": "\u0303",
    "\u00af": "\u0304",
    "\u02d8": "\u0306",
    "\u02d9": "\u0307",
    "\u00a8": "\u0308",
    "\u02da": "\u030a",
    "\u02dd": "\u030b",
    "\u02c7": "\u030c",
    "\u00b8": "\u0327",
    "\u02db": "\u0328",
}


def split_words(glyphs: Sequence[Glyph]) -> list[list[Glyph]]:
    """Gives each word's glyphs. It changes their text, and marks those that are scripts."""
    glyphs = in_drawn_order(_with_accents_on_letters(_without_copies(glyphs)))
    _mark_scripts(glyphs)
    if right_to_left.has_right_to_left(glyphs):
        lines = _split(glyphs, _starts_line)
        return [word for line in lines for word in _words_of_mixed_line(line)]
    return list(_split(glyphs, _starts_word))


def _without_copies(glyphs: Sequence[Glyph]) -> list[Glyph]:
    kept: list[Glyph] = []
    follows_copy = False
    # For each character, the glyphs that are near each square. A square is one em wide.
    seen: dict[tuple[str, int, int, int], list[Glyph]] = defaultdict(list)
    for glyph in glyphs:
        reach = _SHADOW_OFFSET * glyph.run.size
        side = max(1, round(glyph.run.size))
        near = seen.get((glyph.text, side, int(glyph.x // side), int(glyph.y // side)))
        if near and any(_is_copy(glyph, other) for other in near):
            follows_copy = True
            continue
        if follows_copy:  # pdfium measured the gap from the copy.
            glyph.follows_space = _is_after_space(kept[-1], glyph)
        follows_copy = False
        kept.append(glyph)
        for column in {int((glyph.x - reach) // side), int((glyph.x + reach) // side)}:
            for row in {int((glyph.y - reach) // side), int((glyph.y + reach) // side)}:
                seen[glyph.text, side, column, row].append(glyph)
    return kept


def _is_copy(glyph: Glyph, other: Glyph) -> bool:
    if glyph.run is other.run:  # The letters of a ligature share one place too.
        return False
    size = glyph.run.size
    is_off_the_line = abs(other.baseline - glyph.baseline) > _SAME_BASELINE * size
    reach = _SHADOW_OFFSET if is_off_the_line else _COPY_OFFSET
    return math.hypot(other.x - glyph.x, other.y - glyph.y) < reach * size


def _is_after_space(previous: Glyph, glyph: Glyph) -> bool:
    is_apart = previous.gap_to(glyph) > NARROWEST_SPACE * glyph.run.size
    return is_apart or _starts_line(previous, glyph)


def _with_accents_on_letters(glyphs: list[Glyph]) -> list[Glyph]:
    kept = []
    for index, glyph in enumerate(glyphs):
        letter = _letter_under(glyphs, index) if glyph.text in _ACCENTS else None
        if letter is None:
            kept.append(glyph)
            continue
        letter.text = letter.text.replace("\u0131", "i") + _ACCENTS[glyph.text]  # a dotless i
        if index + 1 < len(glyphs):
            following = glyphs[index + 1]
            if following is letter:
                letter.follows_space = glyph.follows_space
            elif following.cell.left - letter.cell.right < 0.1 * letter.run.size:
                following.follows_space = False  # pdfium measured its gap from the accent.
    return kept


def _letter_under(glyphs: list[Glyph], index: int) -> Glyph | None:
    accent = glyphs[index]
    x, _ = accent.ink.centre
    for letter in glyphs[index + 1 : index + 2] + glyphs[max(0, index - 1) : index]:
        is_near = abs(letter.y - accent.y) < _LINE_STEP * letter.run.size
        if letter.text[0].isalpha() and is_near and letter.ink.left < x < letter.ink.right:
            return letter
    return None


def _mark_scripts(glyphs: list[Glyph]) -> None:
    """Writes raised and lowered numbers as such, or 10 squared would read as 102.

    Unicode has no such forms of most letters, so those are marked for a style.
    """

    def level(glyph: Glyph) -> tuple[int, int]:
        return round(2 * glyph.run.size), round(glyph.baseline)

    stretches = [list(stretch) for _, stretch in groupby(glyphs, level)]
    for index, stretch in enumerate(stretches):
        text = "".join(glyph.text for glyph in stretch)
        is_number = _SCRIPT.fullmatch(text) is not None
        if not is_number and not _SCRIPT_WITH_LETTERS.fullmatch(text):
            continue
        script = ""
        if index > 0:
            script = _script(stretch[0], beside=stretches[index - 1][-1])
        if not script and index + 1 < len(stretches):
            script = _script(stretch[-1], beside=stretches[index + 1][0])
            if script == "sub":
                continue  # A note's number stands before its text, but a subscript does not.
        for glyph in stretch if script else ():
            if is_number:
                glyph.text = glyph.text.translate(_SCRIPT_FORMS[script])
            else:
                glyph.script = script


def _script(glyph: Glyph, beside: Glyph) -> str:
    """Gives "sup", "sub", or nothing for a glyph that is neither."""
    size = beside.run.size
    if glyph.run.size > _SCRIPT_SIZE * size or beside.gap_to(glyph) > _SCRIPT_GAP * size:
        return ""
    rise = (beside.baseline - glyph.baseline) / size
    if _SUPERSCRIPT_RISE < rise < _LINE_STEP:
        return "sup"
    if _SUBSCRIPT_DROP < -rise < _LINE_STEP / 2:
        return "sub"
    return ""


def _split(glyphs: list[Glyph], starts: Callable[[Glyph, Glyph], bool]) -> Iterator[list[Glyph]]:
    part = glyphs[:1]
    for previous, glyph in pairwise(glyphs):
        if starts(previous, glyph):
            yield part
            part = []
        part.append(glyph)
    if part:
        yield part


def _starts_line(previous: Glyph, glyph: Glyph) -> bool:
    if glyph.run is not previous.run and glyph.run.direction != previous.run.direction:
        return True
    size = max(previous.run.size, glyph.run.size)
    return abs(glyph.baseline - previous.baseline) > _LINE_STEP * size


def _starts_word(previous: Glyph, glyph: Glyph) -> bool:
    return glyph.follows_space or _starts_line(previous, glyph) or _is_apart(previous, glyph)


def _is_apart(previous: Glyph, glyph: Glyph) -> bool:
    return previous.gap_to(glyph) > _WORD_GAP * max(previous.run.size, glyph.run.size)


def _words_of_mixed_line(line: list[Glyph]) -> Iterator[list[Glyph]]:
    """Takes a line of a page on which some text runs from right to left."""
    if not right_to_left.has_right_to_left(line):
        yield from _split(line, _starts_word)
        return
    line = right_to_left.with_marks_on_letters(line)
    runs_leftwards = right_to_left.is_right_to_left(line)
    for unspaced in _split(line, lambda _, glyph: glyph.follows_space):
        if not runs_leftwards and not right_to_left.has_right_to_left(unspaced):
            yield from _split(unspaced, _starts_word)
            continue
        clusters = right_to_left.clusters_from_the_left(unspaced)
        words = [clusters[:1]]
        for previous, cluster in pairwise(clusters):
            # pdfium may move the space at a change of direction, so the gap must show it.
            if previous[0].gap_to(cluster[0]) > NARROWEST_SPACE * cluster[0].run.size:
                words.append([])
            words[-1].append(cluster)
        yield from map(right_to_left.in_order_of_typing, reversed(words))


def spell_glyphs(glyphs: list[Glyph]) -> str:
    text = "".join(glyph.text for glyph in glyphs).replace("\xad", "-")  # This one is drawn.
    text = _PRESENTATION_FORM.sub(lambda form: unicodedata.normalize("NFKC", form[0]), text)
    return unicodedata.normalize("NFC", text)


def to_word(glyphs: list[Glyph], order: int) -> Word:
    # The middle glyph decides among those of one size, since the first may be a bracket or a sign.
    largest = max(glyph.run.size for glyph in glyphs)
    full_size = [glyph for glyph in glyphs if glyph.run.size > _SCRIPT_SIZE * largest]
    main = full_size[len(full_size) // 2]
    return Word(
        text=spell_glyphs(glyphs),
        box=_line_box(glyphs, main),
        size=main.run.size,
        turn=main.run.direction,
        font=main.run.font,
        is_bold=main.run.is_bold,
        order=order,
    )


def _line_box(glyphs: list[Glyph], main: Glyph) -> Box:
    """Its height follows from the size alone, because fonts state all sorts of ascents."""
    box = bounds(glyph.cell for glyph in glyphs)
    ascent = _ASCENT * main.run.size
    descent = _DESCENT * main.run.size
    if main.run.is_vertical:
        return box
    match main.run.turn:
        case 0:
            return box._replace(top=main.y - ascent, bottom=main.y + descent)
        case 90:
            return box._replace(left=main.x - descent, right=main.x + ascent)
        case 180:
            return box._replace(top=main.y - descent, bottom=main.y + ascent)
        case 270:
            return box._replace(left=main.x - ascent, right=main.x + descent)
    return bounds(glyph.ink for glyph in glyphs)
