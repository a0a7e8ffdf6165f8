import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
from PIL import ImageOps

from examples.make_page import page, pdf, text
from lorgnette.core.errors import InputError
from lorgnette.documents.pdf import PdfReader
from lorgnette.documents.sources import upright
from pdfs import locked

RED_SQUARE = "1 0 0 rg 0 0 10 10 re f"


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
    path = write(pdf(text(5, 20, "Hello"), RED_SQUARE, size=(100.5, 50)))
    image = pdfs.render(path, 1)
    assert (pdfs.count(path), pdfs.text(path, 0), image.size) == (2, "Hello", (201, 100))
    assert (image.getpixel((5, 95)), image.getpixel((200, 0))) == ((255, 0, 0), (255, 255, 255))


def test_a_poster_is_rendered_at_the_models_size(pdfs, write):
    assert pdfs.render(write(pdf("", size=(14000, 7000))), 0).size == (2048, 1024)


def test_form_values_are_drawn_and_listed(pdfs, write):
    field = b"<< /Type /Annot /Subtype /Widget /FT /Tx /T (name) /V (Alice) /Rect [5 5 95 45] /DA (/Helv 20 Tf 0 g) >>"
    form = pdf("", size=(100, 50)).replace(b"/Contents", b"/Annots [9 0 R] /Contents")
    form = form.replace(
        b"/Catalog", b"/Catalog /AcroForm << /Fields [9 0 R] /NeedAppearances true >>"
    )
    form = form.replace(b"xref\n0", b"9 0 obj\n" + field + b"\nendobj\nxref\n0")
    assert np.asarray(pdfs.render(write(form), 0)).min() < 50
    assert pdfs.layer(write(form), 0).fields == [("name", "Alice")]


@pytest.mark.parametrize(
    ("given", "message"), [("", "locked with a password"), ("wrong", "does not open")]
)
def test_missing_and_wrong_passwords_are_told_apart(write, given, message):
    with PdfReader(password=given) as pdfs, pytest.raises(InputError, match=message):
        pdfs.count(write(locked("secret")))


@pytest.mark.parametrize(
    ("needed", "given"),
    [("secret", "secret"), ("sécret", "sécret"), ("secret", "owner"), ("", ""), ("", "another's")],
)
def test_an_encrypted_pdf_opens(write, needed, given):
    with PdfReader(password=given) as pdfs:
        assert pdfs.text(write(locked(needed)), 0) == "Hidden"


@pytest.mark.parametrize("rotate", [0, 90, 180, 270])
@pytest.mark.parametrize("matrix", ["1 0 0 1", "0 1 -1 0", "-1 0 0 -1", "0 -1 1 0"])
def test_the_layers_turn_makes_the_rendered_text_upright(pdfs, write, rotate, matrix):
    content = f"{matrix} 100 100 cm " + text(20, 40, "Upright")
    path = write(
        pdf(content, size=(200, 200)).replace(b"/Contents", b"/Rotate %d /Contents" % rotate)
    )
    layer, image = pdfs.layer(path, 0), pdfs.render(path, 0)
    left, top, right, bottom = ImageOps.invert(upright(image, layer.turn)).getbbox()
    assert 235 < left < right < 330 and 95 < top < bottom < 130
    ((word, x, y),) = layer.pieces
    left, top, right, bottom = ImageOps.invert(image).getbbox()
    assert word == "Upright" and left <= 400 * x <= right and top <= 400 * y <= bottom


@pytest.mark.parametrize(("fault", "message"), [("hang", "took more than"), ("crash", "crashed")])
def test_a_hang_or_a_crash_costs_one_page(pdfs, write, fault, message):
    path = write(pdf(RED_SQUARE, size=(50, 50)))
    pdfs.count(path)
    worker = pdfs.worker
    worker.send_signal(signal.SIGSTOP)
    if fault == "hang":
        pdfs.time_limit = 0.1
    else:
        threading.Timer(0.5, worker.kill).start()
    with pytest.raises(InputError, match=message):
        pdfs.render(path, 0)
    pdfs.time_limit = 120
    assert worker.poll() is not None
    assert pdfs.render(path, 0).size == (100, 100)


def test_a_script_needs_no_main_guard(write, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import pathlib, sys\nfrom lorgnette.documents.pdf import PdfReader\nprint('ran')\n"
        "print(PdfReader().count(pathlib.Path(sys.argv[1])))"
    )
    assert (
        subprocess.check_output([sys.executable, script, write(pdf("", ""))], text=True)
        == "ran\n2\n"
    )
