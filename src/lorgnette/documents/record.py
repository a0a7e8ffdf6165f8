"""What a job has finished, kept in its output folder so that a rerun can go on from there."""

import fcntl
import json
import re
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

from lorgnette.core.errors import InputError
from lorgnette.documents import STATE_FOLDER
from lorgnette.documents.transcript import ScoredNumber, Transcript

# Version 2 added `Transcript.numbers`. A release that reads version 1 fails on a field that it does
# not know, and the higher version makes it ask for an upgrade instead.
VERSION = 2
_SCHEMA = f"""
BEGIN;
CREATE TABLE pages (
    key TEXT, number INTEGER, failed INTEGER, transcript TEXT, PRIMARY KEY (key, number)
);
CREATE TABLE outputs (
    path BLOB, digest TEXT, source BLOB, source_digest TEXT, UNIQUE (path, digest, source)
);
CREATE INDEX outputs_by_source ON outputs (source);
PRAGMA user_version = {VERSION};
COMMIT;
"""
# The first release quoted the text layer in this problem, and those words may be hidden ones.
_QUOTE_OF_TEXT_LAYER = re.compile(r"(?<=of the PDF's own text), such as .*", re.DOTALL)

_LOCK_SECONDS = 30  # for which a write waits while another program reads the record
# By sqlite's primary result code, which is the lowest byte of the extended one.
_REMEDIES = {
    sqlite3.SQLITE_FULL: "Make room on the disk, and run it again.",
    sqlite3.SQLITE_BUSY: (
        "Close the program that has it open, and run it again. "
        "If none has, choose an output folder on a local disk."
    ),
    sqlite3.SQLITE_READONLY: f"Check the permissions of {STATE_FOLDER} in the output folder.",
    sqlite3.SQLITE_CANTOPEN: f"Check the permissions of {STATE_FOLDER} in the output folder.",
    sqlite3.SQLITE_IOERR: (
        "Make room on the disk or within your quota, or choose an output folder on a local disk."
    ),
}


class Origin(NamedTuple):
    """The input that an output file was written for."""

    path: bytes
    digest: str  # of its content; empty if it could not be read


class Record:
    """A page's key joins the job's fingerprint and the digest of the page's file.

    Paths are relative to the output folder, so that it can be moved together with the inputs.
    """

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def has_page(self, key: str, number: int) -> bool:
        return bool(self._run("SELECT 1 FROM pages WHERE key = ? AND number = ?", key, number))

    def get_page(self, key: str, number: int) -> Transcript | None:
        rows = self._run("SELECT transcript FROM pages WHERE key = ? AND number = ?", key, number)
        if not rows:
            return None
        stored = Transcript(**json.loads(rows[0][0]))
        # JSON has turned the tuples into lists.
        return replace(
            stored,
            problems=tuple(_QUOTE_OF_TEXT_LAYER.sub("", problem) for problem in stored.problems),
            fields=tuple((name, value) for name, value in stored.fields),
            numbers=tuple(ScoredNumber(*number) for number in stored.numbers),
        )

    def put_page(self, key: str, number: int, transcript: Transcript) -> None:
        stored = json.dumps(asdict(transcript))
        self._run("REPLACE INTO pages VALUES (?, ?, ?, ?)", key, number, transcript.failed, stored)

    def outputs_of(self, source: bytes) -> list[bytes]:
        """The files that were written for an input, the latest first."""
        rows = self._run("SELECT path FROM outputs WHERE source = ? ORDER BY rowid DESC", source)
        return [path for (path,) in rows]

    def origins_of(self, path: bytes, digest: str) -> list[Origin]:
        """The inputs for which we wrote this file with this content. An edited file has none."""
        query = "SELECT source, source_digest FROM outputs WHERE path = ? AND digest = ?"
        return [Origin(*row) for row in self._run(query, path, digest)]

    def put_output(self, path: bytes, digest: str, origin: Origin) -> None:
        """The row of the file's old content stays, so the file is ours whichever one it holds."""
        self._run("REPLACE INTO outputs VALUES (?, ?, ?, ?)", path, digest, *origin)

    def _run(self, query: str, *values: object) -> list[Any]:
        with _explaining_errors():
            return self._database.execute(query, values).fetchall()


def unfinished_folder(output_folder: Path, output_name: str = "") -> Path:
    """Where files are written before they get their final names."""
    return _state_folder(output_folder, output_name) / "unfinished"


def _state_folder(output_folder: Path, output_name: str) -> Path:
    """A job that writes just one file has a folder under its name, so that others can run too."""
    if output_name:
        return output_folder / STATE_FOLDER / "files" / output_name
    return output_folder / STATE_FOLDER


@contextmanager
def open_record(output_folder: Path | None, output_name: str = "") -> Iterator[Record]:
    """Without a folder the record is temporary, and only holds pages until their turn comes."""
    with ExitStack() as stack:
        path = ""  # This asks sqlite for a temporary file.
        if output_folder is not None:
            stack.enter_context(_locked(output_folder, output_name))
            path = str(_state_folder(output_folder, output_name) / "record.sqlite")
        with _explaining_errors():
            # A caller may take the pages of one conversion from different threads in turn.
            database = sqlite3.connect(
                path, _LOCK_SECONDS, isolation_level=None, check_same_thread=False
            )
            stack.enter_context(closing(database))
            (version,) = database.execute("PRAGMA user_version").fetchone()
            if version > VERSION:
                raise InputError(
                    f"{path} has version {version}, from a newer lorgnette. "
                    "Upgrade, or choose another output folder."
                )
            if version == 0:
                database.executescript(_SCHEMA)
            elif version < VERSION:  # Its tables are the same, and its pages are valid as they are.
                database.execute(f"PRAGMA user_version = {VERSION}")
            database.execute("DELETE FROM pages WHERE failed")  # This run tries them again.
        yield Record(database)


@contextmanager
def _locked(folder: Path, output_name: str) -> Iterator[None]:
    """Keeps other jobs away from the output, and provides an empty `unfinished_folder`."""
    state = _state_folder(folder, output_name)
    unfinished = unfinished_folder(folder, output_name)
    with ExitStack() as stack:
        try:
            state.mkdir(parents=True, exist_ok=True)
            lock = stack.enter_context((state / "lock").open("w"))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(unfinished, ignore_errors=True)  # A killed run may have left it.
            unfinished.mkdir()
        except BlockingIOError:
            if output_name:
                raise InputError(
                    f"Another job is writing {folder / output_name}. "
                    "Wait for it, or choose another output file."
                ) from None
            raise InputError(
                f"Another conversion is writing to {folder}. "
                "Wait for it, or choose another output folder."
            ) from None
        except OSError as error:
            raise InputError(
                f"Cannot write to the folder {folder} ({error.strerror}). Choose another with -o."
            ) from None
        stack.callback(shutil.rmtree, unfinished, ignore_errors=True)
        yield


@contextmanager
def _explaining_errors() -> Iterator[None]:
    try:
        yield
    except sqlite3.DatabaseError as error:
        remedy = _REMEDIES.get(getattr(error, "sqlite_errorcode", 0) & 0xFF)
        if remedy is not None:
            raise InputError(f"Cannot write the job's record ({error}). {remedy}") from None
        raise InputError(
            f"The job's record is damaged ({error}). Remove {STATE_FOLDER} from the output folder."
        ) from None
