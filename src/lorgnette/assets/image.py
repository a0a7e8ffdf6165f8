"""The sample pictures of vLLM's examples. They are vLLM's, and lorgnette ships none."""

import os
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from PIL.Image import Image

from lorgnette.core import checks
from lorgnette.core.errors import InputError
from lorgnette.multimodal.utils import fetch_image

__all__ = ["ImageAsset"]

_BUCKET_URL = "https://vllm-public-assets.s3.us-west-2.amazonaws.com/vision_model_images"
_LONGEST_NAME = 200


@dataclass(frozen=True)
class ImageAsset:
    name: str

    @property
    def pil_image(self) -> Image:
        return self.pil_image_ext("jpg")

    def pil_image_ext(self, ext: str) -> Image:
        """Reads the picture from vLLM's cache, or else downloads it. It is not stored."""
        file_name = checks.text("An asset's name", f"{self.name}.{ext}", _LONGEST_NAME)
        cached = _cache_folder() / file_name
        if cached.is_file():
            return fetch_image(str(cached))
        try:
            return fetch_image(f"{_BUCKET_URL}/{quote(file_name)}")
        except InputError as error:
            raise InputError(
                f"vLLM's sample picture could not be downloaded. {error} "
                f"Save a picture as {cached}, or open one of your own with PIL."
            ) from None


def _cache_folder() -> Path:
    cache_home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    assets = os.environ.get("VLLM_ASSETS_CACHE") or Path(cache_home, "vllm", "assets")
    return Path(assets, "vllm_public_assets").expanduser()
