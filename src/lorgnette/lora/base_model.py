"""Whether an adapter was trained on another model than the one that is served.

PEFT notes only the name under which the base was loaded. That may be a mirror, a quantized copy or
a path on another machine, so a name that differs is not enough for an alarm.
"""

import re
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import try_to_load_from_cache

from lorgnette.checkpoints.checkpoint import Checkpoint, Json, read_json
from lorgnette.lora.naming import cached_hub_id

_LONGEST_NAME = 1024
_LARGEST_CONFIG = 1 << 24  # in bytes
_HUB_ID = re.compile(r"[\w-][\w.-]*/[\w-][\w.-]*")
# A relative path such as models/smolvlm looks like a hub id, but these are not owners.
_USUAL_FOLDERS = re.compile(r"(model|checkpoint|ckpt|weight|output|out|run|data|pretrained)s?")
# The words of a name that say how a model is stored, and not which model it is.
_STORAGE_WORD = re.compile(
    r"awq|gptq|bnb|unsloth|hf|quantized|quant|dynamic|static|block|channel|autoround|compressed"
    r"|gemm|marlin|safetensors|sharded|(int|fp|bf|nf|nvfp|mxfp|float|bfloat)\d+|\d+bits?"
    r"|w\d+(a(fp)?\d+)?(g\d+)?|g\d+|gs\d+|\d+g|sym|asym|actorder"
)
_SIZE_WORD = re.compile(r"\d+(\.\d+)?[mb]")
_SHAPE_KEYS = ("vocab_size", "hidden_size", "num_hidden_layers")


class _ModelName(NamedTuple):
    words: list[str]  # in lower case, without the owner's and without those of storage
    owner: str | None  # None for a folder, whose name anyone may have chosen

    @property
    def sizes(self) -> set[str]:
        return set(filter(_SIZE_WORD.fullmatch, self.words))


def other_base(config: Json, served: Checkpoint, cache: str | None = None) -> str | None:
    """Returns the base that an adapter's config names, if that is known to be another model.

    `cache` is the hub's cache. The hub itself is never asked.
    """
    base = config.get("base_model_name_or_path")
    if not isinstance(base, str) or not 0 < len(base) <= _LONGEST_NAME:
        return None
    base = base.replace("\\", "/").rstrip("/")
    base = cached_hub_id(base) or base
    served_name = _served_name(served)
    if base == served_name:
        return None
    if _shapes_differ(_config_at_hand(base, cache), served.config):
        return base
    return base if _names_differ(_parse(base), _parse(served_name)) else None


def other_base_warning(base: str, served: str, model_option: str | None = None) -> str:
    """`model_option` says how to choose a model, with "{}" in the place of its name."""
    remedy = "Use that model, unless the two have the same weights."
    if model_option is not None:
        remedy = f"To use that model, pass {model_option.replace('{}', base)}."
    return f"It was trained on {base}, but the model is {served}, so it may answer badly. {remedy}"


def _served_name(served: Checkpoint) -> str:
    """Returns a hub id without its revision, or a folder's whole path, which "." would hide."""
    folder = served.folder.absolute().as_posix()
    is_folder = served.folder == Path(served.name).expanduser()
    name = folder if is_folder else served.name
    return cached_hub_id(folder) or cached_hub_id(name) or name


def _parse(name: str) -> _ModelName:
    owner = None
    parts = name.lower().split("/")
    if _HUB_ID.fullmatch(name) and not _USUAL_FOLDERS.fullmatch(parts[0]) and not _is_folder(name):
        owner = parts[0]
    words = [word for word in _words(parts[-1]) if not _STORAGE_WORD.fullmatch(word)]
    return _ModelName(words, owner)


def _words(name: str) -> list[str]:
    """Splits a name, but not at a decimal point, which folders and hub ids spell in many ways."""
    name = name.replace("___", ".")  # as ModelScope's cache does
    name = re.sub(r"(?<=[a-z]\d)_(?=\d(?![\d.]*[mb]))", ".", name)  # InternVL2_5
    name = re.sub(r"(?<=\d)-(?=bit)", "", name)
    name = re.sub(r"(?<![a-z\d])(\d)[_p](?=\d+b)", r"\1.", name)  # 0_5B and 0p5B
    return re.findall(r"[a-z\d]+(?:(?<=\d)\.\d[a-z\d]*)*", name)


def _names_differ(first: _ModelName, second: _ModelName) -> bool:
    if first.owner and second.owner:
        # A mirror may put the first owner's name before the model's.
        owners = {*_words(first.owner), *_words(second.owner)}
        return _spelling(first, owners) != _spelling(second, owners)
    # A folder's name tells something only if it has a size, as a published model's does.
    if not first.sizes or not second.sizes:
        return False
    if first.sizes.isdisjoint(second.sizes):
        return True
    return not (_mentions(first, second) or _mentions(second, first))


def _spelling(name: _ModelName, left_out: set[str]) -> str:
    return "".join(word for word in name.words if word not in left_out)


def _mentions(name: _ModelName, other: _ModelName) -> bool:
    """Whether a name holds the word with which the other begins, such as smolvlm."""
    return other.words[0] in "".join(name.words)


def _is_folder(name: str) -> bool:
    try:
        return Path(name).is_dir()
    except (OSError, ValueError):
        return False


def _config_at_hand(name: str, cache: str | None) -> Json:
    """Returns a model's config.json if this machine has it, and else an empty dict."""
    try:
        path = Path(name, "config.json")
        if not path.is_file() and _HUB_ID.fullmatch(name):
            cached = try_to_load_from_cache(name, "config.json", cache_dir=cache)
            if isinstance(cached, str):
                path = Path(cached)
        return read_json(path) if path.stat().st_size <= _LARGEST_CONFIG else {}
    except (OSError, ValueError, RecursionError):
        return {}  # The names alone then decide.


def _shapes_differ(first: Json, second: Json) -> bool:
    first_shape = _decoder_shape(first)
    second_shape = _decoder_shape(second)
    return any(first_shape[key] != second_shape[key] for key in first_shape.keys() & second_shape)


def _decoder_shape(config: Json) -> Json:
    decoder = config.get("text_config") or config.get("llm_config") or config
    if not isinstance(decoder, dict):
        return {}
    return {key: decoder[key] for key in _SHAPE_KEYS if key in decoder}
