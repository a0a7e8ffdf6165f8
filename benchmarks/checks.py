"""olmOCR-Bench's checks of a page's Markdown. CAVEAT says where this differs from its own scorer."""

import json
import re
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from html.parser import HTMLParser
from itertools import count, groupby, product
from pathlib import Path
from typing import Any

Check = dict[str, Any]
Place = tuple[int, int]

CAVEAT = (
    "Not olmOCR-Bench's own scorer: math is compared as normalised LaTeX, not rendered with KaTeX; a neighbour beyond "
    "a table's edge fails; a merged HTML cell fills its span; no baseline checks are added."
)
_PLAIN = str.maketrans(
    "\u2018\u2019\u201a\u201c\u201d\u201e\uff3f\u2013\u2014\u2011\u2012\u2212\xb5",
    "'''\"\"\"_-----\u03bc",
)
_FOREIGN = re.compile(
    "[\u4e00-\u9fff\u3040-\u30ff\U0001f300-\U0001f64f\U0001f680-\U0001f6ff\U0001f1e0-\U0001f1ff]"
)
_MATH = re.compile(r"\$\$(.+?)\$\$|\\\((.+?)\\\)|\\\[(.+?)\\\]|(?<!\\)\$([^$]+)\$(?!\$)", re.DOTALL)
_LAYOUT = re.compile(
    r"\\(left|right|[bB]igg?[lr]?|q?quad|displaystyle|textstyle|(no)?limits|[,;:!\s])|[~&]"
)
_SYNONYMS = {
    r"\dfrac": r"\frac",
    r"\tfrac": r"\frac",
    r"\le": r"\leq",
    r"\ge": r"\geq",
    r"\ne": r"\neq",
}
_STEPS = {"up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1)}


class CheckError(ValueError):
    """The check cannot be run, which is neither a pass nor the converter's failure."""


def load(path: Path) -> list[Check]:
    checks = []
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        if line.strip():
            try:
                check = {"id": f"{path.name}:{number}"} | json.loads(line)
                check["pdf"], check["page"] = Path(check["pdf"]), int(check["page"])
            except (ValueError, TypeError, KeyError):
                raise CheckError(
                    f"{path}:{number} is not a JSON object with a pdf and a page"
                ) from None
            checks.append({key: value for key, value in check.items() if value is not None})
    return checks


def passes(check: Check, markdown: str) -> bool:
    if (run := _TYPES.get(str(check.get("type")))) is None:
        raise CheckError(f"unknown type {check.get('type')!r}")
    try:
        return run(check, markdown)
    except TypeError as error:
        raise CheckError(f"a field has the wrong type ({error})") from error


def normalise(text: str) -> str:
    text = re.sub(r"</?[bi]>", "", re.sub(r"(?:\s|<br/?>)+", " ", text))
    for mark in r"\*\*", "__", r"\*", "_":
        text = re.sub(f"{mark}(.*?){mark}", r"\1", text)
    return unicodedata.normalize("NFC", text).translate(_PLAIN)


def _required(check: Check, key: str) -> str:
    if not isinstance(value := check.get(key), str) or not normalise(value).strip():
        raise CheckError(f"no {key!r}")
    return value


def _likeness(wanted: str) -> Callable[[str], float]:
    """Twice the longest common subsequence over both lengths, found with a bit for each letter of `wanted`."""
    masks = {
        letter: sum(1 << i for i, other in enumerate(wanted) if other == letter)
        for letter in set(wanted)
    }
    full = (1 << len(wanted)) - 1

    def score(found: str) -> float:
        row = full
        for letter in found:
            matched = row & masks.get(letter, 0)
            row = ((row + matched) | (row - matched)) & full
        return (
            2 * (len(wanted) - row.bit_count()) / (len(wanted) + len(found)) + 1e-9
        )  # a tie must pass

    return score


def _present(check: Check, markdown: str) -> bool:
    wanted, text = normalise(_required(check, "text")), normalise(markdown)
    if not check.get("case_sensitive", True):
        wanted, text = wanted.lower(), text.lower()
    first, last, diffs = (check.get(key, 0) for key in ("first_n", "last_n", "max_diffs"))
    if first or last:
        text = text[:first] + (text[-last:] if last else "")
    if wanted in text or not diffs:
        return wanted in text
    score, size = _likeness(wanted), len(wanted)
    return any(
        score(text[max(0, end - size) : end]) >= 1 - diffs / size
        for end in range(1, len(text) + size)
    )


def _starts(wanted: str, text: str, diffs: int) -> list[int]:
    """Where `wanted` begins, within `diffs` edits. Of neighbouring places, only the closest match counts."""
    if not diffs:
        return [match.start() for match in re.finditer(f"(?={re.escape(wanted)})", text)]
    column, costs = list(range(len(wanted) + 1)), []
    for start in reversed(range(len(text))):
        previous, column = column, [0]
        for i, letter in enumerate(reversed(wanted)):
            column.append(
                min(previous[i] + (letter != text[start]), previous[i + 1] + 1, column[i] + 1)
            )
        costs.append((column[-1], start))
    return [min(run)[1] for near, run in groupby(costs, lambda cost: cost[0] <= diffs) if near]


def _order(check: Check, markdown: str) -> bool:
    text, diffs = normalise(markdown), check.get("max_diffs", 0)
    before, after = (
        _starts(normalise(_required(check, key)), text, diffs) for key in ("before", "after")
    )
    return bool(before and after) and min(before) < max(after)


@dataclass
class _Table:
    cells: dict[Place, list[str]] = field(
        default_factory=dict
    )  # a merged cell's places share its pieces of text
    headings: set[Place] = field(default_factory=set)

    def text(self, place: Place) -> str:
        return normalise("".join(self.cells.get(place, []))).strip()

    def related(self, place: Place, relation: str) -> list[Place]:
        row, column = place
        if relation in _STEPS:
            cell, (down, right) = self.cells[place], _STEPS[relation]
            while self.cells.get((row, column)) is cell:
                row, column = row + down, column + right
            return [(row, column)]
        top = relation == "top_heading"
        line = [(i, column) if top else (row, i) for i in range((row if top else column) + 1)]
        return [other for other in line if other in self.headings and self.text(other)] or line[:-1]


class _HtmlTables(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.tables: list[_Table] = []
        self.row, self.in_head = -1, False
        self.cell: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "table":
            self.tables.append(_Table())
            self.row = -1
        elif tag in ("thead", "tbody"):
            self.in_head = tag == "thead"
        elif tag == "tr":
            self.row += 1
        elif tag == "br":
            self.cell.append(" ")
        elif tag in ("td", "th") and self.tables:
            table, self.cell = self.tables[-1], []
            spans = {
                key: max(1, int(value))
                for key, value in attrs
                if value and re.fullmatch(r"\d{1,3}", value)
            }
            column = next(i for i in count() if (self.row, i) not in table.cells)
            for down, right in product(
                range(spans.get("rowspan", 1)), range(spans.get("colspan", 1))
            ):
                table.cells[place := (self.row + down, column + right)] = self.cell
                if tag == "th" or self.in_head:
                    table.headings.add(place)

    def handle_endtag(self, tag: str) -> None:
        if tag in ("td", "th", "table"):
            self.cell = []
        if tag in ("thead", "table"):
            self.in_head = False

    def handle_data(self, data: str) -> None:
        self.cell.append(data)


def _tables(markdown: str) -> Iterator[_Table]:
    for piped, group in groupby(markdown.splitlines(), lambda line: "|" in line):
        if piped and len(lines := list(group)) > 1:
            rows = [
                line.strip().removeprefix("|").removesuffix("|")
                for line in lines
                if line.strip("-:| ")
            ]
            cells = {
                (i, j): [cell]
                for i, row in enumerate(rows)
                for j, cell in enumerate(row.split("|"))
            }
            yield _Table(cells, {place for place in cells if 0 in place})
    parser = _HtmlTables()
    for html in re.findall(r"<table\b.*?(?:</table>|\Z)", markdown, re.DOTALL | re.IGNORECASE):
        parser.feed(html)
    yield from parser.tables


def _table(check: Check, markdown: str) -> bool:
    def matcher(key: str) -> Callable[[str], bool]:
        wanted = normalise(_required(check, key)).strip()
        score, least = _likeness(wanted), max(0.5, 1 - check.get("max_diffs", 0) / len(wanted))
        return lambda found: score(found) >= least

    is_cell = matcher("cell")
    relations = {
        key: matcher(key) for key in (*_STEPS, "top_heading", "left_heading") if check.get(key)
    }
    return any(
        all(
            any(fits(table.text(other)) for other in table.related(place, key))
            for key, fits in relations.items()
        )
        for table in _tables(markdown)
        for place in table.cells
        if is_cell(table.text(place))
    )


def _latex(source: str) -> str:
    """Tokens between spaces, without what only sets the layout, and without braces around a single token."""
    tokens = re.findall(r"\\[a-zA-Z]+|\\.|\S", source, re.DOTALL)
    text = " ".join(_SYNONYMS.get(token, token) for token in tokens if not _LAYOUT.fullmatch(token))
    changes = 1
    while changes:
        text, changes = re.subn(r"(?<!\\)\{ (\S+) \}", r"\1", text)
    return f" {text} "


def _math(check: Check, markdown: str) -> bool:
    wanted = _latex(_required(check, "math"))
    return any(wanted in _latex("".join(groups)) for groups in _MATH.findall(markdown))


def _baseline(check: Check, markdown: str) -> bool:
    letters = sum(map(str.isalnum, markdown))
    if "max_length" in check:  # a page that should be blank
        if check.get("max_length_skips_image_alt_tags"):
            letters = sum(map(str.isalnum, re.sub(r"!\[.*?\]\(.*?\)", "", markdown)))
        return bool(letters <= check["max_length"])
    text, repeats = re.sub(r"\s+", " ", markdown), check.get("max_repeats", 30) + 1
    loops = any(text.endswith(text[-size:] * repeats) for size in range(1, 6))
    foreign = check.get("check_disallowed_characters", True) and _FOREIGN.search(markdown)
    return letters > 0 and not loops and not foreign


_TYPES: dict[str, Callable[[Check, str], bool]] = {
    "present": _present,
    "absent": lambda check, markdown: not _present(check, markdown),
    "order": _order,
    "table": _table,
    "math": _math,
    "baseline": _baseline,
}
