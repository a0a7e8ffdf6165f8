"""How a request's tokens are chosen, and when it ends."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, Self

from lorgnette.core import checks
from lorgnette.core.errors import InputError
from lorgnette.core.option import (
    Dict,
    Integer,
    ListOf,
    Number,
    Switch,
    Text,
    check_options,
    option,
)
from lorgnette.core.structured_outputs import StructuredOutputsParams
from lorgnette.core.vllm_sampling import answers_vllm_keywords

_GREEDY_TEMPERATURE = 1e-5  # as in vLLM
_LARGEST_BIAS = 100  # as in OpenAI's API
_LONGEST_TOKEN_ID = 20  # in digits


class GreedyByDefault(float):
    """A temperature of 0 that nobody asked for, which is the default of a model that reads pages.

    It refuses nothing that vLLM's default of 1 allows. With `n` above 1 the answers are equal,
    unless a field for random draws shows that different ones are wanted. It then gives way to 1.
    The mark is on the value, so it lasts through copies and ends when a temperature is set.
    """


class RequestOutputKind(Enum):
    """What each output of a stream holds. `LLM` gives only finished requests, whichever it is."""

    CUMULATIVE = 0
    DELTA = 1
    FINAL_ONLY = 2


@dataclass(frozen=True)
class RepetitionDetectionParams:
    """Ends an answer whose last tokens are one pattern written `min_count` times."""

    max_pattern_size: int = 0  # 0 turns detection off
    min_pattern_size: int = 0
    min_count: int = 0

    def __post_init__(self) -> None:
        checks.integer("max_pattern_size", self.max_pattern_size, 0)
        checks.integer("min_pattern_size", self.min_pattern_size, 0, self.max_pattern_size)
        least_count = 2 if self.max_pattern_size else 0
        checks.integer("min_count", self.min_count, least_count, 2**31)


def _check_temperature(name: str, value: object) -> float:
    if isinstance(value, GreedyByDefault):
        return value
    return checks.number(name, value, 0, 2)


def _check_seed(name: str, value: object) -> int | None:
    seed = checks.integer(name, value, -(2**63), 2**64 - 1)
    return None if seed == -1 else seed


def _check_max_tokens(name: str, value: object) -> int | None:
    return None if value is None else checks.integer(name, value, 1)


def _check_logprob_count(name: str, value: object) -> int:
    return 1 if value is True else checks.integer(name, value, -1)


def _check_stop(name: str, value: object) -> list[str]:
    strings = ListOf(Text()).check(name, [value] if isinstance(value, str) else value)
    if "" in strings:
        raise InputError(f"{name} holds an empty string, which would match at once. Remove it.")
    return strings


def _check_logit_bias(name: str, value: object) -> dict[int, float]:
    biases = {}
    for key, bias in checks.mapping(name, value).items():
        # JSON has only string keys, so "42" stands for 42.
        is_digits = isinstance(key, str) and key.isdecimal() and len(key) <= _LONGEST_TOKEN_ID
        token = checks.integer(f"each key of {name}", int(key) if is_digits else key, 0)
        biases[token] = checks.number(f"each value of {name}", bias, -_LARGEST_BIAS, _LARGEST_BIAS)
    return biases


def _check_instance(name: str, value: object, expected: type) -> None:
    if not isinstance(value, expected):
        raise InputError(f"{name} must be a {expected.__name__}, got {checks.show(value)}.")


@answers_vllm_keywords
@dataclass(kw_only=True)
class SamplingParams:
    """vLLM's class of the same name.

    What depends on the model or on `limits` is checked when a request is submitted. The fields
    that are declared with `option` are also the fields of the server's requests.
    """

    n: int = option(1, Integer(1), "The number of answers.")
    temperature: float = option(1.0, Number(0, 2), "0 is greedy.", check=_check_temperature)
    top_p: float = option(1.0, Number(0, 1), "Keep the likeliest tokens up to this probability.")
    top_k: int = option(0, Integer(-1), "Keep this many likeliest tokens; 0 and -1 keep all.")
    min_p: float = option(0.0, Number(0, 1), "Keep tokens this likely, relative to the likeliest.")
    presence_penalty: float = option(0.0, Number(-2, 2), "For each token that the answer holds.")
    frequency_penalty: float = option(0.0, Number(-2, 2), "For each time that it holds a token.")
    repetition_penalty: float = option(1.0, Number(0), "For the prompt's and the answer's tokens.")
    seed: int | None = option(None, Integer(), "Makes the draws repeatable.", check=_check_seed)
    max_tokens: int | None = option(
        16, Integer(1), "The longest answer; None fills the context.", check=_check_max_tokens
    )
    min_tokens: int = option(0, Integer(0), "The shortest answer.")
    stop: str | Sequence[str] | None = option(
        None, ListOf(Text()), "A string that ends the answer, or a list of them.", check=_check_stop
    )
    stop_token_ids: Sequence[int] | None = option(
        None, ListOf(Integer(0)), "Tokens that end the answer."
    )
    ignore_eos: bool = option(False, Switch(), "Go on past the model's own end token.")
    include_stop_str_in_output: bool = option(False, Switch(), "Keep the stop string in the text.")
    skip_special_tokens: bool | None = option(
        None, Switch(), "By default, all are skipped except markup such as DocTags."
    )
    spaces_between_special_tokens: bool = option(True, Switch(), "Keep the tokenizer's spaces.")
    detokenize: bool = option(True, Switch(), "Give the text as well as the token ids.")
    logprobs: int | None = option(
        None, Integer(-1), "Top logprobs for each token; -1 is all.", check=_check_logprob_count
    )
    prompt_logprobs: int | None = option(
        None, Integer(-1), "The same for the prompt's tokens.", check=_check_logprob_count
    )
    logprob_token_ids: Sequence[int] | None = option(
        None, ListOf(Integer(0)), "Tokens whose logprobs are given, in place of the likeliest."
    )
    logit_bias: dict[int, float] | None = option(
        None, Dict(), "From -100 to 100, added to the logit of a token id.", check=_check_logit_bias
    )
    allowed_token_ids: Sequence[int] | None = option(
        None, ListOf(Integer(0)), "The only tokens that may be chosen."
    )
    bad_words: Sequence[str] | None = option(None, ListOf(Text()), "Words that are never written.")
    structured_outputs: StructuredOutputsParams | None = None
    repetition_detection: RepetitionDetectionParams | None = None
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE
    extra_args: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        check_options(self)
        # As in vLLM, these three read as lists whether or not they were given.
        self.stop = self.stop or []
        self.stop_token_ids = self.stop_token_ids or []
        self.bad_words = self.bad_words or []
        if isinstance(self.temperature, GreedyByDefault) and self.n > 1 and self._shapes_draws():
            self.temperature = 1.0
        self._check_sampling()
        self._check_logprobs()
        self._check_ending()
        self._check_structured_outputs()
        _check_instance("output_kind", self.output_kind, RequestOutputKind)
        if self.extra_args:
            raise InputError(
                "extra_args is for vLLM's plug-ins, which lorgnette does not run. Leave it out."
            )

    @classmethod
    def from_optional(cls, **fields: Any) -> Self:
        """Takes None for a field's default. As in vLLM, max_tokens=None still fills the context."""
        given = {name: value for name, value in fields.items() if value is not None}
        if "max_tokens" in fields:
            given["max_tokens"] = fields["max_tokens"]
        return cls(**given)

    @property
    def greedy(self) -> bool:
        return self.temperature < _GREEDY_TEMPERATURE

    @property
    def num_logprobs(self) -> int | None:
        """How many tokens are scored beside the chosen one, or None if not even that one is."""
        if self.logprob_token_ids:
            return len(self.logprob_token_ids)
        return self.logprobs

    def clone(self) -> Self:
        """Returns an independent copy, checked anew in case a field was set after construction."""
        return replace(self)

    def _shapes_draws(self) -> bool:
        """Whether a field is set that would have no effect on a greedy answer."""
        return self.top_p < 1 or self.top_k > 0 or self.min_p > 0 or self.seed is not None

    def _check_sampling(self) -> None:
        for name in ("top_p", "repetition_penalty"):
            if getattr(self, name) == 0:
                raise InputError(f"{name} must be above 0, got 0. Pass 1 to turn it off.")
        if self.greedy and self.n > 1 and not isinstance(self.temperature, GreedyByDefault):
            raise InputError(
                f"n must be 1 when using greedy sampling, got {checks.show(self.n)}. "
                "Raise temperature to get several."
            )
        if self.allowed_token_ids == []:
            raise InputError("allowed_token_ids is empty. Name at least one token, or pass None.")
        if not all(word.strip() for word in self.bad_words or ()):
            raise InputError("bad_words holds a blank string. Remove it.")

    def _check_logprobs(self) -> None:
        if self.logprobs not in (None, self.num_logprobs):
            raise InputError(
                f"logprobs is {checks.show(self.logprobs)}, but logprob_token_ids has "
                f"{self.num_logprobs} items. Make them equal, or leave logprobs out."
            )

    def _check_ending(self) -> None:
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise InputError(
                f"min_tokens is {checks.show(self.min_tokens)}, "
                f"above max_tokens of {checks.show(self.max_tokens)}."
            )
        if self.stop and not self.detokenize:
            raise InputError(
                "stop needs the text, but detokenize is False. Use stop_token_ids instead."
            )
        if self.repetition_detection is not None:
            detection = self.repetition_detection
            _check_instance("repetition_detection", detection, RepetitionDetectionParams)

    def _check_structured_outputs(self) -> None:
        if self.structured_outputs is None:
            return
        _check_instance("structured_outputs", self.structured_outputs, StructuredOutputsParams)
        self.structured_outputs = replace(self.structured_outputs)
