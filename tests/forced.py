"""Compares engines that may round differently, on answers that are forced to stay the same."""

import logging
from unittest.mock import patch

import torch

from lorgnette import LLM, SamplingParams
from oracle import conversation

FORCED = SamplingParams(temperature=0, max_tokens=3, allowed_token_ids=[70], logprobs=-1)


def start(model, **options):
    return LLM(model, **{"max_logprobs": -1, "kv_cache_memory_bytes": 32 << 20} | options)


def logprobs(llm, asked):
    """Runs pairs of an adapter and images as one batch. The result is (request, step, token)."""
    chats = [conversation("what?", images) for _, images in asked]
    loras = [lora for lora, _ in asked]
    with patch.object(logging.getLogger("lorgnette.engine.engine"), "warning") as batch_failed:
        outputs = llm.chat(chats, FORCED, use_tqdm=False, lora_request=loras)
    # After a failed batch the engine runs each request alone, which would hide the fault.
    batch_failed.assert_not_called()
    assert {output.outputs[0].finish_reason for output in outputs} == {"length"}
    return torch.tensor([_by_step_and_token(output.outputs[0]) for output in outputs])


def _by_step_and_token(completion):
    return [[step[token].logprob for token in sorted(step)] for step in completion.logprobs]


def assert_near(actual, expected, tolerance):
    """Bounds each step's error, and checks that mistaking two requests would be far worse."""
    assert _relative_error(actual, expected).max() < tolerance
    between_requests = _relative_error(expected[:, None], expected).amax(-1)
    between_requests.fill_diagonal_(1)
    assert between_requests.min() > min(0.01, 20 * tolerance), (
        "two requests are too alike to prove anything"
    )


def _relative_error(actual, expected):
    """Each step's error, divided by the spread of its expected logprobs."""
    spread = (expected - expected.mean(-1, keepdim=True)).norm(dim=-1)
    return (actual - expected).norm(dim=-1) / spread
