"""Checks a formula, which stays the model's LaTeX, against the PDF's symbols."""

import re
from collections import Counter
from dataclasses import replace

from lorgnette.documents.elements import Element
from lorgnette.documents.reconcile.block import Block
from lorgnette.documents.reconcile.segments import Segment, find_segments
from lorgnette.documents.reconcile.tokens import digits_of, keeps_numbers
from lorgnette.documents.sources.text_layer import UNKNOWN, Word

_EQUATION_NUMBER = re.compile(r"\([A-Z]?[\d.-]*\d[a-z]?\)")
_LONG_WORD = re.compile(r"[^\W\d_]{4,}")
_MARKUP = re.compile(r"\\[a-zA-Z]+(?=\s*\{)|\\left|\\right|[\s{}]")
_FEWEST_WORDS_OF_PROSE = 2
_OTHER_DIGITS = "has other digits than the PDF's own text. Compare it with the original"


def words_beside_formula(block: Block) -> list[Word]:
    """Those in its box that the LaTeX lacks: an equation's number, or a line of prose."""
    latex = block.element.text
    words = []
    for segment in find_segments(block.words):
        if is_prose_beside(segment, latex):
            words += segment.words
        elif _is_unwritten_equation_number(segment.words[-1].text, latex):
            words.append(segment.words[-1])
    return words


def is_prose_beside(segment: Segment, latex: str) -> bool:
    """One word that the LaTeX lacks may be a misread name, unless a value is lacking too."""
    plain = _MARKUP.sub("", latex)
    missing = [word for word in _LONG_WORD.findall(segment.text) if word not in plain]
    if len(missing) >= _FEWEST_WORDS_OF_PROSE:
        return True
    return bool(missing) and not keeps_numbers(segment.text, latex)


def _is_unwritten_equation_number(text: str, latex: str) -> bool:
    if not _EQUATION_NUMBER.fullmatch(text):
        return False
    is_tag = f"\\tag{{{text[1:-1]}}}" in "".join(latex.split())
    return not is_tag and text not in _MARKUP.sub("", latex)


def check_formula(block: Block, pages_latex: str) -> Element:
    """`pages_latex` is that of all the page's formulas."""
    element = block.element
    pdfs = " ".join(word.text for word in block.words)
    if UNKNOWN * 2 in pdfs:
        return element
    if block.models_box is None:  # Its words were shared out, so some may be the next formula's.
        lacking = Counter(digits_of(pdfs)) - Counter(digits_of(pages_latex))
        is_right = not lacking and keeps_numbers(pdfs, pages_latex)
    else:
        is_right = digits_of(pdfs) == digits_of(element.text) and keeps_numbers(pdfs, element.text)
    if is_right:
        return element
    return replace(element, problems=(*element.problems, _OTHER_DIGITS))
