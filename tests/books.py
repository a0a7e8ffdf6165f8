"""Generated PDFs of several pages, with the answers that a faultless model would give.

The fonts are Courier's, so a character is 0.6 of the font's size wide. Places are in points from
the top left corner.
"""

from dataclasses import dataclass, field

from examples.make_page import HEIGHT, WIDTH, rule, text
from layouts import Part, answer
from lorgnette.documents.finish import finish_pages
from lorgnette.documents.output.formats import FORMATS
from lorgnette.documents.sources.loader import PageLoader
from lorgnette.documents.sources.selection import Selection
from lorgnette.documents.sources.source import open_source
from lorgnette.documents.transcript import Transcript
from pdfs import from_objects

FONTS = {"R": "Courier", "B": "Courier-Bold", "I": "Courier-Oblique"}
ADVANCE = 0.6
HEADING = "section_header_level_1"
BODY = "Some words of the section stand here."


@dataclass
class Sheet:
    content: str = ""
    parts: list = field(default_factory=list)
    annotations: list = field(default_factory=list)
    tags: list = field(default_factory=list)  # the role of each piece of marked content


class Book:
    def __init__(self, pdfs, folder):
        self.pdfs = pdfs
        self.path = folder / "book.pdf"
        self.sheets = []
        self.bookmarks = []  # each a title, a depth and a page
        self.attachments = {}
        self.new_page()

    def new_page(self, top=100):
        self.sheet = Sheet()
        self.sheets.append(self.sheet)
        self.top = top

    def draw(self, left, top, words, font="R", size=10):
        """Draws one line that is in no block yet, and gives its box."""
        self.sheet.content += text(left, HEIGHT - top - 0.8 * size, words, font, size)
        return (left, top, left + ADVANCE * size * len(words), top + size)

    def stroke(self, left, right, height):
        self.sheet.content += rule(left, HEIGHT - height, right, HEIGHT - height)

    def read_as(self, tag, box, words):
        self.sheet.parts.append(Part(tag, box, words))
        self.top = box[3] + 12

    def block(self, *lines, tag="text", left=72, top=None, font="R", size=10, read=None, role=None):
        top = self.top if top is None else top
        if role:
            self.sheet.content += f"/{role} << /MCID {len(self.sheet.tags)} >> BDC\n"
            self.sheet.tags.append(role)
        boxes = []
        for index, line in enumerate(lines):
            indent = ADVANCE * size * (len(line) - len(line.lstrip()))
            boxes.append(
                self.draw(left + indent, top + 1.2 * size * index, line.strip(), font, size)
            )
        if role:
            self.sheet.content += "EMC\n"
        box = (left, top, max(box[2] for box in boxes), boxes[-1][3])
        self.read_as(tag, box, read or " ".join(line.strip() for line in lines))
        return box

    def heading(self, words, size=14, font="B", **options):
        self.block(words, **{"tag": HEADING, "size": size, "font": font} | options)
        self.block(BODY)

    def item(self, marker, *lines, left=72, **options):
        hanging = [" " * (len(marker) + 1) + line for line in lines[1:]]
        read = " ".join(lines) if marker == "-" else f"{marker} {' '.join(lines)}"
        self.block(
            f"{marker} {lines[0]}", *hanging, tag="list_item", left=left, read=read, **options
        )

    def picture(self, top, bottom):
        self.sheet.content += f"0.5 g 72 {HEIGHT - bottom} 300 {bottom - top} re f 0 g\n"
        self.read_as("picture", (72, top, 372, bottom), "")

    def table(self, *rows, top=None, left=72, step=110, bold_header=True):
        top = self.top if top is None else top
        right = left + step * len(rows[0])
        for number, row in enumerate(rows):
            self.stroke(left, right, top + 18 * number)
            font = "B" if bold_header and number == 0 else "R"
            for column, cell in enumerate(row):
                self.draw(left + step * column + 4, top + 18 * number + 4, cell, font)
        bottom = top + 18 * len(rows)
        self.stroke(left, right, bottom)
        self.sheet.parts.append(Part("otsl", (left, top, right, bottom), rows=list(rows)))
        self.top = bottom + 12

    def annotate(self, box, keys):
        left, top, right, bottom = box
        place = f"/Rect [{left} {HEIGHT - bottom} {right} {HEIGHT - top}]"
        self.sheet.annotations.append(f"<< /Type /Annot {place} {keys} >>")

    def link(self, box, target):
        self.annotate(box, f"/Subtype /Link /Border [0 0 0] /A << /S /URI /URI {string(target)} >>")

    def save(self, *, scan=False):
        """A scan's pages have no text."""
        self.path.write_bytes(_Writer(self, scan).pdf())
        return self.path

    def transcript(self, number, markup="doctags"):
        return Transcript(markup, answer(self.sheets[number - 1].parts, markup))

    def pages(self, *, scan=False, markup="doctags", pages="1-", **options):
        source = open_source(self.save(scan=scan), Selection.parse(pages), self.pdfs)
        options = {"keep_headers": False, "model_text": False} | options
        loader = PageLoader(self.pdfs)
        return list(finish_pages(source, lambda n: self.transcript(n, markup), loader, **options))

    def written(self, format="md", *, page_markers=False, **options):
        writer = FORMATS[format](self.path, page_markers=page_markers)
        return ("".join(map(writer.add, self.pages(**options))) + writer.finish()).strip()


def string(words):
    return f"<{words.encode().hex()}>"


def text_string(words):
    return f"<feff{words.encode('utf-16-be').hex()}>"


class _Writer:
    def __init__(self, book, scan):
        self.book = book
        self.scan = scan
        self.objects = ["", ""]  # the catalog and the list of pages

    def add(self, content=""):
        self.objects.append(content)
        return len(self.objects)

    def pdf(self):
        pages = [self.add() for _ in self.book.sheets]
        fonts = " ".join(
            f"/{key} << /Type /Font /Subtype /Type1 /BaseFont /{name} >>"
            for key, name in FONTS.items()
        )
        for index, (number, sheet) in enumerate(zip(pages, self.book.sheets, strict=True)):
            content = self.add(("", b"" if self.scan else sheet.content.encode("latin-1")))
            annotations = references(self.add(each) for each in sheet.annotations)
            self.objects[number - 1] = (
                f"<< /Type /Page /Parent 2 0 R /MediaBox [0 0 {WIDTH} {HEIGHT}]"
                f" /Annots {annotations} /Contents {content} 0 R"
                f" /Resources << /Font << {fonts} >> >> /StructParents {index} >>"
            )
        self.objects[1] = f"<< /Type /Pages /Count {len(pages)} /Kids {references(pages)} >>"
        more = f"{self.outline(pages)} {self.structure(pages)} {self.attachments()}"
        self.objects[0] = f"<< /Type /Catalog /Pages 2 0 R {more} >>"
        return from_objects(self.objects)

    def outline(self, pages):
        root = self.add("")
        keys = {root: ""}
        path = [root]  # the last bookmark at each depth
        for title, depth, page in self.book.bookmarks:
            number = self.add()
            keys[number] = f"/Title {text_string(title)} /Dest [{pages[page - 1]} 0 R /Fit]"
            if len(path) > depth + 1:
                keys[path[depth + 1]] += f" /Next {number} 0 R"
            else:
                keys[path[depth]] += f" /First {number} 0 R"
            path[depth + 1 :] = [number]
        for number, own in keys.items():
            self.objects[number - 1] = f"<< {own} >>"
        return f"/Outlines {root} 0 R"

    def structure(self, pages):
        root = self.add()
        kids = []
        parents = ""
        for index, (page, sheet) in enumerate(zip(pages, self.book.sheets, strict=True)):
            own = [
                self.add(f"<< /Type /StructElem /S /{role} /P {root} 0 R /Pg {page} 0 R /K {id} >>")
                for id, role in enumerate(sheet.tags)
            ]
            kids += own
            parents += f"{index} {references(own)} "
        self.objects[root - 1] = (
            f"<< /Type /StructTreeRoot /K {references(kids)} /ParentTree << /Nums [{parents}] >>"
            " /RoleMap << /Subhead /H2 >> >>"
        )
        return f"/StructTreeRoot {root} 0 R /MarkInfo << /Marked true >>"

    def attachments(self):
        names = ""
        for index, (name, content) in enumerate(self.book.attachments.items()):
            stream = self.add(("/Type /EmbeddedFile", content))
            file = f"<< /F (a) /UF {text_string(name)} /EF << /F {stream} 0 R >> >>"
            names += f"({index:04}) {self.add(file)} 0 R "
        return f"/Names << /EmbeddedFiles << /Names [{names}] >> >>"


def references(numbers):
    return f"[{' '.join(f'{number} 0 R' for number in numbers)}]"
