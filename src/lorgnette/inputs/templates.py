"""Chat templates, in the Jinja dialect of transformers.

A template comes with a model or an adapter, so it runs in a sandbox that bounds its work.
"""

import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import CallBlock
from jinja2.parser import Parser

from lorgnette.core import checks
from lorgnette.core.errors import InputError
from lorgnette.inputs.sizes import CharacterBudget
from lorgnette.inputs.template_sandbox import BoundedSandbox, limited_work

Message = Mapping[str, Any]

_LONGEST_TEMPLATE = 1 << 20
# Where the output has no limit, a template may work as much as for a prompt of this length.
_LONGEST_LIKELY_PROMPT = 1 << 24
_END_MARK = "\udfff"  # This is a lone surrogate, which valid text never holds.
_ADDRESS_OR_SURROGATE = re.compile(r" at 0x[0-9a-fA-F]+|[\ud800-\udfff]")
_LONGEST_SEARCHED_ERROR = 1000
_LONGEST_SHOWN_ERROR = 200
_LONGEST_DATE_FORMAT = 1024  # A format can pad its fields, to hundreds of times its own length.


def read_template(template: object) -> str | None:
    """Takes the value of `chat_template`, which is a template or the path of one."""
    if template is None:
        return None
    if isinstance(template, Path):
        template = str(template)
    text = checks.text("chat_template", template, _LONGEST_TEMPLATE)
    if "{" in text:
        return text
    try:
        # Some editors start a file with a byte order mark, which must not enter every prompt.
        with Path(text).open(encoding="utf-8-sig") as file:
            content = file.read(_LONGEST_TEMPLATE + 1)
    except UnicodeDecodeError:
        raise InputError(
            f"chat_template names {checks.show(text)}, which is not UTF-8 text. Save it as UTF-8."
        ) from None
    except (OSError, ValueError):
        raise InputError(
            f"chat_template is neither Jinja nor a readable file: {checks.show(text)}."
        ) from None
    if len(content) > _LONGEST_TEMPLATE:
        raise InputError(
            f"chat_template names a file of over {_LONGEST_TEMPLATE:,} characters. "
            "Name the template's own file."
        )
    return content


def check_template(name: str, template: object) -> None:
    """Refuses a template that is too long or is not Jinja."""
    text = checks.text(name, template, _LONGEST_TEMPLATE)
    try:
        _compile(text)
    except (jinja2.TemplateError, SyntaxError, RecursionError) as error:
        cause = str(error)[:_LONGEST_SHOWN_ERROR]
        raise InputError(f"{name} is not valid Jinja ({cause}). Correct it.") from None


def render(
    template: str,
    messages: Sequence[Message],
    variables: Mapping[str, Any],
    *,
    continue_final_message: bool = False,
    max_characters: float = math.inf,
) -> str:
    """With `continue_final_message`, the text stops where that of the last message does."""
    if not continue_final_message:
        return _run(template, messages, variables, max_characters)
    if variables.get("add_generation_prompt"):
        raise InputError("continue_final_message needs add_generation_prompt=False.")

    # The mark shows where the message ends. The space after it shows whether the template trims.
    marked_message = _with_suffix(messages[-1], _END_MARK + " ")
    text = _run(template, [*messages[:-1], marked_message], variables, max_characters)
    before_mark, mark, after_mark = text.rpartition(_END_MARK)
    if not mark:
        raise InputError(
            "continue_final_message is set, but the chat template leaves the last message out."
        )
    # The template may have written the message more than once.
    before_mark = re.sub(_END_MARK + " ?", "", before_mark)
    if after_mark.startswith(" "):
        return before_mark
    return before_mark.rstrip()


def writes_content(
    template: str, variables: Mapping[str, Any], *, as_parts: bool, max_characters: float = math.inf
) -> bool:
    """Whether the template writes out content that is a list of parts, or else a string."""
    probe = "one\ntwo"  # A template that merely prints the list would write the newline as \n.
    content = [{"type": "text", "text": probe}] if as_parts else probe
    message = {"role": "user", "content": content}
    try:
        return probe in _run(template, [message], variables, max_characters)
    except InputError:
        return False


def _run(
    template: str, messages: Sequence[Message], variables: Mapping[str, Any], max_characters: float
) -> str:
    context = {"tools": None, "documents": None, **variables, "messages": messages}
    # The output can be far longer than the input, if the template repeats a variable.
    budget = CharacterBudget(max_characters)
    prompt_length = _LONGEST_LIKELY_PROMPT if math.isinf(max_characters) else int(max_characters)
    pieces = []
    try:
        compiled = _compile(template)
        with limited_work(prompt_length):
            for piece in compiled.generate(context):
                budget.spend(len(piece))
                pieces.append(piece)
    except InputError:
        raise
    except Exception as error:  # A template can raise whatever Python can.
        cause = _ADDRESS_OR_SURROGATE.sub("", str(error)[:_LONGEST_SEARCHED_ERROR])
        raise InputError(f"The chat template failed: {cause[:_LONGEST_SHOWN_ERROR]}") from error
    return "".join(pieces)


def _with_suffix(message: Message, suffix: str) -> Message:
    content = message.get("content")
    if isinstance(content, str):
        return {**message, "content": content + suffix}
    if not content or "text" not in content[-1]:
        raise InputError("continue_final_message needs a last message that ends with text.")
    last_part = {**content[-1], "text": content[-1]["text"] + suffix}
    return {**message, "content": [*content[:-1], last_part]}


@lru_cache(maxsize=16)
def _compile(template: str) -> jinja2.Template:
    jinja = BoundedSandbox(
        {"tojson": _to_json},
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=[loopcontrols, _GenerationTag],
    )
    jinja.globals["raise_exception"] = _raise_exception
    jinja.globals["strftime_now"] = _strftime_now
    return jinja.compile_bounded(template)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for trainers, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> CallBlock:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return CallBlock(self.call_method("_body"), [], [], body, lineno=line)

    def _body(self, caller: Callable[[], str]) -> str:
        return caller()


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Replaces Jinja's own filter, which escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(form: str) -> str:
    checks.text("The chat template's date format", form, _LONGEST_DATE_FORMAT)
    return datetime.now().strftime(form)
