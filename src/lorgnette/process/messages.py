"""What passes between an engine process and its parent."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from lorgnette.core.outputs import CompletionOutput, RequestOutput

if TYPE_CHECKING:
    from lorgnette.engine.request import Request


@dataclass(frozen=True)
class Abort:
    request_id: str


@dataclass(frozen=True)
class Load:
    """Asks for an adapter now, to learn whether it is sound."""

    token: str
    folders: tuple[Path, ...]
    afresh: bool = False


@dataclass(frozen=True)
class Ready:
    max_model_len: int
    description: str


@dataclass
class Report:
    """What has happened since the last one. It is also the engine's heartbeat."""

    outputs: list[RequestOutput] = field(default_factory=list)  # only what is new
    loaded: dict[str, bytes | Exception] = field(
        default_factory=dict
    )  # by token: the vision digest, or the refusal
    metrics: dict[str, float] = field(default_factory=dict)
    adapters: tuple[set[str], set[str]] = (
        set(),
        set(),
    )  # names, of running and of waiting requests
    time: float = 0.0


def failed(request: "Request") -> RequestOutput:
    """The end of a request that never got into the engine."""
    ends = [
        CompletionOutput(index, "", [], finish_reason="error") for index in range(request.params.n)
    ]
    return RequestOutput(request.id, None, [], None, ends, True, lora_request=request.lora_request)
