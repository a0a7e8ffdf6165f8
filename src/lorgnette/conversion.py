"""`lorgnette.convert`, in this process or on a Ray cluster."""

import atexit
from collections.abc import Generator, Iterator, Sequence
from functools import partial
from typing import Any

from lorgnette.cluster import RayOptions, require_ray
from lorgnette.core.engine_args import EngineArgs
from lorgnette.core.errors import InputError
from lorgnette.documents import DEFAULT_MODEL
from lorgnette.documents.job import Conversion
from lorgnette.documents.options import ConvertOptions, PathLike, engine_args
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
    model_text: bool = False,
    model: PathLike = DEFAULT_MODEL,
    lora: PathLike | None = None,
    ray: bool | str = False,
    replicas: int | None = None,
    **engine_options: Any,
) -> Iterator[Page]:
    """Yields each page of some files and folders, in order.

    With `output` it also writes files there, and a later call resumes from them.
    """
    if output is None and (format != "md" or page_markers):
        raise InputError(
            "format and page_markers shape the files that are written. Pass output too."
        )
    options = ConvertOptions(
        output=output,
        format=format,
        pages=pages,
        password=password or "",
        prompt=prompt or "",
        headers=bool(headers),
        page_markers=bool(page_markers),
        pictures=bool(pictures),
        model_text=bool(model_text),
    )
    args = engine_args(model, lora, **engine_options)
    conversion = create_conversion(inputs, options, args, RayOptions(ray, replicas))
    return _closed_before_exit(_pages(conversion))


def create_conversion(
    inputs: PathLike | Sequence[PathLike],
    options: ConvertOptions,
    args: EngineArgs,
    ray_options: RayOptions,
) -> Conversion:
    """Checks the options, and starts nothing."""
    if not ray_options.ray:
        return Conversion(inputs, options, args)
    require_ray("ray.data", args)
    from lorgnette.cluster.convert import read_on_ray

    return Conversion(inputs, options, args, partial(read_on_ray, ray_options))


def _pages(conversion: Conversion) -> Generator[Page, None, None]:
    with conversion:
        yield from conversion.pages()


def _closed_before_exit(pages: Generator[Page, None, None]) -> Iterator[Page]:
    """Ends a conversion that its caller stopped reading, before the interpreter shuts down.

    Left to the garbage collector, it could be closed after the modules that it needs are gone. For
    that reason, the last lines here use only local names.
    """
    close = pages.close
    unregister = atexit.unregister
    try:
        for index, page in enumerate(pages):
            if index == 0:
                # Hooks run in reverse order, so this one runs before any that Ray has added by now.
                atexit.register(close)
            yield page
    finally:
        unregister(close)
        close()
