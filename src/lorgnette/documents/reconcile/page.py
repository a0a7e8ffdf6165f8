"""Joins the model's answer for a page with what the file itself says of that page.

This is a pure function of the transcript and the file. It runs on every conversion, also for pages
from the record, so a change here improves old jobs without a pass of the model.
"""

from collections.abc import Sequence

from lorgnette.core.errors import InputError
from lorgnette.documents.doubt import COMPARE, Doubt
from lorgnette.documents.elements import Element, PageContent
from lorgnette.documents.ink.pixels import shows_content
from lorgnette.documents.markup import parse_answer
from lorgnette.documents.reconcile.changes import mark_repairs
from lorgnette.documents.reconcile.notes import with_notes, without_icons
from lorgnette.documents.reconcile.plain_text import plain_text
from lorgnette.documents.reconcile.repair import repair
from lorgnette.documents.reconcile.typography import with_typography
from lorgnette.documents.reconcile.unsure import mark_unsure_numbers
from lorgnette.documents.reconcile.verdict import doubts_after_repair
from lorgnette.documents.sources.loader import PageLoader
from lorgnette.documents.sources.source import Source
from lorgnette.documents.sources.text_layer import FormField, TextLayer
from lorgnette.documents.transcript import Transcript


def reconcile(
    transcript: Transcript, source: Source, number: int, loader: PageLoader, *, model_text: bool
) -> PageContent:
    """With `model_text`, the model's blocks stay as it wrote them."""
    elements = parse_answer(transcript.raw, transcript.markup)
    problems = transcript.problems
    errors = []
    layer = TextLayer()
    fields: list[FormField] = []
    if not transcript.failed or transcript.fields:
        try:
            layer = loader.text_layer(source, number)
            fields = _overlooked_fields(transcript, layer, source, number, loader)
        except InputError as error:
            errors.append(f"could not be checked against the PDF's own text and form: {error}")
    if layer.words and not model_text and not transcript.failed:
        try:
            elements, problems = _repaired(elements, transcript, layer, fields)
        except Exception as error:  # A fault of ours on one page must not end a long job.
            errors.append(
                f"is the model's own text, because its repair failed ({type(error).__name__}). "
                f"{COMPARE}, and please report this"
            )
    elements = mark_unsure_numbers(
        elements, transcript, " ".join(word.text for word in layer.words)
    )
    if not model_text:
        elements = without_icons(elements, layer.notes, transcript.rotation)
    elements = with_notes(elements, layer.notes, transcript.rotation)
    return PageContent(
        source=source.path,
        number=number,
        elements=(*elements, *map(_field_element, fields)),
        problems=(*layer.problems, *problems, *errors),
        rotation=transcript.rotation,
        raw=transcript.raw,
    )


def _repaired(
    elements: list[Element], transcript: Transcript, layer: TextLayer, fields: list[FormField]
) -> tuple[list[Element], tuple[str, ...]]:
    """Also gives the page's problems that remain."""
    upright = layer.rotated(transcript.rotation)
    repaired = repair(elements, upright, reported=_words_in(fields, layer))
    stored = [Doubt(problem, cost=0) for problem in transcript.problems]  # Costs rank attempts.
    remaining = doubts_after_repair(stored, repaired)
    marked = mark_repairs(with_typography(repaired.page, upright), elements)
    return marked, tuple(doubt.message for doubt in remaining)


def _overlooked_fields(
    transcript: Transcript, layer: TextLayer, source: Source, number: int, loader: PageLoader
) -> list[FormField]:
    """The fields of a form whose values the model did not write."""
    overlooked = set(transcript.fields)
    fields = [field for field in layer.fields if (field.name, field.value) in overlooked]
    if not fields:
        return []
    # A record of the first release also holds values that a viewer does not show.
    image = loader.image(source, number)
    return [field for field in fields if shows_content(image, field.box)]


def _words_in(fields: Sequence[FormField], layer: TextLayer) -> set[int]:
    """The `order` of each word that is part of one of these values."""
    orders = set()
    for field in fields:
        box = field.box.scaled(*layer.graphics.size)
        inside = (word for word in layer.words if box.contains(*word.box.centre))
        orders |= {word.order for word in inside if word.text in _shown(field)}
    return orders


def _shown(field: FormField) -> str:
    return field.shown_value or field.value


def _field_element(field: FormField) -> Element:
    text = f"{field.label or field.name}: {_shown(field)}"
    return Element("form_field", plain_text(text), origin="pdf")
