"""Tables as people draw them. Each comes out right, whatever the model made of its grid."""

import pytest

from examples.make_page import HEIGHT, rule, text
from layouts import Part, answer, reconciled

PITCH = 20
LEDGER = [
    ["Region", "Net", "Tax", "Gross"],
    ["North", "1,204.50", "96.36", "1,300.86"],
    ["South", "880.00", "", "880.00"],
    ["East", "75.25", "6.02", "81.27"],
    ["West", "3,410.00", "272.80", "3,682.80"],
    ["Islands", "19.99", "1.60", "21.59"],
]


@pytest.fixture
def read(pdfs, tmp_path):
    def read(content, *parts):
        return reconciled(pdfs, tmp_path, content, answer(parts, "doctags"))

    return read


def at(x, top, words, font="R"):
    """Draws a row's text, with `top` from the top of the page."""
    return text(x + 6, HEIGHT - top - 14, words, font, 10)


def across(left, right, top):
    return rule(left, HEIGHT - top, right, HEIGHT - top)


def down(x, top, bottom):
    return rule(x, HEIGHT - top, x, HEIGHT - bottom)


def draw(rows, *, left=72, top=100, width=100, ruled=False):
    """Gives the operators, and the part that a faultless model would write."""
    xs = [left + width * column for column in range(len(rows[0]) + 1)]
    ys = [top + PITCH * row for row in range(len(rows) + 1)]
    content = ""
    for y, row in zip(ys, rows, strict=False):
        content += "".join(at(x, y, cell) for x, cell in zip(xs, row, strict=False))
    if ruled:
        content += "".join(across(xs[0], xs[-1], y) for y in ys)
        content += "".join(down(x, ys[0], ys[-1]) for x in xs)
    return content, Part("otsl", (xs[0], ys[0], xs[-1], ys[-1]), rows=rows)


def grid(element):
    """A cell that spans is repeated in each of its places."""
    places = {
        (cell.row + down_by, cell.column + across_by): cell.text
        for cell in element.cells
        for down_by in range(cell.rows)
        for across_by in range(cell.columns)
    }
    last_row, last_column = max(places)
    return [[places[r, c] for c in range(last_column + 1)] for r in range(last_row + 1)]


def grids(page):
    assert not page.problems
    assert not any(element.problems for element in page.elements)
    return [grid(element) if element.cells else element.text for element in page.elements]


@pytest.mark.parametrize("ruled", [False, True])
def test_a_table_that_was_read_in_an_upper_and_a_lower_half_is_one(read, ruled):
    content, _ = draw(LEDGER, ruled=ruled)
    _, upper = draw(LEDGER[:3])
    _, lower = draw(LEDGER[4:], top=180)  # The row at the cut is lost.
    assert grids(read(content, upper, lower)) == [LEDGER]


def test_a_table_that_was_read_in_a_left_and_a_right_half_is_one(read):
    content, _ = draw(LEDGER, width=80)
    _, left = draw([row[:2] for row in LEDGER], width=80)
    _, right = draw([row[2:] for row in LEDGER], left=232, width=80)
    assert grids(read(content, left, right)) == [LEDGER]


def test_two_tables_with_headers_of_their_own_stay_two(read):
    other = [LEDGER[0], ["Abroad", "5.00", "0.40", "5.40"], ["At sea", "7.00", "0.56", "7.56"]]
    content, upper = draw(LEDGER)
    more, lower = draw(other, top=226)
    assert grids(read(content + more, upper, lower)) == [LEDGER, other]


def test_two_ruled_tables_that_the_model_joined_are_two(read):
    totals = [["Paid", "2,000.00"], ["Due", "3,966.52"]]
    content, _ = draw(LEDGER, ruled=True)
    more, _ = draw(totals, left=332, top=228, width=70, ruled=True)
    joined = Part("otsl", (72, 100, 472, 268), rows=LEDGER + [["", "", *row] for row in totals])
    assert grids(read(content + more, joined)) == [LEDGER, totals]


def scattered(rows, columns, top=100):
    return [
        Part("text", (76 + 100 * c, top + 4 + PITCH * r, 130 + 100 * c, top + 17 + PITCH * r), cell)
        for c in columns
        for r, row in enumerate(rows)
        if (cell := row[c])
    ]


@pytest.mark.parametrize("ruled", [False, True])
def test_cells_that_the_model_wrote_as_paragraphs_are_gathered(read, ruled):
    content, _ = draw(LEDGER, ruled=ruled)
    assert grids(read(content, *scattered(LEDGER, range(4)))) == [LEDGER]
    _, values = draw([row[1:] for row in LEDGER], left=172)
    assert grids(read(content, *scattered(LEDGER, [0]), values)) == [LEDGER]


def test_two_addresses_side_by_side_are_no_table(read):
    lines = [["Ann Lee", "Bo Park"], ["Mill Lane", "High Street"], ["Leeds", "York"], ["UK", "UK"]]
    content, _ = draw(lines)
    assert grids(read(content, *scattered(lines, range(2)))) == [
        row[column] for column in range(2) for row in lines
    ]


def test_values_in_rows_that_make_no_clear_table_are_flagged(read):
    rows = [["12.00", "3.50", "15.50"], ["", "", ""], ["", "", ""], ["", "", ""], ["1", "2", "3"]]
    content, _ = draw(rows)
    (problem,) = read(content, *scattered(rows, range(3))).problems
    assert "rows of values outside any table" in problem


def test_a_header_of_two_levels_keeps_its_spans(read):
    body = [["North", "12", "14", "13", "15"], ["South", "22", "24", "23", "25"]]
    lower = ["Region", "Men", "Women", "Men", "Women"]
    content, _ = draw([lower, *body], top=120, width=80)
    content += at(195, 100, "Urban") + at(355, 100, "Rural") + across(72, 472, 140)
    flat = Part("otsl", (72, 100, 472, 180), rows=[["", "Urban", "Rural", "", ""], lower, *body])
    (table,) = read(content, flat).elements
    assert grid(table) == [["Region", "Urban", "Urban", "Rural", "Rural"], lower, *body]
    assert {cell.row for cell in table.cells if cell.header} == {0, 1}


@pytest.mark.parametrize("count", [2, 3, 4])
def test_a_label_that_is_centred_on_several_rows_spans_them(read, count):
    values = [[f"Plan {letter}", f"{n}00.50", f"{n}0"] for n, letter in enumerate("ABCDEFGH", 1)]
    rows = [["Plan", "Fee", "Seats"], *values[: 2 * count]]
    content, _ = draw(rows, left=172, ruled=True)
    ys = [100, 120, 120 + PITCH * count, 120 + 2 * PITCH * count]
    content += "".join(across(72, 172, y) for y in ys) + down(72, 100, ys[-1])
    content += at(72, 100, "County")
    for name, top in ("Kent", ys[1]), ("Devon", ys[2]):
        content += at(72, top + PITCH * (count - 1) / 2, name)
    labels = ["County", *["Kent"] * count, *["Devon"] * count]
    part = Part("otsl", (72, 100, 472, ys[-1]), rows=rows)
    assert grids(read(content, part)) == [[[a, *b] for a, b in zip(labels, rows, strict=True)]]


def test_a_wrapped_label_stays_in_its_row(read):
    rows = [row.copy() for row in LEDGER]
    rows[2][0] = "South and the"
    content, _ = draw(rows[:3])
    more, _ = draw(rows[3:], top=172)
    rows[2][0] = "South and the coast"
    part = Part("otsl", (72, 100, 472, 232), rows=LEDGER)
    assert grids(read(content + at(72, 152, "coast") + more, part)) == [rows]


@pytest.mark.parametrize("dots", [". " * 14, "." * 28, ". . . . . . .      .    . "])
def test_leaders_are_no_part_of_a_cell(read, dots):
    rows = [[name, net] for name, net, *_ in LEDGER[1:]]
    content, part = draw(rows, width=130)
    content += "".join(at(104, 100 + PITCH * n, dots.strip()) for n in range(len(rows)))
    assert grids(read(content, part)) == [rows]


def test_accounts_keep_each_dollar_sign_with_its_amount(read):
    rows = [["Cash", "1,200", "980"], ["Stock", "340", "2,115"], ["Land", "75", "75"]]
    content = ""
    for n, (name, *amounts) in enumerate(rows):
        content += at(72, 100 + PITCH * n, name)
        for x, amount in zip((200, 270), amounts, strict=True):
            content += at(x, 100 + PITCH * n, "$") + at(x + 35, 100 + PITCH * n, amount)
    right = [[name, *(f"$ {amount}" for amount in amounts)] for name, *amounts in rows]
    assert grids(read(content, Part("otsl", (72, 100, 350, 160), rows=rows))) == [right]


def test_a_drawn_tick_is_the_models_or_is_flagged(read):
    rows = [["Right", "Admin", "Guest"], ["Read", "", ""], ["Write", "", ""], ["Share", "", ""]]
    content, part = draw(rows, ruled=True)
    for x, top in (200, 120), (300, 120), (200, 140), (200, 160):
        y = HEIGHT - top - 15
        content += f"1.2 w {x} {y + 4} m {x + 3} {y} l {x + 9} {y + 9} l S\n"
    (table,) = read(content, part).elements
    assert "drawn marks" in table.problems[0]
    # The model has one tick in the wrong column.
    part.rows = [rows[0], ["Read", "✓", "✓"], ["Write", "", "✓"], ["Share", "✓", ""]]
    right = [rows[0], ["Read", "✓", "✓"], ["Write", "✓", ""], ["Share", "✓", ""]]
    assert grids(read(content, part)) == [right]


def test_a_title_and_a_note_in_the_models_box_are_not_cells(read):
    content, part = draw(LEDGER, ruled=True)
    title = "Table 3: Sales by region"
    note = "Source: the branch ledgers"
    part.box = (72, 78, 472, 242)
    page = read(at(72, 80, title) + content + at(72, 222, note), part)
    assert grids(page) == [title, LEDGER, note]


def test_a_table_on_its_side_is_read_along_its_lines(read):
    content, _ = draw(LEDGER, ruled=True)
    turned = f"q 0 1 -1 0 {HEIGHT} 0 cm\n{content}Q\n"
    part = Part("otsl", (100, HEIGHT - 472, 220, HEIGHT - 72), rows=LEDGER[:2])
    assert grids(read(turned, part)) == [LEDGER]


def test_a_table_says_whether_a_cell_is_the_models(read):
    content, part = draw(LEDGER)
    assert read(content, part).elements[0].origin == "pdf"
    top = HEIGHT - 100 - 2 * PITCH
    tick = f"1.5 w 280 {top - 10} m 284 {top - 15} l 291 {top - 5} l S\n"
    part.rows = [[cell or "✓" for cell in row] for row in LEDGER]
    (table,) = read(content + tick, part).elements
    assert (grid(table), table.origin) == (part.rows, "both")


STATEMENT = [
    ["Date", "Payee", "Debit", "Credit", "Balance"],
    ["01/03", "Rent", "900.00", "", "4,100.00"],
    ["02/03", "Grocer", "1,045.20", "", "3,054.80"],
    ["03/03", "Salary", "", "2,400.00", "5,454.80"],
    ["04/03", "Water", "38.00", "", "5,416.80"],
    ["05/03", "Phone", "12.50", "", "5,404.30"],
]


@pytest.mark.parametrize("rows", [STATEMENT, STATEMENT[:3] + STATEMENT[4:]])
def test_amounts_aligned_right_stay_under_headers_aligned_left(read, rows):
    content, _ = draw([rows[0], *(row[:2] for row in rows[1:])])
    for index, row in enumerate(rows[1:], 1):
        for column, amount in enumerate(row[2:], 2):
            width = sum(2.78 if sign in ".," else 5.56 for sign in amount)  # Helvetica's
            content += at(72 + 100 * column + 85 - width, 100 + PITCH * index, amount)
    (table,) = read(content, draw(rows)[1]).elements
    assert (grid(table), table.problems) == (rows, ())


def test_two_rows_that_the_model_merged_are_parted(read):
    content, part = draw(STATEMENT)
    merged = [" ".join(pair).strip() for pair in zip(*STATEMENT[1:3], strict=True)]
    part.rows = [STATEMENT[0], merged, *STATEMENT[3:]]
    assert grid(read(content, part).elements[0]) == STATEMENT


def test_the_first_row_is_no_header_where_the_rule_above_it_is_missing(read):
    content, part = draw(LEDGER)
    content += "".join(across(72, 472, 100 + PITCH * row) for row in (0, 2, 3, 4, 5, 6))
    part.rows = LEDGER[2:]
    assert grid(read(content, part).elements[0]) == LEDGER


def test_a_header_of_three_lines_does_not_span_its_shorter_neighbours(read):
    body, part = draw(LEDGER[1:], top=160, ruled=True)
    frame = across(72, 472, 100) + down(72, 100, 160) + down(472, 100, 160)
    header = at(72, 120, "Region") + at(372, 120, "Gross")
    header += at(172, 108, "Net") + at(172, 120, "of all") + at(172, 132, "refunds")
    header += at(272, 114, "Sales") + at(272, 126, "tax")
    part.box = (72, 100, *part.box[2:])
    (table,) = read(frame + header + body, part).elements
    assert grid(table) == [["Region", "Net of all refunds", "Sales tax", "Gross"], *LEDGER[1:]]


def test_a_sparse_ruled_table_that_the_model_skipped_is_found(read):
    rows = [LEDGER[0], *([row[0], "", "", ""] for row in LEDGER[1:5]), LEDGER[5]]
    content, _ = draw(rows, ruled=True)
    (table,) = read(content).elements
    assert grid(table) == rows


def test_a_cell_that_the_model_wrote_as_a_paragraph_returns_to_its_table(read):
    content, part = draw(LEDGER, ruled=True)
    part.rows = [[cell.replace("880.00", "") for cell in row[:2]] + row[2:] for row in LEDGER]
    stray = Part("text", (176, 143, 215, 157), "880.00")
    (table,) = read(content, stray, part).elements
    assert grid(table) == LEDGER


def test_a_skipped_table_takes_the_few_cells_that_the_model_wrote(read):
    content, _ = draw(LEDGER, ruled=True)
    (table,) = read(content, Part("text", (76, 103, 115, 117), "Region")).elements
    assert grid(table) == LEDGER
