"""Times workloads in rounds, so that a slow spell of the machine falls on all engines alike."""

import subprocess
import sys
from pathlib import Path

from benchmarks import engines, limits, same_work
from benchmarks.job import Job, Run
from benchmarks.pages import Page
from benchmarks.results import EARLIER, OURS, VLLM, EngineResult, WorkloadResult
from benchmarks.workloads import Workload

_LEVEL_CHECK = "from lorgnette.ops.native import Native; Native()"


def check_engines(workloads: list[Workload]) -> None:
    """Exits for a wrong interpreter or level of ours now, rather than many minutes into a round."""
    checks = {}
    for workload in workloads:
        for name, job in workload.jobs.items():
            checks[name, job.level] = job
    for (name, level), job in checks.items():
        if name == OURS and level is not None:
            _check(job, _LEVEL_CHECK, "Name another level in --workloads.")
        elif name == EARLIER:
            _check(job, "import lorgnette", "Give --earlier an interpreter that has lorgnette.")
        elif name == VLLM:
            _check(job, "import vllm", "Give --vllm an interpreter that has vLLM.")


def _check(job: Job, code: str, remedy: str) -> None:
    command = [job.python, "-c", code]
    process = subprocess.run(command, env=engines.environment(job), capture_output=True, text=True)
    if process.returncode != 0:
        last_line = process.stderr.strip().rpartition("\n")[2]
        raise SystemExit(f"{job.python} failed: {last_line}\n{remedy}")


class Rounds:
    def __init__(self, workloads: list[Workload], threads: int, scratch: Path) -> None:
        self.peaks = limits.measure_peaks(threads)
        self._workloads = workloads
        self._threads = threads
        self._result_file = scratch / "run.json"
        self._rounds: list[dict[str, Run]] = []  # the runs of each, by `_key`

    def run_next(self) -> None:
        """Runs every job once. One that several workloads share is not repeated for each."""
        runs = {}
        for workload in self._workloads:
            for name, job in workload.jobs.items():
                if _key(job) in runs:
                    continue
                run = engines.run_in_new_process(job, self._result_file)
                runs[_key(job)] = run
                progress = f"Round {len(self._rounds) + 1}, {workload.title}, {name}"
                print(f"{progress}: {run.seconds:.2f} s.", file=sys.stderr)
            self._update_peaks()
        self._rounds.append(runs)

    def _update_peaks(self) -> None:
        """A shared machine's peaks vary, and one that is too low would inflate every share."""
        if not self.peaks:
            return
        for name, rate in limits.measure_peaks(self._threads).items():
            self.peaks[name] = max(rate, self.peaks[name])

    def rows(self) -> list[WorkloadResult]:
        return [self._row(workload) for workload in self._workloads]

    def _row(self, workload: Workload) -> WorkloadResult:
        runs = {}
        for name, job in workload.jobs.items():
            runs[name] = [each_round[_key(job)] for each_round in self._rounds]
        ours = _fastest(runs[OURS])
        differences = []
        for name in runs:
            for difference in same_work.differences(ours, _fastest(runs[name]), workload.pages):
                differences.append(f"{name}'s {difference}")
        return WorkloadResult(
            title=workload.title,
            engines={name: _engine_result(runs[name], workload.pages) for name in runs},
            differences=differences,
            passes=len(ours.passes),
            shares=limits.shares(ours, self.peaks) if self.peaks else {},
            counts=ours.counts,
            flags=ours.flags,
        )


def _key(job: Job) -> str:
    """A job holds lists, so it cannot be a key itself."""
    return repr(job)


def _fastest(runs: list[Run]) -> Run:
    return min(runs, key=lambda run: run.seconds)


def _engine_result(runs: list[Run], pages: list[Page]) -> EngineResult:
    best = _fastest(runs)
    return EngineResult(
        description=best.description,
        seconds=best.seconds,
        rounds=[run.seconds for run in runs],
        stages=best.stages,
        load_seconds=best.load_seconds,
        peak_bytes=max(run.peak_bytes for run in runs),
        prompt_tokens=sum(answer.prompt_tokens for answer in best.answers),
        output_tokens=same_work.output_tokens(best),
        f1=same_work.f1(best, pages),
        pages=[answer.text for answer in best.answers] if pages else [],
    )
