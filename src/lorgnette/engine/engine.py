"""The loop: encode an image or run the decoder, whichever the scheduler needs, on the caller's thread."""

import logging
import random
import time
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor

from lorgnette.core.adapter import NO_ADAPTER, Adapter
from lorgnette.core.errors import EngineError
from lorgnette.core.options import EngineArgs
from lorgnette.core.outputs import FinishReason, RequestOutput
from lorgnette.core.prompt import Prompt, PromptImage
from lorgnette.core.request import Request
from lorgnette.core.sampling import SamplingParams
from lorgnette.engine.blocks import BlockPool
from lorgnette.engine.device_sampler import draw_rows
from lorgnette.engine.encoder import ImageEncoder
from lorgnette.engine.grammar import ConstraintBuilder
from lorgnette.engine.loading import load
from lorgnette.engine.request import Progress
from lorgnette.engine.runner import LOGIT_ROWS, Logits, Runner
from lorgnette.engine.sampler import Draw, Drawn
from lorgnette.engine.scheduler import Chunk, Limits, Scheduler, Step
from lorgnette.engine.sequence import Sequence
from lorgnette.engine.speculation import Speculation
from lorgnette.lora.store import AdapterStore, Ticket
from lorgnette.models.family import Family

log = logging.getLogger(__name__)

T = TypeVar("T")
_UNREAD = Draw(SamplingParams(), given=0)  # for a row whose request has just failed
_PIXEL_BYTES = 512 << 20  # `run` takes no more requests while those in flight hold this much
_LONGEST_PAUSE = 0.125  # seconds of encoding between an interactive engine's decoder passes
_PREFILL_BESIDE_STREAMS = (
    128  # tokens in a CPU's pass: a page's whole prompt would stall them for a second
)
_COUNTERS = (
    "prompt_tokens", "generation_tokens", "requests_started", "requests_ended",
    "encode_seconds", "prefill_seconds", "decode_seconds", "decode_steps",
    "spec_decode_num_draft_tokens", "spec_decode_num_accepted_tokens",
)  # fmt: skip


class Engine:
    def __init__(self, family: Family, args: EngineArgs, *, interactive: bool = False) -> None:
        loaded = load(family, args)
        ops, self.model, self._layers, self._gpu = (
            loaded.ops,
            loaded.model,
            loaded.layers,
            loaded.ops.gpu,
        )
        self.max_model_len, self.description = loaded.cache_size.max_model_len, loaded.description
        limits = Limits(
            args.max_num_seqs,
            args.max_num_batched_tokens,
            args.enable_prefix_caching,
            adapters=args.max_loras,
        )
        self.adapters = AdapterStore(self.model.sites, args.max_cpu_loras, args.max_lora_rank)
        self.scheduler = Scheduler(BlockPool(loaded.cache_size.num_blocks), limits)
        self._family = family
        cache_bytes = int(args.mm_processor_cache_gb * 2**30)
        self._encoder = ImageEncoder(self.model.vision, ops, family.deepstack_layers, cache_bytes)
        self._runner = Runner(
            self.model.decoder,
            self._layers,
            ops.device,
            args.max_loras + 1,
            eager=args.enforce_eager,
        )
        self._grammars, self._speculation = (
            ConstraintBuilder(family),
            Speculation(family, args, gpu=ops.gpu),
        )
        self._interactive, self._decoded_at = interactive, 0.0
        self._seeds = random.Random(args.seed)
        self._requests: dict[str, Progress] = {}
        self._loading: list[
            Progress
        ] = []  # kept from the scheduler until their adapters and grammars are ready
        self._owners: dict[Sequence, Progress] = {}
        self._counts = defaultdict(float, dict.fromkeys(_COUNTERS, 0.0))

    def run(self, requests: Iterable[Request]) -> Generator[RequestOutput, None, None]:
        """Takes requests as seats come free and yields each as it finishes. Leaving early aborts the rest."""
        pending = iter(requests)
        try:
            while True:
                while self.has_room() and (request := next(pending, None)):
                    self.add(request)
                if not self._requests:
                    return
                yield from self.step()
        finally:
            # Ctrl-C can land anywhere in a step, so the books are rebuilt rather than trusted.
            if self._requests:
                self._start_afresh()

    @property
    def busy(self) -> bool:
        return bool(self._requests)

    def add(self, request: Request) -> None:
        if request.id in self._requests:
            raise ValueError(
                f"Request {request.id!r} is already running. Give each request its own id."
            )
        ticket = self.adapters.claim(request.adapters)
        grammar = None if request.grammar is None else self._grammars.prepare(request.grammar)
        progress = Progress(request, ticket, grammar, self._family, self._seeds.getrandbits(63))
        self._requests[request.id] = progress
        self._loading.append(progress)
        self._counts["requests_started"] += 1

    def abort(self, request_id: str) -> RequestOutput | None:
        """Stops a request and returns what it has so far, or None if it has already ended."""
        progress = self._requests.get(request_id)
        return self._close(progress, "abort") if progress else None

    def step(self) -> list[RequestOutput]:
        """One tower layer or one decoder pass. Returns the requests that it finished, or raises EngineError for all.

        Encoding goes first: with the seats full, each decoder pass reads the weights once for many pages. Where
        people are waiting, it gives way several times a second.
        """
        self._layers.check()
        if failed := self._start_loaded():
            return failed
        if (wanted := self.scheduler.next_image()) is None:
            self._encoder.cancel()
        elif not self._interactive or time.perf_counter() < self._decoded_at + _LONGEST_PAUSE:
            try:
                self._encode(*wanted)
            except Exception as error:
                return [self._fail(self._owners[wanted[0]], error)]
            return []
        running = self.scheduler.running
        streams = not self._gpu and any(
            self._owners[each].request.streaming and each.answering for each in running
        )
        step = self.scheduler.schedule(len(running) + _PREFILL_BESIDE_STREAMS if streams else None)
        if not step and not wanted and self._loading:
            time.sleep(0.001)  # a grammar's thread needs the GIL
        finished = self._decode(self._with_drafts(step)) if step else []
        self._decoded_at = time.perf_counter()
        return finished

    def deltas(self) -> list[RequestOutput]:
        """What the streaming requests have written since the last call."""
        writing = dict.fromkeys(self._owners.values())
        return [progress.output() for progress in writing if progress.has_news]

    def score(
        self, prompt: Prompt, continuation: list[int], adapter: Adapter = NO_ADAPTER
    ) -> Tensor:
        """The logits that predict each token of a given continuation, for comparing models. The engine must be idle."""
        sequence = Sequence(
            prompt, prompt.token_ids + continuation[:-1], len(prompt.token_ids) - 1, adapter
        )
        if self._requests or len(sequence.tokens) > self.max_model_len:
            raise ValueError(
                f"Scoring needs an idle engine and at most {self.max_model_len} tokens."
            )
        rows = torch.empty(len(continuation), self._family.decoder.vocab_size)
        self.scheduler.add(sequence)
        try:
            while wanted := self.scheduler.next_image():
                self._encode(*wanted)
            while sequence.wanted < len(sequence.tokens):
                for _, logits in self._forward(
                    self.scheduler.schedule(), lambda block: block[1].cpu()
                ):
                    sequence.wanted += 1
                    rows[sequence.wanted - len(prompt.token_ids)] = logits
        finally:
            self.scheduler.remove(sequence)
        return rows

    def encode(self, image: PromptImage, adapter: Adapter) -> Tensor:
        """An image's features as one matrix, of the kind that a prompt may bring in place of tiles."""
        while (features := self._encoder.advance(image, adapter)) is None:
            pass
        return features.matrix().cpu()

    def reset_prefix_cache(self) -> None:
        self.scheduler.pool.forget()

    def reset_mm_cache(self) -> None:
        self._encoder.reset_cache()

    def metrics(self) -> dict[str, float]:
        scheduler = self.scheduler
        running = len({self._owners.get(sequence) for sequence in scheduler.running})
        return {
            "num_requests_running": running,
            "num_requests_waiting": len(self._requests) - running,
            "kv_cache_usage_perc": 1 - scheduler.pool.available / scheduler.pool.size,
            "images_in_use": self._encoder.images_in_use,
            "adapters_in_use": len(self._tickets()) + self.adapters.pinned,
            **scheduler.counts,
            **self._encoder.counts,
            **self._counts,
        }

    def adapter_names(self) -> tuple[set[str], set[str]]:
        """Those of running requests, and those of waiting ones."""
        running = {self._owners[sequence] for sequence in self.scheduler.running}
        names: tuple[set[str], set[str]] = set(), set()
        for progress in self._requests.values():
            if lora := progress.request.lora_request:
                names[progress not in running].add(lora.name)
        return names

    def _start_loaded(self) -> list[RequestOutput]:
        """Hands the scheduler the requests whose adapters and grammars are ready, and returns those that failed."""
        self.adapters.work()
        failed = []
        for progress in list(self._loading):
            try:
                if not progress.start(self.max_model_len):
                    continue
            except Exception as error:
                failed.append(self._fail(progress, error))
                continue
            self._loading.remove(progress)
            self._counts["prompt_tokens"] += len(progress.request.prompt.token_ids)
            for sequence in progress.choices:
                self._owners[sequence] = progress
                self.scheduler.add(sequence)
        return failed

    def _with_drafts(self, step: Step) -> Step:
        requests = [self._owners[chunk.sequence].request for chunk in step]
        drafts = self._speculation.draft(
            step, requests, min(self.scheduler.limits.tokens, LOGIT_ROWS), self.max_model_len
        )
        return [
            self.scheduler.with_drafts(chunk, each) if each else chunk
            for chunk, each in zip(step, drafts, strict=True)
        ]

    def _encode(self, sequence: Sequence, image: PromptImage) -> None:
        began = time.perf_counter()
        adapter = sequence.adapter
        alike = (
            each
            for its, each in self.scheduler.images()
            if its.adapter.vision_digest == adapter.vision_digest
        )
        if (
            features := self._encoder.advance(
                image, adapter, (t for each in alike for t in each.tiles)
            )
        ) is not None:
            sequence.features[image] = features
        self._counts["encode_seconds"] += time.perf_counter() - began

    def _forward(
        self, step: Step, rows_of: Callable[[Logits], Iterable[T]]
    ) -> Iterator[tuple[Sequence, T]]:
        began = time.perf_counter()
        prefill = any(not chunk.sequence.answering for chunk in step)
        blocks = self._runner.run(step)
        for chunk in step:
            self.scheduler.commit(chunk)
        drafts = {chunk.sequence: iter(chunk.drafts) for chunk in step if chunk.drafts}
        rows = (
            (at[0].sequence, row)
            for block in blocks
            for at, row in zip(block[0], rows_of(block), strict=True)
        )
        for sequence, logits in rows:
            if (
                sequence.wanted == sequence.computed
            ):  # a draft's row, which stands only if the model has just chosen it
                if sequence not in drafts or next(drafts[sequence]) != sequence.tokens[-1]:
                    drafts.pop(sequence, None)
                    continue
                self.scheduler.commit(Chunk(sequence, sequence.computed, sequence.computed + 1))
                self._counts["spec_decode_num_accepted_tokens"] += 1
            yield sequence, logits
        self._counts["spec_decode_num_draft_tokens"] += sum(len(chunk.drafts) for chunk in step)
        self._counts["decode_steps"] += not prefill
        self._counts["prefill_seconds" if prefill else "decode_seconds"] += (
            time.perf_counter() - began
        )

    def _decode(self, step: Step) -> list[RequestOutput]:
        for chunk in step:
            metrics = self._owners[chunk.sequence].metrics
            metrics.first_scheduled_time = metrics.first_scheduled_time or time.time()
        finished: list[RequestOutput] = []
        try:
            for sequence, logits in self._forward(step, self._readable):
                if progress := self._owners.get(
                    sequence
                ):  # unless another of its request's choices has just failed
                    finished += self._read(progress, sequence, logits)
        except EngineError:
            raise
        except Exception as error:
            # Each sequence whose logits are still unread runs again alone, which finds the one at fault.
            alone = len(step) == 1 and not step[0].drafts
            if not alone:
                log.warning(
                    "A step failed (%s), so its sequences run again one by one.", repr(error)
                )
            for chunk in step:
                sequence = chunk.sequence
                if sequence in self._owners and (
                    sequence.computed < chunk.end or sequence.wanted < chunk.end
                ):
                    if alone:
                        finished.append(self._fail(self._owners[sequence], error))
                    else:
                        finished += self._decode([replace(chunk, drafts=())])
        return finished

    def _readable(self, block: Logits) -> Iterable[Tensor | Drawn]:
        places, logits = block
        if not self._gpu:
            return logits
        try:
            draws = [
                progress.plan(chunk.sequence, position, chunk.drafts)
                if (progress := self._owners.get(chunk.sequence))
                else _UNREAD
                for chunk, position in places
            ]
        except (Exception, KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # a panic in the grammar's Rust is no Exception
            raise RuntimeError("A draw could not be planned.") from error
        return draw_rows(logits, draws)

    def _read(
        self, progress: Progress, sequence: Sequence, logits: Tensor | Drawn
    ) -> list[RequestOutput]:
        known = len(sequence.tokens)
        try:
            ended = progress.read(sequence, logits)
        except (KeyboardInterrupt, SystemExit):
            raise
        except (
            BaseException
        ) as error:  # a panic in the tokenizer's or the grammar's Rust is no Exception
            return [self._fail(progress, error)]
        self._counts["generation_tokens"] += len(sequence.tokens) - known
        if ended:
            self._retire(sequence)
        return [self._close(progress)] if ended and progress.finished else []

    def _tickets(self) -> set[Ticket]:
        return {
            progress.ticket for progress in self._requests.values() if progress.request.adapters
        }

    def _release_adapters(self) -> None:
        self._runner.keep_only(self.adapters.held | {ticket.adapter for ticket in self._tickets()})

    def has_room(self) -> bool:
        limits = self.scheduler.limits
        seats = len(self._owners) + sum(progress.request.params.n for progress in self._loading)
        if seats >= limits.sequences or len(self._tickets()) > limits.adapters:
            return False
        return sum(progress.pixel_bytes for progress in self._requests.values()) < _PIXEL_BYTES

    def _fail(self, progress: Progress, error: BaseException) -> RequestOutput:
        log.error("Request %s failed.", progress.request.id, exc_info=error)
        error.__traceback__ = None  # a ticket may hold the error, whose frames hold the ticket
        return self._close(progress, "error")

    def _retire(self, sequence: Sequence) -> None:
        self.scheduler.remove(sequence)
        self._speculation.forget(sequence)
        del self._owners[sequence]

    def _close(self, progress: Progress, reason: FinishReason | None = None) -> RequestOutput:
        for sequence in progress.choices:
            if sequence in self._owners:
                self._retire(sequence)
        del self._requests[progress.request.id]
        if progress in self._loading:
            self._loading.remove(progress)
        self._release_adapters()
        if not self._requests:
            self._encoder.cancel()
        self._counts["requests_ended"] += 1
        progress.metrics.finished_time = time.time()
        return progress.output(reason)

    def _start_afresh(self) -> None:
        old = self.scheduler
        self.scheduler = Scheduler(BlockPool(old.pool.size), old.limits)
        self.scheduler.counts = old.counts
        self._requests.clear()
        self._loading.clear()
        self._owners.clear()
        self._speculation.clear()
        self._release_adapters()
        self._encoder.cancel()
