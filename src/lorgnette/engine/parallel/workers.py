"""The processes of ranks 1 and up. They live and die together."""

import select
import shutil
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lorgnette.core.channel import cause_of_death, spawn
from lorgnette.core.errors import EngineError


class Workers:
    def __init__(self, count: int, patience: float) -> None:
        self.scratch = Path(tempfile.mkdtemp(prefix="lorgnette-"))
        self.on_failure: Callable[[], None] = lambda: None
        started = [spawn("lorgnette.engine.parallel.worker", self.scratch) for _ in range(count)]
        self.processes, self._channels = [each[0] for each in started], [each[1] for each in started]
        self._patience, self._cause, self._failing = patience, "", threading.RLock()
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()

    def send(self, rank: int, order: object) -> None:
        """A failure shows in the next `check`."""
        channel = self._channels[rank - 1]
        try:
            channel.connection.settimeout(self._patience)
            channel.send(order)
        except OSError as error:
            self.fail_with(error)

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
                raise self.fail_with(error) from None
            if isinstance(answers[-1], Exception):
                raise answers[-1]
        return answers

    def check(self) -> None:
        if self._cause:
            with self._failing:  # until none is left
                raise EngineError(f"The engine {self._cause}")

    def fail_with(self, error: Exception) -> EngineError:
        """A worker's death is the likelier cause of an error, and the more useful one to name."""
        self._watcher.join(0.5)
        self._fail(f"failed between its processes ({error}). Restart it, or raise limits.step_seconds if it timed out.")
        return EngineError(f"The engine {self._cause}")

    def close(self) -> None:
        self._fail("has been shut down. Start another.")
        if self._watcher is not threading.current_thread():
            self._watcher.join()
        for channel in self._channels:
            channel.close()

    def _watch(self) -> None:
        poll, descriptors = select.poll(), [channel.connection.fileno() for channel in self._channels]
        for descriptor in descriptors:
            poll.register(descriptor, select.POLLHUP)
        index = descriptors.index(poll.poll()[0][0])
        if not self._cause:
            self._fail(f"lost its worker of rank {index + 1}, which {cause_of_death(self.processes[index])}")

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
