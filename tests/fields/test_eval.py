"""`eval`: its measures, its table and its report."""

import json
import re
import shutil
from pathlib import Path

import pytest

from labels import write_rows, write_shapes
from lorgnette.cli.main import main
from lorgnette.engine.engine import Engine
from lorgnette.evaluation.scores import field_measures, is_match, text_measures, wilson


def test_wilsons_interval_has_the_published_values():
    # These are examples of Newcombe (1998), "Two-sided confidence intervals for the single
    # proportion".
    assert wilson(81, 263)[1:] == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert wilson(0, 20)[1:] == pytest.approx((0, 0.1611), abs=1e-4)


@pytest.mark.parametrize(
    ("label", "answer", "matches"),
    [
        ("7.50", " 7.50", True),
        ("é", "e\u0301", True),
        ("", None, True),
        ("7.50", 7.5, True),
        (7, "7", True),
        ('["a"]', ["a"], True),
        ([], None, True),
        ({}, {"name": None}, True),
        ({}, {"name": 0}, False),
        ("TRUE", True, True),
        ({"a": [1, "x"]}, {"b": None, "a": [1.0, "x"]}, True),
        ("7.50", "7.5", False),
        ("Ada", "ada", False),
        ("Ada", 7, False),
        (1, True, False),
        (None, "null", False),
        ([1, 2], [2, 1], False),
        ({"a": 1}, {"a": 1, "b": 2}, False),
    ],
)
def test_exact_match(label, answer, matches):
    assert is_match(label, answer) == matches


def test_the_difference_is_paired_by_document():
    labels = [{"a": "x", "b": "y"}] * 40
    base = [{"a": "x"}, {}] * 20
    better = [each | {"b": "y"} for each in base]
    a, b, mean, difference = field_measures(["a", "b"], labels, [base, better])
    assert [each.value for each in a.estimates + b.estimates] == [0.5, 0.5, 0, 1]
    assert mean.estimates[0].value == 0.25
    assert mean.estimates[0][1:] == pytest.approx((0.25 - 0.078, 0.25 + 0.078), abs=0.015)
    assert difference.estimates == [None, (0.5, 0.5, 0.5)]


def test_the_error_rate_is_edits_over_the_labels_characters():
    exact, rate = text_measures(["kitten", "abcd"], [["sitting", "abcd\n"]])
    assert exact.estimates[0].value == 0.5
    assert rate.estimates[0] == pytest.approx((0.3, 0, 0.5))


def test_the_base_and_an_adapter_are_measured_in_one_batch(trained, capsys, monkeypatch):
    data = write_shapes("new", count=4, seed=1)
    rows = [json.loads(line) for line in data.read_text().splitlines()]
    rows[0]["answer"]["colour"] = "<b>green</b>"
    write_rows(data, rows)
    adapters_in_steps = set()
    run_step = Engine._run_and_accept

    def record(engine, scheduled):
        adapters_in_steps.add(len({chunk.sequence.adapter for chunk in scheduled}))
        return run_step(engine, scheduled)

    monkeypatch.setattr(Engine, "_run_and_accept", record)
    assert main(["eval", str(data), "--lora", str(trained)]) == 0
    assert 2 in adapters_in_steps
    out, err = capsys.readouterr()
    assert re.search(r"colour +0.0% \(0.0 to 49.0\) +75.0% \(30.1 to 95.4\)", out)
    assert re.search(r"note .* 100.0% \(51.0 to 100.0\)\n", out)
    report = Path("eval-report.html").read_text()
    assert report.count('<img alt="Page 1"') == 4
    assert "&lt;b&gt;green&lt;/b&gt;" in report and "<b>" not in report
    assert report.index("0.png") < report.index("1.png")
    assert "trained or validated on" not in err


def test_rows_that_do_not_suit_an_adapter_are_refused(trained, shapes, capsys):
    image = str(shapes.with_name("0.png"))
    for answer, cause in ({"color": "red"}, "Did you mean colour?"), ("red", "are text"):
        write_rows("a.jsonl", [{"file": image, "answer": answer}])
        assert main(["eval", "a.jsonl", "--lora", str(trained)]) == 2
        assert cause in capsys.readouterr().err
    assert main(["eval", str(shapes), "--lora", str(trained), "-o", "a.jsonl"]) == 2
    assert "is no report" in capsys.readouterr().err


def test_a_command_without_labels_is_refused(trained, capsys):
    assert main(["eval", "--lora", str(trained), str(trained)]) == 2
    assert "lorgnette eval DATA" in capsys.readouterr().err


def test_a_damaged_adapter_is_refused_before_any_answer(trained, shapes, capsys):
    shutil.copytree(trained, "cut")
    Path("cut/adapter_model.safetensors").write_bytes(b"cut short")
    assert main(["eval", str(shapes), "--lora", "cut"]) == 2
    out, err = capsys.readouterr()
    assert not out and "adapter_model.safetensors" in err


def test_files_that_an_adapter_has_seen_are_pointed_out(trained, shapes, caplog):
    write_rows("a.jsonl", [{"file": str(shapes.with_name("0.png")), "answer": {"colour": "red"}}])
    assert main(["eval", "--lora", str(trained), "a.jsonl"]) == 0
    assert "1 of the 1 rows are about files that" in caplog.text
    assert "has no labels for note" in caplog.text
