"""The data file of `train` and `eval`."""

import json
from pathlib import Path

import jsonschema
import pytest

from examples.make_page import pdf, text
from labels import write_rows
from lorgnette.core.errors import InputError
from lorgnette.documents.sources.pdf import PdfReader
from lorgnette.labelled.data import LabelledData
from lorgnette.labelled.tasks import completed, task_of
from tiny import picture


@pytest.fixture(scope="module")
def pdfs():
    with PdfReader(60, "", 1) as reader:
        yield reader


@pytest.fixture
def read(pdfs):
    Path("in/scans").mkdir(parents=True)
    picture(40, 30).save("in/scans/a.png")
    Path("in/b.pdf").write_bytes(pdf(text(5, 5, "one"), text(5, 5, "two")))

    def read(name, content):
        path = Path("in", name)
        if isinstance(content, list):
            write_rows(path, content)
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        data = LabelledData(path, pdfs)
        data.checked(lambda document: None)
        return data

    return read


def summary(data):
    return [(str(each.row.path), each.source.pages, each.row.answer) for each in data.documents]


EXPECTED = [
    ("in/scans/a.png", (1,), {"Name": 'Café "Ü", 1;2\nrear', "no": "007"}),
    ("in/b.pdf", (2,), {"Name": None, "no": "1,50"}),
]


@pytest.mark.parametrize(
    "content",
    [
        'file,page,Name,no\nscans/a.png,,"Café ""Ü"", 1;2\nrear",007\nb.pdf,2,,"1,50"\n',
        '\ufeffFile;Page;Name;no;;\r\nscans\\a.png;;"Café ""Ü"", 1;2\nrear";007;;\r\n'
        "b.pdf;2,0;;1,50;;\r\n;;;;;\r\n",
        'sep=;\r\n"Name";"no";"file";"page"\r\n"Café ""Ü"", 1;2\r\nrear";"007";"scans/a.png"\r\n'
        ';"1,50";"b.pdf";"2"',
        '\t\t\t\n file \tpage\tName\tno\nscans/a.png\t\t"Café ""Ü"", 1;2\nrear"\t007 \n\n'
        "b.pdf\t2.0\t\t1,50\n",
        'file, page, Name, no\nscans/a.png, , "Café ""Ü"", 1;2\nrear", 007\nb.pdf, 2, , "1,50"\n',
    ],
    ids=["plain", "German Excel", "hint and short row", "tabs", "typed with spaces"],
)
def test_a_csv_reads_alike_however_it_was_saved(read, content):
    assert summary(read("rows.CSV", content)) == EXPECTED


def test_json_lines_read_alike_with_a_mark_and_blank_lines(read):
    rows = [
        {"file": "scans/a.png", "answer": EXPECTED[0][2]},
        {"file": "b.pdf", "page": 2, "prompt": None, "answer": EXPECTED[1][2]},
    ]
    content = "\ufeff" + "\r\n\r\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    assert summary(read("rows.jsonl", content)) == EXPECTED


def test_a_lone_answer_column_is_text_and_a_row_without_a_page_is_about_all(read):
    data = read("rows.csv", "file,answer\nb.pdf,one two\n")
    assert summary(data) == [("in/b.pdf", (1, 2), "one two")]
    assert task_of(data, "Read it.").prompt == "Read it."


def test_an_object_that_is_written_as_text_is_an_object(read):
    data = read("rows.csv", 'file,answer\nb.pdf,"{""total"": ""9.00""}"\n')
    assert data.documents[0].row.answer == {"total": "9.00"}


def test_a_row_without_values_is_pointed_out_and_a_guarded_one_is_restored(read, caplog):
    data = read("rows.csv", "file,phone,name\nb.pdf,'+49 30,'t Hoen\nb.pdf,,\nb.pdf\n")
    assert data.documents[0].row.answer == {"phone": "+49 30", "name": "'t Hoen"}
    assert "rows with no value at all (2): 3, 4." in caplog.text


def test_a_blank_value_in_json_is_null_as_in_a_csv(read, caplog):
    answers = [{"a": "", "b": " "}, {"a": "x", "b": [{"c": ""}, ""]}]
    data = read("rows.jsonl", [{"file": "b.pdf", "answer": each} for each in answers])
    assert data.documents[1].row.answer == {"a": "x", "b": [{"c": None}, ""]}
    assert "rows with no value at all (1): 1." in caplog.text


def test_every_bad_line_is_named(read, caplog):
    good = '{"file": "scans/a.png", "answer": {"a": 1}}'
    causes = {
        '{"file": "gone.png", "answer": {"a": 1}}': "gone.png: cannot be read",
        '{"file": "b.pdf", "page": 3, "answer": {"a": 1}}': "has no page 3",
        '{"file": "b.pdf", "page": 0, "answer": {"a": 1}}': "page must be an integer",
        '{"file": "b.pdf", "anwser": {"a": 1}}': "Did you mean answer?",
        '{"file": "b.pdf"}': "has no answer",
        '{"file": "b.pdf", "answer": 7}': "must be text or an object",
        '{"file": "b.pdf", "answer": {"a": NaN}}': "NaN",
        '{"file": "b.pdf", "answer": {"a": 1, "a": 2}}': "stands twice",
        '{"file": "b.pdf", "answer": {"a": "\\ud800"}}': "surrogate",
        json.dumps({"file": "b.pdf", "answer": "{'a': 1}"}): "straight double quotes",
        json.dumps({"file": "b.pdf", "answer": "{\u201ca\u201d: 1}"}): "straight double quotes",
        json.dumps({"file": "b.pdf", "answer": '{"a": 1,}'}): "looks like an object",
        json.dumps({"file": "b.pdf", "answer": "{\\bf a}"}): "other rows' answers are objects",
        '{"file": "b.pdf", "answer": "text"}': "other rows' answers are objects",
        '{"file": "b.pdf", "answer": {"a": ' + "[" * 20 + "]" * 20 + "}}": "nested",
        '{"file": "scans", "answer": {"a": 1}}': "is a folder",
        '{"file": "b.pdf", ': "not valid JSON",
        "7": "must be an object",
    }
    with pytest.raises(InputError, match=f"has {len(causes)} bad rows"):
        read("rows.jsonl", "\n".join([good, good, *causes]))
    assert len(caplog.messages) == len(causes)
    for number, (message, cause) in enumerate(zip(caplog.messages, causes.values(), strict=True)):
        assert message.startswith(f"in/rows.jsonl, line {number + 3}: ")
        assert cause in message


def test_every_bad_row_of_a_csv_is_named_as_the_spreadsheet_numbers_it(read, caplog):
    rows = ["file,total", 'b.pdf,"two\nlines"', "b.pdf,1,50", "b.pdf,1.23457E+11", ",7", 'b.pdf,"7']
    with pytest.raises(InputError, match="has 4 bad rows"):
        read("rows.csv", "\n".join(rows))
    causes = ["column 3, which has no name", "Format the column as text", "has no file", "quotes"]
    for number, (message, cause) in enumerate(zip(caplog.messages, causes, strict=True)):
        assert message.startswith(f"in/rows.csv, row {number + 3}: ")
        assert cause in message


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "file,name\nb.pdf,Café\n".encode("cp1252"), "Save it as UTF-8"),
        ("a.csv", "path,name\nb.pdf,x\n", "no column named file"),
        ("a.csv", "file,name,name\nb.pdf,x,y\n", "two of its columns"),
        ("a.csv", "file,page\nb.pdf,1\n", "has no labels"),
        ("a.csv", "file,name\n", "has no rows"),
        ("a.jsonl", "", "has no rows"),
        ("a.json", '[\n{"file": "b.pdf", "answer": "x"}\n]', "a line of its own"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_whole(read, name, content, cause):
    with pytest.raises(InputError, match=cause):
        read(name, content)


def test_the_schema_fits_every_label_once_it_is_completed(read):
    answers = [
        {"total": 7, "items": [{"name": "a"}, {"price": 1.5, "name": "b"}]},
        {"paid": True, "total": "7.50", "items": [], "note": None},
    ]
    task = task_of(read("a.jsonl", [{"file": "b.pdf", "answer": each} for each in answers]), "")
    assert task.prompt == "Extract these fields as JSON: total, items (name, price), paid, note."
    whole = [completed(answer, task.schema) for answer in answers]
    assert json.dumps(whole[0]) == (
        '{"total": 7, "items": [{"name": "a", "price": null}, {"name": "b", "price": 1.5}], '
        '"paid": null, "note": null}'
    )
    for answer in whole:
        jsonschema.validate(answer, task.schema)
    assert not jsonschema.Draft202012Validator(task.schema).is_valid(whole[0] | {"paid": "yes"})
