"""The options of an extraction, which are the keywords of `extract` and its command's flags."""

import os
from dataclasses import dataclass
from pathlib import Path

from lorgnette.core.errors import InputError
from lorgnette.core.option import Choice, Text, check_options, option
from lorgnette.documents.options import PathLike, check_path, pages_option, password_option
from lorgnette.extraction.formats import FORMATS
from lorgnette.extraction.schema import Json, read_schema

_NAME_IN_A_FOLDER = "fields"
_OTHER_FORMATS_SUFFIXES = (".xlsx", ".xls", ".ods", ".tsv", ".xml", ".parquet")


def _check_output(name: str, value: PathLike) -> str:
    """Keeps a final slash, which tells a folder that does not exist yet from a file."""
    check_path(name, value)
    return os.fspath(value)


@dataclass(frozen=True)
class ExtractOptions:
    schema: Json | None = option(
        None,
        Text("FILE"),
        "A JSON Schema of the fields, as a file or as text. Default: the adapter's.",
        check=read_schema,
    )
    lora: str | None = option(
        None, Text("PATH"), "An adapter's folder or hub id, which also names the base model."
    )
    prompt: str | None = option(
        None, Text(), "What to ask. Default: the adapter's prompt, or one that names the fields."
    )
    output: str | None = option(
        None,
        Text("FILE"),
        "Write to this file, and resume beside it. Default: print.",
        check=_check_output,
    )
    format: str | None = option(
        None, Choice(*FORMATS), "What to write. Default: csv for a .csv file, and else jsonl."
    )
    pages: str = pages_option()
    password: str = password_option()

    def __post_init__(self) -> None:
        check_options(self)
        if self.schema is None and self.lora is None:
            raise InputError(
                "Nothing says which fields to extract. Pass --schema, or --lora with an adapter "
                "from `lorgnette train` (schema= or lora= in Python)."
            )
        if Path(self.output or "").suffix.lower() in _OTHER_FORMATS_SUFFIXES:
            raise InputError(f"{self.output} would not be what it is named. Use .jsonl or .csv.")
        if self._format_by_name() not in (None, self.chosen_format):
            raise InputError(
                f"The format is {self.format}, but the output is named {self.output}. Change one."
            )

    @property
    def chosen_format(self) -> str:
        return self.format or self._format_by_name() or "jsonl"

    @property
    def output_file(self) -> Path | None:
        if self.output is None:
            return None
        if self.output.endswith("/") or os.path.isdir(self.output):
            return Path(self.output, f"{_NAME_IN_A_FOLDER}.{self.chosen_format}")
        return Path(self.output)

    def _format_by_name(self) -> str | None:
        suffix = Path(self.output or "").suffix.lower().removeprefix(".")
        return suffix if suffix in FORMATS else None
