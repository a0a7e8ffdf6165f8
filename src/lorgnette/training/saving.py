"""Writes the adapter's folder, which appears whole or not at all."""

import errno
import json
import shutil
from pathlib import Path

from safetensors import SafetensorError

from lorgnette.checkpoints import hub
from lorgnette.checkpoints.checkpoint import Checkpoint, Json, read_json
from lorgnette.core.errors import InputError
from lorgnette.extraction.task import TASK_FILE, Task, task_files
from lorgnette.lora.peft import SETTINGS_FILES
from lorgnette.system.files import move_into_place
from lorgnette.training.model import AdaptedModel
from lorgnette.training.work_folder import WorkFolder

_NOT_OF_THE_PROCESSOR = ("generation_config.json",)


def check_target(target: Path) -> None:
    """Refuses, before any work, a place where the finished folder could not be put."""
    if target.is_mount() or target == Path.cwd():
        raise InputError(f"{target} cannot be replaced by the adapter. Name a new folder in it.")
    if not target.exists() or (target / TASK_FILE).is_file():
        return  # `is_finished` looks at an adapter of ours, once the run is known.
    if not target.is_dir() or any(target.iterdir()):
        raise _taken(target)


def is_finished(target: Path, run: str, minutes: float | None) -> bool:
    """Whether this very run has written the adapter. Another run's adapter is refused."""
    if not (target / TASK_FILE).is_file():
        return False
    training = read_json(target / TASK_FILE).get("training")
    if not isinstance(training, dict):
        raise _taken(target)
    if training.get("run") != run or training.get("minutes") != minutes:
        raise _taken(target)
    return True


def save_adapter(
    target: Path,
    work: WorkFolder,
    model: AdaptedModel,
    checkpoint: Checkpoint,
    revision: str | None,
    task: Task,
    training: Json,
) -> None:
    """`checkpoint` has the adapter's image settings."""
    base_name = checkpoint.name
    if hub.is_folder(base_name):
        base_name = str(checkpoint.folder.resolve())  # The adapter may be used from anywhere.
    with work.writing():
        folder = work.new_adapter_folder()
        try:
            model.save(folder, base_name, revision)
        except SafetensorError as error:
            raise OSError(errno.EIO, str(error)) from error
        _save_processor(checkpoint, folder)
        for name, content in task_files(task, training).items():
            (folder / name).write_bytes(content)
        if target.exists() and any(target.iterdir()):
            raise _taken(target)
        move_into_place(folder, target)


def _save_processor(checkpoint: Checkpoint, folder: Path) -> None:
    """Copies the model's own files, since some of transformers' processors need torchvision."""
    for name in SETTINGS_FILES:
        if name not in _NOT_OF_THE_PROCESSOR and (checkpoint.folder / name).is_file():
            shutil.copyfile(checkpoint.folder / name, folder / name)
    changes = checkpoint.changes.image_processor
    if not changes:
        return
    # Either file may hold the image processor's settings, and some checkpoints have them in both.
    processor = read_json(folder / "processor_config.json")
    if processor.get("image_processor"):
        processor["image_processor"] |= changes
        _write_json(folder / "processor_config.json", processor)
    images = read_json(folder / "preprocessor_config.json")
    if images:
        _write_json(folder / "preprocessor_config.json", images | changes)


def _write_json(path: Path, content: Json) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def _taken(target: Path) -> InputError:
    return InputError(f"{target} exists already. Move it away, or choose another name with -o.")
