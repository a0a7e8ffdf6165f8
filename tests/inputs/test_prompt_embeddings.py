"""Embeddings in place of text."""

import pytest
import torch
import transformers

from lorgnette import LLM, EngineArgs, SamplingParams
from lorgnette.core.errors import InputError
from lorgnette.inputs.frontend import Frontend
from lorgnette.inputs.media.scope import RequestScope
from payloads import payload
from tiny import picture, save_lm

PARAMS = SamplingParams(temperature=0, max_tokens=1, logprobs=3)


def logprobs(output):
    return {token: entry.logprob for token, entry in output.outputs[0].logprobs[0].items()}


@pytest.mark.parametrize(
    ("kind", "changes"), [("gemma2", {"head_dim": 32}), ("granite", {"embedding_multiplier": 4.0})]
)
def test_rows_are_scaled_as_transformers_scales_them(tmp_path, kind, changes):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        save_lm(tmp_path, kind, **changes), attn_implementation="eager"
    )
    llm = LLM(tmp_path, dtype="float32", max_num_batched_tokens=16)
    # The prompts have the same stand-in tokens, so the prefix cache must tell them by their rows.
    for rows in torch.randn(2, 40, 96, generator=torch.Generator().manual_seed(0)) * 0.1:
        with torch.no_grad():
            expected = model(inputs_embeds=rows[None]).logits[0, -1].log_softmax(0)
        (output,) = llm.generate({"prompt_embeds": rows}, PARAMS)
        found = logprobs(output)
        assert found == pytest.approx({token: expected[token].item() for token in found}, abs=1e-3)


def test_in_a_chat_the_rows_of_a_text_equal_that_text(tiny_vlm):
    llm = LLM(tiny_vlm, dtype="float32")
    table = transformers.AutoModelForImageTextToText.from_pretrained(
        tiny_vlm
    ).get_input_embeddings()
    image = {"type": "image_pil", "image_pil": picture(60, 40)}

    def as_rows(text):
        rows = table(torch.tensor(llm.get_tokenizer().encode(text)))
        return {"type": "prompt_embeds", "data": payload(rows.detach())}

    def ask(*content):
        (output,) = llm.chat([{"role": "user", "content": list(content)}], PARAMS)
        return len(output.prompt_token_ids), logprobs(output)

    length, expected = ask("Look", image, "Say ", "what")
    assert ask(as_rows("Look"), image, "Say ", as_rows("what")) == (
        length,
        pytest.approx(expected, abs=1e-4),
    )
    with pytest.raises(InputError, match="not compatible"):
        llm.generate({"prompt_embeds": torch.ones(1, 96)}, SamplingParams(prompt_logprobs=0))
    with pytest.raises(InputError, match="must write each part"):
        llm.chat([{"role": "user", "content": [as_rows("a")]}], chat_template="{{ 1 }}")


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (None, "dense tensor"),
        (torch.ones(2, 95), r"shape \(tokens, 96\)"),
        (torch.ones(0, 96), "shape"),
        (torch.ones(2, 96, dtype=torch.int32), "floats"),
        (torch.full((2, 96), torch.nan), "NaN"),
        (torch.ones(1025, 96), "maximum context length"),
        (payload(torch.ones(1, 96).expand(1000, 96)), "contiguous"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_mistakes(tiny_lm, given, words):
    frontend = Frontend(EngineArgs(tiny_lm, enable_prompt_embeds=True), untrusted=True)
    content = [{"type": "prompt_embeds", "data": given}]
    with pytest.raises(InputError, match=words):
        frontend.plan_own_chat([{"role": "user", "content": content}])


def test_a_server_must_enable_them(tiny_lm):
    frontend = Frontend(EngineArgs(tiny_lm), untrusted=True)
    with pytest.raises(InputError, match="--enable-prompt-embeds"):
        frontend.plan_raw({"prompt_embeds": payload(torch.ones(1, 96))}, {}, RequestScope())
