"""What a request gives back, under vLLM's names."""

from dataclasses import dataclass, replace
from typing import Literal

from lorgnette.core.lora_request import LoRARequest

FinishReason = Literal["stop", "length", "abort", "error", "repetition"]
# The `stop_reason` of an "error" that is the request's own fault: its form and its bans together
# let no token follow.
NO_TOKEN_ALLOWED = "no_token_allowed"


@dataclass
class Logprob:
    """How likely the model itself finds a token, before temperature, penalties and bans."""

    logprob: float
    rank: int | None = None  # 1 is the likeliest
    decoded_token: str | None = None


@dataclass
class CompletionOutput:
    """One of a request's `n` answers."""

    index: int
    text: str
    token_ids: list[int]  # including the token that ended the answer
    cumulative_logprob: float | None = None
    logprobs: list[dict[int, Logprob]] | None = None
    finish_reason: FinishReason | None = None
    # The caller's stop string or stop token. It is None if the model wrote its own end token.
    stop_reason: int | str | None = None

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestMetrics:
    """Moments in a request's life, in seconds on one clock, and how often it was preempted."""

    arrival_time: float
    first_scheduled_time: float | None = None
    first_token_time: float | None = None
    finished_time: float | None = None
    num_preemptions: int = 0  # of all its choices, once it has finished


@dataclass
class RequestOutput:
    """A request's answers, or in a stream the delta that has been added to them."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None  # the first token has none
    outputs: list[CompletionOutput]
    finished: bool
    metrics: RequestMetrics | None = None
    lora_request: LoRARequest | None = None
    num_cached_tokens: int = 0

    def joined(self, later: "RequestOutput") -> "RequestOutput":
        """Returns this delta and a later one as a single delta."""
        completions = {completion.index: completion for completion in self.outputs}
        for delta in later.outputs:
            if delta.index in completions:
                completions[delta.index] = _join_completions(completions[delta.index], delta)
            else:
                completions[delta.index] = delta
        return replace(
            later,
            outputs=[completions[index] for index in sorted(completions)],
            prompt_logprobs=self.prompt_logprobs or later.prompt_logprobs,
        )


def _join_completions(earlier: CompletionOutput, later: CompletionOutput) -> CompletionOutput:
    logprobs = None
    if earlier.logprobs is not None:
        logprobs = earlier.logprobs + (later.logprobs or [])
    cumulative_logprob = earlier.cumulative_logprob
    if later.logprobs is not None:
        cumulative_logprob = later.cumulative_logprob
    return replace(
        later,
        text=earlier.text + later.text,
        token_ids=earlier.token_ids + later.token_ids,
        logprobs=logprobs,
        cumulative_logprob=cumulative_logprob,
    )
