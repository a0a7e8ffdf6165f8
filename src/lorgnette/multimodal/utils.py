"""The image helpers that vLLM scripts import."""

import base64
import io

from PIL.Image import Image

from lorgnette.inputs.media.fetch import Fetcher, MediaRules
from lorgnette.inputs.media.images import open_image
from lorgnette.inputs.media.scope import RequestScope

__all__ = ["encode_image_base64", "fetch_image"]


def fetch_image(image_url: str) -> Image:
    """Returns the RGB picture at a data:, http(s): or file: URL, or at a path."""
    with RequestScope() as scope:
        return open_image(Fetcher(MediaRules(), scope).locate(image_url))


def encode_image_base64(image: Image, *, format: str = "PNG") -> str:
    file = io.BytesIO()
    open_image(image).save(file, format)
    return base64.b64encode(file.getvalue()).decode()
