"""Results as Markdown tables, ready for the docs."""

from collections.abc import Mapping, Sequence
from statistics import fmean

from benchmarks.job import Run
from benchmarks.pages import Page
from benchmarks.scoring import first_difference, mean_word_f1, word_f1


def table(rows: Sequence[Sequence[str]]) -> str:
    """The first row is the header."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rule = ["-" * width for width in widths]
    lines = []
    for row in [rows[0], rule, *rows[1:]]:
        cells = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def number(value: float | None, digits: int) -> str:
    if value is None:
        return "-"
    return f"{value:.{digits}f}"


def summary(pages: Sequence[Page], runs: Mapping[str, Run]) -> str:
    """Returns a table with a column for each engine."""
    columns = [_summary_column(pages, run, runs.get("lorgnette")) for run in runs.values()]
    rows = [["", *runs]]
    for label in columns[0]:
        rows.append([label] + [column[label] for column in columns])
    return table(rows)


def _summary_column(pages: Sequence[Page], run: Run, baseline: Run | None) -> dict[str, str]:
    page_seconds = run.seconds / len(pages)
    stages = {stage: seconds / len(pages) for stage, seconds in run.stages.items()}
    if stages:
        stages["other"] = page_seconds - sum(stages.values())
    if "encode" in stages:
        stages["encode + prefill"] = stages["encode"] + stages["prefill"]
    relative_time = None
    if baseline is not None:
        relative_time = run.seconds / baseline.seconds
    prompt_tokens = fmean(answer.prompt_tokens for answer in run.answers)
    output_tokens = fmean(len(answer.token_ids) for answer in run.answers)
    return {
        "Seconds a page": number(page_seconds, 2),
        "  encode": number(stages.get("encode"), 2),
        "  prefill": number(stages.get("prefill"), 2),
        "  encode + prefill": number(stages.get("encode + prefill"), 2),
        "  decode": number(stages.get("decode"), 2),
        "  other": number(stages.get("other"), 2),
        "Prompt tokens a page": number(prompt_tokens, 1),
        "Output tokens a page": number(output_tokens, 1),
        "Word F1": number(mean_word_f1(run.answers, pages), 4),
        "Peak memory, GB": number(run.peak_bytes / 1e9, 2),
        "Loading, seconds": number(run.load_seconds, 1),
        "Time over lorgnette's": number(relative_time, 2),
    }


def by_page(pages: Sequence[Page], runs: Mapping[str, Run]) -> str:
    rows = [["Prompt + output tokens, word F1", *runs]]
    for index, page in enumerate(pages):
        row = [page.name]
        for run in runs.values():
            answer = run.answers[index]
            f1 = word_f1(answer.text, page.text_layer)
            row.append(f"{answer.prompt_tokens} + {len(answer.token_ids)}, {number(f1, 4)}")
        rows.append(row)
    return table(rows)


def differences(pages: Sequence[Page], ours: Run, theirs: Run) -> list[str]:
    """Says where the two runs' tokens first differ, for each prompt and each output."""
    found = []
    for page, our_answer, their_answer in zip(pages, ours.answers, theirs.answers, strict=True):
        index = first_difference(our_answer.prompt_ids or [], their_answer.prompt_ids or [])
        if index is not None:
            found.append(f"{page.name}: the prompt differs from token {index}")
        index = first_difference(our_answer.token_ids, their_answer.token_ids)
        if index is not None:
            found.append(f"{page.name}: the output differs from token {index}")
    return found
