"""Asks the model to read a page, and tries other views of it while the answer is doubtful.

This does no I/O. It is a generator that yields each question and is sent the answer, so any engine
can serve it and a test can script it.
"""

from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from PIL import ImageOps
from PIL.Image import Image

from lorgnette.core.outputs import CompletionOutput
from lorgnette.core.request import LoopCheck
from lorgnette.documents.elements import WHOLE_PAGE, Box
from lorgnette.documents.markup import doctags, parse_answer
from lorgnette.documents.output.text import render_text
from lorgnette.documents.reading import doubts
from lorgnette.documents.reading.halves import find_halves
from lorgnette.documents.reading.loops import LoopDetector, remove_loop
from lorgnette.documents.reading.prepare import PreparedPage
from lorgnette.documents.transcript import Transcript

if TYPE_CHECKING:
    from lorgnette.models.family import PageStyle

_WITH_MARGIN = WHOLE_PAGE.grown(0.05)
# The answer to a caller's own prompt may be longer than the page's text, as a description is.
_LETTERS_FOR_OWN_PROMPT = 2000


@dataclass(frozen=True)
class Question:
    """One pass of the model over a page, or a part of one."""

    image: Image
    prompt: str
    expected_text: str = ""
    is_looping: LoopCheck | None = None
    wants_logprobs: bool = False


Reading = Generator[Question, CompletionOutput, Transcript]


@dataclass(frozen=True)
class _Attempt:
    transcript: Transcript
    cost: float  # the sum of its doubts' costs, so 0 if it has none


def read_page(page: PreparedPage, style: "PageStyle", prompt: str = "") -> Reading:
    """`prompt` replaces the model's own. Nothing is then known of the right answer to check."""
    if prompt:
        return (yield from _answer_prompt(page, style, prompt))
    if page.ink.blank:
        fields = tuple((field.name, field.value) for field in page.fields)
        return Transcript(style.markup, fields=fields)

    first = yield from _attempt(page, style, page.rotation, [WHOLE_PAGE])
    if first.cost == 0:
        return first.transcript
    best = first
    other_rotation = _other_rotation(page)
    if other_rotation != page.rotation:
        attempt = yield from _attempt(page, style, other_rotation, [WHOLE_PAGE])
        best = _better(best, attempt)
    if best.cost > 0:
        rotation = best.transcript.rotation
        for parts in _other_views(page, rotation):
            attempt = yield from _attempt(page, style, rotation, parts)
            best = _better(best, attempt)
            if best.cost == 0:
                break

    # Asked often enough, a model invents something that passes the checks. So where the page shows
    # no sign of text, an answer with words in it does not clear the first doubt.
    if best.cost == 0 and not page.layer_covers_page and not page.ink.has_lines:
        elements = parse_answer(best.transcript.raw, style.markup)
        if any(map(render_text, elements)):
            return replace(best.transcript, problems=first.transcript.problems)
    return best.transcript


def _better(best: _Attempt, attempt: _Attempt) -> _Attempt:
    return attempt if attempt.cost < best.cost else best


def _other_rotation(page: PreparedPage) -> int:
    if page.ink.rotation_is_sure:
        return page.ink.rotation  # This differs from the first only if the text layer disagreed.
    if page.rotation_is_sure:
        return page.rotation
    return (page.rotation + 180) % 360


def _other_views(page: PreparedPage, rotation: int) -> Iterator[list[Box]]:
    # Halves give shorter answers and larger print.
    halves = find_halves(page.strokes(rotation), page.upright(rotation).size)
    if halves is not None:
        yield halves
    # A margin moves the edges of every tile.
    yield [_WITH_MARGIN]


def _attempt(
    page: PreparedPage, style: "PageStyle", rotation: int, parts: list[Box]
) -> Generator[Question, CompletionOutput, _Attempt]:
    """Reads the parts of the turned page one after another, and checks the answers as one."""
    upright = page.upright(rotation)
    answers = []
    texts = []
    for part in parts:
        answer = yield Question(
            _view(upright, part),
            style.prompt,
            expected_text=page.text_layer.text,
            is_looping=page.loop_detector,
            # Without other evidence, only the model's own doubt shows a page to be upside down.
            wants_logprobs=not page.rotation_is_sure,
        )
        text = _text_without_loop(answer)
        if style.markup == "doctags" and part != WHOLE_PAGE:
            text = doctags.move_boxes(text, part)
        answers.append(answer)
        texts.append(text)

    raw = "\n\n".join(texts).strip()
    elements = parse_answer(raw, style.markup)
    found = [doubt for answer in answers for doubt in doubts.doubts_about_ending(answer)]
    found += doubts.doubts_about_content(page, rotation, elements)
    found += doubts.doubts_about_confidence(answers, elements, style.unsure_logprob)
    costs = dict(found)  # Two halves may end in the same way, which counts once.
    transcript = Transcript(
        markup=style.markup,
        raw=raw,
        rotation=rotation,
        problems=tuple(costs),
        fields=doubts.overlooked_fields(page, elements),
        failed=any(map(_has_failed, answers)),
    )
    return _Attempt(transcript, sum(costs.values()))


def _answer_prompt(page: PreparedPage, style: "PageStyle", prompt: str) -> Reading:
    letters = max(page.loop_detector.page_letters, _LETTERS_FOR_OWN_PROMPT)
    expected_text = page.text_layer.text
    image = page.upright(page.rotation)
    answer = yield Question(image, prompt, expected_text, LoopDetector(letters))
    return Transcript(
        markup=style.markup,
        raw=_text_without_loop(answer).strip(),
        rotation=page.rotation,
        problems=tuple(doubt.message for doubt in doubts.doubts_about_ending(answer)),
        failed=_has_failed(answer),
    )


def _text_without_loop(answer: CompletionOutput) -> str:
    return remove_loop(answer.text) if answer.finish_reason == "repetition" else answer.text


def _has_failed(answer: CompletionOutput) -> bool:
    return answer.finish_reason in ("error", "abort")


def _view(upright: Image, part: Box) -> Image:
    if part == WHOLE_PAGE:
        return upright
    left, top, right, bottom = part.in_pixels(upright.size)
    if part == _WITH_MARGIN:
        return ImageOps.expand(upright, (-left, -top), "white")
    return upright.crop((left, top, right, bottom))
