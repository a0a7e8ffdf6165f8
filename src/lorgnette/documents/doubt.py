"""A reason to doubt a whole page. docs/convert.md lists them for users."""

from typing import NamedTuple

COMPARE = "Compare it with the original"
# Each message that compares an answer with the text layer says this, also in old records.
TEXT_LAYER = "the PDF's own text"


class Doubt(NamedTuple):
    message: str
    cost: float  # roughly the share of the page that is wrong, by which attempts are ranked
