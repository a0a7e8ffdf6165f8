"""The options of a conversion, which are the keywords of `convert` and the flags of its command."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lorgnette.core.engine_args import EngineArgs
from lorgnette.core.errors import InputError
from lorgnette.core.option import Choice, Integer, Switch, Text, check_options, option
from lorgnette.documents import BATCH_PAGES
from lorgnette.documents.chunks.budget import DEFAULT_TOKENS, FEWEST_TOKENS, MOST_TOKENS
from lorgnette.documents.output.formats import FORMATS

PathLike = str | os.PathLike[str]

MODEL_OPTION = "--model {} (model= in Python)"  # how a message tells to choose a model

# Where a conversion's engine differs from `EngineArgs`. Pages share no prefix, and only the tiles
# of margins and letterheads, so large caches would only fill memory.
ENGINE_DEFAULTS: dict[str, Any] = {
    "max_num_seqs": BATCH_PAGES,
    "enable_prefix_caching": False,
    "mm_processor_cache_gb": 0.03,
}


def pages_option() -> Any:
    return option("1-", Text("PAGES"), "The pages of each file, like 1-3,7,10-.")


def password_option() -> Any:
    return option("", Text(), "For the PDFs that are locked.", secret=True)


def check_path(name: str, value: PathLike) -> Path:
    """Unlike other text, a path may hold bytes that are not Unicode."""
    return Path(value)


@dataclass(frozen=True)
class ConvertOptions:
    output: PathLike | None = option(
        None,
        Text("DIR"),
        "Write a file for each input there, and resume there. Default: print.",
        check=check_path,
    )
    format: str = option("md", Choice(*FORMATS), "What to write.")
    pages: str = pages_option()
    password: str = password_option()
    prompt: str = option(
        "", Text(), "What to ask of each page, in place of the model's own.", changes_answers=True
    )
    headers: bool = option(False, Switch(), "Keep running headers and footers.")
    page_markers: bool = option(False, Switch(), "Mark where each page starts.")
    pictures: bool = option(False, Switch(), "Save pictures beside the output, and link them.")
    model_text: bool = option(
        False, Switch(), "Keep the model's own text, and do not repair it from the PDF's."
    )
    comments: bool = option(False, Switch(), "Include the comments in a PDF.")
    attachments: bool = option(
        False, Switch(), "Save a PDF's attachments beside the output, and convert them too."
    )
    chunk_tokens: int | None = option(
        None,
        Integer(FEWEST_TOKENS, MOST_TOKENS),
        f"The most tokens in one of the chunks. Default: {DEFAULT_TOKENS}.",
    )
    chunk_tokenizer: PathLike | None = option(
        None, Text("MODEL"), "The hub id or folder whose tokens those are. Default: the model's."
    )

    def __post_init__(self) -> None:
        check_options(self)
        if self.pictures and (self.output is None or not FORMATS[self.format].links_pictures):
            names = " or ".join(name for name, kind in FORMATS.items() if kind.links_pictures)
            raise InputError(
                f"Pictures are saved beside {names} files. Name an output folder, and one of those."
            )
        if self.attachments and self.output is None:
            raise InputError("Attachments are saved beside the output. Name an output folder.")
        if self.format != "chunks" and (self.chunk_tokens or self.chunk_tokenizer):
            raise InputError(
                "A chunk's tokens and tokenizer apply to the format chunks alone. "
                "Choose that format, or leave them out."
            )


def engine_args(model: PathLike, lora: PathLike | None = None, **options: Any) -> EngineArgs:
    defaults = dict(ENGINE_DEFAULTS)
    if lora is not None:
        defaults["default_mm_loras"] = {"image": lora}
    return EngineArgs(model, **defaults | options)
