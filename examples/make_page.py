"""Writes page.pdf beside this script.

The page has a heading, prose, a ruled table and a formula, in PDF's standard fonts. Positions are
in points from the bottom left corner.
"""

from pathlib import Path

FONTS = {"R": "Times-Roman", "B": "Times-Bold", "I": "Times-Italic"}
WIDTH = 595  # of A4
HEIGHT = 842
MARGIN = 72
TABLE = [
    ("Lens", "Focal length (mm)", "Power (dioptres)", "Use"),
    ("A", "500", "2.0", "Reading"),
    ("B", "250", "4.0", "Sewing"),
    ("C", "125", "8.0", "Stamps"),
]


def text(x: float, y: float, words: str, font: str = "R", size: float = 12) -> str:
    """Returns the PDF operators that draw one line of text in one of the `FONTS`."""
    escaped = words.replace("(", r"\(").replace(")", r"\)")
    return f"BT /{font} {size} Tf {x} {y} Td ({escaped}) Tj ET\n"


def rule(x0: float, y0: float, x1: float, y1: float) -> str:
    """Returns the PDF operators that draw a thin line."""
    return f"0.6 w {x0} {y0} m {x1} {y1} l S\n"


def paragraph(y: float, *lines: str) -> str:
    return "".join(text(MARGIN, y - 16 * n, line) for n, line in enumerate(lines))


def table(top: float) -> str:
    xs = [MARGIN + 112 * n for n in range(len(TABLE[0]) + 1)]
    ys = [top - 22 * n for n in range(len(TABLE) + 1)]
    drawn = [rule(xs[0], y, xs[-1], y) for y in ys]
    drawn += [rule(x, ys[0], x, ys[-1]) for x in xs]
    for row, cells in enumerate(TABLE):
        font = "B" if row == 0 else "R"
        for column, cell in enumerate(cells):
            drawn.append(text(xs[column] + 8, ys[row] - 15, cell, font, 11))
    return "".join(drawn)


def reciprocal(x: float, y: float, letter: str) -> str:
    numerator = text(x + 3.5, y + 8, "1", size=14)
    bar = rule(x, y + 4, x + 14, y + 4)
    denominator = text(x + 4, y - 10, letter, "I", 14)
    return numerator + bar + denominator


def formula(x: float, y: float) -> str:
    """Draws 1/f = 1/u + 1/v."""
    signs = text(x + 20, y - 0.5, "=", size=14) + text(x + 54, y - 0.5, "+", size=14)
    return reciprocal(x, y, "f") + reciprocal(x + 34, y, "u") + reciprocal(x + 68, y, "v") + signs


def page() -> str:
    return (
        text(MARGIN, 750, "A Short Guide to Lenses", "B", 22)
        + paragraph(
            715,
            "A reading glass is a single lens held up by a short handle. "
            "It bends light toward a focus,",
            "and the shorter the focal length, the stronger the lens. "
            "Opticians give that strength in dioptres.",
        )
        + text(MARGIN, 660, "Three common lenses", "B", 15)
        + paragraph(636, "Halving the focal length doubles the power, as the table shows.")
        + table(616)
        + text(MARGIN, 488, "The thin lens equation", "B", 15)
        + paragraph(
            464, "The focal length ties the distance of an object to the distance of its image:"
        )
        + formula(256, 424)
        + paragraph(384, "An object very far away is therefore seen sharply at the focus itself.")
    )


def pdf(*contents: str, size: tuple[float, float] = (WIDTH, HEIGHT)) -> bytes:
    """Returns a PDF with a page for each content stream."""
    objects = _objects(contents, size)
    # The header has binary bytes, so that git leaves the file's line ends alone.
    body = "%PDF-1.4\n%\xe2\xe3\xcf\xd3\n\0\n"
    xref = f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, source in enumerate(objects, start=1):
        xref += f"{len(body):010} 00000 n \n"
        body += f"{number} 0 obj\n{source}\nendobj\n"
    trailer = f"trailer\n<< /Size {len(objects) + 1} /Root 1 0 R >>\n"
    end = f"startxref\n{len(body)}\n%%EOF\n"
    return (body + xref + trailer + end).encode("latin-1")


def _objects(contents: tuple[str, ...], size: tuple[float, float]) -> list[str]:
    """Returns the catalog, the list of pages, and then each page followed by its content.

    Objects refer to each other by their place in this list, counting from 1.
    """
    width, height = size
    fonts = " ".join(
        f"/{key} << /Type /Font /Subtype /Type1 /BaseFont /{name} >>" for key, name in FONTS.items()
    )
    page_numbers = [3 + 2 * index for index in range(len(contents))]
    kids = " ".join(f"{number} 0 R" for number in page_numbers)
    objects = [
        "<< /Type /Catalog /Pages 2 0 R >>",
        f"<< /Type /Pages /Kids [{kids}] /Count {len(contents)} >>",
    ]
    for number, content in zip(page_numbers, contents, strict=True):
        objects.append(
            f"<< /Type /Page /Parent 2 0 R /MediaBox [0 0 {width} {height}]"
            f" /Contents {number + 1} 0 R /Resources << /Font << {fonts} >> >> >>"
        )
        objects.append(f"<< /Length {len(content)} >>\nstream\n{content}\nendstream")
    return objects


if __name__ == "__main__":
    Path(__file__).with_name("page.pdf").write_bytes(pdf(page()))
