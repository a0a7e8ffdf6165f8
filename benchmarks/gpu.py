"""Runs the CUDA tests on a GPU, and then times LightOnOCR's shape there with random weights.

It ends within ten minutes, and needs no network, no installed lorgnette and no C++ extension.
"""

import argparse
import faulthandler
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, NamedTuple

# The functions import all else, so that `main` can name what a bare machine lacks.
if TYPE_CHECKING:
    from lorgnette import LLM

ROOT = Path(__file__).parents[1]
MODEL = "LightOnOCR-1B"
PUBLISHED_PAGES_A_SECOND = 5.71  # by its authors, with vLLM on one H100

TOTAL_SECONDS = 570
TEST_SECONDS = 330
# Each round has this many times the pages of the last, and so takes at most as many times as long.
_GROWTH = 4
_MAX_TEST_PROCESSES = 4

# These are the names to import. Serving, PDFs and grammars need more, but none of them runs here.
_ENGINE_MODULES = [
    "torch",
    "triton",
    "httpcore",
    "huggingface_hub",
    "jinja2",
    "numpy",
    "PIL",
    "rich",
    "safetensors",
    "tokenizers",
]
_TEST_MODULES = ["pytest", "transformers", "peft"]
# These two files of tests/cuda hide the GPU from their programs.
_TESTS_WITHOUT_A_GPU = ["tests/cuda/test_compile.py", "tests/cuda/test_without.py"]


class Round(NamedTuple):
    pages: int
    prompt_tokens: int  # of one page
    seconds: float


def parse_args(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument(
        "--tests", nargs="*", default=["tests/cuda"], metavar="PATH", help="alone, it runs none"
    )
    parser.add_argument("--pages", type=int, default=256, help="of the largest round; 0 times none")
    parser.add_argument("--tokens", type=int, default=1000, help="of each page's answer")
    parser.add_argument(
        "--size", nargs=2, type=int, default=(1190, 1540), metavar=("WIDTH", "HEIGHT")
    )
    args = parser.parse_args(argv)
    if args.pages < 0 or args.tokens < 1 or min(args.size) < 1:
        parser.error("--tokens and --size must be at least 1, and --pages at least 0")
    return args


def check_machine(*, with_tests: bool) -> None:
    """Exits with the remedy, unless the kernels can run on a real GPU."""
    needed = _ENGINE_MODULES + _TEST_MODULES if with_tests else _ENGINE_MODULES
    missing = [name for name in needed if find_spec(name) is None]
    if missing:
        sys.exit(f"{sys.executable} cannot import {', '.join(missing)}. Install what is missing.")

    import torch

    from lorgnette.ops.cuda import dot

    if not torch.cuda.is_available():
        sys.exit("torch sees no GPU. Run this on a machine with one, and a CUDA build of torch.")
    if dot.INTERPRETED:
        sys.exit("TRITON_INTERPRET would run the kernels on the CPU. Unset it.")


def pytest_command(paths: Sequence[str]) -> list[str]:
    command = [sys.executable, "-m", "pytest", "--require-gpu", "-q", "-m", "", *paths]
    command += [f"--ignore={path}" for path in _TESTS_WITHOUT_A_GPU]
    if find_spec("xdist") is not None:
        # Most of the time goes into compiling kernels, which takes one core in each process.
        command += ["-n", str(min(_MAX_TEST_PROCESSES, os.cpu_count() or 1))]
    return command


def run_tests(command: Sequence[str], seconds: float) -> str:
    """Returns "passed", or else what happened."""
    paths = [str(ROOT / "src"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "HF_HUB_OFFLINE": "1"}
    # In a session of their own, pytest's workers can be ended with it, and so free the GPU.
    with subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True) as process:
        try:
            status = process.wait(seconds)
        except subprocess.TimeoutExpired:
            return f"were stopped after {seconds:g} s"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    return "passed" if status == 0 else "failed"


def time_round(llm: "LLM", pages: int, size: tuple[int, int], tokens: int) -> Round:
    """Times pages from their pixels to their text. They are noise, and no two are alike."""
    import numpy as np

    from lorgnette import SamplingParams

    width, height = size
    noise = np.random.default_rng(pages).integers(0, 256, (height + pages, width, 3), np.uint8)
    chats = []
    for first_row in range(pages):
        image = {"type": "image_pil", "image_pil": noise[first_row : first_row + height]}
        chats.append([{"role": "user", "content": [image]}])
    params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)

    began = monotonic()
    outputs = llm.chat(chats, params, use_tqdm=False)
    seconds = monotonic() - began
    for output in outputs:
        if len(output.outputs[0].token_ids) != tokens:
            sys.exit(f"A page ended early, with finish_reason={output.outputs[0].finish_reason}.")
    return Round(pages, len(outputs[0].prompt_token_ids), seconds)


def time_rounds(llm: "LLM", args: argparse.Namespace, deadline: float) -> Iterator[Round]:
    """Yields ever larger rounds, up to `args.pages`, while the next can end by the deadline."""
    # This compiles the kernels for images and prompts, which no round should have to do.
    time_round(llm, min(args.pages, _GROWTH), args.size, min(args.tokens, 2))
    pages = 1
    while True:
        result = time_round(llm, pages, args.size, args.tokens)
        yield result
        if pages == args.pages or monotonic() + _GROWTH * result.seconds > deadline:
            return
        pages = min(_GROWTH * pages, args.pages)


def run_benchmark(args: argparse.Namespace, deadline: float) -> None:
    import torch

    from benchmarks import dummy_models
    from lorgnette import LLM

    with tempfile.TemporaryDirectory() as scratch:
        # Random weights repeat themselves, which drafts would find too easy. The caches are off
        # because real pages would not hit them either.
        llm = LLM(
            dummy_models.save(MODEL, Path(scratch)),
            load_format="dummy",
            device="cuda",
            speculation=False,
            enable_prefix_caching=False,
            mm_processor_cache_gb=0,
        )
        width, height = args.size
        print(f"\n{MODEL}'s shape on {torch.cuda.get_device_name(0)}, with random weights.")
        print(f"A page has {width} by {height} pixels, and an answer of {args.tokens} tokens.\n")
        print("| Pages | Prompt tokens a page | Seconds | Pages a second |\n|---|---|---|---|")
        for result in time_rounds(llm, args, deadline):
            rate = result.pages / result.seconds
            cells = f"{result.pages} | {result.prompt_tokens} | {result.seconds:.1f} | {rate:.2f}"
            print(f"| {cells} |", flush=True)
    print(
        f"\n{rate:.2f} pages a second, which is {rate / PUBLISHED_PAGES_A_SECOND:.2f} times the "
        f"{PUBLISHED_PAGES_A_SECOND} that its authors published for an H100, on real pages."
    )


@contextmanager
def _exiting_at(deadline: float) -> Iterator[None]:
    """Ends the process at the deadline, with a traceback. This works even if a kernel hangs."""
    faulthandler.dump_traceback_later(deadline - monotonic(), exit=True, file=sys.__stderr__)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


def main(argv: Sequence[str] | None = None) -> int:
    deadline = monotonic() + TOTAL_SECONDS
    args = parse_args(argv)
    if str(ROOT / "src") not in sys.path:
        sys.path.insert(0, str(ROOT / "src"))
    check_machine(with_tests=bool(args.tests))

    verdict = "were left out"
    if args.tests:
        verdict = run_tests(pytest_command(args.tests), TEST_SECONDS)
    print(f"The CUDA tests {verdict}.", flush=True)
    if args.pages:
        with _exiting_at(deadline):
            run_benchmark(args, deadline)
    return 1 if args.tests and verdict != "passed" else 0


if __name__ == "__main__":
    sys.exit(main())
