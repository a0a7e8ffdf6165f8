"""The flags of a command, derived from the options' declarations."""

import argparse
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from lorgnette.core import checks
from lorgnette.core.errors import InputError
from lorgnette.core.flags import AddArgument, add_flag, flag_of, guess_value
from lorgnette.core.option import Option, Switch

# A flag, then perhaps the keys of a dict as in --limits.choices, then perhaps "=" and a value.
_FLAG = re.compile(
    r"(?P<flag>--[\w-]+|-[a-z]{1,3}|-O)(?:\.(?P<keys>[^=]+))?(?:=(?P<value>.*))?", re.DOTALL
)


def add_command(
    commands: "argparse._SubParsersAction[Any]", name: str, summary: str
) -> argparse.ArgumentParser:
    """A flag that is not given stays out of the namespace, so that its option's default holds."""
    parser: argparse.ArgumentParser = commands.add_parser(
        name, help=summary, description=summary, argument_default=argparse.SUPPRESS
    )
    return parser


def add_inputs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "inputs", nargs="+", type=Path, metavar="PATH", help="A PDF, an image, or a folder of them."
    )


def add_options(add: AddArgument, options: Mapping[str, Option], *, negatable: bool) -> None:
    """Adds a flag for each option. With `negatable`, every switch also has a --no- form.

    Without it, a switch has only the form that changes its default.
    """
    for name, declared in options.items():
        help_text = declared.help.replace("%", "%%")
        if not isinstance(declared.kind, Switch):
            if declared.default not in (None, "", [], {}):
                default = declared.default
                shown = " ".join(map(str, default)) if isinstance(default, list) else default
                help_text += f" Default: {shown}."
            add_flag(add, name, declared.kind, help_text)
        elif negatable:
            state = " On by default." if declared.default else ""
            add_flag(add, name, declared.kind, help_text + state)
        elif declared.default:
            help_text = f"Turn this off: {help_text}"
            add(flag_of(f"no_{name}"), dest=name, action="store_false", help=help_text)
        else:
            add(flag_of(name), action="store_true", help=help_text)


def given(namespace: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    """The values of those of these options that the user has given."""
    return {name: getattr(namespace, name) for name in names if name in namespace}


def normalize(words: Sequence[str]) -> list[str]:
    """Rewrites what argparse cannot read: `--a_b` becomes `--a-b`, and `--a.b 1` becomes JSON.

    `--a.b+ x,y` adds items to a list.
    """
    normalized = []
    lists: dict[tuple[str, str], list[str]] = {}
    remaining = iter(words)
    for word in remaining:
        match = _FLAG.fullmatch(word)
        if match is None:
            normalized.append(word)
            continue
        flag = match["flag"].replace("_", "-")
        keys = match["keys"]
        value = match["value"]
        if flag == "--help":
            value = None  # vLLM's takes a word to search for. Ours is short enough to show whole.
        elif keys:
            if value is None:
                value = next(remaining, None)
            if value is None:
                raise InputError(f"{word} needs a value.")
            if keys.endswith("+"):
                items = lists.setdefault((flag, keys), [])
                items += value.split(",")
                value = json.dumps(nest(keys.removesuffix("+"), items))
            else:
                value = json.dumps(nest(keys, guess_value(value)))
        normalized.append(flag if value is None else f"{flag}={value}")
    return normalized


def describe_unknown(parser: argparse.ArgumentParser, words: Sequence[str]) -> str:
    """Says why the parser has no use for those words, and suggests a flag for a misspelt one."""
    typed = next((word.partition("=")[0] for word in words if word.startswith("--")), None)
    if typed is None:
        return f"unrecognized arguments: {' '.join(words)}"
    # argparse has no public list of a parser's flags.
    known = [flag for action in parser._actions for flag in action.option_strings]
    hint = checks.nearest(typed, known) or " Leave it out."
    return f"{typed} is not a flag of `{parser.prog}`.{hint}"


def nest(dotted_keys: str, value: Any) -> Any:
    """Turns "a.b" and 1 into {"a": {"b": 1}}."""
    for key in reversed(dotted_keys.split(".")):
        value = {key.replace("-", "_"): value}
    return value
