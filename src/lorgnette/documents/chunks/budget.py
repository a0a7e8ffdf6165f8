"""How large a chunk may be, and whose tokens count."""

import os
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from lorgnette.core import checks
from lorgnette.core.errors import CheckpointError, InputError

DEFAULT_TOKENS = 512  # as many as most embedding models take
FEWEST_TOKENS = 32  # The widest character must fit, with the marks of a heading or a listing.
MOST_TOKENS = 1 << 17

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "tokenizer_config.json")
_OLDER_TOKENIZER_FILES = ("vocab.json", "merges.txt", "added_tokens.json")

CountTokens = Callable[[str], int]


class Budget(NamedTuple):
    tokens: int
    count: CountTokens

    def fits(self, text: str) -> bool:
        return self.count(text) <= self.tokens


def budget_of(tokens: int | None, tokenizer: str | os.PathLike[str] | CountTokens) -> Budget:
    """`tokenizer` is a hub id, a folder, or a function that counts a text's tokens."""
    if tokens is None:
        tokens = DEFAULT_TOKENS
    tokens = checks.integer("max_tokens", tokens, FEWEST_TOKENS, MOST_TOKENS)
    if isinstance(tokenizer, str | os.PathLike):
        return Budget(tokens, _counter(os.fspath(tokenizer)))
    if not callable(tokenizer) or not isinstance(tokenizer("a"), int):
        raise InputError(
            "tokenizer must be a hub id, a folder, or a function that gives the number of tokens "
            "in a text, such as `lambda text: len(tokenizer.encode(text))`."
        )
    return Budget(tokens, tokenizer)


@lru_cache(maxsize=4)
def _counter(name: str) -> CountTokens:
    """It counts the tokens that an embedding model adds around a text too."""
    # These import torch, which takes seconds.
    from lorgnette.checkpoints import hub
    from lorgnette.checkpoints.checkpoint import read_json
    from lorgnette.checkpoints.tokenizer_files import has_tokenizer, load_tokenizer

    folder = hub.locate(name, (*_TOKENIZER_FILES, *_OLDER_TOKENIZER_FILES))
    config_file = folder / "tokenizer_config.json"
    config = read_json(config_file) if config_file.is_file() else {}
    if not has_tokenizer(folder, config):
        raise CheckpointError(
            f"{name} has no tokenizer.json to count a chunk's tokens with. "
            "Name the hub id or the folder of your embedding model."
        )
    tokenizer = load_tokenizer(name, folder, config)
    return lambda text: len(tokenizer.encode(text))
