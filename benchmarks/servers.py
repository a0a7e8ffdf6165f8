"""Starts `lorgnette serve` or llama-server on loopback, and stops it afterwards."""

import json
import socket
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPResponse
from time import perf_counter, sleep
from typing import Any

Json = dict[str, Any]

_HOST = "127.0.0.1"
_LOAD_SECONDS = 300
_POLL_SECONDS = 0.05
_SHOWN_BYTES = 2000  # of a log or of an error's body
_LLAMA_CONTEXT = 8192  # granite-docling's, for each slot


@contextmanager
def serving(command: Sequence[str]) -> Iterator[int]:
    """Yields the server's port once it is ready. If it fails, this exits and shows its log."""
    with socket.create_server((_HOST, 0)) as probe:
        port = probe.getsockname()[1]
    command = [*command, "--host", _HOST, "--port", str(port)]
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, stdout=log, stderr=log) as server,
    ):
        try:
            _wait_until_ready(server, port)
            yield port
        except OSError as error:
            log.seek(0)
            tail = log.read()[-_SHOWN_BYTES:].decode(errors="replace")
            raise SystemExit(f"The server failed ({error}). Its log ends:\n{tail}") from None
        finally:
            server.kill()


@contextmanager
def request(port: int, route: str, body: Json | None = None) -> Iterator[HTTPResponse]:
    """Sends a GET, or a POST if there is a body. Raises OSError unless the status is 200."""
    with closing(HTTPConnection(_HOST, port)) as connection:
        if body is None:
            connection.request("GET", route)
        else:
            headers = {"Content-Type": "application/json"}
            connection.request("POST", route, json.dumps(body), headers)
        response = connection.getresponse()
        if response.status != 200:
            cause = response.read(_SHOWN_BYTES).decode(errors="replace")
            raise OSError(f"{route} gave the status {response.status}: {cause}")
        yield response


def llama_settings(threads: int, slots: int) -> list[str]:
    """Returns the flags that give llama-server its threads, and a whole context for each slot."""
    return f"-t {threads} -tb {threads} -np {slots} -c {_LLAMA_CONTEXT * slots}".split()


def _wait_until_ready(server: subprocess.Popen[bytes], port: int) -> None:
    deadline = perf_counter() + _LOAD_SECONDS
    while True:
        try:
            with request(port, "/health"):
                return
        except OSError:
            if server.poll() is not None or perf_counter() > deadline:
                raise
            sleep(_POLL_SECONDS)
