"""What passes between an engine process and its parent.

Messages are pickled. The channel is a socket pair that no other process can reach, and it carries only objects that
we built, never a client's bytes.
"""

import pickle
import socket
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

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
    loaded: dict[str, bytes | Exception] = field(default_factory=dict)  # by token: the vision digest, or the refusal
    metrics: dict[str, float] = field(default_factory=dict)
    adapters: tuple[set[str], set[str]] = (set(), set())  # names, of running and of waiting requests
    time: float = 0.0


def failed(request: "Request") -> RequestOutput:
    """The end of a request that never got into the engine."""
    ends = [CompletionOutput(index, "", [], finish_reason="error") for index in range(request.params.n)]
    return RequestOutput(request.id, None, [], None, ends, True, lora_request=request.lora_request)


class Channel:
    """One thread may send while another receives."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self._file = connection.makefile("rb")

    def send(self, message: object) -> None:
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        self.connection.sendall(len(data).to_bytes(8, "little") + data)

    def receive(self) -> Any:
        return pickle.loads(self._read(int.from_bytes(self._read(8), "little")))

    def close(self) -> None:
        self._file.close()
        self.connection.close()

    def _read(self, count: int) -> bytes:
        if len(data := self._file.read(count)) < count:
            raise EOFError
        return data
