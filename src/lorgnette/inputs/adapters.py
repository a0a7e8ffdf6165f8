"""Which adapter folders a request gets."""

import errno
from pathlib import Path

from lorgnette.checkpoints import hub
from lorgnette.core import checks
from lorgnette.core.engine_args import EngineArgs
from lorgnette.core.errors import InputError
from lorgnette.core.lora_request import LoRARequest
from lorgnette.lora.peft import CONFIG, HUB_FILES, HUB_FILES_LEFT_OUT
from lorgnette.models.family import Family


class AdapterChooser:
    def __init__(self, family: Family, args: EngineArgs) -> None:
        self._args = args
        self._downloaded: dict[str, Path] = {}

        # Some checkpoints ship an adapter beside their weights.
        self._shipped_folder: Path | None = None
        if family.checkpoint.read(CONFIG) and args.load_format != "dummy":
            self._shipped_folder = family.checkpoint.fetch_weights()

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

        The hub is asked only once for each id, unless `afresh`.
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
        if not is_local:
            self._downloaded[name] = folder
        return folder

    def _locate_or_download(self, name: str) -> Path:
        try:
            return hub.locate(
                name,
                files=HUB_FILES,
                left_out=HUB_FILES_LEFT_OUT,
                cache=self._args.download_dir,
                token=self._args.hf_token,
            )
        except OSError as error:
            if error.errno != errno.ENAMETOOLONG:
                raise
            raise InputError(
                f"The adapter's path {checks.show(name)} is too long. Name its folder or hub id."
            ) from None
