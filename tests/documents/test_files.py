import io
import os
import sqlite3
import zipfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, TiffImagePlugin

from examples.make_page import paragraph, pdf
from lorgnette.core.errors import InputError
from lorgnette.documents.output import names
from lorgnette.documents.record import open_record
from lorgnette.documents.sources import layer_cache, tiff
from lorgnette.documents.sources.loader import PageLoader
from lorgnette.documents.sources.pdf import PdfReader
from lorgnette.documents.sources.search import find_inputs
from lorgnette.documents.sources.selection import Selection
from lorgnette.documents.sources.source import Source, open_source
from lorgnette.documents.transcript import Transcript
from lorgnette.inputs.media.images import open_image
from tiny import picture


@pytest.fixture
def pdfs():
    with PdfReader() as reader:
        yield reader


@pytest.mark.parametrize(
    ("text", "within", "beyond"),
    [
        ("1-3,7", [1, 2, 3], "7"),
        ("4-, 2,4", [2, 4, 5], ""),
        ("5-9999999999", [5], "6-9999999999"),
        ("8-", [], "8-"),
    ],
)
def test_selection_of_five_pages(text, within, beyond):
    assert (Selection.parse(text).within(5), Selection.parse(text).beyond(5)) == (within, beyond)


@pytest.mark.parametrize("text", ["", "0", "3-1", "1-0", "a", "1,,2", "-2"])
def test_bad_selections_are_refused(text):
    with pytest.raises(InputError, match="1-3"):
        Selection.parse(text)


def test_a_long_selection_is_not_repeated_in_messages():
    assert len(Selection.parse(",".join(map(str, range(1, 9000)))).beyond(5)) < 200
    for text in "x" * 9000, "9" * 9000, "1," * 100_000:
        with pytest.raises(InputError) as refusal:
            Selection.parse(text)
        assert len(str(refusal.value)) < 200


def test_files_are_judged_by_content(tmp_path, pdfs):
    (tmp_path / "pdf.png").write_bytes(pdf("", ""))
    frames = [Image.new("RGB", (8, 8), colour) for colour in ("red", "blue")]
    frames[0].save(tmp_path / "tiff.pdf", "TIFF", save_all=True, append_images=frames[1:])
    document = open_source(tmp_path / "pdf.png", Selection(), pdfs)
    scan = open_source(tmp_path / "tiff.pdf", Selection(), pdfs)
    assert (document.file_type, document.pages) == ("pdf", (1, 2))
    assert (scan.file_type, scan.pages) == ("tiff", (1, 2))
    assert PageLoader(pdfs).image(scan, 2).getpixel((0, 0)) == (0, 0, 255)


def zipped(member):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(member, "<xml/>")
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.docx", zipped("word/document.xml"), "Word document.*Export it as a PDF"),
        ("a.pdf", zipped("word/document.xml"), "Word document"),
        ("a.xlsx", zipped("xl/workbook.xml"), "Excel workbook"),
        ("a", zipped("ppt/presentation.xml"), "PowerPoint presentation"),
        ("a.odt", zipped("content.xml"), "OpenDocument"),
        ("a.zip", zipped("scan.pdf"), "ZIP archive.*Unpack it"),
        ("a.doc", bytes.fromhex("d0cf11e0a1b11ae1") + bytes(500), "Microsoft Office"),
        ("a.txt", "Grüße\r\n".encode(), "text file"),
        ("a.csv", "Grüße".encode("cp1252"), "text file"),
        ("a.txt", "words".encode("utf-16"), "text file"),
        ("a.html", b"<html>words", "HTML page"),
        ("a.png", bytes(range(256)), "damaged or in an unsupported format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_kind_of_file_is_named(tmp_path, pdfs, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        raise open_source(tmp_path / name, Selection(), pdfs).error


def test_a_url_is_named(pdfs):
    source = open_source(Path("https://site.example/a.pdf"), Selection(), pdfs)
    assert str(source.error) == "is a URL, and only files are converted. Download it first"


def test_a_path_that_cannot_be_followed_fails_alone(tmp_path, pdfs):
    (tmp_path / "loop.pdf").symlink_to("loop.pdf")
    (tmp_path / "good.pdf").write_bytes(pdf(""))
    given = [tmp_path / name for name in ("loop.pdf", "long" * 100, "good.pdf/inside", "good.pdf")]
    sources = [open_source(path, Selection(), pdfs) for path in find_inputs(given).output_paths]
    assert [str(source.error)[:14] for source in sources] == [*["cannot be read"] * 3, "None"]


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("RGB", {}),
        ("RGB", {"big_tiff": True}),
        ("I;16B", {}),  # big-endian
        ("RGB", {"compression": "tiff_lzw"}),
        ("1", {"compression": "group4"}),
    ],
)
def test_each_page_of_a_tiff_is_its_own(tmp_path, pdfs, mode, options):
    frames = [picture(30 + seed, 20, seed).convert("1") for seed in range(4)]
    if mode == "I;16B":
        stored = [Image.fromarray((np.asarray(frame) * 65535).astype(">u2")) for frame in frames]
    else:
        stored = [frame.convert(mode) for frame in frames]
    stored[0].save(tmp_path / "a.tif", save_all=True, append_images=stored[1:], **options)
    source = open_source(tmp_path / "a.tif", Selection(), pdfs)
    loaded = [PageLoader(pdfs).image(source, number) for number in source.pages]
    assert loaded == [frame.convert("RGB") for frame in frames]


def tiff_with_thumbnails(path, subfile_types):
    """A page is 30 pixels wide, and a copy 3."""
    with TiffImagePlugin.AppendingTiffWriter(path, new=True) as writer:
        for seed, subfile_type in enumerate(subfile_types):
            frame = picture(3 if subfile_type & 1 else 30, 20, seed)
            frame.save(writer, "TIFF", tiffinfo={254: subfile_type})
            writer.newFrame()


@pytest.mark.parametrize(
    ("subfile_types", "seeds"), [([0, 1], [0]), ([1, 0], [1]), ([2, 3, 2, 3], [0, 2])]
)
def test_a_tiffs_thumbnail_is_no_page(tmp_path, pdfs, subfile_types, seeds):
    tiff_with_thumbnails(tmp_path / "a.tif", subfile_types)
    source = open_source(tmp_path / "a.tif", Selection(), pdfs)
    loaded = [PageLoader(pdfs).image(source, number) for number in source.pages]
    assert loaded == [picture(30, 20, seed) for seed in seeds]


@pytest.mark.parametrize("subfile_types", [[0, 1], [1, 0]])
def test_a_tiff_of_one_page_and_its_thumbnail_fits_an_image_slot(tmp_path, subfile_types):
    tiff_with_thumbnails(tmp_path / "a.tif", subfile_types)
    page = picture(30, 20, subfile_types.index(0))
    assert open_image(tmp_path / "a.tif") == page
    with Image.open(tmp_path / "a.tif") as callers_own:
        assert open_image(callers_own) == page
        assert callers_own.tell() == 0


def test_a_tiff_that_is_only_a_thumbnail_is_a_page(tmp_path, pdfs):
    tiff_with_thumbnails(tmp_path / "a.tif", [1])
    assert open_source(tmp_path / "a.tif", Selection(), pdfs).pages == (1,)


def test_a_text_layer_is_read_once_while_it_is_recent(tmp_path, pdfs, monkeypatch):
    (tmp_path / "a.pdf").write_bytes(pdf(*(paragraph(700, word) for word in "abc")))
    source = open_source(tmp_path / "a.pdf", Selection(), pdfs)
    asked = []
    read = pdfs.text_layer
    monkeypatch.setattr(pdfs, "text_layer", lambda *call: asked.append(call[1]) or read(*call))
    monkeypatch.setattr(layer_cache, "_MOST_LAYERS", 2)
    loader = PageLoader(pdfs)
    layers = [loader.text_layer(source, number) for number in (1, 2, 1, 3, 1)]
    assert [layer.text for layer in layers] == list("abaca")
    assert layers[0] == layers[2]
    assert asked == [0, 1, 2, 0]


def test_a_record_that_another_program_holds_is_not_blamed_on_the_disk(tmp_path, monkeypatch):
    monkeypatch.setattr("lorgnette.documents.record._LOCK_SECONDS", 0)
    with (
        open_record(tmp_path) as record,
        closing(sqlite3.connect(tmp_path / ".lorgnette/record.sqlite")) as reader,
    ):
        reader.executescript("BEGIN; SELECT * FROM pages;")
        with pytest.raises(InputError, match=r"locked.*Close the program"):
            record.put_page("key", 1, Transcript("doctags"))


def test_a_record_without_its_tables_is_called_damaged(tmp_path):
    (tmp_path / ".lorgnette").mkdir()
    with closing(sqlite3.connect(tmp_path / ".lorgnette/record.sqlite")) as database:
        database.execute("PRAGMA user_version = 1")
    with pytest.raises(InputError, match=r"damaged.*Remove"), open_record(tmp_path):
        pass


def test_a_tiff_that_is_cut_short_is_refused(tmp_path, pdfs):
    picture(30, 20).save(tmp_path / "a.tif", save_all=True, append_images=[picture(30, 20)])
    os.truncate(tmp_path / "a.tif", 1000)
    assert "truncated" in str(open_source(tmp_path / "a.tif", Selection(), pdfs).error)


def test_a_tiffs_page_takes_as_many_reads_in_a_long_file_as_in_a_short(tmp_path, pdfs, monkeypatch):
    reads = []
    readinto = tiff._PatchedFile.readinto
    monkeypatch.setattr(
        tiff._PatchedFile,
        "readinto",
        lambda file, buffer: reads.append(1) or readinto(file, buffer),
    )
    page = picture(100, 100)
    page.save(tmp_path / "a.tif", save_all=True, append_images=[page] * 99)
    source = open_source(tmp_path / "a.tif", Selection(), pdfs)
    indexed = tiff._index.cache_info().misses
    for number in 1, 50, 100:
        reads.clear()
        assert PageLoader(pdfs).image(source, number) == page
        assert 0 < len(reads) < 20
    assert tiff._index.cache_info().misses == indexed


@pytest.mark.parametrize("foreign_files", [0, 300])
def test_equal_names_are_each_looked_at_once(tmp_path, monkeypatch, foreign_files):
    inputs = find_inputs([Path(f"in/{number}/scan.pdf") for number in range(300)]).output_paths
    for number in range(2, 2 + foreign_files):
        (tmp_path / f"scan.pdf-{number}.md").touch()
    looked_at = []
    identity = names._identity
    monkeypatch.setattr(names, "_identity", lambda path: looked_at.append(path) or identity(path))
    with open_record(tmp_path) as record:
        chooser = names.OutputNames(tmp_path, record, inputs, "md")
        targets = {chooser.claim(Source(path)) for path in inputs}
    assert len(targets) == 300
    assert not any(map(Path.exists, targets))
    assert len(looked_at) < 10 * 300


def test_folders_are_searched_in_natural_order_and_each_once(tmp_path):
    (tmp_path / "deep").mkdir()
    (tmp_path / "deep/loop").symlink_to(tmp_path)
    for name in "10.pdf", "2.PDF", "deep/no suffix", "._2.PDF":
        (tmp_path / name).write_bytes(pdf(""))
    (tmp_path / "notes.txt").write_text("words")
    inputs = find_inputs([tmp_path])
    assert list(map(str, inputs.output_paths.values())) == ["2.PDF", "10.pdf", "deep/no suffix"]
    assert [path.name for path in inputs.left_out] == ["._2.PDF", "notes.txt"]
