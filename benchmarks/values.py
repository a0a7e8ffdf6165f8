"""Sets converters side by side: the numbers and table cells that each loses, adds or moves.

Each folder of answers has x.json or x.md for each x.pdf. Convert with --headers, since the text
layer holds headers too. Where x.cells.json lies beside x.pdf, it gives the true tables: a list for
each table, of [row, column, last row, last column, text] for each cell.
"""

import argparse
import html
import json
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

import pypdfium2 as pdfium

from benchmarks.stored_answers import PageAnswer, Table, TableCell, read_answers
from benchmarks.tables import table
from lorgnette.documents.elements import Box

_NUMBER = re.compile(r"\d+(?:[.,]\d+)*")
_INLINE_HTML = re.compile(r"<!--.*?-->|</?(?:br|sup|sub|u|mark)/?>", re.DOTALL)
_ESCAPE = re.compile(r"\\([\W_])")
_LINE_END_HYPHEN = re.compile("[\x02\xad\ufffe]")  # Two of these are pdfium's marks for it.
# Between digits, a soft hyphen is a drawn dash, as in a range.
_DASH = re.compile("[\u2010\u2013\u2014\u2212]|(?<=\\d)\xad(?=\\d)")
_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")
_SPACE_OR_STYLE = re.compile(r"[\s*_`$^{}]")


@dataclass
class Score:
    pages: int = 0
    flagged: int = 0
    silently_wrong: int = 0  # pages that lack or add a number, and are not flagged
    numbers: int = 0  # of the text layer, outside what the answer calls pictures
    lacking: list[str] = field(default_factory=list)
    added: list[str] = field(default_factory=list)
    cells: int = 0  # of the true tables that are not empty
    exact_cells: int = 0
    true_pairs: int = 0  # of neighbouring cells
    found_pairs: int = 0
    right_pairs: int = 0

    def add(self, other: "Score") -> None:
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)


def score_file(pdf: Path, answers: Sequence[PageAnswer]) -> Score:
    score = Score()
    with closing(pdfium.PdfDocument(pdf)) as document:
        for answer in answers:
            indices = range(len(document)) if answer.number is None else [answer.number - 1]
            score.add(_score_numbers([document[index] for index in indices], answer))
    truth = pdf.with_suffix(".cells.json")
    if truth.exists():
        stored = json.loads(truth.read_text(encoding="utf-8"))
        true_tables = [[TableCell(*cell) for cell in cells] for cells in stored]
        score.add(score_tables(true_tables, [each for page in answers for each in page.tables]))
    return score


def _score_numbers(pages: Sequence[pdfium.PdfPage], answer: PageAnswer) -> Score:
    """A picture's numbers need not be written, but writing them adds nothing false."""
    written = _numbers(answer.text)
    wanted = _numbers(" ".join(_text_outside(page, answer.pictures) for page in pages))
    allowed = _numbers(" ".join(_text_outside(page, ()) for page in pages))
    lacking = list((wanted - written).elements())
    added = list((written - allowed).elements())
    return Score(
        pages=len(pages),
        flagged=answer.flagged_pages,
        silently_wrong=int(bool(lacking or added) and not answer.flagged_pages),
        numbers=wanted.total(),
        lacking=lacking,
        added=added,
    )


def _text_outside(page: pdfium.PdfPage, pictures: Sequence[Box]) -> str:
    """This asks pdfium itself, so that lorgnette's own text layer is not its own judge."""
    text_page = page.get_textpage()
    if not pictures or page.get_rotation():  # A rotated page's boxes are in another frame.
        return text_page.get_text_range()
    page_left, page_bottom, page_right, page_top = page.get_bbox()
    characters = []
    for index in range(text_page.count_chars()):
        x, y = Box(*text_page.get_charbox(index)).centre
        across = (x - page_left) / (page_right - page_left)
        down = (page_top - y) / (page_top - page_bottom)
        if any(picture.contains(across, down) for picture in pictures):
            characters.append(" ")
        else:
            characters.append(text_page.get_text_range(index, 1))
    return "".join(characters)


def _numbers(text: str) -> Counter[str]:
    return Counter(_NUMBER.findall(_normalized(text)))


def _normalized(text: str) -> str:
    """Removes the differences of markup and typography, which change no value."""
    text = html.unescape(_INLINE_HTML.sub(" ", text))
    text = unicodedata.normalize("NFKC", _ESCAPE.sub(r"\1", text))
    return _LINE_END_HYPHEN.sub("", _DASH.sub("-", text)).translate(_QUOTES)


def score_tables(true_tables: Iterable[Table], found_tables: Iterable[Table]) -> Score:
    true_cells, true_pairs = _cells_and_pairs(true_tables)
    found_cells, found_pairs = _cells_and_pairs(found_tables)
    return Score(
        cells=true_cells.total(),
        exact_cells=(true_cells & found_cells).total(),
        true_pairs=true_pairs.total(),
        found_pairs=found_pairs.total(),
        right_pairs=(true_pairs & found_pairs).total(),
    )


def _cells_and_pairs(tables: Iterable[Table]) -> tuple[Counter[str], Counter[tuple[str, ...]]]:
    texts: Counter[str] = Counter()
    pairs: Counter[tuple[str, ...]] = Counter()
    for cells in tables:
        bare = [cell._replace(text=_bare(cell.text)) for cell in cells]
        filled = [cell for cell in bare if cell.text]
        texts.update(cell.text for cell in filled)
        pairs.update(("right", one.text, other.text) for one, other in _row_neighbours(filled))
        turned = [cell.transposed() for cell in filled]
        pairs.update(("below", one.text, other.text) for one, other in _row_neighbours(turned))
    return texts, pairs


def _bare(text: str) -> str:
    return _SPACE_OR_STYLE.sub("", _normalized(text))


def _row_neighbours(cells: Table) -> set[tuple[TableCell, TableCell]]:
    """Each cell with the next one to its right. This is the measure of ICDAR 2013."""
    rows = defaultdict(list)
    for cell in sorted(cells, key=lambda cell: cell.column):
        for row in range(cell.row, cell.last_row + 1):
            rows[row].append(cell)
    return {pair for row in rows.values() for pair in pairwise(row)}


def summary(score: Score) -> dict[str, str]:
    wrong = len(score.lacking) + len(score.added)
    lines = {
        "Pages": str(score.pages),
        "Numbers in the text layer": str(score.numbers),
        "Numbers lacking": str(len(score.lacking)),
        "Numbers added": str(len(score.added)),
        "Lacking and added": f"{wrong / max(1, score.numbers):.1%}",
        "Pages flagged": str(score.flagged),
        "Wrong and not flagged": str(score.silently_wrong),
    }
    if score.cells:
        share = score.exact_cells / score.cells
        f1 = 2 * score.right_pairs / max(1, score.true_pairs + score.found_pairs)
        lines["Exact cells"] = f"{score.exact_cells} of {score.cells}, {share:.1%}"
        lines["Neighbour F1"] = f"{f1:.3f}"
    return lines


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("pdfs", nargs="+", type=Path, help="PDFs, or folders of them")
    parser.add_argument(
        "--answers",
        nargs="+",
        action="append",
        required=True,
        metavar=("NAME", "FOLDER"),
        help="a converter's name and its folders; repeat it for each converter",
    )
    parser.add_argument("-v", "--verbose", action="store_true", help="list each file's faults")
    args = parser.parse_args(argv)
    if any(len(given) < 2 for given in args.answers):
        parser.error("--answers takes a name, and then one or more folders")
    files = []
    for path in args.pdfs:
        files += sorted(path.glob("*.pdf")) if path.is_dir() else [path]
    if not files or len({file.stem for file in files}) < len(files):
        parser.error("name at least one PDF, and no two with the same name")
    args.pdfs = files
    return args


def main(argv: Sequence[str] | None = None) -> None:
    args = _parse(argv)
    columns = {}
    for name, *folders in args.answers:
        total = Score()
        for pdf in args.pdfs:
            score = score_file(pdf, read_answers(pdf, list(map(Path, folders))))
            total.add(score)
            wrong_cells = score.cells - score.exact_cells
            if args.verbose and (score.lacking or score.added or wrong_cells):
                faults = f"lacks {score.lacking}, adds {score.added}, {wrong_cells} cells wrong"
                print(f"{name}, {pdf.name}: {faults}")
        columns[name] = summary(total)
    rows = [["", *columns]]
    for label in next(iter(columns.values())):
        rows.append([label] + [column[label] for column in columns.values()])
    print(table(rows))


if __name__ == "__main__":
    main()
