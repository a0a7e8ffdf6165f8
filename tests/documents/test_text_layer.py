"""The words of a PDF's page are those that a viewer shows, spelled as a person would type them."""

import numpy as np
import pytest
from PIL import Image, ImageOps

from examples.make_page import pdf, text
from lorgnette.documents.sources.text_layer import UNKNOWN
from pdfs import fonts, form, from_objects, grey_jpeg, in_any_script, korean_font, one_page

SHOWN = text(72, 760, "Shown")
SECRET = text(72, 700, "Secret 42")
COVER = "65 690 200 25 re f\n"
NOTE = "/Type /Annot /Subtype /FreeText /Rect [72 600 372 620] /F 4 /DA (/Helv 12 Tf 0 g)"
APPEARANCE = (
    f"/Subtype /Form /BBox [0 0 300 20] /Resources << {fonts()} >>",
    text(2, 5, "Typed on").encode(),
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.pdf"


@pytest.fixture
def read(pdfs, path):
    def read(content):
        path.write_bytes(content)
        return pdfs.text_layer(path, 0)

    return read


def spelled(layer):
    return [word.text for word in layer.words]


def from_the_right(layer):
    return [word.text for word in sorted(layer.words, key=lambda word: -word.box.left)]


def line_of(*glyphs):
    """A page with these glyphs from left to right."""
    distinct = sorted(set(glyphs) - {" "})
    codes = bytes(32 if each == " " else 65 + distinct.index(each) for each in glyphs)
    return in_any_script(f"BT /U 12 Tf 72 700 Td <{codes.hex()}> Tj ET", *distinct)


def test_a_word_has_its_place_size_and_weight(read):
    bold = "<< /Type /Font /Subtype /Type1 /BaseFont /Courier-Bold >>"
    content = text(100, 742, "Total", "B", 20) + text(200, 742, "1,250.00")
    layer = read(one_page(content, resources=fonts(B=bold)))
    total, amount = layer.words
    assert layer.graphics.size == (1190, 1684)
    assert total.box == pytest.approx((200, 168, 320, 208), abs=1)
    assert (total.text, total.size, total.is_bold) == ("Total", pytest.approx(40), True)
    assert (amount.text, amount.size, amount.is_bold) == ("1,250.00", pytest.approx(24), False)
    assert total.font != amount.font


def test_the_graphics_have_the_rules_and_none_of_the_words(read):
    layer = read(one_page(text(72, 700, "Jumpy quiz") + "100 400 200 2 re f"))
    assert ImageOps.invert(layer.graphics).getbbox() == (200, 880, 600, 884)


@pytest.mark.parametrize(
    ("glyphs", "word"),
    [
        (["o", "\ufb03", "c", "e"], "office"),
        (["o", "ff", "e", "r"], "offer"),
        (["e", "\u0302", "\u0301"], "ế"),
        (["\u2f08", "口"], "人口"),  # a radical in place of its character
        (["\U00020bb7", "野"], "\U00020bb7野"),
        (["½", "²"], "½²"),
    ],
)
def test_glyphs_are_spelled_as_they_are_typed(read, glyphs, word):
    assert spelled(read(line_of(*glyphs))) == [word]


def test_a_hyphen_at_a_lines_end_stays_in_the_word_and_leaves_the_draft(read):
    layer = read(one_page(text(72, 700, "a well-known exam-") + text(72, 686, "ple of it")))
    assert spelled(layer) == ["a", "well-known", "exam-", "ple", "of", "it"]
    assert layer.text == "a well-known example of it"


def test_a_soft_hyphen_counts_where_it_is_drawn(read):
    assert spelled(read(line_of(*"co\xadop"))) == ["co-op"]
    content = "BT /U 12 Tf 72 700 Td [(coA) 600 (op)] TJ ET"
    blank_hyphen = in_any_script(content, "\xad").replace(
        b"/BaseFont /Courier", b"/BaseFont /Courier /Encoding << /Differences [65 /space] >>"
    )
    assert spelled(read(blank_hyphen)) == ["coop"]


@pytest.mark.parametrize(
    ("operators", "words"),
    [
        ("(10) Tj /R 8 Tf 4 Ts (2) Tj", ["10²"]),
        ("(10) Tj /R 8 Tf 4 Ts (-3) Tj /R 12 Tf 0 Ts ( kg) Tj", ["10⁻³", "kg"]),
        ("(H) Tj /R 8 Tf -2 Ts (2) Tj /R 12 Tf 0 Ts (O) Tj", ["H₂O"]),
        ("/R 8 Tf 4 Ts (1) Tj /R 12 Tf 0 Ts (See) Tj", ["¹See"]),
        ("(1) Tj /R 8 Tf 4 Ts (st) Tj", ["1st"]),
        ("(12.) Tj /R 8 Tf (50) Tj", ["12.50"]),  # smaller, but on the baseline
    ],
)
def test_raised_and_lowered_numbers_are_written_so(read, operators, words):
    assert spelled(read(one_page(f"BT /R 12 Tf 72 700 Td {operators} ET"))) == words


@pytest.mark.parametrize("offset", [0, 0.3, 1])
@pytest.mark.parametrize("between", [0, 8])
def test_text_that_is_drawn_twice_to_look_bold_counts_once(read, offset, between):
    others = "".join(text(72, 600 - 20 * line, "x") for line in range(between))
    content = text(72, 700, "Bill 1100") + others + text(72 + offset, 700, "Bill 1100")
    assert spelled(read(one_page(content))) == ["Bill", "1100", *["x"] * between]


@pytest.mark.parametrize(
    ("glyphs", "words"),
    [
        (r"(caf) -55 (\302) 388 (e au)", ["café", "au"]),
        (r"(na) 27 (\310) 305 (\365ve)", ["naïve"]),
        (r"(un ) -55 (\302) 388 (et) -55 (\302) 388 (e)", ["un", "été"]),
        (r"(garc) 388 (\313) -55 (on)", ["garçon"]),
    ],
)
def test_an_accent_that_tex_draws_by_itself_joins_its_letter(read, glyphs, words):
    font = "<< /Type /Font /Subtype /Type1 /BaseFont /Times-Roman /Encoding << /Differences"
    font += " [194 /acute 200 /dieresis 203 /cedilla 245 /dotlessi] >> >>"
    content = f"BT /T 12 Tf 72 700 Td [{glyphs}] TJ ET"
    assert spelled(read(one_page(content, resources=fonts(T=font)))) == words


@pytest.mark.parametrize(
    ("glyphs", "words"),
    [
        ("םלוע םולש", ["שלום", "עולם"]),
        (".םלוע ,םולש", ["שלום,", "עולם."]),
        ("לקש 1,250.50 ריחמ", ["מחיר", "1,250.50", "שקל"]),
        ("םויה 2024-ב רוגס", ["סגור", "ב-2024", "היום"]),
        ("בוט PDF ץבוק", ["קובץ", "PDF", "טוב"]),
        ("בוט (דואמ) ץבוק", ["קובץ", "(מאוד)", "טוב"]),
        (".25% החנה שי", ["יש", "הנחה", "25%."]),
        ("here is םולש now", ["now", "שלום", "is", "here"]),
        (["م", "\ufefc", "\ufeb3"], ["سلام"]),  # shapes of letters, and a ligature among them
        (["م", "لا", "س"], ["سلام"]),  # a ligature that the font spells out
        (["ل", "ا", "م"], ["مال"]),
    ],
)
def test_right_to_left_words_come_in_the_order_of_typing(read, glyphs, words):
    assert from_the_right(read(line_of(*glyphs))) == words


@pytest.mark.parametrize("glyphs", ["(AB) 600 (C)", "(AC) 600 (B)"])
def test_a_vowel_mark_follows_its_letter_wherever_the_pdf_has_it(read, glyphs):
    content = f"BT /U 12 Tf 72 700 Td [{glyphs}] TJ ET"
    assert spelled(read(in_any_script(content, "ן", "\u05b5", "ב"))) == ["ב\u05b5ן"]


def test_a_vowel_mark_that_is_drawn_apart_from_its_word_joins_it(read):
    content = "BT /U 12 Tf 72 700 Td (AC) Tj 21.6 0 Td (B) Tj 0 0 Td (CA) Tj ET"
    layer = read(in_any_script(content, "ן", "\u05b5", "ב"))
    assert from_the_right(layer) == ["ןב\u05b5", "בן"]


def test_chinese_and_korean_are_parted_only_at_spaces(read):
    assert spelled(read(line_of(*"二〇三一年，预算 연간 예산"))) == [
        "二〇三一年，预算",
        "연간",
        "예산",
    ]


def test_a_column_of_upright_glyphs_is_one_word(read):
    content = f"BT /V 14 Tf 72 760 Td <{'HMH'.encode('utf-16-be').hex()}> Tj ET"
    (word,) = read(one_page(content, resources=fonts(V=korean_font("V")))).words
    assert (word.text, word.turn) == ("HMH", 90)


@pytest.mark.parametrize("rotate", [0, 90, 180, 270])
@pytest.mark.parametrize("crop", ["", "/CropBox [50 500 400 800]"])
@pytest.mark.parametrize("annotations", ["", "/Annots [5 0 R]"])
def test_a_words_box_lies_on_its_ink(read, pdfs, path, rotate, crop, annotations):
    page = f"/Rotate {rotate} {crop} {annotations}"
    layer = read(
        one_page(
            text(72, 700, "Highway"),
            f"<< {NOTE} /AP << /N 6 0 R >> >>",
            (APPEARANCE[0], b""),
            page=page,
        )
    )
    (word,) = layer.words
    ink = ImageOps.invert(pdfs.render(path, 0).resize(layer.graphics.size)).getbbox()
    assert word.box == pytest.approx(ink, abs=word.size / 4)
    assert (word.text, word.turn, layer.rotation) == ("Highway", rotate, -rotate % 360)
    (upright,) = layer.rotated(layer.rotation).words
    assert upright.turn == 0
    assert upright.box.left / upright.size == pytest.approx((22 if crop else 72) / 12, abs=0.1)


@pytest.mark.parametrize("character", ["\x01", "\ue001", "\U000f0001"])
def test_a_glyph_without_a_character_is_marked(read, character):
    layer = read(line_of("a", character, "b"))
    assert spelled(layer) == [f"a{UNKNOWN}b"]
    assert layer.text == ""


@pytest.mark.parametrize(
    "hidden",
    [
        pytest.param("3 Tr " + SECRET, id="render mode 3"),
        pytest.param("7 Tr " + SECRET, id="render mode 7"),
        pytest.param("1 g " + SECRET, id="white on white"),
        pytest.param("0.99 g " + SECRET, id="nearly white"),
        pytest.param(COVER + SECRET, id="black on black"),
        pytest.param(SECRET + COVER, id="under a black box"),
        pytest.param(SECRET + "1 g " + COVER, id="under a white box"),
        pytest.param(SECRET + "65 701 200 6 re f", id="under a box that lets its tips show"),
        pytest.param(SECRET + "300 0 0 50 50 680 cm /I Do", id="under a scan"),
        pytest.param("0 0 50 50 re W n " + SECRET, id="clipped"),
        pytest.param(text(600, 700, "Secret") + text(72, -20, "42"), id="off the page"),
        pytest.param(f"/OC /Off BDC {SECRET} EMC", id="in a layer that is off"),
        pytest.param("/Clear gs " + SECRET, id="transparent"),
        pytest.param(text(72, 700, "Secret 42", size=0.5), id="tiny"),
        pytest.param("/F Do " + COVER, id="in a form object under a box"),
    ],
)
def test_hidden_text_gives_no_word_and_no_problem(read, hidden):
    resources = "/XObject << /I 5 0 R /F 7 0 R >> /Properties << /Off 6 0 R >>"
    resources += " /ExtGState << /Clear << /ca 0 >> >>"
    content = one_page(
        SHOWN + hidden,
        grey_jpeg(Image.linear_gradient("L")),
        "<< /Type /OCG /Name (Draft) >>",
        ("/Subtype /Form /BBox [0 0 595 842]", SECRET.encode()),
        catalog="/OCProperties << /OCGs [6 0 R] /D << /OFF [6 0 R] >> >>",
        resources=resources,
    )
    layer = read(content)
    assert (spelled(layer), layer.problems) == (["Shown"], [])


@pytest.mark.parametrize(
    "shown",
    [
        pytest.param(COVER + "1 g " + SECRET, id="white on black"),
        pytest.param("0 0.5 0 rg " + COVER + "1 0 0 rg " + SECRET, id="red on as dark a green"),
        pytest.param("0.85 g " + SECRET, id="pale"),
        pytest.param("1 Tr 0.3 w " + SECRET, id="outlined"),
        pytest.param(SECRET + "/Half gs 1 1 0 rg " + COVER, id="highlighted"),
        pytest.param(SECRET + "65 703 200 0.7 re f", id="struck out"),
        pytest.param(text(72, 700, "Secret 42", size=3), id="small print"),
    ],
)
def test_text_that_can_be_read_is_kept(read, shown):
    layer = read(one_page(shown, resources="/ExtGState << /Half << /ca 0.5 >> >>"))
    assert spelled(layer) == ["Secret", "42"]


def test_only_the_covered_part_of_a_line_is_left_out(read):
    content = "BT /U 10 Tf 72 700 Td (pay 4471 now) Tj ET 95 696 26 14 re f"
    assert spelled(read(in_any_script(content))) == ["pay", "now"]


@pytest.mark.parametrize("old_values", [["100.00"], ["100.00", "380.00", "777.77"], ["950.10"]])
def test_a_value_that_is_painted_over_gives_way_to_the_new_one(read, old_values):
    content = "".join(text(72, 700, value) + f"1 g {COVER} 0 g " for value in old_values)
    assert spelled(read(one_page(content + text(72, 700, "950.00")))) == ["950.00"]


def test_a_new_value_is_whole_where_only_a_part_of_the_old_line_is_painted_over(read):
    old = "BT /U 10 Tf 72 700 Td (total 100.00) Tj ET 1 g 105 696 60 14 re f 0 g "
    layer = read(in_any_script(old + "BT /U 10 Tf 108 700 Td (950.00) Tj ET"))
    assert from_the_right(layer) == ["950.00", "total"]


def test_a_scans_ocr_text_is_only_a_draft(read):
    scan = grey_jpeg(Image.linear_gradient("L"))
    content = "q 595 0 0 842 0 0 cm /I Do Q 3 Tr " + SECRET
    layer = read(one_page(content, scan, resources="/XObject << /I 5 0 R >>"))
    assert (spelled(layer), layer.text, layer.problems) == ([], "Secret 42", [])


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ("", ["Shown", "Typed", "on"]),
        ("/F 2", ["Shown"]),  # hidden
        ("/F 36", ["Shown"]),  # only printed
        ("/OC 7 0 R", ["Shown"]),
    ],
)
def test_a_note_that_is_drawn_counts_as_words(read, pdfs, path, keys, words):
    content = one_page(
        SHOWN,
        f"<< {NOTE} /AP << /N 6 0 R >> {keys} >>",
        APPEARANCE,
        "<< /Type /OCG /Name (Draft) >>",
        catalog="/OCProperties << /OCGs [7 0 R] /D << /OFF [7 0 R] >> >>",
        page="/Annots [5 0 R]",
    )
    path.write_bytes(content)
    before = pdfs.render(path, 0)
    assert spelled(pdfs.text_layer(path, 0)) == words
    assert spelled(pdfs.text_layer(path, 0)) == words
    assert pdfs.render(path, 0) == before


def test_a_note_in_a_layer_that_is_on_stays_ink_for_the_model(read):
    content = one_page(
        SHOWN,
        f"<< {NOTE} /AP << /N 6 0 R >> /OC 8 0 R >>",
        APPEARANCE,
        "<< /Type /Annot /Subtype /FreeText /Rect [0 0 1 1] >>",
        "<< /Type /OCG /Name (Notes) >>",
        catalog="/OCProperties << /OCGs [8 0 R] /D << /ON [8 0 R] >> >>",
        page="/Annots [5 0 R 7 0 R]",
    )
    layer = read(content)
    assert spelled(layer) == ["Shown"]
    assert layer.graphics.crop((50, 50, 1000, 1500)).getextrema()[0] < 50


@pytest.mark.parametrize("keys", ["", "/OC 8 0 R"])
def test_an_annotation_may_hide_text_beside_a_note(read, keys):
    content = one_page(
        SHOWN + SECRET,
        f"<< {NOTE} /AP << /N 6 0 R >> >>",
        APPEARANCE,
        f"<< /Type /Annot /Subtype /Square /Rect [65 690 265 715] /IC [0 0 0] /F 4 {keys} >>",
        "<< /Type /OCG /Name (Marks) >>",
        catalog="/OCProperties << /OCGs [8 0 R] /D << /ON [8 0 R] >> >>",
        page="/Annots [5 0 R 7 0 R]",
    )
    assert spelled(read(content)) == ["Shown", "Typed", "on"]


def test_a_page_with_a_note_keeps_the_size_and_the_fonts_that_it_inherits(read):
    greek = "<< /Type /Font /Subtype /Type1 /BaseFont /Symbol >>"
    objects = [
        "<< /Type /Catalog /Pages 2 0 R >>",
        "<< /Type /Pages /Kids [3 0 R] /Count 1 /MediaBox [0 0 595 842]"
        f" /Resources << {fonts(G=greek)} >> >>",
        "<< /Type /Page /Parent 2 0 R /Contents 4 0 R /Annots [5 0 R] >>",
        ("", text(72, 820, "abg", "G").encode()),
        f"<< {NOTE} /AP << /N 6 0 R >> >>",
        APPEARANCE,
    ]
    layer = read(from_objects(objects))
    assert (spelled(layer), layer.graphics.size) == (["αβγ", "Typed", "on"], (1190, 1684))
    assert np.asarray(layer.graphics).min() == 255


@pytest.mark.parametrize(
    ("keys", "colour", "words"),
    [
        ("", "0 g", ["Shown", "Alice", "Ng"]),
        ("", "1 g", ["Shown"]),
        ("/F 2", "0 g", ["Shown"]),
        ("/Ff 8192", "0 g", ["Shown", "********"]),  # a password
    ],
)
def test_a_forms_values_count_as_words(read, keys, colour, words):
    field = f"/T (name) /V (Alice Ng) /Rect [72 600 272 620] {keys}"
    assert spelled(read(form(SHOWN, field, colour=colour))) == words


def test_a_tick_is_not_read_as_the_digit_that_draws_it(read):
    dingbats = "<< /Type /Font /Subtype /Type1 /BaseFont /ZapfDingbats >>"
    content = one_page(
        SHOWN,
        "<< /Type /Annot /Subtype /Widget /FT /Btn /T (paid) /V /Yes /AS /Yes"
        " /Rect [72 600 92 620] /AP << /N << /Yes 6 0 R >> >> >>",
        (
            f"/Subtype /Form /BBox [0 0 20 20] /Resources << {fonts(Z=dingbats)} >>",
            text(3, 5, "4", "Z").encode(),
        ),
        catalog="/AcroForm << /Fields [5 0 R] >>",
        page="/Annots [5 0 R]",
    )
    assert spelled(read(content)) == ["Shown", "✔"]


@pytest.mark.parametrize(
    ("pieces", "words"),
    [
        ([(72, "1"), (81, "9"), (78, ".")], ["1.9"]),
        ([(78, "."), (200, "other"), (72, "1 9")], ["other", "1.9"]),
        ([(72, "45"), (84, "67")], ["4567"]),
        ([(72, "45 "), (84, "67")], ["45", "67"]),
    ],
    ids=["point last", "point first", "one number", "two full cells"],
)
def test_glyphs_are_read_where_they_stand(read, pieces, words):
    layer = read(one_page("".join(text(x, 700, piece) for x, piece in pieces)))
    assert sorted(spelled(layer)) == sorted(words)


def glyph_by_glyph(x, y, words):
    """As browsers print: one text object for each character, here of Helvetica's digits."""
    content = ""
    for character in words:
        content += text(x, y, character, size=10) if character != " " else ""
        x += 2.78 if character in " .," else 5.56
    return content


@pytest.mark.parametrize("offset", [0, 1, -2])
@pytest.mark.parametrize(("old", "new"), [("12,345.67", "98.10"), ("44 118 823", "903 17765")])
def test_a_value_that_is_painted_over_does_not_mix_with_the_new_one(read, old, new, offset):
    cover = "q 1 g 60 690 200 30 re f Q\n"
    content = glyph_by_glyph(72, 700, old) + cover + glyph_by_glyph(72 + offset, 700 - offset, new)
    assert spelled(read(pdf(content))) == new.split()


def test_a_shadow_doubles_nothing(read):
    shadow = "q .7 g " + glyph_by_glyph(73.5, 698.5, "2511 300") + "Q\n"
    assert spelled(read(pdf(shadow + glyph_by_glyph(72, 700, "2511 300")))) == ["2511", "300"]


@pytest.mark.parametrize("shift", [0, 0.1, 0.2, 0.3, 0.4])
def test_a_glyph_thinner_than_a_pixel_is_shown(read, shift):
    narrow = f"BT /R 10 Tf .4 0 0 1 {72 + shift} 700 Tm (l i l i l i l i) Tj ET\n"
    low = f"BT /R 10 Tf 1 0 0 .4 72 {600 + shift} Tm (-250) Tj ET\n"
    assert "".join(spelled(read(pdf(narrow + low)))) == "lililili-250"


def test_a_leader_under_its_label_stays_out_of_the_words(read):
    words = spelled(read(pdf(text(72, 700, "Antigua and Barbuda") + text(70, 700, ". " * 30))))
    assert [word for word in words if word != "."] == ["Antigua", "and", "Barbuda"]
