"""What the model made of a page, before any output format."""

from dataclasses import dataclass
from pathlib import Path

from lorgnette.documents import blocks
from lorgnette.documents.markdown import paragraph
from lorgnette.documents.page import FURNITURE, Block, Page, joined


@dataclass(frozen=True)
class Transcript:
    """A job's record stores these as JSON, so a new field needs a default."""

    markup: str
    raw: str = ""
    rotation: int = 0
    problems: tuple[str, ...] = ()
    fields: tuple[tuple[str, str], ...] = ()  # of a form, which the model did not write
    failed: bool = False  # worth trying again in a later run

    def page(self, source: Path, number: int, *, headers: bool = False) -> Page:
        found = blocks.parse(self.raw, self.markup)
        found += [
            Block("form_field", paragraph(f"{name}: {value}"), f"{name}: {value}")
            for name, value in self.fields
        ]
        shown = [block for block in found if headers or block.kind not in FURNITURE]
        content = joined(shown, "markdown"), joined(shown, "text")
        return Page(
            source, number, *content, tuple(found), tuple(self.problems), self.rotation, self.raw
        )
