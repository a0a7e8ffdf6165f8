"""Checks that two engines did the same work, so that doing less cannot look like speed."""

from benchmarks.job import Answer, Run
from benchmarks.pages import Page
from benchmarks.scoring import mean_word_f1

# With real weights, rounding decides near ties, so the engines' answers differ a little.
MAX_TOKEN_SHARE = 0.05
MAX_F1_GAP = 0.01


def differences(ours: Run, theirs: Run, pages: list[Page]) -> list[str]:
    """Says how their work differs from ours. Without `pages`, the lengths must be equal."""
    found = []
    pairs = zip(ours.answers, theirs.answers, strict=True)
    for number, (our_answer, their_answer) in enumerate(pairs, 1):
        difference = _prompt_difference(our_answer, their_answer)
        if difference is not None:
            found.append(f"prompt {number} {difference}")

    our_tokens = output_tokens(ours)
    their_tokens = output_tokens(theirs)
    allowed = MAX_TOKEN_SHARE * our_tokens if pages else 0
    if abs(their_tokens - our_tokens) > allowed:
        found.append(f"answers have {their_tokens} tokens, and lorgnette's {our_tokens}")

    our_f1 = f1(ours, pages)
    their_f1 = f1(theirs, pages)
    if our_f1 is not None and abs(their_f1 - our_f1) > MAX_F1_GAP:
        found.append(f"word F1 is {their_f1:.3f}, and lorgnette's {our_f1:.3f}")
    return found


def output_tokens(run: Run) -> int:
    return sum(len(answer.token_ids) for answer in run.answers)


def f1(run: Run, pages: list[Page]) -> float | None:
    if not pages:
        return None
    return mean_word_f1(run.answers, pages)


def _prompt_difference(ours: Answer, theirs: Answer) -> str | None:
    """A prompt has tokens for each tile, so equal prompts also show that the tiles are the same."""
    if theirs.prompt_tokens != ours.prompt_tokens:
        return f"has {theirs.prompt_tokens} tokens, and lorgnette's {ours.prompt_tokens}"
    if theirs.prompt_ids is not None and theirs.prompt_ids != ours.prompt_ids:
        return "has other tokens than lorgnette's"
    return None
