"""Prometheus metrics, under vLLM's names where it has them."""

from collections import Counter as Tally
from collections.abc import Iterator

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from lorgnette.core.outputs import RequestOutput
from lorgnette.process.client import EngineClient

_LABELS = ("model_name", "engine")
_SECONDS = (
    0.001,
    0.005,
    0.01,
    0.025,
    0.05,
    0.1,
    0.25,
    0.5,
    1,
    2.5,
    5,
    10,
    20,
    40,
    80,
    160,
    640,
    2560,
)
_GAUGES = {
    "vllm:num_requests_running": "Requests in the batch.",
    "vllm:num_requests_waiting": "Requests that wait for a seat, an adapter or their images.",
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
    def __init__(self, client: EngineClient, model_name: str, max_loras: int) -> None:
        self.open = Tally(http=0, jobs=0)
        self._client, self._labels, self._max_loras = client, (model_name, "0"), max_loras
        self._registry = registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        self._seconds = {
            name: Histogram(
                f"vllm:{name}_seconds", text, _LABELS, registry=registry, buckets=_SECONDS
            ).labels(*self._labels)
            for name, text in _HISTOGRAMS.items()
        }
        ends = Counter(
            "vllm:request_success",
            "Answers ended.",
            (*_LABELS, "finished_reason"),
            registry=registry,
        )
        self._ends = {
            each: ends.labels(*self._labels, each)
            for each in ("stop", "length", "abort", "error", "repetition")
        }

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        report = self._client.latest_update
        values = report.metrics | {"http_requests_open": self.open["http"]}
        waiting = self.open["jobs"] - values.get(
            "num_requests_running", 0
        )  # some have yet to reach the engine
        values["num_requests_waiting"] = max(values.get("num_requests_waiting", 0), waiting)
        for kind, names in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for name, text in names.items():
                family = kind(name, text, labels=_LABELS)
                family.add_metric(self._labels, values.get(name.partition(":")[2], 0))
                yield family
        labels = ("max_lora", "running_lora_adapters", "waiting_lora_adapters")
        info = GaugeMetricFamily(
            "vllm:lora_requests_info", "The adapters of current requests.", labels=labels
        )
        info.add_metric(
            [
                str(self._max_loras),
                *(
                    ",".join(sorted(each))
                    for each in (report.running_adapters, report.waiting_adapters)
                ),
            ],
            report.time,
        )
        yield info

    def count_end(self, reason: str) -> None:
        self._ends[reason].inc()

    def observe(
        self, output: RequestOutput, arrived: float, previous: float | None, now: float
    ) -> None:
        """`output` is what has come since `previous`."""
        times = output.metrics
        if not (times and times.first_token_time and times.first_scheduled_time):
            return
        tokens = max((len(each.token_ids) for each in output.outputs), default=0) - (
            previous is None
        )
        for _ in range(tokens):
            self._seconds["inter_token_latency"].observe(
                (now - (previous or times.first_token_time)) / tokens
            )
        if previous is None:
            self._seconds["time_to_first_token"].observe(times.first_token_time - arrived)
        if output.finished:
            self._seconds["e2e_request_latency"].observe(now - arrived)
            self._seconds["request_queue_time"].observe(times.first_scheduled_time - arrived)
            self._seconds["request_prefill_time"].observe(
                times.first_token_time - times.first_scheduled_time
            )
            self._seconds["request_decode_time"].observe(now - times.first_token_time)
