"""From chat messages to the text of a prompt and its images, with the users' words kept as text."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from lorgnette.core import checks
from lorgnette.core.errors import InputError
from lorgnette.core.tokens import special_tokens
from lorgnette.inputs.escaping import Escaper
from lorgnette.inputs.templates import Allowance, Message, render, understands
from lorgnette.inputs.tokenizer import Tokenizer
from lorgnette.models.family import Family

ROLES = ("system", "developer", "user", "assistant", "tool")
CONTENT_FORMATS = ("auto", "string", "openai")

_TEXT_TYPES = ("text", "input_text", "output_text")
_IMAGE_KEYS = {
    "image_url": "image_url",
    "input_image": "image_url",
    "image_pil": "image_pil",
    "image": "image",
    "image_embeds": "image_embeds",
}
_OBJECT_TYPES = ("image_pil", "image_embeds")
_ITEM_COST = 4  # in characters, so that millions of empty items are refused too


@dataclass(frozen=True)
class ChatOptions:
    template: str | None = None
    content_format: str = "auto"
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    variables: Mapping[str, Any] = field(default_factory=dict)  # `tools` is one of them

    def __post_init__(self) -> None:
        checks.flag("add_generation_prompt", self.add_generation_prompt)
        checks.flag("continue_final_message", self.continue_final_message)
        if self.content_format not in CONTENT_FORMATS:
            got = checks.show(self.content_format)
            raise InputError(
                f"chat_template_content_format must be one of {', '.join(CONTENT_FORMATS)}, got {got}."
            )
        for name in (
            "messages",
            "add_generation_prompt",
            "continue_final_message",
            "chat_template",
        ):
            if name in self.variables:
                raise InputError(
                    f"chat_template_kwargs cannot set {name}. Pass it as an argument of its own."
                )


def read_template(template: Any) -> str | None:
    """`chat_template` is a template or the path of one."""
    if template is None:
        return None
    if "{" in checks.text(
        "chat_template", str(template) if isinstance(template, Path) else template
    ):
        return str(template)
    try:
        return Path(template).read_text(encoding="utf-8")
    except (OSError, ValueError):
        raise InputError(
            f"chat_template is neither Jinja nor a readable file: {checks.show(str(template))}."
        ) from None


class ChatWriter:
    def __init__(
        self,
        family: Family,
        tokenizer: Tokenizer,
        default_variables: Mapping[str, Any],
        *,
        longest: float = math.inf,
        remote: bool = False,
    ) -> None:
        self._longest, self._remote = longest, remote
        self._tokenizer = tokenizer
        self._placeholder = family.placeholder
        self._own_template, self._own_format = (
            family.checkpoint.chat_template,
            family.content_format,
        )
        self._default_variables = default_variables
        special = special_tokens(family.checkpoint.tokenizer)
        markers = {*special.values(), *filter(None, [family.placeholder])} - family.task_tags
        self._typed = Escaper(markers)
        # An earlier answer, or the start of one, is in the model's own markup.
        self._answered = Escaper(markers - {special.get(token) for token in family.markup_ids})

    def write(self, messages: Any, options: ChatOptions) -> tuple[str, list[Any]]:
        """The text, with `escaping.MARK` inside each typed marker, and the sources of its images in order."""
        try:
            return self._write(messages, options, Allowance(self._longest))
        except RecursionError:
            raise InputError(
                "messages, tools or chat_template_kwargs are nested too deeply. Flatten them."
            ) from None

    def _write(
        self, messages: Any, options: ChatOptions, allowance: Allowance
    ) -> tuple[str, list[Any]]:
        template = self._tokenizer.template(options.template)
        variables = {
            **self._tokenizer.special_tokens_map,
            **self._default_variables,
            **self._protected("chat_template_kwargs", options.variables, allowance),
        }
        content_format = options.content_format
        if content_format == "auto" and template == self._own_template:
            content_format = self._own_format
        auto = content_format == "auto"
        takes = partial(understands, template, variables, longest=self._longest)
        takes_parts = takes(parts=True) if auto else content_format == "openai"
        takes_strings = not takes_parts or (auto and takes(parts=False))

        conversation: list[Message] = []
        images: list[Any] = []
        for index, message in enumerate(checks.items("messages", messages)):
            name = f"messages[{index}]"
            message = checks.mapping(name, message)
            if (role := message.get("role")) not in ROLES:
                raise InputError(
                    f"{name}.role must be one of {', '.join(ROLES)}, got {checks.show(role)}."
                )
            given = message.pop("content", None)
            if given is None and role != "assistant":  # which may hold only tool calls
                raise InputError(f"{name} has no content. Give a string or a list of parts.")
            parts, sources = _parts(
                f"{name}.content", "" if given is None else given, allowance, self._remote
            )
            if sources and self._placeholder is None:
                raise InputError(
                    f"{self._tokenizer.name_or_path} reads text only. Remove the image from {name}."
                )
            as_string = not takes_parts or (takes_strings and isinstance(given, str))
            content = self._content(
                parts, self._answered if role == "assistant" else self._typed, as_string
            )
            conversation.append(self._protected(name, message, allowance) | {"content": content})
            images += sources
        if not conversation:
            raise InputError("messages is empty. Give at least one message.")
        variables["add_generation_prompt"] = options.add_generation_prompt
        text = render(
            template,
            conversation,
            variables,
            open_end=options.continue_final_message,
            longest=self._longest,
        )
        return text, images

    def _content(
        self, parts: list[str | None], protector: Escaper, as_string: bool
    ) -> str | list[dict[str, str]]:
        """`parts` are texts, and None for each image."""
        placeholder = self._placeholder or ""
        texts = [part for part in parts if part is not None]
        image_count = len(parts) - len(texts)
        placed = image_count > 0 and sum(text.count(placeholder) for text in texts) == image_count
        if as_string:
            runs = [text.split(placeholder) if placed else [text] for text in texts]
            lines = [placeholder.join(map(protector.protect, each)) for each in runs]
            return "\n".join(lines if placed else [placeholder] * image_count + lines)
        if placed:
            parts = []
            for text in texts:
                parts += [
                    part for run in text.split(placeholder) for part in (None, run) if part != ""
                ][1:]
        return [
            {"type": "image"} if part is None else {"type": "text", "text": protector.protect(part)}
            for part in parts
        ]

    def _protected(self, name: str, value: Any, allowance: Allowance) -> Any:
        """Templates may print any field, such as a speaker's name or a tool's description."""
        allowance.spend(_cost(value))
        if isinstance(value, str):
            return self._typed.protect(checks.text(name, value))
        if isinstance(value, Mapping):
            return {
                self._protected(name, key, allowance): self._protected(name, item, allowance)
                for key, item in value.items()
            }
        return (
            [self._protected(name, item, allowance) for item in value]
            if isinstance(value, list | tuple)
            else value
        )


def _cost(value: Any) -> int:
    return max(_ITEM_COST, len(value) if isinstance(value, str) else 0)


def _parts(
    name: str, content: Any, allowance: Allowance, remote: bool
) -> tuple[list[str | None], list[Any]]:
    """A message's texts with None in the place of each image, and the images' sources."""
    parts: list[str | None] = []
    sources = []
    for index, part in enumerate(
        [content] if isinstance(content, str) else checks.items(name, content) or [""]
    ):
        where = name if isinstance(content, str) else f"{name}[{index}]"
        part = {"text": part} if isinstance(part, str) else checks.mapping(where, part)
        kind = part.get("type") or next(
            (key for key in ("text", *_IMAGE_KEYS) if key in part), None
        )
        allowance.spend(_cost(part.get("text")))
        if remote and kind in _OBJECT_TYPES:
            raise InputError(
                f"{where} has type {kind}, which a server does not take. Send an image_url."
            )
        if kind in _TEXT_TYPES:
            parts.append(checks.text(f"The text of {where}", part.get("text")))
        elif isinstance(kind, str) and kind in _IMAGE_KEYS:
            source = part.get(_IMAGE_KEYS[kind])
            if (source := source.get("url") if isinstance(source, Mapping) else source) is None:
                raise InputError(f"{where} holds no image. Put it under {_IMAGE_KEYS[kind]!r}.")
            if remote and not isinstance(source, str):
                raise InputError(f"The image of {where} must be a URL, got {checks.show(source)}.")
            parts.append(None)
            sources.append(source)
        else:
            supported = ", ".join(
                each
                for each in (*_TEXT_TYPES, *_IMAGE_KEYS)
                if not (remote and each in _OBJECT_TYPES)
            )
            raise InputError(
                f"{where} has type {checks.show(kind)}, which is not supported. Use one of {supported}."
            )
    return parts, sources
