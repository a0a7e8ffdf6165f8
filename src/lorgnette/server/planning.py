"""From a body's prompt or messages to a `PlannedPrompt`, with the defaults of vLLM's server."""

from lorgnette.inputs.prompts import PlannedPrompt, PromptReader
from lorgnette.server.context import RequestContext
from lorgnette.server.protocol import CompletionBody, ConversationBody
from lorgnette.server.responses import Json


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
    return reader.plan_chat(
        messages,
        chat_options,
        body.mm_processor_kwargs or {},
        context.media_scope,
        cache_salt=cache_salt,
        add_special_tokens=add_special_tokens,
    )


def plan_completion(
    context: RequestContext, reader: PromptReader, body: CompletionBody, prompt: object
) -> PlannedPrompt:
    key = "prompt" if isinstance(prompt, str) else "prompt_token_ids"
    return reader.plan_raw(
        {key: prompt, "cache_salt": body.cache_salt},
        {},
        context.media_scope,
        add_special_tokens=body.add_special_tokens is not False,
    )
