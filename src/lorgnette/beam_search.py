"""Beam search. Each step asks the engine for one token of each beam, with its logprobs.

A beam is a new request at every step. The prefix cache holds all but its last tokens.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace

from lorgnette.core import checks
from lorgnette.core.arithmetic import ceil_div
from lorgnette.core.beam_params import BeamSearchParams
from lorgnette.core.errors import InputError
from lorgnette.core.limits import Limits
from lorgnette.core.lora_request import LoRARequest
from lorgnette.core.outputs import CompletionOutput, FinishReason, Logprob
from lorgnette.core.request import Request
from lorgnette.core.sampling import SamplingParams
from lorgnette.core.tokens import special_tokens
from lorgnette.engine.engine import Engine
from lorgnette.inputs.frontend import CheckedRequest
from lorgnette.inputs.sizes import MOST_LOGPROB_TOKEN_IDS

__all__ = ["BeamSearchOutput", "BeamSearchSequence"]

# For each beam, as in vLLM and transformers. Enough are then left when some end the answer.
_CANDIDATES_PER_BEAM = 2


@dataclass
class BeamSearchSequence:
    """One beam. As in vLLM, its `tokens` and its `text` start with the prompt."""

    tokens: list[int]
    logprobs: list[dict[int, Logprob]]  # one for each token after the prompt
    lora_request: LoRARequest | None = None
    cum_logprob: float = 0.0
    text: str | None = None
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None


@dataclass
class BeamSearchOutput:
    sequences: list[BeamSearchSequence]  # the best first


def checked_params(params: object, limits: Limits) -> BeamSearchParams:
    """Returns a copy, checked anew in case a field was set after construction."""
    if not isinstance(params, BeamSearchParams):
        raise InputError(f"params must be a BeamSearchParams, got {checks.show(params)}.")
    params = replace(params)
    if params.beam_width > limits.choices:
        raise InputError(
            f"beam_width is {checks.show(params.beam_width)}, "
            f"but limits.choices allows {limits.choices}."
        )
    checks.items("allowed_token_ids", params.allowed_token_ids or [], MOST_LOGPROB_TOKEN_IDS)
    return params


def as_sampling_params(params: BeamSearchParams) -> SamplingParams:
    """Returns the parameters with which the frontend checks a search against the model."""
    return SamplingParams(
        temperature=params.temperature,
        max_tokens=params.max_tokens,
        allowed_token_ids=params.allowed_token_ids,
        logprob_token_ids=params.allowed_token_ids,
    )


def search(
    engine: Engine,
    requests: list[CheckedRequest],
    params: BeamSearchParams,
    concurrency_limit: int | None,
    on_prompt_done: Callable[[], None],
) -> list[BeamSearchOutput]:
    """Takes only as many prompts at once as fill a batch, because each holds its tiles."""
    group_size = ceil_div(engine.scheduler.config.max_num_seqs, params.beam_width)
    if concurrency_limit is not None:
        group_size = min(group_size, concurrency_limit)
    outputs = []
    for start in range(0, len(requests), group_size):
        group = [
            Beams(checked, checked.build(""), params)
            for checked in requests[start : start + group_size]
        ]
        for _ in range(params.max_tokens):
            _step(engine, group)
        for finished in group:
            outputs.append(finished.output())
            on_prompt_done()
    return outputs


class Beams:
    """The beams of one prompt."""

    def __init__(self, checked: CheckedRequest, built: Request, params: BeamSearchParams) -> None:
        """`built` is what `checked.build` gave."""
        allowed = checked.params.allowed_token_ids
        step_params = replace(
            checked.params, n=1, max_tokens=1, logprobs=None, logprob_token_ids=allowed
        )
        if not step_params.logprob_token_ids:
            step_params.logprobs = _CANDIDATES_PER_BEAM * params.beam_width
        self._request = replace(built, params=step_params, streaming=False)
        self._params = params
        self._tokens = checked.prompt.reader.family.tokens_of(self._request.vocabulary)
        self._live = [BeamSearchSequence(self._request.prompt.token_ids, [], checked.lora)]
        self._ended: list[BeamSearchSequence] = []

    def requests(self, id_prefix: str) -> list[Request]:
        """Returns a request for the next token of each beam that has not ended."""
        requests = []
        for index, beam in enumerate(self._live):
            prompt = replace(self._request.prompt, token_ids=beam.tokens)
            requests.append(replace(self._request, id=f"{id_prefix}-{index}", prompt=prompt))
        return requests

    def advance(self, answers: list[CompletionOutput]) -> None:
        """Takes the answers to `requests`, and keeps the best of the beams' continuations."""
        live = []
        for beam, answer in zip(self._live, answers, strict=True):
            if not answer.logprobs:
                self._ended.append(replace(beam, finish_reason="error"))
                continue
            for candidate in self._continuations(beam, answer.logprobs[0]):
                if candidate.finish_reason is None:
                    live.append(candidate)
                else:
                    self._ended.append(candidate)
        self._live = self._best(live)
        self._ended = self._best(self._ended)

    def output(self) -> BeamSearchOutput:
        best = self._final()
        return BeamSearchOutput([replace(beam, text=self._text(beam, 0)) for beam in best])

    def answers(self) -> list[CompletionOutput]:
        """Returns the best beams without their prompt."""
        start = len(self._request.prompt.token_ids)
        return [
            CompletionOutput(
                index=index,
                text=self._text(beam, start),
                token_ids=beam.tokens[start:],
                cumulative_logprob=beam.cum_logprob,
                logprobs=beam.logprobs,
                finish_reason=beam.finish_reason,
            )
            for index, beam in enumerate(self._final())
        ]

    def _final(self) -> list[BeamSearchSequence]:
        cut_short = [replace(beam, finish_reason="length") for beam in self._live]
        return self._best(self._ended + cut_short)

    def _continuations(
        self, beam: BeamSearchSequence, logprobs: dict[int, Logprob]
    ) -> Iterator[BeamSearchSequence]:
        for token, entry in logprobs.items():
            ends = token in self._tokens.stop_ids and not self._params.ignore_eos
            yield BeamSearchSequence(
                tokens=[*beam.tokens, token],
                logprobs=[*beam.logprobs, logprobs],
                lora_request=beam.lora_request,
                cum_logprob=beam.cum_logprob + entry.logprob,
                finish_reason="stop" if ends else None,
            )

    def _best(self, beams: Iterable[BeamSearchSequence]) -> list[BeamSearchSequence]:
        return sorted(beams, key=self._score, reverse=True)[: self._params.beam_width]

    def _score(self, beam: BeamSearchSequence) -> float:
        length = max(1, len(beam.logprobs))  # A beam may fail before its first token.
        return float(beam.cum_logprob / length**self._params.length_penalty)

    def _text(self, beam: BeamSearchSequence, start: int) -> str:
        tokenizer, _, markup_ids = self._tokens
        token_ids = beam.tokens[start:]
        if beam.finish_reason == "stop" and not self._params.include_stop_str_in_output:
            token_ids = token_ids[:-1]
        skip_special_tokens = self._params.skip_special_tokens
        if skip_special_tokens is None:
            hidden = special_tokens(tokenizer).keys() - markup_ids
            token_ids = [token for token in token_ids if token not in hidden]
        return str(tokenizer.decode(token_ids, skip_special_tokens=bool(skip_special_tokens)))


def _step(engine: Engine, group: list[Beams]) -> None:
    """Adds a token to the beams of all the searches, in shared batches."""
    requests = [each.requests(f"beam-{index}") for index, each in enumerate(group)]
    outputs = engine.run(request for of_search in requests for request in of_search)
    with closing(outputs):  # Closing the outputs frees the engine at once after Ctrl-C.
        answers = {output.request_id: output.outputs[0] for output in outputs}
    for each, of_search in zip(group, requests, strict=True):
        each.advance([answers[request.id] for request in of_search])
