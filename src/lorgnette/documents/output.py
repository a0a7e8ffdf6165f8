"""Converted files: their text, their names, and writing them whole or not at all."""

import os
import secrets
import tempfile
from collections import Counter
from collections.abc import Sequence
from itertools import chain, count
from pathlib import Path

from lorgnette.core.errors import InputError
from lorgnette.documents.job import Page
from lorgnette.documents.sources import Source


def compose(source: Source, pages: Sequence[Page]) -> bytes:
    """The file's text, with a comment at each place where something is missing."""
    parts = []
    for page in pages:
        parts += [page.text, *(_mark(f"page {page.number}: {problem}") for problem in page.problems)]
    if source.problem:
        parts.append(_mark(f"{source.path.name}: {source.problem}"))
    # A file's name may hold bytes that are not text.
    return ("\n\n".join(filter(None, parts)) + "\n").encode("utf-8", "replace")


def _mark(problem: str) -> str:
    return f"<!-- lorgnette: {problem.replace('-->', '-- >')} -->"


def prepare_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"Cannot write to the folder {folder} ({error.strerror}). Choose another with -o.") from None


def name_outputs(inputs: Sequence[Path], folder: Path, suffix: str) -> list[Path]:
    """x.md where that is unambiguous, else x.pdf.md, then x.pdf-2.md. Case is ignored, as some disks ignore it."""

    def key(path: Path) -> str:
        return os.path.realpath(path).casefold()

    stems = Counter(path.stem.casefold() for path in inputs)
    taken = {key(path) for path in inputs}
    outputs = []
    for path in inputs:
        short = [path.stem] if stems[path.stem.casefold()] == 1 else []
        names = chain(short, [path.name], (f"{path.name}-{n}" for n in count(2)))
        output = next(target for name in names if key(target := folder / f"{name}.{suffix}") not in taken)
        taken.add(key(output))
        outputs.append(output)
    return outputs


def write_whole(path: Path, content: bytes) -> None:
    """`path` holds its old content or all of the new, whenever the process or the machine stops."""
    temporary = path.with_name(f".lorgnette-{secrets.token_hex(8)}.tmp")  # mkstemp would make it private
    try:
        with temporary.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
