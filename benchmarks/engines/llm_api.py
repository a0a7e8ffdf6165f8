"""Does a job through vLLM's `LLM` class, which every release of lorgnette has too.

This runs in other interpreters, so it imports neither engine.
"""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

from PIL import Image

from benchmarks import dummy_models
from benchmarks.job import PROMPT, SHAPE_PROMPT, TEXT, TEXT_PROMPT_TOKENS, Answer, Job


class Timed(NamedTuple):
    seconds: float
    outputs: list[Any]  # the engine's `RequestOutput` for each request


@contextmanager
def model_folder(job: Job) -> Iterator[str]:
    """Yields what names the job's model to an engine."""
    if not job.dummy:
        yield job.model
        return
    with tempfile.TemporaryDirectory() as scratch:
        yield str(dummy_models.save(job.model, Path(scratch)))


def generate(llm: Any, params_class: type, job: Job) -> Timed:
    """Submits all of the job's requests at once. The time includes reading the images."""
    params = params_class(
        temperature=0,
        max_tokens=job.max_tokens,
        ignore_eos=job.has_fixed_length,
        skip_special_tokens=False,
        # A dummy model writes tokens that its made-up tokenizer lacks.
        detokenize=not job.dummy,
    )
    began = perf_counter()
    if job.is_text:
        outputs = llm.generate([_text_prompt(llm)], params, use_tqdm=False)
    elif job.dummy:
        prompts = [_shape_prompt(job.model, file) for file in job.files]
        outputs = llm.generate(prompts, params, use_tqdm=False)
    else:
        outputs = llm.chat([_conversation(file) for file in job.files], params, use_tqdm=False)
    return Timed(perf_counter() - began, outputs)


def _text_prompt(llm: Any) -> dict[str, Any]:
    token_ids = llm.get_tokenizer().encode(TEXT, add_special_tokens=False)
    return {"prompt_token_ids": token_ids[:TEXT_PROMPT_TOKENS]}


def _shape_prompt(shape: str, file: str) -> dict[str, Any]:
    """The prompt is raw, because the engines would choose different chat templates."""
    return {
        "prompt": dummy_models.placeholder(shape) + SHAPE_PROMPT,
        "multi_modal_data": {"image": _read_image(file)},
    }


def _conversation(file: str) -> list[dict[str, Any]]:
    image = {"type": "image_pil", "image_pil": _read_image(file)}
    return [{"role": "user", "content": [image, {"type": "text", "text": PROMPT}]}]


def _read_image(file: str) -> Image.Image:
    with Image.open(file) as image:
        return image.convert("RGB")


def to_answer(output: Any) -> Answer:
    (completion,) = output.outputs
    if completion.finish_reason not in ("stop", "length"):
        raise SystemExit(f"A request ended with {completion.finish_reason}.")
    return Answer(
        prompt_tokens=len(output.prompt_token_ids),
        prompt_ids=list(output.prompt_token_ids),
        token_ids=list(completion.token_ids),
        text=completion.text,
        cached_tokens=output.num_cached_tokens or 0,
    )
