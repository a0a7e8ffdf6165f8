"""Which adapter folders a request gets."""

from functools import partial
from pathlib import Path

from lorgnette.checkpoints import hub
from lorgnette.core.errors import InputError
from lorgnette.core.lora_request import LoRARequest
from lorgnette.core.options import EngineArgs
from lorgnette.lora.peft import HUB_FILES
from lorgnette.models.family import Family


class AdapterChooser:
    def __init__(self, family: Family, args: EngineArgs) -> None:
        self._locate = partial(hub.locate, files=HUB_FILES, cache=args.download_dir, token=args.hf_token)
        self._downloaded: dict[str, Path] = {}
        default = args.default_mm_loras.get("image")
        if default and family.placeholder is None:
            raise InputError(f"default_mm_loras would never apply, since {args.model} reads text only. Leave it out.")
        self._default = (self.folder(default),) if default is not None else ()

    def choose(self, request: LoRARequest | None, *, has_images: bool) -> tuple[Path, ...]:
        if request is None:
            return self._default if has_images else ()
        return (self.folder(request.path),)

    def folder(self, name: str, *, afresh: bool = False) -> Path:
        if not name:
            raise InputError("The adapter's path is empty. Name its folder or hub id.")
        if afresh or name not in self._downloaded:
            if (folder := self._locate(name)) == Path(name).expanduser():
                return folder
            self._downloaded[name] = folder
        return self._downloaded[name]
