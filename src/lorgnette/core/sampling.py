"""How a request's tokens are chosen, and when it ends."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, Self

from lorgnette.core import checks
from lorgnette.core.errors import InputError

_FORMS = ("json", "json_object", "regex", "choice", "grammar")
_SPACE = r"(?:[ \t\n\r]|\\[ tnr]|\\x(?:20|0[9aAdD]))"
_MATCHES_ONLY_SPACE = re.compile(rf"(?:{_SPACE}|\[{_SPACE}+\]|\(\?:|[()|?*+]|\{{\d+(?:,\d*)?\}})*")
# These could end an answer before its form is complete, add to it, or leave it no token to go on with.
_BREAK_A_FORM = (
    "stop", "stop_token_ids", "ignore_eos", "min_tokens", "include_stop_str_in_output", "allowed_token_ids",
    "bad_words",
)  # fmt: skip


class RequestOutputKind(Enum):
    """What each update of a stream holds. `LLM` returns finished requests, for which the three are the same."""

    CUMULATIVE = 0
    DELTA = 1
    FINAL_ONLY = 2


@dataclass
class StructuredOutputsParams:
    """A constraint on the answer's form: exactly one of json, json_object, regex, choice and grammar."""

    json: str | dict[str, Any] | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    structural_tag: str | None = None
    disable_any_whitespace: bool = False
    whitespace_pattern: str | None = None

    def __post_init__(self) -> None:
        if self.structural_tag is not None:
            raise InputError(
                "structured_outputs.structural_tag is not supported. Write the form as a grammar."
            )
        if self.json_object is not None:
            self.json_object = (
                checks.flag("structured_outputs.json_object", self.json_object) or None
            )
        if len(given := [name for name in _FORMS if getattr(self, name) is not None]) != 1:
            got = " and ".join(given) or "none"
            raise InputError(
                f"structured_outputs takes exactly one of {', '.join(_FORMS)}, got {got}."
            )
        name, value = f"structured_outputs.{self.kind}", getattr(self, self.kind)
        if self.kind == "choice":
            self.choice = [
                checks.text(f"each of {name}", each) for each in checks.items(name, value)
            ]
            if not self.choice:
                raise InputError(f"{name} is empty. Name at least one answer.")
        elif self.kind == "json" and not isinstance(value, str):
            self.json = _copied_schema(name, value)
        elif self.kind != "json_object":
            checks.text(name, value)
        self._check_whitespace()

    @property
    def kind(self) -> str:
        """The name of the field that holds the form."""
        return next(name for name in _FORMS if getattr(self, name) is not None)

    def _check_whitespace(self) -> None:
        checks.flag("structured_outputs.disable_any_whitespace", self.disable_any_whitespace)
        if self.whitespace_pattern is None:
            return
        name = "structured_outputs.whitespace_pattern"
        if self.disable_any_whitespace or not self.kind.startswith("json"):
            raise InputError(
                f"{name} is for json and json_object without disable_any_whitespace. Leave it out."
            )
        if not _MATCHES_ONLY_SPACE.fullmatch(checks.text(name, self.whitespace_pattern, 1024)):
            raise InputError(
                rf"{name} may match only spaces, \t, \n and \r, got {checks.show(self.whitespace_pattern)}. "
                r"Spell them out, as in [ \n]{0,8}."
            )


@dataclass(frozen=True)
class RepetitionDetectionParams:
    """Ends an answer whose last tokens are one pattern written `min_count` times."""

    max_pattern_size: int = 0  # 0 turns detection off
    min_pattern_size: int = 0
    min_count: int = 0

    def __post_init__(self) -> None:
        checks.integer("max_pattern_size", self.max_pattern_size, 0)
        checks.integer("min_pattern_size", self.min_pattern_size, 0, self.max_pattern_size)
        checks.integer("min_count", self.min_count, 2 if self.max_pattern_size else 0, 2**31)


@dataclass(kw_only=True)
class SamplingParams:
    """vLLM's class of the same name. The model's limits, and `limits`, are checked when a request is submitted."""

    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0  # 0 and -1 are off
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    max_tokens: int | None = 16  # None fills the context
    min_tokens: int = 0
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool | None = (
        None  # None skips all but the family's markup, such as DocTags
    )
    spaces_between_special_tokens: bool = True
    detokenize: bool = True
    logprobs: int | None = None  # -1 is the whole vocabulary
    prompt_logprobs: int | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] | None = None
    structured_outputs: StructuredOutputsParams | None = None
    repetition_detection: RepetitionDetectionParams | None = None
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE
    extra_args: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        self._check_draw()
        self._check_bans()
        self._check_end()
        self._check_output()
        self._check_form()
        if self.extra_args:
            raise InputError(
                "extra_args is for vLLM's plug-ins, which lorgnette does not run. Leave it out."
            )

    @property
    def greedy(self) -> bool:
        return self.temperature < 1e-5

    def clone(self) -> Self:
        """An independent copy. It is checked anew, which catches fields that were set after construction."""
        return replace(self)

    def _check_draw(self) -> None:
        self.n = checks.integer("n", self.n, 1)
        self.temperature = checks.number("temperature", self.temperature, 0, 2)
        self.top_p = checks.number("top_p", self.top_p, 0, 1)
        self.top_k = checks.integer("top_k", self.top_k, -1)
        self.min_p = checks.number("min_p", self.min_p, 0, 1)
        self.presence_penalty = checks.number("presence_penalty", self.presence_penalty, -2, 2)
        self.frequency_penalty = checks.number("frequency_penalty", self.frequency_penalty, -2, 2)
        self.repetition_penalty = checks.number("repetition_penalty", self.repetition_penalty, 0)
        for name in ("top_p", "repetition_penalty"):
            if getattr(self, name) == 0:
                raise InputError(f"{name} must be above 0, got 0. Pass 1 to turn it off.")
        if self.seed is not None:
            seed = checks.integer("seed", self.seed, -(2**63), 2**64 - 1)
            self.seed = None if seed == -1 else seed
        if self.greedy and self.n > 1:
            raise InputError(
                f"n must be 1 for greedy sampling, got {self.n}. Raise temperature to get several."
            )

    def _check_bans(self) -> None:
        if self.logit_bias is not None:
            self.logit_bias = {
                _biased_token(token): checks.number("each value of logit_bias", bias, -100, 100)
                for token, bias in checks.mapping("logit_bias", self.logit_bias).items()
            }
        if self.allowed_token_ids is not None:
            allowed = checks.items("allowed_token_ids", self.allowed_token_ids)
            self.allowed_token_ids = [
                checks.integer("each of allowed_token_ids", token, 0) for token in allowed
            ]
            if not allowed:
                raise InputError(
                    "allowed_token_ids is empty. Name at least one token, or pass None."
                )
        words = [] if self.bad_words is None else checks.items("bad_words", self.bad_words)
        self.bad_words = [checks.text("each of bad_words", word) for word in words]
        if not all(word.strip() for word in self.bad_words):
            raise InputError("bad_words holds a blank string. Remove it.")

    def _check_end(self) -> None:
        self.min_tokens = checks.integer("min_tokens", self.min_tokens, 0)
        if self.max_tokens is not None:
            self.max_tokens = checks.integer("max_tokens", self.max_tokens, 1)
            if self.min_tokens > self.max_tokens:
                raise InputError(
                    f"min_tokens is {self.min_tokens}, above max_tokens of {self.max_tokens}."
                )
        stop = [] if self.stop is None else [self.stop] if isinstance(self.stop, str) else self.stop
        stop = checks.items("stop", stop)
        self.stop = [checks.text("each of stop", string) for string in stop]
        if "" in self.stop:
            raise InputError("stop holds an empty string, which would match at once. Remove it.")
        if self.stop and not self.detokenize:
            raise InputError(
                "stop needs the text, but detokenize is False. Use stop_token_ids instead."
            )
        ids = (
            []
            if self.stop_token_ids is None
            else checks.items("stop_token_ids", self.stop_token_ids)
        )
        self.stop_token_ids = [checks.integer("each of stop_token_ids", token, 0) for token in ids]
        checks.flag("ignore_eos", self.ignore_eos)
        if not isinstance(self.repetition_detection, RepetitionDetectionParams | None):
            got = checks.show(self.repetition_detection)
            raise InputError(
                f"repetition_detection must be a RepetitionDetectionParams, got {got}."
            )

    def _check_output(self) -> None:
        for name in ("include_stop_str_in_output", "spaces_between_special_tokens", "detokenize"):
            checks.flag(name, getattr(self, name))
        if self.skip_special_tokens is not None:
            checks.flag("skip_special_tokens", self.skip_special_tokens)
        for name in ("logprobs", "prompt_logprobs"):
            if (count := getattr(self, name)) is not None:
                setattr(self, name, 1 if count is True else checks.integer(name, count, -1))
        if not isinstance(self.output_kind, RequestOutputKind):
            raise InputError(
                f"output_kind must be a RequestOutputKind, got {checks.show(self.output_kind)}."
            )

    def _check_form(self) -> None:
        if (form := self.structured_outputs) is None:
            return
        if not isinstance(form, StructuredOutputsParams):
            raise InputError(
                f"structured_outputs must be a StructuredOutputsParams, got {checks.show(form)}."
            )
        self.structured_outputs = replace(form)
        for name in _BREAK_A_FORM:
            if getattr(self, name):
                raise InputError(
                    f"{name} could break the form that structured_outputs asks for. Leave one out."
                )


def _copied_schema(name: str, schema: object) -> dict[str, Any]:
    if not isinstance(schema, dict):
        raise InputError(
            f"{name} must be a JSON Schema as a dict or a string, got {checks.show(schema)}."
        )
    try:
        return dict(json.loads(json.dumps(schema, ensure_ascii=False, allow_nan=False).encode()))
    except RecursionError:
        raise InputError(
            f"{name} is nested too deeply for any limits.schema_depth. Flatten it with $ref."
        ) from None
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} is not valid JSON: {error}.") from None


def _biased_token(key: object) -> int:
    """JSON has only string keys, so "42" stands for 42."""
    return checks.integer(
        "each key of logit_bias", int(key) if isinstance(key, str) and key.isdecimal() else key, 0
    )
