"""Chat templates, in the Jinja dialect of transformers. They come with a download, so they run in a sandbox."""

import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import CallBlock
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from lorgnette.core.errors import InputError

Message = Mapping[str, Any]

_END = "\udfff"  # a lone surrogate, which valid text never holds


class Allowance:
    """Counts one prompt's characters, so that a text far beyond any context is refused before it costs much."""

    def __init__(self, most: float = math.inf) -> None:
        self._most = self._left = most

    def spend(self, characters: int) -> None:
        self._left -= characters
        if self._left < 0:
            raise InputError(
                f"The prompt has over {self._most:,} characters, far more than fit in max_model_len. Shorten it."
            )


def render(
    template: str,
    messages: Sequence[Message],
    variables: Mapping[str, Any],
    *,
    open_end: bool = False,
    longest: float = math.inf,
) -> str:
    """With `open_end`, the text stops where the last message's does, for the model to carry on."""
    if open_end:
        if variables.get("add_generation_prompt"):
            raise InputError("continue_final_message needs add_generation_prompt=False.")
        messages = [*messages[:-1], _with_suffix(messages[-1], _END + " ")]
    pieces, allowance = [], Allowance(longest)
    try:
        for piece in _compiled(template).generate(
            {"tools": None, "documents": None, **variables, "messages": messages}
        ):
            allowance.spend(len(piece))  # a template may repeat a variable for each message
            pieces.append(piece)
    except InputError:
        raise
    except Exception as error:  # a template can raise whatever Python can
        words = re.sub(r" at 0x[0-9a-fA-F]+|[\ud800-\udfff]", "", str(error)[:1000])
        raise InputError(f"The chat template failed: {words[:200]}") from error
    text = "".join(pieces)
    if not open_end:
        return text
    head, found, rest = text.rpartition(_END)
    if not found:
        raise InputError(
            "continue_final_message is set, but the chat template leaves the last message out."
        )
    head = re.sub(_END + " ?", "", head)  # a template may write the message twice
    return (
        head if rest.startswith(" ") else head.rstrip()
    )  # a template that dropped our space trims


def understands(
    template: str, variables: Mapping[str, Any], *, parts: bool, longest: float = math.inf
) -> bool:
    """Whether the template writes out content that is given as a list of parts, or else as a string."""
    probe = "one\ntwo"  # a template that merely prints the list would spell the newline out
    content = [{"type": "text", "text": probe}] if parts else probe
    try:
        return probe in render(
            template, [{"role": "user", "content": content}], variables, longest=longest
        )
    except InputError:
        return False


def _with_suffix(message: Message, suffix: str) -> Message:
    content = message.get("content")
    if isinstance(content, str):
        return {**message, "content": content + suffix}
    if not content or "text" not in content[-1]:
        raise InputError("continue_final_message needs a last message that ends with text.")
    return {
        **message,
        "content": [*content[:-1], {**content[-1], "text": content[-1]["text"] + suffix}],
    }


class _Generation(Extension):
    """`{% generation %}` marks the assistant's words for trainers, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> CallBlock:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return CallBlock(self.call_method("_body"), [], [], body, lineno=line)

    def _body(self, caller: Callable[[], str]) -> str:
        return caller()


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@lru_cache(maxsize=16)
def _compiled(template: str) -> jinja2.Template:
    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
    )
    # Jinja's own tojson escapes for HTML.
    jinja.filters["tojson"] = lambda value, ensure_ascii=False, **options: json.dumps(
        value, ensure_ascii=ensure_ascii, **options
    )
    jinja.globals["raise_exception"] = _raise_exception
    jinja.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
    return jinja.from_string(template)
