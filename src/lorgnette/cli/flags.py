"""vLLM's spelling of flags, turned into what argparse reads."""

import argparse
import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from lorgnette.cluster import is_address
from lorgnette.core.errors import InputError

_SHORT = {
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-q": "--quantization",
    "-sc": "--speculative-config",
    "-cc": "--compilation-config",
    "-O": "--optimization-level",
}


def normalize(words: Sequence[str]) -> list[str]:
    """Underscores become dashes, `--a.b 1` becomes JSON, and a --config file's flags come first, so that others win."""
    plain: list[str] = []
    pending = iter(words)
    from_file: list[str] = []
    for word in pending:
        if match := re.fullmatch(
            r"(-O)(\d)|(--[\w-]+|-[a-z]{1,2}|-O)(?:\.([^=]+))?(?:=(.*))?", word, re.DOTALL
        ):
            flag, keys, value = match[1] or match[3], match[4], match[2] or match[5]
            flag = _SHORT.get(flag, flag).replace("_", "-")
            if keys or flag == "--config":
                value = next(pending, None) if value is None else value
                if value is None:
                    raise InputError(f"{word} needs a value.")
            if flag == "--config":
                from_file += _read_config(Path(value))
                continue
            if keys:
                nested = anything(value)
                for key in reversed(keys.split(".")):
                    nested = {key.replace("-", "_"): nested}
                value = json.dumps(nested)
            word = flag if value is None else f"{flag}={value}"
        plain.append(word)
    first_flag = next(
        (index for index, word in enumerate(plain) if word.startswith("-")), len(plain)
    )
    return plain[:first_flag] + from_file + plain[first_flag:]


def _read_config(path: Path) -> list[str]:
    import yaml

    try:
        config = yaml.safe_load(path.read_bytes()) or {}
    except (OSError, yaml.YAMLError) as error:
        raise InputError(f"Cannot read --config {path}: {error}") from None
    if not isinstance(config, dict) or "config" in config:
        raise InputError(
            f"{path} must map flags to their values, like `port: 8000`, and name no other config."
        )
    return from_config(config)


def from_config(config: dict[str, Any]) -> list[str]:
    words = []
    for name, value in config.items():
        if isinstance(value, bool):
            words.append(f"--{'' if value else 'no-'}{name}")
        elif isinstance(value, list):
            words += [f"--{name}", *map(_word, value)] if value else []
        elif value is not None:
            words.append(f"--{name}={_word(value)}")
    return normalize(words)


def _word(value: Any) -> str:
    return json.dumps(value, default=str) if isinstance(value, dict) else str(value)


def add_ray(add: Callable[..., Any], purpose: str) -> None:
    text = f"{purpose}: auto, or the head's HOST:PORT (default: start a local Ray)"
    add("--ray", nargs="?", const=True, type=_address, metavar="ADDRESS", help=text)
    add(
        "--replicas",
        type=int,
        metavar="N",
        help="copies of the model, with --ray (default: fill the cluster)",
    )


def _address(word: str) -> str:
    if not is_address(word):
        raise argparse.ArgumentTypeError(
            f"{word!r} is neither auto nor HOST:PORT. For a local Ray, put --ray last."
        )
    return word


def count(text: str) -> int:
    """8k is 8,000 and 8K is 8,192. "auto" is -1."""
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgtKMGT])", text)):
        return -1 if text == "auto" else int(text)
    unit: int = (1000 if match[2].islower() else 1024) ** ("kmgt".index(match[2].lower()) + 1)
    return round(float(match[1]) * unit)


def anything(text: str) -> Any:
    if text == "None":  # how vLLM's launch lines leave a flag at its default
        return None
    for parse in json.loads, count:
        try:
            return text if text == "auto" else parse(text)
        except ValueError:
            continue
    return text


class Merge(argparse.Action):
    """A JSON object, laid over those given before it."""

    def __call__(
        self, parser: Any, namespace: Any, values: Any, option_string: str | None = None
    ) -> None:
        if not isinstance(given := anything(values), dict):
            raise argparse.ArgumentError(
                self, f"""must be a JSON object, like '{{"key": 1}}', got {values!r}"""
            )
        setattr(namespace, self.dest, _merged(getattr(namespace, self.dest, None), given))


def _merged(old: Any, new: Any) -> Any:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    return old | {key: _merged(old.get(key), value) for key, value in new.items()}
