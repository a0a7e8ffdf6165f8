"""What an engine is asked to do, and what it reports. Both cross a process boundary as JSON."""

from dataclasses import dataclass
from typing import Any, Self

PROMPT = "Convert this page to docling."


@dataclass(frozen=True)
class Job:
    engine: str
    model: str
    images: list[str]  # PNG files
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


@dataclass(frozen=True)
class Run:
    description: str
    load_seconds: float
    seconds: float  # for all pages, from PNG files to text
    stages: dict[str, float]  # those of "encode", "prefill", "encode + prefill" and "decode" that the engine reports
    peak_bytes: int
    answers: list[Answer]

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        answers = [Answer(**answer) for answer in fields.pop("answers")]
        return cls(**fields, answers=answers)
