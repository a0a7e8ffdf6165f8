"""A document's fields as `lorgnette.extract` gives them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Extraction:
    source: Path
    fields: dict[str, Any]  # every field of the schema, in its order; None where there is no value
    problems: tuple[str, ...] = ()
