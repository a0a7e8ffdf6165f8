"""The processes of ranks 1 and up. They live and die together."""

import math
import select
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lorgnette.core.errors import EngineError
from lorgnette.system.channel import cause_of_death, spawn


class Workers:
    def __init__(self, count: int, patience: float) -> None:
        self.scratch = Path(tempfile.mkdtemp(prefix="lorgnette-"))
        self.on_failure: Callable[[], None] = lambda: None
        started = [spawn("lorgnette.engine.parallel.worker", self.scratch) for _ in range(count)]
        self.processes, self._channels = (
            [each[0] for each in started],
            [each[1] for each in started],
        )
        self._patience, self._cause, self._failing = patience, "", threading.RLock()
        self._deadline = math.inf
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()

    @contextmanager
    def exchange(self) -> Iterator[None]:
        """Work that all ranks do together. After any fault in it they are out of step for good."""
        self.check()
        self._deadline = time.monotonic() + self._patience  # NCCL's own limit would raise nothing
        try:
            yield
        except Exception as error:
            raise self._fail_with(error) from error
        finally:
            self._deadline = math.inf
        self.check()  # an aborted collective leaves wrong numbers, not an error

    def send(self, rank: int, order: object) -> None:
        """A failure shows in the next `check`."""
        channel = self._channels[rank - 1]
        try:
            channel.connection.settimeout(self._patience)
            channel.send(order)
        except OSError as error:
            self._fail_with(error)

    def send_all(self, order: object) -> None:
        for index in range(len(self._channels)):
            self.send(index + 1, order)

    def answers(self) -> list[Any]:
        """One from each, while they start. Raises what one of them met."""
        answers = []
        for channel in self._channels:
            try:
                channel.connection.settimeout(None)  # weights may come from a slow disk
                answers.append(channel.receive())
            except (EOFError, OSError) as error:
                raise self._fail_with(error) from None
            if isinstance(answers[-1], Exception):
                raise answers[-1]
        return answers

    def check(self) -> None:
        if self._cause:
            with self._failing:  # until none is left
                raise EngineError(f"The engine {self._cause}")

    def close(self) -> None:
        self._fail("has been shut down. Start another.")
        if self._watcher is not threading.current_thread():
            self._watcher.join()
        for channel in self._channels:
            channel.close()

    def _watch(self) -> None:
        poll, descriptors = (
            select.poll(),
            [channel.connection.fileno() for channel in self._channels],
        )
        for descriptor in descriptors:
            poll.register(descriptor, select.POLLHUP)
        while not (ended := poll.poll(1000)):
            if time.monotonic() > self._deadline:
                self._fail(
                    f"waited {self._patience:g} s for its workers. Restart it, or raise limits.step_seconds."
                )
        index = descriptors.index(ended[0][0])
        if not self._cause:
            self._fail(
                f"lost its worker of rank {index + 1}, which {cause_of_death(self.processes[index])}"
            )

    def _fail_with(self, error: Exception) -> EngineError:
        self._watcher.join(
            0.5
        )  # a worker's death is the likelier cause, and the more useful one to name
        self._fail(f"failed in a pass that its processes share ({error}). Restart it.")
        return EngineError(f"The engine {self._cause}")

    def _fail(self, cause: str) -> None:
        with self._failing:
            if self._cause:
                return
            self._cause = cause
            for process in self.processes:
                process.kill()
            self.on_failure()
            for process in self.processes:
                process.wait()
            shutil.rmtree(self.scratch, ignore_errors=True)
