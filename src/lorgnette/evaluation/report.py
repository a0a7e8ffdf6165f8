"""The report: the table, and each miss beside its document, in one HTML file with no scripts."""

import json
import tempfile
from collections.abc import Iterator
from html import escape
from importlib.resources import files
from pathlib import Path

from rapidfuzz.distance import Levenshtein

from lorgnette.core.errors import InputError
from lorgnette.documents.output.review import preview_url
from lorgnette.documents.sources.loader import PageLoader
from lorgnette.evaluation.results import TEXT_FIELD, DocumentResult, Results
from lorgnette.system.files import write_errors, write_whole

# These two keep the file small enough for a browser.
_MOST_DOCUMENTS = 300
_MOST_PAGES_OF_A_DOCUMENT = 3
_MARKED_SIMILARITY = 0.5  # Below this, marks on single characters would only distract.
_REMEDY = "Make room, or choose another file with -o."

_START = """<!doctype html>
<html lang="en"><meta charset="utf-8">
<meta name="generator" content="lorgnette eval">
"""
_HEAD = """<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'; base-uri 'none'">
<title>{name}</title>
<style>
{style}</style>
<header><h1>{name}</h1><span>{model}</span></header>
"""


def check_report_path(path: Path) -> None:
    """Refuses, before any work, a path that cannot be written or that holds another's file."""
    with write_errors(path, _REMEDY):
        if path.exists() and not _is_replaceable(path):
            raise InputError(
                f"{path} is no report of `lorgnette eval`. Choose another file with -o."
            )
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=path.parent):
            pass


def write_report(path: Path, results: Results, loader: PageLoader) -> None:
    content = "".join(_pieces(results, loader)).encode("utf-8", "replace")
    with write_errors(path, _REMEDY):
        write_whole(path.resolve(), content)


def _is_replaceable(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_START)) in (b"", _START.encode())


def _pieces(results: Results, loader: PageLoader) -> Iterator[str]:
    sheets = [files("lorgnette.documents.output") / "review.css", files(__package__) / "report.css"]
    style = "".join(sheet.read_text(encoding="utf-8") for sheet in sheets)
    name = escape(results.data_path.name)
    yield _START + _HEAD.format(name=name, model=escape(results.model), style=style)
    header, *rows = results.table
    yield f'<div class="card scores"><table><caption>{escape(results.caption)}</caption>'
    yield "<tr>" + "".join(f'<th scope="col">{escape(cell)}</th>' for cell in header)
    for title, *cells in rows:
        yield f'<tr><th scope="row">{escape(title)}</th>'
        yield "".join(f"<td>{escape(cell)}</td>" for cell in cells)
    yield "</table></div>\n"

    fields = results.fields or [TEXT_FIELD]
    missed = [each for each in results.documents if _missed_fields(each, fields)]
    # A base model misses most, and what the adapters miss is what a reader looks for.
    missed.sort(key=lambda each: -sum(each.matches(field)[1:].count(False) for field in fields))
    yield f"<h2>Rows with a miss: {len(missed):,} of {len(results.documents):,}</h2>\n"
    if len(missed) > _MOST_DOCUMENTS:
        yield f"<p>The first {_MOST_DOCUMENTS} are shown.</p>\n"
    for result in missed[:_MOST_DOCUMENTS]:
        yield from _section(result, fields, loader)


def _missed_fields(result: DocumentResult, fields: list[str]) -> list[str]:
    return [field for field in fields if not all(result.matches(field))]


def _section(result: DocumentResult, fields: list[str], loader: PageLoader) -> Iterator[str]:
    document = result.document
    yield '<section class="miss"><div class="card pages">'
    pages = document.source.pages
    for number in pages[:_MOST_PAGES_OF_A_DOCUMENT]:
        try:
            url = preview_url(loader.image(document.source, number))
            yield f'<img alt="Page {number}" loading="lazy" src="{url}">'
        except InputError as error:
            yield f'<p class="problem">Page {number} {escape(str(error))}</p>'
    if len(pages) > _MOST_PAGES_OF_A_DOCUMENT:
        yield f"<p>Later pages, which are not shown: {len(pages) - _MOST_PAGES_OF_A_DOCUMENT}</p>"
    yield f'</div><div class="card values"><h3>{escape(str(document.row.path))}</h3>'
    yield f"<p>{escape(document.place)}</p>"
    for field in _missed_fields(result, fields):
        label, *answers = result.values(field)
        yield f"<table><caption>{escape(field)}</caption>"
        yield f'<tr><th scope="row">label</th><td></td><td>{escape(_as_text(label))}</td>'
        for reply, answer, is_right in zip(
            result.replies, answers, result.matches(field), strict=True
        ):
            verdict = "right" if is_right else "wrong"
            yield f'<tr class="{verdict}"><th scope="row">{escape(reply.candidate.name)}</th>'
            yield f"<td>{verdict}</td><td>{_marked(_as_text(label), _as_text(answer))}</td>"
        yield "</table>"
    for reply in result.replies:
        for problem in reply.problems:
            yield f'<p class="problem">{escape(reply.candidate.name)}: {escape(problem)}</p>'
    yield "</div></section>\n"


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _marked(label: str, answer: str) -> str:
    """Marks what the answer has in place of the label's characters, and where it lacks some."""
    if Levenshtein.normalized_similarity(label, answer) < _MARKED_SIMILARITY:
        return escape(answer)
    pieces = []
    for edit in Levenshtein.opcodes(label, answer):
        text = escape(answer[edit.dest_start : edit.dest_end])
        pieces.append(text if edit.tag == "equal" else f"<mark>{text}</mark>")
    return "".join(pieces)
