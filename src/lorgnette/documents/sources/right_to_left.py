"""Puts the glyphs of Hebrew and Arabic words into the order in which they are typed.

A PDF draws them from the left. pdfium turns stretches of letters round, but misplaces the numbers
and punctuation in a word, and turns the letters of a ligature round too. So we go by their places.
"""

import re
import unicodedata
from collections.abc import Iterable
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

Cluster = list[Glyph]  # a letter or a ligature with its vowel marks, in the order of typing


def has_right_to_left(glyphs: Iterable[Glyph]) -> bool:
    return _LETTER.search("".join(glyph.text for glyph in glyphs)) is not None


def is_right_to_left(glyphs: Iterable[Glyph]) -> bool:
    letters = [glyph.text[0] for glyph in glyphs if glyph.text[0].isalpha()]
    return 2 * len(_LETTER.findall("".join(letters))) > len(letters)


def clusters_from_the_left(glyphs: list[Glyph]) -> list[Cluster]:
    """Takes glyphs of one line that no space parts."""
    letters = [glyph for glyph in glyphs if not _is_mark(glyph)]
    if not letters:
        return [glyphs]
    clusters = [
        _as_typed(list(pieces)) for _, pieces in groupby(letters, lambda glyph: (glyph.x, glyph.y))
    ]
    clusters.sort(key=lambda cluster: cluster[0].start + cluster[0].end)
    if len(letters) < len(glyphs):
        _add_marks(clusters, glyphs)
    return clusters


def in_order_of_typing(clusters: list[Cluster]) -> list[Glyph]:
    """Takes the clusters of one word from the left."""
    kinds = "".join(map(_kind, clusters))
    glyphs = []
    for stretch in reversed(list(_STRETCH.finditer(kinds))):
        for cluster in clusters[stretch.start() : stretch.end()]:
            glyphs += cluster
    # Some fonts name a bracket by its shape and others by its meaning, so only its place can tell.
    inner = [index for index, glyph in enumerate(glyphs) if glyph.text.isalnum()]
    if inner:
        for glyph in glyphs[: inner[0]]:
            glyph.text = glyph.text.translate(_OPENING)
        for glyph in glyphs[inner[-1] + 1 :]:
            glyph.text = glyph.text.translate(_CLOSING)
    return glyphs


def _is_mark(glyph: Glyph) -> bool:
    return unicodedata.category(glyph.text[0]) == "Mn"


def _kind(cluster: Cluster) -> str:
    return _KINDS.get(unicodedata.bidirectional(cluster[0].text[0]), "R")


def _as_typed(pieces: list[Glyph]) -> Cluster:
    """The letters of one glyph come turned round or not, depending on how the font names it."""
    text = "".join(piece.text for piece in pieces)
    if text not in _LIGATURES and text[::-1] in _LIGATURES:
        return pieces[::-1]
    return pieces


def _add_marks(clusters: list[Cluster], glyphs: list[Glyph]) -> None:
    """A mark stands just before or after its letter in the PDF, and is drawn over or under it."""
    cluster_of = {id(glyph): cluster for cluster in clusters for glyph in cluster}
    previous = None
    waiting: list[Glyph] = []
    for glyph in glyphs:
        if _is_mark(glyph):
            waiting.append(glyph)
            continue
        following = cluster_of[id(glyph)]
        for mark in waiting:
            _nearer(mark, previous or following, following).append(mark)
        previous = following
        waiting = []
    if previous is not None:
        previous += waiting


def _nearer(mark: Glyph, one: Cluster, other: Cluster) -> Cluster:
    x, y = mark.ink.centre

    def distance(cluster: Cluster) -> float:
        letter_x, letter_y = cluster[0].ink.centre
        return abs(letter_y - y) if mark.run.direction % 180 else abs(letter_x - x)

    return min(one, other, key=distance)
