"""Which checkpoint to load from a trainer's output folder, which holds checkpoint-N folders."""

import logging
import re
from functools import lru_cache
from pathlib import Path, PureWindowsPath
from typing import Literal, NamedTuple

from safetensors import SafetensorError, safe_open

from lorgnette.checkpoints.checkpoint import read_json
from lorgnette.checkpoints.hub_files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    MODEL_CONFIG,
    MODEL_WEIGHTS,
    SHARD_INDEX,
    is_setting,
)
from lorgnette.checkpoints.tensors import weight_files
from lorgnette.core.errors import CheckpointError

log = logging.getLogger(__name__)

Kind = Literal["model", "adapter"]

_CHECKPOINT = re.compile(r"checkpoint-([0-9]+)")
_NAMED_RUNS = 5
# transformers' Trainer writes this file after all others of a checkpoint.
_TRAINER_STATE = "trainer_state.json"
_CONFIG: dict[Kind, str] = {"model": MODEL_CONFIG, "adapter": ADAPTER_CONFIG}
# Pickles are never read. They count here so that a result that was saved as one is refused, and
# not passed over for an earlier checkpoint.
WEIGHT_FILES: dict[Kind, tuple[str, ...]] = {
    "model": (MODEL_WEIGHTS, SHARD_INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json"),
    "adapter": (ADAPTER_WEIGHTS, "adapter_model.bin"),
}


class Choice(NamedTuple):
    folder: Path
    notice: str | None  # for the log; None if there was nothing to choose from


def choose_checkpoint(run: Path, kind: Kind) -> Choice:
    """Prefers the result at the folder's top, then the best checkpoint, then the latest.

    A folder without checkpoints is returned as it is.
    """
    choice = _choose(run, kind)
    if kind == "adapter":
        # An adapter loads without its settings, so no error would tell of their loss.
        advice = settings_one_level_up(choice.folder)
        if advice is not None:
            _warn_once(f"Adapter {choice.folder}: {advice}")
    return choice


def settings_one_level_up(checkpoint: Path) -> str | None:
    """Names the settings that a checkpoint-N lacks and its run folder has, with the remedy.

    Training scripts often save the processor there, before the first checkpoint exists.
    """
    if not _CHECKPOINT.fullmatch(checkpoint.name):
        return None
    names = sorted(path.name for path in checkpoint.parent.glob("*") if is_setting(path.name))
    unread = [name for name in names if not (checkpoint / name).exists()]
    if not unread:
        return None
    return (
        f"The run folder, one level up, has settings that are not read there: {', '.join(unread)}. "
        f"If it was trained with them, copy them into {checkpoint.name}."
    )


@lru_cache(maxsize=256)
def _warn_once(message: str) -> None:
    """An adapter's checkpoint is chosen again for every request."""
    log.warning("%s", message)


def _choose(run: Path, kind: Kind) -> Choice:
    checkpoints = _checkpoints(run)
    if not checkpoints:
        _refuse_folder_of_runs(run, kind)
        return Choice(run, None)
    # Some trainers write the config at the top when they start, so it alone is no result.
    if (run / _CONFIG[kind]).is_file() and _has_weights(run, kind):
        return Choice(run, f"Using the {kind} at the top of {run}, and none of its checkpoints.")

    # A training loop of one's own may write no state at all, and is then not expected to.
    needs_state = any((checkpoint / _TRAINER_STATE).exists() for checkpoint in checkpoints)
    passed_over: list[str] = []
    for checkpoint in checkpoints:
        flaw = _flaw(checkpoint, kind, needs_state)
        if flaw is None:
            chosen, reason = _best_or_latest(checkpoint, checkpoints, kind)
            notice = " ".join([f"Using {chosen}, {reason}.", *passed_over])
            return Choice(chosen, notice)
        passed_over.append(f"{checkpoint.name} {flaw}.")

    remedy = "Wait until the trainer has saved one, or name another folder."
    if kind == "model" and (checkpoints[0] / ADAPTER_CONFIG).is_file():
        remedy = "It holds adapters: name their base model, and pass it as lora_request or --lora."
    raise CheckpointError(f"{run} has no whole checkpoint: {passed_over[0]} {remedy}")


def _refuse_folder_of_runs(folder: Path, kind: Kind) -> None:
    """ms-swift gives each run a folder of its own inside the output folder."""
    # An adapter that is named as the model gets an error of its own.
    if (folder / _CONFIG[kind]).is_file() or (folder / ADAPTER_CONFIG).is_file():
        return
    runs = {path.parent for path in folder.glob(f"*/{_CONFIG[kind]}")}
    for path in folder.glob("*/checkpoint-*"):
        if _CHECKPOINT.fullmatch(path.name):
            runs.add(path.parent)
    if not runs:
        return
    # By length first, so that v10 comes after v9.
    names = sorted(map(str, runs), key=lambda name: (len(name), name))
    raise CheckpointError(
        f"{folder} has no {_CONFIG[kind]}. Name one of the runs in it: "
        f"{', '.join(names[-_NAMED_RUNS:])}."
    )


def _checkpoints(run: Path) -> list[Path]:
    """Returns a run's checkpoints, the latest first."""
    steps = {}
    for path in run.glob("checkpoint-*"):
        match = _CHECKPOINT.fullmatch(path.name)
        if match and path.is_dir():
            steps[path] = int(match[1])
    return sorted(steps, key=steps.__getitem__, reverse=True)


def _best_or_latest(latest: Path, checkpoints: list[Path], kind: Kind) -> tuple[Path, str]:
    """Returns the checkpoint to use, and the reason."""
    best_name = _best_name(latest)
    if best_name is None:
        return latest, "the latest whole checkpoint"
    best = latest.with_name(best_name)
    if best not in checkpoints:
        return latest, f"the latest whole checkpoint, since the best one, {best_name}, is gone"
    flaw = _flaw(best, kind, needs_state=False)
    if flaw is not None:
        return latest, f"the latest whole checkpoint, since the best one, {best_name}, {flaw}"
    return best, f"which {_TRAINER_STATE} names as the best checkpoint"


def _has_weights(folder: Path, kind: Kind) -> bool:
    return any((folder / name).is_file() for name in WEIGHT_FILES[kind])


def _flaw(checkpoint: Path, kind: Kind, needs_state: bool) -> str | None:
    """Says what keeps a checkpoint from loading, as when it is still being written."""
    if not (checkpoint / _CONFIG[kind]).is_file():
        return f"has no {_CONFIG[kind]}"
    if not _has_weights(checkpoint, kind):
        return "has no weights"
    if needs_state and not (checkpoint / _TRAINER_STATE).is_file():
        return f"has no {_TRAINER_STATE}, so it may be half written"
    try:
        read_json(checkpoint / _CONFIG[kind])
        _best_name(checkpoint)
        files = list(checkpoint.glob("*.safetensors"))
        if kind == "model" and files:
            files = weight_files(checkpoint)
        for file in files:
            safe_open(file, "pt")  # This compares the file's size with its header.
    except (CheckpointError, SafetensorError, OSError):
        return "has a file that is missing or cut short"
    return None


def _best_name(checkpoint: Path) -> str | None:
    """Returns the name of the best checkpoint so far, if the trainer was comparing them."""
    path = checkpoint / _TRAINER_STATE
    if not path.is_file():
        return None
    stat = path.stat()
    return _read_best_name(path.absolute(), stat.st_size, stat.st_mtime_ns)


@lru_cache(maxsize=64)
def _read_best_name(path: Path, size: int, modified: int) -> str | None:
    """The state holds a run's whole log, which is too long to parse for each request.

    `size` and `modified` are only there to have a changed file read again.
    """
    best = read_json(path).get("best_model_checkpoint")
    if not isinstance(best, str):
        return None
    # The path is the one on the trainer's machine. Windows' paths allow both separators.
    return PureWindowsPath(best).name or None
