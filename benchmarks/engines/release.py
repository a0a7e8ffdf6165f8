"""Whichever release of lorgnette the interpreter has, through the released API alone.

The variant "release-text" decodes one text request in place of the pages.
"""

from time import perf_counter

import torch

from benchmarks.engines import llm_api
from benchmarks.job import STAGES, Job, Run
from benchmarks.machine import peak_bytes
from lorgnette import LLM, SamplingParams, __version__

# These are the settings with which `convert` starts its engine.
_OPTIONS = {"max_num_seqs": 12, "enable_prefix_caching": False, "mm_processor_cache_gb": 0.03}


def run(job: Job) -> Run:
    torch.set_num_threads(job.threads)
    with llm_api.model_folder(job) as model:
        began = perf_counter()
        llm = LLM(
            model,
            device="cpu",
            load_format="dummy" if job.dummy else "auto",
            speculation=not job.has_fixed_length,
            **_OPTIONS,
        )
        load_seconds = perf_counter() - began
        seconds, outputs = llm_api.generate(llm, SamplingParams, job)

    metrics = {metric.name.removeprefix("vllm:"): metric.value for metric in llm.get_metrics()}
    stages = {stage: metrics[f"{stage}_seconds"] for stage in STAGES}
    if job.is_text:
        seconds = stages["decode"]
        stages = {"decode": seconds}
    answers = [llm_api.to_answer(output) for output in outputs]
    return Run(
        description=f"lorgnette {__version__} at {job.level or 'its best level'}",
        load_seconds=load_seconds,
        seconds=seconds,
        stages=stages,
        peak_bytes=peak_bytes(),
        answers=answers,
        passes=answers,
        counts=metrics,
    )
