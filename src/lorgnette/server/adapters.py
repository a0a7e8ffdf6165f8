"""The adapters that requests may name."""

import logging
import re
import weakref
from functools import partial
from pathlib import Path

from lorgnette.checkpoints import hub
from lorgnette.core import checks
from lorgnette.core.errors import CheckpointError, InputError
from lorgnette.core.lora_request import LoRARequest
from lorgnette.inputs.frontend import Frontend
from lorgnette.lora.peft import CONFIG
from lorgnette.process.client import EngineClient
from lorgnette.server.adapter_copy import AdapterCopy
from lorgnette.server.errors import HttpError
from lorgnette.system.concurrency import WeightedSemaphore

log = logging.getLogger(__name__)

# A name that can only mean a direct subfolder of the resolver's folder.
_SUBFOLDER_NAME = re.compile(r"\w[\w.@+ -]{0,200}", re.ASCII)
_MAX_LISTED_NAMES = 20


class AdapterRegistry:
    """Each adapter is served from a private copy, which lasts as long as its `LoRARequest`.

    The engine drops idle adapters and reads them again later. By then, a trainer may have
    overwritten the original files.

    The registry and each accepted `CheckedRequest` refer to the `LoRARequest`. So a copy is removed
    once its adapter has been unloaded or replaced, and the last request that uses it has ended.
    """

    def __init__(
        self,
        frontend: Frontend,
        client: EngineClient,
        base_names: list[str],
        resolver_folder: str | None,
    ) -> None:
        if resolver_folder and not Path(resolver_folder).is_dir():
            raise InputError(
                f"The folder of adapters {resolver_folder} does not exist. "
                "Create it, or leave the option out."
            )
        self._frontend = frontend
        self._client = client
        self._base_names = base_names
        self._resolver_folder = resolver_folder
        self._served: dict[str, LoRARequest] = {}
        self._given_paths: dict[str, str] = {}
        self._changing = WeightedSemaphore(1)  # It is held while an adapter is added or removed.
        self._copies = weakref.WeakKeyDictionary[LoRARequest, AdapterCopy]()
        self._restoring = WeightedSemaphore(1)

    def paths(self) -> dict[str, str]:
        """Maps each adapter's name to its path, as that was given."""
        return self._given_paths.copy()  # A thread may be adding one.

    async def path_of(self, name: str) -> str:
        """Looks an adapter up as `find` does, and returns its path as that was given."""
        await self._require(name)
        return self._given_paths[name]

    async def find(self, name: str | None) -> LoRARequest | None:
        """Looks up a request's `model`. Returns None for the base model."""
        if not name or name in self._base_names:
            return None
        await self._require(name)
        lora = self._served[name]
        if lora in self._copies and not self._copies[lora].is_whole():
            await self._restoring.call_on_thread(partial(self._restore, lora))
        return lora

    async def load(self, name: str, path: str, *, replace: bool) -> None:
        await self._changing.call_on_thread(partial(self.add, name, path, replace=replace))

    async def unload(self, name: str) -> None:
        if name in self._base_names:
            raise InputError(
                f"{checks.show(name)} is the base model. Name an adapter.", "lora_name"
            )
        async with self._changing.hold_async():
            self._check_served(name, "lora_name")
            del self._served[name]
            del self._given_paths[name]

    def add(self, name: str, path: str, *, replace: bool = False) -> None:
        """Blocks until the engine has accepted the adapter.

        If the adapter is refused, an earlier one of that name stays in place.
        """
        self._check_can_add(name, replace=replace)
        chooser = self._frontend.adapter_chooser
        try:
            folder = chooser.locate(checks.text("lora_path", path), afresh=replace)
        except (CheckpointError, OSError, RuntimeError, ValueError) as error:
            # The cause may tell of this machine's files or its token, so only the log gets it.
            log.warning("Adapter %s was not found: %s", checks.show(name), error)
            if isinstance(error, CheckpointError) and hub.is_folder(path):
                raise InputError(
                    f"The folder {checks.show(path)} holds no whole adapter. "
                    "Name the folder of one adapter or of one training run."
                ) from None
            raise HttpError(
                404,
                f"No adapter was found at {checks.show(path)}. "
                "Name a folder on the server, or a hub id.",
                "lora_path",
            ) from None
        try:
            lora = self._private_copy(name, folder)
        except OSError as error:
            cause = error.strerror or "it is not a regular file"
            raise InputError(
                f"Cannot copy the adapter ({cause}). Check its files, and the room in TMPDIR."
            ) from None
        if replace:
            self._frontend.refresh(lora)
        # This refuses settings that cannot be honoured, before the engine loads any weights.
        folders, reader = self._frontend.resolve(lora, has_images=True)
        reader.warm_up()
        self._client.load_adapter(folders, afresh=replace).result()
        self._given_paths[name] = path
        self._served[name] = lora

    async def _require(self, name: str) -> None:
        """Raises a 404 unless the adapter is served, or the resolver's folder has it."""
        if name not in self._served:
            await self._resolve(name)
        self._check_served(name, "model")

    async def _resolve(self, name: str) -> None:
        """Adds the adapter of this name from the resolver's folder, if it is there."""
        if not self._resolver_folder or not _SUBFOLDER_NAME.fullmatch(name):
            return
        folder = Path(self._resolver_folder, name)

        def add_if_there() -> None:
            # Another request may have added it while this one waited for its turn.
            if name in self._served or not folder.is_dir():
                return
            try:
                # For a trainer's run folder, this is one of the checkpoints inside.
                chosen = self._frontend.adapter_chooser.locate(str(folder))
            except (CheckpointError, OSError) as error:
                # The cause names this machine's files, so only the log gets it.
                log.warning("Adapter %s was not found: %s", checks.show(name), error)
                return
            if (chosen / CONFIG).is_file():
                self.add(name, str(chosen))

        await self._changing.call_on_thread(add_if_there)

    def _check_can_add(self, name: str, *, replace: bool) -> None:
        shown = checks.show(name)
        if name in self._base_names:
            raise InputError(f"{shown} is the base model's name. Give the adapter another.")
        if name in self._served and not replace:
            raise InputError(
                f"The adapter {shown} has already been loaded. Set load_inplace to replace it."
            )
        limit = self._frontend.limits.adapters
        if name not in self._served and len(self._served) >= limit:
            raise InputError(
                f"{limit} adapters are loaded, which is limits.adapters. "
                "Unload one, or raise the limit."
            )

    def _private_copy(self, name: str, folder: Path) -> LoRARequest:
        # Two kinds of folder are not copied. The engine will refuse one without a config, and say
        # why. One with a model's weights holds the adapter that ships with that model.
        if not (folder / CONFIG).is_file() or any(folder.glob("model*.safetensors")):
            return LoRARequest(name, 1, str(folder))

        copy = AdapterCopy(name, self._client.scratch_folder)
        lora = LoRARequest(name, 1, str(copy.folder))
        weakref.finalize(lora, copy.remove)
        copy.fill(folder)
        self._copies[lora] = copy
        return lora

    def _restore(self, lora: LoRARequest) -> None:
        """It takes `lora`, so that an unload cannot remove the copy meanwhile."""
        copy = self._copies[lora]
        if not copy.is_whole():  # Another request may have restored it while this one waited.
            log.warning("Restoring adapter %s, whose copy in TMPDIR was removed.", lora.name)
            copy.restore()

    def _check_served(self, name: str, field: str) -> None:
        if name in self._served:
            return
        names = [*self._base_names, *self._served]
        listing = ", ".join(map(checks.show, names[:_MAX_LISTED_NAMES]))
        if len(names) > _MAX_LISTED_NAMES:
            listing += ", and more in /v1/models"
        message = f"The model {checks.show(name)} does not exist. This server has {listing}."
        raise HttpError(404, message, field)
