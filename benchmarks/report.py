"""The speed benchmark's results as Markdown and as a chart."""

import textwrap
from html import escape
from pathlib import Path
from typing import Any

from benchmarks.tables import number, table

Json = dict[str, Any]
_START, _END = "<!-- speed -->", "<!-- /speed -->"


def _ratio(row: Json) -> float | None:
    return row["llama"] and row["llama"]["seconds"] / row["ours"]["seconds"]


def summary(results: Json) -> str:
    rows = [
        [
            "",
            "lorgnette, s",
            "llama.cpp, s",
            "Times as fast",
            "Tokens, ours / theirs",
            "Word F1, ours / theirs",
        ]
    ]
    for row in results["rows"]:
        sides = row["ours"], row["llama"] or {}
        seconds, tokens, scores = (
            [number(side.get(key), digits) for side in sides]
            for key, digits in (("seconds", 2), ("tokens", 0), ("f1", 3))
        )
        rows.append(
            [row["name"], *seconds, number(_ratio(row), 2), " / ".join(tokens), " / ".join(scores)]
        )
    notes, launch = [], results["startup"]
    if peak := results["peaks"]:
        pages, text = results["rows"][0]["shares"], results["rows"][-1]["shares"]
        notes.append(
            f"Its peaks are {peak['int8'] / 1e9:.0f} Gop/s in 8 bits, {peak['float32'] / 1e9:.0f} in float32, and "
            f"{peak['memory'] / 1e9:.1f} GB/s from memory. Of the limit that these set, encoding reaches "
            f"{pages['encode']:.0%}, prefill {pages['prefill']:.0%}, batched decoding {pages.get('decode', 0):.0%} and "
            f"one request's decoding {text['decode']:.0%}."
        )
    notes.append(
        f"From launch to the first page's encoding takes {launch['convert']:.2f} s, "
        f"{launch['convert'] / launch['torch']:.2f} times the {launch['torch']:.2f} s of `import torch`."
    )
    return "\n\n".join([results["setting"], table(rows), textwrap.fill(" ".join(notes), 120)])


def details(results: Json) -> str:
    stages = ["encode", "prefill", "decode"]
    rows = [
        [
            "Seconds (share of the limit)",
            *stages,
            "other",
            "Passes",
            "Flags",
            "Steps",
            "Drafted",
            "Accepted",
        ]
    ]
    for row in results["rows"]:
        seconds, shares = (
            row["stages"],
            {stage: f" ({share:.0%})" for stage, share in row["shares"].items()},
        )
        cells = [number(seconds.get(stage), 2) + shares.get(stage, "") for stage in stages]
        keys = "decode_steps", "spec_decode_num_draft_tokens", "spec_decode_num_accepted_tokens"
        counts = [row["passes"], len(row["flags"]), *(row["counts"][key] for key in keys)]
        other = row["ours"]["seconds"] - sum(seconds.values())
        rows.append(
            [row["name"], *cells, number(other, 2), *(number(count, 0) for count in counts)]
        )
    differing = ", ".join(results["differing"])
    lines = [
        f"Images and PDFs gave {f'different output on {differing}' if differing else 'identical output'}.",
        *(
            f"- {name}: {description}"
            for name, description in results["engines"].items()
            if description
        ),
        *(
            f"- Flagged in {row['name']}: {flag}"
            for row in results["rows"]
            for flag in row["flags"]
        ),
    ]
    return "\n".join([table(rows), "", *lines])


def drafts(cases: Json) -> str:
    off = next(iter(cases.values()))["seconds"]
    rows = [["Draft", "Decoding, s", "Over off", "Steps", "Drafted", "Accepted", "Tokens"]]
    for name, case in cases.items():
        counts = (number(case[key], 0) for key in ("steps", "drafted", "accepted"))
        verdict = "identical" if case["identical"] else "DIFFERENT"
        rows.append(
            [name, number(case["seconds"], 2), number(case["seconds"] / off, 3), *counts, verdict]
        )
    return table(rows)


def chart(rows: list[Json]) -> str:
    """It has its own background, since an image cannot know its page's theme."""
    scale, height = 470 / max(1, *map(_ratio, rows)), 52 + 74 * len(rows)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="720" height="{height}" viewBox="0 0 720 {height}"'
        ' font-family="system-ui, sans-serif" font-size="14" fill="#1f2328">',
        f'<rect width="720" height="{height}" rx="8" fill="#f6f8fa"/>',
        '<text x="20" y="30" font-size="16" font-weight="600">Speed relative to llama.cpp (longer is faster)</text>',
    ]
    for index, row in enumerate(rows):
        top = 60 + 74 * index
        parts.append(f'<text x="20" y="{top}" font-weight="600">{escape(row["name"])}</text>')
        bars = (
            ("lorgnette", "ours", _ratio(row), "#0969da", top + 8),
            ("llama.cpp", "llama", 1, "#8c959f", top + 29),
        )
        for name, side, ratio, colour, y in bars:
            label = f"{ratio:.1f}&#215;, " * (side == "ours") + f"{row[side]['seconds']:.1f} s"
            parts += [
                f'<text x="20" y="{y + 14}">{name}</text>',
                f'<rect x="100" y="{y}" width="{ratio * scale:.0f}" height="18" fill="{colour}"/>',
                f'<text x="{108 + ratio * scale:.0f}" y="{y + 14}">{label}</text>',
            ]
    return "\n".join([*parts, "</svg>", ""])


def write_docs(results: Json, folder: Path) -> None:
    page = folder / "performance.md"
    before, _, rest = page.read_text().partition(_START)
    _, end, after = rest.partition(_END)
    if not end:
        raise SystemExit(f"{page} needs {_START} and then {_END}.")
    if not all(row["llama"] for row in results["rows"]):
        raise SystemExit("These results lack llama-server's, which the docs need.")
    (folder / "speed.svg").write_text(chart(results["rows"]))
    picture = "![Speed relative to llama.cpp, from the table below](speed.svg)"
    page.write_text(f"{before}{_START}\n{picture}\n\n{summary(results)}\n{_END}{after}")
