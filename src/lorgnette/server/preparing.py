"""From a body to requests that the model can honour, before any of them starts."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from lorgnette.core import checks
from lorgnette.core.errors import InputError
from lorgnette.core.lora_request import LoRARequest
from lorgnette.core.sampling import SamplingParams
from lorgnette.inputs.embeddings import ImageEmbeddings
from lorgnette.inputs.frontend import CheckedRequest
from lorgnette.inputs.params import SamplingDefaults
from lorgnette.inputs.prompts import PlannedPrompt, PromptReader
from lorgnette.inputs.raw_request import RawRequest
from lorgnette.inputs.sizes import MOST_LOGPROB_TOKEN_IDS
from lorgnette.server.chat_options import check_chat_options, with_chat_options
from lorgnette.server.context import RequestContext
from lorgnette.server.files import with_pages_for_files
from lorgnette.server.parsing.answer import AnswerParser
from lorgnette.server.planning import plan_chat, plan_completion, plan_truncated
from lorgnette.server.protocol import BatchChatBody, ChatBody, CompletionBody, GenerationBody
from lorgnette.server.responses import Json
from lorgnette.server.service import Service
from lorgnette.server.tools.use import ToolUse


@dataclass(frozen=True)
class PreparedChat:
    body: ChatBody
    last_message: Json
    request: CheckedRequest
    tool_use: ToolUse

    @property
    def is_plain(self) -> bool:
        """Whether all of an answer is content."""
        return self.tool_use.mode == "none" and self.request.reasoning is None

    def new_parser(self) -> AnswerParser:
        include_reasoning = self.body.include_reasoning is not False
        tokenizer = self.request.prompt.reader.tokenizer
        return AnswerParser(
            self.tool_use,
            self.request.reasoning,
            tokenizer.decode,
            include_reasoning=include_reasoning,
        )


async def prepare_chat(context: RequestContext, body: ChatBody) -> PreparedChat:
    (chat,) = await _prepare_chats(context, body, [body.messages])
    return chat


async def prepare_batch(context: RequestContext, body: BatchChatBody) -> list[PreparedChat]:
    if not body.messages:
        raise InputError("messages is empty. Give at least one conversation.", "messages")
    _check_prompt_count(context.service, "messages", len(body.messages))
    if body.return_token_ids and body.n not in (None, 1):
        raise InputError(
            "In a batch, return_token_ids would repeat each prompt n times. Leave one out.", "n"
        )
    for name in ("stream", "prompt_logprobs", "return_prompt_text"):
        if getattr(body, name) is not None and getattr(body, name) is not False:
            raise InputError(f"A batch has no {name}. Send each conversation by itself.", name)
    return await _prepare_chats(context, body, body.messages)


async def _prepare_chats(
    context: RequestContext, body: ChatBody, conversations: list[list[Json]]
) -> list[PreparedChat]:
    service = context.service
    lora = await service.adapters.find(body.model)
    use = body.tool_use(service.settings, service.limits)
    check_chat_options(service, body, use)

    # The conversations share their parameters, whose lists can be long.
    first_requests: dict[PromptReader, RawRequest] = {}

    def raw_request(messages: list[Json]) -> RawRequest:
        reader = service.frontend.chat_reader(messages, lora)
        plan_prompt = partial(
            plan_chat,
            context,
            reader,
            body,
            messages,
            cache_salt=body.cache_salt or "",
            add_special_tokens=bool(body.add_special_tokens),
        )
        if reader not in first_requests:
            first = _raw_request(service, body, plan_prompt, lora, reader)
            first_requests[reader] = with_chat_options(service, body, use, reader, first)
        return _with_prompt(service, body, first_requests[reader], plan_prompt)

    with_pages = [await with_pages_for_files(context, each, lora) for each in conversations]
    raw = await context.run_blocking(lambda: list(map(raw_request, with_pages)))
    chats = []
    for messages, request in zip(conversations, await _checked(context, raw), strict=True):
        await _check_embeddings(service, request)
        chats.append(PreparedChat(body, messages[-1], request, use))
    return chats


async def prepare_completions(
    context: RequestContext, body: CompletionBody
) -> list[CheckedRequest]:
    service = context.service
    prompts = body.prompts()
    _check_prompt_count(service, "prompt", len(prompts))
    lora = await service.adapters.find(body.model)
    reader = await context.run_blocking(
        partial(service.frontend.reader_for, lora, has_images=False)
    )
    planners = [partial(plan_completion, context, reader, body, prompt) for prompt in prompts]
    first = await context.run_blocking(
        partial(_raw_request, service, body, planners[0], lora, reader)
    )
    raw = [_with_prompt(service, body, first, plan_prompt) for plan_prompt in planners]
    requests = await _checked(context, raw)
    _check_prompt_copies(service, body, requests)
    return requests


def _check_prompt_count(service: Service, name: str, count: int) -> None:
    limit = service.limits.prompts
    if count > limit:
        raise InputError(f"{name} has {count} items; limits.prompts is {limit}. Send fewer.", name)


def _raw_request(
    service: Service,
    body: ChatBody | CompletionBody,
    plan_prompt: Callable[[], PlannedPrompt],
    lora: LoRARequest | None,
    reader: PromptReader,
) -> RawRequest:
    """This needs a thread, because the parameters' lists can be long."""
    defaults = service.frontend.defaults.of_adapter(reader.family)
    params = body.to_sampling_params(defaults.params)
    if body.use_beam_search:
        checks.items("allowed_token_ids", params.allowed_token_ids or [], MOST_LOGPROB_TOKEN_IDS)
    max_tokens_is_default = params.max_tokens is None
    if max_tokens_is_default:
        params = _with_default_max_tokens(params, body, defaults)
    expected_text = ""
    if body.prediction:
        expected_text = body.prediction.text()
    return RawRequest(plan_prompt, params, lora, max_tokens_is_default, expected_text)


def _with_prompt(
    service: Service, body: GenerationBody, shared: RawRequest, plan: Callable[[], PlannedPrompt]
) -> RawRequest:
    """Returns `shared` with this prompt, truncated as the body asks."""
    if body.truncate_prompt_tokens is None:
        return replace(shared, plan_prompt=plan)
    length = checks.integer("truncate_prompt_tokens", body.truncate_prompt_tokens, -1)
    if length == -1:  # This asks for as much as leaves room for the answer.
        answer_length = 1
        if shared.params and not shared.max_tokens_is_default:
            answer_length = shared.params.max_tokens or 1
        length = service.runtime.max_model_len - answer_length
    return replace(shared, plan_prompt=partial(plan_truncated, plan, length, body.truncation_side))


async def _checked(context: RequestContext, requests: list[RawRequest]) -> list[CheckedRequest]:
    service = context.service
    first = requests[0]
    has_form = first.params is not None and first.params.structured_outputs is not None
    if has_form or first.tool_grammar or first.thinking_token_budget is not None:
        async with service.compile_slots.hold_async():
            return await service.runtime.prepare(requests)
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
