"""What a caller hands to `Frontend.prepare`. Unlike the frontend, this imports no torch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from lorgnette.core.answer_markers import ToolGrammar
from lorgnette.core.lora_request import LoRARequest
from lorgnette.core.request import LoopCheck
from lorgnette.core.sampling import SamplingParams

if TYPE_CHECKING:
    from lorgnette.inputs.prompts import PlannedPrompt


@dataclass(frozen=True)
class RawRequest:
    """What a caller asks for. None of it has been checked."""

    # One of the `plan_` methods of `Frontend`, bound to the caller's prompt and to `lora`.
    # `prepare` calls it, because it is slow: it tokenizes, and downloads and decodes the images.
    plan_prompt: Callable[[], "PlannedPrompt"]
    params: SamplingParams | None = None  # None asks for the model's defaults
    lora: LoRARequest | None = None
    # If True, max_tokens shrinks to fit the context, where otherwise the request would be refused.
    max_tokens_is_default: bool = False
    expected_text: str = ""
    is_looping: LoopCheck | None = None
    tool_grammar: ToolGrammar | None = None
    thinking_token_budget: int | None = None
