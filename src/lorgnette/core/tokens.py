"""What both the frontend and the engine need to know of a tokenizer."""

from functools import lru_cache

from tokenizers import Tokenizer


@lru_cache(maxsize=8)
def special_tokens(tokenizer: Tokenizer) -> dict[int, str]:
    """The text of each special token, by its id."""
    added_tokens = tokenizer.get_added_tokens_decoder()
    return {token_id: token.content for token_id, token in added_tokens.items() if token.special}
