"""olmOCR-Bench's checks of a page's Markdown. CAVEAT says how this differs from its own scorer."""

import json
import re
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fuzzysearch import find_near_matches
from rapidfuzz import fuzz

from benchmarks.check_tables import Cell, Place, Table, find_tables

Check = dict[str, Any]  # a line of the benchmark's JSONL file, whose fields depend on its "type"

CAVEAT = (
    "Not olmOCR-Bench's own scorer: math is compared as normalised LaTeX, not rendered with KaTeX; "
    "a neighbour beyond a table's edge fails; a merged HTML cell fills its span; "
    "no baseline checks are added."
)

_PLAIN_CHARACTERS = str.maketrans(
    dict.fromkeys("\u2018\u2019\u201a", "'")
    | dict.fromkeys("\u201c\u201d\u201e", '"')
    | dict.fromkeys("\u2013\u2014\u2011\u2012\u2212", "-")
    | {"\N{FULLWIDTH LOW LINE}": "_", "\N{MICRO SIGN}": "\N{GREEK SMALL LETTER MU}"}
)
_EMPHASIS_MARKS = (r"\*\*", "__", r"\*", "_")
# A similarity that equals its threshold must pass, however the two floats were rounded.
_TIE_TOLERANCE = 1e-9

# For each of a cell's neighbours, the rows and the columns of one step toward it.
_STEPS = {"up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1)}
_RELATIONS = (*_STEPS, "top_heading", "left_heading")
_LEAST_CELL_SIMILARITY = 0.5

_FORMULA = re.compile(
    r"""
    \$\$ (.+?) \$\$
    | \\\( (.+?) \\\)
    | \\\[ (.+?) \\\]
    | (?<!\\) \$ ([^$]+) \$ (?!\$)
    """,
    re.DOTALL | re.VERBOSE,
)
_LATEX_TOKEN = re.compile(r"\\[a-zA-Z]+|\\.|\S", re.DOTALL)
_LATEX_LAYOUT = re.compile(
    r"\\(left|right|[bB]igg?[lr]?|q?quad|displaystyle|textstyle|(no)?limits|[,;:!\s])|[~&]"
)
_LATEX_SYNONYMS = {
    r"\dfrac": r"\frac",
    r"\tfrac": r"\frac",
    r"\le": r"\leq",
    r"\ge": r"\geq",
    r"\ne": r"\neq",
}
_BRACED_TOKEN = re.compile(r"(?<!\\)\{ (\S+) \}")

# Chinese, Japanese and emoji, which on the benchmark's English pages are signs of invention.
_DISALLOWED_CHARACTER = re.compile(
    "[\u4e00-\u9fff\u3040-\u30ff\U0001f300-\U0001f64f\U0001f680-\U0001f6ff\U0001f1e0-\U0001f1ff]"
)
_MARKDOWN_IMAGE = re.compile(r"!\[.*?\]\(.*?\)")
_DEFAULT_MAX_REPEATS = 30
_LONGEST_REPEATED_UNIT = 5  # in characters


class CheckError(ValueError):
    """The check cannot be run, which is neither a pass nor the converter's failure."""


def load(path: Path) -> list[Check]:
    checks = []
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        if not line.strip():
            continue
        try:
            check = {"id": f"{path.name}:{number}"} | json.loads(line)
            check["pdf"] = Path(check["pdf"])
            check["page"] = int(check["page"])
        except (ValueError, TypeError, KeyError):
            raise CheckError(
                f"{path}:{number} is not a JSON object with a pdf and a page"
            ) from None
        checks.append({key: value for key, value in check.items() if value is not None})
    return checks


def passes(check: Check, markdown: str) -> bool:
    run = _CHECKS_BY_TYPE.get(str(check.get("type")))
    if run is None:
        raise CheckError(f"unknown type {check.get('type')!r}")
    try:
        return run(check, markdown)
    except TypeError as error:
        raise CheckError(f"a field has the wrong type ({error})") from error


def normalise(text: str) -> str:
    """Removes line breaks and emphasis, and makes quotation marks and dashes plain."""
    text = re.sub(r"(?:\s|<br/?>)+", " ", text)
    text = re.sub(r"</?[bi]>", "", text)
    for mark in _EMPHASIS_MARKS:
        text = re.sub(f"{mark}(.*?){mark}", r"\1", text)
    return unicodedata.normalize("NFC", text).translate(_PLAIN_CHARACTERS)


def _required(check: Check, key: str) -> str:
    value = check.get(key)
    if not isinstance(value, str) or not normalise(value).strip():
        raise CheckError(f"no {key!r}")
    return value


def _max_diffs(check: Check) -> int:
    max_diffs = check.get("max_diffs", 0)
    if not isinstance(max_diffs, int) or max_diffs < 0:
        raise CheckError("max_diffs is not a whole number of at least 0")
    return max_diffs


def _reaches(score: float, least_similarity: float) -> bool:
    """`score` is rapidfuzz's, which runs from 0 to 100."""
    return score / 100 + _TIE_TOLERANCE >= least_similarity


def _is_present(check: Check, markdown: str) -> bool:
    expected = normalise(_required(check, "text"))
    text = normalise(markdown)
    if not check.get("case_sensitive", True):
        expected = expected.lower()
        text = text.lower()
    first_n = check.get("first_n", 0)
    last_n = check.get("last_n", 0)
    if first_n or last_n:
        ending = text[-last_n:] if last_n else ""
        text = text[:first_n] + ending
    return _reaches(_best_score_within(text, expected), 1 - _max_diffs(check) / len(expected))


def _best_score_within(text: str, expected: str) -> float:
    if len(text) > len(expected):
        return fuzz.partial_ratio(expected, text)
    # `partial_ratio` looks for the shorter string in the longer, so here it would give a full score
    # to a fragment of what is expected. These are the parts that it tries at a long text's ends.
    beginnings = [text[:end] for end in range(len(text) + 1)]
    endings = [text[start:] for start in range(len(text))]
    return max(fuzz.ratio(expected, part) for part in beginnings + endings)


def _is_absent(check: Check, markdown: str) -> bool:
    return not _is_present(check, markdown)


def _is_in_order(check: Check, markdown: str) -> bool:
    text = normalise(markdown)
    before_starts = _match_starts(check, "before", text)
    after_starts = _match_starts(check, "after", text)
    if not before_starts or not after_starts:
        return False
    return min(before_starts) < max(after_starts)


def _match_starts(check: Check, key: str, text: str) -> list[int]:
    expected = normalise(_required(check, key))
    matches = find_near_matches(expected, text, max_l_dist=_max_diffs(check))
    return [match.start for match in matches]


def _has_table_cell(check: Check, markdown: str) -> bool:
    """Returns whether some cell matches, with all the neighbours and headings that are named."""
    relations = [relation for relation in _RELATIONS if check.get(relation)]
    expected = {key: normalise(_required(check, key)).strip() for key in ("cell", *relations)}
    max_diffs = _max_diffs(check)

    def matches(table: Table, place: Place, key: str) -> bool:
        cells = _related_cells(table, place, key)
        return any(_cell_matches(cell, expected[key], max_diffs) for cell in cells)

    for table in find_tables(markdown):
        for place in table.cells:
            if all(matches(table, place, key) for key in expected):
                return True
    return False


def _related_cells(table: Table, place: Place, key: str) -> list[Cell]:
    """Returns the cells that a key of a table check may mean, seen from `place`."""
    if key == "cell":
        return [table.cells[place]]
    if key in _STEPS:
        neighbour = table.neighbour(place, *_STEPS[key])
        return [] if neighbour is None else [neighbour]
    if key == "top_heading":
        line = table.column_down_to(place)
    else:
        line = table.row_up_to(place)
    headings = [cell for cell in line if cell.is_heading and _cell_text(cell)]
    # Where no heading is marked, any earlier cell of the line may be one.
    return headings or line[:-1]


def _cell_matches(cell: Cell, expected: str, max_diffs: int) -> bool:
    least_similarity = max(_LEAST_CELL_SIMILARITY, 1 - max_diffs / len(expected))
    return _reaches(fuzz.ratio(expected, _cell_text(cell)), least_similarity)


def _cell_text(cell: Cell) -> str:
    return normalise(cell.text).strip()


def _has_math(check: Check, markdown: str) -> bool:
    expected = _normalise_latex(_required(check, "math"))
    # Each kind of delimiter has its own group, and those that did not match are empty.
    formulas = ["".join(groups) for groups in _FORMULA.findall(markdown)]
    return any(expected in _normalise_latex(formula) for formula in formulas)


def _normalise_latex(source: str) -> str:
    """Puts spaces around each token. Drops mere layout, and the braces around a single token."""
    tokens = []
    for token in _LATEX_TOKEN.findall(source):
        if not _LATEX_LAYOUT.fullmatch(token):
            tokens.append(_LATEX_SYNONYMS.get(token, token))
    text = " ".join(tokens)
    while _BRACED_TOKEN.search(text):
        text = _BRACED_TOKEN.sub(r"\1", text)
    return f" {text} "


def _meets_baseline(check: Check, markdown: str) -> bool:
    if "max_length" in check:  # The page should be blank.
        if check.get("max_length_skips_image_alt_tags"):
            markdown = _MARKDOWN_IMAGE.sub("", markdown)
        return _count_alphanumerics(markdown) <= check["max_length"]
    if _ends_in_loop(markdown, check.get("max_repeats", _DEFAULT_MAX_REPEATS)):
        return False
    if check.get("check_disallowed_characters", True) and _DISALLOWED_CHARACTER.search(markdown):
        return False
    return _count_alphanumerics(markdown) > 0


def _count_alphanumerics(text: str) -> int:
    return sum(character.isalnum() for character in text)


def _ends_in_loop(markdown: str, max_repeats: int) -> bool:
    text = re.sub(r"\s+", " ", markdown)
    units = [text[-length:] for length in range(1, _LONGEST_REPEATED_UNIT + 1)]
    return any(text.endswith(unit * (max_repeats + 1)) for unit in units)


_CHECKS_BY_TYPE: dict[str, Callable[[Check, str], bool]] = {
    "present": _is_present,
    "absent": _is_absent,
    "order": _is_in_order,
    "table": _has_table_cell,
    "math": _has_math,
    "baseline": _meets_baseline,
}
