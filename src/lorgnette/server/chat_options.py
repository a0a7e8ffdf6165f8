"""What a chat's tools and reasoning add to its request, and what cannot stand beside them."""

from dataclasses import replace

from lorgnette.core import checks
from lorgnette.core.answer_markers import REASONING_PARSERS
from lorgnette.core.errors import InputError
from lorgnette.core.sampling import SamplingParams
from lorgnette.core.tokens import special_tokens
from lorgnette.inputs.prompts import PromptReader
from lorgnette.inputs.raw_request import RawRequest
from lorgnette.server.protocol import ChatBody
from lorgnette.server.service import Service
from lorgnette.server.tools.use import ToolUse

# Each of these could cut a call short, or add to its arguments.
_CONFLICT_WITH_FORCED_CALLS = ("stop", "stop_token_ids", "include_stop_str_in_output")


def check_chat_options(service: Service, body: ChatBody, use: ToolUse) -> None:
    if use.mode == "auto" and not service.settings.enable_auto_tool_choice:
        raise InputError(
            '"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser to be '
            'set. Without them, name a tool in tool_choice, or set it to "required".',
            "tool_choice",
        )
    if use.mode in ("named", "required"):
        for name in _CONFLICT_WITH_FORCED_CALLS:
            if getattr(body, name):
                raise InputError(
                    f"{name} could break the call that tool_choice asks for. Leave it out.", name
                )
    has_budget = _thinking_token_budget(service, body) is not None
    if body.use_beam_search and (use.mode != "none" or has_budget):
        raise InputError(
            "use_beam_search cannot honour tools or thinking_token_budget. Leave one out.",
            "use_beam_search",
        )


def with_chat_options(
    service: Service, body: ChatBody, use: ToolUse, reader: PromptReader, request: RawRequest
) -> RawRequest:
    """This needs a thread, because the tools' schemas can be large."""
    params = request.params or SamplingParams()
    if use.mode != "none" and not params.detokenize:
        raise InputError("Tool calls are read from the text. Leave out detokenize.", "detokenize")
    if use.mode in ("named", "required") and body.response_format is not None:
        # An agent sends it with every turn. It describes an answer in text, and this one has none.
        params = replace(params, structured_outputs=None)
    if _parses_special_tokens(service, use, reader):
        params = replace(params, skip_special_tokens=False)
    try:
        tool_grammar = use.grammar(has_form=params.structured_outputs is not None)
    except RecursionError:
        raise InputError("tools is nested too deeply. Flatten it with $ref.", "tools") from None
    budget = _thinking_token_budget(service, body)
    return replace(request, params=params, tool_grammar=tool_grammar, thinking_token_budget=budget)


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
