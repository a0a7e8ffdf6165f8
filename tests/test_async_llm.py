"""`AsyncLLMEngine`, held to the answers of `LLM` on tiny random models."""

import asyncio
from contextlib import aclosing

import psutil
import pytest

from lorgnette import LLM, AsyncEngineArgs, AsyncLLMEngine, SamplingParams
from lorgnette.core.errors import EngineError
from lorgnette.lora.request import LoRARequest
from lorgnette.sampling_params import RequestOutputKind
from serving import DEADLINE, alive, ask, make_adapters, until
from tiny import picture

PROMPT = {"prompt": "<image>Read it.", "multi_modal_data": {"image": picture(90, 70)}}
GREEDY = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
LONG = SamplingParams(n=2, max_tokens=1000, ignore_eos=True)


@pytest.fixture(scope="module")
def engine(tiny_vlm):
    engine = AsyncLLMEngine.from_engine_args(AsyncEngineArgs(model=tiny_vlm))
    yield engine
    engine.shutdown()


@pytest.fixture(scope="module")
def llm(tiny_vlm):
    return LLM(tiny_vlm)


def run(*coroutines):
    async def together():
        return await asyncio.wait_for(asyncio.gather(*coroutines), DEADLINE)

    return asyncio.run(together())


async def collect(outputs):
    return [output async for output in outputs]


def written_once_idle(engine):
    """Waits until every request has ended, and returns the number of tokens generated so far."""
    client = engine._runtime.client

    def is_idle():
        metrics = client.latest_update.metrics
        return metrics["requests_started"] == metrics["requests_ended"]

    until(is_idle)
    return client.latest_update.metrics["generation_tokens"]


def choices_in(outputs, index):
    return [choice for output in outputs for choice in output.outputs if choice.index == index]


def test_generate_and_chat_equal_the_python_api_for_base_and_adapters(
    engine, llm, tiny_vlm, tmp_path
):
    loras = [None]
    for folder in make_adapters(tiny_vlm, tmp_path, 2):
        loras.append(LoRARequest(folder.name, 1, str(folder)))
    messages = ask("Hello", picture(70, 90))
    expected = llm.generate([PROMPT] * 3, GREEDY, lora_request=loras)
    expected += llm.chat([messages] * 3, GREEDY, lora_request=loras)
    assert len({output.outputs[0].text for output in expected}) == 6

    streams = [engine.generate(PROMPT, GREEDY, "same", lora_request=lora) for lora in loras]
    streams += [engine.chat(messages, GREEDY, "same", lora_request=lora) for lora in loras]
    for outputs, wanted in zip(run(*map(collect, streams)), expected, strict=True):
        last = outputs[-1]
        assert last.request_id == "same"
        assert last.finished
        for name in ("outputs", "prompt", "prompt_token_ids", "lora_request"):
            assert getattr(last, name) == getattr(wanted, name)


def test_output_kinds(engine, llm):
    options = {"n": 2, "seed": 1, "max_tokens": 100, "ignore_eos": True, "logprobs": 1}
    expected = llm.generate("Hi", SamplingParams(**options))[0].outputs

    def outputs_of(kind):
        return collect(engine.generate("Hi", SamplingParams(**options, output_kind=kind), "a"))

    cumulative, deltas, (final,) = run(
        outputs_of(RequestOutputKind.CUMULATIVE),
        outputs_of(RequestOutputKind.DELTA),
        outputs_of(RequestOutputKind.FINAL_ONLY),
    )
    assert cumulative[-1].outputs == expected
    assert final.outputs == expected
    for *earlier, last in (cumulative, deltas):
        assert earlier
        assert not any(output.finished for output in earlier)
        assert last.finished
    for wanted in expected:
        for choice in choices_in(cumulative, wanted.index):
            assert wanted.text.startswith(choice.text)
        assert "".join(choice.text for choice in choices_in(deltas, wanted.index)) == wanted.text


def test_abort_stops_the_work_of_a_caller_who_is_not_reading_and_spares_others(engine):
    async def aborted():
        outputs = engine.generate("Hi", LONG, "long")
        await anext(outputs)
        await engine.abort("long")
        await asyncio.to_thread(written_once_idle, engine)
        return (await collect(outputs))[-1]

    last, other = run(aborted(), collect(engine.generate("Hi", GREEDY, "lon")))
    assert last.finished
    assert [choice.finish_reason for choice in last.outputs] == ["abort", "abort"]
    assert [choice.finish_reason for choice in other[-1].outputs] == ["length"]


def test_what_a_slow_reader_has_not_taken_comes_as_one_output(engine, llm):
    params = SamplingParams(seed=1, max_tokens=600, ignore_eos=True)
    (expected,) = llm.generate("Hi", params)[0].outputs
    params.output_kind = RequestOutputKind.DELTA

    async def read_slowly():
        outputs = engine.generate("Hi", params, "slow")
        first = await anext(outputs)
        await asyncio.wait(engine._request_ids)
        return [first, *await collect(outputs)]

    ((first, rest),) = run(read_slowly())
    assert first.outputs[0].token_ids + rest.outputs[0].token_ids == expected.token_ids


def test_leaving_early_aborts(engine):
    async def leave():
        await collect(engine.generate("Hi", GREEDY, "first"))
        before = written_once_idle(engine)
        async with aclosing(engine.generate("Hi", LONG, "long")) as outputs:
            await anext(outputs)
        return written_once_idle(engine) - before

    (written,) = run(leave())
    assert 0 < written < LONG.n * LONG.max_tokens


def test_a_bad_request_fails_alone(engine, tmp_path):
    async def refused(message, *arguments, **options):
        with pytest.raises(ValueError, match=message):
            await collect(engine.generate(*arguments, "bad", **options))

    *_, good = run(
        refused("prompt_token_ids", [10**6], GREEDY),
        refused("SamplingParams", "Hi", {}),
        refused("priority", "Hi", GREEDY, priority=1),
        refused("adapter_config", "Hi", GREEDY, lora_request=LoRARequest("a", 1, str(tmp_path))),
        collect(engine.generate("Hi", GREEDY, "good")),
    )
    assert good[-1].outputs[0].finish_reason == "length"


def test_shutdown_fails_waiters_and_leaves_no_child(tiny_lm):
    before = set(psutil.Process().children(recursive=True))
    engine = AsyncLLMEngine(AsyncEngineArgs(tiny_lm))
    children = set(psutil.Process().children(recursive=True)) - before

    async def interrupted():
        outputs = engine.generate("Hi", LONG, "long")
        await anext(outputs)
        engine.shutdown()
        for waiting in (collect(outputs), engine.check_health()):
            with pytest.raises(EngineError, match="shut down"):
                await waiting

    run(interrupted())
    assert children
    assert engine.errored
    assert not alive(children)
