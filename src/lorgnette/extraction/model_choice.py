"""Opens the model that `extract` or `eval` runs: the one named, or else the adapters' base."""

from collections.abc import Mapping, Sequence
from typing import Any

from lorgnette.core.errors import CheckpointError
from lorgnette.documents.options import MODEL_OPTION, engine_args
from lorgnette.extraction import DEFAULT_MODEL
from lorgnette.extraction.task import SavedAdapter, base_of
from lorgnette.inputs.frontend import Frontend


def open_frontend(adapters: Sequence[SavedAdapter], engine_options: Mapping[str, Any]) -> Frontend:
    """`engine_options` are keywords of `engine_args`, among which `model` may be missing."""
    if "model" in engine_options or not adapters:
        args = engine_args(**{"model": DEFAULT_MODEL, **engine_options})
        return Frontend(args, model_option=MODEL_OPTION)
    model, revision = base_of(adapters)
    args = engine_args(**{"model": model, "revision": revision, **engine_options})
    try:
        return Frontend(args, model_option=MODEL_OPTION)
    except CheckpointError as error:
        raise CheckpointError(
            f"The adapter {adapters[0].name} names {model} as its base. {error} "
            f"If that model is elsewhere now, pass {MODEL_OPTION.format('PLACE')}."
        ) from None
