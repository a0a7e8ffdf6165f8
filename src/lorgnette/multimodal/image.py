"""The conversion of a picture's mode that vLLM scripts import."""

from collections.abc import Sequence

from PIL import Image

__all__ = ["convert_image_mode"]


def convert_image_mode(
    image: Image.Image, to_mode: str, background_color: Sequence[int] = (255, 255, 255)
) -> Image.Image:
    """Is like PIL's `convert`, but in RGB the background shows where the image was transparent."""
    if to_mode == "RGB" and image.has_transparency_data:
        background = Image.new("RGBA", image.size, tuple(background_color))
        return Image.alpha_composite(background, image.convert("RGBA")).convert("RGB")
    if image.mode == to_mode:
        return image
    return image.convert(to_mode)
