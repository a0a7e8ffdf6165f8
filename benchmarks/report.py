"""The speed benchmark's results as Markdown."""

import textwrap
from pathlib import Path

from benchmarks import chart
from benchmarks.job import STAGES
from benchmarks.results import (
    EARLIER,
    OURS,
    PEERS,
    DraftResults,
    SpeedResults,
    WorkloadResult,
    fastest_peer,
    times_as_fast,
)
from benchmarks.tables import number, table

# The part of docs/performance.md between these two lines is generated.
_START_MARKER = "<!-- speed -->"
_END_MARKER = "<!-- /speed -->"
_DOCS_COLUMNS = 120


def summary(results: SpeedResults) -> str:
    """Returns what goes into the docs."""
    rows = results["rows"]
    parts = [results["setting"], _speed_table(rows), _work_table(rows)]
    for row in rows:
        for difference in row["differences"]:
            parts.append(_paragraph(f"**Not the same work.** {row['title']}: {difference}."))
    parts.append(_stage_table(rows))
    notes = [_peer_note(rows), _peaks_note(results), _startup_note(results)]
    parts.append(_paragraph(" ".join(filter(None, notes))))
    return "\n\n".join(filter(None, parts))


def _paragraph(text: str) -> str:
    return textwrap.fill(text, _DOCS_COLUMNS)


def _speed_table(rows: list[WorkloadResult]) -> str:
    engines = []
    for name in (OURS, EARLIER, *PEERS):
        if any(name in row["engines"] for row in rows):
            engines.append(name)
    lines = [["Seconds", *engines, "Times the earlier release", "Times the fastest peer"]]
    for row in rows:
        cells = [row["title"]]
        for name in engines:
            result = row["engines"].get(name, {})
            cells.append(number(result.get("seconds"), 2))
        cells.append(number(times_as_fast(row, EARLIER), 2))
        cells.append(number(times_as_fast(row, fastest_peer(row)), 2))
        lines.append(cells)
    return table(lines)


def _work_table(rows: list[WorkloadResult]) -> str:
    header = ["Work", "Engine", "Prompt tokens", "Output tokens", "Word F1", "Peak memory, GB"]
    lines = [header]
    for row in rows:
        for name, result in row["engines"].items():
            cells = [
                row["title"] if name == OURS else "",
                name,
                str(result["prompt_tokens"]),
                str(result["output_tokens"]),
                number(result["f1"], 3),
                number(result["peak_bytes"] / 1e9, 2),
            ]
            lines.append(cells)
    return table(lines)


def _stage_table(rows: list[WorkloadResult]) -> str:
    lines = [["lorgnette's seconds (share of the limit)", *STAGES, "other"]]
    for row in rows:
        ours = row["engines"][OURS]
        cells = [row["title"]]
        for stage in STAGES:
            cell = number(ours["stages"].get(stage), 2)
            if stage in row["shares"]:
                cell += f" ({row['shares'][stage]:.0%})"
            cells.append(cell)
        cells.append(number(ours["seconds"] - sum(ours["stages"].values()), 2))
        lines.append(cells)
    return table(lines)


def _peer_note(rows: list[WorkloadResult]) -> str:
    sentences = []
    for row in rows:
        for name in PEERS:
            if name in row["engines"]:
                sentences.append(f"{name} ran as `{row['engines'][name]['description']}`.")
    return " ".join(dict.fromkeys(sentences))


def _peaks_note(results: SpeedResults) -> str:
    peaks = results["peaks"]
    if not peaks:
        return ""
    return (
        f"The machine's peaks are {peaks['int8'] / 1e9:.0f} Gop/s in 8 bits, "
        f"{peaks['float32'] / 1e9:.0f} in float32, "
        f"and {peaks['memory'] / 1e9:.1f} GB/s from memory."
    )


def _startup_note(results: SpeedResults) -> str:
    if results["startup"] is None:
        return ""
    convert_seconds = results["startup"]["convert"]
    torch_seconds = results["startup"]["torch"]
    return (
        f"From launch to the first page's encoding takes {convert_seconds:.2f} s, "
        f"{convert_seconds / torch_seconds:.2f} times the {torch_seconds:.2f} s of `import torch`."
    )


def details(results: SpeedResults) -> str:
    """Returns what helps to judge a run, but stays out of the docs."""
    rows = results["rows"]
    parts = [_rounds_table(rows), _counts_table(rows)]
    for row in rows:
        parts += [f"Flagged in {row['title']}: {flag}" for flag in row["flags"]]
    return "\n\n".join(parts)


def _rounds_table(rows: list[WorkloadResult]) -> str:
    lines = [["Rounds", "Engine", "Seconds of each", "Stages of the best", "Loading, s", "Ran as"]]
    for row in rows:
        for name, result in row["engines"].items():
            stages = [f"{stage} {seconds:.2f}" for stage, seconds in result["stages"].items()]
            cells = [
                row["title"] if name == OURS else "",
                name,
                ", ".join(number(seconds, 2) for seconds in result["rounds"]),
                ", ".join(stages),
                number(result["load_seconds"], 1),
                result["description"],
            ]
            lines.append(cells)
    return table(lines)


def _counts_table(rows: list[WorkloadResult]) -> str:
    lines = [["lorgnette's counts", "Passes", "Steps", "Drafted", "Accepted"]]
    for row in rows:
        counts = row["counts"]
        cells = [
            row["title"],
            str(row["passes"]),
            number(counts["decode_steps"], 0),
            number(counts["spec_decode_num_draft_tokens"], 0),
            number(counts["spec_decode_num_accepted_tokens"], 0),
        ]
        lines.append(cells)
    return table(lines)


def drafts(results: DraftResults) -> str:
    cases = results["drafts"]
    without_speculation = next(iter(cases.values()))
    rows = [["Draft", "Decoding, s", "Over off", "Steps", "Drafted", "Accepted", "Tokens"]]
    for name, case in cases.items():
        row = [
            name,
            number(case["seconds"], 2),
            number(case["seconds"] / without_speculation["seconds"], 3),
            number(case["steps"], 0),
            number(case["drafted"], 0),
            number(case["accepted"], 0),
            "identical" if case["identical"] else "DIFFERENT",
        ]
        rows.append(row)
    return f"{results['setting']}\n\n{table(rows)}"


def write_docs(results: SpeedResults, folder: Path) -> None:
    page = folder / "performance.md"
    before, _, rest = page.read_text().partition(_START_MARKER)
    _, end_marker, after = rest.partition(_END_MARKER)
    if not end_marker:
        raise SystemExit(f"{page} needs {_START_MARKER} and then {_END_MARKER}.")
    rows_with_peers = [row for row in results["rows"] if fastest_peer(row)]
    if not rows_with_peers:
        raise SystemExit("The docs need a peer's results. Run again with --vllm or --llama-server.")
    (folder / "speed.svg").write_text(chart.svg(rows_with_peers))
    picture = f"![{chart.TITLE}, from the table below](speed.svg)"
    generated = f"{picture}\n\n{summary(results)}"
    page.write_text(f"{before}{_START_MARKER}\n{generated}\n{_END_MARKER}{after}")
