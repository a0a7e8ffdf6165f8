"""Estimates how much text a part of a page shows beside the words of its text layer.

Such text is in a scan or a screenshot, or drawn as outlines. Only the model can read it, so what
the model wrote there is kept, while elsewhere it is taken for invented.
"""

from collections.abc import Iterable
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image

from lorgnette.documents.elements import Box

_EDGE_CONTRAST = 40  # grey levels between two pixels that lie two apart
_RULE_STEPS = (1, 2, 4, 8, 16, 16)  # These add up to a length that no stroke of body text has.
# A letter of body text at 144 dpi has some 1.8 strokes over 12 rows, each with two edges.
_EDGES_PER_LETTER = 40
_LEAST_SHARE = 0.25  # of the model's letters that the ink must suggest; small print gives this few


class DrawnText:
    def __init__(self, graphics: Image) -> None:
        self.graphics = graphics

    def letters_in(self, box: Box) -> float:
        return float(self._edges[self._area(box)].sum() / _EDGES_PER_LETTER)

    def could_hold(self, letters: int, box: Box) -> bool:
        return self.letters_in(box) >= max(1, _LEAST_SHARE * letters)

    def letters_outside(self, boxes: Iterable[Box]) -> float:
        edges = self._edges.copy()
        for box in boxes:
            edges[self._area(box)] = False
        return float(edges.sum() / _EDGES_PER_LETTER)

    @cached_property
    def _edges(self) -> NDArray[np.bool_]:
        """The sides of upright strokes, without those of rules and frames."""
        grey = np.asarray(self.graphics)
        left = grey[:, :-2]
        right = grey[:, 2:]
        is_steep = np.maximum(left, right) - np.minimum(left, right) > _EDGE_CONTRAST
        # Shrinking upwards erases all that is short, and growing back restores what is left.
        rules = is_steep.copy()
        for step in _RULE_STEPS:
            rules[:-step] &= rules[step:]
            rules[-step:] = False
        for step in _RULE_STEPS:
            rules[step:] |= rules[:-step]
        is_steep &= ~rules
        edges: NDArray[np.bool_] = is_steep[:, 1:] & ~is_steep[:, :-1]
        return edges

    def _area(self, box: Box) -> tuple[slice, slice]:
        left, top, right, bottom = (max(0, round(edge)) for edge in box)
        return slice(top, bottom), slice(left, right)
