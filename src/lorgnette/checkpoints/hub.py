"""From a hub id or a path to a local folder."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils.tqdm import tqdm

from lorgnette.core.errors import CheckpointError

# The patterns of a model's files. The small ones come first, so that a model can be refused before
# its weights are downloaded.
SETTINGS = ("*.json", "*.jinja", "merges.txt", "tokenizer.model")
WEIGHTS = ("*.safetensors",)


class _DelayedProgressBar(tqdm):
    """Appears only if there is something to wait for, so that a cached model loads silently."""

    def __init__(self, *args: Any, **options: Any) -> None:
        options |= {"delay": 1, "leave": False}
        super().__init__(*args, **options)  # type: ignore[no-untyped-call]


def locate(
    name: str,
    files: Sequence[str],
    *,
    left_out: Sequence[str] = (),
    revision: str | None = None,
    cache: str | None = None,
    token: str | bool | None = None,
) -> Path:
    """Returns the folder that `name` stands for, which is a path or a hub id.

    Of a hub repository, it downloads the top-level files that match a pattern in `files` and
    none in `left_out`, with a progress bar, unless they are in the cache.
    """
    path = Path(name).expanduser()
    if path.is_dir():
        if revision is not None:
            raise CheckpointError(
                f"revision={revision!r} applies to hub ids, but {name} is a folder. Drop it."
            )
        return path
    if path.exists() or name.startswith((".", "~", os.sep)):
        raise CheckpointError(
            f"{name} is not a folder. Name the folder that holds the files, or a hub id."
        )
    try:
        folder = snapshot_download(
            name,
            revision=revision,
            cache_dir=cache,
            token=token,
            allow_patterns=list(files),
            ignore_patterns=["*/*", *left_out],
            tqdm_class=_DelayedProgressBar,
        )
    except GatedRepoError as error:
        raise CheckpointError(
            f"{name} is gated. Accept its terms on the hub and set HF_TOKEN."
        ) from error
    except RevisionNotFoundError as error:
        raise CheckpointError(
            f"{name} has no revision {revision!r}. Name a branch, tag or commit."
        ) from error
    except (RepositoryNotFoundError, HFValidationError) as error:
        raise CheckpointError(
            f"{name} is neither a folder nor a hub repository. "
            "Check the spelling; a private one needs HF_TOKEN."
        ) from error
    except LocalEntryNotFoundError as error:
        raise CheckpointError(
            f"{name} is not in the cache and the hub did not supply it. "
            "Check the spelling, connect once with HF_HUB_OFFLINE unset, or name a local folder."
        ) from error
    except Exception as error:  # the HTTP client's own errors pass through the hub library
        lines = str(error).strip().splitlines()
        cause = lines[0] if lines else type(error).__name__
        raise CheckpointError(
            f"Cannot download {name}: {cause}. Try again, or name a local folder."
        ) from error
    return Path(folder)
