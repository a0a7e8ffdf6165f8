import signal
import subprocess
import sys
import threading

import numpy as np
import psutil
import pytest
from PIL import Image, ImageOps

from examples.make_page import page, pdf, text
from layouts import reconciled
from lorgnette.core.errors import InputError
from lorgnette.documents.sources.loader import rotated
from lorgnette.documents.sources.pdf import PdfReader
from pdfs import form, grey_jpeg, locked, one_page, scanned_book

RED_SQUARE = "1 0 0 rg 0 0 10 10 re f"
PROSE = text(5, 20, "Words of a text layer. " * 6, size=1)


@pytest.fixture
def pdfs():
    with PdfReader() as reader:
        yield reader


@pytest.fixture
def write(tmp_path):
    def write(content):
        (tmp_path / "a file.pdf").write_bytes(content)
        return tmp_path / "a file.pdf"

    return write


def test_the_example_is_what_its_script_makes(pytestconfig):
    assert (pytestconfig.rootpath / "examples/page.pdf").read_bytes() == pdf(page())


def test_pages_are_rgb_on_white_at_144_dpi(pdfs, write):
    path = write(pdf(text(5, 20, "Hello"), RED_SQUARE, size=(200.5, 50)))
    image = pdfs.render(path, 1)
    assert (pdfs.count_pages(path), pdfs.text_layer(path, 0).text, image.size) == (
        2,
        "Hello",
        (401, 100),
    )
    assert (image.getpixel((5, 95)), image.getpixel((400, 0))) == ((255, 0, 0), (255, 255, 255))


@pytest.mark.parametrize(
    ("points", "content", "long_side", "pixels"),
    [
        pytest.param((595, 842), RED_SQUARE, None, (1190, 1684), id="A4"),
        pytest.param((595, 842), RED_SQUARE, 1540, (1089, 1540), id="as the model asks"),
        pytest.param((842, 1191), RED_SQUARE, None, (1448, 2048), id="A3"),
        pytest.param((61.2, 79.2), PROSE, None, (1224, 1584), id="letter, in units of 10"),
        pytest.param((14000, 7000), "", None, (2048, 1024), id="a blank poster"),
        pytest.param((4000, 2000), PROSE, None, (2048, 1024), id="a poster with a text layer"),
        pytest.param((1600, 2000), RED_SQUARE, None, (3200, 4000), id="a drawing without one"),
        pytest.param((1600, 2000), RED_SQUARE, 1540, (3200, 4000), id="whatever the model asks"),
        pytest.param((1600, 2000), "3 Tr " + PROSE + RED_SQUARE, None, (3200, 4000), id="OCR"),
        pytest.param((226, 3000), PROSE, None, (452, 6000), id="a receipt"),
    ],
)
def test_the_size_at_which_a_page_is_drawn(pdfs, write, points, content, long_side, pixels):
    assert pdfs.render(write(pdf(content, size=points)), 0, long_side).size == pixels


@pytest.mark.parametrize("points", [(14000, 7000), (300, 900_000)])
def test_no_page_is_drawn_beyond_the_limit_on_pixels(pdfs, write, points):
    width, height = pdfs.render(write(pdf(RED_SQUARE, size=points)), 0).size
    assert width * height <= 1 << 24
    assert 5000 < max(width, height) <= 32_000


def test_a_large_scan_is_drawn_with_its_own_pixels(pdfs, write):
    scan = grey_jpeg(Image.new("L", (2000, 2500), "grey"))
    resources = "/XObject << /I 5 0 R >>"
    path = write(
        one_page("2000 0 0 2500 0 0 cm /I Do", scan, size=(2000, 2500), resources=resources)
    )
    assert pdfs.render(path, 0).size == (2000, 2500)


def test_form_values_are_drawn_and_listed(pdfs, write):
    path = write(form("", "/T (name) /V (Alice) /Rect [5 5 95 45]", size=(100, 50)))
    assert np.asarray(pdfs.render(path, 0)).min() < 50
    box = pytest.approx((0.05, 0.1, 0.95, 0.9))
    assert pdfs.text_layer(path, 0).fields == [("name", "Alice", box, "Alice", "")]


@pytest.mark.parametrize(
    ("keys", "stored", "shown"),
    [
        ("/V (Ann)", "Ann", "Ann"),
        (
            "/FT /Ch /Ff 131072 /Opt [[(07) (Germany)] [(08) (France)]] /V (08)",
            "08",
            "France",
        ),
        ("/FT /Ch /Ff 393216 /Opt [(Germany)] /V (Peru)", "Peru", "Peru"),  # typed in
        (
            "/FT /Ch /Ff 2097152 /Opt [(ham) (egg) (leek)] /V [(ham) (leek)]",
            "ham",
            "ham, leek",
        ),
    ],
)
def test_a_field_has_the_value_that_a_person_sees(pdfs, write, keys, stored, shown):
    path = write(form("", f"/T (f1) /Rect [72 600 272 660] {keys}"))
    (field,) = pdfs.text_layer(path, 0).fields
    assert (field.name, field.value) == ("f1", stored)
    assert field.shown_value == shown


def test_a_field_is_written_under_its_label(pdfs, tmp_path):
    content = form("", "/T (f1_01[0]) /TU (First name:) /V (Ann) /Rect [72 600 272 660]")
    page = reconciled(pdfs, tmp_path, content, "", fields=(("f1_01[0]", "Ann"),))
    assert [element.text for element in page.elements] == ["First name: Ann"]


@pytest.mark.parametrize(
    ("given", "message"), [("", "locked with a password"), ("wrong", "does not open")]
)
def test_missing_and_wrong_passwords_are_told_apart(write, given, message):
    with PdfReader(password=given) as pdfs, pytest.raises(InputError, match=message):
        pdfs.count_pages(write(locked("secret")))


@pytest.mark.parametrize(
    ("needed", "given"),
    [("secret", "secret"), ("sécret", "sécret"), ("secret", "owner"), ("", ""), ("", "another's")],
)
def test_an_encrypted_pdf_opens(write, needed, given):
    with PdfReader(password=given) as pdfs:
        assert pdfs.text_layer(write(locked(needed)), 0).text == "Hidden"


@pytest.mark.parametrize("rotate", [0, 90, 180, 270])
@pytest.mark.parametrize("matrix", ["1 0 0 1", "0 1 -1 0", "-1 0 0 -1", "0 -1 1 0"])
def test_the_layers_rotation_makes_the_rendered_text_upright(pdfs, write, rotate, matrix):
    content = f"{matrix} 100 100 cm " + text(20, 40, "Upright")
    path = write(
        pdf(content, size=(200, 200)).replace(b"/Contents", b"/Rotate %d /Contents" % rotate)
    )
    layer, image = pdfs.text_layer(path, 0), pdfs.render(path, 0)
    left, top, right, bottom = ImageOps.invert(rotated(image, layer.rotation)).getbbox()
    assert 235 < left < right < 330 and 95 < top < bottom < 130
    (word,) = layer.words
    x, y = word.box.scaled(400 / layer.graphics.width, 400 / layer.graphics.height).centre
    left, top, right, bottom = ImageOps.invert(image).getbbox()
    assert word.text == "Upright" and left <= x <= right and top <= y <= bottom


@pytest.mark.parametrize(("fault", "message"), [("hang", "took more than"), ("crash", "crashed")])
def test_a_hang_or_a_crash_costs_one_page(pdfs, write, fault, message):
    path = write(pdf(RED_SQUARE, size=(200, 50)))
    pdfs.count_pages(path)
    worker = pdfs.workers[0].worker.process
    worker.send_signal(signal.SIGSTOP)
    if fault == "hang":
        pdfs.timeout = 0.1
    else:
        threading.Timer(0.5, worker.kill).start()
    with pytest.raises(InputError, match=message):
        pdfs.render(path, 0)
    pdfs.timeout = 120
    assert worker.poll() is not None
    assert pdfs.render(path, 0).size == (400, 100)


def test_a_script_needs_no_main_guard(write, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import pathlib, sys\n"
        "from lorgnette.documents.sources.pdf import PdfReader\nprint('ran')\n"
        "print(PdfReader().count_pages(pathlib.Path(sys.argv[1])))"
    )
    assert (
        subprocess.check_output([sys.executable, script, write(pdf("", ""))], text=True)
        == "ran\n2\n"
    )


def test_a_file_that_is_saved_again_is_opened_again(pdfs, write):
    assert pdfs.text_layer(write(pdf(text(5, 10, "old"))), 0).text == "old"
    assert pdfs.text_layer(write(pdf(text(5, 10, "newer"))), 0).text == "newer"


def test_the_workers_memory_does_not_follow_the_files_size(pdfs, write):
    path = write(scanned_book(pages=250))
    sizes = []
    for index in range(250):
        pdfs.render(path, index, long_side=80)
        sizes.append(psutil.Process(pdfs.workers[0].worker.pid).memory_info().rss)
    assert max(sizes) - sizes[0] < path.stat().st_size / 3
