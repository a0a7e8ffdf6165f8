"""The image helpers that vLLM scripts import."""

import base64
import io

from PIL.Image import Image

from lorgnette.inputs.media.fetch import Fetcher, MediaRules
from lorgnette.inputs.media.images import open_image
from lorgnette.inputs.media.scope import RequestScope
from lorgnette.multimodal.image import convert_image_mode

__all__ = ["encode_image_base64", "encode_image_url", "fetch_image"]


def fetch_image(image_url: str) -> Image:
    """Returns the RGB picture at a data:, http(s): or file: URL, or at a path."""
    with RequestScope() as scope:
        return open_image(Fetcher(MediaRules(), scope).locate(image_url))


def encode_image_base64(
    image: Image, *, image_mode: str | None = "RGB", format: str = "PNG"
) -> str:
    """With `image_mode=None`, the image keeps its own mode."""
    if image_mode == "RGB":
        image = open_image(image)  # This is the picture that a model would see.
    elif image_mode is not None:
        image = convert_image_mode(image, image_mode)
    file = io.BytesIO()
    image.save(file, format)
    return base64.b64encode(file.getvalue()).decode()


def encode_image_url(image: Image, *, image_mode: str | None = "RGB", format: str = "PNG") -> str:
    """Returns a data: URL, for a chat's image_url."""
    encoded = encode_image_base64(image, image_mode=image_mode, format=format)
    return f"data:image/{format.lower()};base64,{encoded}"
