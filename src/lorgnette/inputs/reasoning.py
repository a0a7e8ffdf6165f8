"""Tells from the end of a prompt whether its answer may start with reasoning."""

from collections.abc import Sequence

from tokenizers import Tokenizer

from lorgnette.core.answer_markers import REASONING_PARSERS, Reasoning
from lorgnette.core.tokens import special_tokens


def reasoning_after(
    prompt: Sequence[int], parser: str, tokenizer: Tokenizer, budget: int | None = None
) -> Reasoning | None:
    """Returns None if there is no parser, or if the template has switched reasoning off.

    A template does that by writing an empty reasoning, with both markers, in the answer's turn.
    """
    if not parser:
        return None
    markers = REASONING_PARSERS[parser]
    # The answer's turn follows the last control token. A marker before that is a user's word.
    special = special_tokens(tokenizer)
    turn_start = len(prompt)
    while turn_start > 0:
        special_text = special.get(prompt[turn_start - 1])
        if special_text not in (None, markers.start, markers.end):
            break
        turn_start -= 1
    turn = tokenizer.decode(list(prompt[turn_start:]), skip_special_tokens=False)

    last_start = turn.rfind(markers.start)
    last_end = turn.rfind(markers.end)
    if last_end > last_start:
        return None
    return Reasoning(markers, has_started=last_start > last_end, budget=budget)
