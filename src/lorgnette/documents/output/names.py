"""Chooses each input's file in the output folder, so that nothing of the user's is overwritten."""

import logging
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from lorgnette.core.hashing import file_digest
from lorgnette.documents.record import Origin, Record
from lorgnette.documents.sources.source import Source
from lorgnette.system.notices import printable

log = logging.getLogger(__name__)

_LONGEST_NAME = 230  # bytes, which leaves room for a suffix within a file system's 255


@dataclass
class _NumberedNames:
    """How far the names x.pdf-2, x.pdf-3 and so on have been handed out.

    Each is looked at only once, or a thousand inputs of one name would take quadratic time.
    """

    next_number: int = 2
    # Files of ours that were passed over, by their input's digest. That input may have been moved,
    # and may still come.
    passed_over: dict[str, list[Path]] = field(default_factory=lambda: defaultdict(list))


class OutputNames:
    """Case is ignored in names, since some disks ignore it."""

    def __init__(
        self, root: Path, record: Record, output_paths: Mapping[Path, Path], suffix: str
    ) -> None:
        """`output_paths` has, for each input, its own name and folder under `root`."""
        self._root = root
        self._record = record
        self._output_paths = output_paths
        self._suffix = suffix
        self._stem_counts = Counter(map(_stem_key, output_paths.values()))
        self._taken = set(map(_identity, output_paths))  # The inputs may lie in the folder too.
        self._numbered: dict[str, _NumberedNames] = defaultdict(_NumberedNames)

    def claim(self, source: Source) -> Path:
        """Returns the first name that is free for this input, and keeps it from all others."""
        first_refused = None
        for target in self._candidates(source):
            if _identity(target) in self._taken:
                continue
            if self.is_free(target, source):
                break
            first_refused = first_refused or target
        if first_refused and not target.exists():
            message = f"{first_refused} is another file's, or was edited"
            log.warning("%s", printable(f"{message}, so {source.path} goes to {target}."))
        self._taken.add(_identity(target))
        return target

    def is_free(self, target: Path, source: Source) -> bool:
        """A name is free if there is no such file, or we wrote the file for this same input."""
        if not os.path.lexists(target):
            return True
        ours = self.origin(source)
        for origin in self._origins_of(target):
            if origin.path == ours.path or (ours.digest and origin.digest == ours.digest):
                return True
        return False

    def origin(self, source: Source) -> Origin:
        relative = os.path.relpath(os.path.realpath(source.path), os.path.realpath(self._root))
        return Origin(os.fsencode(relative), source.digest)

    def in_record(self, target: Path) -> bytes:
        return os.fsencode(target.relative_to(self._root))

    def _candidates(self, source: Source) -> Iterator[Path]:
        """Its file of last time; x.md if that is unambiguous; x.pdf.md; x.pdf-2.md; and so on."""
        for earlier in self._record.outputs_of(self.origin(source).path):
            target = self._root / os.fsdecode(earlier)
            if target.suffix == f".{self._suffix}" and target.exists():
                yield target
        path = self._output_paths[source.path]
        if self._stem_counts[_stem_key(path)] == 1:
            yield self._target(path.parent, path.stem)
        yield self._target(path.parent, path.name)

        numbered = self._numbered[str(path).casefold()]
        while numbered.passed_over.get(source.digest):
            yield numbered.passed_over[source.digest].pop()
        while True:
            target = self._target(path.parent, f"{path.name}-{numbered.next_number}")
            numbered.next_number += 1
            yield target
            for origin in self._origins_of(target):
                numbered.passed_over[origin.digest].append(target)

    def _target(self, folder: Path, name: str) -> Path:
        while len(os.fsencode(name)) > _LONGEST_NAME:
            middle = len(name) // 2  # Both ends are kept, since the end holds the number.
            name = name[:middle] + name[middle + 1 :]
        return self._root / folder / f"{name}.{self._suffix}"

    def _origins_of(self, target: Path) -> list[Origin]:
        try:
            if not target.is_file():
                return []
            return self._record.origins_of(self.in_record(target), file_digest(target))
        except PermissionError:  # It is someone else's.
            return []


def _stem_key(path: Path) -> str:
    return str(path.parent / path.stem).casefold()


def _identity(path: Path) -> str:
    return os.path.realpath(path).casefold()
