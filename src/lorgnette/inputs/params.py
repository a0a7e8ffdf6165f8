"""Sampling parameters as one model sees them: its defaults, and its limits."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from lorgnette.checkpoints.checkpoint import read_json
from lorgnette.core import checks
from lorgnette.core.errors import InputError
from lorgnette.core.limits import Limits
from lorgnette.core.options import EngineArgs
from lorgnette.core.request import TokenIds
from lorgnette.core.sampling import SamplingParams
from lorgnette.models.family import Family

_DEFAULTABLE = (
    "temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty",
    "max_new_tokens", "skip_special_tokens",
)  # fmt: skip


def default_params(family: Family, args: EngineArgs, max_tokens: int | None = 16) -> SamplingParams:
    """What a request without parameters gets."""
    config: dict[str, Any] = {}
    if args.generation_config == "auto":
        config = family.checkpoint.read("generation_config.json")
    elif args.generation_config != "vllm":
        if not (path := Path(args.generation_config, "generation_config.json")).is_file():
            got = checks.show(args.generation_config)
            raise InputError(
                f'generation_config must be "auto", "vllm" or a folder with {path.name}, got {got}.'
            )
        config = read_json(path)
    config |= checks.mapping(
        "override_generation_config", args.override_generation_config, _DEFAULTABLE
    )
    values = {
        name.replace("_new", ""): config[name]
        for name in _DEFAULTABLE
        if config.get(name) is not None
    }
    values.setdefault("max_tokens", max_tokens)
    try:
        return SamplingParams(**values)
    except InputError as error:
        raise InputError(
            f"In the generation config, {error} Change it with override_generation_config."
        ) from None


def check_params(
    params: object, family: Family, max_logprobs: int, limits: Limits
) -> SamplingParams:
    """A copy of `params` that the model can honour, and that the caller's later changes cannot reach."""
    if not isinstance(params, SamplingParams):
        raise InputError(f"sampling_params must be a SamplingParams, got {checks.show(params)}.")
    params = params.clone()
    for subject, size, key in (
        ("n", params.n, "choices"),
        ("The number of strings in stop", len(params.stop or ()), "stop_strings"),
        (
            "The length of a string in stop",
            max(map(len, params.stop or ()), default=0),
            "stop_string_length",
        ),
        ("The number of bad_words", len(params.bad_words or ()), "bad_words"),
        (
            "The total length of bad_words",
            sum(map(len, params.bad_words or ())),
            "bad_words_length",
        ),
        ("The number of stop_token_ids", len(params.stop_token_ids or ()), "stop_token_ids"),
    ):
        if size > (most := getattr(limits, key)):
            raise InputError(f"{subject} is {checks.show(size)}, but limits.{key} allows {most}.")
    vocab_size = family.decoder.vocab_size
    for name in ("stop_token_ids", "allowed_token_ids", "logit_bias"):
        checks.integer(
            f"each token id in {name}", max(getattr(params, name) or [0]), 0, vocab_size - 1
        )
    for name in ("logprobs", "prompt_logprobs"):
        count = getattr(params, name) or 0
        if 0 <= max_logprobs < (vocab_size if count == -1 else count):
            raise InputError(f"{name} is {count}, but max_logprobs allows {max_logprobs}.")
    stops = family.stop_ids.union(params.stop_token_ids or ())
    if (
        params.min_tokens
        and params.allowed_token_ids
        and stops.issuperset(params.allowed_token_ids)
    ):
        raise InputError(
            "allowed_token_ids holds only stop tokens, so min_tokens cannot be met. Allow another."
        )
    return params


def tokenize_bad_words(words: Iterable[str], family: Family) -> tuple[TokenIds, ...]:
    """Each way to spell the words. It is done here, because the engine's loop serves everyone."""
    # A word is spelled in other tokens after a space.
    texts = [space + word.lstrip() for word in dict.fromkeys(words) for space in ("", " ")]
    encodings = family.checkpoint.tokenizer.encode_batch(texts, add_special_tokens=False)
    for text, encoding in zip(texts, encodings, strict=True):
        if max(encoding.ids, default=0) >= family.decoder.vocab_size:
            word = checks.show(text.lstrip())
            raise InputError(f"bad_words holds {word}, which the model cannot write. Remove it.")
    return tuple(tuple(encoding.ids) for encoding in encodings if encoding.ids)


def fit_context(
    params: SamplingParams, prompt_length: int, context: int, *, shrink: bool
) -> SamplingParams:
    """Settles `max_tokens`. Only a default may `shrink`: what the caller asked for fits or is refused."""
    room = context - prompt_length
    asked = {"min_tokens": params.min_tokens, "max_tokens": 0 if shrink else params.max_tokens or 0}
    if room < 1:
        raise InputError(
            f"The prompt has {prompt_length} tokens, images included, which leaves no room for an answer "
            f"in max_model_len of {context}. Shorten it, or raise max_model_len."
        )
    for name, count in asked.items():
        if count > room:
            raise InputError(
                f"The prompt's {prompt_length} tokens, images included, plus {name} of {count} exceed "
                f"max_model_len of {context}. Lower {name} to {room}, or pass max_tokens=None to fill the context."
            )
    return (
        params
        if params.max_tokens and params.max_tokens <= room
        else replace(params, max_tokens=room)
    )
