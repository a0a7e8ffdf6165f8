"""Reads a folder that PEFT saved.

The saved tensors decide what is adapted. `target_modules` is never consulted.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from torch import Tensor

from lorgnette.checkpoints.checkpoint import Json, read_json
from lorgnette.checkpoints.tensors import Tensors
from lorgnette.core import checks
from lorgnette.core.errors import CheckpointError, InputError

CONFIG = "adapter_config.json"
_ADAPTER_WEIGHTS = "adapter_model.safetensors"
_TOWER_WEIGHTS = "vit.safetensors"  # where ms-swift saves a fully trained tower
_WEIGHT_FILES = (_ADAPTER_WEIGHTS, _TOWER_WEIGHTS)
_PICKLED_WEIGHT_FILES = ("vit.bin", "non_lora_trainables.bin")
# The files that transformers' save_pretrained writes of a tokenizer, and those of all settings.
TOKENIZER_FILES = (
    "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
    "vocab.json", "merges.txt", "tokenizer.model",
)  # fmt: skip
SETTINGS_FILES = (
    *TOKENIZER_FILES, "chat_template.jinja", "chat_template.json", "generation_config.json",
    "preprocessor_config.json", "processor_config.json",
)  # fmt: skip
# What to download of an adapter's repository. Weights in unknown files are downloaded too, so that
# the adapter is refused as it would be on disk. Only a whole model's weights are left out.
HUB_FILES = (CONFIG, *SETTINGS_FILES, "*.safetensors", *_PICKLED_WEIGHT_FILES)
HUB_FILES_LEFT_OUT = ("model*.safetensors",)

# What a saved tensor is to its module.
Role = Literal[
    "down",  # lora_A
    "up",  # lora_B
    "up_bias",  # the bias of lora_B
    "magnitude",  # DoRA's magnitude vector
    "rows",  # new rows for some tokens, from trainable_token_indices
    "weight",  # a whole weight, which replaces the base model's
    "bias",  # a whole bias, which replaces the base model's
]
# A raw state dict keeps the adapter's own name, such as ".default", in its keys.
_ADAPTER_NAME = r"(?:\.(?!weight$|bias$)\w+)?"
# The first of these patterns that matches the end of a key gives the tensor's role. A key that none
# of them matches is a bare parameter.
_ROLE_BY_SUFFIX: dict[str, Role] = {
    rf"\.lora_(?:A{_ADAPTER_NAME}\.weight|embedding_A{_ADAPTER_NAME})": "down",
    rf"\.lora_(?:B{_ADAPTER_NAME}\.weight|embedding_B{_ADAPTER_NAME})": "up",
    rf"\.lora_B{_ADAPTER_NAME}\.bias": "up_bias",
    rf"\.lora_magnitude_vector{_ADAPTER_NAME}(?:\.weight)?": "magnitude",
    rf"(?:\.token_adapter)?\.trainable_tokens_delta{_ADAPTER_NAME}": "rows",
    r"(?:\.token_adapter)?(?:\.base_layer)?\.weight": "weight",
    r"(?:\.base_layer)?\.bias": "bias",
}

_DEFAULT_RANK_AND_ALPHA = 8  # as in PEFT's LoraConfig
# The values of init_lora_weights that leave the base model's weights as they are.
_INITS_THAT_KEEP_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")
_APPLIED_OPTIONS = frozenset({
    "alpha_pattern", "init_lora_weights", "lora_alpha", "lora_bias", "peft_type", "r",
    "rank_pattern", "trainable_token_indices", "use_dora", "use_rslora",
})  # fmt: skip
# These options chose which tensors were saved, or mattered only in training.
_IGNORED_OPTIONS = frozenset({
    "astra_config", "auto_mapping", "base_model_name_or_path", "bias", "corda_config",
    "ensure_weight_tying", "eva_config", "exclude_modules", "fan_in_fan_out", "inference_mode",
    "layers_pattern", "layers_to_transform", "loftq_config", "lora_dropout", "lora_dtype",
    "lora_ga_config", "lorap_emb_lr", "lorap_lr_ratio", "megatron_config", "megatron_core",
    "modules_to_save", "peft_version", "qalora_group_size", "revision", "runtime_config",
    "target_modules", "task_type", "unsloth_fixed", "velora_config",
})  # fmt: skip
# When set, these options change what the saved tensors compute, in ways that we do not follow.
_REFUSED_OPTIONS = frozenset({
    "alora_invocation_tokens", "arrow_config", "kasa_config", "layer_replication",
    "monteclora_config", "target_parameters", "use_bdlora", "use_qalora",
})  # fmt: skip
_MOST_NAMED_OPTIONS = 10


@dataclass
class SavedModule:
    """The tensors that an adapter holds for one module."""

    path: str  # the module's name in the class that was trained
    keys: dict[Role, str] = field(default_factory=dict)  # the tensors' names in the files
    # `PeftFolder.read` fills in the fields below.
    tensors: dict[Role, Tensor] = field(default_factory=dict)
    scaling: float = 1.0  # multiplies the low-rank term
    row_ids: list[int] = field(default_factory=list)  # the token ids that "rows" belong to

    @property
    def in_place(self) -> bool:
        """Whether PEFT loads the weight into the base's own tensor, and so into any tied to it."""
        return ".base_layer." in self.keys.get("weight", "")


class PeftFolder:
    """An adapter's folder. Its files are opened at once, so replacing them later has no effect."""

    def __init__(self, folder: Path) -> None:
        self.config = read_json(folder / CONFIG)
        if not self.config:
            raise InputError(
                f"It has no {CONFIG}. Name the folder that PEFT's save_pretrained wrote."
            )
        _check_config(self.config)
        self._tensors = Tensors(_weight_files(folder))

    def warnings(self) -> list[str]:
        """Names the options that are set but unknown.

        They are no reason to refuse, because a release of PEFT may write a new option with a
        default that is not empty into every adapter. An older PEFT warns and goes on too.
        """
        known = _APPLIED_OPTIONS | _IGNORED_OPTIONS
        unknown = [option for option, value in self.config.items() if value and option not in known]
        if not unknown:
            return []
        names = ", ".join(map(checks.show, unknown[:_MOST_NAMED_OPTIONS]))
        if len(unknown) > _MOST_NAMED_OPTIONS:
            names += ", ..."
        return [
            f"Its {CONFIG} sets options that lorgnette does not know: {names}. It is served as if "
            "they were unset. If they change what the adapter computes, merge it into the model."
        ]

    def modules(self) -> list[SavedModule]:
        """Returns the saved modules with the keys of their tensors, but reads no tensor."""
        modules: dict[str, SavedModule] = {}
        for key in sorted(self._tensors.names):
            path, role = _parse_key(key)
            module = modules.setdefault(path, SavedModule(path))
            if role in module.keys:
                raise InputError(
                    f"Tensors {module.keys[role]} and {key} name the same weight. "
                    "Save one adapter to a folder."
                )
            module.keys[role] = key
        if not modules:
            raise InputError(
                "It holds no tensors. Gather a sharded model's weights before saving it."
            )
        return list(modules.values())

    def read(self, module: SavedModule) -> None:
        """Fills in a module's tensors and settings, and checks that they agree."""
        for role, key in module.keys.items():
            tensor = self._tensors.read(key)
            if not tensor.isfinite().all():
                raise InputError(
                    f"Tensor {key} holds NaN or infinity. "
                    "Use a checkpoint from before training diverged."
                )
            module.tensors[role] = tensor

        if "down" in module.keys:
            rank = self._setting(module.path, "rank_pattern", "r")
            alpha = self._setting(module.path, "alpha_pattern", "lora_alpha")
            _check_rank(module, rank)
            self._check_optional_tensor(module, "use_dora", "magnitude", "lora_magnitude_vector")
            self._check_optional_tensor(module, "lora_bias", "up_bias", "lora_B.bias")
            if self.config.get("use_rslora"):
                module.scaling = alpha / math.sqrt(rank)
            else:
                module.scaling = alpha / rank

        if "rows" in module.keys:
            name = f"trainable_token_indices for {module.keys['rows']}"
            token_ids = checks.items(name, self._trainable_token_indices(module.path))
            module.row_ids = [checks.integer(name, token_id, 0) for token_id in token_ids]

    def _setting(self, path: str, pattern_option: str, default_option: str) -> float:
        """Returns the value of the first pattern that matches a saved path, or else the default."""
        patterns = checks.mapping(pattern_option, self.config.get(pattern_option))
        for pattern, value in patterns.items():
            try:
                matches = re.match(rf"(.*\.)?({pattern})$", path)
            except re.error as error:
                raise InputError(
                    f"{pattern_option} has a bad pattern {pattern!r} ({error}). Correct it."
                ) from None
            if matches:
                return checks.number(f"{pattern_option}[{pattern!r}]", value)
        default = self.config.get(default_option, _DEFAULT_RANK_AND_ALPHA)
        return checks.number(default_option, default)

    def _check_optional_tensor(
        self, module: SavedModule, option: str, role: Role, suffix: str
    ) -> None:
        """Checks that a tensor was saved if, and only if, the option that makes it is set."""
        is_saved = role in module.keys
        if is_saved != bool(self.config.get(option)):
            article = "a" if is_saved else "no"
            raise InputError(
                f"Tensor {module.keys['down']} has {article} {suffix} beside it, which disagrees "
                f"with {option} in {CONFIG}. Save both together."
            )

    def _trainable_token_indices(self, path: str) -> object:
        """Returns what the config lists for a module, unchecked, or None if it lists nothing."""
        indices = self.config.get("trainable_token_indices")
        if not isinstance(indices, dict):
            return indices
        for module_suffix, token_ids in indices.items():
            if path.endswith(module_suffix):
                return token_ids

        # A tied head is saved under its own name with the embedding's rows, but the config lists
        # only the embedding. If just one listed module was saved, that is the embedding.
        of_saved_modules = []
        for module_suffix, token_ids in indices.items():
            if any(f"{module_suffix}.token_" in key for key in self._tensors.names):
                of_saved_modules.append(token_ids)
        if len(of_saved_modules) == 1:
            return of_saved_modules[0]
        return None


class FolderSignature(NamedTuple):
    """A value that changes whenever an adapter's files do.

    It only saves reading the files again. The caches know an adapter by its content.
    """

    folder: Path
    file_stats: tuple[tuple[int, ...], ...]


def signature(folder: Path, names: Sequence[str] = (CONFIG, *_WEIGHT_FILES)) -> FolderSignature:
    file_stats = []
    for name in names:
        path = folder / name
        if path.is_file():
            stat = path.stat()
            file_stats.append((stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    return FolderSignature(folder.resolve(), tuple(file_stats))


def _parse_key(key: str) -> tuple[str, Role]:
    """Returns the path of the module that a saved tensor belongs to, and the tensor's role."""
    name = key.removeprefix("base_model.model.")
    name = re.sub(r"\.modules_to_save(?:\.\w+)?(?=\.)", "", name)
    for suffix, role in _ROLE_BY_SUFFIX.items():
        match = re.fullmatch(f"(.*?){suffix}", name, re.DOTALL)
        if match:
            return match[1], role
    return name, "weight"


def _check_rank(module: SavedModule, rank: float) -> None:
    down = module.tensors["down"]
    key = module.keys["down"]
    if down.ndim < 2 or down.numel() == 0:
        raise InputError(
            f"Tensor {key} is empty or flat. Gather a sharded model's weights before saving it."
        )
    if len(down) != rank:
        raise InputError(
            f"Tensor {key} has rank {len(down)}, but {CONFIG} says {rank:g}. Save both together."
        )


def _check_config(config: Json) -> None:
    peft_type = config.get("peft_type", "LORA")
    if peft_type != "LORA":
        raise InputError(
            f"Its peft_type is {checks.show(peft_type)}, not LORA. Merge it into the model."
        )
    init = config.get("init_lora_weights")
    spelling = init.lower() if isinstance(init, str) else init  # PEFT takes "Gaussian" too.
    if spelling not in _INITS_THAT_KEEP_THE_BASE:
        raise InputError(
            f"With init_lora_weights={checks.show(init)} it was trained on a changed base. "
            "Convert it to a plain adapter with "
            "save_pretrained(..., path_initial_model_for_weight_conversion=...), or merge it."
        )
    for option, value in config.items():
        if value and option in _REFUSED_OPTIONS:
            raise InputError(
                f"Its option {option!r} is not supported. Merge the adapter into the model."
            )


def _weight_files(folder: Path) -> list[Path]:
    """Returns the files to read, and refuses a folder with weights in any other file."""
    if not (folder / _ADAPTER_WEIGHTS).is_file():
        raise CheckpointError(
            f"It has no {_ADAPTER_WEIGHTS}. Pickles, such as adapter_model.bin, can run code and "
            "are never read: load the adapter with PEFT and call "
            "save_pretrained(safe_serialization=True)."
        )
    is_model_folder = (folder / "config.json").is_file()
    for path in sorted(folder.iterdir()):
        belongs_to_model = is_model_folder and path.name.startswith("model")
        if path.name in _WEIGHT_FILES or belongs_to_model:
            continue
        if path.name in _PICKLED_WEIGHT_FILES or path.suffix == ".safetensors":
            raise InputError(
                f"The weights in {path.name} would be left out. "
                f"Save them in {_TOWER_WEIGHTS}, or remove it."
            )
    return [folder / name for name in _WEIGHT_FILES if (folder / name).is_file()]
