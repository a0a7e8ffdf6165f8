"""What a completion repeats of a prompt whose tokenizer adds a BOS."""

from functools import partial

import pytest
from tokenizers import processors

from lorgnette import CompletionOutput, EngineArgs, RequestOutput, SamplingParams
from lorgnette.inputs.frontend import Frontend
from lorgnette.inputs.media.scope import RequestScope
from lorgnette.inputs.raw_request import RawRequest
from lorgnette.server.choices import CompletionChoiceWriter
from lorgnette.server.planning import plan_truncated
from lorgnette.server.protocol import CompletionBody
from lorgnette.server.settings import Settings
from tiny import make_tokenizer, save_lm

BOS = "<|turn|>"


@pytest.fixture(scope="module")
def frontend(tmp_path_factory):
    folder = save_lm(tmp_path_factory.mktemp("model"))
    tokenizer = make_tokenizer()
    special = [(BOS, tokenizer.convert_tokens_to_ids(BOS))]
    backend = tokenizer.backend_tokenizer
    backend.post_processor = processors.TemplateProcessing(f"{BOS} $A", special_tokens=special)
    backend.save(str(folder / "tokenizer.json"))
    return Frontend(EngineArgs(folder))


@pytest.mark.parametrize(
    ("length", "side", "tokens"),
    [
        (9, None, ["", "a", "b", "c"]),
        (3, None, ["", "b", "c"]),
        (1, None, [""]),
        (2, "left", ["b", "c"]),
        (2, "right", ["", "a"]),
    ],
)
def test_tokens_and_offsets_add_up_to_the_text(frontend, length, side, tokens):
    plan = partial(frontend.plan_raw, "abc", {}, RequestScope())
    raw = RawRequest(partial(plan_truncated, plan, length, side), SamplingParams())
    (request,) = frontend.prepare([raw], max_model_len=100)
    prompt = request.prompt
    output = RequestOutput("", prompt.text, prompt.token_ids, [None] * len(tokens), [], True)
    body = CompletionBody(prompt="abc", echo=True, logprobs=0)
    writer = CompletionChoiceWriter(body, [request], Settings())
    (choice,) = writer.choices(0, output, CompletionOutput(0, "", []), is_first=True)
    assert choice["text"] == "".join(tokens)
    assert choice["logprobs"]["tokens"] == tokens
    offsets = [len("".join(tokens[:index])) for index in range(len(tokens))]
    assert choice["logprobs"]["text_offset"] == offsets
