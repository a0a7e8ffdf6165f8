"""Reading one page: turn it upright, ask the model, check the answer, and try another way if it is doubtful."""

import logging
from collections import Counter
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from PIL import ImageOps
from PIL.Image import Image

from lorgnette.core.errors import InputError
from lorgnette.core.lora_request import LoRARequest
from lorgnette.core.outputs import CompletionOutput, RequestOutput
from lorgnette.core.sampling import SamplingParams
from lorgnette.documents import DEFAULT_MODEL, blocks, doctags, ink, witness
from lorgnette.documents.loops import LoopWatch, without_loop
from lorgnette.documents.page import Block, Box
from lorgnette.documents.pdf import PdfReader
from lorgnette.documents.sources import Source, upright
from lorgnette.documents.transcript import Transcript
from lorgnette.documents.witness import Layer, letters, words

if TYPE_CHECKING:
    from lorgnette.inputs.frontend import Frontend, RawRequest
    from lorgnette.models.family import PageStyle

log = logging.getLogger(__name__)

Reading = Generator["RawRequest", RequestOutput, Transcript]
_WHOLE: Box = (0, 0, 1, 1)
_UNREAD = 0.05  # of a page's glyphs; a good answer's boxes leave out under 0.01
_UNSURE = -0.35  # a mean logprob; on pages that it can read, granite-docling's is above -0.15


def page_style(front: "Frontend") -> "PageStyle":
    if front.family.page is None:
        raise InputError(
            f"This model reads text only. Choose one that reads pages, like {DEFAULT_MODEL}."
        )
    return front.family.page


def page_job(
    front: "Frontend",
    image: Image,
    params: SamplingParams,
    lora: LoRARequest | None = None,
    prompt: str = "",
) -> "RawRequest":
    content: list[dict[str, object]] = [{"type": "image_pil", "image_pil": image}]
    if prompt := prompt or page_style(front).prompt:
        content.append({"type": "text", "text": prompt})
    from lorgnette.inputs.frontend import RawRequest

    messages = [{"role": "user", "content": content}]
    return RawRequest(lambda: front.plan_own_chat(messages), params, lora, True)


def advance(reading: Reading, output: RequestOutput | None = None) -> "RawRequest | Transcript":
    try:
        return next(reading) if output is None else reading.send(output)
    except StopIteration as end:
        transcript: Transcript = end.value
        return transcript


def read_page(
    front: "Frontend",
    source: Source,
    number: int,
    pdfs: PdfReader,
    lora: LoRARequest | None = None,
    prompt: str = "",
) -> Reading:
    """Yields each job that the page needs and is sent its output, so that any engine can serve it."""
    style = page_style(front)
    try:
        image = source.image(number, pdfs, style.long_side, front.reader.decode_page)
        layer = source.layer(number, pdfs)
        return (yield from _Reader(front, image, layer, lora, prompt).read())
    except Exception as error:  # whatever it is, it costs only this page
        return failure(front, error)


def failure(front: "Frontend", error: Exception) -> Transcript:
    if not isinstance(error, InputError):
        log.error("A page failed.", exc_info=error)
    cause = (
        str(error)
        if isinstance(error, InputError)
        else f"failed with {type(error).__name__}. The log has more"
    )
    return Transcript(page_style(front).markup, problems=(cause,), failed=True)


@dataclass(frozen=True)
class _Attempt:
    transcript: Transcript
    cost: float  # roughly, the share of the page that is wrong


class _Reader:
    def __init__(
        self, front: "Frontend", image: Image, layer: Layer, lora: LoRARequest | None, prompt: str
    ) -> None:
        self._front, self._image, self._layer, self._lora, self._prompt = (
            front,
            image,
            layer,
            lora,
            prompt,
        )
        self._markup, self._ink = page_style(front).markup, ink.measure(image)
        self._draft = witness.unbroken(layer.text)
        self._known = words(layer.text)
        # A scan may carry a stamp as text, and that says nothing of what else is on it.
        self._covered = bool(self._known) and letters(self._known) >= 0.3 * self._ink.glyphs
        self._sure = self._ink.sure or (self._covered and layer.turn is not None)
        self._turn = self._ink.turn if self._ink.sure or self._ink.sideways else 0
        if self._covered and layer.turn is not None:
            self._turn = layer.turn
        room = max(self._ink.glyphs, letters(self._known))
        self._watch = LoopWatch(room, Counter(self._known) if self._covered else None)

    def read(self) -> Reading:
        if self._ink.blank and not self._prompt:
            return Transcript(self._markup, fields=tuple(self._layer.fields))
        best = yield from self._attempt(self._turn, [_WHOLE])
        if best.cost and not self._prompt:
            first = best
            other_turn = (
                self._ink.turn
                if self._ink.sure
                else self._turn
                if self._sure
                else (self._turn + 180) % 360
            )
            if other_turn != self._turn:
                best = min(
                    best,
                    (yield from self._attempt(other_turn, [_WHOLE])),
                    key=lambda each: each.cost,
                )
            for parts in self._other_views(best.transcript.rotation) if best.cost else ():
                if best.cost:
                    attempt = yield from self._attempt(best.transcript.rotation, parts)
                    best = min(best, attempt, key=lambda each: each.cost)
            # Asked often enough, a model invents something that passes; without lines of text, nothing vouches for it.
            unchecked = not (best.cost or self._covered) and self._ink.sideways is None
            if unchecked and any(
                block.text for block in blocks.parse(best.transcript.raw, self._markup)
            ):
                return replace(best.transcript, problems=first.transcript.problems)
        return best.transcript

    def _other_views(self, turn: int) -> Iterator[list[Box]]:
        """Halves give shorter answers and larger print. A margin moves every tile's edges."""
        width, height = (image := upright(self._image, turn)).size
        if halves := ink.halves(image):
            yield [(x0 / width, y0 / height, x1 / width, y1 / height) for x0, y0, x1, y1 in halves]
        yield [(-0.05, -0.05, 1.05, 1.05)]

    def _attempt(
        self, turn: int, parts: list[Box]
    ) -> Generator["RawRequest", RequestOutput, _Attempt]:
        page, answers, texts = upright(self._image, turn), [], []
        # Without other evidence, only the model's own doubt shows that a page is upside down.
        params = SamplingParams(
            temperature=0, max_tokens=None, logprobs=None if self._sure or self._prompt else 0
        )
        for part in parts:
            job = page_job(self._front, _view(page, part), params, self._lora, self._prompt)
            watch = (
                replace(self._watch, room=max(self._watch.room, 2000), known=None)
                if self._prompt
                else self._watch
            )
            job = replace(job, draft=self._draft, is_looping=watch)
            answers.append(answer := (yield job).outputs[0])
            text = (
                without_loop(answer.text) if answer.finish_reason == "repetition" else answer.text
            )
            texts.append(
                doctags.placed(text, part) if self._markup == "doctags" and part != _WHOLE else text
            )
        raw = "\n\n".join(texts).strip()
        found = blocks.parse(raw, self._markup)
        faults = dict(_bad_ends(answers)) | (
            {} if self._prompt else dict(self._doubts(found, answers, turn))
        )
        fields = () if self._prompt else self._layer.overlooked(found)
        failed = any(answer.finish_reason in ("error", "abort") for answer in answers)
        return _Attempt(
            Transcript(self._markup, raw, turn, tuple(faults), fields, failed), sum(faults.values())
        )

    def _doubts(
        self, found: list[Block], answers: list[CompletionOutput], turn: int
    ) -> Iterator[tuple[str, float]]:
        written = words(" ".join(block.text for block in found))
        prose = words(" ".join(block.text for block in found if block.kind != "formula"))
        drawn = words(" ".join(f"{name} {value}" for name, value in self._layer.fields))
        if not found:
            yield "has ink, but the model wrote nothing. Compare it with the original", 2
        elif not written and not self._known and self._ink.sideways is not None:
            yield (
                "has lines of text, but the model saw only a picture. Compare it with the original",
                1,
            )
        elif lost := witness.missed(self._layer.outside_pictures(found, turn), written):
            yield f"lacks {lost[0]:.0%} of the PDF's own text, such as {lost[1]!r}", lost[0]
        elif (
            not self._covered and self._ink.sure and letters(written) < 0.3 * self._ink.glyphs - 30
        ):
            yield (
                "has far less text than its ink suggests. Compare it with the original",
                1 - letters(written) / self._ink.glyphs,
            )
        elif (
            not self._covered
            and self._ink.sideways is not None
            and (unread := self._unread(found, turn)) > _UNREAD
        ):
            yield f"has about {unread:.0%} of its text outside all that the model read", unread
        if self._covered and (new := witness.added(self._known + drawn, prose)):
            yield f"has a passage that the PDF's own text lacks, starting {new[1]!r}", new[0]
        elif not self._covered and letters(prose) > 2.5 * self._ink.glyphs + 8:
            yield "has far more text than its ink suggests, so some may be invented", 1
        tokens = sum(len(answer.token_ids) for answer in answers)
        if (
            written
            and (
                confidence := sum(answer.cumulative_logprob or 0 for answer in answers)
                / max(1, tokens)
            )
            < _UNSURE
        ):
            yield (
                "the model was unsure of it, so it may be upside down or illegible",
                min(1, -confidence),
            )

    def _unread(self, found: list[Block], turn: int) -> float:
        if not all(boxes := [block.box for block in found]):
            return 0
        return ink.outside(upright(self._image, turn), filter(None, boxes)) / max(
            self._ink.glyphs, 500
        )


def _bad_ends(answers: list[CompletionOutput]) -> Iterator[tuple[str, float]]:
    for answer in answers:
        if answer.finish_reason == "repetition":
            yield (
                "the model repeated itself and was stopped, so the rest of the page may be missing",
                0.5,
            )
        elif answer.finish_reason == "length":
            yield (
                f"cut off at the model's limit, after {len(answer.token_ids)} tokens. Compare it with the original",
                0.4,
            )
        elif answer.finish_reason != "stop":
            yield f"the model failed on it ({answer.finish_reason})", 10


def _view(page: Image, part: Box) -> Image:
    if part[0] < 0:
        return ImageOps.expand(
            page, (round(-part[0] * page.width), round(-part[1] * page.height)), "white"
        )
    left, top, right, bottom = (
        round(edge * side) for edge, side in zip(part, page.size * 2, strict=True)
    )
    return page if part == _WHOLE else page.crop((left, top, right, bottom))
