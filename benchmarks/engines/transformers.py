"""transformers in float32, a page at a time, with its KV cache on."""

from time import perf_counter
from typing import Any

import torch
import transformers
from PIL import Image

from benchmarks.job import PROMPT, Answer, Job, Run
from benchmarks.machine import peak_bytes


def run(job: Job) -> Run:
    torch.set_num_threads(job.threads)
    processor_class: Any = (
        transformers.AutoProcessor
    )  # these imports are lazy, and not part of loading
    model_class: Any = transformers.Idefics3ForConditionalGeneration
    start = perf_counter()
    processor = processor_class.from_pretrained(job.model)
    model = model_class.from_pretrained(job.model, dtype=torch.float32).eval()
    loaded = perf_counter()

    marks: dict[str, float] = {}

    def mark(name: str) -> None:
        marks.setdefault(name, perf_counter())

    model.model.connector.register_forward_hook(lambda *_: mark("encoded"))
    model.register_forward_hook(lambda *_: mark("prefilled"))
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": PROMPT}]}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    stages = dict.fromkeys(["encode", "prefill", "decode"], 0.0)
    answers = []
    for path in job.images:
        inputs = processor(text=text, images=[Image.open(path)], return_tensors="pt")
        prompt = inputs["input_ids"][0].tolist()
        limit = job.max_tokens or model.config.text_config.max_position_embeddings - len(prompt)
        marks.clear()
        mark("began")
        output = model.generate(**inputs, do_sample=False, use_cache=True, max_new_tokens=limit)
        stages["encode"] += marks["encoded"] - marks["began"]
        stages["prefill"] += marks["prefilled"] - marks["encoded"]
        stages["decode"] += perf_counter() - marks["prefilled"]
        ids = output[0, len(prompt) :].tolist()
        shown = ids[:-1] if ids[-1] == model.generation_config.eos_token_id else ids
        answers.append(
            Answer(len(prompt), prompt, ids, processor.decode(shown, skip_special_tokens=False))
        )
    description = f"transformers {transformers.__version__}, float32, a page at a time"
    return Run(description, loaded - start, perf_counter() - loaded, stages, peak_bytes(), answers)
