"""The adapters that requests may name."""

import asyncio
import re
import shutil
import tempfile
import weakref
from pathlib import Path

from lorgnette.core import checks
from lorgnette.core.errors import CheckpointError, InputError
from lorgnette.core.lora_request import LoRARequest
from lorgnette.inputs.frontend import Frontend
from lorgnette.lora.peft import CONFIG, HUB_FILES
from lorgnette.process.client import EngineClient
from lorgnette.server.responses import HttpError
from lorgnette.system.concurrency import in_thread


class Registry:
    """Each adapter is served from a private copy, which lasts as long as its LoRARequest.

    The engine drops idle adapters and reads them again later, by when a trainer may have overwritten the originals.
    """

    def __init__(
        self, front: Frontend, client: EngineClient, base_names: list[str], resolver: str | None
    ) -> None:
        if resolver and not Path(resolver).is_dir():
            raise InputError(
                f"The folder of adapters {resolver} does not exist. Create it, or leave the option out."
            )
        self._front, self._client, self._base_names, self._resolver = (
            front,
            client,
            base_names,
            resolver,
        )
        self._served: dict[str, LoRARequest] = {}
        self.paths: dict[str, str] = {}  # as they were given
        self._changing = asyncio.Lock()

    async def find(self, name: str | None) -> LoRARequest | None:
        """None is the base model."""
        if not name or name in self._base_names:
            return None
        if (
            name not in self._served
            and self._resolver
            and re.fullmatch(r"\w[\w.@+ -]{0,200}", name, re.ASCII)
        ):
            folder = Path(self._resolver, name)
            async with self._changing:
                if name not in self._served and (folder / CONFIG).is_file():
                    await in_thread(self.add, name, str(folder))
        return self._named(name, "model")

    async def load(self, name: str, path: str, *, replace: bool) -> None:
        async with self._changing:
            await in_thread(lambda: self.add(name, path, replace=replace))

    async def unload(self, name: str) -> None:
        if name in self._base_names:
            raise HttpError(
                400, f"{checks.show(name)} is the base model. Name an adapter.", "lora_name"
            )
        async with self._changing:
            self._named(name, "lora_name")
            del self._served[name], self.paths[name]

    def add(self, name: str, path: str, *, replace: bool = False) -> None:
        """Returns once the engine has accepted the adapter. A refusal leaves the one of that name in place."""
        if name in self._base_names:
            raise InputError(
                f"{checks.show(name)} is the base model's name. Give the adapter another."
            )
        if name in self._served and not replace:
            raise InputError(
                f"The adapter {checks.show(name)} is loaded already. Set load_inplace to replace it."
            )
        if name not in self._served and len(self._served) >= (most := self._front.limits.adapters):
            raise InputError(
                f"{most} adapters are loaded, which is limits.adapters. Unload one, or raise the limit."
            )
        try:
            folder = self._front.chooser.folder(checks.text("lora_path", path), afresh=replace)
        except (CheckpointError, OSError, RuntimeError, ValueError):
            cause = f"No adapter was found at {checks.show(path)}. Name a folder on the server, or a hub id."
            raise HttpError(404, cause, "lora_path") from None
        lora = self._copy(name, folder)
        self._client.load_adapter(
            self._front.chooser.choose(lora, has_images=True), afresh=replace
        ).result()
        self._served[name], self.paths[name] = lora, path

    def _copy(self, name: str, folder: Path) -> LoRARequest:
        try:
            if not (folder / CONFIG).is_file() or any(folder.glob("model*.safetensors")):
                return LoRARequest(name, 1, str(folder))  # to be refused, or else a model's own
            parent = Path(tempfile.mkdtemp(dir=self._client.scratch))
            # The engine's messages call an adapter by its folder.
            lora = LoRARequest(
                name, 1, str(copy := parent / re.sub(r"[^\w-]", "_", name[:64], flags=re.ASCII))
            )
            weakref.finalize(lora, shutil.rmtree, parent, ignore_errors=True)
            copy.mkdir()
            for file in {
                file for pattern in (*HUB_FILES, "*.safetensors") for file in folder.glob(pattern)
            }:
                shutil.copyfile(file, copy / file.name)
        except OSError as error:
            cause = error.strerror or "it is not a regular file"
            raise InputError(
                f"Cannot copy the adapter ({cause}). Check its files, and the room in TMPDIR."
            ) from None
        return lora

    def _named(self, name: str, field: str) -> LoRARequest:
        if name not in self._served:
            names = [*self._base_names, *self._served]
            listed = ", ".join(map(checks.show, names[:20])) + (
                ", and more in /v1/models" if names[20:] else ""
            )
            raise HttpError(
                404,
                f"The model {checks.show(name)} does not exist. This server has {listed}.",
                field,
            )
        return self._served[name]
