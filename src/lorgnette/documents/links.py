"""Which targets a link in a converted document may have."""

import re

LONGEST_TARGET = 2048  # characters, which is what browsers and servers commonly take

# Any other scheme may run a script, start a program or open a file on the reader's machine.
_SAFE_TARGET = re.compile(r"(?:(?:https?|ftp)://|mailto:|tel:)[^\x00-\x1f\x7f]+", re.IGNORECASE)


def is_safe_target(target: str) -> bool:
    return len(target) <= LONGEST_TARGET and _SAFE_TARGET.fullmatch(target) is not None
