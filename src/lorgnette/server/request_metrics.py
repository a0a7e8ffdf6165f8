"""The metrics that the server takes from each request's deltas, under vLLM's names."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import get_args

import prometheus_client
from prometheus_client import CollectorRegistry, Histogram

from lorgnette.core.outputs import FinishReason, RequestOutput
from lorgnette.core.sampling import SamplingParams

_SECONDS = (
    0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 640, 2560,
)  # fmt: skip
_TOKENS = tuple(digit * 10**power for power in range(6) for digit in (1, 2, 5))
_FEW = (1, 2, 5, 10, 20)
# Each histogram's buckets and help.
_HISTOGRAMS = {
    "time_to_first_token_seconds": (_SECONDS, "From a request's arrival to its first token."),
    "inter_token_latency_seconds": (
        _SECONDS,
        "Between tokens; those that arrive together share the wait.",
    ),
    "e2e_request_latency_seconds": (_SECONDS, "From a request's arrival to its end."),
    "request_queue_time_seconds": (
        _SECONDS,
        "From a request's arrival to its first decoder pass, encoding included.",
    ),
    "request_prefill_time_seconds": (
        _SECONDS,
        "From a request's first decoder pass to its first token.",
    ),
    "request_decode_time_seconds": (_SECONDS, "From a request's first token to its end."),
    "request_inference_time_seconds": (_SECONDS, "From a request's first decoder pass to its end."),
    "request_time_per_output_token_seconds": (_SECONDS, "A request's mean time between tokens."),
    "request_prompt_tokens": (_TOKENS, "The tokens of a request's prompt."),
    "request_generation_tokens": (_TOKENS, "The tokens of each answer."),
    "request_max_num_generation_tokens": (_TOKENS, "The tokens of a request's longest answer."),
    "request_params_max_tokens": (_TOKENS, "A request's max_tokens."),
    "request_num_preemptions": (_FEW, "Times that a request's choices gave up their KV blocks."),
    "request_params_n": (_FEW, "A request's n."),
}


class RequestHistograms:
    def __init__(self, registry: CollectorRegistry, labels: dict[str, str]) -> None:
        self.unfinished_requests = 0  # An HTTP request has one for each prompt or page.
        self._labels = labels
        self._histograms = {}
        for name, (buckets, help_text) in _HISTOGRAMS.items():
            family = Histogram(
                f"vllm:{name}", help_text, labels, registry=registry, buckets=buckets
            )
            self._histograms[name] = family.labels(**labels)
        self._finishes = prometheus_client.Counter(
            "vllm:request_success",
            "Answers ended.",
            (*labels, "finished_reason"),
            registry=registry,
        )
        for reason in get_args(FinishReason):
            self.count_finishes(reason, 0)  # Each reason is then listed from the start.

    @contextmanager
    def track(self, arrival_time: float, params: SamplingParams) -> Iterator["RequestTracker"]:
        """Wraps a request's life. The choices that have not finished by its end were aborted."""
        tracker = RequestTracker(self, arrival_time, params)
        self.unfinished_requests += 1
        try:
            yield tracker
        finally:
            self.unfinished_requests -= 1
            self.count_finishes("abort", tracker.unfinished_choices)

    def count_finishes(self, reason: FinishReason, count: int = 1) -> None:
        self._finishes.labels(**self._labels, finished_reason=reason).inc(count)

    def observe(self, histogram: str, value: float) -> None:
        self._histograms[histogram].observe(value)


class RequestTracker:
    """Turns the deltas of one request into latencies, sizes and finish reasons."""

    def __init__(
        self, histograms: RequestHistograms, arrival_time: float, params: SamplingParams
    ) -> None:
        self.unfinished_choices = params.n
        self._histograms = histograms
        self._arrival_time = arrival_time
        self._params = params
        self._answer_tokens: Counter[int] = Counter()  # by the choice's index
        self._last_delta_time: float | None = None

    def observe(self, delta: RequestOutput) -> None:
        now = time.time()
        for choice in delta.outputs:
            self._answer_tokens[choice.index] += len(choice.token_ids)
            if choice.finish_reason:
                self._histograms.count_finishes(choice.finish_reason)
                self.unfinished_choices -= 1
        self._observe_latencies(delta, now)
        self._last_delta_time = now
        if delta.finished:
            self._observe_sizes(delta)

    @property
    def _longest_answer(self) -> int:
        return max(self._answer_tokens.values(), default=0)

    def _observe_sizes(self, delta: RequestOutput) -> None:
        observe = self._histograms.observe
        observe("request_prompt_tokens", len(delta.prompt_token_ids))
        for tokens in self._answer_tokens.values():
            observe("request_generation_tokens", tokens)
        observe("request_max_num_generation_tokens", self._longest_answer)
        if delta.metrics is not None:
            observe("request_num_preemptions", delta.metrics.num_preemptions)
        observe("request_params_n", self._params.n)
        if self._params.max_tokens is not None:
            observe("request_params_max_tokens", self._params.max_tokens)

    def _observe_latencies(self, delta: RequestOutput, now: float) -> None:
        times = delta.metrics
        if not (times and times.first_token_time and times.first_scheduled_time):
            return  # The request ended before its first token.
        scheduled = times.first_scheduled_time
        first_token = times.first_token_time
        observe = self._histograms.observe

        gaps = max((len(choice.token_ids) for choice in delta.outputs), default=0)
        if self._last_delta_time is None:
            observe("time_to_first_token_seconds", first_token - self._arrival_time)
            gaps -= 1  # No gap comes before the first token.
            waited = now - first_token
        else:
            waited = now - self._last_delta_time
        for _ in range(gaps):
            observe("inter_token_latency_seconds", waited / gaps)

        if delta.finished:
            observe("e2e_request_latency_seconds", now - self._arrival_time)
            observe("request_queue_time_seconds", scheduled - self._arrival_time)
            observe("request_prefill_time_seconds", first_token - scheduled)
            observe("request_decode_time_seconds", now - first_token)
            observe("request_inference_time_seconds", now - scheduled)
            all_gaps = self._longest_answer - 1
            if all_gaps > 0:
                observe("request_time_per_output_token_seconds", (now - first_token) / all_gaps)
