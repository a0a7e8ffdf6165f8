"""Reads a folder that PEFT saved. The tensors decide what is adapted; `target_modules` is never consulted."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from torch import Tensor

from lorgnette.checkpoints.checkpoint import Json, read_json
from lorgnette.checkpoints.tensors import Tensors
from lorgnette.core import checks
from lorgnette.core.errors import CheckpointError, InputError

CONFIG = "adapter_config.json"
_WEIGHTS = (
    "adapter_model.safetensors",
    "vit.safetensors",
)  # ms-swift saves a fully trained tower in the second
_PICKLES = ("vit.bin", "non_lora_trainables.bin")
HUB_FILES = (
    CONFIG,
    "tokenizer.json",
    "[!m]*.safetensors",
    *_PICKLES,
)  # all but a model's own weights

Role = Literal["down", "up", "up_bias", "magnitude", "rows", "weight", "bias"]
_NAME = r"(?:\.(?!weight$|bias$)\w+)?"  # the adapter's own, which a raw state dict keeps
_SUFFIXES: dict[str, Role] = {
    rf"\.lora_(?:A{_NAME}\.weight|embedding_A{_NAME})": "down",
    rf"\.lora_(?:B{_NAME}\.weight|embedding_B{_NAME})": "up",
    rf"\.lora_B{_NAME}\.bias": "up_bias",
    rf"\.lora_magnitude_vector{_NAME}(?:\.weight)?": "magnitude",
    rf"(?:\.token_adapter)?\.trainable_tokens_delta{_NAME}": "rows",
    r"(?:\.token_adapter)?(?:\.base_layer)?\.weight": "weight",
    r"(?:\.base_layer)?\.bias": "bias",
    "": "weight",  # a bare parameter
}
_EXTRAS: dict[str, tuple[Role, str]] = {
    "use_dora": ("magnitude", "lora_magnitude_vector"),
    "lora_bias": ("up_bias", "lora_B.bias"),
}

_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")
_UNDERSTOOD = frozenset({
    "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "trainable_token_indices", "peft_type",
    "init_lora_weights", "use_dora", "lora_bias",
    # These chose which tensors were saved, or mattered only in training.
    "astra_config", "auto_mapping", "base_model_name_or_path", "bias", "corda_config", "ensure_weight_tying",
    "eva_config", "exclude_modules", "fan_in_fan_out", "inference_mode", "layers_pattern", "layers_to_transform",
    "loftq_config", "lora_dropout", "lora_dtype", "lora_ga_config", "lorap_emb_lr", "lorap_lr_ratio",
    "megatron_config", "megatron_core", "modules_to_save", "peft_version", "qalora_group_size", "revision",
    "runtime_config", "target_modules", "task_type", "unsloth_fixed", "velora_config",
})  # fmt: skip


@dataclass
class SavedModule:
    path: str  # in the class that was trained
    keys: dict[Role, str] = field(default_factory=dict)
    tensors: dict[Role, Tensor] = field(default_factory=dict)
    scaling: float = 1.0
    row_ids: list[int] = field(default_factory=list)

    @property
    def in_place(self) -> bool:
        """Whether PEFT loads the weight into the base's own tensor, and so into any that is tied to it."""
        return ".base_layer." in self.keys.get("weight", "")


class PeftFolder:
    """Opens the files at once, so that what is read later is what was there now."""

    def __init__(self, folder: Path) -> None:
        self.config = read_json(folder / CONFIG)
        if not self.config:
            raise InputError(
                f"It has no {CONFIG}. Name the folder that PEFT's save_pretrained wrote."
            )
        _check_config(self.config)
        self._tensors = Tensors(_weight_files(folder))
        self.added_tokens = _added_tokens(folder / "tokenizer.json")

    def modules(self) -> Iterator[SavedModule]:
        """Without their tensors, which `read` adds."""
        found: dict[str, SavedModule] = {}
        for key in sorted(self._tensors.names):
            name = re.sub(
                r"\.modules_to_save(?:\.\w+)?(?=\.)", "", key.removeprefix("base_model.model.")
            )
            path, role = next(
                (match[1], role)
                for end, role in _SUFFIXES.items()
                if (match := re.fullmatch(f"(.*?){end}", name, re.S))
            )
            if (
                other := found.setdefault(path, SavedModule(path)).keys.setdefault(role, key)
            ) != key:
                raise InputError(
                    f"Tensors {other} and {key} name the same weight. Save one adapter to a folder."
                )
        if not found:
            raise InputError(
                "It holds no tensors. Gather a sharded model's weights before saving it."
            )
        return iter(found.values())

    def read(self, module: SavedModule) -> None:
        for role, key in module.keys.items():
            module.tensors[role] = tensor = self._tensors.read(key)
            if not tensor.isfinite().all():
                raise InputError(
                    f"Tensor {key} holds NaN or infinity. Use a checkpoint from before training diverged."
                )
        if "down" in module.keys:
            rank, alpha = (
                self._setting(module.path, *keys)
                for keys in (("rank", "r"), ("alpha", "lora_alpha"))
            )
            down, key = module.tensors["down"], module.keys["down"]
            if down.ndim < 2 or not down.numel():
                raise InputError(
                    f"Tensor {key} is empty or flat. Gather a sharded model's weights before saving it."
                )
            if len(down) != rank:
                raise InputError(
                    f"Tensor {key} has rank {len(down)}, but {CONFIG} says {rank:g}. Save both together."
                )
            for option, (role, suffix) in _EXTRAS.items():
                if bool(self.config.get(option)) != (role in module.keys):
                    raise InputError(
                        f"Tensor {key} has {'a' if role in module.keys else 'no'} {suffix} beside it, which disagrees "
                        f"with {option} in {CONFIG}. Save both together."
                    )
            module.scaling = alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank)
        if "rows" in module.keys:
            ids = self.config.get("trainable_token_indices")
            if isinstance(
                ids, dict
            ):  # a tied head is saved under its own name, with the embedding's rows
                saved = [
                    each
                    for end, each in ids.items()
                    if any(f"{end}.token_" in k for k in self._tensors.names)
                ]
                only = saved[0] if len(saved) == 1 else None
                ids = next((each for end, each in ids.items() if module.path.endswith(end)), only)
            name = f"trainable_token_indices for {module.keys['rows']}"
            module.row_ids = [checks.integer(name, each, 0) for each in checks.items(name, ids)]

    def _setting(self, path: str, kind: str, default: str) -> float:
        """The first pattern that matches the path as it was saved."""
        for pattern, value in checks.mapping(
            f"{kind}_pattern", self.config.get(f"{kind}_pattern")
        ).items():
            try:
                if re.match(rf"(.*\.)?({pattern})$", path):
                    return checks.number(f"{kind}_pattern[{pattern!r}]", value)
            except re.error as error:
                raise InputError(
                    f"{kind}_pattern has a bad pattern {pattern!r} ({error}). Correct it."
                ) from None
        return checks.number(default, self.config.get(default, 8))


def signature(folder: Path) -> tuple[object, ...]:
    """Changes whenever the adapter's files do. It only saves reading them again: caches go by content."""
    found = (path.stat() for name in (CONFIG, *_WEIGHTS) if (path := folder / name).is_file())
    return (
        folder.resolve(),
        *((each.st_ino, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in found),
    )


def _check_config(config: Json) -> None:
    if config.get("peft_type", "LORA") != "LORA":
        raise InputError(
            f"Its peft_type is {checks.show(config['peft_type'])}, not LORA. Merge it into the model."
        )
    if (start := config.get("init_lora_weights")) not in _PLAIN_STARTS:
        raise InputError(
            f"With init_lora_weights={checks.show(start)} it was trained on a changed base. Convert it to a plain "
            "adapter with save_pretrained(..., path_initial_model_for_weight_conversion=...), or merge it."
        )
    for key, value in config.items():
        if value and key not in _UNDERSTOOD:
            raise InputError(
                f"Its option {checks.show(key)} is not supported. Merge the adapter into the model, or, if the option "
                f"mattered only in training, remove it from {CONFIG}."
            )


def _added_tokens(path: Path) -> dict[str, int]:
    """Parses only that list, since the whole file would keep running requests waiting."""
    text = path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
    try:
        start = re.search(r'"added_tokens":\s*', text)
        tokens = json.JSONDecoder().raw_decode(text, start.end())[0] if start else []
        return {token["content"]: token["id"] for token in tokens}
    except (ValueError, TypeError, KeyError):
        raise InputError("Its tokenizer.json is damaged. Save it again, or remove it.") from None


def _weight_files(folder: Path) -> list[Path]:
    if not (folder / _WEIGHTS[0]).is_file():
        raise CheckpointError(
            f"It has no {_WEIGHTS[0]}. Pickles, such as adapter_model.bin, can run code and are never read: "
            "load the adapter with PEFT and call save_pretrained(safe_serialization=True)."
        )
    beside_model = (folder / "config.json").is_file()
    for path in sorted(folder.iterdir()):
        known = path.name in _WEIGHTS or (beside_model and path.name.startswith("model"))
        if path.name in _PICKLES or (path.suffix == ".safetensors" and not known):
            raise InputError(
                f"The weights in {path.name} would be left out. Save them in {_WEIGHTS[1]}, or remove it."
            )
    return [folder / name for name in _WEIGHTS if (folder / name).is_file()]
