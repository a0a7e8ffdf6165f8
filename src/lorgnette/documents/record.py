"""What a job has finished, kept in its output folder so that a rerun can go on from there."""

import fcntl
import json
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lorgnette.core.errors import InputError
from lorgnette.documents.sources import STATE
from lorgnette.documents.transcript import Transcript

VERSION = 1
_SCHEMA = f"""
BEGIN;
CREATE TABLE pages (key TEXT, number INTEGER, failed INTEGER, transcript TEXT, PRIMARY KEY (key, number));
CREATE TABLE outputs (path BLOB, digest TEXT, source BLOB, source_digest TEXT, UNIQUE (path, digest, source));
CREATE INDEX outputs_by_source ON outputs (source);
PRAGMA user_version = {VERSION};
COMMIT;
"""


class Record:
    """A page's key names its file's content and all that decides the answer. Paths are relative to the folder."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def has(self, key: str, number: int) -> bool:
        return bool(self._run("SELECT 1 FROM pages WHERE key = ? AND number = ?", key, number))

    def get(self, key: str, number: int) -> Transcript:
        ((stored,),) = self._run(
            "SELECT transcript FROM pages WHERE key = ? AND number = ?", key, number
        )
        return Transcript(**json.loads(stored))

    def put(self, key: str, number: int, transcript: Transcript) -> None:
        self._run(
            "REPLACE INTO pages VALUES (?, ?, ?, ?)",
            key,
            number,
            transcript.failed,
            json.dumps(asdict(transcript)),
        )

    def outputs_of(self, source: bytes) -> list[bytes]:
        """The latest first."""
        return [
            path
            for (path,) in self._run(
                "SELECT path FROM outputs WHERE source = ? ORDER BY rowid DESC", source
            )
        ]

    def wrote(self, path: bytes, digest: str, source: bytes, source_digest: str) -> bool:
        query = "SELECT 1 FROM outputs WHERE path = ? AND digest = ? AND (source = ? OR source_digest = NULLIF(?, ''))"
        return bool(self._run(query, path, digest, source, source_digest))

    def will_write(self, path: bytes, digest: str, source: bytes, source_digest: str) -> None:
        """Before the rename, and beside the old digest, so that the file is known as ours whenever the job stops."""
        self._run("REPLACE INTO outputs VALUES (?, ?, ?, ?)", path, digest, source, source_digest)

    def _run(self, query: str, *values: Any) -> list[Any]:
        with _explained():
            return self._database.execute(query, values).fetchall()


@contextmanager
def open_record(folder: Path | None) -> Iterator[Record]:
    """Without a folder it is temporary, and only holds the pages that finish before their turn."""
    with ExitStack() as stack:
        if folder:
            _lock(folder, stack)
        with _explained():
            path = folder / STATE / "record.sqlite" if folder else ""
            database = stack.enter_context(
                closing(sqlite3.connect(path, isolation_level=None, check_same_thread=False))
            )
            if (version := database.execute("PRAGMA user_version").fetchone()[0]) > VERSION:
                raise InputError(
                    f"{path} has version {version}, from a newer lorgnette. Upgrade, or choose another -o."
                )
            if not version:
                database.executescript(_SCHEMA)
            database.execute("DELETE FROM pages WHERE failed")
        yield Record(database)


def _lock(folder: Path, stack: ExitStack) -> None:
    try:
        (folder / STATE).mkdir(parents=True, exist_ok=True)
        fcntl.flock(
            stack.enter_context((folder / STATE / "lock").open("w")), fcntl.LOCK_EX | fcntl.LOCK_NB
        )
        shutil.rmtree(
            unfinished := folder / STATE / "unfinished", ignore_errors=True
        )  # a killed run's
        unfinished.mkdir()
    except BlockingIOError:
        raise InputError(
            f"Another conversion is writing to {folder}. Wait for it, or choose another -o."
        ) from None
    except OSError as error:
        raise InputError(
            f"Cannot write to the folder {folder} ({error.strerror}). Choose another with -o."
        ) from None
    stack.callback(shutil.rmtree, unfinished, ignore_errors=True)


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        raise InputError(
            f"Cannot write the job's record ({error}). Make room on the disk, and run it again."
        ) from None
    except sqlite3.DatabaseError as error:
        raise InputError(
            f"The job's record is damaged ({error}). Remove {STATE} from the output folder."
        ) from None
