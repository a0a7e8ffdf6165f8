"""Works out a heading's level from its number and its looks, and from the headings before it."""

from collections import Counter
from dataclasses import dataclass, field
from typing import cast

from lorgnette.documents.assemble.prominence import Prominence
from lorgnette.documents.assemble.section_numbers import (
    CHAPTER,
    DECIMAL,
    PART,
    WORD,
    SectionNumber,
    is_next,
)

TOP_LEVEL = 2  # Level 1 is the title's.
_MOST_STYLES = 64  # that are remembered
_FAR_LARGER = 1.4  # times the size of another heading


@dataclass
class _Style:
    """One way in which the document sets its headings, and the levels that those have had."""

    prominence: Prominence
    stated: Counter[int] = field(default_factory=Counter)  # by a bookmark, a tag or a number
    guessed: Counter[int] = field(default_factory=Counter)

    @property
    def uses(self) -> int:
        return self.stated.total() + self.guessed.total()


@dataclass(frozen=True)
class _Section:
    level: int
    number: SectionNumber | None
    style: _Style | None


class Outline:
    """The sections that are open, and the styles that have been seen."""

    def __init__(self) -> None:
        self._open: list[_Section] = []  # from the outermost inwards
        self._styles: list[_Style] = []
        self.has_had_subsections = False

    def add(
        self,
        number: SectionNumber | None,
        prominence: Prominence | None,
        *,
        stated: int | None,
        models_level: int,
    ) -> int:
        """Gives the heading's level. `stated` is the one that the file itself gives it."""
        style = None if prominence is None else self._style_of(prominence)
        if stated is None and number is not None:
            number = self._as_letter(number)
            stated = self._level_by_number(number, style)
        if stated is not None:
            level = stated
        elif style is not None:
            level = self._level_by_style(style)
        else:
            level = models_level
        if style is not None:
            votes = style.guessed if stated is None else style.stated
            votes[level] += 1
        self.has_had_subsections |= level > TOP_LEVEL
        self._open = [section for section in self._open if section.level < level]
        self._open.append(_Section(level, number, style))
        return level

    def close_sections(self) -> None:
        """After this, no later heading is put under one of those so far."""
        self._open.clear()

    def _style_of(self, prominence: Prominence) -> _Style:
        alike = [style for style in self._styles if prominence.compare(style.prominence) == 0]
        if alike:
            return min(alike, key=lambda style: abs(style.prominence.size - prominence.size))
        if len(self._styles) == _MOST_STYLES:
            self._styles.remove(min(self._styles, key=lambda style: style.uses))
        self._styles.append(_Style(prominence))
        return self._styles[-1]

    def _as_letter(self, number: SectionNumber) -> SectionNumber:
        """After "H.", an "I." is a letter and no Roman numeral."""
        letter = number._replace(scheme="A")
        may_be_letter = number.scheme == "I" and len(number.counts[0]) == 1
        if may_be_letter and any(_follows(section, letter) for section in self._open):
            return letter
        return number

    def _level_by_number(self, number: SectionNumber, style: _Style | None) -> int | None:
        if number.scheme == DECIMAL:
            return self._level_of_decimal(number, style)
        if number.scheme == PART:
            return TOP_LEVEL
        numbered = [section for section in self._open if section.number is not None]
        for section in reversed(numbered):
            if _follows(section, number) and not _are_other_fonts(section.style, style):
                return section.level
            counts = cast(SectionNumber, section.number).counts
            if number.scheme == "1" and len(counts) > 1 and is_next(counts[0], number.counts[0]):
                return max(TOP_LEVEL, section.level - len(counts) + 1)  # "5" follows "4.3".
        if number.scheme == WORD:
            return None  # Such a number tells only that the heading is one of a series.
        parts = [section for section in numbered if _scheme_of(section) == PART]
        top_level = parts[-1].level + 1 if parts else TOP_LEVEL
        if number.scheme == CHAPTER:
            return top_level
        is_new_scheme = number.is_first and number.scheme not in map(_scheme_of, numbered)
        if style is not None and style.stated and style.prominence.is_exact and not is_new_scheme:
            return None  # The headings that look the same tell more than a single number.
        for section in reversed(self._open):
            if _holds_numbered(section, number, style):
                return section.level + 1
        return None if style is None else top_level

    def _level_of_decimal(self, number: SectionNumber, style: _Style | None) -> int | None:
        """A section 2.1.3 lies one level below 2.1, and two below 2 or Chapter 2."""
        depth = len(number.counts)
        for section in reversed(self._open):
            counts = () if section.number is None else section.number.counts
            is_related = counts[:1] == number.counts[:1]
            # Below a part and a chapter, a heading with a single number is rather a step in a list.
            if is_related and (len(counts) > 1 or section.level < TOP_LEVEL + 2):
                return section.level + depth - len(counts)
        if style is not None and style.guessed and not style.stated:
            return None  # No heading in its style had a number, so it may be "3.5 million users".
        return TOP_LEVEL + depth - 1

    def _level_by_style(self, style: _Style) -> int:
        if style.stated:
            return _usual(style.stated)
        level = TOP_LEVEL
        for section in self._open:
            if section.style is style:
                return section.level
            if section.style is None or section.style.prominence.compare(style.prominence) > 0:
                level = section.level + 1
        # Where a document skips a level, a heading keeps that of the others that look the same.
        return max(level, _usual(style.guessed)) if style.guessed else level


def _usual(levels: Counter[int]) -> int:
    return levels.most_common(1)[0][0]


def _scheme_of(section: _Section) -> str | None:
    return None if section.number is None else section.number.scheme


def _follows(section: _Section, number: SectionNumber) -> bool:
    earlier = section.number
    if earlier is None or earlier.scheme != number.scheme:
        return False
    return is_next(earlier.counts[-1], number.counts[-1])


def _are_other_fonts(one: _Style | None, other: _Style | None) -> bool:
    if one is None or other is None or one is other:
        return False
    return one.prominence.is_exact and other.prominence.is_exact


def _holds_numbered(section: _Section, number: SectionNumber, style: _Style | None) -> bool:
    """Whether a heading with a single number, which follows no other, belongs under a section."""
    order = 0
    if section.style is not None and style is not None:
        order = section.style.prominence.compare(style.prominence)
    if section.number is None:
        if order <= 0 or section.style is None or style is None:
            return False
        # A preface may be set a little larger than the chapters, and is no parent of theirs.
        is_far_larger = section.style.prominence.size >= _FAR_LARGER * style.prominence.size
        return is_far_larger or section.style.uses > 1
    starts_a_scheme = number.is_first and section.number.scheme != number.scheme
    return order > 0 or (order == 0 and starts_a_scheme)
