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
from lorgnette.system.channel import Codec
from lorgnette.system.worker import Worker, WorkerError


class Workers:
    def __init__(self, count: int, patience: float) -> None:
        self.scratch = Path(tempfile.mkdtemp(prefix="lorgnette-"))
        self.on_failure: Callable[[], None] = lambda: None
        module = "lorgnette.engine.parallel.follower"
        self.processes = [Worker(module, Codec.PICKLE, self.scratch) for _ in range(count)]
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
        try:
            self.processes[rank - 1].send(order, self._patience)
        except WorkerError as error:
            self._fail_with(error)

    def send_all(self, order: object) -> None:
        for index in range(len(self.processes)):
            self.send(index + 1, order)

    def answers(self) -> list[Any]:
        """One from each, while they start. Raises what one of them met."""
        answers = []
        for worker in self.processes:
            try:
                answers.append(worker.receive())  # no deadline: weights may come from a slow disk
            except WorkerError as error:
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
        for worker in self.processes:
            worker.close()

    def _watch(self) -> None:
        poll, descriptors = (
            select.poll(),
            [worker.fileno() for worker in self.processes],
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
                f"lost its worker of rank {index + 1}, which {self.processes[index].cause_of_death()}"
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
                process.process.wait()
            shutil.rmtree(self.scratch, ignore_errors=True)
