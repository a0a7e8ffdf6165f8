"""From any of Pillow's modes, or an array of any number type, to 8 bits of red, green and blue."""

import io
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from lorgnette.core.errors import InputError

_WHITE_8_BITS = 255
_WHITE_16_BITS = 65535
_WHITE_IS_ZERO = 0  # a value of TIFF's PhotometricInterpretation
# Compositing holds the GIL, so it is done in strips of this many pixels.
_STRIP_PIXELS = 1 << 22


def to_rgb(image: Image.Image) -> Image.Image:
    """Returns `image` itself if it is already opaque RGB."""
    if is_deep_grey(image):
        image = _deep_grey_to_8_bits(image)
    if image.mode == "CMYK":
        image = _apply_colour_profile(image)
    if image.has_transparency_data:
        return _composite_on_white(image)
    if image.mode == "RGB":
        return image
    return image.convert("RGB")


def is_deep_grey(image: Image.Image) -> bool:
    """Whether its pixels are integers of 16 or 32 bits, or floats."""
    return image.mode.startswith(("I", "F"))


def array_to_8_bits(array: NDArray[Any]) -> NDArray[np.uint8]:
    """Scales a caller's array by the range that is usual for its type."""
    if array.dtype == np.uint8:
        return array
    is_fraction = array.dtype.kind in "fb"  # floats or booleans
    is_integer = array.dtype.kind in "iu"
    if is_fraction:
        white = 1
    elif array.dtype == np.uint16:
        white = _WHITE_16_BITS
    else:
        white = _WHITE_8_BITS
    # NaN fails both comparisons, so it is refused too.
    if not (is_fraction or is_integer) or not (array.min() >= 0 and array.max() <= white):
        remedy = "Pass uint8 pixels."
        if is_fraction:
            remedy += " If these are embeddings, pass a tensor that is as wide as the decoder."
        raise InputError(f"An image of {array.dtype} must hold values from 0 to {white}. {remedy}")
    return _scale_to_8_bits(array, white)


def _apply_colour_profile(image: Image.Image) -> Image.Image:
    """Without a sound profile the image stays CMYK, and Pillow's plain formula converts it."""
    profile = image.info.get("icc_profile")
    if not profile:
        return image
    from PIL import ImageCms  # This is slow to import, and rarely needed.

    try:
        srgb = ImageCms.createProfile("sRGB")
        converted = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB")
    except ImageCms.PyCMSError:
        return image
    return converted or image


def _composite_on_white(image: Image.Image) -> Image.Image:
    picture = Image.new("RGB", image.size, None)
    strip_height = max(1, _STRIP_PIXELS // image.width)
    for top in range(0, image.height, strip_height):
        bottom = min(top + strip_height, image.height)
        strip = image.crop((0, top, image.width, bottom))
        if strip.mode == "La":
            strip = strip.convert("LA")  # Pillow converts premultiplied grey to nothing else.
        white = Image.new("RGBA", strip.size, "white")
        opaque = Image.alpha_composite(white, strip.convert("RGBA"))
        picture.paste(opaque.convert("RGB"), (0, top))
    return picture


def _deep_grey_to_8_bits(image: Image.Image) -> Image.Image:
    """Scales the levels, which Pillow's own conversion would clip to white."""
    levels = np.asarray(image)
    tiff_tags = getattr(image, "tag_v2", {})
    if image.mode.startswith("I;16"):
        bits = tiff_tags.get(ExifTags.Base.BitsPerSample, (16,))[0]
        white = 2**bits - 1
    else:
        levels = np.nan_to_num(levels)
        white = _guess_white(image.mode, levels.max())
    grey = _scale_to_8_bits(levels, white)
    # Pillow heeds this tag only for images of up to 8 bits.
    if tiff_tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO:
        grey = _WHITE_8_BITS - grey
    if "transparency" in image.info:
        grey[levels == image.info["transparency"]] = _WHITE_8_BITS
    return Image.fromarray(grey)


def _guess_white(mode: str, brightest: float) -> float:
    """The 32-bit modes state no range, so this takes the first usual one that holds every level."""
    usual_whites = [_WHITE_8_BITS, _WHITE_16_BITS]
    if mode == "F":
        usual_whites.insert(0, 1)
    for white in usual_whites:
        if brightest <= white:
            return white
    return brightest


def _scale_to_8_bits(levels: NDArray[Any], white: float) -> NDArray[np.uint8]:
    scaled: NDArray[np.float32] = levels.astype(np.float32) * np.float32(_WHITE_8_BITS / white)
    # These work in place, since a large image's floats take a gigabyte.
    np.rint(scaled, out=scaled)
    scaled.clip(0, _WHITE_8_BITS, out=scaled)
    return scaled.astype(np.uint8)
