"""List items keep their depth, their numbers and their check marks."""

import pytest

from layouts import reconciled
from lorgnette.documents.output.public_page import to_page
from pdfs import fonts, one_page

NESTED = "- Kitchen\n  - Stove\n    - Gas\n  - Pans\n- Tent"


@pytest.mark.parametrize("scan", [False, True])
@pytest.mark.parametrize("first_of_page_two", [None, "Stove", "Gas", "Pans", "Tent"])
def test_indentation_gives_depth_also_across_a_page(book, scan, first_of_page_two):
    for words, depth in [("Kitchen", 0), ("Stove", 1), ("Gas", 2), ("Pans", 1), ("Tent", 0)]:
        if words == first_of_page_two:
            book.block("A note at the foot.", tag="footnote", top=760, size=8)
            book.new_page()
        book.item("-", words, left=72 + 20 * depth)
    note = "\n\nA note at the foot." if first_of_page_two else ""
    assert book.written(scan=scan) == NESTED + note


@pytest.mark.parametrize("left", [40, 110, 330])
def test_numbers_find_their_list_where_the_margin_has_moved(book, left):
    book.item("7.", "Drain the tank.", top=700)
    book.item("a)", "Open the tap.", left=92)
    if left < 300:
        book.new_page()
    book.item("b)", "Wait.", left=left + 20, top=100)
    book.item("8.", "Refill it.", left=left)
    assert (
        book.written() == "7. Drain the tank.\n   - a) Open the tap.\n   - b) Wait.\n8. Refill it."
    )


@pytest.mark.parametrize("left_of_ten", [66, 72])
def test_a_wider_number_is_no_deeper(book, left_of_ten):
    book.item("9.", "Nine")
    book.item("10.", "Ten", left=left_of_ten)
    assert book.written() == "9. Nine\n10. Ten"


def test_a_paragraph_ends_a_list(book):
    book.item("-", "Kitchen")
    book.block("And then:")
    book.item("-", "Tent", left=120)
    assert [element.depth for element in book.pages()[0].body] == [0, 0, 0]


@pytest.mark.parametrize("tag", ["text", "list_item"])
def test_an_item_that_a_page_cuts_stays_one_item_of_its_list(book, tag):
    book.item("-", "Kitchen", top=700)
    book.item("-", "A stove that burns either gas or", "petrol, and that folds into the", left=92)
    book.new_page()
    book.block("larger pan.", left=104, tag=tag)
    book.item("-", "Pans", left=92)
    assert book.written() == (
        "- Kitchen\n"
        "  - A stove that burns either gas or petrol, and that folds into the larger pan.\n"
        "  - Pans"
    )


def test_the_boxes_that_word_draws_from_wingdings_are_check_marks(pdfs, tmp_path):
    to_unicode = b"1 begincodespacerange <00> <ff> endcodespacerange"
    to_unicode += b" 2 beginbfchar <41> <f0fe> <42> <f0a8> endbfchar"
    font = "<< /Type /Font /Subtype /Type1 /BaseFont /Wingdings-Regular /ToUnicode 5 0 R >>"
    content = "".join(
        f"BT /W 12 Tf 72 {y} Td ({box}) Tj ET BT /R 12 Tf 92 {y} Td ({words}) Tj ET\n"
        for y, box, words in [(700, "A", "Tent packed"), (680, "B", "Stove packed")]
    )
    file = one_page(content, ("", to_unicode), resources=fonts(W=font))
    raw = "<list_item><loc_60><loc_78><loc_150><loc_86>Tent packed</list_item>"
    raw += "<list_item><loc_60><loc_90><loc_150><loc_98>Stove packed</list_item>"
    page = reconciled(pdfs, tmp_path, file, raw)
    assert to_page(page).markdown == "- [x] Tent packed\n- [ ] Stove packed"


def test_siblings_stay_siblings_on_a_page_that_begins_within_their_list(book):
    book.item("-", "Kitchen", top=700)
    book.new_page()
    for words, depth in [("Stove", 1), ("Pans", 1), ("Lid", 2), ("Tent", 0)]:
        book.item("-", words, left=72 + 20 * depth)
    assert book.written(page_markers=True).endswith("- Stove\n- Pans\n  - Lid\n- Tent")


def test_a_models_list_keeps_its_numbers_and_ticks_when_a_word_is_struck(book):
    book.block("1. Pay the old fee", "2. [x] Sign", read="1. Pay the old fee\n2. [x] Sign")
    book.stroke(138, 156, 105.3)
    assert book.written(markup="markdown") == "1. Pay the ~~old~~ fee\n2. [x] Sign"
    assert (
        book.written("text", markup="markdown") == "1. Pay the [struck out: old] fee\n2. [x] Sign"
    )
