"""What the speed benchmark finds. These are dictionaries, because `--save` stores them as JSON."""

from typing import TypedDict

from benchmarks.limits import Peaks

VERSION = 2  # of the saved results. The first had no number.

# The engines, by the names that the tables give them.
OURS = "lorgnette"
EARLIER = "Earlier release"
VLLM = "vLLM"
LLAMA = "llama.cpp"
PEERS = (VLLM, LLAMA)


class EngineResult(TypedDict):
    """An engine's fastest round of one workload."""

    description: str
    seconds: float
    rounds: list[float]  # the seconds of every round
    stages: dict[str, float]
    load_seconds: float
    peak_bytes: int  # the highest of all rounds
    prompt_tokens: int
    output_tokens: int
    f1: float | None  # the mean word F1 of the pages that have a text layer
    pages: list[str]  # the text of each


class WorkloadResult(TypedDict):
    """One row of the table."""

    title: str
    engines: dict[str, EngineResult]
    differences: list[str]  # how another engine's work differed from lorgnette's

    # The rest describes lorgnette's fastest round.
    passes: int
    shares: dict[str, float]  # how much of the machine's limit each stage reached
    counts: dict[str, float]
    flags: list[str]


class StartupSeconds(TypedDict):
    convert: float  # from the launch of `lorgnette convert` to its first encoding
    torch: float  # of a process that only imports torch


class SpeedResults(TypedDict):
    version: int
    setting: str
    peaks: Peaks
    startup: StartupSeconds | None
    rows: list[WorkloadResult]


class DraftCase(TypedDict):
    seconds: float  # of decoding, in the best trial
    identical: bool  # whether every trial gave the same tokens as without speculation
    steps: float
    drafted: float
    accepted: float


class DraftResults(TypedDict):
    version: int
    setting: str
    drafts: dict[str, DraftCase]  # The first case is the one without speculation.


def fastest_peer(row: WorkloadResult) -> str | None:
    peers = [name for name in PEERS if name in row["engines"]]
    return min(peers, key=lambda name: row["engines"][name]["seconds"], default=None)


def times_as_fast(row: WorkloadResult, engine: str | None) -> float | None:
    """Returns lorgnette's speed over that engine's, or None if that one did not run."""
    if engine not in row["engines"]:
        return None
    return row["engines"][engine]["seconds"] / row["engines"][OURS]["seconds"]
