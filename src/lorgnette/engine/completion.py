"""One answer while it is written: its tokens, its text, and the reason why it ends."""

from typing import NamedTuple

from lorgnette.core.outputs import CompletionOutput, FinishReason, Logprob
from lorgnette.core.sampling import SamplingParams
from lorgnette.engine.detokenizer import Detokenizer
from lorgnette.engine.stopping import RepetitionDetector, StopRules

# The caller's `is_looping` reads the whole text, which is too slow to do after every token.
_LOOP_CHECK_INTERVAL = 32


class _Reported(NamedTuple):
    """How much of an answer the earlier outputs hold."""

    num_tokens: int = 0
    num_characters: int = 0
    finish_reason: FinishReason | None = None


class Completion:
    def __init__(
        self, index: int, params: SamplingParams, stops: StopRules, detokenizer: Detokenizer | None
    ) -> None:
        self.index = index
        self.token_ids: list[int] = []
        self.finish_reason: FinishReason | None = None
        self._stop_reason: int | str | None = None
        self._params = params
        self._stops = stops
        self._detokenizer = detokenizer
        self._logprobs: list[dict[int, Logprob]] = []
        self._cumulative_logprob = 0.0
        self._reported = _Reported()
        self._repetition_detector = None
        detection = params.repetition_detection
        if detection and detection.max_pattern_size:
            self._repetition_detector = RepetitionDetector(detection, stops.max_tokens)

    def append(self, token: int, logprobs: dict[int, Logprob] | None = None) -> None:
        """Adds the next token, and finishes the answer if that token ends it."""
        self.token_ids.append(token)
        if logprobs is not None:
            self._logprobs.append(logprobs)
            self._cumulative_logprob += logprobs[token].logprob

        length = len(self.token_ids)
        may_stop = length > self._params.min_tokens
        is_stop_token = token in self._stops.token_ids
        stop_string = None
        if self._detokenizer and (not is_stop_token or self._params.include_stop_str_in_output):
            stop_string = self._detokenizer.push(token, may_stop=may_stop)
        is_looping = False
        if self._repetition_detector:
            is_looping = self._repetition_detector.push(token)
        if length % _LOOP_CHECK_INTERVAL == 0 and self._text_is_looping():
            is_looping = True

        if stop_string is not None:
            self.finish("stop", stop_string)
        elif token in self._stops.eos_ids:
            self.finish("stop")
        elif is_stop_token:
            self.finish("stop", token)
        elif length >= self._stops.max_tokens:
            self.finish("length")
        elif is_looping and may_stop:
            self.finish("repetition", "repetition_detected")

    def finish(self, reason: FinishReason, stop_reason: int | str | None = None) -> None:
        """Ends the answer, unless it has ended already."""
        if self.finish_reason is not None:
            return
        self.finish_reason = reason
        self._stop_reason = stop_reason
        if self._detokenizer:
            self._detokenizer.close()

    @property
    def has_delta(self) -> bool:
        has_new_tokens = len(self.token_ids) > self._reported.num_tokens
        return has_new_tokens or self.finish_reason != self._reported.finish_reason

    def take_delta(self) -> CompletionOutput:
        """Returns what is new since the last call."""
        text = self._detokenizer.text if self._detokenizer else ""
        reported = self._reported
        self._reported = _Reported(len(self.token_ids), len(text), self.finish_reason)
        delta = CompletionOutput(
            index=self.index,
            text=text[reported.num_characters :],
            token_ids=self.token_ids[reported.num_tokens :],
            finish_reason=self.finish_reason,
            stop_reason=self._stop_reason,
        )
        if self._params.num_logprobs is not None:
            delta.logprobs = self._logprobs[reported.num_tokens :]
            delta.cumulative_logprob = self._cumulative_logprob
        return delta

    def _text_is_looping(self) -> bool:
        if self._stops.is_looping is None or self._detokenizer is None:
            return False
        return self._stops.is_looping(self._detokenizer.text)
