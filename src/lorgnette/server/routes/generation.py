"""/v1/chat/completions and /v1/completions."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from fastapi import APIRouter, Response

from lorgnette.core.errors import InputError
from lorgnette.core.sampling import SamplingParams
from lorgnette.inputs.frontend import CheckedRequest
from lorgnette.inputs.prompts import PlannedPrompt
from lorgnette.inputs.raw_request import RawRequest
from lorgnette.server.choices import ChatChoiceWriter, CompletionChoiceWriter
from lorgnette.server.context import ContextDep, RequestContext
from lorgnette.server.protocol import ChatBody, CompletionBody, ConversationBody, GenerationBody
from lorgnette.server.responder import Responder
from lorgnette.server.responses import Json
from lorgnette.server.service import Service

router = APIRouter()


@router.post("/v1/chat/completions")
async def chat(body: ChatBody, context: ContextDep) -> Response:
    body.check_extra_fields()
    frontend = context.service.frontend
    params = await context.run_blocking(partial(body.to_sampling_params, frontend.defaults))
    plan_prompt = partial(
        plan_chat,
        context,
        body,
        body.messages,
        cache_salt=body.cache_salt or "",
        add_special_tokens=bool(body.add_special_tokens),
    )
    requests = await _prepare(context, body, [plan_prompt], params, frontend.configured_max_tokens)
    writer = ChatChoiceWriter(body, frontend.reader.tokenizer)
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
    params = await context.run_blocking(partial(body.to_sampling_params, frontend.defaults))
    planners = [partial(_plan_completion, context, body, prompt) for prompt in prompts]
    # If max_tokens is left out, OpenAI's default of 16 applies. A null fills the context.
    default_max_tokens = frontend.defaults.max_tokens
    if "max_tokens" in body.model_fields_set:
        default_max_tokens = frontend.configured_max_tokens
    requests = await _prepare(context, body, planners, params, default_max_tokens)
    _check_prompt_copies(context.service, body, requests)
    writer = CompletionChoiceWriter(body, frontend.reader.tokenizer)
    return await Responder(context, writer, requests).respond()


def plan_chat(
    context: RequestContext,
    body: ConversationBody,
    messages: list[Json],
    *,
    cache_salt: str,
    add_special_tokens: bool,
) -> PlannedPrompt:
    """This blocks, since it downloads and decodes the images."""
    frontend = context.service.frontend
    continue_final_message = bool(body.continue_final_message)
    add_generation_prompt = body.add_generation_prompt
    if add_generation_prompt is None:
        add_generation_prompt = not continue_final_message
    chat_options = frontend.chat_options(
        add_generation_prompt=add_generation_prompt,
        continue_final_message=continue_final_message,
        variables=body.chat_template_kwargs,
    )
    return frontend.reader.chat(
        messages,
        chat_options,
        body.mm_processor_kwargs or {},
        context.scope,
        cache_salt=cache_salt,
        add_special_tokens=add_special_tokens,
    )


def _plan_completion(
    context: RequestContext, body: CompletionBody, prompt: object
) -> PlannedPrompt:
    key = "prompt" if isinstance(prompt, str) else "prompt_token_ids"
    return context.service.frontend.reader.raw(
        {key: prompt, "cache_salt": body.cache_salt},
        {},
        context.scope,
        add_special_tokens=body.add_special_tokens is not False,
    )


async def _prepare(
    context: RequestContext,
    body: GenerationBody,
    planners: Sequence[Callable[[], PlannedPrompt]],
    params: SamplingParams,
    default_max_tokens: int | None,
) -> list[CheckedRequest]:
    """Checks every prompt against the model, before any of them starts."""
    service = context.service
    lora = await service.adapters.find(body.model)
    max_tokens_is_default = params.max_tokens is None
    if max_tokens_is_default and default_max_tokens is not None:
        max_tokens = max(default_max_tokens, params.min_tokens)
        # `replace` checks the parameters again, and their lists can be long.
        params = await context.run_blocking(partial(replace, params, max_tokens=max_tokens))
    draft = ""
    if body.prediction:
        draft = body.prediction.text()
    requests = [
        RawRequest(plan_prompt, params, lora, max_tokens_is_default, draft)
        for plan_prompt in planners
    ]
    if params.structured_outputs is None:
        return await service.runtime.prepare(requests)
    async with service.compile_slots.hold_async():
        return await service.runtime.prepare(requests)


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
