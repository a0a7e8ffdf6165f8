import pytest
from PIL import Image

from examples.make_page import pdf
from lorgnette.core.errors import InputError
from lorgnette.documents.pdf import PdfReader
from lorgnette.documents.selection import Selection
from lorgnette.documents.sources import find, inspect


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


def test_files_are_judged_by_content(tmp_path):
    (tmp_path / "pdf.png").write_bytes(pdf("", ""))
    frames = [Image.new("RGB", (8, 8), colour) for colour in ("red", "blue")]
    frames[0].save(tmp_path / "tiff.pdf", "TIFF", save_all=True, append_images=frames[1:])
    with PdfReader() as pdfs:
        document, scan = (
            inspect(tmp_path / name, Selection(), pdfs) for name in ("pdf.png", "tiff.pdf")
        )
        assert (document.is_pdf, document.pages, scan.is_pdf, scan.pages) == (
            True,
            (1, 2),
            False,
            (1, 2),
        )
        assert scan.image(2, pdfs).getpixel((0, 0)) == (0, 0, 255)


def test_folders_are_searched_in_natural_order_and_each_once(tmp_path):
    (tmp_path / "deep").mkdir()
    (tmp_path / "deep/loop").symlink_to(tmp_path)
    for name in "10.pdf", "2.PDF", "deep/no suffix", "._2.PDF":
        (tmp_path / name).write_bytes(pdf(""))
    (tmp_path / "notes.txt").write_text("words")
    places, skipped = find([tmp_path])
    assert list(map(str, places.values())) == ["2.PDF", "10.pdf", "deep/no suffix"]
    assert [path.name for path in skipped] == ["._2.PDF", "notes.txt"]
