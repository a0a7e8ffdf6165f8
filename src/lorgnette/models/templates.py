"""Chat templates for the families whose authors format prompts in code and ship no template."""

import json

CHATML_MESSAGE = "<|im_start|>{{ role }}\n{{ text }}<|im_end|>\n"

_REFUSE_SYSTEM_MESSAGE = (
    "{{ raise_exception('This model takes no system message. "
    "Put its text in the first user message.') }}"
)


def chat_template(
    message: str,
    *,
    start: str = "",
    default_system: str | None = None,
    assistant_role: str = "assistant",
) -> str:
    """Returns a Jinja template that writes `start` and then each message of a conversation.

    Args:
        message: Jinja for one message, in which the variables `role` and `text` are set.
        default_system: The system message for a conversation that has none. None means that the
            model takes no system message, so the template refuses one.
        assistant_role: What the model calls the assistant's role.
    """
    default_messages = []
    if default_system:
        default_messages.append({"role": "system", "content": default_system})
    on_system_message = _REFUSE_SYSTEM_MESSAGE if default_system is None else ""
    # The prompt for the answer is the part of a message that comes before its text.
    message_opening = message.split("{{ text")[0]

    pieces = [
        start,
        "{% if messages[0].role != 'system' %}",
        _set("messages", f"{json.dumps(default_messages, ensure_ascii=False)} + messages"),
        "{% endif %}",
        "{% for message in messages %}",
        "{% if message.role == 'system' %}",
        on_system_message,
        "{% endif %}",
        _set("role", f"'{assistant_role}' if message.role == 'assistant' else message.role"),
        _set("text", "message.content"),
        message,
        "{% endfor %}",
        "{% if add_generation_prompt %}",
        _set("role", f"'{assistant_role}'"),
        message_opening,
        "{% endif %}",
    ]
    return "".join(pieces)


def _set(variable: str, expression: str) -> str:
    """Returns Jinja's assignment statement."""
    return f"{{% set {variable} = {expression} %}}"
