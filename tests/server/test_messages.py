"""What a client is told of an error."""

import asyncio

import pytest

from lorgnette.core.errors import EngineError, InputError
from lorgnette.core.outputs import RequestOutput
from lorgnette.inputs.frontend import numbered_errors
from lorgnette.process.client import _OutputCollector
from lorgnette.server.service import replace_paths
from serving import DEADLINE


@pytest.mark.parametrize(
    ("path", "message", "expected"),
    [
        ("/model", "/model reads text only.", "ocr reads text only."),
        ("/model", "Correct /model/config.json.", "Correct ocr/config.json."),
        ("/model/", "Correct '/model/config.json'.", "Correct 'ocr/config.json'."),
        ("/model", "See /v1/models or /models.", "See /v1/models or /models."),
        ("model", "The model failed.", "The model failed."),
    ],
)
def test_only_whole_paths_are_replaced(path, message, expected):
    assert replace_paths(message, {path: "ocr"}) == expected


def test_an_error_keeps_its_field_when_its_prompt_is_numbered():
    with pytest.raises(InputError, match=r"^Prompt 2: Bad") as caught, numbered_errors(1, 3):
        raise InputError("Bad.", "stop")
    assert caught.value.param == "stop"


def test_a_late_delta_does_not_hide_that_the_engine_has_ended():
    async def main():
        collector = _OutputCollector()
        collector.put(EngineError("The engine has been shut down."))
        collector.put(RequestOutput("a", None, [], None, [], finished=False))
        await asyncio.sleep(0)  # Both arrive before the reader looks.
        await asyncio.wait_for(collector.get(), DEADLINE)

    with pytest.raises(EngineError, match="shut down"):
        asyncio.run(main())
