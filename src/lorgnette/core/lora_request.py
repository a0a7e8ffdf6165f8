"""How a request names its adapter."""

import os
from dataclasses import dataclass

from lorgnette.core import checks


@dataclass(frozen=True)
class LoRARequest:
    """vLLM's class of the same name.

    The name and the id are only labels. An adapter is known by its content, so new files take
    effect even if the labels stay the same.
    """

    lora_name: str
    lora_int_id: int
    lora_path: str  # a folder or a hub id
    base_model_name: str | None = None
    # If True, the hub is asked again, and the files are read again even if they look unchanged.
    load_inplace: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.lora_path, os.PathLike):
            object.__setattr__(self, "lora_path", os.fspath(self.lora_path))
        checks.text("lora_name", self.lora_name)
        checks.integer("lora_int_id", self.lora_int_id, 1)
        checks.text("lora_path", self.lora_path or None)
        checks.flag("load_inplace", self.load_inplace)

    @property
    def name(self) -> str:
        return self.lora_name

    @property
    def path(self) -> str:
        return self.lora_path

    @property
    def adapter_id(self) -> int:
        return self.lora_int_id
