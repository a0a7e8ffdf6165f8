"""Pages without a text layer: slices, show-through, unread ink and unsure numbers."""

import math
import re
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps

from examples.make_page import pdf, text
from layouts import Layout, Part, answer, reconciled
from lorgnette import CompletionOutput
from lorgnette.core.outputs import Logprob
from lorgnette.documents.markup import parse_answer
from lorgnette.documents.reading import slices
from lorgnette.documents.reading.numbers import score_numbers
from lorgnette.documents.reading.prepare import PreparedPage
from lorgnette.documents.reading.reader import read_page
from lorgnette.documents.record import open_record
from lorgnette.documents.sources.text_layer import TextLayer
from lorgnette.documents.transcript import ScoredNumber, Transcript
from lorgnette.models.family import PageStyle
from pdfs import grey_jpeg, one_page

WHOLE = "<loc_0><loc_0><loc_500><loc_500>"
WHOLE_IN_MARKDOWN = "![text](0,0,1000,1000) "


def prose(paragraphs=8):
    layout = Layout()
    for _ in range(paragraphs):
        layout.paragraph(*(layout.line() for _ in range(4)))
    return layout


@pytest.fixture
def render(pdfs, tmp_path):
    def render(content):
        (tmp_path / "drawn.pdf").write_bytes(pdf(content))
        return pdfs.render(tmp_path / "drawn.pdf", 0)

    return render


def output(answer_text, logprob=-0.01):
    tokens = list(range(10))
    logprobs = [{token: Logprob(logprob, decoded_token="")} for token in tokens]
    return CompletionOutput(0, answer_text, tokens, 10 * logprob, logprobs, finish_reason="stop")


def read(image, model, markup="doctags"):
    """Gives the transcript, and the images that `model` was shown."""
    reading = read_page(PreparedPage(image, TextLayer()), PageStyle("Read.", markup))
    images = []
    reply = None
    while True:
        try:
            question = reading.send(reply)
        except StopIteration as finished:
            return finished.value, images
        images.append(question.image)
        reply = model(question.image)


def dark_pixels(image):
    return int((np.asarray(image.convert("L")) < 128).sum())


def plausible(image):
    """About as many words as the image has ink for."""
    return output(f"<text>{WHOLE}{' '.join(f'w{n}ord' for n in range(dark_pixels(image) // 300))}")


def stacked(image, count):
    return Image.fromarray(np.vstack([np.asarray(image)] * count))


def test_a_tall_page_is_read_in_slices_that_cut_no_line(render):
    tall = stacked(render(prose().content), 5)
    transcript, images = read(tall, plausible)
    assert transcript.problems == ()
    assert max(image.height for image in images) <= 2048
    assert sum(map(dark_pixels, images)) == dark_pixels(tall)
    for image in images:
        assert np.asarray(image)[[0, -1]].min() == 255
    boxes = [element.box for element in parse_answer(transcript.raw, "doctags")]
    assert (boxes[0].top, boxes[-1].bottom) == (0, 1)
    assert all(upper.bottom == lower.top for upper, lower in pairwise(boxes))


def test_an_ordinary_page_is_not_sliced_at_any_resolution(render):
    page = render(prose().content)
    for factor in 1, 2:
        image = page.resize((factor * page.width, factor * page.height))
        assert not PreparedPage(image, TextLayer()).needs_slices


def test_a_poster_of_small_print_is_sliced(render):
    page = np.asarray(render(prose().content))
    poster = Image.fromarray(np.tile(page, (3, 3, 1)))
    _, images = read(poster, plausible)
    assert max(max(image.size) for image in images) < 0.8 * max(poster.size)
    assert sum(map(dark_pixels, images)) == dark_pixels(poster)


def test_what_lies_beyond_the_last_slice_is_named(render, monkeypatch):
    monkeypatch.setattr(slices, "MOST_SLICES", 2)
    monkeypatch.setattr("lorgnette.documents.reading.reader.MOST_SLICES", 2)
    transcript, images = read(stacked(render(prose().content), 5), plausible)
    (problem,) = transcript.problems
    place = re.search(r"not read from (\d+)% of the way down", problem)
    assert int(place[1]) == pytest.approx(100 * sum(i.height for i in images) / 8420, abs=1)


def faint(image):
    return image.point(lambda level: 215 + level * 40 // 255)


def reader_of(page, layout):
    """A model that reads this page with ease, and guesses at any other image."""

    def model(image):
        if image.tobytes() == page.tobytes():
            return output(answer(layout.parts, "doctags"))
        return output(answer(layout.parts, "doctags").replace("l", "1"), logprob=-0.3)

    return model


def test_print_that_shows_through_is_blank(render):
    layout = prose()
    front = faint(render(layout.content))
    transcript, _ = read(ImageOps.mirror(front), reader_of(front, layout))
    assert transcript == Transcript("doctags")


def test_faded_print_is_kept(render):
    layout = prose()
    front = faint(render(layout.content))
    transcript, images = read(front, reader_of(front, layout))
    assert (transcript.raw, transcript.problems) == (answer(layout.parts, "doctags"), ())
    assert len(images) == 1


def test_faint_print_that_reads_neither_way_is_flagged(render):
    layout = prose()
    transcript, _ = read(faint(render(layout.content)), reader_of(Image.new("L", (1, 1)), layout))
    assert transcript.raw and "is faint" in transcript.problems[0]


def test_one_skipped_line_of_a_scan_is_flagged_at_its_place(render):
    layout = prose(4)
    layout.paragraph(layout.line())
    scan = render(layout.content)
    assert not read(scan, lambda _: output(answer(layout.parts, "doctags")))[0].problems
    replies = iter([answer(layout.parts[:-1], "doctags")])
    transcript, _ = read(scan, lambda _: output(next(replies, "")))
    assert transcript.problems == (
        "has text outside all that the model read, at 46% of the way down the page",
    )


@pytest.fixture
def partly_scanned(render):
    """A page whose paragraphs are an image, above a line of real text."""
    layout = prose(3)
    scan = grey_jpeg(render(layout.content))
    layout.content = "q 595 0 0 842 0 0 cm /I Do Q\n"
    layout.paragraph(layout.line())
    return one_page(layout.content, scan, resources="/XObject << /I 5 0 R >>"), layout.parts


def test_a_pasted_scan_is_flagged_unless_it_was_read(pdfs, tmp_path, partly_scanned):
    content, parts = partly_scanned

    def problems(*written):
        return reconciled(pdfs, tmp_path, content, answer(written, "doctags")).problems

    assert problems(*parts) == ()
    assert "outside all that the model read" in problems(*parts[1:])[0]
    assert "in the picture" in problems(Part("picture", (60, 80, 420, 295)), parts[-1])[0]


def test_a_number_is_as_likely_as_its_least_likely_token():
    pieces = ["<loc_", "12", ">", "Pay", " 1", "8", ".", "50", " by", " 7", " May", " 20", "31"]
    chances = {"12": 0.1, "8": 0.6, ".": 0.4, "May": 0.2, "31": 0.9}
    logprobs = [
        {index: Logprob(math.log(chances.get(piece.strip(), 1)), decoded_token=piece.strip())}
        for index, piece in enumerate(pieces)
    ]
    written = CompletionOutput(0, "".join(pieces), list(range(len(pieces))), logprobs=logprobs)
    assert score_numbers(written, len(written.text)) == [
        ("18.50", "Pay", 0.4),
        ("2031", "May", 0.9),
    ]


def test_an_unsure_number_is_named_at_its_own_block(pdfs, tmp_path):
    raw = "<text>Paid 18.50 in cash</text><text>Due 18.50 by 2031</text>"
    numbers = (ScoredNumber("18.50", "Due", 0.3), ScoredNumber("2031", "by", 0.995))
    page = reconciled(pdfs, tmp_path, "", raw, numbers=numbers)
    problems = [element.problems for element in page.elements]
    assert problems == [(), ("the model was unsure of the number 18.50",)]


def test_a_number_of_the_pdfs_own_is_never_unsure(pdfs, tmp_path):
    numbers = (ScoredNumber("18.50", "Due", 0.3),)
    content = text(72, 700, "Due 18.50 by the end of May")
    raw = "<text>Due 18.50 by the end of May</text>"
    (element,) = reconciled(pdfs, tmp_path, content, raw, numbers=numbers).elements
    assert (element.origin, element.problems) == ("pdf", ())


def test_the_record_keeps_the_numbers(tmp_path):
    transcript = Transcript("doctags", "<text>7</text>", numbers=(ScoredNumber("7", "", 0.5),))
    with open_record(tmp_path) as record:
        record.put_page("key", 1, transcript)
    with open_record(tmp_path) as record:
        assert record.get_page("key", 1).numbers[0].probability == 0.5


def handwritten():
    """Lines of loops in blue, askew on a sheet that is lit from one side."""
    sheet = Image.linear_gradient("L").resize((900, 700)).point(lambda grey: 170 + grey // 4)
    sheet = sheet.convert("RGB")
    for line in range(8):
        angles = np.arange(0, 260, 0.2)
        xs = 60 + 2.8 * angles + 7 * np.cos(angles)
        ys = 80 + 65 * line + xs / 12 + (9 + 4 * np.sin(angles / 3 + line)) * np.sin(angles)
        ImageDraw.Draw(sheet).line(list(zip(xs, ys, strict=True)), (20, 30, 110), 2)
    return sheet


def gravel():
    grains = np.random.default_rng(0).integers(40, 220, (90, 120, 3), np.uint8)
    return Image.fromarray(grains).resize((900, 700), Image.Resampling.BICUBIC)


@pytest.mark.parametrize(("photo", "is_flagged"), [(handwritten, True), (gravel, False)])
def test_a_photo_may_stay_a_picture_unless_it_shows_handwriting(photo, is_flagged):
    transcript, _ = read(photo(), lambda image: output(f"<picture>{WHOLE}</picture>"))
    assert ("only a picture" in " ".join(transcript.problems)) == is_flagged


@pytest.mark.parametrize(("markup", "temperature"), [("markdown", 0.1), ("doctags", 0)])
def test_only_a_markdown_model_is_sampled_after_a_loop(render, markup, temperature):
    reading = read_page(PreparedPage(render(prose().content), TextLayer()), PageStyle("", markup))
    assert next(reading).temperature == 0
    looping = replace(output("and so on " * 500), finish_reason="repetition")
    assert reading.send(looping).temperature == temperature


def test_a_slice_without_text_is_a_picture_that_the_model_never_sees(render):
    page = render(prose().content)
    tall = stacked(page, 5)
    ImageDraw.Draw(tall).rectangle((0, page.height, page.width, 4 * page.height), "white")
    ImageDraw.Draw(tall).rectangle((100, page.height + 200, 1000, 4 * page.height - 200), "silver")
    transcript, images = read(tall, plausible)
    assert all(map(dark_pixels, images))
    assert "picture" in {element.kind for element in parse_answer(transcript.raw, "doctags")}


def test_a_passage_where_a_scan_shows_nothing_is_flagged(render):
    layout = prose(4)
    invented = Part("text", (72, 600, 400, 640), layout.line())
    raw = answer([*layout.parts, invented], "doctags")
    transcript, _ = read(render(layout.content), lambda image: output(raw))
    assert "where it shows none, at 71% of the way down" in transcript.problems[0]


def test_a_block_that_is_read_twice_is_flagged(render):
    layout = prose()
    raw = answer([*layout.parts, layout.parts[0]], "doctags")
    transcript, _ = read(render(layout.content), lambda image: output(raw))
    assert transcript.problems == ("has a passage twice, at 11% of the way down the page",)


def test_equal_words_in_two_places_are_no_repeat(render):
    layout = prose()
    first, second, *others = layout.parts
    raw = answer([first, replace(second, text=first.text), *others], "doctags")
    transcript, _ = read(render(layout.content), lambda image: output(raw))
    assert transcript.problems == ()


@pytest.mark.parametrize(("second_box", "is_flagged"), [("", False), (WHOLE_IN_MARKDOWN, True)])
def test_a_refrain_within_one_block_of_markdown_is_no_repeat(render, second_box, is_flagged):
    layout = prose(2)
    refrain = layout.parts[0].text
    raw = f"{WHOLE_IN_MARKDOWN}{refrain}\n\n{second_box}{refrain}"
    transcript, _ = read(render(layout.content), lambda image: output(raw), "markdown")
    assert any("twice" in problem for problem in transcript.problems) == is_flagged
