"""The `metrics` of a response: how long its one answer took, under vLLM's names."""

import time

from lorgnette.core.outputs import RequestMetrics, RequestOutput
from lorgnette.server.responses import Json


class AnswerTimings:
    """Is shown each delta of a request that has one prompt and one choice."""

    def __init__(self) -> None:
        self._times: RequestMetrics | None = None
        self._tokens = 0
        self._latest_delta_time: float | None = None
        self._first_content_time: float | None = None

    def observe(self, delta: RequestOutput) -> None:
        if delta.metrics is None:
            return
        is_first = self._times is None
        self._latest_delta_time = delta.metrics.first_token_time if is_first else time.time()
        self._times = delta.metrics
        self._tokens += sum(len(answer.token_ids) for answer in delta.outputs)

    def note_content(self) -> None:
        """Says that the latest delta had text of the answer, and not only reasoning or a call."""
        if self._first_content_time is None:
            self._first_content_time = self._latest_delta_time

    def to_json(self) -> Json:
        """A value is None if the moment that it measures never came."""
        times = self._times
        if times is None:
            return {}
        scheduled = times.first_scheduled_time
        generation_ms = _milliseconds(times.first_token_time, times.finished_time)
        inference_ms = _milliseconds(scheduled, times.finished_time)
        gaps = self._tokens - 1
        return {
            "queue_time_ms": _milliseconds(times.arrival_time, scheduled),
            "time_to_first_token_ms": _milliseconds(scheduled, times.first_token_time),
            "time_to_first_content_token_ms": _milliseconds(scheduled, self._first_content_time),
            "generation_time_ms": generation_ms,
            "mean_itl_ms": generation_ms / gaps if generation_ms and gaps > 0 else None,
            "tokens_per_second": 1000 * self._tokens / inference_ms if inference_ms else None,
        }


def _milliseconds(start: float | None, end: float | None) -> float | None:
    if start is None or end is None:
        return None
    return 1000 * (end - start)
