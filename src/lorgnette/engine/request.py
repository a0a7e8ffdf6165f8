"""A request on its way through the engine: a sequence and a completion for each of its choices."""

import time
from concurrent.futures import Future

from torch import Tensor

from lorgnette.core.grammar import Constraint
from lorgnette.core.outputs import (
    CompletionOutput,
    FinishReason,
    Logprob,
    RequestMetrics,
    RequestOutput,
)
from lorgnette.core.request import Request
from lorgnette.engine.completion import Completion
from lorgnette.engine.sampler import Draw, Drawn, logprobs_of
from lorgnette.engine.sequence import Sequence
from lorgnette.lora.store import Ticket
from lorgnette.models.family import Family


class Progress:
    def __init__(
        self,
        request: Request,
        ticket: Ticket,
        grammar: "Future[Constraint] | None",
        family: Family,
        seed: int,
    ) -> None:
        self.request, self.ticket = request, ticket
        self.metrics = RequestMetrics(time.time())
        self.choices: dict[Sequence, Completion] = {}
        self.pixel_bytes = sum(
            tile.pixels.nbytes for image in request.prompt.images for tile in image.tiles
        )
        self._grammar, self._family, self._seed = grammar, family, seed
        self._tokenizer = family.checkpoint.tokenizer
        self._prompt_logprobs: list[dict[int, Logprob] | None] = [None]
        self._told = False

    def start(self, context: int) -> bool:
        """Makes the choices, unless the adapter or the grammar is still on its way. Raises what either met."""
        if self.ticket.error:
            raise self.ticket.error
        if self.ticket.adapter is None or (self._grammar and not self._grammar.done()):
            return False
        prompt, params, family = self.request.prompt, self.request.params, self._family
        ids = prompt.token_ids
        self.choices = {
            Sequence(prompt, list(ids), len(ids) - 1, self.ticket.adapter): Completion(
                params,
                index,
                ids,
                seed=self._seed if params.seed is None else params.seed,
                max_tokens=params.max_tokens or context - len(ids),
                tokenizer=self._tokenizer,
                stop_ids=family.stop_ids,
                markup_ids=family.markup_ids,
                constraint=self._grammar.result().copy() if self._grammar else None,
                watch=self.request.is_looping,
                bad_words=self.request.bad_words_token_ids,
            )
            for index in range(params.n)
        }
        if params.prompt_logprobs is not None:
            next(iter(self.choices)).wanted = 0
        return True

    @property
    def finished(self) -> bool:
        return all(completion.finish_reason for completion in self.choices.values())

    def plan(self, sequence: Sequence, position: int, drafts: tuple[int, ...]) -> Draw:
        """What `read` will want of a position's logits."""
        if (ahead := position + 1 - len(sequence.tokens)) >= 0:
            return self.choices[sequence].plan(self._family.decoder.vocab_size, drafts[:ahead])
        params = self.request.params
        return Draw(
            params,
            given=sequence.tokens[ahead],
            top=params.prompt_logprobs or 0,
            tokenizer=self._tokenizer,
        )

    def read(self, sequence: Sequence, logits: Tensor | Drawn) -> bool:
        """Takes the logits of the sequence's wanted position. True if that ends the sequence."""
        sequence.wanted += 1
        if sequence.wanted < len(sequence.tokens):
            top = self.request.params.prompt_logprobs or 0
            self._prompt_logprobs.append(
                logprobs_of(logits, sequence.tokens[sequence.wanted], top, self._tokenizer)
            )
            return False
        completion = self.choices[sequence]
        if (token := completion.advance(logits)) is not None:
            sequence.tokens.append(token)
        self.metrics.first_token_time = self.metrics.first_token_time or time.time()
        return completion.finish_reason is not None

    @property
    def has_news(self) -> bool:
        return self.request.streaming and any(each.has_news for each in self.choices.values())

    def output(self, end: FinishReason | None = None) -> RequestOutput:
        """What is new since the last call. `end` is the reason why it stops early."""
        request = self.request
        first, self._told = not self._told, True
        if end:
            for completion in self.choices.values():
                completion.finish(end)
        outputs = [each.output() for each in self.choices.values() if each.has_news]
        if not self.choices:
            outputs = [
                CompletionOutput(index, "", [], finish_reason=end)
                for index in range(request.params.n)
            ]
        return RequestOutput(
            request_id=request.id,
            prompt=request.prompt.text if first else None,
            prompt_token_ids=request.prompt.token_ids if first else [],
            prompt_logprobs=self._prompt_logprobs
            if first and request.params.prompt_logprobs is not None
            else None,
            outputs=outputs,
            finished=self.finished,
            metrics=self.metrics,
            lora_request=request.lora_request,
            num_cached_tokens=next((sequence.cached_tokens or 0 for sequence in self.choices), 0),
        )
