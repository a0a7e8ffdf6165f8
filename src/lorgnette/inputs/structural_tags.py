"""A structural tag as Lark: free text, in which a trigger must go on as one of its structures."""

import json
import re
from collections.abc import Callable

from llguidance import regex_to_lark

from lorgnette.core import checks
from lorgnette.system.child import Json

_FORM = 'Give {"structures": [{"begin": ..., "schema": {...}, "end": ...}], "triggers": [...]}.'


def structural_tag_to_lark(source: str, json_to_lark: Callable[[str], str]) -> str:
    tag = json.loads(source)
    if tag.keys() - {"type"} != {"structures", "triggers"} or not all(tag.values()):
        raise ValueError(f"only one form is supported. {_FORM}")
    triggers = checks.items("triggers", tag["triggers"])
    if not all(isinstance(trigger, str) and trigger for trigger in triggers):
        raise ValueError("each trigger must be a string that is not empty.")

    rules = ["TEXT: /(?s:.+)/"]
    tagged = []
    for index, given in enumerate(checks.items("structures", tag["structures"])):
        structure = _checked_structure(given)
        begin = structure["begin"]
        matching = [trigger for trigger in triggers if begin.startswith(trigger)]
        if not matching:
            raise ValueError(f"{checks.show(begin)} starts with no trigger. Add one.")
        trigger = min(matching, key=len)
        # A lazy rule ends at its first match, where a greedy one would run past the trigger.
        rules.append(f"trigger_{index}[lazy]: /(?s:.*){regex_to_lark(re.escape(trigger))}/")
        rules.append(f"body_{index}: {json_to_lark(json.dumps(structure['schema']))}")
        rest = _literal(begin.removeprefix(trigger))
        tagged.append(f"trigger_{index} {rest} body_{index} {_literal(structure['end'])}")
    return "\n".join([f"start: ({' | '.join(tagged)})* TEXT?", *rules])


def _checked_structure(given: object) -> Json:
    structure = checks.mapping("each structure", given, ("begin", "schema", "end"))
    checks.text("a structure's begin", structure.get("begin"))
    checks.text("a structure's end", structure.get("end"))
    schema = structure.get("schema")
    if not isinstance(schema, dict) or "x-guidance" in schema:
        raise ValueError("a structure's schema must be a JSON Schema object without x-guidance.")
    return structure


def _literal(text: str) -> str:
    return f"/{regex_to_lark(re.escape(text))}/" if text else ""
