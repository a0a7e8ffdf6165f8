"""The keywords of vLLM's `SamplingParams` that are not fields of ours."""

import functools
import logging
from dataclasses import fields
from typing import Any, TypeVar

from lorgnette.core import checks
from lorgnette.core.errors import InputError
from lorgnette.core.option import Unsupported

log = logging.getLogger(__name__)

ParamsClass = TypeVar("ParamsClass", bound=type[Any])

_USE_BEAM_SEARCH = "Call LLM.beam_search with BeamSearchParams."
_USE_PROMPT_LOGPROBS = "Use prompt_logprobs, which scores the whole prompt."

_REFUSED = {
    "flat_logprobs": Unsupported("Logprobs are always a list of dicts.", (False,)),
    "prompt_logprob_start": Unsupported(_USE_PROMPT_LOGPROBS, (0,)),
    "prompt_logprob_token_ids": Unsupported(_USE_PROMPT_LOGPROBS),
    "routed_experts_prompt_start": Unsupported("No model here routes to experts.", (0,)),
    "skip_reading_prefix_cache": Unsupported("Give the prompt its own cache_salt.", (False,)),
    "thinking_token_budget": Unsupported("Limit the whole answer with max_tokens.", (-1,)),
    "trace_decode_token_ids": Unsupported("Add the tokens to the prompt, with prompt_logprobs."),
    "watermarking": Unsupported("lorgnette writes no watermarks.", (False,)),
    # vLLM has dropped these, but scripts for its earlier releases still pass them.
    "best_of": Unsupported("Use n, and choose by logprobs.", (1,)),
    "early_stopping": Unsupported(_USE_BEAM_SEARCH, (False,)),
    "guided_decoding": Unsupported("Pass structured_outputs=StructuredOutputsParams(...)."),
    "length_penalty": Unsupported(_USE_BEAM_SEARCH, (1,)),
    "logits_processors": Unsupported("Use logit_bias, allowed_token_ids or bad_words.", ([],)),
    "truncate_prompt_tokens": Unsupported("Shorten the prompt."),
    "use_beam_search": Unsupported(_USE_BEAM_SEARCH, (False,)),
}
# These only tune vLLM's speed.
_HARMLESS = ("output_text_buffer_length", "skip_clone", "stream_interval")


def answers_vllm_keywords(params_class: ParamsClass) -> ParamsClass:
    """Makes a dataclass accept or refuse by name each keyword that is not one of its fields."""
    known = [field.name for field in fields(params_class)]
    generated_init = params_class.__init__

    @functools.wraps(generated_init)
    def init(self: object, *positional: Any, **keywords: Any) -> None:
        for name in sorted(keywords.keys() - known):
            _check_other_keyword(name, keywords.pop(name), known, params_class.__name__)
        generated_init(self, *positional, **keywords)

    params_class.__init__ = init
    return params_class


def _check_other_keyword(name: str, value: object, known: list[str], class_name: str) -> None:
    if name in _REFUSED:
        _REFUSED[name].check(name, value)
    elif name not in _HARMLESS:
        hint = checks.nearest(name, known) or " Leave it out."
        raise InputError(f"{checks.show(name)} is not a field of {class_name}.{hint}")
    elif value:
        _log_harmless(name)


@functools.cache
def _log_harmless(name: str) -> None:
    log.info("%s has no effect in lorgnette, and changes no answer.", name)
