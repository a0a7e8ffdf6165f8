"""Which pages of a file to convert."""

import re
from dataclasses import dataclass
from typing import NamedTuple, Self

from lorgnette.core import checks
from lorgnette.core.errors import InputError

_LONGEST_SELECTION = 1 << 17  # characters, which is as much as one argument of a command may have
_LONGEST_LISTING = 100  # characters of a selection that a message repeats
_RANGE = re.compile(r"(?P<first>\d{1,18})\s*(?P<dash>-\s*(?P<last>\d{1,18})?)?")


class PageRange(NamedTuple):
    """Both ends are included, and pages count from 1."""

    first: int
    last: int | None  # None runs to the end of the file.


@dataclass(frozen=True)
class Selection:
    ranges: tuple[PageRange, ...] = (PageRange(1, None),)

    @classmethod
    def parse(cls, text: str) -> Self:
        """Reads a text like "1-3,7,10-"."""
        parts = checks.text("pages", text, _LONGEST_SELECTION).split(",")
        return cls(tuple(map(_parse_range, parts)))

    def within(self, page_count: int) -> list[int]:
        """The selected pages that a file has, in order and each once."""
        pages: list[int] = []
        for first, last in sorted(self.ranges, key=lambda page_range: page_range.first):
            if pages:
                first = max(first, pages[-1] + 1)
            pages += range(first, min(last or page_count, page_count) + 1)
        return pages

    def beyond(self, page_count: int) -> str:
        """The selected pages that a file lacks, as the user would write them."""
        parts = []
        for first, last in self.ranges:
            if (last or first) <= page_count:
                continue
            first_missing = max(first, page_count + 1)
            if first_missing == last:
                parts.append(str(last))
            else:
                parts.append(f"{first_missing}-{last or ''}")
        listing = ",".join(parts)
        if len(listing) > _LONGEST_LISTING:
            return listing[:_LONGEST_LISTING].rpartition(",")[0] + ", and others"
        return listing


def _parse_range(text: str) -> PageRange:
    match = _RANGE.fullmatch(text.strip())
    if match is None:
        raise InputError(
            f"{checks.show(text)} is not a page or a range. Write pages like 1-3,7,10-", "pages"
        )
    first = int(match["first"])
    last: int | None = first
    if match["dash"]:
        last = int(match["last"]) if match["last"] else None
    if first < 1 or (last is not None and last < first):
        raise InputError(
            f"{checks.show(text)} names no page. "
            "Pages count from 1 and ranges run upwards, like 1-3",
            "pages",
        )
    return PageRange(first, last)
