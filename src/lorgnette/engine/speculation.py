"""How much each sequence of a step may draft."""

import logging
from weakref import WeakSet

from lorgnette.core.options import EngineArgs
from lorgnette.core.request import Request
from lorgnette.engine.drafts import Drafter, Vocabulary
from lorgnette.engine.scheduler import Step
from lorgnette.engine.sequence import Sequence
from lorgnette.models.family import Family

log = logging.getLogger(__name__)

# What a step costs on a CPU, in units of one more row: reading the weights, and then each sequence's keys and values.
_WEIGHTS, _SEQUENCE = 4.0, 0.7
_LONGEST = 24


class Speculation:
    def __init__(self, family: Family, args: EngineArgs, *, gpu: bool = False) -> None:
        config, self._gpu = args.speculative_config, gpu
        # torch's rounding depends on the number of rows, so on the exact path drafts could tip a near tie.
        wanted = args.speculation and (args.dtype != "float32" or config)
        self._most = config.get("num_speculative_tokens", _LONGEST) if wanted else 0
        shortest = config.get("prompt_lookup_min", 1)
        self._lookup = shortest, config.get("prompt_lookup_max", max(shortest, 20))
        self._vocabulary = Vocabulary(family.checkpoint.tokenizer, family.decoder.vocab_size)
        self._drafters: dict[
            Sequence, tuple[Drafter, int]
        ] = {}  # each with the number of tokens that it has seen
        self._broken: WeakSet[Sequence] = WeakSet()

    def draft(
        self, step: Step, requests: list[Request], rows: int, context: int
    ) -> list[list[int]]:
        """A draft pays if its chance exceeds its row's share of what a token costs without it, so less in a batch."""
        threshold = 1 / (_WEIGHTS / len(step) + _SEQUENCE + 1)
        share = min(self._most, (rows - sum(chunk.rows for chunk in step)) // len(step))
        drafts: list[list[int]] = []
        for chunk, request in zip(step, requests, strict=True):
            sequence, prompt = chunk.sequence, len(chunk.sequence.prompt.token_ids)
            room = min(context, prompt + (request.params.max_tokens or context)) - chunk.end - 1
            drafts.append([])
            if (
                self._gpu and request.grammar
            ):  # all of a step's masks are needed before any of its tokens is known
                continue
            if (
                min(share, room) > 0
                and prompt < chunk.end == len(sequence.tokens)
                and sequence not in self._broken
            ):
                try:
                    drafts[-1] = self._caught_up(sequence, request).draft(
                        min(share, room), threshold
                    )
                except (KeyboardInterrupt, SystemExit):
                    raise
                except BaseException:  # a panic in the tokenizer's Rust is no Exception
                    log.exception("Request %s goes on without drafts.", request.id)
                    self._broken.add(sequence)
        return drafts

    def forget(self, sequence: Sequence) -> None:
        self._drafters.pop(sequence, None)

    def clear(self) -> None:
        self._drafters.clear()

    def _caught_up(self, sequence: Sequence, request: Request) -> Drafter:
        prompt = sequence.prompt
        if sequence not in self._drafters:
            text = prompt.token_ids[max((image.end for image in prompt.images), default=0) :]
            self._drafters[sequence] = (
                Drafter(self._vocabulary, text, request.draft, *self._lookup),
                len(prompt.token_ids),
            )
        drafter, seen = self._drafters[sequence]
        for token in sequence.tokens[seen:]:
            drafter.accept(token)
        self._drafters[sequence] = drafter, len(sequence.tokens)
        return drafter
