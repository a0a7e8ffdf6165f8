"""Generated pages whose right answer is known, in DocTags and in Markdown."""

import random
from dataclasses import dataclass, field

from PIL import Image

from examples.make_page import HEIGHT, WIDTH, pdf, rule, text
from lorgnette.documents.elements import Box
from lorgnette.documents.reconcile.page import reconcile
from lorgnette.documents.sources.loader import PageLoader
from lorgnette.documents.sources.selection import Selection
from lorgnette.documents.sources.source import open_source
from lorgnette.documents.sources.text_layer import TextLayer, Word
from lorgnette.documents.transcript import Transcript

SYLLABLES = [a + b + c for a in "bdfhklt" for b in "aeiou" for c in "lmnrst"]
LEADING = 14


@dataclass
class Part:
    tag: str
    box: tuple  # left, top, right and bottom, in points from the top left corner
    text: str = ""
    rows: list = field(default_factory=list)

    def doctags(self):
        sides = (WIDTH, HEIGHT) * 2
        edges = (round(500 * edge / side) for edge, side in zip(self.box, sides, strict=True))
        rows = (
            "".join(f"<fcel>{cell}" if cell else "<ecel>" for cell in row) + "<nl>"
            for row in self.rows
        )
        place = "".join(f"<loc_{edge}>" for edge in edges)
        return f"<{self.tag}>{place}{self.text}{''.join(rows)}</{self.tag}>"

    def markdown(self):
        if self.rows:
            rows = ("".join(f"<td>{cell}</td>" for cell in row) for row in self.rows)
            return "<table>\n" + "".join(f"  <tr>{row}</tr>\n" for row in rows) + "</table>"
        return f"## {self.text}" if self.tag.startswith("section") else self.text


def answer(parts, markup):
    return "\n\n".join(getattr(part, markup)() for part in parts)


class Layout:
    """Draws parts below each other."""

    def __init__(self, seed=0):
        self.chance = random.Random(seed)
        self.content = ""
        self.parts = []
        self.top = 90

    def line(self, count=8):
        words = ["".join(self.chance.sample(SYLLABLES, 2)) for _ in range(count)]
        words[self.chance.randrange(1, count)] = self.amount()
        return " ".join(words)

    def amount(self):
        return f"{self.chance.randrange(10, 9999)}.{self.chance.randrange(100):02}"

    def paragraph(self, *lines, left=72, width=330, tag="text", font="R"):
        for index, line in enumerate(lines):
            self.content += text(left, HEIGHT - self.top - 10 - LEADING * index, line, font, 11)
        bottom = self.top + LEADING * len(lines)
        self.parts.append(Part(tag, (left, self.top, left + width, bottom), " ".join(lines)))
        self.top = bottom + 16
        return self.parts[-1]

    def table(self, *, ruled):
        rows = [["Item", "Net", "Tax", "Gross"]]
        for _ in range(6):
            name = "".join(self.chance.sample(SYLLABLES, 3))
            rows.append([name, self.amount(), self.amount(), self.amount()])
        rows[3][2] = ""
        xs = [72 + 100 * column for column in range(5)]
        ys = [HEIGHT - self.top - 20 * row for row in range(len(rows) + 1)]
        for y, row in zip(ys, rows, strict=False):
            for x, cell in zip(xs, row, strict=False):
                self.content += text(x + 6, y - 14, cell, size=10)
        if ruled:
            self.content += "".join(rule(xs[0], y, xs[-1], y) for y in ys)
            self.content += "".join(rule(x, ys[0], x, ys[-1]) for x in xs)
        bottom = HEIGHT - ys[-1]
        self.parts.append(Part("otsl", (xs[0], self.top, xs[-1], bottom), rows=rows))
        self.top = bottom + 24
        return self.parts[-1]


def report(seed):
    """A heading, two paragraphs, a table and two more paragraphs."""
    layout = Layout(seed)
    layout.paragraph(layout.line(3), tag="section_header_level_1", font="B")
    for index in range(4):
        if index == 2:
            layout.table(ruled=seed % 2 == 0)
        layout.paragraph(*(layout.line() for _ in range(3)))
    return layout


def reconciled(pdfs, folder, content, raw, markup="doctags", *, model_text=False, **transcript):
    """`content` is a page's operators, or a whole PDF."""
    path = folder / "page.pdf"
    path.write_bytes(content if isinstance(content, bytes) else pdf(content))
    source = open_source(path, Selection.parse("1-"), pdfs)
    stored = Transcript(markup, raw, **transcript)
    return reconcile(stored, source, 1, PageLoader(pdfs), model_text=model_text)


def layer_of(*lines, size=20, leftwards=False):
    """A text layer in any script, which the standard fonts of a generated PDF could not draw."""
    words = []
    for row, line in enumerate(lines):
        x = 100
        top = 200 + 1.2 * size * row
        for spelling in line.split():
            end = x + size / 2 * len(spelling)
            left, right = (1000 - end, 1000 - x) if leftwards else (x, end)
            words.append(Word(spelling, Box(left, top, right, top + size), size, order=len(words)))
            x = end + size / 4
    return TextLayer(words, Image.new("L", (1000, 1000), "white"))
