"""A job that the release stored opens whole, and none of its pages is read again."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from lorgnette import convert

pytestmark = pytest.mark.usefixtures("job")


def recorded_pages(folder):
    with closing(sqlite3.connect(f"{folder}/.lorgnette/record.sqlite")) as record:
        return record.execute("SELECT key, number, transcript FROM pages ORDER BY 1, 2").fetchall()


def outputs(folder):
    return sorted(path.name for path in Path(folder).iterdir())


def test_the_command_resumes_it_and_knows_its_files(command, model):
    pages, names = recorded_pages("out"), outputs("out")
    result = command("convert", "in", "-o", "out", "--model", model)
    assert result.status == 0
    assert "An earlier run had finished 4" in result.stderr
    assert len(recorded_pages("out")) == len(pages)
    assert outputs("out") == names
    assert "| B | 250 | 4.0 | Sewing |" in Path("out/scan.md").read_text()
    assert "size: 42" in Path("out/form.md").read_text()


def test_python_gets_the_stored_answers(model):
    stored = [json.loads(transcript) for _, _, transcript in recorded_pages("out")]
    pages = list(convert("in", output="out", model=model))
    assert sorted(page.raw for page in pages) == sorted(each["raw"] for each in stored)
    assert [(page.source, page.number, page.rotation, page.problems) for page in pages] == [
        (Path("in/form.pdf"), 1, 0, ()),
        (Path("in/guide.pdf"), 1, 0, ()),
        (Path("in/guide.pdf"), 2, 0, ()),
        (Path("in/scan.png"), 1, 180, ()),
    ]
    guide = pages[1]
    assert "# A Short Guide to Lenses" in guide.markdown
    assert guide.text.startswith("A Short Guide to Lenses\n")
    (table,) = [block for block in guide.blocks if block.kind == "table"]
    assert table.markdown.startswith("| Lens |")
    assert table.text.startswith("Lens\t")
    assert len(table.box) == 4
    cell = table.cells[5]
    assert (cell.text, cell.row, cell.column) == ("500", 1, 1)
    assert (cell.rows, cell.columns, cell.header) == (1, 1, False)


def test_a_job_with_an_adapter_a_prompt_and_options_resumes(model, adapter):
    ((key, _, transcript),) = recorded_pages("out-with-options")
    (page,) = convert(
        "in/form.pdf",
        output="out-with-options",
        model=model,
        lora=adapter,
        prompt="Read.",
        dtype="float32",
        max_model_len=200,
        hf_overrides={"use_cache": False},
        chat_template=Path(model, "chat_template.jinja").read_text() + " ",
        default_chat_template_kwargs={"tone": "plain"},
        mm_processor_kwargs={"do_image_splitting": False},
    )
    assert [each[0] for each in recorded_pages("out-with-options")] == [key]
    assert page.raw == json.loads(transcript)["raw"]
    assert "cut off" in page.problems[0]


def assert_holds(new, old, where):
    """`new` may have more keys. Markdown may gain styles, so there only its type is compared."""
    if isinstance(old, dict):
        for key, value in old.items():
            assert_holds(new[key], value, f"{where}.{key}")
    elif isinstance(old, list):
        assert len(new) == len(old), where
        for new_item, old_item in zip(new, old, strict=True):
            assert_holds(new_item, old_item, where)
    elif where.endswith(".markdown"):
        assert isinstance(new, str), where
    else:
        assert new == old, where


@pytest.mark.parametrize("name", ["form", "guide", "scan"])
def test_json_keeps_every_field_of_version_1(command, model, name):
    old = json.loads(Path(f"out/{name}.json").read_text())
    Path(f"out/{name}.json").unlink()
    assert command("convert", "in", "-o", "out", "--model", model, "--format", "json").status == 0
    assert old["version"] == 1
    assert_holds(json.loads(Path(f"out/{name}.json").read_text()), old, name)


@pytest.mark.parametrize(
    ("format", "file", "content"),
    [
        ("md", "guide.md", "| Lens | Focal length (mm) |"),
        ("text", "guide.txt", "B\t250\t4.0\tSewing"),
        ("doctags", "guide.doctags", "<section_header_level_1><loc_60>"),
        ("html", "guide.html", ">Sewing</td>"),
    ],
)
def test_each_format_has_its_suffix(command, model, format, file, content):
    Path("out", file).unlink(missing_ok=True)
    assert command("convert", "in", "-o", "out", "--model", model, "--format", format).status == 0
    assert content in Path("out", file).read_text()
