"""A request's `use_beam_search`, on an engine that is in another process."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace

from lorgnette.beam_search import Beams
from lorgnette.core.beam_params import BeamSearchParams
from lorgnette.core.outputs import CompletionOutput, RequestOutput
from lorgnette.core.request import Request
from lorgnette.inputs.frontend import CheckedRequest
from lorgnette.process.runtime import AsyncRuntime
from lorgnette.system.concurrency import merge


async def search_beams(
    runtime: AsyncRuntime, checked: CheckedRequest, request_id: str, length_penalty: float
) -> AsyncGenerator[RequestOutput, None]:
    """Yields one output, whose `n` answers are the best beams."""
    sampling = checked.params
    params = BeamSearchParams(
        beam_width=sampling.n,
        max_tokens=sampling.max_tokens or 1,
        ignore_eos=sampling.ignore_eos,
        length_penalty=length_penalty,
        include_stop_str_in_output=sampling.include_stop_str_in_output,
        skip_special_tokens=sampling.skip_special_tokens,
    )
    async with runtime.built(checked, request_id) as request:
        beams = Beams(checked, request, params)
        (first,) = outputs = await _step(runtime, beams.requests(request_id))
        await _advance(beams, outputs)
        while not beams.finished:
            outputs = await _step(runtime, beams.requests(request_id))
            await _advance(beams, outputs)
    answers = await runtime.run_blocking(beams.answers)
    yield replace(first, outputs=answers)


async def _step(runtime: AsyncRuntime, requests: list[Request]) -> list[RequestOutput]:
    """Returns the next token of each beam, in their order."""
    generators = (runtime.client.generate(request) for request in requests)
    async with aclosing(merge(generators, len(requests))) as outputs:
        by_index = {index: output async for index, output in outputs}
    return [by_index[index] for index in range(len(requests))]


async def _advance(beams: Beams, outputs: list[RequestOutput]) -> None:
    """With many long beams, copying them would hold up the event loop."""
    answers: list[CompletionOutput] = [output.outputs[0] for output in outputs]
    await asyncio.to_thread(beams.advance, answers)
