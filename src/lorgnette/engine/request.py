"""A request on its way through the engine."""

import time
from concurrent.futures import Future
from typing import NamedTuple

from lorgnette.core.adapter import Adapter
from lorgnette.core.grammar import Constraint
from lorgnette.core.outputs import (
    NO_TOKEN_ALLOWED,
    CompletionOutput,
    FinishReason,
    Logprob,
    RequestMetrics,
    RequestOutput,
)
from lorgnette.core.request import Request
from lorgnette.engine.completion import Completion
from lorgnette.engine.detokenizer import Detokenizer
from lorgnette.engine.sampling.plan import RowPlan, SampledToken
from lorgnette.engine.sampling.planner import Planner, SamplingRules
from lorgnette.engine.sequence import Sequence
from lorgnette.engine.stopping import StopRules
from lorgnette.lora.store import AdapterHandle
from lorgnette.models.family import Family


class _Choice(NamedTuple):
    """What each of a request's `n` answers has beside its `Sequence`."""

    planner: Planner
    completion: Completion


class RequestState:
    def __init__(
        self,
        request: Request,
        adapter_handle: AdapterHandle,
        constraint: Future[Constraint] | None,
        family: Family,
        default_seed: int,
    ) -> None:
        self.request = request
        self.adapter_handle = adapter_handle
        self.metrics = RequestMetrics(arrival_time=time.time())
        self.choices: dict[Sequence, _Choice] = {}  # empty until the request starts
        self.pixel_bytes = 0
        for image in request.prompt.images:
            self.pixel_bytes += sum(tile.pixels.nbytes for tile in image.tiles)
        self._constraint = constraint
        self._vocab_size = family.decoder.vocab_size
        self._tokenizer, self._stop_ids, self._markup_ids = family.tokens_of(request.vocabulary)
        self._seed = default_seed if request.params.seed is None else request.params.seed
        # Nothing predicts the prompt's first token, so it has no logprobs.
        self._prompt_logprobs: list[dict[int, Logprob] | None] = [None]
        self._reported = False
        self._early_end: FinishReason | None = None

    def try_start(self, max_model_len: int) -> bool:
        """Creates the choices, unless the adapter or the grammar is not ready yet.

        If either of them has failed, this raises its error.
        """
        if self.adapter_handle.error:
            raise self.adapter_handle.error
        adapter = self.adapter_handle.adapter
        if adapter is None or (self._constraint and not self._constraint.done()):
            return False
        self.choices = self._create_choices(adapter, max_model_len)
        return True

    def plan(self, sequence: Sequence, position: int, drafts: tuple[int, ...]) -> RowPlan:
        """Says what is wanted of the logits at a position, which predict the token after it."""
        # How many drafts come before the predicted token. It is negative inside the prompt.
        num_drafts = position + 1 - len(sequence.token_ids)
        if num_drafts < 0:
            return RowPlan(
                self.request.params,
                given_token=sequence.token_ids[position + 1],
                num_logprobs=self.request.params.prompt_logprobs,
                tokenizer=self._tokenizer,
            )
        planner, completion = self.choices[sequence]
        return planner.plan(completion.token_ids, drafts[:num_drafts])

    def accept(self, sequence: Sequence, sampled: SampledToken) -> bool:
        """Takes the result for `sequence.next_logits`. Returns whether that ends the sequence."""
        sequence.next_logits += 1
        if sequence.next_logits < len(sequence.token_ids):
            self._prompt_logprobs.append(sampled.logprobs)
            return False
        planner, completion = self.choices[sequence]
        if sampled.token_id is not None and planner.accept(sampled.token_id):
            completion.append(sampled.token_id, sampled.logprobs)
            sequence.token_ids.append(sampled.token_id)
        elif planner.is_dead_end(completion.token_ids):
            completion.finish("error", NO_TOKEN_ALLOWED)
        else:
            completion.finish("error")
        if self.metrics.first_token_time is None:
            self.metrics.first_token_time = time.time()
        return completion.finish_reason is not None

    def end_early(self, reason: FinishReason) -> None:
        """Ends the choices that are still running. The request need not have started."""
        self._early_end = reason
        for choice in self.choices.values():
            choice.completion.finish(reason)

    @property
    def finished(self) -> bool:
        if not self.choices:
            return self._early_end is not None
        return all(choice.completion.finish_reason for choice in self.choices.values())

    @property
    def has_delta(self) -> bool:
        return any(choice.completion.has_delta for choice in self.choices.values())

    def take_delta(self) -> RequestOutput:
        """Returns what is new since the last call. Without streaming, that is the whole answer."""
        request = self.request
        output = RequestOutput(
            request_id=request.id,
            prompt=None,
            prompt_token_ids=[],
            prompt_logprobs=None,
            outputs=self._take_completion_deltas(),
            finished=self.finished,
            metrics=self.metrics,
            lora_request=request.lora_request,
        )
        if self.choices:
            first_sequence = next(iter(self.choices))
            output.num_cached_tokens = first_sequence.num_cached_tokens or 0
        if not self._reported:
            self._reported = True
            output.prompt = request.prompt.text
            output.prompt_token_ids = request.prompt.token_ids
            if request.params.prompt_logprobs is not None:
                output.prompt_logprobs = self._prompt_logprobs
        return output

    def _take_completion_deltas(self) -> list[CompletionOutput]:
        if not self.choices:
            indices = range(self.request.params.n)
            return [CompletionOutput(i, "", [], finish_reason=self._early_end) for i in indices]
        deltas = []
        for _, completion in self.choices.values():
            if completion.has_delta:
                deltas.append(completion.take_delta())
        return deltas

    def _create_choices(self, adapter: Adapter, max_model_len: int) -> dict[Sequence, _Choice]:
        params = self.request.params
        prompt = self.request.prompt
        rules = SamplingRules(
            params,
            prompt.token_ids,
            vocab_size=self._vocab_size,
            eos_ids=self._stop_ids,
            bad_words=self.request.bad_words_token_ids,
            tokenizer=self._tokenizer,
            has_grammar=self._constraint is not None,
        )
        stops = StopRules(
            params,
            max_tokens=params.max_tokens or max_model_len - len(prompt.token_ids),
            eos_ids=self._stop_ids,
            is_looping=self.request.is_looping,
            has_grammar=self._constraint is not None,
        )
        choices = {}
        for index in range(params.n):
            next_logits = len(prompt.token_ids) - 1
            if index == 0 and params.prompt_logprobs is not None:
                next_logits = 0  # The first choice scores the prompt for all.
            sequence = Sequence(prompt, list(prompt.token_ids), next_logits, adapter)
            constraint = self._constraint.result().copy() if self._constraint else None
            planner = Planner(rules, seed=self._seed, index=index, constraint=constraint)
            completion = Completion(index, params, stops, self._create_detokenizer(stops))
            choices[sequence] = _Choice(planner, completion)
        return choices

    def _create_detokenizer(self, stops: StopRules) -> Detokenizer | None:
        params = self.request.params
        if not params.detokenize:
            return None
        prompt_ids = self.request.prompt.token_ids
        return Detokenizer(self._tokenizer, params, prompt_ids, self._markup_ids, stops.strings)
