"""Removes the print that shows through a sheet from its other side.

Its pixels do not tell it from pencil or a faded receipt, since all are faint. The model does: it
reads show-through with ease once the page is mirrored, and anything else only with doubt.
"""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from lorgnette.core.outputs import CompletionOutput
from lorgnette.documents.elements import WHOLE_PAGE, Element

# A passage of this many tokens is gibberish if their mean logprob is below this.
_PASSAGE_TOKENS = 8
_GIBBERISH_LOGPROB = -0.7

_BOX_MARGIN = 0.008  # A model's box may miss its text by this share of the page.
_PAPER_PERCENTILE = 60  # of the grey levels in a block of text
_FRONT_CONTRAST = 96  # A mark that is this much darker than the paper is on the sheet's front.


def has_gibberish(answer: CompletionOutput) -> bool:
    """In the answer for a mirrored page, that may be a faint note on the front of the sheet."""
    pairs = zip(answer.token_ids, answer.logprobs or [], strict=False)
    logprobs = [candidates[token_id].logprob for token_id, candidates in pairs]
    if len(logprobs) < _PASSAGE_TOKENS:
        return False
    sums = np.convolve(logprobs, np.ones(_PASSAGE_TOKENS), "valid")
    return bool(sums.min() / _PASSAGE_TOKENS < _GIBBERISH_LOGPROB)


def erase_blocks(mirrored: Image.Image, elements: Sequence[Element]) -> Image.Image:
    """Paints the faint marks of the blocks of text in the colour of the paper."""
    erased = mirrored.copy()
    boxes = {element.box or WHOLE_PAGE for element in elements if element.kind != "picture"}
    for box in sorted(boxes):
        left, top, right, bottom = box.grown(_BOX_MARGIN).in_pixels(erased.size)
        area = (max(0, left), max(0, top), min(erased.width, right), min(erased.height, bottom))
        if area[0] >= area[2] or area[1] >= area[3]:
            continue
        block = mirrored.crop(area)
        grey = np.asarray(block.convert("L"))
        paper = int(np.percentile(grey, _PAPER_PERCENTILE))
        is_faint = Image.fromarray(grey > paper - _FRONT_CONTRAST)
        erased.paste(Image.new("L", block.size, paper), area, is_faint)
    return erased
