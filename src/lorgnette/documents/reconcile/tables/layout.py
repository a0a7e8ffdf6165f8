"""A table's lines and columns, and what the rules say about them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

from lorgnette.documents.elements import Box, bounds
from lorgnette.documents.reconcile.tables.columns import Columns
from lorgnette.documents.reconcile.tables.hints import Hints
from lorgnette.documents.reconcile.tables.phrases import Line, Phrase
from lorgnette.documents.reconcile.tables.rules import Rule, Rules

_UNDERLINE_SLACK = 0.3  # of the font's size
_LEVEL_WITH_LINE = 0.3
_RULED_SHARE = 0.5  # of the lines, which a rule between two columns must pass


@dataclass
class FilledCell:
    """Its last row and last column are part of it."""

    phrases: list[Phrase]
    first: int  # column
    last: int
    first_row: int = 0
    last_row: int = 0

    @property
    def text(self) -> str:
        return " ".join(phrase.text for phrase in self.phrases)

    @property
    def box(self) -> Box:
        return bounds(phrase.box for phrase in self.phrases)

    @property
    def columns(self) -> range:
        return range(self.first, self.last + 1)


@dataclass
class Layout:
    lines: Sequence[Line]
    columns: Columns
    rules: Rules
    hints: Hints
    problems: list[str] = field(default_factory=list)

    @property
    def width(self) -> int:
        return len(self.columns.extents)

    @cached_property
    def ruled_under(self) -> list[set[int]]:
        """For each line but the last, the columns that have a rule between it and the next."""
        return [self.columns_under(rules) for rules in self._rules_under_lines]

    @cached_property
    def stroked_under(self) -> list[set[int]]:
        """The same without the edges of shading, which two cells of one colour lack."""
        return [
            self.columns_under([rule for rule in rules if rule.is_stroke])
            for rules in self._rules_under_lines
        ]

    @cached_property
    def lines_on_rules(self) -> set[int]:
        """Those of cells that are centred on two rows, and so are level with the rule between."""
        found = set()
        for index in range(1, len(self.lines) - 1):
            above, line, below = self.lines[index - 1 : index + 2]
            rules = [r for r in self.rules.horizontal(above.y, below.y) if _passes_beside(r, line)]
            columns = self.columns_under(rules)
            if all(any(p.first in columns for p in each.phrases) for each in (above, below)):
                found.add(index)
        return found

    @cached_property
    def _rules_under_lines(self) -> list[list[Rule]]:
        found = []
        carried: list[Rule] = []
        for index, (line, following) in enumerate(pairwise(self.lines)):
            rules = carried + self.rules.horizontal(line.y, following.y)
            carried = []
            if index + 1 in self.lines_on_rules:  # It goes with the row above its rule.
                carried = [rule for rule in rules if _passes_beside(rule, following)]
            rules = [rule for rule in rules if rule not in carried]
            found.append([rule for rule in rules if not _underlines(rule, line.phrases)])
        return found

    @cached_property
    def ruled_separators(self) -> set[int]:
        """The columns that have a rule at their right in most lines."""
        return {
            column
            for column in range(self.width - 1)
            if sum(self.has_rule_after(column, line.y) for line in self.lines)
            >= _RULED_SHARE * len(self.lines)
        }

    def columns_under(self, rules: Sequence[Rule]) -> set[int]:
        middles = [column.middle for column in self.columns.extents]
        return {
            index
            for start, end in {(rule.start, rule.end) for rule in rules}
            for index, middle in enumerate(middles)
            if start <= middle <= end
        }

    def has_rule_after(self, column: int, y: float) -> bool:
        before, after = self.columns.extents[column : column + 2]
        return bool(self.rules.vertical_at(y, before.right - 2, after.left + 2))

    def rules_between(self, upper: Phrase, lower: Phrase) -> list[Rule]:
        left = max(upper.box.left, lower.box.left)
        right = min(upper.box.right, lower.box.right)
        rules = self.rules.horizontal_at((left + right) / 2, upper.y, lower.y)
        return [rule for rule in rules if not _underlines(rule, [upper])]

    def doubt(self, problem: str) -> None:
        if problem not in self.problems:
            self.problems.append(problem)


def _passes_beside(rule: Rule, line: Line) -> bool:
    if abs(rule.position - line.y) > _LEVEL_WITH_LINE * line.size:
        return False
    return all(not rule.start < phrase.x < rule.end for phrase in line.phrases)


def _underlines(rule: Rule, phrases: Sequence[Phrase]) -> bool:
    for phrase in phrases:
        slack = _UNDERLINE_SLACK * phrase.size
        if phrase.box.left - slack <= rule.start and rule.end <= phrase.box.right + slack:
            return rule.position <= phrase.box.bottom + slack
    return False
