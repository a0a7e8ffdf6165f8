"""Messages between two processes, over a socket pair that no other process can reach."""

import json
import math
import pickle
import select
import socket
import time
from enum import Enum
from typing import Any

PAYLOAD = "payload"  # In a JSON message, this key may hold bytes, which travel as they are.

_LENGTH_BYTES = 8
_LARGEST_JSON_FRAME = 1 << 30  # A child that a bad file has corrupted may claim any length.


class Codec(Enum):
    """How messages are written as bytes.

    Unpickling runs code. So PICKLE is only for a child that we trust as much as ourselves, and a
    child that parses a stranger's file or grammar must use JSON.
    """

    PICKLE = "pickle"
    JSON = "json"

    def encode(self, message: Any) -> bytes:
        if self is Codec.PICKLE:
            return pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        fields = dict(message)
        payload: bytes = fields.pop(PAYLOAD, b"")
        return b"\n".join([json.dumps(fields).encode(), payload])

    def decode(self, frame: bytearray) -> Any:
        if self is Codec.PICKLE:
            return pickle.loads(frame)
        # JSON escapes the newlines in its strings, so the first one ends it.
        end = frame.index(b"\n")
        message = json.loads(frame[:end])
        if not isinstance(message, dict):
            raise ValueError("A JSON message must be an object.")
        if end + 1 < len(frame):
            message[PAYLOAD] = memoryview(frame)[end + 1 :]
        return message


class Channel:
    """One end of the socket pair. One thread may send while another receives.

    A deadline is a value of `time.monotonic()`, and passing it raises TimeoutError. The other
    end's closing raises EOFError or OSError.
    """

    def __init__(self, connection: socket.socket, codec: Codec) -> None:
        connection.setblocking(False)
        self.connection = connection
        self.codec = codec

    def send(self, message: object, deadline: float = math.inf) -> None:
        frame = self.codec.encode(message)
        unsent = memoryview(len(frame).to_bytes(_LENGTH_BYTES, "little") + frame)
        while unsent:
            self._wait(select.POLLOUT, deadline)
            unsent = unsent[self.connection.send(unsent) :]

    def receive(self, deadline: float = math.inf) -> Any:
        return self.codec.decode(self.receive_frame(deadline))

    def receive_frame(self, deadline: float = math.inf) -> bytearray:
        """Returns the next message without decoding it."""
        length = int.from_bytes(self._read(_LENGTH_BYTES, deadline), "little")
        if self.codec is Codec.JSON and length > _LARGEST_JSON_FRAME:
            raise ValueError(f"A message of {length} bytes is too long.")
        return self._read(length, deadline)

    def _read(self, count: int, deadline: float) -> bytearray:
        data = bytearray(count)
        unfilled = memoryview(data)
        while unfilled:
            self._wait(select.POLLIN, deadline)
            received = self.connection.recv_into(unfilled)
            if received == 0:
                raise EOFError
            unfilled = unfilled[received:]
        return data

    def _wait(self, event: int, deadline: float) -> None:
        # The socket's own timeout would be shared by the sending and the receiving thread.
        milliseconds = None
        if deadline < math.inf:
            milliseconds = max(0, 1000 * (deadline - time.monotonic()))
        poll = select.poll()
        poll.register(self.connection, event)
        if not poll.poll(milliseconds):
            raise TimeoutError
