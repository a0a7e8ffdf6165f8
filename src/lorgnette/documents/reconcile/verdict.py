"""Decides what is still doubtful about a whole page, once it has been repaired."""

from collections.abc import Iterable

from lorgnette.documents.reconcile.repair import Repaired

# No character is lost with skipped text, but from this much on the page's layout is a guess.
_MOST_SKIPPED_SHARE = 0.3
_FEWEST_SKIPPED_LETTERS = 200
# A page counts as written by the PDF with up to this much beside its text, as in a logo.
_MOST_MODELS_SHARE = 0.1
_MOST_UNREAD_LETTERS = 100
# Each message that compares an answer with the text layer says this, also in old records.
_TEXT_LAYER = "the PDF's own text"


def skipped_share(repaired: Repaired) -> float:
    """The share of the PDF's text that the model skipped, or 0 if that is too little to matter."""
    share = repaired.skipped_letters / max(1, repaired.pdfs_letters)
    if share < _MOST_SKIPPED_SHARE or repaired.skipped_letters < _FEWEST_SKIPPED_LETTERS:
        return 0
    return share


def skipped_message(share: float) -> str:
    return (
        f"the model skipped {share:.0%} of {_TEXT_LAYER}, so its layout is a guess. "
        "Compare it with the original"
    )


def is_written_by_pdf(repaired: Repaired) -> bool:
    """Whether the text layer holds all that the page says, so that it mends any answer."""
    is_small = repaired.models_letters <= _MOST_MODELS_SHARE * repaired.pdfs_letters
    return is_small and repaired.unread_letters <= _MOST_UNREAD_LETTERS


def problems_after_repair(problems: Iterable[str], repaired: Repaired) -> tuple[str, ...]:
    """`problems` are those of the model's answer, such as a loop."""
    remaining = []
    if not is_written_by_pdf(repaired):
        remaining = [problem for problem in problems if _TEXT_LAYER not in problem]
    share = skipped_share(repaired)
    if share:
        remaining.append(skipped_message(share))
    return tuple(remaining)
