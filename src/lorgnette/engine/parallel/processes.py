"""The processes of ranks 1 and up. When one of them fails, all are ended."""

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

_FOLLOWER_MODULE = "lorgnette.engine.parallel.follower"
_POLL_MILLISECONDS = 1000  # how often the watchdog looks at the deadline
_DIAGNOSIS_SECONDS = 0.5  # how long the watchdog has to find a dead follower after an error


class FollowerProcesses:
    """Starts the followers, and a watchdog thread that notices a death or a missed deadline."""

    def __init__(self, count: int, timeout: float) -> None:
        self.scratch = Path(tempfile.mkdtemp(prefix="lorgnette-"))
        # Called after the followers are killed, to wake rank 0 if it is waiting for them.
        self.on_failure: Callable[[], None] = lambda: None
        self.workers = [Worker(_FOLLOWER_MODULE, Codec.PICKLE, self.scratch) for _ in range(count)]
        self._timeout = timeout
        self._deadline = math.inf
        self._failure = ""  # completes the sentence "The engine ..."
        self._shutdown_lock = threading.RLock()
        self._watchdog = threading.Thread(target=self._watch, daemon=True)
        self._watchdog.start()

    @contextmanager
    def collective_work(self) -> Iterator[None]:
        """Wraps work that all ranks do together. Any fault leaves them out of step for good."""
        self.check()
        # NCCL has a timeout of its own, but passing it would raise nothing.
        self._deadline = time.monotonic() + self._timeout
        try:
            yield
        except Exception as error:
            raise self._fail(error) from error
        finally:
            self._deadline = math.inf
        self.check()  # An aborted collective leaves wrong numbers, and raises no error.

    def send(self, rank: int, message: object) -> None:
        """Sends a message. If that fails, it is the next `check` that raises."""
        try:
            self.workers[rank - 1].send(message, self._timeout)
        except WorkerError as error:
            self._fail(error)

    def send_all(self, message: object) -> None:
        for rank in range(1, len(self.workers) + 1):
            self.send(rank, message)

    def receive_answers(self) -> list[Any]:
        """Returns each follower's answer to a message of the start, or raises one's error."""
        answers = []
        for worker in self.workers:
            try:
                # There is no deadline, because the weights may come from a slow disk.
                answer = worker.receive()
            except WorkerError as error:
                raise self._fail(error) from None
            if isinstance(answer, Exception):
                raise answer
            answers.append(answer)
        return answers

    def check(self) -> None:
        """Raises EngineError once the followers have failed or been closed."""
        if self._failure:
            # Taking the lock waits for the shutdown, so that no process outlives this error.
            with self._shutdown_lock:
                raise EngineError(f"The engine {self._failure}")

    def close(self) -> None:
        self._shut_down("has been shut down. Start another.")
        if self._watchdog is not threading.current_thread():
            self._watchdog.join()
        for worker in self.workers:
            worker.close()

    def _watch(self) -> None:
        """Runs until a follower ends. A missed deadline leads to that too, since it kills them."""
        descriptors = [worker.fileno() for worker in self.workers]
        poll = select.poll()
        for descriptor in descriptors:
            poll.register(descriptor, select.POLLHUP)
        while not (hang_ups := poll.poll(_POLL_MILLISECONDS)):
            if time.monotonic() > self._deadline:
                self._shut_down(
                    f"waited {self._timeout:g} s for its workers. "
                    "Restart it, or raise limits.step_seconds."
                )
        if not self._failure:
            descriptor, _ = hang_ups[0]
            index = descriptors.index(descriptor)
            cause = self.workers[index].cause_of_death()
            self._shut_down(f"lost its worker of rank {index + 1}, which {cause}")

    def _fail(self, error: Exception) -> EngineError:
        """Shuts down after an error on rank 0, and returns the error to raise in its place."""
        # A follower's death is the likelier cause, and the more useful one to name.
        self._watchdog.join(_DIAGNOSIS_SECONDS)
        self._shut_down(f"failed in a pass that its processes share ({error}). Restart it.")
        return EngineError(f"The engine {self._failure}")

    def _shut_down(self, failure: str) -> None:
        """Ends all followers. Only the first failure is recorded."""
        with self._shutdown_lock:
            if self._failure:
                return
            self._failure = failure
            for worker in self.workers:
                worker.kill()
            self.on_failure()
            for worker in self.workers:
                worker.process.wait()
            shutil.rmtree(self.scratch, ignore_errors=True)
