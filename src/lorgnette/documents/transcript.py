"""What the model made of a page. This is all that a job's record keeps of it."""

from dataclasses import dataclass
from typing import NamedTuple


class ScoredNumber(NamedTuple):
    """A number that the model wrote, and how likely the model found it."""

    text: str
    previous_word: str  # This tells it from the page's other numbers with the same digits.
    probability: float  # of its least likely token


@dataclass(frozen=True)
class Transcript:
    """The record stores it as JSON, so its fields keep their names and a new one has a default."""

    markup: str  # "doctags" or "markdown"; for the answer to a question, "json" or "text"
    raw: str = ""
    rotation: int = 0  # the degrees clockwise by which the page was turned for the model
    problems: tuple[str, ...] = ()
    fields: tuple[tuple[str, str], ...] = ()  # the names and values of a form that `raw` lacks
    failed: bool = False  # whether a later run should read the page again
    # The numbers of `raw` that were less than certain, if the model was asked for logprobs.
    numbers: tuple[ScoredNumber, ...] = ()
