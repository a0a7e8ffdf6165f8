"""`lorgnette.extract`."""

from collections.abc import Generator, Iterator, Sequence
from typing import Any, cast

from lorgnette.core.errors import InputError
from lorgnette.documents.extraction import Extraction
from lorgnette.documents.options import PathLike
from lorgnette.extraction.job import ExtractionJob
from lorgnette.extraction.options import ExtractOptions
from lorgnette.extraction.schema import Json
from lorgnette.system.closing import closed_before_exit


def extract(
    inputs: PathLike | Sequence[PathLike],
    *,
    schema: Json | PathLike | None = None,
    lora: PathLike | None = None,
    prompt: str | None = None,
    output: PathLike | None = None,
    format: str | None = None,
    pages: str = "1-",
    password: str | None = None,
    model: PathLike | None = None,
    **engine_options: Any,
) -> Iterator[Extraction]:
    """Yields the fields of each document in some files and folders, in order.

    With `output` it also writes them to that file, and a later call resumes from there.
    """
    if output is None and format is not None:
        raise InputError("format shapes the file that is written. Pass output too.")
    # The options' checks turn paths into the plain forms that their types name.
    options = ExtractOptions(
        schema=cast(Json | None, schema),
        lora=cast(str | None, lora),
        prompt=prompt,
        output=cast(str | None, output),
        format=format,
        pages=pages,
        password=password or "",
    )
    if model is not None:
        engine_options["model"] = model
    return closed_before_exit(_extractions(ExtractionJob(inputs, options, engine_options)))


def _extractions(job: ExtractionJob) -> Generator[Extraction, None, None]:
    with job:
        yield from job.run()
