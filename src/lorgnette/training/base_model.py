"""Loads the model that is to be trained, in transformers' class for it."""

import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import PeftModel

from lorgnette.checkpoints.checkpoint import Json
from lorgnette.core.errors import CheckpointError, first_line
from lorgnette.lora.sites import Sites
from lorgnette.models.family import Family

_ADAPTER_FILE_PREFIX = "adapter_"


def load_base_model(
    family: Family,
    class_name: str,
    sites: Sites,
    load_options: Json,
    shipped_adapters: tuple[Path, ...],
    dtype: torch.dtype,
) -> Any:
    """Serving applies an adapter on top of one that the model ships, so that is merged in here."""
    name = family.checkpoint.name
    transformers.logging.set_verbosity_error()  # Whatever it would warn of is checked below.
    transformers.logging.disable_progress_bar()
    folder = family.checkpoint.fetch_weights()
    with tempfile.TemporaryDirectory() as without_adapter:
        # transformers would attach an adapter that lies beside the weights, where ours is to go.
        for path in folder.iterdir():
            if not path.name.startswith(_ADAPTER_FILE_PREFIX):
                Path(without_adapter, path.name).symlink_to(path.absolute())
        try:
            model, report = getattr(transformers, class_name).from_pretrained(
                without_adapter, dtype=dtype, output_loading_info=True, **load_options
            )
        except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
            raise CheckpointError(
                f"transformers cannot load {name} as {class_name} ({first_line(error)}). "
                "Upgrade transformers, or choose another model."
            ) from error
    missing = sorted(key for key in report["missing_keys"] if not sites.is_unused(key))
    if missing:
        raise CheckpointError(
            f"transformers finds no {missing[0]} in {name}, so it would train another model than "
            "is served. Upgrade transformers, or choose another model."
        )
    for adapter in shipped_adapters:
        model = PeftModel.from_pretrained(model, adapter).merge_and_unload()
    return model.eval()
