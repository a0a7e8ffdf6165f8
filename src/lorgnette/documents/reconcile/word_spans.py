"""Carries the styles and links of the PDF's words over to the text that was written from them."""

import re
from collections.abc import Sequence

from rapidfuzz.distance import Levenshtein

from lorgnette.documents.elements import Span, Spans
from lorgnette.documents.markup.spans import spans_from_styles
from lorgnette.documents.reconcile.tokens import FORMULA, aligned_runs
from lorgnette.documents.sources.text_layer import Word

_Styles = frozenset[tuple[str, str]]  # the tags and values of one character's spans

_WORD = re.compile(r"\S+")
_SAID_BY_LATEX = ("em", "sup", "sub")


def spans_from_words(text: str, words: Sequence[Word], *, has_formulas: bool) -> Spans:
    """The text may differ from the words, as where a bullet or a hyphen was left out."""
    if not any(word.spans for word in words):
        return ()
    styles = _with_gaps_filled(_matched_styles(text, words))
    for formula in FORMULA.finditer(text) if has_formulas else ():
        # No style may begin or end within a formula.
        start, end = formula.span()
        shared = frozenset.intersection(*styles[start:end])
        kept = frozenset(style for style in shared if style[0] not in _SAID_BY_LATEX)
        styles[start:end] = [kept] * (end - start)
    spans = (_trimmed(span, text) for span in spans_from_styles(styles))
    return tuple(sorted(span for span in spans if span.start < span.end))


def _matched_styles(text: str, words: Sequence[Word]) -> list[_Styles | None]:
    """For each character of the text, or None if no word has it, as with a space."""
    styles: list[_Styles | None] = [None] * len(text)
    own_words = list(_WORD.finditer(text))
    runs = aligned_runs([word.text for word in words], [word[0] for word in own_words])
    # Whole words are matched first, so that a bullet "o" is not taken for a word's first letter.
    for _, in_pdf, in_text in runs:
        pdfs = words[in_pdf]
        own = own_words[in_text]
        pdfs_styles = [each for word in pdfs for each in _character_styles(word)]
        places = [place for word in own for place in range(*word.span())]
        pdfs_text = "".join(word.text for word in pdfs)
        own_text = "".join(word[0] for word in own)
        matches = Levenshtein.opcodes(pdfs_text, own_text).as_matching_blocks()
        for pdfs_start, own_start, count in matches:
            for offset in range(count):
                styles[places[own_start + offset]] = pdfs_styles[pdfs_start + offset]
    return styles


def _character_styles(word: Word) -> list[_Styles]:
    return [
        frozenset((span.tag, span.value) for span in word.spans if span.start <= index < span.end)
        for index in range(len(word.text))
    ]


def _with_gaps_filled(styles: list[_Styles | None]) -> list[_Styles]:
    """A character without a match gets the styles that the matches on both sides of it share."""
    filled: list[_Styles] = []
    gap = 0
    for own in [*styles, frozenset()]:
        if own is None:
            gap += 1
            continue
        before = filled[-1] if filled else frozenset()
        filled += [before & own] * gap
        filled.append(own)
        gap = 0
    return filled[:-1]


def _trimmed(span: Span, text: str) -> Span:
    covered = text[span.start : span.end]
    start = span.start + len(covered) - len(covered.lstrip())
    return span._replace(start=start, end=span.start + len(covered.rstrip()))
