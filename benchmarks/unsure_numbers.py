"""How many wrong numbers the marks of unsure numbers catch, and how many right ones they mark.

Each page of a born-digital PDF is rendered and read once as an image. A number of the answer is
wrong if the text layer lacks it. Numbers that the model left out are counted apart, since there is
nothing to mark. Formulas, and answers that did not end properly, are passed over.
"""

import argparse
import json
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path

from PIL.Image import Image

from benchmarks.page_requests import load_runtime
from benchmarks.pages import open_file
from benchmarks.tables import table
from lorgnette.core.outputs import CompletionOutput, Logprob
from lorgnette.documents import DEFAULT_MODEL
from lorgnette.documents.elements import Element
from lorgnette.documents.markup import parse_answer
from lorgnette.documents.output.text import render_text
from lorgnette.documents.page_reader import page_request, page_style
from lorgnette.documents.reading.numbers import score_numbers
from lorgnette.documents.reading.prepare import PreparedPage
from lorgnette.documents.reading.reader import Question
from lorgnette.documents.reconcile.unsure import find_unsure_numbers
from lorgnette.documents.sources.loader import PageLoader
from lorgnette.documents.sources.pdf import PdfReader
from lorgnette.documents.sources.text_layer import TextLayer
from lorgnette.documents.transcript import Transcript
from lorgnette.documents.written_numbers import find_numbers

DPI = 144  # at which `convert` renders a page of an ordinary size
THRESHOLDS = (0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)

_runtime = cache(load_runtime)  # A run whose answers are all saved loads no model.


@dataclass(frozen=True)
class ReadPage:
    transcript: Transcript
    layer_numbers: Counter[str]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+", metavar="PDF")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument(
        "--answers", type=Path, metavar="DIR", help="save one model's answers here, and reuse them"
    )
    parser.add_argument(
        "--dpi", type=int, default=DPI, help="blur the pages to a poor scan's resolution"
    )
    args = parser.parse_args(argv)
    if not 1 <= args.dpi <= DPI:
        parser.error(f"--dpi must be from 1 to {DPI}")
    pages = list(_read_pages(args.files, args.model, args.dpi, args.answers))
    counts = {threshold: count(pages, threshold) for threshold in THRESHOLDS}
    total = counts[THRESHOLDS[0]]
    print(
        f"{len(pages)} pages: {total['right']} right numbers, {total['wrong']} wrong, "
        f"and {total['lacking']} of the text layer's lacking.\n"
    )
    rows = [["Probability below", "Wrong ones caught", "Right ones marked", "Pages marked"]]
    for threshold, each in counts.items():
        caught = _share(each["caught"], each["wrong"])
        marked = _share(each["marked"], each["right"])
        rows.append([str(threshold), caught, marked, _share(each["pages"], len(pages))])
    print(table(rows))


def count(pages: Sequence[ReadPage], threshold: float) -> Counter[str]:
    """Where only some copies of a number are wrong, the marked ones are taken to be those."""
    counts: Counter[str] = Counter()
    for page in pages:
        elements = _checkable(page.transcript)
        written = _numbers(" ".join(map(render_text, elements)))
        marked: Counter[str] = Counter()
        for numbers in find_unsure_numbers(elements, page.transcript, threshold):
            marked.update(numbers)
        wrong = written - page.layer_numbers
        counts["wrong"] += wrong.total()
        counts["right"] += (written - wrong).total()
        counts["lacking"] += (page.layer_numbers - written).total()
        counts["caught"] += (marked & wrong).total()
        counts["marked"] += (marked - wrong).total()
        counts["pages"] += bool(marked)
    return counts


def _read_pages(
    files: Sequence[Path], model: str, dpi: int, folder: Path | None
) -> Iterator[ReadPage]:
    with PdfReader() as pdfs:
        loader = PageLoader(pdfs)
        for path in files:
            source = open_file(path, pdfs)
            for number in source.pages:
                name = f"{path.name}:{number}"
                layer = loader.text_layer(source, number)
                if not layer.words:
                    print(f"{name} is left out: it has no text layer.")
                    continue
                saved = None if folder is None else folder / f"{source.digest}-{number}-{dpi}.json"
                if saved is not None and saved.exists():
                    markup, answer = _load(saved)
                else:
                    markup, answer = _ask(model, _blurred(loader.image(source, number), dpi))
                    if saved is not None:
                        _save(saved, markup, answer)
                if answer.finish_reason != "stop":
                    print(f"{name} is left out: its answer ended with {answer.finish_reason}.")
                    continue
                numbers = tuple(score_numbers(answer, len(answer.text)))
                layer_numbers = _numbers(" ".join(word.text for word in layer.words))
                yield ReadPage(Transcript(markup, answer.text, numbers=numbers), layer_numbers)


def _blurred(image: Image, dpi: int) -> Image:
    width = max(1, image.width * dpi // DPI)
    height = max(1, image.height * dpi // DPI)
    return image.resize((width, height)).resize(image.size)


def _ask(model: str, image: Image) -> tuple[str, CompletionOutput]:
    runtime = _runtime(model)
    style = page_style(runtime.frontend)
    is_looping = PreparedPage(image, TextLayer()).loop_detector
    question = Question(image, style.prompt, is_looping=is_looping, wants_logprobs=True)
    (checked,) = runtime.prepare([page_request(runtime.frontend, question)])
    (output,) = runtime.engine.run([checked.build("page")])
    return style.markup, output.outputs[0]


def _save(path: Path, markup: str, answer: CompletionOutput) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"markup": markup, "answer": asdict(answer)}))


def _load(path: Path) -> tuple[str, CompletionOutput]:
    saved = json.loads(path.read_text())
    logprobs = []
    for candidates in saved["answer"].pop("logprobs"):
        logprobs.append({int(token): Logprob(**fields) for token, fields in candidates.items()})
    return saved["markup"], CompletionOutput(**saved["answer"], logprobs=logprobs)


def _checkable(transcript: Transcript) -> list[Element]:
    """A formula's LaTeX is not comparable with the text layer."""
    elements = parse_answer(transcript.raw, transcript.markup)
    return [element for element in elements if element.kind != "formula"]


def _numbers(text: str) -> Counter[str]:
    return Counter(number.text for number in find_numbers(unicodedata.normalize("NFKC", text)))


def _share(part: int, whole: int) -> str:
    return f"{part} ({part / max(1, whole):.1%})"


if __name__ == "__main__":
    main()
