"""Writes the output folder. Each file appears whole or not at all, whenever the machine stops."""

import hashlib
import io
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from PIL.Image import Image

from lorgnette.core.hashing import file_digest
from lorgnette.documents.output.names import OutputNames
from lorgnette.documents.record import Record, unfinished_folder
from lorgnette.documents.sources.source import Source
from lorgnette.system.files import move_into_place, write_errors

_PICTURE_HASH_DIGITS = 12


class OutputFolder:
    def __init__(
        self, root: Path, record: Record, output_paths: Mapping[Path, Path], suffix: str
    ) -> None:
        self.root = root
        self.record = record
        self.names = OutputNames(root, record, output_paths, suffix)

    @contextmanager
    def open(self, source: Source) -> Iterator["OutputFile"]:
        """One file can be open at a time. Unless it is committed, nothing changes."""
        with _explaining_errors(self.root):
            target = self.names.claim(source)
            stream = (unfinished_folder(self.root) / "text").open("wb", buffering=0)
        with stream:
            yield OutputFile(self, source, target, stream)


class OutputFile:
    def __init__(
        self, folder: OutputFolder, source: Source, target: Path, stream: io.FileIO
    ) -> None:
        self.target = target
        self._folder = folder
        self._source = source
        self._stream = stream

    def write(self, content: bytes) -> None:
        with _explaining_errors(self.target):
            while content:
                written = self._stream.write(content)
                content = content[written:]

    def save_picture(self, page_number: int, picture: Image) -> str:
        """Returns its path from this file. It is named by its content, so it replaces nothing."""
        encoded = io.BytesIO()
        picture.save(encoded, "PNG")
        digest = hashlib.sha256(encoded.getvalue()).hexdigest()[:_PICTURE_HASH_DIGITS]
        relative_path = f"{self.target.stem}_pictures/page-{page_number}-{digest}.png"
        save_new(self._folder.root, self.target.parent / relative_path, encoded.getvalue())
        return relative_path

    def commit(self) -> None:
        """Gives the file its final name."""
        names = self._folder.names
        temporary = Path(self._stream.name)
        with _explaining_errors(self.target):
            # The user may have edited or created a file of that name while the pages were read.
            if not names.is_free(self.target, self._source):
                self.target = names.claim(self._source)
            digest = file_digest(temporary)
            # The record comes first, so that the file is known as ours even after a crash.
            origin = names.origin(self._source)
            self._folder.record.put_output(names.in_record(self.target), digest, origin)
            if not self.target.exists() or file_digest(self.target) != digest:
                move_into_place(temporary, self.target)


def save_new(root: Path, path: Path, content: bytes) -> None:
    """Writes a file under the output folder, unless there is one of that name."""
    with _explaining_errors(path):
        if not path.exists():
            temporary = unfinished_folder(root) / "file"
            temporary.write_bytes(content)
            move_into_place(temporary, path)


def _explaining_errors(target: Path) -> AbstractContextManager[None]:
    return write_errors(target, "Make room, or choose another output folder.")
