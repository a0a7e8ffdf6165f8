"""`extract`, mostly with the model's answers scripted."""

import csv
import io
import json
import shutil
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import jsonschema
import pytest
from PIL import Image

import lorgnette
from examples.make_page import page, pdf, text
from lorgnette import CompletionOutput, EngineArgs
from lorgnette.cli.main import main
from lorgnette.core.errors import InputError
from lorgnette.documents.ink import pixels
from lorgnette.documents.sources.pdf import PdfReader
from lorgnette.extraction import shown_pages
from lorgnette.extraction.asking import Asker
from lorgnette.extraction.task import Task
from lorgnette.inputs.frontend import Frontend
from pdfs import form
from tiny import picture

STRING = {"type": "string"}
SCHEMA = {"type": "object", "properties": {"name": STRING, "total": STRING}}


def write_pdf(name, *lines):
    """Each line is a page."""
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(pdf(*(text(5, 10, line, size=20) for line in lines), size=(300, 40)))


def rendered(content):
    Path("source.pdf").write_bytes(content)
    with PdfReader(60, "", 1) as reader:
        return reader.render(Path("source.pdf"), 0, None)


@pytest.fixture
def script(monkeypatch):
    """`answers` has the model's fields, or its text and its ending, by file and first page."""
    script = SimpleNamespace(answers={}, asked=[])
    ask = Asker.ask

    def scripted(asker, source, numbers, prompt):
        script.asked.append((source.path.name, tuple(numbers)))
        answer = script.answers.get((source.path.name, numbers[0]), {"name": None, "total": None})
        written, reason = answer if isinstance(answer, tuple) else (json.dumps(answer), "stop")
        requests = ask(asker, source, numbers, prompt)
        next(requests)
        yield from ()
        try:
            requests.send(CompletionOutput(0, written, [], None, None, finish_reason=reason))
        except StopIteration as end:
            return end.value

    monkeypatch.setattr(Asker, "ask", scripted)
    return script


@pytest.fixture
def extract(script, tiny_vlm):
    def extract(*inputs, schema=SCHEMA, **options):
        return list(lorgnette.extract(inputs, schema=schema, model=tiny_vlm, **options))

    return extract


@pytest.fixture
def run(script, tiny_vlm):
    Path("schema.json").write_text("\ufeff" + json.dumps(SCHEMA))

    def run(*words):
        script.asked.clear()
        return main(["extract", "--model", str(tiny_vlm), "--schema", "schema.json", *words])

    return run


def test_the_grammar_holds_a_random_model_to_the_schema(tiny_vlm):
    properties = {
        "kind": {"$ref": "#/$defs/kind"},
        "code": {"type": "string", "pattern": "^[0-9]{3}$"},
        "paid": {"type": ["boolean", "null"]},
    }
    schema = {"$defs": {"kind": {"enum": ["bill", "note"]}}, "properties": properties}
    for seed in range(4):
        picture(90, 70, seed).save(f"{seed}.png")
    results = list(lorgnette.extract(".", schema=schema, model=tiny_vlm))
    assert [str(result.source) for result in results] == [f"{seed}.png" for seed in range(4)]
    for result in results:
        assert list(result.fields) == list(properties)
        found = {name: value for name, value in result.fields.items() if value is not None}
        jsonschema.validate(found, schema)
        assert result.problems == ()
    assert any(value is not None for result in results for value in result.fields.values())


def test_a_line_for_each_document_and_the_exit_status(run, script, capsys):
    write_pdf("in/a.pdf", "Ada 7.50")
    script.answers["a.pdf", 1] = {"name": "Ada", "total": None}
    assert run("in") == 0
    assert json.loads(capsys.readouterr().out) == {
        "version": 1,
        "source": "in/a.pdf",
        "fields": {"name": "Ada", "total": None},
        "problems": [],
    }
    assert run("gone.pdf", "in") == 1
    gone, found = map(json.loads, capsys.readouterr().out.splitlines())
    assert gone["fields"] == {"name": None, "total": None}
    assert "cannot be read" in gone["problems"][0]
    assert found["fields"]["name"] == "Ada"


def test_a_value_that_the_text_layer_lacks_is_flagged(extract, script):
    write_pdf("a.pdf", "Ada Lovelace", "Total 17.50")
    items = {"type": "array", "items": {"type": "object", "properties": {"n": {"type": "number"}}}}
    schema = {"properties": SCHEMA["properties"] | {"items": items, "kind": {"enum": ["bill"]}}}
    answer = {"name": "Ada", "total": "7.50", "items": [{"n": 17.5}, {"n": 3}], "kind": "bill"}
    script.answers["a.pdf", 1] = answer
    (result,) = extract("a.pdf", schema=schema)
    assert result.fields == answer
    assert [problem.partition(", which")[0] for problem in result.problems] == [
        "total is '7.50'",
        "items[1].n is 3",
    ]


def test_a_forms_value_counts_as_text_and_a_scan_is_not_checked(extract, script):
    field = "/FT /Tx /T (name) /V (Ada) /Rect [50 600 300 630]"
    Path("form.pdf").write_bytes(form(text(50, 700, "Name of the applicant"), field))
    rendered(pdf(page())).save("scan.pdf", resolution=144)
    for name in "form.pdf", "scan.pdf":
        script.answers[name, 1] = {"name": "Ada", "total": None}
    assert [result.problems for result in extract("form.pdf", "scan.pdf")] == [(), ()]


def test_a_long_document_is_asked_in_parts_which_are_merged(extract, script):
    write_pdf("a.pdf", *["Ada Bob 1 2 3"] * 18)
    schema = {"properties": SCHEMA["properties"] | {"items": {"type": "array"}}}
    script.answers["a.pdf", 2] = {"name": "Ada", "total": "", "items": [1]}
    script.answers["a.pdf", 10] = {"name": "Bob", "total": "3", "items": None}
    script.answers["a.pdf", 18] = {"name": "Ada", "total": "3", "items": [2]}
    (result,) = extract("a.pdf", schema=schema, pages="2-")
    assert [pages for _, pages in sorted(script.asked)] == [
        tuple(range(2, 10)),
        tuple(range(10, 18)),
        (18,),
    ]
    assert result.fields == {"name": "Ada", "total": "3", "items": [1, 2]}
    (problem,) = result.problems
    assert problem.startswith("pages 10 to 17: name is 'Bob' here, but an earlier page's value")


@pytest.mark.parametrize(
    ("answer", "name", "cause"),
    [
        (('{"name": "Ada", "total": "7777', "repetition"), "Ada", "repeated itself"),
        (('{"name": "Ada", "total": 12', "length"), "Ada", "cut off"),
        (('{"name": "Ada", "tot', "length"), "Ada", "cut off"),
        (('{"name": "Ada", "total": {"a": 1, "b": [2,', "length"), "Ada", "cut off"),
        (('{"na', "length"), None, "cut off"),
        (('{"name": "Ada", "total": 1e999}', "stop"), "Ada", "out of range"),
        (('{"name": "Ada", "total": null}', "stop"), "Ada", "total is required"),
        (("", "error"), None, "failed"),
    ],
)
def test_an_unfinished_value_is_null_and_flagged(extract, script, answer, name, cause):
    write_pdf("a.pdf", "Ada")
    script.answers["a.pdf", 1] = answer
    (result,) = extract("a.pdf", schema=SCHEMA | {"required": ["total"]})
    assert result.fields == {"name": name, "total": None}
    (problem,) = result.problems
    assert cause in problem


def test_equal_items_are_no_loop_but_endless_ones_are(tiny_vlm):
    with closing(Frontend(EngineArgs(tiny_vlm))) as frontend:
        is_looping = Asker(frontend, None, SCHEMA)._loop_check(page_letters=600)
    item = {"name": "COKE 330ML", "quantity": 1, "price": "2.50"}
    assert not is_looping(json.dumps({"items": [item] * 30})[:-2])
    assert is_looping(json.dumps({"items": [item] * 300})[:-2])
    assert is_looping('{"name": "' + "JALAN TAMPOI, " * 60)


def test_an_adapter_keeps_its_prompt_and_its_order_for_the_same_fields():
    learnt = Task("Learnt", SCHEMA)
    task = learnt.with_options({"properties": {"total": {"type": "number"}, "name": STRING}}, None)
    assert task.prompt == "Learnt"
    assert [*task.schema["properties"].items()] == [("name", STRING), ("total", {"type": "number"})]
    assert learnt.with_options({"properties": {"day": STRING}}, None).prompt.endswith(": day.")


def test_a_blank_or_turned_image_is_flagged(extract, script):
    Image.new("RGB", (600, 800), "white").save("blank.png")
    rendered(pdf(page())).rotate(90, expand=True).save("turned.png")
    script.answers["blank.png", 1] = {"name": "Ada", "total": None}
    blank, turned = extract("blank.png", "turned.png")
    assert "is blank, so its values may be invented" in blank.problems[0]
    assert "on its side" in turned.problems[0]


def test_a_sideways_page_is_flagged_even_if_its_top_is_unknown(extract, monkeypatch):
    measure_ink = pixels.measure_ink
    for module in pixels, shown_pages:
        monkeypatch.setattr(
            module, "measure_ink", lambda *args: replace(measure_ink(*args), rotation_is_sure=False)
        )
    upright = rendered(pdf(page()))
    upright.save("upright.pdf", resolution=144)
    for name in "turned.png", "turned.pdf":
        upright.rotate(90, expand=True).save(name, resolution=144)
    image, scan, upright_scan = extract("turned.png", "turned.pdf", "upright.pdf")
    assert "on its side" in image.problems[0]
    assert "may be read upside down" in scan.problems[0]
    assert upright_scan.problems == ()


def test_text_stays_text_in_csv(extract, script):
    values = ["=1+1", " @a", "+49 30", "-5.00", "-a", "007", 'é "x",\ny', 7.5, True, ["é"], None]
    names = ["source", *(f"={index}" for index in range(1, len(values)))]
    picture(90, 70).save("=a.png")
    script.answers["=a.png", 1] = dict(zip(names, values, strict=True))
    extract("=a.png", schema={"properties": {name: {} for name in names}}, output="out.csv")
    content = Path("out.csv").read_bytes().decode()
    assert content.startswith('\ufeff"source","fields.source","fields.=1"')
    _, row = csv.reader(io.StringIO(content[1:], newline=""), quoting=csv.QUOTE_NONNUMERIC)
    assert row[:-1] == [
        "'=a.png",
        *["'=1+1", "' @a", "'+49 30", "-5.00", "'-a", "007", 'é "x",\ny', 7.5, "true", '["é"]', ""],
    ]


def test_a_job_resumes_and_asks_again_only_what_has_changed(run, script, tiny_vlm):
    for name in "abc":
        write_pdf(f"in/{name}.pdf", name)
    script.answers["b.pdf", 1] = ("", "error")
    stopped = lorgnette.extract("in", schema=SCHEMA, model=tiny_vlm, output="out/f.jsonl")
    for _ in "ab":
        next(stopped)
    stopped.close()
    assert not Path("out/f.jsonl").exists()

    script.answers.clear()
    assert run("in", "-o", "out/f.jsonl") == 0
    assert ("a.pdf", (1,)) not in script.asked
    assert ("b.pdf", (1,)) in script.asked
    assert len(Path("out/f.jsonl").read_text().splitlines()) == 3
    write_pdf("in/c.pdf", "new")
    assert run("in", "-o", "out/f.jsonl") == 0
    assert script.asked == [("c.pdf", (1,))]
    assert run("in", "-o", "out/f.jsonl", "--prompt", "Other") == 0
    assert len(script.asked) == 3


def test_an_edited_or_foreign_output_is_never_replaced(run, capsys):
    write_pdf("a.pdf", "a")
    assert run("a.pdf", "-o", "out/", "--format", "csv") == 0
    written = Path("out/fields.csv").read_bytes()
    assert run("gone.pdf", "-o", "out/fields.csv") == 1
    assert Path("out/fields.csv").read_bytes() == written
    Path("out/fields.csv").write_text("corrected")
    for output in "out/fields.csv", "a.pdf":
        before = Path(output).read_bytes()
        assert run("a.pdf", "-o", output) == 2
        assert "has been edited, or was not written by" in capsys.readouterr().err
        assert Path(output).read_bytes() == before


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"schema": None}, "Nothing says which fields"),
        ({"schema": "gone.json"}, "Cannot read the schema gone.json"),
        ({"schema": '{"a": '}, "not valid JSON"),
        ({"schema": {"type": "array"}}, "of an object"),
        ({"schema": {"total": "string"}}, "names no fields"),
        ({"schema": {"properties": {"total": "string"}}}, "needs a schema of its own"),
        ({"schema": SCHEMA | {"required": ["totl"]}}, "Did you mean total?"),
        ({"schema": {"properties": {"a": {"not": STRING}}}}, "The schema cannot be enforced"),
        ({"output": "a.csv", "format": "jsonl"}, "Change one"),
        ({"schema": SCHEMA | {"allOf": [SCHEMA]}}, "has allOf at its top"),
        ({"output": "a.xlsx"}, "Use .jsonl or .csv"),
        ({"format": "csv"}, "Pass output too"),
    ],
)
def test_bad_options_are_refused_before_any_document(extract, script, options, cause):
    write_pdf("a.pdf", "a")
    with pytest.raises(InputError, match=cause):
        extract("a.pdf", **options)
    assert not script.asked


def test_a_file_named_json_is_said_to_hold_lines(extract, caplog):
    write_pdf("a.pdf", "a")
    extract("a.pdf", output="a.json")
    assert "a.json will have a line for each document" in caplog.text


def test_an_adapters_folder_of_a_newer_version_or_without_a_schema_is_refused(trained, capsys):
    folder = shutil.copytree(trained, Path("adapter"))
    saved = json.loads((folder / "lorgnette.json").read_text())
    for changes, cause in ({"version": 2}, "newer lorgnette"), ({"answer": "text"}, "in text"):
        (folder / "lorgnette.json").write_text(json.dumps(saved | changes))
        assert main(["extract", "a.png", "--lora", "adapter"]) == 2
        assert cause in capsys.readouterr().err
    (folder / "lorgnette.json").unlink()
    assert main(["extract", "a.png", "--lora", "adapter"]) == 2
    assert "no schema of its own" in capsys.readouterr().err
