"""Finds the PDFs and images among a job's inputs, which may be folders.

This uses `os.path.isdir` and `os.path.realpath`, because pathlib's methods raise for a link that
loops or a name that is too long. Such an input must fail alone, when it is opened.
"""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from lorgnette.core import checks
from lorgnette.documents import STATE_FOLDER
from lorgnette.documents.sources import file_types
from lorgnette.system.notices import printable

log = logging.getLogger(__name__)

_NAMED_LEFT_OUT = 5
_DOCUMENT_SUFFIX = re.compile(
    r"\.(pdf|png|jpe?g|jfif|jp2|jxl|tiff?|webp|avif|hei[cf]|gif|bmp|p[bgpn]m)", re.IGNORECASE
)
_PICTURE_THAT_WE_SAVED = re.compile(r"_pictures/page-\d+-[0-9a-f]{12}\.png$")
_ATTACHMENTS_THAT_WE_SAVED = re.compile(r"_attachments-[0-9a-f]{12}$")


@dataclass
class Inputs:
    # Each file to convert, in order, with the path that it takes under the output folder.
    output_paths: dict[Path, Path] = field(default_factory=dict)
    left_out: list[Path] = field(default_factory=list)  # the other files that the folders hold

    def log_left_out(self) -> None:
        if not self.left_out:
            return
        names = ", ".join(map(printable, self.left_out[:_NAMED_LEFT_OUT]))
        if len(self.left_out) > _NAMED_LEFT_OUT:
            names += ", ..."
        log.info("Left out, as neither PDFs nor images (%d): %s", len(self.left_out), names)


def input_paths(inputs: object) -> list[Path]:
    """Takes a caller's path, or several."""
    given = [inputs] if isinstance(inputs, str | os.PathLike) else checks.items("inputs", inputs)
    for path in given:
        if not isinstance(path, os.PathLike):
            checks.text("An input", path)
    return list(map(Path, given))


def find_inputs(given_paths: Sequence[Path]) -> Inputs:
    inputs = Inputs()
    for given in given_paths:
        documents = []
        if os.path.isdir(given):
            for path in _walk(given):
                if is_document(path):
                    documents.append(path)
                else:
                    inputs.left_out.append(path)
        if not documents:
            # This is a file, or else something that opening it will explain.
            inputs.output_paths[given] = Path(given.name)
            continue
        # Among several inputs, a folder's files go under its name, to keep two folders apart.
        prefix = Path(os.path.realpath(given)).name if len(given_paths) > 1 else ""
        for path in documents:
            inputs.output_paths[path] = prefix / path.relative_to(given)
    return inputs


def _walk(root: Path) -> Iterator[Path]:
    """Yields the files under a folder in order. Follows links, but enters each folder only once.

    A folder that cannot be listed is yielded itself, so that it is reported.
    """
    entered: set[str] = set()
    stack = [root]
    while stack:
        path = stack.pop()
        if not os.path.isdir(path):
            yield path
            continue
        real_path = os.path.realpath(path)
        if real_path in entered:
            continue
        entered.add(real_path)
        try:
            children = sorted(path.iterdir(), key=_natural_order, reverse=True)
        except OSError:
            yield path
            continue
        stack += [child for child in children if not _is_our_own(child)]


def _is_our_own(path: Path) -> bool:
    if path.name == STATE_FOLDER or _ATTACHMENTS_THAT_WE_SAVED.search(path.name):
        return True
    return _PICTURE_THAT_WE_SAVED.search(str(path)) is not None


def _natural_order(path: Path) -> tuple[str, str]:
    """Sorts "page 2" before "page 10"."""
    padded = re.sub(r"\d+", lambda number: number[0].zfill(20), path.name.casefold())
    return padded, path.name


def is_document(path: Path) -> bool:
    """What cannot be read counts as a document, so that it is reported rather than left out."""
    if path.name.startswith("._"):
        return False  # macOS keeps another file's attributes under such a name.
    if _DOCUMENT_SUFFIX.fullmatch(path.suffix):
        return True
    try:
        if not path.is_file():
            return path.is_dir()
        return file_types.starts_like_a_document(file_types.read_head(path))
    except OSError:
        return True
