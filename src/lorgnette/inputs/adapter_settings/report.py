"""What was found in an adapter's folder, for the log and for `lorgnette inspect`."""

import json
from dataclasses import dataclass, field

_LONGEST_VALUE = 80  # in characters


@dataclass
class SettingsReport:
    applied: list[str] = field(default_factory=list)  # the differences from the model
    overruled: list[str] = field(default_factory=list)  # those against which an option wins
    warnings: list[str] = field(default_factory=list)

    def add(self, difference: str, overruled_by: str | None = None) -> None:
        if overruled_by is None:
            self.applied.append(difference)
        else:
            self.overruled.append(f"{difference}, since the option {overruled_by} wins")


def describe_change(name: str, value: object, base_value: object) -> str:
    return f"{name} {as_json(value)} (the model's: {as_json(base_value)})"


def as_json(value: object) -> str:
    """Writes a setting as its file does, but shortened."""
    text = json.dumps(value, ensure_ascii=False)
    if len(text) <= _LONGEST_VALUE:
        return text
    return text[:_LONGEST_VALUE] + "..."
