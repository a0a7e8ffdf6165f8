"""From the dicts in which callers write a conversation to checked messages."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from lorgnette.core import checks
from lorgnette.core.errors import InputError
from lorgnette.inputs.embedding_forms import UnreadEmbeddings
from lorgnette.inputs.policy import CallerPolicy
from lorgnette.inputs.prompt_embeddings import MarkedEmbeddings, is_embeddings_part
from lorgnette.inputs.sizes import CharacterBudget

_ROLES = ("system", "developer", "user", "assistant", "tool")
_TEXT_TYPES = ("text", "input_text", "output_text")
# Each type of image part, with the key under which the part holds its image.
_IMAGE_KEYS = {
    "image_url": "image_url",
    "input_image": "image_url",
    "image_pil": "image_pil",
    "image": "image",
    "image_embeds": "image_embeds",
}


@dataclass(frozen=True, eq=False)
class ImagePart:
    source: object  # a URL, a path, pixels or embeddings, which have not been looked at


Part = str | ImagePart


@dataclass(frozen=True)
class CheckedMessage:
    role: str
    parts: list[Part]
    content_is_string: bool  # whether the caller wrote a string rather than a list of parts
    fields: dict[Any, Any]  # all but the content, such as the role and a name, unchecked

    @property
    def images(self) -> list[object]:
        return [part.source for part in self.parts if isinstance(part, ImagePart)]

    def with_text(self, text: str) -> Self:
        """Returns this message with a paragraph added at its end."""
        *parts, last = self.parts
        if isinstance(last, ImagePart):
            return replace(self, parts=[*self.parts, text])
        if last:
            text = f"{last}\n\n{text}"
        return replace(self, parts=[*parts, text])


def check_message(
    name: str,
    message: object,
    budget: CharacterBudget,
    policy: CallerPolicy,
    embeddings: MarkedEmbeddings,
) -> CheckedMessage:
    """`name` says in errors which message this is. Its content is spent from `budget`."""
    budget.require_room_for(message)
    fields = checks.mapping(name, message)
    role = fields.get("role")
    if role not in _ROLES:
        raise InputError(
            f"{name}.role must be one of {', '.join(_ROLES)}, got {checks.show(role)}."
        )
    # Clients and templates each know an earlier answer's reasoning by one of two names.
    reasoning = fields.get("reasoning") or fields.get("reasoning_content")
    if reasoning and is_embeddings_part(reasoning):
        reasoning = embeddings.mark(reasoning)
    if reasoning:
        fields |= {"reasoning": reasoning, "reasoning_content": reasoning}
    content = fields.pop("content", None)
    # An assistant's message may hold nothing but tool calls.
    if content is None and role != "assistant":
        raise InputError(f"{name} has no content. Give a string or a list of parts.")
    parts = _check_content(f"{name}.content", content, budget, policy, embeddings)
    return CheckedMessage(role, parts, isinstance(content, str), fields)


def may_have_images(messages: object) -> bool:
    """Takes a quick look at unchecked messages. An iterator is left unread, so it may have some."""
    for message in _peek(messages):
        content = message.get("content") if isinstance(message, Mapping) else None
        if isinstance(content, Iterator) or any(map(_is_image_part, _peek(content))):
            return True
    return isinstance(messages, Iterator)


def _peek(items: object) -> Iterable[object]:
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Collection):
        return ()
    return items


def _is_image_part(part: object) -> bool:
    if not isinstance(part, Mapping):
        return isinstance(part, ImagePart)
    part_type = part.get("type") or _implied_type(part)
    return isinstance(part_type, str) and part_type in _IMAGE_KEYS


def _check_content(
    name: str,
    content: object,
    budget: CharacterBudget,
    policy: CallerPolicy,
    embeddings: MarkedEmbeddings,
) -> list[Part]:
    if content is None:
        content = ""
    if isinstance(content, str):
        return [_check_part(name, content, budget, policy)]
    parts: list[Part] = []
    for index, part in enumerate(budget.items(name, content) or [""]):
        if is_embeddings_part(part):
            parts.append(embeddings.mark(part))
            budget.spend_on(parts[-1])
        else:
            parts.append(_check_part(f"{name}[{index}]", part, budget, policy))
    return parts


def _check_part(name: str, part: object, budget: CharacterBudget, policy: CallerPolicy) -> Part:
    if isinstance(part, ImagePart):
        return part  # The server has put a file's pages in its place. JSON cannot give this type.
    if isinstance(part, str):
        part = {"text": part}
    if not isinstance(part, Mapping):
        raise InputError(f"{name} must be a dict, got {checks.show(part)}.")
    budget.spend_on(part.get("text"))

    part_type = part.get("type") or _implied_type(part)
    if part_type in _TEXT_TYPES:
        return checks.text(f"The text of {name}", part.get("text"))
    if part_type == "refusal":  # what an earlier answer said in place of its text
        budget.spend_on(part.get("refusal"))
        return checks.text(f"The refusal of {name}", part.get("refusal"))
    if isinstance(part_type, str) and part_type in _IMAGE_KEYS:
        return _check_image_part(name, part, part_type, policy)

    supported = [*_TEXT_TYPES, *_IMAGE_KEYS]
    if not policy.may_pass_objects:
        supported.remove("image_pil")
        supported.append("file")
    raise InputError(
        f"{name} has type {checks.show(part_type)}, which is not supported. "
        f"Use one of {', '.join(supported)}."
    )


def _implied_type(part: Mapping[str, Any]) -> str | None:
    """As in vLLM, a part without a type is known by its key."""
    for part_type in ("text", *_IMAGE_KEYS):
        if part_type in part:
            return part_type
    return None


def _check_image_part(
    name: str, part: Mapping[str, Any], part_type: str, policy: CallerPolicy
) -> ImagePart:
    if part_type == "image_pil" and not policy.may_pass_objects:
        raise InputError(
            f"{name} has type {part_type}, which a server does not take. Send an image_url."
        )
    key = _IMAGE_KEYS[part_type]
    source = part.get(key)
    if part_type == "image_embeds" and source is not None:
        return ImagePart(UnreadEmbeddings(source))  # `ImageReader` knows if they are enabled.
    if isinstance(source, Mapping):
        source = source.get("url")
    # A uuid only saves vLLM a hash. Our caches know an image by its content, so it is never read.
    if source is None and part.get("uuid") is not None:
        raise InputError(f"{name} has only a uuid, which finds no image. Put it under {key!r} too.")
    if source is None:
        raise InputError(f"{name} holds no image. Put it under {key!r}.")
    if not isinstance(source, str) and not policy.may_pass_objects:
        raise InputError(f"The image of {name} must be a URL, got {checks.show(source)}.")
    return ImagePart(source)
