"""The one file that an extraction writes. It appears whole or not at all."""

import os
from pathlib import Path

from lorgnette.core.errors import InputError
from lorgnette.core.hashing import file_digest
from lorgnette.documents.record import Origin, Record
from lorgnette.system.files import move_into_place, write_errors

_REMEDY = "Make room, or choose another output file. The answers so far are kept."


class OutputFile:
    def __init__(self, target: Path, record: Record, unfinished_folder: Path) -> None:
        self._target = target
        self._record = record
        self._temporary = unfinished_folder / "fields"
        self._refuse_to_replace_anothers()

    def write(self, content: bytes) -> None:
        with write_errors(self._target, _REMEDY), self._temporary.open("ab") as file:
            file.write(content)

    def commit(self) -> None:
        self._refuse_to_replace_anothers()
        with write_errors(self._target, _REMEDY):
            # The record comes first, so that the file is known as ours even after a crash.
            self._record.put_output(self._name, file_digest(self._temporary), Origin(b"", ""))
            move_into_place(self._temporary, self._target)

    @property
    def _name(self) -> bytes:
        return os.fsencode(self._target.name)

    def _refuse_to_replace_anothers(self) -> None:
        """People correct such a file in a spreadsheet, and a second run must not undo that."""
        if not self._target.exists() or self._target.stat().st_size == 0:
            return
        if not self._record.origins_of(self._name, file_digest(self._target)):
            raise InputError(
                f"{self._target} has been edited, or was not written by `lorgnette extract`. "
                "Move it away, or choose another output file."
            )
