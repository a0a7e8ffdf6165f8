"""transformers in float32, a page at a time, with its KV cache on."""

from time import perf_counter

import torch
import transformers
from PIL import Image

# transformers imports a class only when it is first named, which must not count as loading.
from transformers import AutoProcessor, Idefics3ForConditionalGeneration

from benchmarks.job import PROMPT, STAGES, Answer, Job, Run
from benchmarks.machine import peak_bytes

_MESSAGES = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": PROMPT}]}]


def run(job: Job) -> Run:
    torch.set_num_threads(job.threads)
    began = perf_counter()
    processor = AutoProcessor.from_pretrained(job.model)
    model = Idefics3ForConditionalGeneration.from_pretrained(job.model, dtype=torch.float32).eval()
    loaded = perf_counter()

    # A page's encoding ends when the connector first returns, and its prefill when the model does.
    connector_returns = []
    model_returns = []
    model.model.connector.register_forward_hook(lambda *_: connector_returns.append(perf_counter()))
    model.register_forward_hook(lambda *_: model_returns.append(perf_counter()))

    prompt = processor.apply_chat_template(_MESSAGES, add_generation_prompt=True)
    context = model.config.text_config.max_position_embeddings
    stages = dict.fromkeys(STAGES, 0.0)
    answers = []
    for file in job.files:
        inputs = processor(text=prompt, images=[Image.open(file)], return_tensors="pt")
        prompt_ids = inputs["input_ids"][0].tolist()
        max_tokens = job.max_tokens or context - len(prompt_ids)
        connector_returns.clear()
        model_returns.clear()
        page_began = perf_counter()
        output = model.generate(
            **inputs, do_sample=False, use_cache=True, max_new_tokens=max_tokens
        )
        stages["encode"] += connector_returns[0] - page_began
        stages["prefill"] += model_returns[0] - connector_returns[0]
        stages["decode"] += perf_counter() - model_returns[0]

        token_ids = output[0, len(prompt_ids) :].tolist()
        text_ids = token_ids
        if token_ids[-1] == model.generation_config.eos_token_id:
            text_ids = token_ids[:-1]
        text = processor.decode(text_ids, skip_special_tokens=False)
        answers.append(Answer(len(prompt_ids), prompt_ids, token_ids, text))

    return Run(
        description=f"transformers {transformers.__version__}, float32, a page at a time",
        load_seconds=loaded - began,
        seconds=perf_counter() - loaded,
        stages=stages,
        peak_bytes=peak_bytes(),
        answers=answers,
    )
