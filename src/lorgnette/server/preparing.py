"""From a body to requests that the model can honour, before any of them starts."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from lorgnette.core import checks
from lorgnette.core.answer_markers import REASONING_PARSERS, ToolGrammar
from lorgnette.core.errors import InputError
from lorgnette.core.lora_request import LoRARequest
from lorgnette.core.sampling import SamplingParams
from lorgnette.core.tokens import special_tokens
from lorgnette.inputs.embeddings import ImageEmbeddings
from lorgnette.inputs.frontend import CheckedRequest, numbered_errors
from lorgnette.inputs.params import SamplingDefaults
from lorgnette.inputs.prompts import PlannedPrompt, PromptReader
from lorgnette.inputs.raw_request import RawRequest
from lorgnette.inputs.sizes import MOST_LOGPROB_TOKEN_IDS
from lorgnette.server.context import RequestContext
from lorgnette.server.files import with_pages_for_files
from lorgnette.server.parsing.answer import AnswerParser
from lorgnette.server.planning import plan_chat, plan_completion, plan_truncated
from lorgnette.server.protocol import BatchChatBody, ChatBody, CompletionBody, GenerationBody
from lorgnette.server.service import Service
from lorgnette.server.tools.use import ToolUse


@dataclass(frozen=True)
class PreparedChat:
    body: ChatBody
    request: CheckedRequest
    tool_use: ToolUse

    @property
    def is_plain(self) -> bool:
        """Whether all of an answer is content."""
        return self.tool_use.mode == "none" and self.request.reasoning is None

    def new_parser(self) -> AnswerParser:
        include_reasoning = self.body.include_reasoning is not False
        return AnswerParser(
            self.tool_use, self.request.reasoning, include_reasoning=include_reasoning
        )


async def prepare_chat(context: RequestContext, body: ChatBody) -> PreparedChat:
    service = context.service
    lora = await service.adapters.find(body.model)
    use = body.tool_use(service.settings, service.limits)
    if use.mode == "auto" and not service.settings.enable_auto_tool_choice:
        raise InputError(
            '"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser to be '
            'set. Without them, name a tool in tool_choice, or set it to "required".',
            "tool_choice",
        )
    if body.use_beam_search and (use.mode != "none" or body.thinking_token_budget is not None):
        raise InputError(
            "use_beam_search cannot honour tools or thinking_token_budget. Leave one out.",
            "use_beam_search",
        )
    messages = await with_pages_for_files(context, body.messages, lora)
    reader = await context.run_blocking(partial(service.frontend.chat_reader, messages, lora))
    plan_prompt = partial(
        plan_chat,
        context,
        reader,
        body,
        messages,
        cache_salt=body.cache_salt or "",
        add_special_tokens=bool(body.add_special_tokens),
    )

    def raw_request() -> RawRequest:
        (request,) = _raw_requests(service, body, [plan_prompt], lora, reader)
        params = request.params or SamplingParams()
        if _parses_special_tokens(service, use, reader):
            params = replace(params, skip_special_tokens=False)
        return replace(
            request,
            params=params,
            tool_grammar=_tool_grammar(use, params),
            thinking_token_budget=_thinking_token_budget(service, body),
        )

    (request,) = await _checked(context, [await context.run_blocking(raw_request)])
    await _check_embeddings(service, request)
    return PreparedChat(body, request, use)


async def prepare_chats(context: RequestContext, body: BatchChatBody) -> list[PreparedChat]:
    if not body.messages:
        raise InputError("messages is empty. Give at least one conversation.", "messages")
    _check_prompt_count(context.service, "messages", len(body.messages))
    for name in ("stream", "prompt_logprobs", "return_prompt_text"):
        if getattr(body, name) is not None and getattr(body, name) is not False:
            raise InputError(f"A batch has no {name}. Send each conversation by itself.", name)
    chats = []
    for index, chat in enumerate(body.chats()):
        with numbered_errors(index, len(body.messages)):
            chats.append(await prepare_chat(context, chat))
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
    raw = await context.run_blocking(partial(_raw_requests, service, body, planners, lora, reader))
    requests = await _checked(context, raw)
    _check_prompt_copies(service, body, requests)
    return requests


def _check_prompt_count(service: Service, name: str, count: int) -> None:
    limit = service.limits.prompts
    if count > limit:
        raise InputError(f"{name} has {count} items; limits.prompts is {limit}. Send fewer.", name)


def _raw_requests(
    service: Service,
    body: ChatBody | CompletionBody,
    planners: Sequence[Callable[[], PlannedPrompt]],
    lora: LoRARequest | None,
    reader: PromptReader,
) -> list[RawRequest]:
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
    if body.truncate_prompt_tokens is not None:
        length = checks.integer("truncate_prompt_tokens", body.truncate_prompt_tokens, -1)
        if length == -1:  # This asks for as much as leaves room for the answer.
            answer_length = 1 if max_tokens_is_default else params.max_tokens or 1
            length = service.runtime.max_model_len - answer_length
        side = body.truncation_side or "left"
        planners = [partial(plan_truncated, planner, length, side) for planner in planners]
    return [
        RawRequest(plan_prompt, params, lora, max_tokens_is_default, expected_text)
        for plan_prompt in planners
    ]


async def _checked(context: RequestContext, requests: list[RawRequest]) -> list[CheckedRequest]:
    service = context.service
    first = requests[0]
    has_form = first.params is not None and first.params.structured_outputs is not None
    if has_form or first.tool_grammar or first.thinking_token_budget is not None:
        async with service.compile_slots.hold_async():
            return await service.runtime.prepare(requests)
    return await service.runtime.prepare(requests)


def _tool_grammar(use: ToolUse, params: SamplingParams) -> ToolGrammar | None:
    if use.mode != "none" and not params.detokenize:
        raise InputError("Tool calls are read from the text. Leave out detokenize.", "detokenize")
    try:
        return use.grammar(has_form=params.structured_outputs is not None)
    except RecursionError:
        raise InputError("tools is nested too deeply. Flatten it with $ref.", "tools") from None


def _thinking_token_budget(service: Service, body: ChatBody) -> int | None:
    name = "thinking_token_budget"
    if body.thinking_token_budget in (None, -1):  # -1 sets no limit.
        return None
    if not service.args.reasoning_parser:
        raise InputError(f"{name} needs a server that was started with --reasoning-parser.", name)
    budget = checks.integer(name, body.thinking_token_budget, 0)
    return min(budget, service.runtime.max_model_len)


def _parses_special_tokens(service: Service, use: ToolUse, reader: PromptReader) -> bool:
    """Whether a marker that the parsers look for would be left out of the text."""
    markers = ""
    if service.args.reasoning_parser:
        reasoning = REASONING_PARSERS[service.args.reasoning_parser]
        markers += reasoning.start + reasoning.end
    if use.mode == "auto":
        markers += "".join(use.format.starts) + use.format.end
    special = special_tokens(reader.family.checkpoint.tokenizer).values()
    return bool(markers) and any(token in markers for token in special)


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
