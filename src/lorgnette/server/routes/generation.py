"""/v1/chat/completions and /v1/completions."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from fastapi import APIRouter, Response

from lorgnette.core.errors import InputError
from lorgnette.core.lora_request import LoRARequest
from lorgnette.core.sampling import SamplingParams
from lorgnette.inputs.embeddings import ImageEmbeddings
from lorgnette.inputs.frontend import CheckedRequest
from lorgnette.inputs.params import SamplingDefaults
from lorgnette.inputs.prompts import PlannedPrompt, PromptReader
from lorgnette.inputs.raw_request import RawRequest
from lorgnette.server.choices import ChatChoiceWriter, CompletionChoiceWriter
from lorgnette.server.context import ContextDep, RequestContext
from lorgnette.server.planning import plan_chat, plan_completion
from lorgnette.server.protocol import ChatBody, CompletionBody, GenerationBody
from lorgnette.server.responder import Responder
from lorgnette.server.service import Service

router = APIRouter()


@router.post("/v1/chat/completions")
async def chat(body: ChatBody, context: ContextDep) -> Response:
    body.check_extra_fields()
    frontend = context.service.frontend
    lora = await context.service.adapters.find(body.model)
    reader = await context.run_blocking(partial(frontend.chat_reader, body.messages, lora))
    plan_prompt = partial(
        plan_chat,
        context,
        reader,
        body,
        body.messages,
        cache_salt=body.cache_salt or "",
        add_special_tokens=bool(body.add_special_tokens),
    )
    requests = await _prepare(context, body, [plan_prompt], lora, reader)
    await _check_embeddings(context.service, requests[0])
    writer = ChatChoiceWriter(body, reader.tokenizer)
    return await Responder(context, writer, requests).respond()


@router.post("/v1/completions")
async def complete(body: CompletionBody, context: ContextDep) -> Response:
    body.check_extra_fields()
    frontend = context.service.frontend
    prompts = body.prompts()
    limit = frontend.limits.prompts
    if len(prompts) > limit:
        raise InputError(
            f"prompt has {len(prompts)} items; limits.prompts is {limit}. Send fewer.", "prompt"
        )
    lora = await context.service.adapters.find(body.model)
    reader = await context.run_blocking(partial(frontend.reader_for, lora, has_images=False))
    planners = [partial(plan_completion, context, reader, body, prompt) for prompt in prompts]
    requests = await _prepare(context, body, planners, lora, reader)
    _check_prompt_copies(context.service, body, requests)
    writer = CompletionChoiceWriter(body, reader.tokenizer)
    return await Responder(context, writer, requests).respond()


async def _prepare(
    context: RequestContext,
    body: ChatBody | CompletionBody,
    planners: Sequence[Callable[[], PlannedPrompt]],
    lora: LoRARequest | None,
    reader: PromptReader,
) -> list[CheckedRequest]:
    """Checks every prompt against the model, before any of them starts."""
    service = context.service
    defaults = service.frontend.defaults.of_adapter(reader.family)
    # Checking the parameters takes a thread, because their lists can be long.
    params = await context.run_blocking(partial(body.to_sampling_params, defaults.params))
    max_tokens_is_default = params.max_tokens is None
    if max_tokens_is_default:
        params = await context.run_blocking(
            partial(_with_default_max_tokens, params, body, defaults)
        )
    expected_text = ""
    if body.prediction:
        expected_text = body.prediction.text()
    requests = [
        RawRequest(plan_prompt, params, lora, max_tokens_is_default, expected_text)
        for plan_prompt in planners
    ]
    if params.structured_outputs is None:
        return await service.runtime.prepare(requests)
    async with service.compile_slots.hold_async():
        return await service.runtime.prepare(requests)


async def _check_embeddings(service: Service, request: CheckedRequest) -> None:
    """Refuses image embeddings that would skip an adapter's tower or connector."""
    sources = [image.source for image in request.prompt.images]
    if request.adapters and any(isinstance(source, ImageEmbeddings) for source in sources):
        vision_digest = await asyncio.wrap_future(service.client.load_adapter(request.adapters))
        request.check_embeddings(vision_digest)


def _with_default_max_tokens(
    params: SamplingParams, body: GenerationBody, defaults: SamplingDefaults
) -> SamplingParams:
    """Takes the generation config's limit. Without one, the answer may fill the context.

    The exception is a completion that leaves the field out, for which OpenAI's 16 applies.
    """
    if isinstance(body, CompletionBody) and "max_tokens" not in body.model_fields_set:
        max_tokens = defaults.params.max_tokens
    else:
        max_tokens = defaults.max_tokens
    if max_tokens is None:
        return params
    return replace(params, max_tokens=max(max_tokens, params.min_tokens))


def _check_prompt_copies(
    service: Service, body: CompletionBody, requests: list[CheckedRequest]
) -> None:
    """Limits what a response repeats of its prompts.

    The engine reads a prompt once, but each of its `n` choices gets a copy. Without a limit, a
    small request with little work for the engine could ask for gigabytes.
    """
    params = requests[0].params
    values_per_token = 0
    if body.echo or body.return_token_ids:
        values_per_token += 1
    if params.prompt_logprobs == -1:
        values_per_token += service.frontend.family.decoder.vocab_size
    elif params.prompt_logprobs is not None:
        values_per_token += params.prompt_logprobs + 1  # The prompt's own token always has one.
    prompt_tokens = sum(len(request.prompt.token_ids) for request in requests)
    repeated_values = (params.n - 1) * prompt_tokens * values_per_token
    limit = service.limits.json_values
    if repeated_values > limit:
        raise InputError(
            f"The choices would repeat {repeated_values:,} tokens and logprobs of their prompts; "
            f"limits.json_values is {limit:,}. "
            "Lower n, or leave out echo, prompt_logprobs and return_token_ids.",
            "n",
        )
