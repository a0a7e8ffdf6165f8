"""Writes page.pdf beside this script: a heading, prose, a ruled table and a formula, in PDF's standard fonts."""

from pathlib import Path

FONTS = {"R": "Times-Roman", "B": "Times-Bold", "I": "Times-Italic"}
WIDTH, HEIGHT, MARGIN = 595, 842, 72  # A4, in points
TABLE = [
    ("Lens", "Focal length (mm)", "Power (dioptres)", "Use"),
    ("A", "500", "2.0", "Reading"),
    ("B", "250", "4.0", "Sewing"),
    ("C", "125", "8.0", "Stamps"),
]


def text(x: float, y: float, words: str, font: str = "R", size: float = 12) -> str:
    escaped = words.replace("(", r"\(").replace(")", r"\)")
    return f"BT /{font} {size} Tf {x} {y} Td ({escaped}) Tj ET\n"


def rule(x0: float, y0: float, x1: float, y1: float) -> str:
    return f"0.6 w {x0} {y0} m {x1} {y1} l S\n"


def paragraph(y: float, *lines: str) -> str:
    return "".join(text(MARGIN, y - 16 * n, line) for n, line in enumerate(lines))


def table(top: float) -> str:
    xs = [MARGIN + 112 * n for n in range(len(TABLE[0]) + 1)]
    ys = [top - 22 * n for n in range(len(TABLE) + 1)]
    rules = [rule(xs[0], y, xs[-1], y) for y in ys] + [rule(x, ys[0], x, ys[-1]) for x in xs]
    cells = [
        text(xs[column] + 8, ys[row] - 15, cell, "R" if row else "B", 11)
        for row, cells in enumerate(TABLE)
        for column, cell in enumerate(cells)
    ]
    return "".join(rules + cells)


def reciprocal(x: float, y: float, letter: str) -> str:
    return (
        text(x + 3.5, y + 8, "1", size=14)
        + rule(x, y + 4, x + 14, y + 4)
        + text(x + 4, y - 10, letter, "I", 14)
    )


def formula(x: float, y: float) -> str:
    signs = text(x + 20, y - 0.5, "=", size=14) + text(x + 54, y - 0.5, "+", size=14)
    return reciprocal(x, y, "f") + reciprocal(x + 34, y, "u") + reciprocal(x + 68, y, "v") + signs


def page() -> str:
    return (
        text(MARGIN, 750, "A Short Guide to Lenses", "B", 22)
        + paragraph(
            715,
            "A reading glass is a single lens held up by a short handle. It bends light toward a focus,",
            "and the shorter the focal length, the stronger the lens. Opticians give that strength in dioptres.",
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
    """A PDF with a page for each content stream."""
    fonts = " ".join(
        f"/{key} << /Type /Font /Subtype /Type1 /BaseFont /{name} >>" for key, name in FONTS.items()
    )
    kids = " ".join(f"{3 + 2 * n} 0 R" for n in range(len(contents)))
    objects = [
        "<< /Type /Catalog /Pages 2 0 R >>",
        f"<< /Type /Pages /Kids [{kids}] /Count {len(contents)} >>",
    ]
    for content in contents:
        objects += [
            f"<< /Type /Page /Parent 2 0 R /MediaBox [0 0 {size[0]} {size[1]}] /Contents {len(objects) + 2} 0 R"
            f" /Resources << /Font << {fonts} >> >> >>",
            f"<< /Length {len(content)} >>\nstream\n{content}\nendstream",
        ]
    body, index = (
        "%PDF-1.4\n%\xe2\xe3\xcf\xd3\n\0\n",
        "0000000000 65535 f \n",
    )  # binary, so git leaves line ends alone
    for number, source in enumerate(objects, 1):
        index += f"{len(body):010} 00000 n \n"
        body += f"{number} 0 obj\n{source}\nendobj\n"
    trailer = (
        f"trailer\n<< /Size {len(objects) + 1} /Root 1 0 R >>\nstartxref\n{len(body)}\n%%EOF\n"
    )
    return f"{body}xref\n0 {len(objects) + 1}\n{index}{trailer}".encode("latin-1")


if __name__ == "__main__":
    Path(__file__).with_name("page.pdf").write_bytes(pdf(page()))
