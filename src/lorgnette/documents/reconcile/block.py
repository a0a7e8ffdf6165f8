"""An element of the model's answer, while the PDF's words are being found for it."""

from dataclasses import dataclass, field

from lorgnette.documents.elements import Box, Element, bounds
from lorgnette.documents.reconcile.tokens import tokenize_prose
from lorgnette.documents.sources.text_layer import Word


@dataclass(eq=False)
class Block:
    element: Element
    models_box: Box | None  # in pixels of the text layer
    keys: list[str]  # of the model's tokens
    unmatched: list[str | None]  # the same, with None for each that has been found in the PDF
    words: list[Word] = field(default_factory=list)
    is_absorbed: bool = False  # whether it has become part of another block

    @classmethod
    def of(cls, element: Element, size: tuple[int, int]) -> "Block":
        box = None if element.box is None else element.box.scaled(*size)
        keys = []
        if element.kind not in ("formula", "picture"):
            keys = [token.key for token in tokenize_prose(written_text(element))]
        return cls(element, box, keys, list(keys))

    @property
    def is_prose(self) -> bool:
        return self.element.kind not in ("table", "formula", "picture")

    @property
    def matched_share(self) -> float:
        return self.unmatched.count(None) / max(1, len(self.keys))

    @property
    def box(self) -> Box | None:
        """Where it stands, in pixels."""
        if self.words and self.element.kind != "picture":
            return bounds(word.box for word in self.words)
        return self.models_box


def written_text(element: Element) -> str:
    if element.kind == "table":
        return " ".join(cell.text for cell in element.cells)
    return element.text
