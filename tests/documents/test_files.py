import os
from pathlib import Path

import pytest
from PIL import Image

from examples.make_page import pdf
from lorgnette.core.errors import InputError
from lorgnette.documents.job import Page, gather
from lorgnette.documents.output import name_outputs, write_whole
from lorgnette.documents.pdf import PdfReader
from lorgnette.documents.selection import Selection
from lorgnette.documents.sources import Source, inspect


@pytest.mark.parametrize(
    ("text", "within", "beyond"),
    [("1-3,7", [1, 2, 3], "7"), ("4-, 2,4", [2, 4, 5], ""), ("5-9999999999", [5], "6-9999999999"), ("8-", [], "8-")],
)
def test_selection_of_five_pages(text, within, beyond):
    assert (Selection.parse(text).within(5), Selection.parse(text).beyond(5)) == (within, beyond)


@pytest.mark.parametrize("text", ["", "0", "3-1", "1-0", "a", "1,,2", "-2"])
def test_bad_selections_are_refused(text):
    with pytest.raises(InputError, match="1-3"):
        Selection.parse(text)


def test_files_are_judged_by_content(tmp_path):
    (tmp_path / "pdf.png").write_bytes(pdf("", ""))
    frames = [Image.new("RGB", (8, 8), colour) for colour in ("red", "blue")]
    frames[0].save(tmp_path / "tiff.pdf", "TIFF", save_all=True, append_images=frames[1:])
    with PdfReader() as pdfs:
        document, scan = (inspect(tmp_path / name, Selection(), pdfs) for name in ("pdf.png", "tiff.pdf"))
        assert (document.is_pdf, document.pages, scan.is_pdf, scan.pages) == (True, (1, 2), False, (1, 2))
        assert scan.image(2, pdfs).getpixel((0, 0)) == (0, 0, 255)


def test_a_file_is_handed_over_in_page_order_as_soon_as_it_is_whole():
    slow, quick = Source(Path("slow"), pages=(1,)), Source(Path("quick"), pages=(1, 2))
    pages = iter([Page(quick, 2), Page(quick, 1), Page(slow, 1)])
    assert next(gather([slow, quick], pages)) == (quick, [Page(quick, 1), Page(quick, 2)])
    assert list(pages) == [Page(slow, 1)]


def test_outputs_are_distinct_and_never_an_input(tmp_path):
    inputs = [tmp_path / name for name in ("a/x.pdf", "b/x.pdf", "X.png", "y.pdf", "scan.md")]
    names = [path.name for path in name_outputs(inputs, tmp_path / "a" / "..", "md")]
    assert names == ["x.pdf.md", "x.pdf-2.md", "X.png.md", "y.md", "scan.md.md"]


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError("No space left on device")

    write_whole(tmp_path / "x.md", b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        write_whole(tmp_path / "x.md", b"new")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]
