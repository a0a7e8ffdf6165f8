import json

import pytest

from benchmarks import values
from benchmarks.stored_answers import TableCell, read_answers
from examples.make_page import pdf, text

TRUE_TABLE = [[0, 0, 0, 1, "Prices"], [1, 0, 1, 0, "Lens"], [1, 1, 1, 1, "1,250.50"]]


@pytest.fixture
def document(tmp_path):
    content = text(72, 700, "Prices") + text(72, 680, "Lens 1,250.50") + text(72, 100, "axis 40")
    (tmp_path / "a.pdf").write_bytes(pdf(content))
    (tmp_path / "a.cells.json").write_text(json.dumps([TRUE_TABLE]))
    return tmp_path / "a.pdf"


def scored(document, name, answer):
    (document.parent / name).write_text(answer)
    return values.score_file(document, read_answers(document, [document.parent]))


def test_a_changed_digit_is_lacking_and_added_and_spoils_its_cell(document):
    score = scored(document, "a.md", "| **Prices** | |\n|---|---|\n| Lens | 1,250.60 |\n\n40")
    assert (score.numbers, score.lacking, score.added) == (2, ["1,250.50"], ["1,250.60"])
    assert (score.cells, score.exact_cells, score.silently_wrong) == (3, 2, 1)
    assert (score.true_pairs, score.found_pairs, score.right_pairs) == (3, 2, 1)


def test_a_flag_is_counted_and_its_numbers_are_not(document):
    score = scored(document, "a.md", "<!-- lorgnette: page 1: lacks 31% -->\n\n40")
    assert (score.flagged, score.silently_wrong, score.added) == (1, 0, [])


def test_json_gives_spans_and_excuses_the_numbers_in_pictures(document):
    cells = [
        {"row": row, "column": column, "rows": 1, "columns": last - column + 1, "text": words}
        for row, column, _, last, words in TRUE_TABLE
    ]
    blocks = [
        {"kind": "table", "text": "Prices\nLens\t1,250.50", "cells": cells},
        {"kind": "picture", "text": "", "box": [0, 0.8, 1, 1]},
    ]
    score = scored(document, "a.json", json.dumps({"pages": [{"page": 1, "blocks": blocks}]}))
    assert (score.numbers, score.lacking, score.added) == (1, [], [])
    assert values.summary(score)["Neighbour F1"] == "1.000"


def test_a_value_in_the_wrong_row_is_exact_but_has_the_wrong_neighbours():
    def grid(*rows):
        return [
            TableCell(row, column, row, column, words)
            for row, cells in enumerate(rows)
            for column, words in enumerate(cells)
        ]

    score = values.score_tables([grid(["a", "1"], ["b", ""])], [grid(["a", ""], ["b", "1"])])
    assert (score.exact_cells, score.true_pairs, score.right_pairs) == (3, 2, 1)


def test_the_command_has_a_column_for_each_converter(document, capsys):
    arguments = [str(document.parent)]
    for name, answer in ("right", "1,250.50 40"), ("wrong", "40"):
        (document.parent / name).mkdir()
        (document.parent / name / "a.md").write_text(answer)
        arguments += ["--answers", name, str(document.parent / name)]
    values.main(arguments)
    assert "|Numberslacking|0|1|" in capsys.readouterr().out.replace(" ", "")


def test_a_missing_answer_is_not_passed_over(document):
    with pytest.raises(SystemExit, match=r"no a\.json or a\.md"):
        values.main([str(document), "--answers", "ours", str(document.parent)])


def test_a_soft_hyphen_between_digits_is_a_dash(document):
    score = scored(document, "a.md", "1,250.50\xad40")
    assert (score.lacking, score.added) == ([], [])
