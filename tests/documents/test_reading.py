"""One page against a scripted model."""

import pkgutil
import random
import re
from dataclasses import replace

import pytest
from PIL import Image

from engine_harness import EngineHarness
from examples.make_page import pdf, rule, text
from lorgnette import CompletionOutput, EngineArgs, SamplingParams, convert
from lorgnette.core.outputs import Logprob
from lorgnette.documents.markup import parse_answer
from lorgnette.documents.page_reader import page_request
from lorgnette.documents.reading.attempts import Attempt, is_more_legible
from lorgnette.documents.reading.prepare import PreparedPage
from lorgnette.documents.reading.reader import Question, read_page
from lorgnette.documents.sources.pdf import PdfReader
from lorgnette.documents.sources.text_layer import TextLayer
from lorgnette.documents.transcript import Transcript
from lorgnette.models.family import PageStyle
from pdfs import form


def sentences(seed, count):
    chance = random.Random(seed)
    syllables = [a + b + c for a in "bdfhklt" for b in "aeiou" for c in "lmnrst"]
    return [" ".join("".join(chance.sample(syllables, 2)) for _ in range(11)) for _ in range(count)]


LINES, OTHERS = sentences(0, 30), sentences(1, 3)
PROSE = "".join(text(60, 780 - 22 * n, line) for n, line in enumerate(LINES))
ROW = ("Standard lens", "each", "12.50")
TABLE = "".join(
    text(60 + 150 * c, 800 - 12 * r, cell, size=9) for r in range(60) for c, cell in enumerate(ROW)
)
TABLE += "".join(rule(55, 797 - 12 * r, 500, 797 - 12 * r) for r in range(60))


def tagged(lines):
    return "".join(
        f"<text><loc_50><loc_{n % 490}><loc_500><loc_500>{line}</text>\n"
        for n, line in enumerate(lines)
    )


def rows(count):
    return "<otsl>" + ("".join(f"<fcel>{cell}" for cell in ROW) + "<nl>") * count + "</otsl>"


GOOD = tagged(LINES)


@pytest.fixture
def read(tmp_path):
    """Gives the transcript, and each question's image with the length of its answer.

    The last of `answers` repeats. With `scan` the page is an image, turned by that many degrees.
    """

    def answer(question, text, end, logprob):
        ends = range(100, len(text), 100)
        cut = next((length for length in ends if question.is_looping(text[:length])), None)
        score = 10 * logprob if question.wants_logprobs else None
        reason = "repetition" if cut else end
        return CompletionOutput(0, text[:cut], [0] * 10, score, finish_reason=reason)

    def read(content, *answers, scan=None, end="stop", logprob=-0.05):
        path = tmp_path / "page"
        path.write_bytes(content if isinstance(content, bytes) else pdf(content))
        with PdfReader() as pdfs:
            if scan is None:
                page = PreparedPage(pdfs.render(path, 0), pdfs.text_layer(path, 0))
            else:
                page = PreparedPage(pdfs.render(path, 0).rotate(scan, expand=True), TextLayer())
        reading = read_page(page, PageStyle("Read.", "doctags"))
        jobs = []
        output = None
        while True:
            try:
                question = reading.send(output)
            except StopIteration as finished:
                return finished.value, jobs
            output = answer(question, answers[min(len(jobs), len(answers) - 1)], end, logprob)
            jobs.append((question.image, len(output.text)))

    return read


def elements(transcript):
    return parse_answer(transcript.raw, transcript.markup)


@pytest.mark.parametrize("scan", [None, 0])
@pytest.mark.parametrize(
    ("content", "answer"), [(PROSE, GOOD), (TABLE, rows(60))], ids=["prose", "equal rows"]
)
def test_a_good_page_takes_one_pass(read, content, answer, scan):
    transcript, jobs = read(content, answer, scan=scan)
    assert (transcript.raw, transcript.problems, len(jobs)) == (answer.strip(), (), 1)


BAD = {
    "loop": (tagged(LINES[:3] + LINES[3:4] * 900), "repeated itself"),
    "loop in one box": (tagged(LINES[:3]) + tagged(LINES[3:4]) * 900, "repeated itself"),
    "loop in a line": (tagged(LINES[:3]) + "<text>" + "and so on " * 9000, "repeated itself"),
    "counting": (tagged(LINES[:3] + [f"Item number {n}" for n in range(9000)]), "repeated itself"),
    "empty": ("<doctag></doctag>", "wrote nothing"),
    "early end": (tagged(LINES[:3]), "far less text|lacks 90%"),
    "one picture": (
        "<picture><loc_0><loc_0><loc_500><loc_500></picture>",
        "only a picture|lacks 100%",
    ),
}


@pytest.mark.parametrize("scan", [None, 0])
@pytest.mark.parametrize("fault", BAD)
def test_a_bad_answer_is_retried_another_way_and_then_flagged(read, fault, scan):
    answer, message = BAD[fault]
    transcript, jobs = read(PROSE, answer, scan=scan)
    assert re.search(message, " ".join(transcript.problems))
    assert len({image.tobytes() for image, _ in jobs}) == len(jobs) == 4
    assert not transcript.failed
    if "loop" in fault:
        assert jobs[0][1] < (1500 if scan is None or fault != "loop" else 10_000)
        assert all(line in transcript.raw for line in LINES[:3])
        assert transcript.raw.count(LINES[3]) <= 4

    transcript, jobs = read(PROSE, answer, tagged(LINES[:15]), tagged(LINES[15:]), scan=scan)
    assert ([element.text for element in elements(transcript)], transcript.problems, len(jobs)) == (
        LINES,
        (),
        3,
    )


def test_the_boxes_of_halves_are_placed_on_the_whole_page(read):
    transcript, jobs = read(PROSE, "", tagged(LINES[:15]), tagged(LINES[15:]))
    cut = jobs[1][0].height / jobs[0][0].height
    assert elements(transcript)[15].box[:2] == pytest.approx((0.1, cut), abs=0.002)


def test_a_cut_off_answer_keeps_its_text(read):
    transcript, jobs = read(PROSE, GOOD[:-20], end="length", scan=0)
    assert "cut off" in transcript.problems[0] and LINES[-2] in transcript.raw and len(jobs) > 1


@pytest.mark.parametrize("extra", [OTHERS, LINES[5:8]], ids=["invented", "written twice"])
def test_a_passage_that_the_text_layer_lacks_is_noted_but_costs_no_second_pass(read, extra):
    transcript, jobs = read(PROSE, tagged(LINES + extra))
    assert "passage" in transcript.problems[0] and len(jobs) == 1


def test_a_loop_at_the_end_of_a_page_costs_no_second_pass(read):
    transcript, jobs = read(PROSE, tagged(LINES[:27]) + tagged(LINES[27:28]) * 900)
    assert "repeated itself" in transcript.problems[0] and len(jobs) == 1


def test_a_retry_that_doubles_a_sentence_does_not_replace_a_good_answer(read):
    most = tagged(LINES[:27]).replace("<loc_500><loc_500>", "<loc_500><loc_375>")
    transcript, jobs = read(PROSE, most, tagged(LINES[:15]), tagged(LINES[12:]), "", scan=0)
    assert transcript.raw == most.strip() and transcript.problems and len(jobs) > 1


def test_text_invented_for_a_nearly_empty_scan_is_flagged(read):
    assert "invented" in read(text(300, 400, "17"), tagged(OTHERS), scan=0)[0].problems[0]


def test_a_retry_cannot_clear_a_page_that_shows_no_lines_of_text(read):
    drawing = "100 100 m 300 700 l 500 100 l S"
    assert read(drawing, tagged(OTHERS * 9), tagged(["Fig"]), scan=0)[0].problems
    assert not read(drawing, tagged(OTHERS * 9), "<picture></picture>", scan=0)[0].problems


def test_a_scans_ink_outside_the_answers_boxes_is_flagged(read):
    upper_half = tagged(LINES[:20]).replace("<loc_500><loc_500>", "<loc_500><loc_280>")
    assert "outside all that the model read" in read(PROSE, upper_half, "", scan=0)[0].problems[0]


def test_more_rows_than_the_page_has_are_a_loop(read):
    assert "repeated itself" in read(TABLE, rows(900))[0].problems[0]


def test_the_labels_of_a_picture_may_be_left_out(read):
    picture = "<picture><loc_40><loc_25><loc_480><loc_160></picture>"
    assert read(PROSE, picture + tagged(LINES[10:]))[0].problems == ()
    assert "lacks 33%" in read(PROSE, tagged(LINES[10:]), "", "", "")[0].problems[0]


SECRET = "The sealed bid for the northern plot was forty thousand crowns"
FEW_LINES = "".join(text(60, 780 - 22 * n, line) for n, line in enumerate(LINES[:3]))
HIDING = {
    "under a black box": text(60, 400, SECRET) + "0 g 55 395 400 18 re f",
    "under a white box": text(60, 400, SECRET) + "1 g 55 395 400 18 re f",
    "in white": "1 g " + text(60, 400, SECRET),
    "invisible": "3 Tr " + text(60, 400, SECRET),
    "clipped": "0 0 1 1 re W n " + text(60, 400, SECRET),
}


@pytest.mark.parametrize("way", HIDING)
def test_hidden_words_are_neither_missed_nor_quoted(read, way):
    transcript, _ = read(FEW_LINES + HIDING[way], tagged(LINES[:3]), "")
    assert transcript.problems == ()
    assert not [word for word in ("sealed", "northern", "forty") if word in repr(transcript)]


FIELD = "/T (bid) /V (40000) /Rect [60 390 200 410]"


@pytest.mark.parametrize(
    ("document", "expected"),
    [
        (form(FEW_LINES, FIELD), (("bid", "40000"),)),
        (form(FEW_LINES, FIELD + " /MK << /BC [0] /BG [0.9] >>"), (("bid", "40000"),)),
        (form(FEW_LINES + "0 g 55 385 150 30 re f", FIELD), ()),
        (form(FEW_LINES, FIELD + " /MK << /BC [0] >>", colour="1 g"), ()),
        (form(FEW_LINES, "/T (bid) /V (40000) /Rect [-300 390 -100 410]"), ()),
        (form(FEW_LINES, "/T (bid) /V (40000) /Rect [60 390 60 390]"), ()),
        (form(FEW_LINES, FIELD + " /F 2"), ()),
        (form("", FIELD, colour="1 g"), ()),
    ],
    ids=["plain", "framed", "on black", "white", "off the page", "no size", "flagged", "blank"],
)
def test_a_forms_value_is_added_only_if_it_can_be_seen(read, document, expected):
    assert read(document, tagged(LINES[:3]))[0].fields == expected


def test_a_blank_page_never_reaches_the_model(read):
    assert read("0.95 0.9 0.7 rg 0 0 595 842 re f", GOOD) == (Transcript("doctags"), [])


@pytest.mark.parametrize("turn", [90, 180, 270])
def test_a_turned_scan_is_shown_upright(read, turn):
    transcript, ((image, _),) = read(PROSE, GOOD, scan=turn)
    assert transcript.rotation == turn
    assert image.tobytes() == read(PROSE, GOOD, scan=0)[1][0][0].tobytes()


def test_without_evidence_a_page_that_the_model_is_unsure_of_is_tried_upside_down(read):
    transcript, jobs = read(
        text(200, 400, "4711 0815", size=30), "<text>SI80</text>", scan=180, logprob=-1
    )
    assert "upside down" in transcript.problems[0]
    assert jobs[1][0].tobytes() == jobs[0][0].rotate(180).tobytes()


@pytest.mark.parametrize(("turned_cost", "is_kept"), [(0.4, True), (0, False)])
def test_a_page_that_looped_is_not_turned_for_a_doubtful_reading_of_gibberish(turned_cost, is_kept):
    def attempt(cost, words, logprob):
        ids = [words.index(word) for word in words]
        logprobs = [{id: Logprob(logprob, 1, word)} for id, word in zip(ids, words, strict=True)]
        answer = CompletionOutput(0, "".join(words), ids, logprobs=logprobs)
        return Attempt(Transcript("doctags"), cost, [], [answer])

    looped = attempt(1.2, ["We", " left", " the", " mill"] * 9, -0.01)
    turned = attempt(turned_cost, ["uo", " pue", " aq", " seM", " ol"], -1.5)
    assert is_more_legible(looped, turned) == is_kept
    assert not is_more_legible(replace(turned, cost=1.2), replace(looped, cost=0.4))


def test_the_engine_stops_an_answer_that_its_watch_objects_to(tiny_vlm):
    harness = EngineHarness(EngineArgs(tiny_vlm))
    question = Question(Image.new("RGB", (9, 9)), "Read.", is_looping=lambda text: len(text) > 40)
    raw = page_request(harness.frontend, question)
    (job,) = harness.prepare([replace(raw, params=SamplingParams(max_tokens=500, ignore_eos=True))])
    (answer,) = next(harness.engine.run([job.build("a")])).outputs
    assert answer.finish_reason == "repetition" and len(answer.token_ids) <= 96


@pytest.mark.parametrize(
    "step",
    [
        "lorgnette.documents.ink.pixels.measure_ink",
        "lorgnette.inputs.frontend.CheckedRequest.build",
    ],
)
def test_an_unforeseen_fault_costs_one_page(tiny_vlm, tmp_path, monkeypatch, step):
    original, faults = pkgutil.resolve_name(step), [MemoryError()]

    def faulty(*arguments):
        if faults:
            raise faults.pop()
        return original(*arguments)

    monkeypatch.setattr(step, faulty)
    (tmp_path / "two.pdf").write_bytes(pdf(PROSE, TABLE))
    monkeypatch.setattr("lorgnette.documents.pipeline._MOST_THREADS", 1)
    first, second = convert(tmp_path / "two.pdf", model=tiny_vlm, prompt="Read.", max_model_len=128)
    assert "MemoryError" in first.problems[0] and second.raw


@pytest.mark.slow
def test_real_weights_read_an_upside_down_scan(docling, pytestconfig, tmp_path):
    with PdfReader() as pdfs:
        pdfs.render(pytestconfig.rootpath / "examples/page.pdf", 0).rotate(180).save(
            tmp_path / "scan.png"
        )
    (page,) = convert(tmp_path / "scan.png", model=docling)
    assert (page.rotation, page.problems) == (180, ()) and "A Short Guide to Lenses" in page.text
