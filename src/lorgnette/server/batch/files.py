"""Opens a batch's input and output, each of which may be a file, a stream or a URL."""

import codecs
import errno
import logging
import os
import stat
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

from lorgnette.core.errors import InputError
from lorgnette.server.batch import transfer
from lorgnette.server.batch.options import BatchOptions

log = logging.getLogger(__name__)

_STANDARD_STREAM = "-"
_GZIP_MAGIC = b"\x1f\x8b"


@contextmanager
def open_input(options: BatchOptions) -> Iterator[IO[bytes]]:
    """Yields a file that can be read twice. A pipe or a URL is copied to a temporary one."""
    name = options.input_file
    with ExitStack() as stack:
        file: IO[bytes]
        if transfer.is_url(name):
            file = stack.enter_context(tempfile.TemporaryFile(dir=options.output_tmp_dir))
            transfer.download(name, file)
        else:
            file = (
                sys.stdin.buffer if name == _STANDARD_STREAM else stack.enter_context(_open(name))
            )
            _check_not_the_output(file, options.output_file)
            # Whatever came before may have read a part of stdin, which is then not ours.
            if not _is_regular(file) or file.tell():
                stream = file
                file = stack.enter_context(tempfile.TemporaryFile(dir=options.output_tmp_dir))
                transfer.copy_input(stream, file)
        _check_encoding(file, transfer.shown(name))
        yield file


def check_output(options: BatchOptions) -> None:
    """Finds a mistake before the model loads, without touching an earlier output."""
    folder = options.output_tmp_dir
    if folder is not None and not (Path(folder).is_dir() and os.access(folder, os.W_OK)):
        raise InputError(f"Cannot write in --output-tmp-dir {folder}. Name a folder that exists.")
    name = options.output_file
    if name == _STANDARD_STREAM or transfer.is_url(name):
        return
    path = Path(name)
    if path.is_dir():
        raise InputError(f"The output {name} is a folder. Name a file.")
    if not path.parent.is_dir():
        raise InputError(f"The folder of the output {name} does not exist. Create it.")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise InputError(f"The output {name} is not writable. Name another file.")


@contextmanager
def open_output(options: BatchOptions) -> Iterator[IO[bytes]]:
    name = options.output_file
    if name == _STANDARD_STREAM:
        yield sys.stdout.buffer
    elif transfer.is_url(name):
        with _uploaded(name, options.output_tmp_dir) as file:
            yield file
    else:
        try:
            with Path(name).open("wb") as file:
                yield file
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
            raise InputError(f"The disk of {name} is full. Make room, and run the rest.") from None


@contextmanager
def _uploaded(url: str, folder: str | None) -> Iterator[IO[bytes]]:
    """Only a whole batch is uploaded. Otherwise the results stay on disk, and stderr says where."""
    descriptor, path = tempfile.mkstemp(".jsonl", "lorgnette-results-", folder)
    try:
        with os.fdopen(descriptor, "w+b") as file:
            yield file
            transfer.upload(url, file)
    except BaseException:
        log.warning("The results were not uploaded. They are in %s.", path)
        raise
    Path(path).unlink(missing_ok=True)


def _open(name: str) -> IO[bytes]:
    try:
        return Path(name).open("rb")
    except OSError as error:
        raise InputError(
            f"Cannot read the input {name} ({error.strerror}). Name a file of requests."
        ) from None


def _is_regular(file: IO[bytes]) -> bool:
    return stat.S_ISREG(os.fstat(file.fileno()).st_mode)


def _check_not_the_output(file: IO[bytes], output: str) -> None:
    try:
        if output == _STANDARD_STREAM:
            output_stat = os.fstat(sys.stdout.fileno())
        else:
            output_stat = Path(output).stat()
    except OSError:
        return  # It is a URL, or a file that does not exist yet.
    if _is_regular(file) and os.path.samestat(os.fstat(file.fileno()), output_stat):
        raise InputError(
            "The input and the output are the same file, so the results would erase the requests. "
            "Name another output."
        )


def _check_encoding(file: IO[bytes], name: str) -> None:
    """In these two common forms, every line would fail."""
    file.seek(0)
    start = file.read(2)
    if start in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        raise InputError(f"The input {name} is in UTF-16. Save it as UTF-8.")
    if start == _GZIP_MAGIC:
        raise InputError(f"The input {name} is compressed. Pipe it through zcat, and pass -i -.")
