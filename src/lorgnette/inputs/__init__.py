"""From what a caller writes (text, messages, images) to what the engine reads."""

from typing import Any, NotRequired, TypedDict


class _PromptExtras(TypedDict):
    multi_modal_data: NotRequired[dict[str, Any] | None]
    mm_processor_kwargs: NotRequired[dict[str, Any] | None]
    multi_modal_uuids: NotRequired[dict[str, Any] | None]
    cache_salt: NotRequired[str | None]


class TextPrompt(_PromptExtras):
    prompt: str


class TokensPrompt(_PromptExtras):
    prompt_token_ids: list[int]
    prompt: NotRequired[str]  # This is only echoed in the output.


PromptType = str | list[int] | TextPrompt | TokensPrompt

__all__ = ["PromptType", "TextPrompt", "TokensPrompt"]
