from pathlib import Path

import pytest

from benchmarks import checks
from benchmarks.accuracy import Output, PageKey, check_report

PROSE = "# Tides\n\nThe **moon’s** pull\nraises the sea."
PIPES = "| Port | Low | High |\n|---|---|---|\n| Brest | 1.2 | 6.9 |\n| Cork | 0.4 | 4.1 |"
HTML = (
    '<table><tr><th rowspan="2">Port</th><th colspan="2">Metres</th></tr>'
    "<tr><th>Low</th><th>High</th></tr>"
    "<tr><td>Brest</td><td>1.2</td><td>6.9</td></tr>"
    "<tr><td>Cork</td><td>0.4</td><td>4.1</td></tr></table>"
)
RELATIONS = {
    "up": "Low",
    "down": "0.4",
    "left": "Brest",
    "right": "6.9",
    "top_heading": "Low",
    "left_heading": "Brest",
}


@pytest.mark.parametrize(
    ("fields", "found"),
    [
        ({"text": "moon's pull raises"}, True),
        ({"text": "TIDES"}, False),
        ({"text": "TIDES", "case_sensitive": False}, True),
        ({"text": "raizes the sea", "max_diffs": 1}, True),
        ({"text": "raizes thy sea", "max_diffs": 1}, False),
        ({"text": "Tides", "first_n": 8}, True),
        ({"text": "sea", "first_n": 8}, False),
        ({"text": "Tides", "last_n": 8}, False),
        ({"text": "sea", "first_n": 8, "last_n": 8}, True),
        # The part that is searched is shorter than the text that is looked for.
        ({"text": "# Tides The moon", "first_n": 7}, False),
        ({"text": "# Tides The moon", "first_n": 7, "max_diffs": 1}, False),
        ({"text": "# Tides The moon", "first_n": 15, "max_diffs": 1}, True),
    ],
)
def test_present_and_absent(fields, found):
    assert checks.passes({"type": "present", **fields}, PROSE) is found
    assert checks.passes({"type": "absent", **fields}, PROSE) is not found


@pytest.mark.parametrize(
    ("check", "good", "bad"),
    [
        ({"type": "order", "before": "ebb", "after": "flood"}, "ebb, flood", "flood, ebb"),
        (
            {"type": "order", "before": "spring", "after": "flood", "max_diffs": 1},
            "sprng flod",
            "sprg flood",
        ),
        ({"type": "table", "cell": "Cork"}, PIPES, "Cork"),
        (
            {"type": "table", "cell": "Brist", "max_diffs": 1},
            PIPES,
            PIPES.replace("Brest", "Brass"),
        ),
        ({"type": "table", "cell": "4.1", "top_heading": "Metres"}, HTML, PIPES),
        ({"type": "table", "cell": "Low", "up": "Metres"}, HTML, PIPES),
        (
            {"type": "math", "math": r"h^{2}=(a+b)"},
            r"$$h ^ 2 = \left( a + b \right) \, .$$",
            "h^{2}=(a+b)",
        ),
        ({"type": "math", "math": r"e^{ab}"}, r"\(e ^ { a b }\)", "$e^ab$"),
        ({"type": "baseline"}, PROSE, " - "),
        ({"type": "baseline"}, "la" * 30, "la" * 31),
        ({"type": "baseline"}, PROSE, "潮"),
        ({"type": "baseline", "max_length": 2}, "", PROSE),
    ],
)
def test_passes_and_fails(check, good, bad):
    assert checks.passes(check, good)
    assert not checks.passes(check, bad)


@pytest.mark.parametrize("markdown", [PIPES, HTML])
@pytest.mark.parametrize("relation", RELATIONS)
def test_table_relations(markdown, relation):
    assert checks.passes({"type": "table", "cell": "1.2", relation: RELATIONS[relation]}, markdown)
    assert not checks.passes({"type": "table", "cell": "1.2", relation: "High"}, markdown)


def test_checks_that_cannot_run_are_named_and_not_passed():
    key = PageKey(Path("sea/a.pdf"), 1)
    passing = {"id": "passing", "pdf": Path("a.pdf"), "page": 1, "type": "absent", "text": "sun"}
    failing = passing | {"id": "failing", "text": "sea"}
    broken = [
        passing | {"id": "type", "type": "smell"},
        passing | {"id": "pdf", "pdf": Path("b.pdf")},
        passing | {"id": "page", "page": 2},
        passing | {"id": "text", "text": ""},
        passing | {"id": "max_diffs", "max_diffs": -1},
    ]
    outputs = {"ours": {key: Output(markdown=PROSE)}}
    report = check_report([passing, failing, *broken], [key], outputs)
    assert "1 of 2" in report
    assert "ours fails: failing\n" in report
    for check in broken:
        assert f"Not run: {check['id']}: " in report


def test_a_bad_line_is_named(tmp_path):
    path = tmp_path / "checks.jsonl"
    path.write_text('{"pdf": "a.pdf", "page": 1}\n\n[]\n')
    with pytest.raises(checks.CheckError, match="jsonl:3"):
        checks.load(path)
