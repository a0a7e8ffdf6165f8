"""Checks a formula, which stays the model's LaTeX, against the PDF's symbols."""

import re
from dataclasses import replace

from lorgnette.documents.elements import Element
from lorgnette.documents.reconcile.block import Block
from lorgnette.documents.reconcile.segments import find_segments
from lorgnette.documents.reconcile.tokens import digits_of
from lorgnette.documents.sources.text_layer import UNKNOWN, Word

_EQUATION_NUMBER = re.compile(r"\([A-Z]?[\d.-]*\d[a-z]?\)")
_LONG_WORD = re.compile(r"[^\W\d_]{4,}")
_FEWEST_WORDS_OF_PROSE = 2


def words_beside_formula(block: Block) -> list[Word]:
    """Those in its box that the LaTeX lacks: an equation's number, or a line of prose."""
    latex = re.sub(r"\\[a-zA-Z]+(?=\s*\{)|\\left|\\right|[\s{}]", "", block.element.text)
    words = []
    for segment in find_segments(block.words):
        if _EQUATION_NUMBER.fullmatch(segment.text):
            is_written = segment.text in latex or f"\\tag{{{segment.text[1:-1]}}}" in re.sub(
                r"\s", "", block.element.text
            )
        else:
            missing = [word for word in _LONG_WORD.findall(segment.text) if word not in latex]
            is_written = len(missing) < _FEWEST_WORDS_OF_PROSE
        if not is_written:
            words += segment.words
    return words


def check_formula(block: Block) -> Element:
    element = block.element
    pdfs = " ".join(word.text for word in block.words)
    if block.models_box is None or UNKNOWN * 2 in pdfs:  # Its words are then only a guess.
        return element
    if digits_of(pdfs) == digits_of(element.text):
        return element
    problem = "has other digits than the PDF's own text. Compare it with the original"
    return replace(element, problems=(*element.problems, problem))
