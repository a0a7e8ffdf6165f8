"""Which files of a repository's folder are needed."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from lorgnette.checkpoints.checkpoint import read_json
from lorgnette.core.errors import CheckpointError

MODEL_CONFIG = "config.json"
MODEL_WEIGHTS = "model.safetensors"
SHARD_INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"

# The files that say how prompts are read and answers are sampled.
_SETTING_PATTERNS = (
    "added_tokens.json",
    "chat_template.j*",
    "generation_config.json",
    "merges.txt",
    "*processor_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
)


def is_weights(name: str) -> bool:
    return name.endswith(".safetensors")


def is_setting(name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in _SETTING_PATTERNS)


@dataclass(frozen=True)
class FileSelection:
    """In the methods, `names` are the files that a folder has on the hub.

    `folder` is its place in the cache, which may hold only some of them.
    """

    patterns: Sequence[str]
    left_out: Sequence[str] = ()
    configs: Sequence[str] = ()  # If there are any, the folder must have one of them.

    def has_config(self, names: Collection[str]) -> bool:
        return not self.configs or any(config in names for config in self.configs)

    def next_downloads(self, names: Collection[str], folder: Path) -> list[str]:
        """Returns files that are still missing. Call it again once they have come.

        The weights are last, because the index of shards says which of them are needed.
        """
        settings = [name for name in names if self._matches(name) and not is_weights(name)]
        if self._reads_index(names) and SHARD_INDEX not in settings:
            settings.append(SHARD_INDEX)
        return _missing(settings, folder) or _missing(self._weights(names, folder), folder)

    def missing_settings(self, names: Collection[str], folder: Path) -> list[str]:
        """Returns the tokenizer's, processor's and other such files that the folder lacks."""
        settings = [name for name in names if self._matches(name) and is_setting(name)]
        return sorted(_missing(settings, folder))

    def is_whole(self, names: Collection[str], folder: Path) -> bool:
        """Whether the cache holds all that is needed, so that the folder can load without a hub."""
        if not self.has_config(names) or not any(self._matches(name) for name in names):
            return False
        try:
            if self.next_downloads(names, folder):
                return False
            if self._reads_index(names):
                # While a model is being pushed, its index may name shards that are not there yet.
                return not _missing(_shards(folder), folder)
        except CheckpointError:  # The index is damaged.
            return False
        wants_weights = any(is_weights(pattern) for pattern in self.patterns)
        return not wants_weights or bool(self._weights(names, folder))

    def _matches(self, name: str) -> bool:
        is_named = any(fnmatchcase(name, pattern) for pattern in self.patterns)
        return is_named and not any(fnmatchcase(name, pattern) for pattern in self.left_out)

    def _reads_index(self, names: Collection[str]) -> bool:
        # As in transformers, a single file of weights wins over an index.
        return self._matches(MODEL_WEIGHTS) and MODEL_WEIGHTS not in names and SHARD_INDEX in names

    def _weights(self, names: Collection[str], folder: Path) -> list[str]:
        """Leaves out a second copy of a model's weights, such as consolidated.safetensors."""
        weights = [name for name in names if self._matches(name) and is_weights(name)]
        if self._reads_index(names):
            needed = _shards(folder)
        elif MODEL_WEIGHTS in names:
            needed = {MODEL_WEIGHTS}
        else:
            return weights
        if ADAPTER_CONFIG in names:
            # Any file but the model's own may belong to the adapter that lies beside it.
            needed.update(name for name in weights if not name.startswith("model"))
        return [name for name in weights if name in needed]


def _shards(folder: Path) -> set[str]:
    weight_map = read_json(folder / SHARD_INDEX).get("weight_map")
    if not weight_map or not isinstance(weight_map, dict):
        raise CheckpointError(f"{SHARD_INDEX} names no shards. Download or save it again.")
    return {str(shard) for shard in weight_map.values()}


def _missing(names: Collection[str], folder: Path) -> list[str]:
    return [name for name in names if not (folder / name).is_file()]
