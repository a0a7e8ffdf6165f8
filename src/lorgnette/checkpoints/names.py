"""Translates the names of modules and tensors into ours.

One module has several names: in the checkpoint's files, in transformers' classes, in its authors'
code, and in older releases of each.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple


class Rename(NamedTuple):
    """A regular expression, and what replaces its first match in a name."""

    pattern: str
    # Several replacements name the equal parts of a fused module, in the order of its rows.
    replacement: str | tuple[str, ...]


def our_names(name: str, renames: Sequence[Rename]) -> list[str]:
    """Applies the renames in order. Returns one name, or one for each part of a fused module."""
    names = [name]
    for pattern, replacement in renames:
        parts = (replacement,) if isinstance(replacement, str) else replacement
        renamed = [re.sub(pattern, part, old, count=1) for old in names for part in parts]
        # A name that the pattern does not match has come out unchanged once for each part.
        names = list(dict.fromkeys(renamed))
    return names
