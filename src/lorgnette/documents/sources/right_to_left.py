"""Puts the glyphs of Hebrew and Arabic words into the order in which they are typed.

A PDF draws them from the left. pdfium turns stretches of letters round, but misplaces the numbers
and punctuation in a word, and turns the letters of a ligature round too. So we go by their places.
"""

import re
import unicodedata
from bisect import bisect
from collections.abc import Iterable
from functools import partial
from itertools import groupby

from lorgnette.documents.sources.glyphs import Glyph

_LETTER = re.compile(
    "[\u05d0-\u05f4\u0620-\u064a\u066e-\u06d3\u06fa-\u08c9\ufb1d-\ufdfb\ufe70-\ufefc]"
)
# The stretches that run to the right even here, in terms of `_kind`: Latin words and numbers, with
# the separators inside them and the signs of their units.
_STRETCH = re.compile(r"%*L+(?:%*\.L+)*%*|.")
_KINDS = {"L": "L", "EN": "L", "AN": "L", "CS": ".", "ES": ".", "ET": "%"}  # of Unicode's classes
_LIGATURES = {unicodedata.normalize("NFKC", chr(code)) for code in range(0xFB4F, 0xFEFD)}
_OPENING = str.maketrans(")]}", "([{")
_CLOSING = str.maketrans("([{", ")]}")
_LEAST_SPACE = 0.12  # of the font's size

Cluster = list[Glyph]  # a letter, or the letters of a ligature, in the order of typing


def has_right_to_left(glyphs: Iterable[Glyph]) -> bool:
    return _LETTER.search("".join(glyph.text for glyph in glyphs)) is not None


def is_right_to_left(glyphs: Iterable[Glyph]) -> bool:
    letters = [glyph.text[0] for glyph in glyphs if glyph.text[0].isalpha()]
    return 2 * len(_LETTER.findall("".join(letters))) > len(letters)


def with_marks_on_letters(line: list[Glyph]) -> list[Glyph]:
    """Adds each vowel mark to the text of the letter that it is drawn over or under.

    The PDF may have it anywhere in the line, and pdfium may put spaces around it.
    """
    letters: list[Glyph] = []
    marks = []
    follows_mark = False
    for glyph in line:
        if unicodedata.category(glyph.text[0]) == "Mn":
            marks.append(glyph)
            follows_mark = True
            continue
        if follows_mark and letters:
            glyph.follows_space = glyph.gap_to(letters[-1]) > _LEAST_SPACE * glyph.run.size
        follows_mark = False
        letters.append(glyph)
    if not letters:
        return line
    by_place = sorted(letters, key=_place)
    for mark in marks:
        index = bisect(by_place, _place(mark), key=_place)
        beside = by_place[max(0, index - 1) : index + 1]
        min(beside, key=partial(_distance, mark)).text += mark.text
    return letters


def clusters_from_the_left(glyphs: list[Glyph]) -> list[Cluster]:
    """Takes glyphs of one line that no space parts."""
    clusters = [
        _as_typed(list(pieces)) for _, pieces in groupby(glyphs, lambda glyph: (glyph.x, glyph.y))
    ]
    return sorted(clusters, key=lambda cluster: cluster[0].start + cluster[0].end)


def in_order_of_typing(clusters: list[Cluster]) -> list[Glyph]:
    """Takes the clusters of one word from the left."""
    kinds = "".join(map(_kind, clusters))
    glyphs = []
    for stretch in reversed(list(_STRETCH.finditer(kinds))):
        for cluster in clusters[stretch.start() : stretch.end()]:
            glyphs += cluster
    # Some fonts name a bracket by its shape and others by its meaning, so only its place can tell.
    inner = [index for index, glyph in enumerate(glyphs) if glyph.text[0].isalnum()]
    if inner:
        for glyph in glyphs[: inner[0]]:
            glyph.text = glyph.text.translate(_OPENING)
        for glyph in glyphs[inner[-1] + 1 :]:
            glyph.text = glyph.text.translate(_CLOSING)
    return glyphs


def _kind(cluster: Cluster) -> str:
    return _KINDS.get(unicodedata.bidirectional(cluster[0].text[0]), "R")


def _as_typed(pieces: list[Glyph]) -> Cluster:
    """The letters of one glyph come turned round or not, depending on how the font names it."""
    text = "".join(piece.text[0] for piece in pieces)
    if text not in _LIGATURES and text[::-1] in _LIGATURES:
        return pieces[::-1]
    return pieces


def _place(glyph: Glyph) -> float:
    """Of the middle of its ink, along its line."""
    x, y = glyph.ink.centre
    return y if glyph.run.direction % 180 else x


def _distance(one: Glyph, other: Glyph) -> float:
    return abs(_place(one) - _place(other))
