"""What a sampler is asked for each row of logits, and what it gives back."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer
from torch import Tensor

from lorgnette.core.outputs import Logprob
from lorgnette.core.request import TokenIds
from lorgnette.core.sampling import SamplingParams

TokenArray = NDArray[np.intp]


class TokenValues(NamedTuple):
    """Some tokens, and a number for each."""

    token_ids: TokenArray
    values: NDArray[np.float32]


class LogitEdits(NamedTuple):
    """What vLLM's logits processors do, as data. The edits are made in this order."""

    allowed: NDArray[np.bool_] | None  # a mask over the vocabulary; None allows every token
    banned: TokenArray
    bias: TokenValues  # added to the logits
    repetition_penalties: TokenValues  # divide a positive logit, and multiply a negative one
    count_penalties: TokenValues  # the presence and frequency penalties, added to the logits


class RowPlan(NamedTuple):
    """All that is wanted of one row of logits. Its arrays may be shared, and must not change."""

    params: SamplingParams  # for the temperature, top-k, top-p and min-p
    uniform: float = 0.0  # the random number, from 0 up to 1, that decides the draw
    edits: LogitEdits | None = None
    given_token: int | None = None  # a prompt's token, which is scored in place of a drawn one
    # How many of the likeliest tokens to score too. -1 means all, and None asks for no logprobs.
    num_logprobs: int | None = None
    logprob_token_ids: TokenIds = ()  # If there are any, they are scored in place of the likeliest.
    tokenizer: Tokenizer | None = None  # for the text of each logprob, which otherwise has none


# For a row whose result nobody will ask for.
UNUSED_ROW = RowPlan(SamplingParams(), given_token=0)


class SampledToken(NamedTuple):
    token_id: int | None  # None if the logits are not finite, or if every token is banned
    # The token's own logprob and then those of the other scored tokens, if the plan asked for them.
    logprobs: dict[int, Logprob] | None = None


# Both take the index of a row of logits.
PlanRow = Callable[[int], RowPlan]
SampleRow = Callable[[int], SampledToken]


class Sampler(Protocol):
    # Whether all rows are planned before any token is known. If not, a row is planned and sampled
    # only when its result is asked for, so its plan can depend on the tokens of earlier rows.
    plans_ahead: bool

    def sample(self, logits: Tensor, plan_row: PlanRow) -> SampleRow:
        """Returns a function that gives the result of each row. The logits are left unchanged."""


def make_logprob(token_id: int, logprob: float, rank: int, tokenizer: Tokenizer | None) -> Logprob:
    if tokenizer is None:
        return Logprob(logprob, rank)
    return Logprob(logprob, rank, tokenizer.decode([token_id], skip_special_tokens=False))


def clamp_num_logprobs(num_logprobs: int, vocab_size: int) -> int:
    if num_logprobs < 0:
        return vocab_size
    return min(num_logprobs, vocab_size)
