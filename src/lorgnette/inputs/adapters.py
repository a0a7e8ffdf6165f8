"""Which adapter folders a request gets."""

from functools import partial
from pathlib import Path

from lorgnette.checkpoints import hub
from lorgnette.core.errors import InputError
from lorgnette.core.lora_request import LoRARequest
from lorgnette.core.options import EngineArgs
from lorgnette.lora.peft import CONFIG, HUB_FILES, HUB_FILES_LEFT_OUT
from lorgnette.models.family import Family


class AdapterChooser:
    def __init__(self, family: Family, args: EngineArgs) -> None:
        self._locate = partial(
            hub.locate,
            files=HUB_FILES,
            left_out=HUB_FILES_LEFT_OUT,
            cache=args.download_dir,
            token=args.hf_token,
        )
        self._downloaded: dict[str, Path] = {}
        self._model, self._own = args.model, None
        if family.checkpoint.read(CONFIG) and args.load_format != "dummy":
            self._own = family.checkpoint.fetch_weights()
        self._shipped = (self._own,) if self._own and args.use_shipped_lora else ()
        default = args.default_mm_loras.get("image")
        if default and family.placeholder is None:
            raise InputError(
                f"default_mm_loras would never apply, since {args.model} reads text only. Leave it out."
            )
        self._default = (self.folder(default),) if default is not None else ()

    def choose(self, request: LoRARequest | None, *, has_images: bool) -> tuple[Path, ...]:
        """The model's own adapter lies under any other, since that is what people train on top of."""
        if request is None and not has_images:
            return ()
        chosen = self._default if request is None else (self.folder(request.path),)
        return (
            *self._shipped,
            *(folder for folder in chosen if not any(map(folder.samefile, self._shipped))),
        )

    def folder(self, name: str, *, afresh: bool = False) -> Path:
        if not name:
            raise InputError("The adapter's path is empty. Name its folder or hub id.")
        if self._own and name == self._model:
            return self._own  # at the model's revision
        if afresh or name not in self._downloaded:
            if (folder := self._locate(name)) == Path(name).expanduser():
                return folder
            self._downloaded[name] = folder
        return self._downloaded[name]
