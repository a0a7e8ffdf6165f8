"""Sampling parameters as one model sees them: its defaults, and what it can honour."""

import copy
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from lorgnette.checkpoints.checkpoint import Json, read_json
from lorgnette.core import checks
from lorgnette.core.engine_args import EngineArgs
from lorgnette.core.errors import InputError
from lorgnette.core.limits import Limits
from lorgnette.core.request import TokenIds
from lorgnette.core.sampling import GreedyByDefault, SamplingParams
from lorgnette.inputs.sizes import check_sampling_sizes
from lorgnette.models.family import Family

GENERATION_CONFIG = "generation_config.json"
# The keys of a generation config that give a default, each with its field of SamplingParams.
FIELDS_BY_CONFIG_KEY = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "repetition_penalty": "repetition_penalty",
    "max_new_tokens": "max_tokens",
    "skip_special_tokens": "skip_special_tokens",
}
# transformers follows these keys only if it draws tokens at random.
_RANDOM_DRAW_KEYS = ("temperature", "top_k", "top_p", "min_p")


def default_params(family: Family, args: EngineArgs, max_tokens: int | None = 16) -> SamplingParams:
    """Returns what a request without parameters gets. The config may replace `max_tokens`."""
    overrides = checks.mapping(
        "override_generation_config", args.override_generation_config, FIELDS_BY_CONFIG_KEY
    )
    config = _generation_config(family, args.generation_config)
    values: Json = {"max_tokens": max_tokens}
    if family.page is not None:
        # A page has one right reading, and random draws change its words and numbers.
        values["temperature"] = GreedyByDefault()
        if config.get("do_sample") is False:
            config = {key: value for key, value in config.items() if key not in _RANDOM_DRAW_KEYS}
    config = config | overrides
    for key, field in FIELDS_BY_CONFIG_KEY.items():
        if config.get(key) is not None:
            values[field] = config[key]
    try:
        return SamplingParams(**values)
    except InputError as error:
        raise InputError(
            f"In the generation config, {error} Change it with override_generation_config."
        ) from None


class SamplingDefaults(NamedTuple):
    params: SamplingParams  # what a request without parameters gets
    max_tokens: int | None  # the generation config's own limit, if it has one

    def of_adapter(self, family: Family) -> "SamplingDefaults":
        """Lays over these defaults what an adapter's generation config changes in `family`."""
        changes = family.checkpoint.changes.sampling
        if not changes:
            return self
        max_tokens = changes.get("max_tokens", self.max_tokens)
        return SamplingDefaults(replace(self.params, **changes), max_tokens)


def _generation_config(family: Family, choice: str) -> Json:
    if choice == "auto":
        return family.checkpoint.read(GENERATION_CONFIG)
    if choice == "vllm":
        return {}
    path = Path(choice, GENERATION_CONFIG)
    if not path.is_file():
        raise InputError(
            f'generation_config must be "auto", "vllm" or a folder with {GENERATION_CONFIG}, '
            f"got {checks.show(choice)}."
        )
    return read_json(path)


def check_params(
    params: object, family: Family, max_logprobs: int, limits: Limits
) -> SamplingParams:
    """Returns a copy that the model can honour, which the caller's later changes cannot reach."""
    if not isinstance(params, SamplingParams):
        raise InputError(f"sampling_params must be a SamplingParams, got {checks.show(params)}.")
    check_sampling_sizes(vars(params), limits)
    params = params.clone()
    # A field may have been set to an iterator, whose size is known only now that it is a list.
    check_sampling_sizes(vars(params), limits)

    vocab_size = family.decoder.vocab_size
    for name in ("stop_token_ids", "allowed_token_ids", "logprob_token_ids", "logit_bias"):
        largest_id = max(getattr(params, name) or [0])
        if largest_id >= vocab_size:
            raise InputError(
                f"{name} holds {checks.show(largest_id)}, which is out of vocabulary. "
                f"Use ids below {vocab_size}.",
                name,
            )
    _check_logprob_count("prompt_logprobs", params.prompt_logprobs or 0, max_logprobs, vocab_size)
    if not params.logprob_token_ids:  # That list has a limit of its own.
        _check_logprob_count("logprobs", params.logprobs or 0, max_logprobs, vocab_size)

    _check_a_token_is_left(params, family)
    return params


def _check_a_token_is_left(params: SamplingParams, family: Family) -> None:
    """Refuses bans that leave an answer no first token. Later dead ends show only in the engine."""
    if not params.allowed_token_ids:
        return
    left = set(params.allowed_token_ids)
    if params.min_tokens:
        left -= family.stop_ids.union(params.stop_token_ids or ())
        if not left:
            raise InputError(
                "allowed_token_ids holds only stop tokens, so min_tokens cannot be met. "
                "Allow another."
            )
    spellings = tokenize_bad_words(params.bad_words or (), family)
    left -= {spelling[0] for spelling in spellings if len(spelling) == 1}
    if not left:
        raise InputError(
            "bad_words bans every token of allowed_token_ids that could start the answer. "
            "Allow another, or ban fewer."
        )


def _check_logprob_count(name: str, count: int, max_logprobs: int, vocab_size: int) -> None:
    """For both `count` and `max_logprobs`, -1 stands for the whole vocabulary."""
    if max_logprobs == -1:
        return
    wanted = vocab_size if count == -1 else count
    if wanted > max_logprobs:
        raise InputError(f"{name} is {checks.show(count)}, but max_logprobs allows {max_logprobs}.")


def tokenize_bad_words(words: Iterable[str], family: Family) -> tuple[TokenIds, ...]:
    """Returns each way to spell the words. This is too slow for the loop that serves everyone."""
    texts = []
    for word in dict.fromkeys(words):
        # A word is spelled in other tokens after a space.
        texts += [word.lstrip(), " " + word.lstrip()]
    encodings = family.checkpoint.tokenizer.encode_batch(texts, add_special_tokens=False)
    for text, encoding in zip(texts, encodings, strict=True):
        if max(encoding.ids, default=0) >= family.decoder.vocab_size:
            word = checks.show(text.lstrip())
            raise InputError(f"bad_words holds {word}, which the model cannot write. Remove it.")
    return tuple(tuple(encoding.ids) for encoding in encodings if encoding.ids)


def fit_context(
    params: SamplingParams, prompt_length: int, context: int, *, shrink: bool
) -> SamplingParams:
    """Returns parameters whose `max_tokens` fits in the context after the prompt.

    Unless it may `shrink`, a number either fits or is refused.
    """
    room = context - prompt_length
    # Clients such as LiteLLM know an overflow by these first words, which are OpenAI's.
    overflow = (
        f"This model's maximum context length is {context} tokens. "
        f"The prompt has {prompt_length} tokens, images included"
    )
    if room < 1:
        raise InputError(
            f"{overflow}, which leaves no room for an answer. Shorten it, or raise max_model_len."
        )
    must_fit = {"min_tokens": params.min_tokens}
    if params.max_tokens is not None and not shrink:
        must_fit["max_tokens"] = params.max_tokens
    for name, count in must_fit.items():
        if count > room:
            raise InputError(
                f"{overflow}, which leaves no room for {name} of {checks.show(count)}. "
                f"Lower {name} to {room}. To fill the context, set max_tokens to None "
                "(null in JSON)."
            )
    if params.max_tokens is not None and params.max_tokens <= room:
        return params
    # `dataclasses.replace` would check every list again, once for each of a call's prompts.
    fitted = copy.copy(params)
    fitted.max_tokens = room
    return fitted
