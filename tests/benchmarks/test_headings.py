"""The benchmark of heading levels hides the bookmarks, and can count a miss."""

from dataclasses import replace
from functools import partial

from benchmarks import headings
from books import Book
from lorgnette import convert
from lorgnette.documents import job
from lorgnette.documents.page_reader import PageReader


def test_levels_are_scored_without_the_bookmarks(tiny_vlm, tmp_path, monkeypatch, capsys):
    book = Book(None, tmp_path)
    book.heading("1 Spring", role="H1")
    book.heading("Sowing", role="H2")  # Only its tag and its bookmark tell its level.
    book.heading("2 Summer", role="H1")
    book.bookmarks = [("Spring", 0, 1), ("Sowing", 1, 1), ("Summer", 0, 1), ("Missed", 0, 1)]

    def read(reader, task):
        yield from ()
        return book.transcript(task.number)

    monkeypatch.setattr(PageReader, "__call__", read)
    monkeypatch.setattr(job, "page_style", lambda each: replace(each.family.page, markup="doctags"))
    monkeypatch.setattr(headings, "convert", partial(convert, model=tiny_vlm))
    monkeypatch.setattr("sys.argv", ["", str(book.save()), "--answers", str(tmp_path / "out")])
    headings.main()
    assert "| All | 3 of 3, 100% (100%) | 2 of 3, 67% (67%) |" in capsys.readouterr().out
