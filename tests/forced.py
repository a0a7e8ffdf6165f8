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
    """For one batch of (adapter, images): (request, step, token)."""
    chats = [conversation("what?", images) for _, images in asked]
    with patch.object(logging.getLogger("lorgnette.engine.engine"), "warning") as batch_failed:
        outputs = llm.chat(chats, FORCED, use_tqdm=False, lora_request=[lora for lora, _ in asked])
    batch_failed.assert_not_called()  # each request would have run alone, and been right
    assert {output.outputs[0].finish_reason for output in outputs} == {"length"}
    return torch.tensor(
        [[[s[t].logprob for t in sorted(s)] for s in each.outputs[0].logprobs] for each in outputs]
    )


def assert_near(found, expected, tolerance):
    """Each step's error, over the spread of its logprobs. Mistaking one request for another would be far worse."""

    def error(a, b):
        return (a - b).norm(dim=-1) / (b - b.mean(-1, keepdim=True)).norm(dim=-1)

    assert error(found, expected).max() < tolerance
    apart = error(expected[:, None], expected).amax(-1) + torch.eye(len(expected))
    assert apart.min() > min(0.01, 20 * tolerance), "two requests are too alike to prove anything"
