"""Finds the tokens that would complete a bad word, without looking at every word."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np

from lorgnette.core.request import TokenIds
from lorgnette.engine.sampling.plan import TokenArray


class BadWordTrie:
    """A trie of the words' prefixes, which is entered from the answer's newest token backwards.

    A word's prefix is all its tokens but the last. Each node holds the words whose prefixes end in
    the same `depth` tokens. Nodes are built when an answer first reaches them, because building all
    of them for a long list of words would hold up the engine.
    """

    def __init__(self, words: Sequence[TokenIds], depth: int = 0) -> None:
        self._words = words
        self._depth = depth

    def banned_after(self, newest_first: Iterable[int]) -> list[TokenArray]:
        """Returns the tokens that may not follow an answer, which is given backwards."""
        node = self
        banned = [node._last_tokens]
        for token in newest_first:
            if token not in node._children:
                break
            node = node._children[token]
            banned.append(node._last_tokens)
        return banned

    @cached_property
    def _last_tokens(self) -> TokenArray:
        """The last tokens of the words whose whole prefix leads to this node."""
        token_ids = {word[-1] for word in self._words if len(word) == self._depth + 1}
        return np.fromiter(token_ids, np.intp)

    @cached_property
    def _children(self) -> dict[int, "BadWordTrie"]:
        """The nodes of the words with longer prefixes, by the next token towards their start."""
        words_by_token = defaultdict(list)
        for word in self._words:
            prefix_length = len(word) - 1
            if prefix_length > self._depth:
                words_by_token[word[prefix_length - 1 - self._depth]].append(word)
        depth = self._depth + 1
        return {token: BadWordTrie(words, depth) for token, words in words_by_token.items()}
