"""Results as Markdown tables, ready for the docs."""

from collections.abc import Mapping, Sequence
from statistics import fmean

from benchmarks.job import Run
from benchmarks.pages import Page
from benchmarks.scoring import first_difference, word_f1


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    ruled = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in ruled)


def number(value: float | None, digits: int) -> str:
    return "-" if value is None else f"{value:.{digits}f}"


def summary(pages: Sequence[Page], runs: Mapping[str, Run]) -> str:
    def column(run: Run) -> dict[str, str]:
        stages = {stage: seconds / len(pages) for stage, seconds in run.stages.items()}
        other = run.seconds / len(pages) - sum(stages.values()) if stages else None
        if "encode" in stages:
            stages["encode + prefill"] = stages["encode"] + stages["prefill"]
        scores = [
            word_f1(answer.text, page.text_layer)
            for answer, page in zip(run.answers, pages, strict=True)
        ]
        known = [score for score in scores if score is not None]
        return {
            "Seconds a page": number(run.seconds / len(pages), 2),
            **{
                f"  {key}": number(stages.get(key), 2)
                for key in ("encode", "prefill", "encode + prefill", "decode")
            },
            "  other": number(other, 2),
            "Prompt tokens a page": number(
                fmean(answer.prompt_tokens for answer in run.answers), 1
            ),
            "Output tokens a page": number(
                fmean(len(answer.token_ids) for answer in run.answers), 1
            ),
            "Word F1": number(fmean(known) if known else None, 4),
            "Peak memory, GB": number(run.peak_bytes / 1e9, 2),
            "Loading, seconds": number(run.load_seconds, 1),
            "Time over lorgnette's": number(
                run.seconds / runs["lorgnette"].seconds if "lorgnette" in runs else None, 2
            ),
        }

    columns = [column(run) for run in runs.values()]
    return table(
        [["", *runs], *([label, *(cells[label] for cells in columns)] for label in columns[0])]
    )


def by_page(pages: Sequence[Page], runs: Mapping[str, Run]) -> str:
    rows = [["Prompt + output tokens, word F1", *runs]]
    for page, *answers in zip(pages, *(run.answers for run in runs.values()), strict=True):
        cells = (
            f"{a.prompt_tokens} + {len(a.token_ids)}, {number(word_f1(a.text, page.text_layer), 4)}"
            for a in answers
        )
        rows.append([page.name, *cells])
    return table(rows)


def differences(pages: Sequence[Page], ours: Run, theirs: Run) -> list[str]:
    found = []
    for page, a, b in zip(pages, ours.answers, theirs.answers, strict=True):
        for part, *ids in (
            ("prompt", a.prompt_ids or [], b.prompt_ids or []),
            ("output", a.token_ids, b.token_ids),
        ):
            if (index := first_difference(*ids)) is not None:
                found.append(f"{page.name}: the {part} differs from token {index}")
    return found
