"""Which characters come from the PDF, which from the model, and when the PDF is not believed."""

import cProfile
import pstats
from dataclasses import replace

import pytest

from examples.make_page import pdf, text
from layouts import Layout, Part, answer, layer_of, reconciled
from lorgnette.documents.elements import Box, Element
from lorgnette.documents.output.markdown import render_markdown
from lorgnette.documents.reconcile import runs
from lorgnette.documents.reconcile.repair import repair
from pdfs import grey_jpeg, one_page

BOX = Box(0.05, 0.19, 0.95, 0.3)  # around the lines of `layer_of`
SENTENCE = "The harbour office opens at six in the morning and closes at nine"


def repaired(models, *lines, kind="text", box=BOX, **layer):
    (element,) = repair([Element(kind, models, box)], layer_of(*lines, **layer)).elements
    return element


def texts(page):
    return [element.text for element in page.body]


@pytest.mark.parametrize("box", [BOX, None])
@pytest.mark.parametrize(
    ("models", "lines", "right"),
    [
        ("Thư viên se đong cưa thứ sáu", ["Thư viện sẽ đóng cửa", "vào thứ sáu"], None),
        ("도서관온 금요일에 문올 닫슴니다", ["도서관은 금요일에", "문을 닫습니다"], None),
        ("图书馆星朗五 关门维修", ["图书馆星期五", "关门维修"], "图书馆星期五关门维修"),
        ("Parcel 940000001700003 left", ["Parcel 9400000017000003 left"], None),
        ("Write \\email{ here", ["Write \\email{<email address>} here"], None),
        ("a good example of it", ["a good exam-", "ple of it"], "a good example of it"),
        ("a well-known case", ["a well-", "known case"], "a well-known case"),
        (
            "from 19901995 on to the end",
            ["from 1990-", "1995 on to the end"],
            "from 1990-1995 on to the end",
        ),
        ("all the for you", ["all the Rechnung-", "en for you"], "all the Rechnung-en for you"),
        ("pre- and post-war", ["pre-", "and post-war"], None),
        ("an area of 12 km$^{2}$ in all", ["an area of 12 km² in all"], None),
    ],
)
def test_the_pdfs_characters_win(models, lines, right, box):
    element = repaired(models, *lines, box=box)
    assert element.text == (right or " ".join(lines))
    assert (element.origin, element.problems) == ("pdf", ())


@pytest.mark.parametrize("box", [BOX, None])
def test_a_line_that_runs_leftwards_is_read_leftwards(box):
    lines = ["הספרייה תהיה סגורה 25 ימים", "בגלל תיקון החימום"]
    element = repaired(
        "הספר ייהתה יהסג ורה 25 ימימבג ללתי קוןהח ימום", *lines, box=box, leftwards=True
    )
    assert (element.text, element.problems) == (" ".join(lines), ())


@pytest.mark.parametrize(
    ("models", "pdfs", "right", "origin"),
    [
        ("so $x_{i} < 25$ holds", "so xi < 25 holds", "so $x_{i} < 25$ holds", "both"),
        ("so $x_{i} = 26$ holds", "so xi = 25 holds", "so xi = 25 holds", "pdf"),
        ("so $x = 52$ holds", "so x = 25 holds", "so x = 25 holds", "pdf"),
        ("so $x = 12.5$ holds", "so x = 1.25 holds", "so x = 1.25 holds", "pdf"),
        (
            "pay the sum 260 now",
            "pay the \ufffd\ufffd\ufffd 250 now",
            "pay the sum 250 now",
            "both",
        ),
        ("so $x = 5$ holds", "so x = −5 holds", "so x = −5 holds", "pdf"),
        ("so $x_{i}$ holds", "so xi never holds", "so xi never holds", "pdf"),
        ("the office is shut", "the o\ufffdce is shut", "the office is shut", "both"),
        ("the station is shut", "the staƟon is shut", "the station is shut", "both"),
        ("the ANNUAL report", "the A N N U A L report", "the ANNUAL report", "pdf"),
        ("No 48213 for 1.50", "N o 4 8 2 1 3 f o r 1 . 5 0", "No 48213 for 1.50", "pdf"),
        ("sizes 12 or 3", "sizes 1 2 or 3", "sizes 1 2 or 3", "pdf"),
        ("the Pacific coast", "the Paciic coast", "the Pacific coast", "both"),
        ("the first Pacific port", "the first Paciic port", "the first Paciic port", "pdf"),
        ("the different report", "the diferent report", "the diferent report", "pdf"),
    ],
)
def test_the_model_fills_in_only_what_the_pdf_cannot_say(models, pdfs, right, origin):
    element = repaired(models, pdfs)
    assert (element.text, element.origin, element.problems) == (right, origin, ())


def test_a_sign_that_nobody_names_is_flagged():
    element = repaired("a change of 5 degrees", "a change of \ufffd 5 degrees")
    assert element.text == "a change of \ufffd 5 degrees"
    assert "neither the PDF nor the model" in element.problems[0]


@pytest.mark.parametrize(
    ("line", "markdown"),
    [
        ("• Pack the stove", "- Pack the stove"),
        ("\ufffd Pack the stove", "- Pack the stove"),
        ("17. Pack the stove", "17. Pack the stove"),
        ("b) Pack the stove", "- b) Pack the stove"),
        ("☒ Pack the stove", "- [x] Pack the stove"),
    ],
)
def test_an_item_has_the_pdfs_marker(line, markdown):
    item = Element("list_item", "Pack the stove", BOX, number="1.")
    (element,) = repair([item], layer_of(line)).elements
    assert render_markdown(element) == markdown


def test_a_formula_stays_the_models_and_its_digits_are_checked():
    right = repaired("E = m c ^ { 2 }", "E = mc²", kind="formula")
    assert (right.text, right.origin, right.problems) == ("E = m c ^ { 2 }", "model", ())
    wrong = repaired("E = m c ^ { 3 }", "E = mc²", kind="formula")
    assert wrong.text == "E = m c ^ { 3 }"
    assert "other digits" in wrong.problems[0]


@pytest.mark.parametrize("box", [BOX, None])
@pytest.mark.parametrize(("latex", "pdfs"), [("x = 52.1", "x = 1.25"), ("m c^{3}", "mc²")])
def test_a_formula_with_other_numbers_is_flagged(latex, pdfs, box):
    assert "other digits" in repaired(latex, pdfs, kind="formula", box=box).problems[0]


@pytest.mark.parametrize(
    ("lines", "beside"),
    [
        (["E = mc² (1)"], "(1)"),
        (["E = mc²", "", "Total 4,250.00"], "Total 4,250.00"),
        (["E = mc²", "", SENTENCE], SENTENCE),
    ],
)
def test_a_formula_without_a_box_swallows_no_text(lines, beside):
    elements = repair([Element("formula", "E = mc^{2}")], layer_of(*lines)).elements
    assert [(each.text, each.problems) for each in elements] == [("E = mc^{2}", ()), (beside, ())]


def with_second_font(layer, has_it):
    return replace(layer, words=[w._replace(font=1) if has_it(w) else w for w in layer.words])


@pytest.mark.parametrize("sign", "−≤€")
def test_a_sign_before_a_number_is_no_bullet(sign):
    layer = with_second_font(layer_of(f"{sign} 250.00 a day"), lambda word: word.order == 0)
    (element,) = repair([Element("list_item", "250.00 a day", BOX)], layer).elements
    assert element.text == f"{sign} 250.00 a day"


def test_a_right_word_gains_no_ligature_from_elsewhere():
    layer = layer_of("Your flight", "", "Pack a light coat for the trip")
    layer = with_second_font(layer, lambda word: word.order < 2)
    models = [Element("heading", "Your flight"), Element("text", "Pack a coat for the trip")]
    assert repair(models, layer).elements[1].text == "Pack a light coat for the trip"


def test_code_keeps_its_lines():
    element = repaired("if n < 10: return", "if n < 100:", "return <n>", kind="code")
    assert element.text == "if n < 100:\nreturn <n>"


def shifted(sentence):
    return "".join(chr(ord(letter) + 3) if letter != " " else " " for letter in sentence)


@pytest.mark.parametrize("box", [BOX, None])
@pytest.mark.parametrize(
    ("models", "lie"),
    [
        (SENTENCE, shifted(SENTENCE)),
        (SENTENCE, shifted(SENTENCE).replace(" ", "#")),
        (SENTENCE.replace("six", "sx"), shifted(SENTENCE)),
        ("Opening hours", shifted("Opening hours")),
        ("Библиотека закрыта", "Библиотека закрыта".encode("cp1251").decode("latin-1")),
        (SENTENCE, " ".join("\ufffd" * len(word) for word in SENTENCE.split())),
    ],
)
def test_a_font_with_a_wrong_encoding_is_set_aside(models, lie, box):
    element = repaired(models, lie, box=box)
    assert (element.text, element.origin, element.problems) == (models, "model", ())


@pytest.mark.parametrize(
    ("models", "pdfs"),
    [
        ("Tickets for the ferry are sold on board during winter only", SENTENCE),
        ("Amount 17", "Credit 45"),
        ("Please pay 1250.00 and 375.10 today", "Please pay 4583.33 and 608.43 today"),
    ],
)
def test_a_dispute_that_nothing_settles_is_flagged(models, pdfs):
    layer = with_second_font(layer_of(pdfs), lambda word: word.text[0].isdigit())
    (element,) = repair([Element("text", models, BOX)], layer).elements
    assert element.text == pdfs
    assert "reads otherwise to the model" in element.problems[0]


@pytest.mark.parametrize(
    ("models", "pdfs"),
    [("토시콴 후무 얀래 토", "도서관 휴관 안내 도"), ("1. 2. 3. 4. 5. 6. 7. 8. 9. 10.", SENTENCE)],
)
def test_a_misreading_is_no_dispute(models, pdfs):
    element = repaired(models, pdfs)
    assert (element.text, element.problems) == (pdfs, ())


@pytest.mark.parametrize(
    "hidden",
    [
        "3 Tr " + text(72, 725, "sealed bid 40000"),
        "1 g " + text(72, 725, "sealed bid 40000"),
        text(72, 725, "sealed bid 40000") + "68 720 200 18 re f",
    ],
)
def test_hidden_text_is_not_put_back(pdfs, tmp_path, hidden):
    layout = Layout()
    part = layout.paragraph(SENTENCE)
    part.box = (60, 80, 450, 130)
    page = reconciled(pdfs, tmp_path, layout.content + hidden, answer([part], "doctags"))
    assert [element.text for element in page.elements] == [SENTENCE]
    assert not page.problems


@pytest.mark.parametrize("matrix", [".7 .7 -.7 .7 120 600", "1 0 0 1 80 690"])
def test_a_watermark_stays_out_of_the_text(pdfs, tmp_path, matrix):
    layout = Layout()
    part = layout.paragraph(*(layout.line() for _ in range(8)))
    stamp = f"q .8 g BT /B 60 Tf {matrix} Tm (DRAFT) Tj ET Q\n"
    page = reconciled(pdfs, tmp_path, stamp + layout.content, answer([part], "doctags"))
    assert texts(page) == [part.text]
    assert (page.elements[-1].kind, page.elements[-1].text) == ("page_header", "DRAFT")


@pytest.mark.parametrize("markup", ["doctags", "markdown"])
def test_the_scanned_part_of_a_page_is_the_models(pdfs, tmp_path, markup):
    layout = Layout()
    scanned = layout.paragraph(*(layout.line() for _ in range(4)))
    (tmp_path / "scan.pdf").write_bytes(pdf(layout.content))
    scan = pdfs.render(tmp_path / "scan.pdf", 0).convert("L")
    layout.content = "q 595 0 0 842 0 0 cm /I Do Q\n"
    layout.paragraph(SENTENCE)
    content = one_page(layout.content, grey_jpeg(scan), resources="/XObject << /I 5 0 R >>")
    raw = answer(layout.parts, markup).replace("nine", "ten")
    problem = "the model repeated itself"
    page = reconciled(pdfs, tmp_path, content, raw, markup, problems=(problem,))
    found = [(element.text, element.origin) for element in page.elements]
    assert found == [(scanned.text, "model"), (SENTENCE, "pdf")]
    assert page.problems == (problem,)


def test_an_old_records_doubts_are_cleared_by_the_repair(pdfs, tmp_path):
    layout = Layout()
    part = layout.paragraph(SENTENCE)
    part.text = "The harbour harbour office"
    problems = ("the model repeated itself", "lacks 70% of the PDF's own text")
    page = reconciled(pdfs, tmp_path, layout.content, answer([part], "doctags"), problems=problems)
    assert (texts(page), page.problems) == ([SENTENCE], ())


def two_columns():
    layout = Layout()
    layout.paragraph(layout.line(12), width=480)
    for left in 72, 310:
        layout.top = 130
        for _ in range(3):
            layout.paragraph(*(layout.line(5) for _ in range(4)), left=left, width=220)
    return layout


@pytest.mark.parametrize("markup", ["doctags", "markdown"])
@pytest.mark.parametrize("skipped", [[0], [1], [3], [4], [6], [3, 4], [4, 5, 6], [1, 2, 3]])
def test_skipped_text_returns_to_its_column(pdfs, tmp_path, skipped, markup):
    layout = two_columns()
    parts = [part for index, part in enumerate(layout.parts) if index not in skipped]
    page = reconciled(pdfs, tmp_path, layout.content, answer(parts, markup), markup)
    assert texts(page) == [part.text for part in layout.parts]


@pytest.mark.parametrize("markup", ["doctags", "markdown"])
def test_a_paragraph_may_go_on_in_the_next_column(pdfs, tmp_path, markup):
    layout = two_columns()
    layout.parts[3].text += " " + layout.parts.pop(4).text
    page = reconciled(pdfs, tmp_path, layout.content, answer(layout.parts, markup), markup)
    assert texts(page) == [part.text for part in layout.parts]


def test_a_pictures_labels_follow_it(pdfs, tmp_path):
    content = text(100, 700, "Sales") + text(300, 600, "2031") + text(72, 500, SENTENCE)
    parts = [Part("picture", (80, 120, 400, 260)), Part("text", (72, 330, 450, 346), SENTENCE)]
    page = reconciled(pdfs, tmp_path, content, answer(parts, "doctags"))
    assert texts(page) == ["", "Sales\n2031", SENTENCE]


def test_a_markdown_list_keeps_its_styles(pdfs, tmp_path):
    layout = Layout()
    layout.paragraph("1. Pack the small stove", "2. Buy 250 grams of rice")
    raw = "1. Pack the **small** stove\n2. Buy 260 grams of rice"
    (element,) = reconciled(pdfs, tmp_path, layout.content, raw, "markdown").elements
    assert render_markdown(element) == raw.replace("260", "250")


def test_a_page_costs_calls_in_proportion_to_its_words():
    def calls(paragraphs):
        layout = Layout()
        lines = [layout.line() for _ in range(paragraphs)]
        layer = layer_of(*(each for line in lines for each in (line, "")), size=8)
        models = [Element("text", line.replace(".", ",")) for line in lines[::2]]
        with cProfile.Profile() as profile:
            elements = repair(models, layer).elements
        assert sorted(element.text for element in elements) == sorted(lines)
        return pstats.Stats(profile).total_calls

    assert calls(300) < 20 * calls(30)


def test_a_repeated_phrase_costs_work_in_proportion():
    def work(count):
        keys = ["0", "00"] * count
        return sum(run.length for run in runs._candidates({0: keys}, keys, 3))

    assert work(4000) < 15 * work(400)


@pytest.mark.parametrize(
    "stamp", ["/B 24 Tf .98 .17 -.17 .98 300 500 Tm (Now) Tj", "/B 90 Tf 72 755 Td (120) Tj"]
)
def test_large_text_that_crosses_none_is_no_watermark(pdfs, tmp_path, stamp):
    layout = Layout()
    part = layout.paragraph(SENTENCE)
    content = f"{layout.content}BT {stamp} ET\n"
    page = reconciled(pdfs, tmp_path, content, answer([part], "doctags"))
    assert len(page.body) == 2


@pytest.mark.parametrize(
    ("lines", "raw", "markdown"),
    [
        (["7. Pay the deposit", "8. Sign the lease"], "1. {}\n2. {}", "7. {}\n8. {}"),
        (["7. Pay the deposit", "8. Sign the lease"], "- {}\n- {}", "7. {}\n8. {}"),
        (["a) Pay the deposit", "b) Sign the lease"], "1. {}\n2. {}", "- a) {}\n- b) {}"),
    ],
)
def test_a_markdown_list_has_the_pdfs_numbers(pdfs, tmp_path, lines, raw, markdown):
    layout = Layout()
    layout.paragraph(*lines)
    items = [line[3:] for line in lines]
    (element,) = reconciled(pdfs, tmp_path, layout.content, raw.format(*items), "markdown").elements
    assert render_markdown(element) == markdown.format(*items)


def test_a_repair_that_fails_costs_only_its_page(pdfs, tmp_path, monkeypatch):
    monkeypatch.setattr("lorgnette.documents.reconcile.page.repair", lambda *_, **__: 1 / 0)
    page = reconciled(pdfs, tmp_path, text(72, 700, SENTENCE), "The harbour", "markdown")
    assert texts(page) == ["The harbour"]
    assert "its repair failed (ZeroDivisionError)" in page.problems[0]
