"""Prometheus metrics, under vLLM's names where it has them."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import get_args

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from lorgnette.core.outputs import FinishReason, RequestOutput
from lorgnette.process.client import EngineClient
from lorgnette.process.messages import EngineUpdate

_LABEL_NAMES = ("model_name", "engine")
_BUCKET_SECONDS = (
    0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 640, 2560,
)  # fmt: skip
# The engine reports gauges and counters under these names, without the prefix.
_GAUGES = {
    "vllm:num_requests_running": "Requests in the batch.",
    "vllm:num_requests_waiting": "Requests that wait for the batch, an adapter or their images.",
    "vllm:kv_cache_usage_perc": "The share of the KV cache that requests hold, from 0 to 1.",
    "lorgnette:images_in_use": "Encoded images that requests hold.",
    "lorgnette:adapters_in_use": "Adapters that requests hold.",
    "lorgnette:http_requests_open": "POST requests that are not yet answered in full.",
}
_COUNTERS = {
    "vllm:prompt_tokens": "Tokens of prompts.",
    "vllm:generation_tokens": "Tokens of answers.",
    "vllm:num_preemptions": "Times that a sequence gave up its KV blocks.",
    "vllm:prefix_cache_queries": "Tokens looked up in the prefix cache.",
    "vllm:prefix_cache_hits": "Tokens found in the prefix cache.",
    "vllm:mm_cache_queries": "Tiles looked up in the tile cache.",
    "vllm:mm_cache_hits": "Tiles found in the tile cache.",
    "vllm:spec_decode_num_draft_tokens": "Tokens drafted.",
    "vllm:spec_decode_num_accepted_tokens": "Drafted tokens that the model agreed with.",
    "lorgnette:requests_started": "Requests that reached the engine.",
    "lorgnette:requests_ended": "Requests that left the engine, for any reason.",
    "lorgnette:encode_seconds": "Time in the tower and connector.",
    "lorgnette:prefill_seconds": "Time in decoder passes that read a prompt.",
    "lorgnette:decode_seconds": "Time in the other decoder passes.",
}
_HISTOGRAMS = {
    "time_to_first_token": "From a request's arrival to its first token.",
    "inter_token_latency": "Between tokens; those that arrive together share the wait.",
    "e2e_request_latency": "From a request's arrival to its end.",
    "request_queue_time": "From a request's arrival to its first decoder pass, encoding included.",
    "request_prefill_time": "From a request's first decoder pass to its first token.",
    "request_decode_time": "From a request's first token to its end.",
}


class Metrics:
    """Histograms are kept here. Gauges and counters are read from the engine's latest update."""

    def __init__(
        self,
        client: EngineClient,
        model_name: str,
        max_loras: int,
        count_open_requests: Callable[[], int],
    ) -> None:
        self._count_open_requests = count_open_requests
        self._unfinished_requests = 0  # An HTTP request has one for each prompt or page.
        self._client = client
        self._labels = (model_name, "0")
        self._max_loras = max_loras
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)
        self._histograms = {name: self._new_histogram(name) for name in _HISTOGRAMS}
        self._finishes = Counter(
            "vllm:request_success",
            "Answers ended.",
            (*_LABEL_NAMES, "finished_reason"),
            registry=self._registry,
        )
        for reason in get_args(FinishReason):
            self.count_finishes(reason, 0)  # Each reason is then listed from the start.

    def text(self) -> bytes:
        return generate_latest(self._registry)

    @contextmanager
    def track(self, arrival_time: float, num_choices: int) -> Iterator["RequestTracker"]:
        """Wraps a request's life. The choices that have not finished by its end were aborted."""
        tracker = RequestTracker(self, arrival_time, num_choices)
        self._unfinished_requests += 1
        try:
            yield tracker
        finally:
            self._unfinished_requests -= 1
            self.count_finishes("abort", tracker.unfinished_choices)

    def count_finishes(self, reason: FinishReason, count: int = 1) -> None:
        self._finishes.labels(*self._labels, reason).inc(count)

    def observe(self, histogram: str, seconds: float) -> None:
        self._histograms[histogram].observe(seconds)

    def collect(self) -> Iterator[Metric]:
        """The registry calls this at each scrape."""
        update = self._client.latest_update
        values = dict(update.metrics)
        values["http_requests_open"] = self._count_open_requests()
        # Requests that have yet to reach the engine are waiting too.
        not_running = self._unfinished_requests - values.get("num_requests_running", 0)
        values["num_requests_waiting"] = max(values.get("num_requests_waiting", 0), not_running)

        for family_class, helps in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for name, help_text in helps.items():
                _, _, bare_name = name.partition(":")
                family = family_class(name, help_text, labels=_LABEL_NAMES)
                family.add_metric(self._labels, values.get(bare_name, 0))
                yield family
        yield self._lora_requests_info(update)

    def _lora_requests_info(self, update: EngineUpdate) -> Metric:
        """As in vLLM, the labels carry the information, and the value is the time."""
        labels = {
            "max_lora": str(self._max_loras),
            "running_lora_adapters": ",".join(sorted(update.running_adapters)),
            "waiting_lora_adapters": ",".join(sorted(update.waiting_adapters)),
        }
        family = GaugeMetricFamily(
            "vllm:lora_requests_info", "The adapters of current requests.", labels=list(labels)
        )
        family.add_metric(list(labels.values()), update.time)
        return family

    def _new_histogram(self, name: str) -> Histogram:
        histogram = Histogram(
            f"vllm:{name}_seconds",
            _HISTOGRAMS[name],
            _LABEL_NAMES,
            registry=self._registry,
            buckets=_BUCKET_SECONDS,
        )
        return histogram.labels(*self._labels)


class RequestTracker:
    """Turns the deltas of one request into latencies and finish reasons."""

    def __init__(self, metrics: Metrics, arrival_time: float, num_choices: int) -> None:
        self.unfinished_choices = num_choices
        self._metrics = metrics
        self._arrival_time = arrival_time
        self._last_delta_time: float | None = None

    def observe(self, delta: RequestOutput) -> None:
        now = time.time()
        self._observe_latencies(delta, now)
        self._last_delta_time = now
        for choice in delta.outputs:
            if choice.finish_reason:
                self._metrics.count_finishes(choice.finish_reason)
                self.unfinished_choices -= 1

    def _observe_latencies(self, delta: RequestOutput, now: float) -> None:
        times = delta.metrics
        if not (times and times.first_token_time and times.first_scheduled_time):
            return  # The request ended before its first token.
        observe = self._metrics.observe

        gaps = max((len(choice.token_ids) for choice in delta.outputs), default=0)
        if self._last_delta_time is None:
            observe("time_to_first_token", times.first_token_time - self._arrival_time)
            gaps -= 1  # No gap comes before the first token.
            waited = now - times.first_token_time
        else:
            waited = now - self._last_delta_time
        for _ in range(gaps):
            observe("inter_token_latency", waited / gaps)

        if delta.finished:
            observe("e2e_request_latency", now - self._arrival_time)
            observe("request_queue_time", times.first_scheduled_time - self._arrival_time)
            observe("request_prefill_time", times.first_token_time - times.first_scheduled_time)
            observe("request_decode_time", now - times.first_token_time)
