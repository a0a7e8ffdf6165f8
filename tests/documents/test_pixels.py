import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont, ImageOps

from lorgnette.documents.ink.pixels import find_strokes, measure_ink
from lorgnette.documents.reading.halves import find_halves

PROSE = (
    "The little boat drifted back to the harbour while all the children looked for shells and "
    "driftwood behind it"
)


def page(line="", lefts=(100,), lines=40, fill="black", paper="white"):
    image = Image.new("RGB", (1224, 1584), paper)
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(20)
    for left in lefts:
        for row in range(lines):
            draw.text((left, 150 + 30 * row), line[row:] + line[:row], fill, font)
    return image


def halves(image):
    parts = find_halves(find_strokes(image), image.size)
    return parts and [part.in_pixels(image.size) for part in parts]


@pytest.mark.parametrize("rotation", [0, 90, 180, 270])
def test_finds_the_turn_and_the_amount_of_skewed_prose(rotation):
    ink = measure_ink(
        page(PROSE)
        .rotate(1, Image.Resampling.BICUBIC, fillcolor="white")
        .rotate(rotation, expand=True)
    )
    assert (ink.blank, ink.rotation, ink.rotation_is_sure, ink.is_sideways) == (
        False,
        rotation,
        True,
        rotation in (90, 270),
    )
    assert 0.5 < ink.glyphs / (40 * len(PROSE)) < 2


@pytest.mark.parametrize("line", [PROSE.upper(), "0123456789 " * 8])
def test_capitals_and_digits_leave_doubt(line):
    assert not measure_ink(page(line)).rotation_is_sure


def test_a_dirty_scan_of_nothing_is_blank():
    shade = np.linspace(190, 235, 1224) + np.random.default_rng(0).normal(0, 3, (1584, 1224))
    shade[:, :15] = shade[400:402, 500:502] = 30
    assert measure_ink(
        ImageOps.colorize(Image.fromarray(shade.astype(np.uint8)), "black", "#fff8dc")
    ).blank


@pytest.mark.parametrize(
    "colours", [("black", "white"), ("#ddd", "white"), ("white", "black"), ("yellow", "white")]
)
def test_a_page_number_is_not_blank(colours):
    assert not measure_ink(page("1", lines=1, fill=colours[0], paper=colours[1])).blank


@pytest.mark.parametrize("size", [(1, 1), (1, 900), (900, 1), (500, 12000)])
def test_any_size(size):
    image = Image.new("RGB", size, "white")
    assert measure_ink(image).blank
    assert halves(image) is None


def test_columns_of_prose_part_at_the_gutter():
    left, right = halves(page(PROSE[:50], lefts=(100, 650)))
    assert left == (0, 0, right[0], 1584)
    assert 550 < right[0] < 650


@pytest.mark.parametrize(("line", "lefts"), [(PROSE, (100,)), ("12345.67", (100, 400, 700, 1000))])
def test_prose_and_tables_part_between_lines(line, lefts):
    image = page(line, lefts)
    top, bottom = halves(image)
    assert top == (0, 0, 1224, bottom[1])
    assert np.asarray(image)[bottom[1]].min() == 255
