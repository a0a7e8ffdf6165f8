"""Comments, attachments, chunks and whole documents, through the command and through Python."""

import json
import logging
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from books import text_string
from examples.make_page import pdf, text
from lorgnette import convert, convert_documents
from lorgnette.cli.main import main
from lorgnette.core.errors import CheckpointError, InputError
from lorgnette.documents import job
from lorgnette.documents.page_reader import PageReader
from lorgnette.documents.transcript import Transcript

ICON = (470, 100, 490, 120)


@pytest.fixture(autouse=True)
def scripted_model(book, monkeypatch, tmp_path):
    """The book's pages get its answers, and any other page reads as its text layer."""

    def read(reader, task):
        yield from ()
        if task.source.path.name == book.path.name:
            return book.transcript(task.number)
        return Transcript("doctags", f"<text>{reader._loader.text_layer(*task).text}</text>")

    monkeypatch.setattr(PageReader, "__call__", read)
    monkeypatch.setattr(job, "page_style", lambda each: replace(each.family.page, markup="doctags"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def command(book, tiny_vlm, capfd):
    def command(*flags):
        book.save()
        status = main(["convert", "book.pdf", "--model", str(tiny_vlm), *flags])
        return (status, *capfd.readouterr())

    return command


def with_comment(book):
    book.block("Goods leave in five days.")
    book.block("The buyer pays.", top=300)
    words = text_string("Make it *ten*.\r# Really")
    book.annotate(ICON, f"/Subtype /Text /T (Ann) /Contents {words}")
    book.annotate(ICON, "/Subtype /Text /F 2 /Contents (hidden)")
    book.read_as("picture", ICON, "")


def test_a_comment_is_counted_or_included_and_its_icon_is_no_picture(book, command):
    with_comment(book)
    status, printed, said = command()
    assert (status, printed) == (0, "Goods leave in five days.\n\nThe buyer pays.\n")
    assert "Left out 1 comment, which --comments includes." in said
    assert json.loads(command("--format", "json")[1])["pages"][0]["left_out"] == {"comment": 1}
    _, printed, said = command("--comments")
    assert printed.split("\n\n")[1] == "> Comment: Ann: Make it \\*ten\\*.  \n> \\# Really"
    assert "Left out" not in said


def test_attachments_are_counted_or_saved_and_converted(book, command):
    book.block("See the annex.")
    annex = pdf(text(72, 700, "Annex one"))
    book.attachments = {"../../Annex [1].pdf": annex, "data.xml": b"<a/>", "DATA.xml": b""}
    status, _, said = command("-o", "out")
    assert status == 1
    assert "Left out 3 attachments, which --attachments includes." in said

    for _ in range(2):  # The second run finds all in place.
        status, _, said = command("-o", "out", "--attachments")
        assert status == 0, said
        (folder,) = Path("out").glob("book_attachments-*")
        names = ["Annex [1].pdf", "data.xml", "DATA-2.xml"]
        assert {path.name for path in folder.iterdir()} == {*names, "Annex [1].md"}
    assert (folder / "Annex [1].md").read_text() == "Annex one\n"
    links = Path("out/book.md").read_text().split("\n\n")[1:]
    targets = [unquote(link.strip().rpartition("](")[2][:-1]) for link in links]
    assert [Path("out", target).read_bytes() for target in targets] == [annex, b"<a/>", b""]


def test_an_attachment_that_is_pinned_to_a_page_is_saved_or_named_as_missing(book, command):
    book.block("See the annex.")
    book.attachments = {"other.txt": b"content"}  # Its stream is the object after the tags' root.
    stream = book.save().read_bytes().split(b"/EF << /F ")[1].split()[0].decode()
    for name, embedded in [("sums.csv", f"/EF << /F {int(stream) + 2} 0 R >>"), ("gone.csv", "")]:
        file = f"<< /Type /Filespec /F ({name}) {embedded} >>"
        book.annotate(ICON, f"/Subtype /FileAttachment /FS {file}")
    status, _, said = command("-o", "out", "--attachments")
    assert status == 1
    assert "is left out: the PDF only names it" in said
    (saved,) = Path("out").glob("*/page-1-sums.csv")
    assert saved.read_bytes() == b"content"


def test_an_attachments_broken_name_does_not_cost_the_page_its_repairs(book):
    book.block("Pay 1234.50 now.", read="Pay 1284.50 now.")
    book.annotate(ICON, "/Subtype /FileAttachment /FS << /Type /Filespec /UF <feff0061d800002e> >>")
    assert book.written() == "Pay 1234.50 now."


def test_chunks_are_json_lines_in_the_chosen_tokenizer(book, command):
    tokenizer = Tokenizer(models.WordLevel({"?": 0, "[CLS]": 1}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = processors.TemplateProcessing("[CLS] $A", None, [("[CLS]", 1)])
    tokenizer.enable_truncation(8)  # Embedding models save theirs so.
    Path("words").mkdir()
    tokenizer.save("words/tokenizer.json")
    book.block("Setup", tag="section_header_level_1")
    book.block(*["The pump needs a level floor."] * 10)
    flags = ["--format", "chunks", "--chunk-tokens", "32", "--chunk-tokenizer", "words"]
    status, printed, _ = command(*flags)
    chunks = list(map(json.loads, printed.splitlines()))
    assert status == 0
    assert [chunk["tokens"] for chunk in chunks] == [27, 31, 7]
    assert chunks[0] | {"id": "", "text": "", "boxes": ""} == {
        "version": 1,
        "id": "",
        "text": "",
        "tokens": 27,
        "headings": ["Setup"],
        "source": "book.pdf",
        "pages": [1],
        "boxes": "",
        "problems": [],
    }
    assert [(each["page"], len(each["box"])) for each in chunks[0]["boxes"]] == [(1, 4)] * 2
    assert command(*flags, "-o", "out")[0] == 0
    assert Path("out/book.jsonl").read_text() == printed


def test_python_gives_whole_documents_and_the_commands_chunks(book, command, tiny_vlm, caplog):
    with_comment(book)
    book.block("The office opens at six, and every boat has to", top=700)
    book.new_page()
    book.block("report there.")
    printed = command("--format", "chunks", "--chunk-tokens", "40")[1]
    with caplog.at_level(logging.INFO, "lorgnette"):
        whole, missing = convert_documents(["book.pdf", "gone.pdf"], model=tiny_vlm, password=None)
    assert "comments=True" in caplog.text
    assert whole.markdown.endswith("has to report there.")
    assert [page.markdown[-6:] for page in whole.pages] == ["has to", "there."]
    assert [chunk.id for chunk in whole.chunks(40)] == [
        json.loads(line)["id"] for line in printed.splitlines()
    ]
    assert (whole.problems, missing.markdown) == ((), "")
    assert "cannot be read" in missing.problems[0]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"attachments": True}, "output folder"),
        ({"chunk_tokens": 100, "output": "out"}, "format chunks"),
        ({"chunk_tokens": 4, "format": "chunks", "output": "out"}, "chunk_tokens"),
        ({"chunk_tokenizer": ".", "format": "chunks", "output": "out"}, "no tokenizer.json"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(book, tiny_vlm, options, words):
    with pytest.raises((InputError, CheckpointError), match=words):
        list(convert(book.save(), model=tiny_vlm, **options))
