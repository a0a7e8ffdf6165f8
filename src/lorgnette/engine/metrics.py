"""What the engine reports about itself. The names are public, and most are vLLM's."""

from dataclasses import dataclass
from typing import NamedTuple

from lorgnette.engine.encoder import ImageEncoder
from lorgnette.engine.request_table import RequestTable
from lorgnette.engine.scheduler import Scheduler, SchedulerOutput
from lorgnette.lora.store import AdapterStore


@dataclass
class EngineCounters:
    """Totals since the engine started. Each field is reported under its own name."""

    prompt_tokens: float = 0.0
    generation_tokens: float = 0.0
    requests_started: float = 0.0
    requests_ended: float = 0.0
    encode_seconds: float = 0.0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    decode_steps: float = 0.0
    spec_decode_num_draft_tokens: float = 0.0
    spec_decode_num_accepted_tokens: float = 0.0

    def count_step(self, scheduled: SchedulerOutput, seconds: float) -> None:
        """Counts a pass of the decoder. One that computed part of any prompt counts as prefill."""
        is_prefill = False
        for chunk in scheduled:
            self.spec_decode_num_draft_tokens += len(chunk.drafts)
            if chunk.start < len(chunk.sequence.prompt.token_ids):
                is_prefill = True
        if is_prefill:
            self.prefill_seconds += seconds
        else:
            self.decode_seconds += seconds
            self.decode_steps += 1


def count_prompt_tokens(scheduled: SchedulerOutput) -> int:
    """Returns how many tokens of prompts a pass of the decoder computes."""
    count = 0
    for chunk in scheduled:
        end = min(chunk.end, len(chunk.sequence.prompt.token_ids))
        count += max(0, end - chunk.start)
    return count


class AdapterNames(NamedTuple):
    """The names of the adapters of the running requests, and of the waiting ones."""

    running: set[str]
    waiting: set[str]


def collect_metrics(
    counters: EngineCounters,
    requests: RequestTable,
    scheduler: Scheduler,
    encoder: ImageEncoder,
    adapters: AdapterStore,
) -> dict[str, float]:
    num_running = len({requests.owners.get(sequence) for sequence in scheduler.running})
    # The store's own count also reveals a handle that has outlived its request.
    adapters_in_use = set(requests.adapter_handles) | adapters.uncached_handles
    return {
        "num_requests_running": num_running,
        "num_requests_waiting": len(requests.by_id) - num_running,
        "num_requests_deferred": len(requests.loading),
        "kv_cache_usage_perc": 1 - scheduler.pool.num_free_blocks / scheduler.pool.num_blocks,
        "images_in_use": encoder.images_in_use,
        "adapters_in_use": len(adapters_in_use),
        **scheduler.counts,
        **encoder.counts,
        **vars(counters),
    }


def collect_adapter_names(requests: RequestTable, scheduler: Scheduler) -> AdapterNames:
    running = {requests.owners[sequence] for sequence in scheduler.running}
    names = AdapterNames(running=set(), waiting=set())
    for state in requests.by_id.values():
        lora = state.request.lora_request
        if lora is None:
            continue
        if state in running:
            names.running.add(lora.name)
        else:
            names.waiting.add(lora.name)
    return names
