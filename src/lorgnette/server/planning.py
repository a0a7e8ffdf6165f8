"""From a body's prompt or messages to a `PlannedPrompt`, with the defaults of vLLM's server."""

from collections.abc import Callable
from dataclasses import replace

from lorgnette.core.errors import InputError
from lorgnette.inputs.chat import ChatOptions
from lorgnette.inputs.prompts import PlannedPrompt, PromptReader
from lorgnette.inputs.templates import check_template
from lorgnette.server.context import RequestContext
from lorgnette.server.protocol import CompletionBody, ConversationBody
from lorgnette.server.responses import Json
from lorgnette.server.service import Service
from lorgnette.server.settings import Settings

# The grammar leaves the model a choice between a call and JSON. A model that does not expect to
# write JSON takes the call every time, and never answers.
_ANSWER_IN_JSON = "Give your final answer as JSON."


def plan_chat(
    context: RequestContext,
    reader: PromptReader,
    body: ConversationBody,
    messages: list[Json],
    *,
    cache_salt: str,
    add_special_tokens: bool,
) -> PlannedPrompt:
    """This blocks, since it downloads and decodes the images."""
    if body.mm_processor_kwargs and not context.service.settings.trust_request_mm_kwargs:
        raise InputError(
            "This server was started with --no-trust-request-mm-kwargs. "
            "Leave out mm_processor_kwargs.",
            "mm_processor_kwargs",
        )
    return reader.plan_chat(
        messages,
        _chat_options(context.service, reader, body),
        body.mm_processor_kwargs or {},
        context.media_scope,
        cache_salt=cache_salt,
        add_special_tokens=add_special_tokens,
    )


def _chat_options(service: Service, reader: PromptReader, body: ConversationBody) -> ChatOptions:
    if body.chat_template is not None:
        if not service.settings.trust_request_chat_template:
            raise InputError(
                "chat_template needs a server that was started with "
                "--trust-request-chat-template. Or start it with --chat-template.",
                "chat_template",
            )
        check_template("chat_template", body.chat_template)
    continue_final_message = bool(body.continue_final_message)
    add_generation_prompt = body.add_generation_prompt
    if add_generation_prompt is None:
        add_generation_prompt = not continue_final_message
    use = body.tool_use(service.settings, service.limits)
    template = reader.tokenizer.template(body.chat_template)
    tools = use.for_template()
    instructions = []
    if tools and "tools" not in template:
        instructions.append(use.description())
        tools = []
    if use.mode == "auto" and body.asks_for_json:
        instructions.append(_ANSWER_IN_JSON)
    options = service.frontend.chat_options(
        template=body.chat_template,
        content_format=service.settings.chat_template_content_format,
        add_generation_prompt=add_generation_prompt,
        continue_final_message=continue_final_message,
        tools=tools,
        variables=_template_variables(service.settings, body, template)
        | (body.chat_template_kwargs or {}),
    )
    return replace(options, instructions="\n".join(instructions), call_format=use.format)


def _template_variables(settings: Settings, body: ConversationBody, template: str) -> Json:
    """The fields that only a chat template can act on."""
    variables: Json = {}
    if body.documents:
        if "documents" not in template:
            raise InputError(
                "The chat template has no place for documents. Put them in a message.", "documents"
            )
        variables["documents"] = body.documents
    if body.reasoning_effort is not None:
        effort = settings.reasoning_effort_map.get(body.reasoning_effort, body.reasoning_effort)
        thinks = effort != "none"
        if thinks and "reasoning_effort" not in template and "enable_thinking" not in template:
            raise InputError(
                "This model's chat template cannot switch reasoning on. "
                "Leave out reasoning_effort.",
                "reasoning_effort",
            )
        variables["reasoning_effort"] = effort
        variables["enable_thinking"] = thinks
    return variables


def plan_completion(
    context: RequestContext, reader: PromptReader, body: CompletionBody, prompt: Json
) -> PlannedPrompt:
    return reader.plan_raw(
        prompt | {"cache_salt": body.cache_salt},
        {},
        context.media_scope,
        add_special_tokens=body.add_special_tokens is not False,
    )


def plan_truncated(
    plan: Callable[[], PlannedPrompt], length: int, side: str | None
) -> PlannedPrompt:
    """`side` is where tokens are taken away. With None it is the left, but a BOS stays."""
    prompt = plan()
    if len(prompt.token_ids) <= length:
        return prompt
    name = "truncate_prompt_tokens"
    if length < 1:
        raise InputError(f"{name} leaves no prompt. Raise it, or lower max_tokens.", name)
    if prompt.images or prompt.embeddings:
        raise InputError(
            f"{name} could cut through an image or embeddings. Shorten the prompt yourself.", name
        )
    num_added = 0 if side == "left" else min(prompt.num_added_tokens, length)
    num_at_start = length if side == "right" else num_added
    end_start = len(prompt.token_ids) - (length - num_at_start)
    token_ids = prompt.token_ids[:num_at_start] + prompt.token_ids[end_start:]
    text = prompt.reader.tokenizer.decode(token_ids[num_added:])
    return replace(prompt, token_ids=token_ids, text=text, num_added_tokens=num_added)
