"""`lorgnette.convert` and `convert_documents`, in this process or on a Ray cluster."""

import logging
from collections.abc import Generator, Iterator, Sequence
from functools import partial
from typing import Any

from lorgnette.cluster import RayOptions, require_ray
from lorgnette.core.engine_args import EngineArgs
from lorgnette.core.errors import InputError
from lorgnette.core.option import declared_options
from lorgnette.documents import DEFAULT_MODEL
from lorgnette.documents.document import Document
from lorgnette.documents.job import Conversion
from lorgnette.documents.options import ConvertOptions, PathLike, engine_args
from lorgnette.documents.page import Page
from lorgnette.system.closing import closed_before_exit

log = logging.getLogger(__name__)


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
    comments: bool = False,
    attachments: bool = False,
    chunk_tokens: int | None = None,
    chunk_tokenizer: PathLike | None = None,
    model: PathLike = DEFAULT_MODEL,
    lora: PathLike | None = None,
    ray: bool | str = False,
    replicas: int | None = None,
    **engine_options: Any,
) -> Iterator[Page]:
    """Yields each page of some files and folders, in order.

    With `output` it also writes files there, and a later call resumes from them.
    """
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
        comments=bool(comments),
        attachments=bool(attachments),
        chunk_tokens=chunk_tokens,
        chunk_tokenizer=chunk_tokenizer,
    )
    conversion = _conversion(inputs, options, model, lora, ray, replicas, **engine_options)
    return closed_before_exit(_pages(conversion))


def convert_documents(inputs: PathLike | Sequence[PathLike], **options: Any) -> Iterator[Document]:
    """Yields each file as one whole, in order. It takes the keywords of `convert`."""
    names = options.keys() & declared_options(ConvertOptions).keys()
    given = {name: options.pop(name) for name in names}
    own = ConvertOptions(**{name: value for name, value in given.items() if value is not None})
    return closed_before_exit(_documents(_conversion(inputs, own, **options)))


def _conversion(
    inputs: PathLike | Sequence[PathLike],
    options: ConvertOptions,
    model: PathLike = DEFAULT_MODEL,
    lora: PathLike | None = None,
    ray: bool | str = False,
    replicas: int | None = None,
    **engine_options: Any,
) -> Conversion:
    if options.output is None and (options.format != "md" or options.page_markers):
        raise InputError(
            "format and page_markers shape the files that are written. Pass output too."
        )
    args = engine_args(model, lora, **engine_options)
    return create_conversion(inputs, options, args, RayOptions(ray, replicas))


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
    _log_left_out(conversion)


def _documents(conversion: Conversion) -> Generator[Document, None, None]:
    with conversion:
        for source, pages in conversion.files():
            yield Document(source.path, pages, conversion.count_tokens)
    _log_left_out(conversion)


def _log_left_out(conversion: Conversion) -> None:
    notice = conversion.left_out_notice("{}=True")
    if notice:
        log.info("%s", notice)
