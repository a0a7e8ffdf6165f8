"""An adapter's private copy, which can be put back after a cleaner of TMPDIR has removed it."""

import re
import shutil
import tempfile
from pathlib import Path
from typing import BinaryIO

from lorgnette.lora.peft import HUB_FILES
from lorgnette.process.scratch import ScratchFolder

_LONGEST_FOLDER_NAME = 64


class AdapterCopy:
    """Keeps each of its files open, because an open file's content outlives its name.

    The original could not serve instead, since a trainer may have overwritten it.
    """

    def __init__(self, name: str, scratch: ScratchFolder) -> None:
        self._scratch = scratch
        parent = Path(tempfile.mkdtemp(dir=scratch.ensure()))
        # The engine's messages call an adapter by its folder, so the copy is named after it.
        self.folder = parent / re.sub(r"[^\w-]", "_", name[:_LONGEST_FOLDER_NAME], flags=re.ASCII)
        self._open_files: dict[Path, BinaryIO] = {}

    def fill(self, original: Path) -> None:
        self.folder.mkdir()
        files = set(original.glob("*.safetensors"))
        for pattern in HUB_FILES:
            files.update(original.glob(pattern))
        for file in files:
            path = self.folder / file.name
            shutil.copyfile(file, path)
            self._open_files[path] = path.open("rb")

    def is_whole(self) -> bool:
        return all(path.exists() for path in self._open_files)

    def restore(self) -> None:
        """Writes the missing files again. Only one thread at a time may call this."""
        self._scratch.ensure()
        self.folder.mkdir(parents=True, exist_ok=True)
        # A file gets its name only when it is whole, since another request may be about to read it.
        unfinished = self.folder.parent / ".unfinished"
        for path, content in list(self._open_files.items()):
            if path.exists():
                continue
            content.seek(0)
            with unfinished.open("wb") as file:
                shutil.copyfileobj(content, file)
            unfinished.replace(path)
            self._open_files[path] = path.open("rb")
            content.close()

    def remove(self) -> None:
        for file in self._open_files.values():
            file.close()
        shutil.rmtree(self.folder.parent, ignore_errors=True)
