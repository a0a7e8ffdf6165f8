"""Where a run keeps its state and its encoded images until the adapter is whole."""

import fcntl
import json
import logging
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from lorgnette.checkpoints.checkpoint import Json
from lorgnette.core import checks
from lorgnette.core.errors import InputError
from lorgnette.core.flags import flag_of
from lorgnette.system.files import write_errors, write_whole

log = logging.getLogger(__name__)

VERSION = 1
_SUFFIX = ".unfinished"
_LOCK = "lock"
_REMEDY = "Make room on the disk, and run the same command again. It goes on from where it was."


class RunIdentity(NamedTuple):
    digest: str  # of all that must be the same for a state to be resumed
    options: Json  # those that have a part in the digest, to say why a state cannot be


class WorkFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._state = path / "state.safetensors"

    def writing(self) -> AbstractContextManager[None]:
        """Explains a failed write."""
        return write_errors(self.path, _REMEDY)

    def has_images(self, key: str) -> bool:
        return self._images_file(key).is_file()

    def save_images(self, key: str, tensors: dict[str, Tensor]) -> None:
        with self.writing():
            write_whole(self._images_file(key), safetensors.torch.save(tensors))

    def warn_if_full_after(self, count: int, like: str) -> None:
        """For `count` more documents that are encoded like the one with that key."""
        needed = count * self._images_file(like).stat().st_size
        free = shutil.disk_usage(self.path).free
        if needed > free:
            log.warning(
                "The encoded documents will take about %.1f GB in %s, where %.1f GB are free.",
                needed / 1e9,
                self.path,
                free / 1e9,
            )

    def load_images(self, key: str) -> dict[str, Tensor]:
        with self._reading():
            return safetensors.torch.load_file(self._images_file(key))

    def save_state(self, run: RunIdentity, values: Json, tensors: dict[str, Tensor]) -> None:
        metadata = {
            "version": str(VERSION),
            "run": run.digest,
            "options": json.dumps(run.options),
            "values": json.dumps(values),
        }
        on_cpu = {name: tensor.detach().cpu() for name, tensor in tensors.items()}
        with self.writing():
            write_whole(self._state, safetensors.torch.save(on_cpu, metadata))

    def load_state(self, run: RunIdentity) -> tuple[Json, dict[str, Tensor]] | None:
        if not self._state.is_file():
            return None
        with self._reading():
            with safe_open(self._state, "pt") as file:
                metadata = file.metadata() or {}
            if metadata.get("version") != str(VERSION):
                raise InputError(
                    f"{self.path} is from a newer lorgnette. Upgrade, or remove that folder."
                )
            if metadata["run"] != run.digest:
                difference = _difference(json.loads(metadata.get("options", "{}")), run.options)
                raise InputError(
                    f"{self.path} holds an unfinished run with {difference}. "
                    f"Finish that run, or remove {self._state} to start anew."
                )
            return json.loads(metadata["values"]), safetensors.torch.load_file(self._state)

    def forget_state(self) -> None:
        self._state.unlink(missing_ok=True)

    def new_adapter_folder(self) -> Path:
        folder = self.path / "adapter"
        shutil.rmtree(folder, ignore_errors=True)  # A killed run may have left it.
        folder.mkdir()
        return folder

    def clear(self) -> None:
        """The lock stays until the end, since it marks the folder as ours."""
        for path in self.path.iterdir():
            if path.is_dir():
                shutil.rmtree(path)
            elif path.name != _LOCK:
                path.unlink()

    def _images_file(self, key: str) -> Path:
        return self.path / f"images-v{VERSION}-{key}.safetensors"

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (SafetensorError, OSError) as error:
            raise InputError(f"{self.path} is damaged ({error}). Remove that folder.") from None


@contextmanager
def open_work_folder(adapter: Path) -> Iterator[WorkFolder]:
    """It lies beside the adapter, and stays afterwards only if it holds something."""
    path = adapter.with_name(adapter.name + _SUFFIX)
    with ExitStack() as stack:
        with write_errors(path, "Make room on the disk, or choose another folder with -o."):
            path.mkdir(parents=True, exist_ok=True)
            if any(path.iterdir()) and not (path / _LOCK).exists():
                raise InputError(
                    f"Training needs the name {path}, but that folder holds other files. "
                    "Move it away, or choose another name with -o."
                )
            lock = stack.enter_context((path / _LOCK).open("w"))
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(
                    f"Another run is training {adapter}. Wait for it, or choose another with -o."
                ) from None
        stack.callback(_remove_if_empty, path)
        yield WorkFolder(path)


def _difference(saved: Json, options: Json) -> str:
    """Says how the saved run's options were given, where they differ from this run's."""
    changed = [
        _as_given(name, value) for name, value in saved.items() if options.get(name) != value
    ]
    return " and ".join(changed) or "other rows, or other files of the model"


def _as_given(name: str, value: object) -> str:
    if value is None:
        return f"no {flag_of(name)}"
    words = " ".join(value) if isinstance(value, list) else checks.show(value)
    return f"{flag_of(name)} {words}"


def _remove_if_empty(path: Path) -> None:
    if [each.name for each in path.iterdir()] == [_LOCK]:
        shutil.rmtree(path)
