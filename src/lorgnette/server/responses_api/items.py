"""From the `input` of a response to the messages of a chat."""

from lorgnette.core import checks
from lorgnette.core.errors import InputError
from lorgnette.server.responses import Json

_ROLES = ("system", "developer", "user", "assistant")
_ITEM_TYPES = ("message", "reasoning", "function_call", "function_call_output")


def to_messages(items: str | list[Json], instructions: str | None) -> list[Json]:
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    if not items:
        raise InputError("input is empty. Give a text, or at least one message.", "input")
    messages: list[Json] = []
    if instructions:
        messages.append({"role": "developer", "content": instructions})
    for index, item in enumerate(items):
        try:
            _add(messages, item)
        except InputError as error:
            raise InputError(f"input[{index}]: {error}", "input") from None
    return messages


def _add(messages: list[Json], item: Json) -> None:
    """An earlier answer comes as several items, which in a chat are one message."""
    match item.get("type") or "message":
        case "message" if item.get("role") == "assistant":
            _answer(messages, without=("content", "tool_calls"))["content"] = _content(item)
        case "message" if item.get("role") in _ROLES:
            messages.append({"role": item["role"], "content": _content(item)})
        case "message":
            role = checks.show(item.get("role"))
            raise InputError(f"role must be one of {', '.join(_ROLES)}, got {role}.")
        case "reasoning":
            text = _reasoning_text(item)
            if text:
                messages.append({"role": "assistant", "reasoning": text})
        case "function_call":
            function = {key: checks.text(key, item.get(key)) for key in ("name", "arguments")}
            call = {"id": _call_id(item), "type": "function", "function": function}
            _answer(messages, without=()).setdefault("tool_calls", []).append(call)
        case "function_call_output":
            content = _content(item, "output")
            messages.append({"role": "tool", "tool_call_id": _call_id(item), "content": content})
        case "item_reference":
            raise InputError("The server stores no items. Send the item itself.")
        case other:
            raise InputError(
                f"The type {checks.show(other)} is not supported. "
                f"Use one of {', '.join(_ITEM_TYPES)}."
            )


def _answer(messages: list[Json], *, without: tuple[str, ...]) -> Json:
    """Returns the last message if it is the assistant's and lacks these keys, or adds one."""
    last = messages[-1] if messages else {}
    if last.get("role") != "assistant" or any(key in last for key in without):
        messages.append({"role": "assistant"})
    return messages[-1]


def _content(item: Json, key: str = "content") -> object:
    """A chat takes the parts as they are, and checks them."""
    content = item.get(key)
    if not isinstance(content, str | list):
        raise InputError(f"{key} must be a string or a list of parts, got {checks.show(content)}.")
    if isinstance(content, list):
        for part in content:
            if isinstance(part, dict) and part.get("file_id") is not None:
                raise InputError(
                    "file_id finds nothing, since the server stores no files. "
                    "Send file_data or image_url."
                )
    return content


def _reasoning_text(item: Json) -> str:
    parts = checks.items("content", item.get("content") or item.get("summary") or [])
    texts = [checks.mapping("each part", part).get("text") for part in parts]
    if not texts and item.get("encrypted_content"):
        raise InputError("The model cannot read another service's encrypted reasoning. Remove it.")
    return "\n".join(checks.text("The text of each part", text) for text in texts)


def _call_id(item: Json) -> str:
    return checks.text("call_id", item.get("call_id"))
