"""Which pages of a file to convert."""

import re
from dataclasses import dataclass
from typing import Self

from lorgnette.core.errors import InputError


@dataclass(frozen=True)
class Selection:
    """Inclusive spans of page numbers, from 1. A span without an end runs to the file's last page."""

    spans: tuple[tuple[int, int | None], ...] = ((1, None),)

    @classmethod
    def parse(cls, text: str) -> Self:
        spans = []
        for part in text.split(","):
            match = re.fullmatch(r"\s*(\d+)\s*(?:(-)\s*(\d+)?\s*)?", part)
            if match is None:
                raise InputError(f"{part!r} is not a page or a range. Write pages like 1-3,7,10-")
            first = int(match[1])
            last = int(match[3]) if match[3] else None if match[2] else first
            if first < 1 or (last is not None and last < first):
                raise InputError(
                    f"{part!r} names no page. Pages count from 1 and ranges run upwards, like 1-3"
                )
            spans.append((first, last))
        return cls(tuple(spans))

    def within(self, count: int) -> list[int]:
        return sorted(
            {
                page
                for first, last in self.spans
                for page in range(first, min(last or count, count) + 1)
            }
        )

    def beyond(self, count: int) -> str:
        """What was asked for past the last of `count` pages, as the user would write it."""
        parts = []
        for first, last in self.spans:
            if (last or first) > count:
                start = max(first, count + 1)
                parts.append(str(start) if start == last else f"{start}-{last or ''}")
        return ",".join(parts)
