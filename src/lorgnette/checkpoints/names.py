"""One module has several names: in the files, in memory, in its authors' code, and in older releases of each."""

import re
from collections.abc import Sequence

# A pattern and its replacement. Several replacements name the equal parts of a fused module, in the order of its rows.
Respelling = tuple[str, str | tuple[str, ...]]


def respell(name: str, rules: Sequence[Respelling]) -> list[str]:
    """Our names for a module or tensor, after each rule in turn."""
    names = [name]
    for pattern, replacement in rules:
        parts = (replacement,) if isinstance(replacement, str) else replacement
        names = [
            *dict.fromkeys(re.sub(pattern, part, each, count=1) for each in names for part in parts)
        ]
    return names
