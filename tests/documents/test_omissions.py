"""What a PDF holds and its page's picture does not show is named in the page's problems."""

import numpy as np
import pytest
from PIL import Image

from examples.make_page import pdf, text
from pdfs import fonts, grey_jpeg, korean_font, one_page

COVER = text(72, 700, "Please wait")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.pdf"


@pytest.fixture
def problems(pdfs, path):
    def problems(content):
        path.write_bytes(content)
        return " / ".join(pdfs.text_layer(path, 0).problems)

    return problems


def korean(*pieces, mode=0):
    shown = " ".join(f"<{piece.encode('utf-16-be').hex()}> Tj" for piece in pieces)
    content = f"BT {mode} Tr /K 14 Tf 72 760 Td {shown} ET"
    return one_page(content, resources=fonts(K=korean_font()))


def with_attachment(name, catalog=""):
    return one_page(
        COVER,
        f"<< /Type /Filespec /F ({name}) /UF ({name}) /EF << /F 6 0 R >> >>",
        ("/Type /EmbeddedFile", b"content"),
        catalog=f"{catalog} /Names << /EmbeddedFiles << /Names [({name}) 5 0 R] >> >>",
    )


@pytest.mark.parametrize("pieces", [["연간 예산"], ["연", "간", "예", "산"]])
def test_text_is_either_drawn_or_said_to_lack_its_font(problems, pdfs, path, pieces):
    found = problems(korean(*pieces))
    machine_has_font = np.asarray(pdfs.render(path, 0)).min() < 255
    assert ("Install a font" in found) != machine_has_font
    assert "연" not in found


def test_an_ocr_layer_and_spaces_need_no_font(problems):
    assert problems(korean("연간", "예", mode=3)) == ""
    assert problems(one_page(text(72, 700, " ") + text(72, 680, " "))) == ""


@pytest.mark.parametrize(
    ("damage", "is_named"),
    [
        pytest.param(lambda jpeg: jpeg, False, id="whole"),
        pytest.param(lambda jpeg: jpeg + bytes(100), False, id="padded"),
        pytest.param(lambda jpeg: bytes(600) + jpeg[600:], True, id="no header"),
        pytest.param(lambda jpeg: jpeg[: len(jpeg) // 2], True, id="cut short"),
    ],
)
@pytest.mark.parametrize("words", ["", COVER, "3 Tr " + COVER])
def test_a_damaged_image_is_named(problems, damage, is_named, words):
    keys, jpeg = grey_jpeg(Image.linear_gradient("L"))
    content = "q 595 0 0 842 0 0 cm /I Do Q " + words
    found = problems(one_page(content, (keys, damage(jpeg)), resources="/XObject << /I 5 0 R >>"))
    assert ("image on it is damaged" in found) == is_named


def test_a_portfolio_is_named_and_the_next_file_is_not(problems):
    portfolio = with_attachment("minutes.docx", "/Collection << /Type /Collection >>")
    assert "portfolio" in problems(portfolio)
    assert problems(pdf(COVER)) == ""


def test_an_attached_pdf_is_named_but_an_invoices_xml_is_not(problems):
    assert "attached" in problems(with_attachment("Annex.PDF"))
    assert problems(with_attachment("factur-x.xml")) == ""


@pytest.mark.parametrize("is_dynamic", [True, False])
def test_an_xfa_form_is_named_if_its_pages_only_stand_in_for_it(problems, is_dynamic):
    catalog = f"/NeedsRendering {str(is_dynamic).lower()} /AcroForm << /Fields [] /XFA 5 0 R >>"
    found = problems(one_page(COVER, ("", b"<xdp/>"), catalog=catalog))
    assert ("XFA form" in found) == is_dynamic
