"""LaTeX is drawn as MathML that holds nothing but the formula."""

import re
from xml.etree.ElementTree import fromstring

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lorgnette.documents.output.mathml import to_mathml


def drawn(latex):
    return fromstring(to_mathml(latex, display=True))


@pytest.mark.parametrize(
    ("latex", "text"),
    [
        (r"\alpha < \mathbb { R }", "α<ℝ"),
        (r"50% of x", "50%ofx"),
        (r"\text{5\%<b>&amp;}", "5%<b>&amp;"),
        (r"\begin{align} a &= b \end{align}", "a=b"),  # It gains no equation number.
        (r"\mathop{ab}", "ab"),
    ],
)
def test_a_formula_shows_its_own_characters(latex, text):
    assert "".join(drawn(latex).itertext()) == text


@pytest.mark.parametrize("form", ["{}", r"\begin{{aligned}} {} \end{{aligned}}"])
def test_aligned_equations_are_rows(form):
    rows = drawn(form.format(r"a & = b \\ c & = d")).iter("mtr")
    assert ["".join(row.itertext()) for row in rows] == ["a=b", "c=d"]


def test_the_power_of_a_matrix_is_a_superscript():
    math = drawn(r"\begin{pmatrix} a & b \end{pmatrix}^2")
    assert ["".join(part.itertext()) for part in math.find(".//msup")] == ["(ab)", "2"]
    assert len(math.findall(".//mtable")) == 1


@pytest.mark.parametrize(
    "latex",
    [
        "",
        r"\frac{1}",
        r"\left( a",
        "x" * 4001,
        "{" * 100 + "x" + "}" * 100,
        "{" * 1900 + "x" + "}" * 1900,
        r"\def\a{xx}\def\b{\a\a}\b",
        r"\newcommand{\a}{xx}\a",
        r"\sideset{_a}{_b}\sum",
    ],
    ids=lambda latex: latex[:20],
)
def test_what_is_broken_or_could_grow_without_bound_is_not_drawn(latex):
    assert to_mathml(latex, display=True) is None


def test_no_length_moves_a_part_over_other_text():
    math = drawn(r"a \hspace{-90em} b \hspace{999em} \raise{50em}{c} \rule{90em}{90em} \quad")
    assert [node.attrib for node in math[0].iter() if node.attrib] == [{"width": "1em"}]


PIECES = [
    *"{}^_&<>\"' x1#;",
    *[r"\text{", r"\href{", r"\style{", r"\class{", r"\color{", r"\hspace{", r"\unicode{", r"\big"],
    *[r"\frac", r"\mathop", r"\colorbox", r"\rule", r"\left", r"\right", r"\\", "&#x3c;", "}{"],
    *["<script>", "</math>", '" onclick="', r"\begin{array}", r"\end{array}"],
]


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(PIECES), max_size=10).map("".join))
def test_no_latex_gives_other_elements_or_live_attributes(latex):
    mathml = to_mathml(latex, display=False) or "<math><mrow/></math>"
    _, *nodes = fromstring(re.sub("[\x00-\x1f]", "", mathml)).iter()
    for node in nodes:
        assert node.tag.startswith("m") and node.tag != "math"
        assert not node.attrib.keys() & {"href", "style", "class", "mathcolor", "onclick"}
