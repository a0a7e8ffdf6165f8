"""Finds how likely the model found each number of its answer."""

import math
import re

from lorgnette.core.outputs import CompletionOutput
from lorgnette.documents.transcript import ScoredNumber
from lorgnette.documents.written_numbers import find_numbers

_DIGIT = re.compile("[0-9]")
# No useful threshold lies above this, so likelier numbers would only fill the record.
_CERTAIN = 0.999
_STORED_DECIMALS = 4


def score_numbers(answer: CompletionOutput, length: int) -> list[ScoredNumber]:
    """Gives the less than certain numbers among the answer's first `length` characters."""
    if not answer.logprobs:
        return []
    pairs = zip(answer.token_ids, answer.logprobs, strict=True)
    tokens = [logprobs[token_id] for token_id, logprobs in pairs]
    token_at = _tokens_of_digits(answer.text, [token.decoded_token or "" for token in tokens])
    scored = []
    for number in find_numbers(answer.text[:length]):
        first = token_at.get(number.start)
        last = token_at.get(number.start + len(number.text) - 1)
        if first is None or last is None:
            continue
        probability = math.exp(min(token.logprob for token in tokens[first : last + 1]))
        if probability < _CERTAIN:
            probability = round(probability, _STORED_DECIMALS)
            scored.append(ScoredNumber(number.text, number.previous_word, probability))
    return scored


def _tokens_of_digits(text: str, pieces: list[str]) -> dict[int, int]:
    """Maps the place of each digit in the text to the index of the token that wrote it.

    Tokens that are decoded one by one do not add up to the text: a leading space or half of a
    character is lost, and the text leaves out control tokens. Their digits do come through whole.
    """
    places = [digit.start() for digit in _DIGIT.finditer(text)]
    digits = "".join(text[place] for place in places)
    token_at: dict[int, int] = {}
    for index, piece in enumerate(pieces):
        own_digits = "".join(_DIGIT.findall(piece))
        done = len(token_at)
        if digits.startswith(own_digits, done):
            token_at |= dict.fromkeys(places[done : done + len(own_digits)], index)
    return token_at
