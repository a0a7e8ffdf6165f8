"""`lorgnette.convert`, in this process or on a cluster."""

import atexit
from collections.abc import Generator, Iterator, Sequence
from typing import Any

from lorgnette.cluster import Cluster, RayOptions
from lorgnette.core.errors import InputError
from lorgnette.documents import DEFAULT_MODEL
from lorgnette.documents.job import Conversion, Options, PathLike, engine_args
from lorgnette.documents.page import Page


def convert(
    inputs: PathLike | Sequence[PathLike],
    *,
    output: PathLike | None = None,
    format: str = "md",
    pages: str = "1-",
    password: str | None = None,
    prompt: str | None = None,
    headers: bool = False,
    page_markers: bool = False,
    pictures: bool = False,
    model: PathLike = DEFAULT_MODEL,
    lora: PathLike | None = None,
    ray: bool | str = False,
    replicas: int | None = None,
    **engine_options: Any,
) -> Iterator[Page]:
    """Yields each page of some files and folders, in order. With `output` it also writes files, and can resume."""
    if output is None and (format != "md" or page_markers):
        raise InputError(
            "format and page_markers shape the files that are written. Pass output too."
        )
    options = Options(
        output, format, pages, password or "", prompt or "", headers, page_markers, pictures
    )
    args = engine_args(model, lora, **engine_options)
    cluster = Cluster.of(RayOptions(ray, replicas), args, "ray.data")
    conversion = Conversion(inputs, options, args, cluster.spread if cluster else None)

    def run() -> Generator[Page, None, None]:
        with conversion:
            yield from conversion.pages()

    return _closed_before_exit(run())


def _closed_before_exit(pages: Generator[Page, None, None]) -> Iterator[Page]:
    """For a caller who stops reading: by the time Python collects it, the modules that it needs may be gone."""
    close, unregister = pages.close, atexit.unregister
    try:
        for index, page in enumerate(pages):
            if not index:  # only now, so that it runs before the hook that importing Ray adds
                atexit.register(close)
            yield page
    finally:
        unregister(close)
        close()
