"""A request on its way through the engine: a sequence and a completion for each of its choices."""

import time
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from lorgnette.core.lora_request import LoRARequest
from lorgnette.core.outputs import Logprob, RequestMetrics, RequestOutput
from lorgnette.core.prompt import Prompt
from lorgnette.core.sampling import SamplingParams
from lorgnette.engine.completion import Completion
from lorgnette.engine.sampler import logprobs_of
from lorgnette.engine.sequence import Sequence
from lorgnette.lora.store import Ticket
from lorgnette.models.family import Family


@dataclass(frozen=True)
class Request:
    """Already checked against the model: the engine trusts it."""

    id: str
    prompt: Prompt
    params: SamplingParams
    adapters: tuple[Path, ...] = ()  # folders, each on top of the one before
    lora_request: LoRARequest | None = None  # only echoed


class Progress:
    def __init__(self, request: Request, ticket: Ticket, family: Family, seed: int, context: int) -> None:
        self.request, self.ticket = request, ticket
        self.metrics = RequestMetrics(time.time())
        prompt, params = request.prompt, request.params
        ids = prompt.token_ids
        self._tokenizer = family.checkpoint.tokenizer
        self._prompt_logprobs: list[dict[int, Logprob] | None] = [None]
        self.choices = {
            Sequence(prompt, list(ids), len(ids) - 1): Completion(
                params,
                index,
                ids,
                seed=seed if params.seed is None else params.seed,
                max_tokens=params.max_tokens or context - len(ids),
                tokenizer=self._tokenizer,
                stop_ids=family.stop_ids,
                markup_ids=family.markup_ids,
            )
            for index in range(params.n)
        }
        self._first = next(iter(self.choices))
        if params.prompt_logprobs is not None:
            self._first.wanted = 0
        self.pixel_bytes = sum(tile.pixels.nbytes for image in prompt.images for tile in image.tiles)

    @property
    def finished(self) -> bool:
        return all(completion.finish_reason for completion in self.choices.values())

    def read(self, sequence: Sequence, logits: Tensor) -> bool:
        """Takes the logits of the sequence's wanted position. True if that ends the sequence."""
        sequence.wanted += 1
        if sequence.wanted < len(sequence.tokens):
            top = self.request.params.prompt_logprobs or 0
            self._prompt_logprobs.append(logprobs_of(logits, sequence.tokens[sequence.wanted], top, self._tokenizer))
            return False
        completion = self.choices[sequence]
        if (token := completion.advance(logits)) is not None:
            sequence.tokens.append(token)
        self.metrics.first_token_time = self.metrics.first_token_time or time.time()
        return completion.finish_reason is not None

    def output(self) -> RequestOutput:
        request = self.request
        return RequestOutput(
            request_id=request.id,
            prompt=request.prompt.text,
            prompt_token_ids=request.prompt.token_ids,
            prompt_logprobs=None if request.params.prompt_logprobs is None else self._prompt_logprobs,
            outputs=[completion.output() for completion in self.choices.values()],
            finished=self.finished,
            metrics=self.metrics,
            lora_request=request.lora_request,
            num_cached_tokens=self._first.cached_tokens or 0,
        )
