"""One answer in the making: its tokens, its text, and the reason it ends."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from tokenizers import Tokenizer
from torch import Tensor

from lorgnette.core.grammar import Constraint
from lorgnette.core.outputs import CompletionOutput, FinishReason, Logprob
from lorgnette.core.request import LoopCheck, TokenIds
from lorgnette.core.sampling import RepetitionDetectionParams, SamplingParams
from lorgnette.engine.detokenizer import Detokenizer
from lorgnette.engine.sampler import Draw, Drawn, Sampler, logprobs_of

_WATCH_EVERY = 32  # tokens


class Completion:
    def __init__(
        self,
        params: SamplingParams,
        index: int,
        prompt_ids: Sequence[int],
        *,
        seed: int,
        max_tokens: int,
        tokenizer: Tokenizer,
        stop_ids: frozenset[int],
        markup_ids: frozenset[int],
        constraint: Constraint | None = None,
        watch: LoopCheck | None = None,
        bad_words: Sequence[TokenIds] = (),
    ) -> None:
        self.index, self._watch = index, watch
        self.token_ids: list[int] = []
        self.finish_reason: FinishReason | None = None
        self._stop_reason: int | str | None = None
        self._params = params
        self._max_tokens = max_tokens
        self._tokenizer = tokenizer if params.detokenize else None
        self._end_ids = frozenset() if params.ignore_eos else stop_ids
        self._stop_ids = frozenset(params.stop_token_ids or ())
        self._logprobs: list[dict[int, Logprob]] = []
        self._cumulative_logprob = 0.0
        self._told: tuple[int, int, FinishReason | None] = (
            0,
            0,
            None,
        )  # the tokens, characters and end given out
        stops = stop_ids | self._stop_ids
        self._sampler = Sampler(
            params,
            prompt_ids,
            seed=seed,
            index=index,
            stop_ids=stops,
            bad_words=bad_words,
            constraint=constraint,
        )
        self._detokenizer = (
            Detokenizer(tokenizer, params, prompt_ids, markup_ids) if params.detokenize else None
        )
        detection = params.repetition_detection
        self._loops = (
            _LoopWatch(detection, max_tokens) if detection and detection.max_pattern_size else None
        )

    def plan(self, size: int, drafts: Sequence[int]) -> Draw:
        """For a GPU to draw the token that would follow these drafts."""
        draw = self._sampler.plan(size, self.token_ids, drafts)
        return replace(draw, top=self._params.logprobs, tokenizer=self._tokenizer)

    def advance(self, row: Tensor | Drawn) -> int | None:
        """Takes the next token, or chooses it from logits, which it neither keeps nor changes. None means it failed."""
        params, sampler = self._params, self._sampler
        token = (
            sampler.accept(row.token)
            if isinstance(row, Drawn)
            else sampler.sample(row.numpy(), self.token_ids)
        )
        if token is None:
            self.finish("error")
            return None
        self.token_ids.append(token)
        if params.logprobs is not None:
            self._logprobs.append(logprobs_of(row, token, params.logprobs, self._tokenizer))
            self._cumulative_logprob += self._logprobs[-1][token].logprob

        may_stop = len(self.token_ids) > params.min_tokens
        is_stop = token in self._end_ids or token in self._stop_ids
        stop_string = None
        if self._detokenizer and (not is_stop or params.include_stop_str_in_output):
            stop_string = self._detokenizer.push(token, may_stop=may_stop)
        looping = self._loops is not None and self._loops.push(token)
        if self._watch and self._detokenizer and not len(self.token_ids) % _WATCH_EVERY:
            looping |= self._watch(self._detokenizer.text)

        if stop_string is not None:
            self.finish("stop", stop_string)
        elif is_stop:
            self.finish("stop", None if token in self._end_ids else token)
        elif len(self.token_ids) >= self._max_tokens:
            self.finish("length")
        elif looping and may_stop:
            self.finish("repetition", "repetition_detected")
        return token

    def finish(self, reason: FinishReason, stop_reason: int | str | None = None) -> None:
        """Ends the answer, unless it has ended already."""
        if self.finish_reason is None:
            self.finish_reason, self._stop_reason = reason, stop_reason
            if self._detokenizer:
                self._detokenizer.close()

    @property
    def has_news(self) -> bool:
        return len(self.token_ids) > self._told[0] or self.finish_reason != self._told[2]

    def output(self) -> CompletionOutput:
        """What is new since the last call."""
        scored = self._params.logprobs is not None
        text = self._detokenizer.text if self._detokenizer else ""
        (tokens, characters, _), self._told = (
            self._told,
            (len(self.token_ids), len(text), self.finish_reason),
        )
        return CompletionOutput(
            index=self.index,
            text=text[characters:],
            token_ids=self.token_ids[tokens:],
            cumulative_logprob=self._cumulative_logprob if scored else None,
            logprobs=self._logprobs[tokens:] if scored else None,
            finish_reason=self.finish_reason,
            stop_reason=self._stop_reason,
        )


class _LoopWatch:
    """Counts, for each pattern size, how many of the latest tokens equal the token that far before them."""

    def __init__(self, params: RepetitionDetectionParams, max_tokens: int) -> None:
        longest = min(params.max_pattern_size, max_tokens)
        sizes = np.arange(1, longest + 1)
        self._needed = np.where(
            sizes >= params.min_pattern_size, sizes * (params.min_count - 1), max_tokens + 1
        )
        self._runs = np.zeros(longest, np.int64)
        self._latest = np.full(longest, -1)  # newest first

    def push(self, token: int) -> bool:
        """Whether the answer now ends in a loop."""
        self._runs = np.where(self._latest == token, self._runs + 1, 0)
        self._latest[1:] = self._latest[:-1]
        self._latest[0] = token
        return bool((self._runs >= self._needed).any())
