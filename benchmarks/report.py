"""The speed benchmark's results as Markdown and as a chart."""

import textwrap
from html import escape
from pathlib import Path

from benchmarks.job import STAGES
from benchmarks.results import DraftResults, SpeedResults, Workload
from benchmarks.tables import number, table

# The part of docs/performance.md between these two lines is generated.
_START_MARKER = "<!-- speed -->"
_END_MARKER = "<!-- /speed -->"
_DOCS_COLUMNS = 120

# The chart's layout, in pixels.
_CHART_WIDTH = 720
_TITLE_HEIGHT = 52
_WORKLOAD_HEIGHT = 74
_TEXT_LEFT = 20
_BAR_LEFT = 100
_BAR_HEIGHT = 18
_BAR_SPACING = 21  # from the top of one bar to the top of the next
_LONGEST_BAR = 470
_BASELINE = 14  # of a bar's text, below the bar's top
_GAP = 8
_OUR_COLOUR = "#0969da"
_LLAMA_COLOUR = "#8c959f"


def summary(results: SpeedResults) -> str:
    header = [
        "",
        "lorgnette, s",
        "llama.cpp, s",
        "Times as fast",
        "Tokens, ours / theirs",
        "Word F1, ours / theirs",
    ]
    rows = [_summary_row(workload) for workload in results["rows"]]
    notes = [_startup_note(results)]
    if results["peaks"]:
        notes.insert(0, _peaks_note(results))
    paragraph = textwrap.fill(" ".join(notes), _DOCS_COLUMNS)
    return "\n\n".join([results["setting"], table([header, *rows]), paragraph])


def _times_as_fast(workload: Workload) -> float | None:
    if workload["llama"] is None:
        return None
    return workload["llama"]["seconds"] / workload["ours"]["seconds"]


def _summary_row(workload: Workload) -> list[str]:
    ours = workload["ours"]
    llama = workload["llama"] or {}
    return [
        workload["name"],
        number(ours["seconds"], 2),
        number(llama.get("seconds"), 2),
        number(_times_as_fast(workload), 2),
        f"{number(ours['tokens'], 0)} / {number(llama.get('tokens'), 0)}",
        f"{number(ours['f1'], 3)} / {number(llama.get('f1'), 3)}",
    ]


def _peaks_note(results: SpeedResults) -> str:
    peaks = results["peaks"]
    page_shares = results["rows"][0]["shares"]
    text_shares = results["rows"][-1]["shares"]
    return (
        f"Its peaks are {peaks['int8'] / 1e9:.0f} Gop/s in 8 bits, "
        f"{peaks['float32'] / 1e9:.0f} in float32, "
        f"and {peaks['memory'] / 1e9:.1f} GB/s from memory. "
        f"Of the limit that these set, encoding reaches {page_shares['encode']:.0%}, "
        f"prefill {page_shares['prefill']:.0%}, "
        f"batched decoding {page_shares.get('decode', 0):.0%} "
        f"and one request's decoding {text_shares['decode']:.0%}."
    )


def _startup_note(results: SpeedResults) -> str:
    convert_seconds = results["startup"]["convert"]
    torch_seconds = results["startup"]["torch"]
    return (
        f"From launch to the first page's encoding takes {convert_seconds:.2f} s, "
        f"{convert_seconds / torch_seconds:.2f} times the {torch_seconds:.2f} s of `import torch`."
    )


def details(results: SpeedResults) -> str:
    header = ["Seconds (share of the limit)", *STAGES, "other"]
    header += ["Passes", "Flags", "Steps", "Drafted", "Accepted"]
    rows = [_details_row(workload) for workload in results["rows"]]
    lines = [table([header, *rows]), ""]
    if results["differing"]:
        lines.append(f"Images and PDFs gave different output on {', '.join(results['differing'])}.")
    else:
        lines.append("Images and PDFs gave identical output.")
    for engine, description in results["engines"].items():
        lines.append(f"- {engine}: {description}")
    for workload in results["rows"]:
        for flag in workload["flags"]:
            lines.append(f"- Flagged in {workload['name']}: {flag}")
    return "\n".join(lines)


def _details_row(workload: Workload) -> list[str]:
    stage_cells = []
    for stage in STAGES:
        cell = number(workload["stages"].get(stage), 2)
        if stage in workload["shares"]:
            cell += f" ({workload['shares'][stage]:.0%})"
        stage_cells.append(cell)
    other_seconds = workload["ours"]["seconds"] - sum(workload["stages"].values())
    counts = workload["counts"]
    return [
        workload["name"],
        *stage_cells,
        number(other_seconds, 2),
        str(workload["passes"]),
        str(len(workload["flags"])),
        number(counts["decode_steps"], 0),
        number(counts["spec_decode_num_draft_tokens"], 0),
        number(counts["spec_decode_num_accepted_tokens"], 0),
    ]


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


def chart(workloads: list[Workload]) -> str:
    """Returns an SVG. It has its own background, since an image cannot know its page's theme."""
    highest_ratio = max(_times_as_fast(workload) for workload in workloads)
    llama_width = _LONGEST_BAR / max(1, highest_ratio)
    height = _TITLE_HEIGHT + _WORKLOAD_HEIGHT * len(workloads)
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_CHART_WIDTH}" height="{height}"'
        f' viewBox="0 0 {_CHART_WIDTH} {height}"'
        ' font-family="system-ui, sans-serif" font-size="14" fill="#1f2328">',
        f'<rect width="{_CHART_WIDTH}" height="{height}" rx="8" fill="#f6f8fa"/>',
        f'<text x="{_TEXT_LEFT}" y="30" font-size="16" font-weight="600">'
        "Speed relative to llama.cpp (longer is faster)</text>",
    ]
    for index, workload in enumerate(workloads):
        name = escape(workload["name"])
        name_y = _TITLE_HEIGHT + _GAP + _WORKLOAD_HEIGHT * index
        lines.append(f'<text x="{_TEXT_LEFT}" y="{name_y}" font-weight="600">{name}</text>')

        ratio = _times_as_fast(workload)
        our_label = f"{ratio:.1f}&#215;, {workload['ours']['seconds']:.1f} s"
        llama_label = f"{workload['llama']['seconds']:.1f} s"
        top = name_y + _GAP
        lines += _bar("lorgnette", top, ratio * llama_width, _OUR_COLOUR, our_label)
        lines += _bar("llama.cpp", top + _BAR_SPACING, llama_width, _LLAMA_COLOUR, llama_label)
    lines.append("</svg>")
    return "\n".join(lines) + "\n"


def _bar(engine: str, top: int, width: float, colour: str, label: str) -> list[str]:
    text_y = top + _BASELINE
    return [
        f'<text x="{_TEXT_LEFT}" y="{text_y}">{engine}</text>',
        f'<rect x="{_BAR_LEFT}" y="{top}" width="{width:.0f}" height="{_BAR_HEIGHT}"'
        f' fill="{colour}"/>',
        f'<text x="{_BAR_LEFT + width + _GAP:.0f}" y="{text_y}">{label}</text>',
    ]


def write_docs(results: SpeedResults, folder: Path) -> None:
    page = folder / "performance.md"
    before, _, rest = page.read_text().partition(_START_MARKER)
    _, end_marker, after = rest.partition(_END_MARKER)
    if not end_marker:
        raise SystemExit(f"{page} needs {_START_MARKER} and then {_END_MARKER}.")
    if any(workload["llama"] is None for workload in results["rows"]):
        raise SystemExit("These results lack llama-server's, which the docs need.")
    (folder / "speed.svg").write_text(chart(results["rows"]))
    picture = "![Speed relative to llama.cpp, from the table below](speed.svg)"
    generated = f"{picture}\n\n{summary(results)}"
    page.write_text(f"{before}{_START_MARKER}\n{generated}\n{_END_MARKER}{after}")
