"""How a request asks for an answer of a fixed form."""

import json
import re
from dataclasses import dataclass
from typing import Any

from lorgnette.core import checks
from lorgnette.core.errors import InputError

_FORMS = ("json", "json_object", "regex", "choice", "grammar", "structural_tag")
_LONGEST_WHITESPACE_PATTERN = 1024
# A regex that can match only whitespace is made of whitespace characters, written as they are or
# as escapes, of classes of those, and of groups, alternatives and repetitions.
_SPACE = r"(?:[ \t\n\r]|\\[ tnr]|\\x(?:20|0[9aAdD]))"
_GROUPING = r"\(\?:|[()|?*+]|\{\d+(?:,\d*)?\}"
_MATCHES_ONLY_SPACE = re.compile(rf"(?:{_SPACE}|\[{_SPACE}+\]|{_GROUPING})*")


@dataclass
class StructuredOutputsParams:
    """Takes exactly one of json, json_object, regex, choice, grammar and structural_tag."""

    json: str | dict[str, Any] | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    structural_tag: str | None = None
    disable_any_whitespace: bool = False
    whitespace_pattern: str | None = None
    disable_additional_properties: bool = False

    def __post_init__(self) -> None:
        if self.disable_additional_properties:
            raise InputError(
                "structured_outputs.disable_additional_properties is not supported. "
                'Write "additionalProperties": false in the schema.'
            )
        if self.json_object is not None:
            checks.flag("structured_outputs.json_object", self.json_object)
        if self.json_object is False:
            self.json_object = None
        given = [name for name in _FORMS if getattr(self, name) is not None]
        if len(given) != 1:
            raise InputError(
                f"structured_outputs takes exactly one of {', '.join(_FORMS)}, "
                f"got {' and '.join(given) or 'none'}."
            )
        self._check_form()
        self._check_whitespace()

    @property
    def kind(self) -> str:
        """The name of the field that holds the form."""
        return next(name for name in _FORMS if getattr(self, name) is not None)

    def _check_form(self) -> None:
        name = f"structured_outputs.{self.kind}"
        value = getattr(self, self.kind)
        if self.kind == "choice":
            choices = checks.items(name, value)
            self.choice = [checks.text(f"each of {name}", choice) for choice in choices]
            if not self.choice:
                raise InputError(f"{name} is empty. Name at least one answer.")
        elif self.kind == "json" and not isinstance(value, str):
            self.json = _copy_schema(name, value)
        elif self.kind != "json_object":
            checks.text(name, value)

    def _check_whitespace(self) -> None:
        checks.flag("structured_outputs.disable_any_whitespace", self.disable_any_whitespace)
        if self.whitespace_pattern is None:
            return
        name = "structured_outputs.whitespace_pattern"
        if self.disable_any_whitespace or self.kind not in ("json", "json_object"):
            raise InputError(
                f"{name} is for json and json_object without disable_any_whitespace. Leave it out."
            )
        pattern = checks.text(name, self.whitespace_pattern, _LONGEST_WHITESPACE_PATTERN)
        if not _MATCHES_ONLY_SPACE.fullmatch(pattern):
            raise InputError(
                rf"{name} may match only spaces, \t, \n and \r, got {checks.show(pattern)}. "
                r"Spell them out, as in [ \n]{0,8}."
            )


def _copy_schema(name: str, schema: object) -> dict[str, Any]:
    """Copies it by way of JSON, which also finds any value that JSON cannot hold."""
    if not isinstance(schema, dict):
        raise InputError(
            f"{name} must be a JSON Schema as a dict or a string, got {checks.show(schema)}."
        )
    try:
        encoded = json.dumps(schema, ensure_ascii=False, allow_nan=False).encode()
        return dict(json.loads(encoded))
    except RecursionError:
        raise InputError(
            f"{name} is nested too deeply for any limits.schema_depth. Flatten it with $ref."
        ) from None
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} is not valid JSON: {error}.") from None
