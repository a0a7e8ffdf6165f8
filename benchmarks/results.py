"""What the speed benchmark finds. These are dictionaries, because `--save` stores them as JSON."""

from typing import TypedDict

from benchmarks.limits import Peaks


class EngineResult(TypedDict):
    seconds: float
    tokens: int
    f1: float | None  # the mean word F1 of the pages that have a text layer


class Workload(TypedDict):
    """One row of the table."""

    name: str
    ours: EngineResult
    llama: EngineResult | None

    # The rest describes lorgnette's run.
    passes: int
    stages: dict[str, float]
    shares: dict[str, float]  # how much of the machine's limit each stage reached
    counts: dict[str, float]
    flags: list[str]
    pages: list[str]  # the text of each


class StartupSeconds(TypedDict):
    convert: float  # from the launch of `lorgnette convert` to its first encoding
    torch: float  # of a process that only imports torch


class SpeedResults(TypedDict):
    setting: str
    engines: dict[str, str]  # the description of each engine that ran
    peaks: Peaks
    startup: StartupSeconds
    differing: list[str]  # the pages whose text as an image differs from that as a PDF
    rows: list[Workload]


class DraftCase(TypedDict):
    seconds: float  # of decoding, in the best trial
    identical: bool  # whether every trial gave the same tokens as without speculation
    steps: float
    drafted: float
    accepted: float


class DraftResults(TypedDict):
    setting: str
    drafts: dict[str, DraftCase]  # The first case is the one without speculation.
