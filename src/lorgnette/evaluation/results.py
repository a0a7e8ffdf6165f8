"""An evaluation's results, and their table."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, cast

from lorgnette.evaluation.answering import Reply
from lorgnette.evaluation.scores import Estimate, Measure, field_measures, is_match, text_measures
from lorgnette.extraction.schema import Json
from lorgnette.labelled.data import LabelledDocument

TEXT_FIELD = "answer"  # stands for the one value of a row whose answer is text


class DocumentResult(NamedTuple):
    document: LabelledDocument
    replies: list[Reply]  # one for each candidate

    def values(self, field: str) -> list[object]:
        """The label, and then each candidate's answer."""
        answers = [self.document.row.answer, *(reply.answer for reply in self.replies)]
        return [each if isinstance(each, str) else each.get(field) for each in answers]

    def matches(self, field: str) -> list[bool]:
        label, *answers = self.values(field)
        return [is_match(label, answer) for answer in answers]


@dataclass(frozen=True)
class Results:
    data_path: Path
    model: str
    names: list[str]  # of the candidates, with the base model first
    fields: list[str] | None  # None if the answers are text
    documents: list[DocumentResult]

    @property
    def caption(self) -> str:
        measure = "Text" if self.fields is None else "Exact match"
        count = len(self.documents)
        rows = "1 row" if count == 1 else f"{count:,} rows"
        return f"{measure} on {rows} of {self.data_path}, with 95% confidence intervals"

    @cached_property
    def table(self) -> list[list[str]]:
        """A header, and then a row for each measure, with a column for each candidate."""
        rows = [["", *self.names]]
        for measure in self._measures():
            cells = [_written(each, signed=measure.is_difference) for each in measure.estimates]
            rows.append([measure.name, *cells])
        return rows

    def _measures(self) -> list[Measure]:
        labels = [each.document.row.answer for each in self.documents]
        answers = [
            [each.replies[index].answer for each in self.documents]
            for index in range(len(self.names))
        ]
        if self.fields is None:
            return text_measures(cast(list[str], labels), cast(list[list[str]], answers))
        return field_measures(
            self.fields, cast(list[Json], labels), cast(list[list[Json]], answers)
        )


def _written(estimate: Estimate | None, *, signed: bool) -> str:
    if estimate is None:
        return ""
    value, low, high = (100 * each for each in estimate)
    written = f"{value:+.1f}" if signed else f"{value:.1f}%"
    if low == high:  # Rows that all score alike tell the bootstrap nothing of the spread.
        return f"{written} (no interval)"
    if signed:
        return f"{written} ({low:+.1f} to {high:+.1f})"
    return f"{written} ({low:.1f} to {high:.1f})"
