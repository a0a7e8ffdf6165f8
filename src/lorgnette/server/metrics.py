"""Prometheus metrics, under vLLM's names where it has them."""

from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Literal, get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.exposition import choose_encoder

from lorgnette.core.engine_args import EngineArgs
from lorgnette.core.prompt import BLOCK_SIZE
from lorgnette.core.token_histogram import BUCKET_TOKENS, TokenHistogram
from lorgnette.process.client import EngineClient
from lorgnette.process.messages import EngineUpdate
from lorgnette.server.request_metrics import RequestHistograms

_LABEL_NAMES = ("model_name", "engine")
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
# The first is vLLM's name for what limits.waiting_requests bounds.
RejectionReason = Literal["max_num_queued_reqs", "waiting_bytes"]


class Metrics:
    """Gauges and counters are read from the engine's latest update."""

    def __init__(
        self,
        client: EngineClient,
        model_name: str,
        max_loras: int,
        count_open_requests: Callable[[], int],
    ) -> None:
        self._count_open_requests = count_open_requests
        self._client = client
        self._model_name = model_name
        self._labels = (model_name, "0")
        self._max_loras = max_loras
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)
        labels = dict(zip(_LABEL_NAMES, self._labels, strict=True))
        self.requests = RequestHistograms(self._registry, labels)
        self._rejections = Counter(
            "vllm:admission_rejections",
            "Requests that got 429 because the queue was full.",
            ("model_name", "reason"),
            registry=self._registry,
        )
        for reason in get_args(RejectionReason):
            self.count_rejection(reason, 0)  # Each reason is then listed from the start.

    def describe_cache(self, args: EngineArgs, num_blocks: int, max_model_len: int) -> None:
        """As in vLLM, the labels carry the information. Routers read the size of the cache here."""
        tokens = num_blocks * BLOCK_SIZE
        labels = {
            "engine": "0",
            "block_size": BLOCK_SIZE,
            "num_gpu_blocks": num_blocks,  # vLLM calls them that on a CPU too.
            "enable_prefix_caching": args.enable_prefix_caching,
            "kv_cache_size_tokens": tokens,
            "kv_cache_max_concurrency": tokens / max_model_len,
        }
        info = Gauge("vllm:cache_config_info", "The KV cache.", labels, registry=self._registry)
        info.labels(**labels).set(1)

    def page(self, accept: str) -> tuple[bytes, str]:
        """Returns the metrics in the format that an Accept header asks for, and its media type."""
        encode, media_type = choose_encoder(accept)
        return encode(self._registry), media_type

    def count_rejection(self, reason: RejectionReason, count: int = 1) -> None:
        self._rejections.labels(self._model_name, reason).inc(count)

    def values(self) -> dict[str, float]:
        """The gauges and counters, by their names without the prefix."""
        values = dict(self._client.latest_update.metrics)
        values["http_requests_open"] = self._count_open_requests()
        # Requests that have yet to reach the engine are waiting too.
        not_running = self.requests.unfinished_requests - values.get("num_requests_running", 0)
        values["num_requests_waiting"] = max(values.get("num_requests_waiting", 0), not_running)
        return values

    def collect(self) -> Iterator[Metric]:
        """The registry calls this at each scrape."""
        update = self._client.latest_update
        values = self.values()
        for family_class, helps in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for name, help_text in helps.items():
                _, _, bare_name = name.partition(":")
                family = family_class(name, help_text, labels=_LABEL_NAMES)
                family.add_metric(self._labels, values.get(bare_name, 0))
                yield family
        yield self._waiting_by_reason(values)
        yield self._iteration_tokens(update.step_tokens)
        yield self._lora_requests_info(update)

    def _iteration_tokens(self, histogram: TokenHistogram) -> Metric:
        family = HistogramMetricFamily(
            "vllm:iteration_tokens_total",
            "The prompt tokens computed and the tokens written in one decoder pass.",
            labels=_LABEL_NAMES,
        )
        bounds = [*(str(float(bound)) for bound in BUCKET_TOKENS), "+Inf"]
        buckets = list(zip(bounds, accumulate(histogram.counts), strict=True))
        family.add_metric(self._labels, buckets, histogram.total)
        return family

    def _waiting_by_reason(self, values: dict[str, float]) -> Metric:
        family = GaugeMetricFamily(
            "vllm:num_requests_waiting_by_reason",
            "Requests that wait for an adapter or a grammar (deferred), and the others (capacity).",
            labels=(*_LABEL_NAMES, "reason"),
        )
        deferred = values.get("num_requests_deferred", 0)
        family.add_metric((*self._labels, "capacity"), values["num_requests_waiting"] - deferred)
        family.add_metric((*self._labels, "deferred"), deferred)
        return family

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
