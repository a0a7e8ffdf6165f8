"""A model's files, from a folder or the hub."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from lorgnette.checkpoints.tokenizer_files import load_tokenizer
from lorgnette.core.errors import CheckpointError

Json = dict[str, Any]


@dataclass(frozen=True)
class Checkpoint:
    name: str  # as the user wrote it
    folder: Path
    tokenizer_folder: Path
    fetch_weights: Callable[
        [], Path
    ]  # the folder again, with its weights; put off until the config is accepted
    overrides: Json = field(default_factory=dict)  # laid over config.json

    def read(self, file: str) -> Json:
        """A JSON file of the checkpoint, or an empty dict if there is none."""
        return read_json(self.folder / file)

    @cached_property
    def config(self) -> Json:
        if not (self.folder / "config.json").is_file():
            raise CheckpointError(
                f"{self.name} has no config.json. Name a model in the Hugging Face layout."
            )
        config = self.read("config.json")
        if decoder := next((key for key in ("text_config", "llm_config") if key in config), None):
            for key in self.overrides.keys() & config[decoder].keys() - config.keys() - {
                "eos_token_id"
            }:
                raise CheckpointError(
                    f"hf_overrides names {key}, which this model keeps in {decoder}. Put it there."
                )
        return _overlay(config, self.overrides)

    @cached_property
    def image_processor(self) -> Json:
        settings: Json = self.read("processor_config.json").get("image_processor") or self.read(
            "preprocessor_config.json"
        )
        if not settings:
            raise CheckpointError(
                f"{self.name} has no preprocessor_config.json. Save the processor beside the model."
            )
        return settings

    @cached_property
    def tokenizer_config(self) -> Json:
        return read_json(self.tokenizer_folder / "tokenizer_config.json")

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.name, self.tokenizer_folder, self.tokenizer_config)

    @cached_property
    def chat_template(self) -> str | None:
        """The template that transformers would choose: the newest file format first."""
        for folder in (self.tokenizer_folder, self.folder):
            if (path := folder / "chat_template.jinja").is_file():
                return path.read_text(encoding="utf-8")
            if template := read_json(folder / "chat_template.json").get("chat_template"):
                return str(template)
        template = self.tokenizer_config.get("chat_template")
        if isinstance(template, list):
            return next(
                (entry["template"] for entry in template if entry["name"] == "default"), None
            )
        return template

    def token_id(self, token: str) -> int:
        token_id: int | None = self.tokenizer.token_to_id(token)
        if token_id is None:
            raise CheckpointError(
                f"The tokenizer of {self.name} lacks {token}. Use the one saved with the model."
            )
        return token_id


def read_json(path: Path) -> Json:
    if not path.is_file():
        return {}
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise CheckpointError(
            f"{path.name} is not valid JSON ({error}). Download or save it again."
        ) from error
    if not isinstance(content, dict):
        raise CheckpointError(f"{path.name} must hold a JSON object. Download or save it again.")
    return content


def _overlay(base: Json, top: Json) -> Json:
    return base | {
        key: _overlay(base[key], value)
        if isinstance(value, dict) and isinstance(base.get(key), dict)
        else value
        for key, value in top.items()
    }
