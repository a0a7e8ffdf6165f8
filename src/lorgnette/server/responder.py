"""Runs the prompts of one chat or completion request, and responds whole or as a stream."""

import time
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial

from fastapi import Response

from lorgnette.core.outputs import NO_TOKEN_ALLOWED, CompletionOutput, RequestOutput
from lorgnette.core.prompt import BLOCK_SIZE
from lorgnette.inputs.frontend import CheckedRequest
from lorgnette.server.beams import search_beams
from lorgnette.server.choices import ChoiceWriter, LogprobRow
from lorgnette.server.context import RequestContext
from lorgnette.server.errors import HttpError
from lorgnette.server.protocol import CompletionBody, StreamOptions
from lorgnette.server.responses import EventStreamResponse, Json, JsonResponse
from lorgnette.server.service import Service
from lorgnette.server.timings import AnswerTimings
from lorgnette.system.concurrency import merge

# vLLM always sends these, so its clients may read them without looking.
_NULL_FIELDS = ("service_tier", "system_fingerprint", "kv_transfer_params")


class Responder:
    """`requests` has one item for each prompt. They share `n` and the counts of logprobs."""

    def __init__(
        self, context: RequestContext, writer: ChoiceWriter, requests: list[CheckedRequest]
    ) -> None:
        self._context = context
        self._service = context.service
        self._writer = writer
        self._body = writer.body
        self._requests = requests
        self._params = requests[0].params
        self._id = (
            f"{writer.id_prefix}-{self._body.request_id or context.request_id or uuid.uuid4().hex}"
        )
        self._created = int(time.time())
        self._prompt_tokens = sum(len(request.prompt.token_ids) for request in requests)
        self._completion_tokens = 0
        self._cached_tokens: dict[int, int] = {}  # by prompt
        self._prompt_logprobs: dict[int, list[LogprobRow | None] | None] = {}  # by prompt
        self._timings = AnswerTimings()

    async def respond(self) -> Response:
        if self._body.stream:
            return EventStreamResponse(self._chunks(), self._service.error_event)
        async with aclosing(self._outputs()) as outputs:
            finished = {prompt_index: output async for prompt_index, output in outputs}
        if self._params.num_logprobs is not None or self._describes_prompt():
            # Such a response is large, and writing it would hold up the event loop.
            return await self._context.run_blocking(partial(self._whole_response, finished))
        return self._whole_response(finished)

    def _whole_response(self, outputs: dict[int, RequestOutput]) -> Response:
        choices = []
        for prompt_index, output in sorted(outputs.items()):
            for answer in output.outputs:
                index = self._choice_index(prompt_index, answer)
                choices += self._writer.choices(index, output, answer, is_first=True)
        response = self._envelope(choices)
        response["usage"] = self._usage()
        if self._reports_timings():
            response["metrics"] = self._timings.to_json()
        response |= dict.fromkeys(_NULL_FIELDS)
        response |= self._writer.top_level_fields(outputs[0])
        return JsonResponse(response, headers=self._context.load_report_headers())

    async def _chunks(self) -> AsyncGenerator[Json, None]:
        options = self._body.stream_options or StreamOptions()
        is_forced = self._service.settings.enable_force_include_usage
        include_usage = is_forced or options.include_usage
        is_continuous = options.continuous_usage_stats and options.include_usage is not False
        async with aclosing(self._choice_chunks()) as chunks:
            async for chunk in chunks:
                if is_forced or is_continuous:
                    chunk["usage"] = self._usage()
                elif include_usage:
                    chunk["usage"] = None
                yield chunk
        if include_usage:
            yield self._usage_chunk()

    def _usage_chunk(self) -> Json:
        chunk = self._envelope([]) | {"usage": self._usage()}
        if self._reports_timings():
            timings = self._timings.to_json()
            chunk["metrics"] = {name: value for name, value in timings.items() if value is not None}
        return chunk

    def _reports_timings(self) -> bool:
        """The times of several answers would belong to none of them."""
        has_one_answer = len(self._requests) == 1 and self._params.n == 1
        return has_one_answer and self._service.settings.enable_per_request_metrics

    async def _choice_chunks(self) -> AsyncGenerator[Json, None]:
        started: set[int] = set()  # the indices of the choices that have had a chunk
        async with aclosing(self._outputs()) as outputs:
            async for prompt_index, output in outputs:
                for answer in output.outputs:
                    index = self._choice_index(prompt_index, answer)
                    is_first = index not in started
                    for choice in await self._choices(index, output, answer, is_first=is_first):
                        if _has_content(choice):
                            self._timings.note_content()
                        chunk = self._envelope([choice])
                        if not started:
                            chunk |= self._writer.top_level_fields(output)
                        started.add(index)
                        yield chunk

    async def _choices(
        self, index: int, output: RequestOutput, answer: CompletionOutput, *, is_first: bool
    ) -> list[Json]:
        write = partial(self._writer.choices, index, output, answer, is_first=is_first)
        if is_first and self._describes_prompt():
            # This chunk is as long as the prompt, where all others have only a few tokens.
            return await self._context.run_blocking(write)
        return write()

    async def _outputs(self) -> AsyncGenerator[tuple[int, RequestOutput], None]:
        """Yields each delta as it comes, with the index of its prompt."""
        generators = map(self._deltas, self._requests)
        # At most a batch runs at once, so that other clients get a turn among a thousand prompts.
        at_once = min(len(self._requests), self._service.args.max_num_seqs)
        async with aclosing(merge(generators, at_once)) as outputs:
            async for prompt_index, output in outputs:
                check_not_failed(output)
                self._adjust(prompt_index, output)
                self._timings.observe(output)
                self._completion_tokens += sum(len(answer.token_ids) for answer in output.outputs)
                self._cached_tokens[prompt_index] = output.num_cached_tokens
                yield prompt_index, output

    def _deltas(self, request: CheckedRequest) -> AsyncGenerator[RequestOutput, None]:
        if not self._body.use_beam_search:
            return self._context.generate(request, self._id, streaming=bool(self._body.stream))
        length_penalty = 1.0 if self._body.length_penalty is None else self._body.length_penalty
        outputs = search_beams(self._service.runtime, request, self._id, length_penalty)
        return self._context.tracked(request, outputs)

    def _adjust(self, prompt_index: int, output: RequestOutput) -> None:
        """Changes a delta from what the engine gives to what the writer needs."""
        # Only a prompt's first delta has its logprobs, but a choice may start in a later one.
        self._prompt_logprobs.setdefault(prompt_index, output.prompt_logprobs)
        output.prompt_logprobs = self._prompt_logprobs[prompt_index]
        if isinstance(self._body, CompletionBody) and self._body.echo_only:
            output.outputs = list(map(_emptied, output.outputs))

    def _describes_prompt(self) -> bool:
        body = self._body
        return bool(body.echo or body.return_token_ids or body.prompt_logprobs is not None)

    def _choice_index(self, prompt_index: int, answer: CompletionOutput) -> int:
        return prompt_index * self._params.n + answer.index

    def _envelope(self, choices: list[Json]) -> Json:
        writer = self._writer
        return {
            "id": self._id,
            "object": writer.chunk_object if self._body.stream else writer.response_object,
            "created": self._created,
            "model": self._body.model or self._service.model_name,
            "choices": choices,
        }

    def _usage(self) -> Json:
        usage: Json = {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": None,
        }
        if self._service.settings.enable_prompt_tokens_details:
            usage["prompt_tokens_details"] = {
                "cached_tokens": sum(self._cached_tokens.values()),
                "created_cache_tokens": sum(
                    newly_cached_tokens(self._service, self._requests[index], cached)
                    for index, cached in self._cached_tokens.items()
                ),
            }
        reasoning_tokens = self._writer.reasoning_tokens()
        if reasoning_tokens is not None:
            usage["completion_tokens_details"] = {"reasoning_tokens": reasoning_tokens}
        return usage


def check_not_failed(output: RequestOutput) -> None:
    for answer in output.outputs:
        if answer.finish_reason == "error" and answer.stop_reason == NO_TOKEN_ALLOWED:
            raise HttpError(
                400,
                "The answer reached a point at which its form, allowed_token_ids and bad_words "
                "let no token follow. Allow more, or simplify the form.",
            )
    if any(answer.finish_reason in ("error", "abort") for answer in output.outputs):
        raise HttpError(500, "The model failed on this request. The server's log has the cause.")


def newly_cached_tokens(service: Service, request: CheckedRequest, cached_tokens: int) -> int:
    """How many of a prompt's tokens this request put in the prefix cache, which holds blocks."""
    if not service.args.enable_prefix_caching:
        return 0
    tokens_in_full_blocks = len(request.prompt.token_ids) // BLOCK_SIZE * BLOCK_SIZE
    return tokens_in_full_blocks - cached_tokens


def _has_content(choice: Json) -> bool:
    return bool(choice.get("text") or choice.get("delta", {}).get("content"))


def _emptied(answer: CompletionOutput) -> CompletionOutput:
    return CompletionOutput(answer.index, "", [], logprobs=[], finish_reason="length")
