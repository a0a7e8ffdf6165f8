"""What the Python API answers, which the server must equal."""

import pytest

from lorgnette import LLM, LoRARequest, SamplingParams
from server.clients import GREEDY, LOOK
from serving import NAME, make_adapters


@pytest.fixture(scope="module")
def adapters(tiny_vlm, tmp_path_factory):
    return make_adapters(tiny_vlm, tmp_path_factory.mktemp("adapters"), 2)


@pytest.fixture(scope="module")
def llm(tiny_vlm):
    return LLM(tiny_vlm)


@pytest.fixture(scope="module")
def loras(adapters):
    """By the name that a server gives each model."""
    return {
        NAME: None,
        "a": LoRARequest("a", 1, str(adapters[0])),
        "b": LoRARequest("b", 2, str(adapters[1])),
    }


@pytest.fixture(scope="module")
def answers(llm, loras):
    """Each model's answer to LOOK."""
    outputs = llm.chat([LOOK] * 3, SamplingParams(**GREEDY), lora_request=list(loras.values()))
    texts = [output.outputs[0].text for output in outputs]
    assert len(set(texts)) == 3
    return dict(zip(loras, texts, strict=True))
