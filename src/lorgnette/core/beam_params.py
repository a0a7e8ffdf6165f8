"""What a beam search is asked to do."""

from collections.abc import Sequence
from dataclasses import dataclass

from lorgnette.core.errors import InputError
from lorgnette.core.option import Integer, ListOf, Number, Switch, check_options, option
from lorgnette.core.structured_outputs import StructuredOutputsParams
from lorgnette.core.vllm_sampling import answers_vllm_keywords

# An answer's length to a higher power than this could overflow a float.
LARGEST_LENGTH_PENALTY = 32


@answers_vllm_keywords
@dataclass
class BeamSearchParams:
    """vLLM's class of the same name."""

    beam_width: int
    max_tokens: int
    ignore_eos: bool = option(False, Switch(), "Go on past the model's own end token.")
    temperature: float = option(0.0, Number(0, 2), "For a random candidate beside the likeliest.")
    length_penalty: float = option(
        1.0,
        Number(-LARGEST_LENGTH_PENALTY, LARGEST_LENGTH_PENALTY),
        "A beam's score is its logprob, divided by its length to this power.",
    )
    include_stop_str_in_output: bool = option(False, Switch(), "Keep the end token in the text.")
    structured_outputs: StructuredOutputsParams | None = None
    skip_special_tokens: bool | None = option(
        None, Switch(), "By default, all are skipped except markup such as DocTags."
    )
    allowed_token_ids: Sequence[int] | None = option(
        None, ListOf(Integer(0)), "The only tokens that may be chosen."
    )

    def __post_init__(self) -> None:
        self.beam_width = Integer(1).check("beam_width", self.beam_width)
        self.max_tokens = Integer(1).check("max_tokens", self.max_tokens)
        check_options(self)
        if self.structured_outputs is not None:
            raise InputError(
                "A beam search does not support structured_outputs. Call generate with it."
            )
