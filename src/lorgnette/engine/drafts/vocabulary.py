"""What the drafters of all requests ask of the tokenizer, with the answers cached."""

from functools import lru_cache

from tokenizers import Tokenizer

from lorgnette.engine.drafts import doctags

_ANY_NUMBER = -1
_CACHED_WORDS = 1 << 14


class DraftVocabulary:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self.encode_word = lru_cache(_CACHED_WORDS)(self._encode_word)
        self.ngram_token = lru_cache(None)(self._ngram_token)
        self.token_class = lru_cache(None)(self._token_class)

    def decode(self, token_ids: list[int]) -> str:
        text: str = self._tokenizer.decode(token_ids, skip_special_tokens=False)
        return text

    def _encode_word(self, word: str) -> tuple[int, ...]:
        """Returns a word's tokens, without any that the model has no embedding for."""
        token_ids = self._tokenizer.encode(word, add_special_tokens=False).ids
        return tuple(token for token in token_ids if token < self._vocab_size)

    def _ngram_token(self, token: int) -> int:
        """Returns what stands for a token in an n-gram.

        All numbers count as one token, because what follows a number seldom depends on its value.
        """
        piece = self._tokenizer.id_to_token(token) or ""
        return _ANY_NUMBER if piece.isdecimal() else token

    def _token_class(self, token: int) -> int | None:
        """Returns the class in which guesses of a token are scored.

        All numbers are one class, each piece of markup is its own, and None is that of all words.
        """
        if doctags.MARKUP_TOKEN.fullmatch(self.decode([token])):
            return self.ngram_token(token)
        return None
