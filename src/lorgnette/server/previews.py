"""What a stream of /v1/convert carries for the web page. Every method here may block."""

from contextlib import suppress
from pathlib import Path

from lorgnette.documents.assemble.headers import mark_headers
from lorgnette.documents.elements import PageContent
from lorgnette.documents.markup import parse_answer
from lorgnette.documents.output.formats import MarkdownFormat
from lorgnette.documents.output.review import list_doubts, preview_url, render_blocks
from lorgnette.documents.reading.prepare import PreparedPage
from lorgnette.documents.reconcile.page import reconcile
from lorgnette.documents.sources.loader import PageLoader
from lorgnette.documents.sources.source import Source
from lorgnette.documents.transcript import Transcript
from lorgnette.server.page_wording import in_web_pages_words, worded_error
from lorgnette.server.responses import Json

_LONGEST_FILE_NAME = 255  # characters, as on most file systems


class Previews:
    """The previews of one upload."""

    def __init__(
        self,
        source: Source,
        loader: PageLoader,
        *,
        file_name: str,
        markup: str,
        keep_headers: bool,
        model_text: bool,
        comments: bool,
    ) -> None:
        self._source = source
        self._loader = loader
        self._markup = markup
        self._keep_headers = keep_headers
        self._model_text = model_text
        self._comments = comments
        self._file_problems: tuple[str, ...] = ()
        if source.error is not None:
            self._file_problems = (worded_error(source.error),)
        # The whole document keeps what it has been given, so single pages have a format of theirs.
        self._document = MarkdownFormat(Path(file_name[:_LONGEST_FILE_NAME]))
        self._single_page = MarkdownFormat(source.path)

    def document_fields(self) -> Json:
        """What the `document` event gains."""
        return {"problems": self._file_problems}

    def image_event(self, number: int) -> Json:
        """Its rotation is the first that the model is shown. The finished page may have another."""
        image = self._loader.image(self._source, number)
        rotation = 0
        with suppress(Exception):  # The pipeline meets the same fault, and names it for that page.
            rotation = PreparedPage(image, self._loader.text_layer(self._source, number)).rotation
        return {"type": "image", "page": number, "url": preview_url(image), "rotation": rotation}

    def partial_event(self, number: int, answer: str) -> Json:
        # Repairing half an answer would put back all the text that the model has yet to reach.
        elements = parse_answer(answer, self._markup)
        page = self._alone(PageContent(self._source.path, number, tuple(elements)))
        return self._partial(page) | {"html": _html(page), "finished": False}

    def finished_event(self, number: int, transcript: Transcript) -> Json:
        """Takes a page that the model has finished, but whose `page` event must wait for others."""
        reconciled = reconcile(
            transcript, self._source, number, self._loader, model_text=self._model_text
        )
        page = self._alone(reconciled.keeping(comments=self._comments, attachments=False))
        fields = {"finished": True, "rotation": page.rotation}
        return self._partial(page) | self._finished_fields(page) | fields

    def page_fields(self, page: PageContent) -> Json:
        """What a `page` event gains. Pages must come in order."""
        appended = self._document.add(page)
        if page.number == self._source.pages[-1]:
            if self._file_problems:
                rest = PageContent(self._source.path, None, problems=self._file_problems)
                appended += self._document.add(rest)
            appended += self._document.finish()
        return self._finished_fields(page) | {"markdown_appended": appended}

    def _alone(self, page: PageContent) -> PageContent:
        """Decides on a page's headers without the pages around it."""
        (marked,) = mark_headers([page], keep_headers=self._keep_headers)
        return marked

    def _partial(self, page: PageContent) -> Json:
        return {"type": "partial", "page": page.number, "markdown": self._single_page.body(page)}

    def _finished_fields(self, page: PageContent) -> Json:
        doubts = [
            {"block": doubt.block, "text": in_web_pages_words(doubt.text)}
            for doubt in list_doubts(page, body_only=True)
        ]
        return {
            "html": _html(page),
            "doubts": doubts,
            "markdown_with_problems": self._single_page.render_page(page),
        }


def _html(page: PageContent) -> str:
    return render_blocks(page, body_only=True, with_ids=False)
