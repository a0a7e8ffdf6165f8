"""A batch's progress, summary and exit status."""

import logging
import time
from http import HTTPStatus

from lorgnette.server.batch.results import Result

log = logging.getLogger(__name__)

_PROGRESS_SECONDS = 10
_MAX_LOGGED_FAILURES = 10


class BatchReport:
    def __init__(self, total: int) -> None:
        self._total = total
        self._succeeded = 0
        self._failed = 0
        self._has_fault = False  # whether a line was malformed, or the server failed on one
        self._began = time.monotonic()
        self._logged_at = self._began

    def add(self, result: Result) -> None:
        if result.error_message is None:
            self._succeeded += 1
        else:
            self._add_failure(result)
        if time.monotonic() - self._logged_at >= _PROGRESS_SECONDS:
            self._logged_at = time.monotonic()
            log.info("Finished %d of %d requests.", self._succeeded + self._failed, self._total)

    def summarize(self) -> None:
        requests = "request" if self._total == 1 else "requests"
        seconds = time.monotonic() - self._began
        summary = f"Answered {self._succeeded} of {self._total} {requests} in {seconds:.1f} s."
        if self._failed:
            summary += f" {self._failed} failed; see `error` in the output."
        unfinished = self._total - self._succeeded - self._failed
        if unfinished > 0:
            summary += f" {unfinished} did not finish, and the output leaves them out."
        log.info("%s", summary)

    @property
    def exit_status(self) -> int:
        """As in vLLM, a request that is refused does not fail the command, but a bad file does."""
        all_failed = self._failed > 0 and self._succeeded == 0
        return 1 if self._has_fault or all_failed else 0

    def _add_failure(self, result: Result) -> None:
        self._failed += 1
        if result.is_malformed or result.status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            self._has_fault = True
        if self._failed <= _MAX_LOGGED_FAILURES:
            log.warning("Line %d: %s", result.line_number, result.error_message)
