"""/v1/chat/completions and /v1/completions."""

import time
import uuid
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing, nullcontext
from dataclasses import replace
from functools import partial

from fastapi import APIRouter, Response

from lorgnette.core.outputs import CompletionOutput, RequestOutput
from lorgnette.core.sampling import SamplingParams
from lorgnette.inputs.frontend import CheckedRequest
from lorgnette.inputs.prompts import PlannedPrompt
from lorgnette.inputs.raw_request import RawRequest
from lorgnette.server.choices import ChatWriter, TextWriter, Writer
from lorgnette.server.protocol import ChatBody, CompletionBody, Conversation
from lorgnette.server.responses import Events, HttpError, Json, Reply
from lorgnette.server.service import Call, ThisCall
from lorgnette.system.concurrency import merge

router = APIRouter()


@router.post("/v1/chat/completions")
async def chat(body: ChatBody, call: ThisCall) -> Response:
    body.check_extras()
    front = call.service.front
    params = await call.plan(lambda: body.params(front.defaults))
    plan = partial(
        plan_chat, call, body, body.messages, body.cache_salt or "", bool(body.add_special_tokens)
    )
    return await _answer(
        call, ChatWriter(body, front.reader.tokenizer), [plan], params, front.configured_max_tokens
    )


@router.post("/v1/completions")
async def complete(body: CompletionBody, call: ThisCall) -> Response:
    body.check_extras()
    front = call.service.front
    if len(prompts := body.prompts) > (most := front.limits.prompts):
        raise HttpError(
            400, f"prompt has {len(prompts)} items; limits.prompts is {most}. Send fewer.", "prompt"
        )
    params = await call.plan(lambda: body.params(front.defaults))
    read = partial(front.reader.raw, add_special_tokens=body.add_special_tokens is not False)
    salt = {"cache_salt": body.cache_salt}
    plans = [
        partial(
            read,
            {"prompt" if isinstance(each, str) else "prompt_token_ids": each} | salt,
            {},
            call.scope,
        )
        for each in prompts
    ]
    fills = "max_tokens" in body.model_fields_set  # as null
    default = front.configured_max_tokens if fills else front.defaults.max_tokens
    return await _answer(call, TextWriter(body, front.reader.tokenizer), plans, params, default)


def plan_chat(
    call: Call, body: Conversation, messages: list[Json], salt: str, special: bool
) -> PlannedPrompt:
    front, continued = call.service.front, bool(body.continue_final_message)
    opened = not continued if body.add_generation_prompt is None else body.add_generation_prompt
    chat = front.chat_options(
        add_generation_prompt=opened,
        continue_final_message=continued,
        variables=body.chat_template_kwargs,
    )
    options = body.mm_processor_kwargs or {}
    return front.reader.chat(
        messages, chat, options, call.scope, cache_salt=salt, add_special_tokens=special
    )


async def _answer(
    call: Call,
    writer: Writer,
    plans: Sequence[Callable[[], PlannedPrompt]],
    params: SamplingParams,
    default_max_tokens: int | None,
) -> Response:
    service, body = call.service, writer.body
    lora = await service.adapters.find(body.model)
    if shrink := params.max_tokens is None:
        params = replace(
            params, max_tokens=default_max_tokens and max(default_max_tokens, params.min_tokens)
        )

    draft = body.prediction.text if body.prediction else ""
    requests = [RawRequest(plan, params, lora, shrink, draft) for plan in plans]
    async with service.constrained.hold_async() if params.structured_outputs else nullcontext():
        jobs = await service.runtime.prepare(requests)
    head = {
        "id": f"{writer.id_prefix}-{body.request_id or uuid.uuid4().hex}",
        "object": writer.chunk_kind if body.stream else writer.whole_kind,
        "created": int(time.time()),
        "model": body.model or service.names[0],
    }
    answers = _Answers(call, writer, jobs, head)
    return Events(answers.chunks(), service.explain) if body.stream else await answers.whole()


class _Answers:
    def __init__(self, call: Call, writer: Writer, jobs: list[CheckedRequest], head: Json) -> None:
        self._call, self._writer, self._jobs, self._head = call, writer, jobs, head
        self._written, self._cached = 0, dict[int, int]()

    async def whole(self) -> Response:
        async with aclosing(self._outputs()) as outputs:
            ended = {place: output async for place, output in outputs}

        def reply() -> Response:
            choices = [
                self._writer.choice(self._index(place, answer), ended[place], answer, first=True)
                for place in sorted(ended)
                for answer in ended[place].outputs
            ]
            return Reply(
                self._head
                | {"choices": choices, "usage": self._usage()}
                | self._writer.extras(ended[0])
            )

        params = self._jobs[0].params
        return (
            reply()
            if params.logprobs is params.prompt_logprobs is None
            else await self._call.plan(reply)
        )

    async def chunks(self) -> AsyncGenerator[Json, None]:
        options = self._writer.body.stream_options
        begun: set[int] = set()
        async with aclosing(self._outputs()) as outputs:
            async for place, output in outputs:
                for answer in output.outputs:
                    index = self._index(place, answer)
                    choice = self._writer.choice(index, output, answer, first=index not in begun)
                    extras = {} if begun else self._writer.extras(output)
                    begun.add(index)
                    if options and options.continuous_usage_stats:
                        extras["usage"] = self._usage()
                    yield self._head | {"choices": [choice]} | extras
        if options and options.include_usage:
            yield self._head | {"choices": [], "usage": self._usage()}

    async def _outputs(self) -> AsyncGenerator[tuple[int, RequestOutput], None]:
        call, body = self._call, self._writer.body
        runs = (call.run(job, self._head["id"], streaming=bool(body.stream)) for job in self._jobs)
        scores: dict[
            int, RequestOutput
        ] = {}  # the first output, which alone has the prompt's logprobs
        # No more than one batch at a time, so that other clients get their turn among a thousand prompts.
        async with aclosing(
            merge(runs, min(len(self._jobs), call.service.args.max_num_seqs))
        ) as outputs:
            async for place, output in outputs:
                if any(each.finish_reason in ("error", "abort") for each in output.outputs):
                    raise HttpError(
                        500, "The model failed on this request. The server's log has the cause."
                    )
                output.prompt_logprobs = scores.setdefault(place, output).prompt_logprobs
                if isinstance(body, CompletionBody) and body.only_echo:
                    output.outputs = [
                        CompletionOutput(each.index, "", [], None, [], "length")
                        for each in output.outputs
                    ]
                self._written += sum(len(each.token_ids) for each in output.outputs)
                self._cached[place] = output.num_cached_tokens
                yield place, output

    def _index(self, place: int, answer: CompletionOutput) -> int:
        return place * self._jobs[0].params.n + answer.index

    def _usage(self) -> Json:
        read = sum(len(job.prompt.token_ids) for job in self._jobs)
        usage: Json = {
            "prompt_tokens": read,
            "completion_tokens": self._written,
            "total_tokens": read + self._written,
        }
        if self._call.service.settings.enable_prompt_tokens_details:
            usage["prompt_tokens_details"] = {"cached_tokens": sum(self._cached.values())}
        return usage
