"""Runs the chat of one /v1/responses request, and responds whole or as a stream."""

import itertools
import time
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing

from fastapi import Response

from lorgnette.core.outputs import CompletionOutput
from lorgnette.server.chat_choices import ChatChoiceWriter
from lorgnette.server.context import RequestContext
from lorgnette.server.preparing import PreparedChat
from lorgnette.server.responder import check_not_failed, newly_cached_tokens
from lorgnette.server.responses import Json, JsonResponse, NamedEventStreamResponse
from lorgnette.server.responses_api.output import Output
from lorgnette.server.responses_api.protocol import ResponsesBody
from lorgnette.server.timings import AnswerTimings


class ResponsesResponder:
    def __init__(self, context: RequestContext, body: ResponsesBody, chat: PreparedChat) -> None:
        self._context = context
        self._body = body
        self._chat = chat
        self._request = chat.request
        self._parser = chat.new_parser()
        self._writer = ChatChoiceWriter([chat], context.service.settings)  # for its logprobs
        self._output = Output()
        self._id = f"resp_{body.request_id or context.request_id or uuid.uuid4().hex}"
        self._created = int(time.time())
        self._sequence_numbers = itertools.count()
        self._status = "in_progress"
        self._output_tokens = 0
        self._cached_tokens = 0
        self._newly_cached_tokens = 0
        self._timings = AnswerTimings()

    async def respond(self) -> Response:
        if self._body.stream:
            return NamedEventStreamResponse(self._events(), self._failure_event)
        async with aclosing(self._answer_events()) as events:
            async for _ in events:
                pass
        return await self._context.run_blocking(lambda: JsonResponse(self._response()))

    async def _events(self) -> AsyncGenerator[Json, None]:
        for step in ("created", "in_progress"):
            yield self._numbered({"type": f"response.{step}", "response": self._response()})
        async with aclosing(self._answer_events()) as events:
            async for event in events:
                yield self._numbered(event)
        response = await self._context.run_blocking(self._response)
        yield self._numbered({"type": f"response.{self._status}", "response": response})

    async def _answer_events(self) -> AsyncGenerator[Json, None]:
        # Only deltas tell which logprobs belong to the message, and which to reasoning or a call.
        streaming = bool(self._body.stream or self._chat.body.logprobs)
        outputs = self._context.generate(self._request, self._id, streaming=streaming)
        async with aclosing(outputs):
            async for output in outputs:
                check_not_failed(output)
                self._cached_tokens = output.num_cached_tokens
                self._newly_cached_tokens = newly_cached_tokens(
                    self._context.service, self._request, self._cached_tokens
                )
                self._timings.observe(output)
                for answer in output.outputs:
                    for event in self._read(answer):
                        yield event

    def _read(self, answer: CompletionOutput) -> list[Json]:
        self._output_tokens += len(answer.token_ids)
        events = self._output.add(self._parser.read(answer), self._writer.logprobs(answer))
        if answer.finished():
            self._status = "completed" if answer.finish_reason == "stop" else "incomplete"
            events += self._output.finish(self._status)
        return events

    def _failure_event(self, error: Exception) -> Json:
        self._status = "failed"
        message = self._context.service.client_error(error).message
        response = self._response() | {"error": {"code": "server_error", "message": message}}
        return self._numbered({"type": "response.failed", "response": response})

    def _numbered(self, event: Json) -> Json:
        return event | {"sequence_number": next(self._sequence_numbers)}

    def _response(self) -> Json:
        body = self._body
        params = self._request.params
        is_cut = self._status == "incomplete"
        given = body.echoed_fields
        response = {
            "id": self._id,
            "object": "response",
            "created_at": self._created,
            "model": body.model or self._context.service.model_name,
            "status": self._status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": self._output.to_json(),
            "usage": None if self._status == "in_progress" else self._usage(),
            "instructions": body.instructions,
            "metadata": body.metadata or {},
            "max_output_tokens": params.max_tokens,
            "temperature": params.temperature,
            "top_p": params.top_p,
            "top_logprobs": body.top_logprobs or 0,
            "text": {"format": {"type": "text"}} | given.get("text", {}),
            "tools": given.get("tools", []),
            "tool_choice": given.get("tool_choice", "auto"),
            "parallel_tool_calls": self._chat.tool_use.parallel,
            "reasoning": given.get("reasoning"),
            "truncation": "disabled",
            "store": False,
            "background": False,
            "previous_response_id": None,
        }
        is_timed = self._context.service.settings.enable_per_request_metrics
        if is_timed and self._status != "in_progress":
            response["metrics"] = self._timings.to_json()
        return response

    def _usage(self) -> Json:
        input_tokens = len(self._request.prompt.token_ids)
        return {
            "input_tokens": input_tokens,
            "input_tokens_details": {
                "cached_tokens": self._cached_tokens,
                "cache_write_tokens": self._newly_cached_tokens,
            },
            "output_tokens": self._output_tokens,
            "output_tokens_details": {"reasoning_tokens": self._parser.reasoning_tokens()},
            "total_tokens": input_tokens + self._output_tokens,
        }
