"""The flags of a command, derived from the options' declarations."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from lorgnette.core.errors import InputError
from lorgnette.core.flags import AddArgument, add_flag, flag_of, guess_value, merged
from lorgnette.core.option import Option, Switch

__all__ = ["add_flag", "add_options", "flag_of", "merged", "nest", "normalize"]

# A flag, then perhaps the keys of a dict as in --limits.choices, then perhaps "=" and a value.
_FLAG = re.compile(
    r"(?P<flag>--[\w-]+|-[a-z]{1,2}|-O)(?:\.(?P<keys>[^=]+))?(?:=(?P<value>.*))?", re.DOTALL
)


def add_options(add: AddArgument, options: Mapping[str, Option], *, negatable: bool) -> None:
    """Adds a flag for each option. With `negatable`, every switch also has a --no- form.

    Without it, a switch has only the form that changes its default.
    """
    for name, declared in options.items():
        help_text = declared.help.replace("%", "%%")
        if not isinstance(declared.kind, Switch):
            if declared.default not in (None, "", [], {}):
                help_text += f" Default: {declared.default}."
            add_flag(add, name, declared.kind, help_text)
        elif negatable:
            default = " On by default." if declared.default else ""
            add_flag(add, name, declared.kind, help_text + default)
        elif declared.default:
            help_text = f"Turn this off: {help_text}"
            add(flag_of(f"no_{name}"), dest=name, action="store_false", help=help_text)
        else:
            add(flag_of(name), action="store_true", help=help_text)


def normalize(words: Sequence[str]) -> list[str]:
    """Rewrites what argparse cannot read: `--a_b` becomes `--a-b`, and `--a.b 1` becomes JSON."""
    normalized = []
    remaining = iter(words)
    for word in remaining:
        match = _FLAG.fullmatch(word)
        if match is None:
            normalized.append(word)
            continue
        flag = match["flag"].replace("_", "-")
        value = match["value"]
        if match["keys"]:
            if value is None:
                value = next(remaining, None)
            if value is None:
                raise InputError(f"{word} needs a value.")
            value = json.dumps(nest(match["keys"], guess_value(value)))
        normalized.append(flag if value is None else f"{flag}={value}")
    return normalized


def nest(dotted_keys: str, value: Any) -> Any:
    """Turns "a.b" and 1 into {"a": {"b": 1}}."""
    for key in reversed(dotted_keys.split(".")):
        value = {key.replace("-", "_"): value}
    return value
