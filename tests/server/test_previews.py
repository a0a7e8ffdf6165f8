"""The preview events, where no browser is needed."""

import pytest

from lorgnette.documents.elements import Element
from lorgnette.documents.transcript import Transcript
from lorgnette.server import previews
from server.web.scripted import content, previews_of


@pytest.mark.parametrize("comments", [False, True])
def test_a_page_that_is_finished_early_has_comments_only_if_asked(monkeypatch, comments):
    page = content("Text", Element("comment", "Ann Lee: check this"))
    monkeypatch.setattr(previews, "reconcile", lambda *_, **__: page)
    event = previews_of([1], comments).finished_event(1, Transcript("markdown"))
    for field in ("html", "markdown", "markdown_with_problems"):
        assert ("Ann Lee" in event[field]) == comments
    assert ("1 comment is left out" in event["html"]) != comments
