"""What an engine is asked to do, and what it reports. Both cross a process boundary as JSON."""

import sys
from dataclasses import dataclass, field
from typing import Any, Self

PROMPT = "Convert this page to docling."
SHAPE_PROMPT = "Read it."  # for a model with random weights
STAGES = ("encode", "prefill", "decode")
LEVEL_VARIABLE = "LORGNETTE_CPU_LEVEL"
TRIALS = 3  # A short timing is repeated this often, and the best one counts.

# The text request times decoding alone. Its prompt is the first TEXT_PROMPT_TOKENS tokens of TEXT.
TEXT = (
    "The committee met on Tuesday to review the budget, and agreed to publish its findings. " * 100
)
TEXT_PROMPT_TOKENS = 1000
TEXT_ANSWER_TOKENS = 200


@dataclass(frozen=True)
class Job:
    engine: str  # a module of `benchmarks.engines`, with a variant after a hyphen if it has one
    model: str
    files: list[str]  # PNG files, or for lorgnette also PDFs
    threads: int
    max_tokens: int | None = None
    # If this is set, `model` names a shape of `dummy_models`, which runs with random weights.
    dummy: bool = False
    python: str = sys.executable  # the interpreter that has the engine installed
    level: str | None = None  # lorgnette's instruction set, in place of the CPU's best
    vllm_options: dict[str, Any] = field(default_factory=dict)  # keywords for vLLM's `LLM`
    llama_command: list[str] = field(default_factory=list)
    llama_slots: int = 1

    @property
    def is_text(self) -> bool:
        """Whether this is the text request, which has no files."""
        return self.engine.endswith("-text")

    @property
    def has_fixed_length(self) -> bool:
        """Whether the answer means nothing, and so runs to `max_tokens` without drafts.

        Such an answer soon repeats itself, which would be far too easy to draft.
        """
        return self.dummy or self.is_text


@dataclass(frozen=True)
class Answer:
    prompt_tokens: int
    prompt_ids: list[int] | None  # llama-server does not report them.
    token_ids: list[int]
    text: str
    # The time spent on decoding. For llama-server's pages it is that of the whole request.
    seconds: float = 0
    cached_tokens: int = 0


@dataclass(frozen=True)
class Run:
    description: str
    load_seconds: float
    seconds: float  # for all pages, from their files to their text
    # The seconds of each of STAGES. An engine that cannot tell the first two apart reports
    # "encode + prefill" in their place.
    stages: dict[str, float]
    peak_bytes: int
    answers: list[Answer]  # one for each page

    # Only lorgnette's engines report the rest.
    passes: list[Answer] = field(default_factory=list)  # A page that is retried has several.
    counts: dict[str, float] = field(default_factory=dict)  # its metrics and its model's sizes
    flags: list[str] = field(default_factory=list)  # its doubts about the pages

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        answers = [Answer(**answer) for answer in fields["answers"]]
        passes = [Answer(**answer) for answer in fields["passes"]]
        parsed_fields = fields | {"answers": answers, "passes": passes}
        return cls(**parsed_fields)
