"""The options of an evaluation, which are the flags of `lorgnette eval`."""

from dataclasses import dataclass

from lorgnette.core.errors import InputError
from lorgnette.core.option import Text, check_options, option
from lorgnette.documents.options import password_option
from lorgnette.extraction.schema import Json, read_schema


@dataclass(frozen=True)
class EvalOptions:
    output: str = option(
        "eval-report.html", Text("FILE"), "Where to write the report of the misses."
    )
    schema: Json | None = option(
        None,
        Text("FILE"),
        "A JSON Schema of the fields. Default: each adapter's, or one that fits the labels.",
        check=read_schema,
    )
    prompt: str | None = option(
        None, Text(), "For rows without one. Default: each adapter's, or one that names the fields."
    )
    password: str = password_option()

    def __post_init__(self) -> None:
        check_options(self)
        if not self.output:
            raise InputError("The output's path is empty. Name a file for the report.")
