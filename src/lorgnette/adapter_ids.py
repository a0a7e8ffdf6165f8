"""Loads the adapters of an engine in this process, and knows them by their `lora_int_id`."""

from pathlib import Path

from lorgnette.core.errors import InputError
from lorgnette.core.lora_request import LoRARequest
from lorgnette.inputs.frontend import CheckedRequest, numbered_errors
from lorgnette.lora.store import AdapterHandle
from lorgnette.runtime import Runtime

_Folders = tuple[Path, ...]


class AdapterIds:
    """An id is only a label, so it stands for the adapter that it last came with."""

    def __init__(self, runtime: Runtime) -> None:
        self._frontend = runtime.frontend
        self._store = runtime.engine.adapters
        self._capacity = runtime.frontend.args.max_cpu_loras
        self._folders: dict[int, _Folders] = {}  # the least recently used first
        # A handle keeps its adapter's weights, even after the store has evicted them.
        self._pinned: dict[int, AdapterHandle] = {}

    def ids(self) -> set[int]:
        return set(self._folders)

    def load_for(self, requests: list[CheckedRequest]) -> None:
        """Loads each adapter once, so that a bad one is refused before any work starts."""
        for request in requests:
            if request.lora and request.lora.load_inplace:
                self._store.forget(request.adapters[-1])
        vision_digests: dict[_Folders, bytes] = {}
        for index, request in enumerate(requests):
            with numbered_errors(index, len(requests)):
                if request.adapters not in vision_digests:
                    adapter = self._store.load(request.adapters)
                    vision_digests[request.adapters] = adapter.vision_digest
                request.check_embeddings(vision_digests[request.adapters])
            if request.lora:
                self._remember(request.lora.lora_int_id, request.adapters)

    def add(self, lora: LoRARequest) -> None:
        if lora.load_inplace:
            self._store.forget(self._frontend.refresh(lora))
        folders = self._frontend.resolve(lora, has_images=True).folders
        self._store.load(folders)
        self._remember(lora.lora_int_id, folders)

    def remove(self, lora_id: int) -> bool:
        """Returns whether the id was known. Running requests keep their adapter until they end."""
        folders = self._folders.pop(lora_id, None)
        if folders is None:
            return False
        self._pinned.pop(lora_id, None)
        if folders not in self._folders.values():
            self._store.forget(folders[-1])
        return True

    def pin(self, lora_id: int) -> None:
        if lora_id not in self._folders:
            raise InputError(f"No adapter has the id {lora_id}. Call add_lora first.")
        if lora_id not in self._pinned and len(self._pinned) == self._capacity:
            raise InputError(
                f"{self._capacity} adapters are pinned, which is max_cpu_loras. "
                "Remove one, or raise that."
            )
        folders = self._folders[lora_id]
        self._store.load(folders)
        self._pinned[lora_id] = self._store.claim(folders)

    def _remember(self, lora_id: int, folders: _Folders) -> None:
        self._folders.pop(lora_id, None)
        self._folders[lora_id] = folders
        if lora_id in self._pinned:
            self.pin(lora_id)  # The id may now stand for other files.
        unpinned = [known for known in self._folders if known not in self._pinned]
        for evicted in unpinned[: -self._capacity]:
            del self._folders[evicted]
