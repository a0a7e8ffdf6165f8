"""What the engine is asked to do."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tokenizers import Tokenizer

from lorgnette.core.lora_request import LoRARequest
from lorgnette.core.prompt import Prompt
from lorgnette.core.sampling import SamplingParams

# Given the answer so far, says whether the model is stuck in a loop. It must be picklable, since
# the engine may run in another process.
LoopCheck = Callable[[str], bool]
TokenIds = tuple[int, ...]

# In characters. The engine indexes an expected text between two steps, while all requests wait.
LONGEST_EXPECTED_TEXT = 1 << 18


@dataclass(frozen=True)
class AdapterVocabulary:
    """What the engine uses in place of the model's own, if an adapter's folder differs in it."""

    stop_ids: frozenset[int]
    markup_ids: frozenset[int]
    tokenizer: Tokenizer | None = None  # None stands for the model's


@dataclass(frozen=True)
class Request:
    """The frontend has checked all of this against the model, so the engine trusts it."""

    id: str
    prompt: Prompt
    params: SamplingParams
    adapters: tuple[Path, ...] = ()  # PEFT folders, each applied on top of the one before
    lora_request: LoRARequest | None = None  # only echoed in the outputs
    grammar: str | None = None  # `params.structured_outputs`, compiled for llguidance
    bad_words_token_ids: tuple[TokenIds, ...] = ()  # each spelling of `params.bad_words`
    streaming: bool = False  # whether deltas are reported before the request ends
    is_looping: LoopCheck | None = None
    # A text that the answer is expected to follow. Draft tokens are taken from it, for speed.
    expected_text: str = ""
    vocabulary: AdapterVocabulary | None = None
