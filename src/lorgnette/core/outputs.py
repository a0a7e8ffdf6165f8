"""What a request gives back, under vLLM's names."""

from dataclasses import dataclass, replace
from typing import Literal

from lorgnette.core.lora_request import LoRARequest

FinishReason = Literal["stop", "length", "abort", "error", "repetition"]


@dataclass
class Logprob:
    """A token's standing in the model's own distribution, before temperature, penalties and bans."""

    logprob: float
    rank: int | None = None  # 1 is the likeliest
    decoded_token: str | None = None


@dataclass
class CompletionOutput:
    """One of a request's `n` answers."""

    index: int
    text: str
    token_ids: list[int]  # the token that ended the answer is among them
    cumulative_logprob: float | None = None
    logprobs: list[dict[int, Logprob]] | None = None
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = (
        None  # the caller's stop string or id; None for the model's own end token
    )

    def finished(self) -> bool:
        return self.finish_reason is not None

    def _joined(self, later: "CompletionOutput") -> "CompletionOutput":
        return replace(
            later,
            text=self.text + later.text,
            token_ids=self.token_ids + later.token_ids,
            logprobs=None if self.logprobs is None else self.logprobs + (later.logprobs or []),
            cumulative_logprob=self.cumulative_logprob
            if later.logprobs is None
            else later.cumulative_logprob,
        )


@dataclass
class RequestMetrics:
    """Moments in a request's life, in seconds on one clock."""

    arrival_time: float
    first_scheduled_time: float | None = None
    first_token_time: float | None = None
    finished_time: float | None = None


@dataclass
class RequestOutput:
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
        """Two deltas as one."""
        choices = {each.index: each for each in self.outputs}
        for each in later.outputs:
            choices[each.index] = (
                choices[each.index]._joined(each) if each.index in choices else each
            )
        outputs = [choices[index] for index in sorted(choices)]
        return replace(
            later, outputs=outputs, prompt_logprobs=self.prompt_logprobs or later.prompt_logprobs
        )
