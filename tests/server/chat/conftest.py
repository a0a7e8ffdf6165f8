"""One server with parsers for tool calls and reasoning, whose markers are special tokens."""

import pytest
import transformers

from serving import Server, limit_flags
from tiny import save_vlm

MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    return save_vlm(tmp_path_factory.mktemp("thinker"), more_special=MARKERS)


@pytest.fixture(scope="package")
def server(model):
    flags = ["--enable-auto-tool-choice", "--tool-call-parser=hermes", "--reasoning-parser=qwen3"]
    flags += ["--trust-request-chat-template", *limit_flags(file_pages=3, tools=2)]
    flags += ["--reasoning-effort-map.minimal=none", "--max-tokenize-tokens=900"]
    flags += ["--no-trust-request-mm-kwargs"]
    with Server(model, *flags, key="secret") as server:
        yield server
        server.settle()


@pytest.fixture(scope="package")
def bias(model):
    """Turns biases by token into a logit_bias, which steers a model with random weights."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)

    def logit_bias(biases):
        return {str(tokenizer.convert_tokens_to_ids(token)): size for token, size in biases.items()}

    return logit_bias
