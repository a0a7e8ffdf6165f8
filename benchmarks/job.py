"""What an engine is asked to do, and what it reports. Both cross a process boundary as JSON."""

from dataclasses import dataclass, field
from typing import Any, Self

PROMPT = "Convert this page to docling."
TEXT = (
    "The committee met on Tuesday to review the budget, and agreed to publish its findings. " * 100
)
TEXT_CONTEXT, TEXT_TOKENS = 1000, 200  # the text request's prompt and answer
TRIALS = 3  # of a short timing, whose best counts


@dataclass(frozen=True)
class Job:
    engine: str
    model: str
    images: list[str]  # PNG files; the product also takes PDFs
    threads: int
    max_tokens: int | None
    llama_command: list[str]
    llama_slots: int


@dataclass(frozen=True)
class Answer:
    prompt_tokens: int
    prompt_ids: list[int] | None  # llama-server does not tell
    token_ids: list[int]
    text: str
    seconds: float = 0  # of decoding; for llama-server's pages, of the whole request
    cached_tokens: int = 0


@dataclass(frozen=True)
class Run:
    description: str
    load_seconds: float
    seconds: float  # for all pages, from PNG files to text
    stages: dict[
        str, float
    ]  # those of "encode", "prefill", "encode + prefill" and "decode" that the engine reports
    peak_bytes: int
    answers: list[Answer]  # one for each page; the product has one for each pass
    counts: dict[str, float] = field(
        default_factory=dict
    )  # the product's metrics, and its model's sizes
    pages: list[str] = field(default_factory=list)  # what the product made of its passes
    flags: list[str] = field(default_factory=list)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        answers = [Answer(**answer) for answer in fields.pop("answers")]
        return cls(**fields, answers=answers)
