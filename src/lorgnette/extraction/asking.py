"""Asks a model about a document, as requests for a `Pipeline` to run."""

import re
from collections.abc import Sequence
from functools import partial

from lorgnette.core.errors import InputError
from lorgnette.core.lora_request import LoRARequest
from lorgnette.core.request import LoopCheck
from lorgnette.core.sampling import SamplingParams
from lorgnette.core.structured_outputs import StructuredOutputsParams
from lorgnette.documents.doubt import COMPARE
from lorgnette.documents.page_reader import page_chat, page_style
from lorgnette.documents.pipeline import Requests
from lorgnette.documents.reading.loops import LoopDetector
from lorgnette.documents.sources.loader import PageLoader
from lorgnette.documents.sources.source import Source
from lorgnette.documents.transcript import Transcript
from lorgnette.extraction.fields import answer_schema
from lorgnette.extraction.schema import Json
from lorgnette.extraction.shown_pages import ShownPage, pages_at_once
from lorgnette.inputs.frontend import Frontend
from lorgnette.inputs.raw_request import RawRequest

BLANK = "is blank"

# An answer may be longer than a sparse page's text, as a description is.
_FEWEST_LETTERS_ALLOWED_FOR = 500
_KEY = re.compile(r'"[^"]{0,200}":\s*')
_BETWEEN_VALUES = re.compile(r'(?<=["}\]]),\s*')
_ENDINGS = {
    "repetition": f"the model repeated itself and was stopped before its answer's end. {COMPARE}",
    "length": f"the answer was cut off at the model's limit. {COMPARE}",
}


class Asker:
    """One model or adapter, with the schema that its answers are held to."""

    def __init__(
        self,
        frontend: Frontend,
        loader: PageLoader,
        schema: Json | None,
        lora: LoRARequest | None = None,
    ) -> None:
        self._frontend = frontend
        self._loader = loader
        self.lora = lora
        page_style(frontend, lora)  # This refuses a model that reads text only.
        self._family = frontend.reader_for(lora, has_images=True).family
        self._params = checked_params(frontend, schema)
        self.pages_at_once = pages_at_once(self._family, frontend.args)

    def parts(self, pages: Sequence[int]) -> dict[int, Sequence[int]]:
        """Returns the pages of each request, by the first of them."""
        starts = range(0, len(pages), self.pages_at_once)
        return {pages[start]: pages[start : start + self.pages_at_once] for start in starts}

    def ask(self, source: Source, numbers: Sequence[int], prompt: str) -> Requests:
        problems: list[str] = []
        # No variable here holds the request, so its pages are freed once their tiles are cut.
        answer = yield self._request(source, numbers, prompt, problems)
        reason = answer.finish_reason
        has_failed = reason != "stop" and reason not in _ENDINGS
        if reason != "stop":
            problems.append(_ENDINGS.get(str(reason), f"the model failed on it ({reason})"))
        markup = "text" if self._params.structured_outputs is None else "json"
        return Transcript(markup, answer.text, problems=tuple(problems), failed=has_failed)

    def _request(
        self, source: Source, numbers: Sequence[int], prompt: str, problems: list[str]
    ) -> RawRequest:
        """Adds to `problems` what is wrong with the pages."""
        pages = [ShownPage(self._loader, self._family, source, number) for number in numbers]
        for number, page in zip(numbers, pages, strict=True):
            place = f"page {number}: " if source.page_count > 1 else ""
            problems += [place + problem for problem in page.problems]
        if all(page.ink.blank for page in pages):
            problems.append(BLANK)
        letters = max(_FEWEST_LETTERS_ALLOWED_FOR, sum(page.ink.glyphs for page in pages))
        chat = page_chat([page.image for page in pages], prompt)
        return RawRequest(
            partial(self._frontend.plan_own_chat, chat, self.lora),
            self._params,
            self.lora,
            is_looping=self._loop_check(letters),
        )

    def _loop_check(self, page_letters: int) -> LoopCheck:
        detector = LoopDetector(page_letters)
        if self._params.structured_outputs is None:
            return detector
        return lambda answer: detector(_values_in_lines(answer))


def _values_in_lines(json_text: str) -> str:
    """Makes JSON look like a page's text, on which lines may repeat, as a bill's items do."""
    return _BETWEEN_VALUES.sub("\n", _KEY.sub("", json_text))


def checked_params(frontend: Frontend, schema: Json | None) -> SamplingParams:
    """Compiles the schema, so that a bad one is refused once, and not for each document."""
    if schema is None:
        return SamplingParams(temperature=0, max_tokens=None)
    try:
        form = StructuredOutputsParams(json=answer_schema(schema))
        params = SamplingParams(temperature=0, max_tokens=None, structured_outputs=form)
        frontend.grammars.compile(params)
    except InputError as error:
        raise InputError(str(error).replace("structured_outputs.json", "The schema")) from None
    return params
