"""What passes between an engine process and its parent, beside the `Request` itself."""

from dataclasses import dataclass, field
from pathlib import Path

from lorgnette.core.outputs import CompletionOutput, RequestOutput
from lorgnette.core.request import Request
from lorgnette.core.token_histogram import TokenHistogram


@dataclass(frozen=True)
class Abort:
    request_id: str


@dataclass(frozen=True)
class LoadAdapter:
    """Asks the engine to load an adapter now, so that a bad one is refused before any request."""

    call_id: str
    folders: tuple[Path, ...]
    afresh: bool = False  # Read the last folder's files again, even if they look unchanged.


@dataclass(frozen=True)
class Ready:
    """The engine's first message, once the model is loaded."""

    max_model_len: int
    description: str
    on_gpu: bool
    num_kv_blocks: int


@dataclass
class EngineUpdate:
    """What has happened since the last update. It also serves as the engine's heartbeat."""

    outputs: list[RequestOutput] = field(default_factory=list)  # deltas
    # For each `LoadAdapter`, by its call_id: the adapter's vision digest, or why it was refused.
    loaded: dict[str, bytes | Exception] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    step_tokens: TokenHistogram = field(default_factory=TokenHistogram)
    running_adapters: set[str] = field(default_factory=set)
    waiting_adapters: set[str] = field(default_factory=set)
    time: float = 0.0


def failed_output(request: Request) -> RequestOutput:
    """The only output of a request that never got into the engine."""
    choices = [
        CompletionOutput(index, "", [], finish_reason="error") for index in range(request.params.n)
    ]
    return RequestOutput(
        request_id=request.id,
        prompt=None,
        prompt_token_ids=[],
        prompt_logprobs=None,
        outputs=choices,
        finished=True,
        lora_request=request.lora_request,
    )
