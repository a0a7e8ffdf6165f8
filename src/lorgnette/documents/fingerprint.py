"""A name for everything, beside the page itself, that decides what the model writes."""

import hashlib
import json
from pathlib import Path
from typing import TYPE_CHECKING

from lorgnette.core.hashing import file_digest
from lorgnette.core.options import EngineArgs

if TYPE_CHECKING:
    from lorgnette.inputs.frontend import Frontend

_MODEL_FILES = (".json", ".jinja", ".model", ".safetensors")
# The engine's options that can change what a page says. The model and the adapter count by their files.
# The device and the split are left out: they change only rounding, and a job may be resumed on other hardware.
_DECISIVE = (
    "hf_overrides", "dtype", "load_format", "max_model_len", "chat_template", "default_chat_template_kwargs",
    "mm_processor_kwargs",
)  # fmt: skip


def fingerprint(front: "Frontend", args: EngineArgs, prompt: str) -> str:
    checkpoint = front.family.checkpoint
    folders = [
        checkpoint.folder,
        checkpoint.tokenizer_folder,
        *front.chooser.choose(None, has_images=True),
    ]
    files = [
        [
            (path.name, _file_identity(path))
            for path in sorted(folder.iterdir())
            if path.suffix in _MODEL_FILES
        ]
        for folder in folders
    ]
    settings = [
        files,
        prompt,
        front.reader.tokenizer.chat_template,
        {name: getattr(args, name) for name in _DECISIVE},
    ]
    return hashlib.sha256(json.dumps(settings, sort_keys=True, default=str).encode()).hexdigest()[
        :32
    ]


def _file_identity(path: Path) -> str:
    if (real := path.resolve()).parent.name == "blobs":
        return real.name  # the hub's cache names a file by its hash
    return file_digest(path)
