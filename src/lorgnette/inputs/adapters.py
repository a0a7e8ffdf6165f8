"""Which adapter folders a request gets."""

import errno
import logging
from pathlib import Path

from lorgnette.checkpoints import hub
from lorgnette.checkpoints.run_folder import choose_checkpoint
from lorgnette.core import checks
from lorgnette.core.engine_args import EngineArgs
from lorgnette.core.errors import InputError
from lorgnette.core.lora_request import LoRARequest
from lorgnette.lora.peft import CONFIG, HUB_FILES, HUB_FILES_LEFT_OUT
from lorgnette.models.family import Family

log = logging.getLogger(__name__)


class AdapterChooser:
    def __init__(self, family: Family, args: EngineArgs) -> None:
        self._args = args
        self._downloaded: dict[str, Path] = {}
        self._notices: dict[Path, str] = {}  # what was last logged of each trainer's folder

        # Some checkpoints ship an adapter beside their weights.
        self._shipped_folder: Path | None = None
        if family.checkpoint.read(CONFIG) and args.load_format != "dummy":
            weights_folder = family.checkpoint.fetch_weights()
            if family.ships_adapter:
                self._shipped_folder = weights_folder
            _log_adapter_beside_model(family, args)

        default_name = args.default_mm_loras.get("image")
        if default_name and family.placeholder is None:
            raise InputError(
                f"default_mm_loras would never apply, since {args.model} reads text only. "
                "Leave it out."
            )
        self._default_folder: Path | None = None
        if default_name is not None:
            self._default_folder = self.locate(default_name)

    def choose(self, request: LoRARequest | None, *, has_images: bool) -> tuple[Path, ...]:
        """Returns the adapters to apply, in order.

        The model's shipped adapter comes before any other, since people train on top of it.
        """
        if request is None and not has_images:
            return ()
        folders = []
        if self._shipped_folder is not None and self._args.use_shipped_lora:
            folders.append(self._shipped_folder)
        chosen = self._default_folder if request is None else self.locate(request.path)
        if chosen is not None and not any(chosen.samefile(folder) for folder in folders):
            folders.append(chosen)
        return tuple(folders)

    def locate(self, name: str, *, afresh: bool = False) -> Path:
        """Returns the folder of a path, or downloads a hub id.

        The hub is asked only once for each id, unless `afresh`. A trainer's output folder stands
        for the checkpoint that is its best or latest at this moment.
        """
        if not name:
            raise InputError("The adapter's path is empty. Name its folder or hub id.")
        if self._shipped_folder is not None and name == self._args.model:
            # This is at the model's revision, which may not be the latest.
            return self._shipped_folder
        if name in self._downloaded and not afresh:
            return self._downloaded[name]
        folder = self._locate_or_download(name)
        is_local = folder == Path(name).expanduser()
        if is_local:
            return self._choose_checkpoint(folder)
        self._downloaded[name] = folder
        return folder

    def _choose_checkpoint(self, run: Path) -> Path:
        folder, notice = choose_checkpoint(run, "adapter")
        # Every request comes here, so a choice is logged only when it changes.
        if notice is not None and notice != self._notices.get(run):
            self._notices[run] = notice
            log.info("%s", notice)
        return folder

    def _locate_or_download(self, name: str) -> Path:
        try:
            return hub.locate(
                name,
                files=HUB_FILES,
                left_out=HUB_FILES_LEFT_OUT,
                config=CONFIG,
                cache=self._args.download_dir,
                token=self._args.hf_token,
            )
        except OSError as error:
            if error.errno != errno.ENAMETOOLONG:
                raise
            raise InputError(
                f"The adapter's path {checks.show(name)} is too long. Name its folder or hub id."
            ) from None


def _log_adapter_beside_model(family: Family, args: EngineArgs) -> None:
    """No file says whether an adapter has been merged into the weights beside it."""
    name = family.checkpoint.name
    if not family.ships_adapter:
        log.warning(
            "%s holds an adapter's files beside the model. Using the model alone, as a merged one. "
            "If the adapter is not merged into it, name the same place as the adapter too.",
            name,
        )
    elif args.use_shipped_lora:
        log.info(
            "Applying the adapter that %s ships with to requests with images. "
            "If it is merged into the weights already, set use_shipped_lora=False.",
            name,
        )
