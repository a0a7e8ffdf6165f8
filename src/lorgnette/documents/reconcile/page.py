"""Joins the model's answer for a page with what the file itself says of that page.

This is a pure function of the transcript and the file. It runs on every conversion, also for pages
from the record, so a change here improves old jobs without a pass of the model.
"""

import re

from lorgnette.core.errors import InputError
from lorgnette.documents.elements import Element, PageContent
from lorgnette.documents.markup import parse_answer
from lorgnette.documents.reading.prepare import visible_fields
from lorgnette.documents.sources.loader import PageLoader
from lorgnette.documents.sources.source import Source
from lorgnette.documents.transcript import Transcript

_CONTROL_CHARACTER = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # any but a tab and a newline


def reconcile(
    transcript: Transcript, source: Source, number: int, loader: PageLoader
) -> PageContent:
    elements = parse_answer(transcript.raw, transcript.markup)
    problems = transcript.problems
    if transcript.fields:
        try:
            elements += _form_fields(transcript, source, number, loader)
        except InputError as error:
            problems += (f"its form's values are left out: {error}",)
    return PageContent(
        source=source.path,
        number=number,
        elements=tuple(elements),
        problems=problems,
        rotation=transcript.rotation,
        raw=transcript.raw,
    )


def _form_fields(
    transcript: Transcript, source: Source, number: int, loader: PageLoader
) -> list[Element]:
    """The values of a form that the model did not write."""
    # A record of the first release also holds values that a viewer does not show.
    fields = loader.text_layer(source, number).fields
    visible = visible_fields(loader.image(source, number), fields)
    shown = {(field.name, field.value) for field in visible}
    elements = []
    for name, value in transcript.fields:
        if (name, value) in shown:
            text = re.sub(r"\r\n?", "\n", f"{name}: {value}")  # A PDF ends a value's lines with CR.
            elements.append(Element("form_field", _CONTROL_CHARACTER.sub("\ufffd", text)))
    return elements
