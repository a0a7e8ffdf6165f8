"""The one way from a file, an array or a PIL image to the RGB picture that a viewer would show."""

import importlib
import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from lorgnette.core import checks
from lorgnette.core.errors import InputError
from lorgnette.core.limits import Limits

if TYPE_CHECKING:
    from torch import Tensor

ImageSource: TypeAlias = "Image.Image | NDArray[Any] | Tensor | bytes | Path | BinaryIO"

_STRIP = 1 << 22  # pixels in one call of a function that keeps other threads waiting
# Pillow has many more decoders, some little tested and one that runs Ghostscript.
FORMATS = ("PNG", "JPEG", "TIFF", "WEBP", "AVIF", "GIF", "BMP", "PPM")

_HEIC_BRANDS = (
    b"ftypheic",
    b"ftypheix",
    b"ftyphevc",
    b"ftypheim",
    b"ftypheis",
    b"ftypmif1",
    b"ftypmsf1",
)
_NOT_IMAGES = {
    b"%pdf-": "This is a PDF, not an image. Read it with `lorgnette convert`, or render its pages first.",
    b"<html": "This is an HTML page, not an image. Check the address that it came from.",
    b"<!doctype html": "This is an HTML page, not an image. Check the address that it came from.",
    b"<svg": "SVG is not supported. Render it to PNG first.",
    b"%!ps": "EPS and PostScript are not supported. Render the file to PNG first.",
}
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class UnreadableFileError(InputError):
    """Its message names a path, which a remote caller must not see."""


class UnknownFormatError(InputError):
    """No decoder recognizes the file."""


def open_image(source: ImageSource, *, max_pixels: int = Limits.image_pixels) -> Image.Image:
    """Decodes `source` whole. An animation gives its first frame.

    A caller's own PIL image is never changed, and is returned itself if it needs no change.
    """
    with _opened(source, max_pixels) as image:
        pages = _pages(image)
        if pages > 1:
            raise InputError(
                f"This TIFF has {pages} pages, but an image slot takes one. "
                "Read it with `lorgnette convert`, or pass a .copy() of each page."
            )
        _check_size(image.size, max_pixels)
        picture = _as_viewed(image, max_pixels)
        if picture is image and image is not source:
            picture = image.copy()  # a plain picture, tied to no file
        if picture is not source:
            picture.info = {}  # so that a second pass turns and stretches nothing
        return picture


def check_format(source: ImageSource) -> None:
    """Reads only the header. Raises InputError unless it is that of an image that we decode."""
    with _opened(source, Limits.image_pixels):
        pass


def decoding_bytes(source: ImageSource, *, max_pixels: int = Limits.image_pixels) -> int:
    """The most memory that `open_image` takes, judged by the header: Pillow's 4 bytes a pixel, for each copy."""
    with _opened(source, max_pixels) as image:
        _check_size(image.size, max_pixels)
        copies = (
            6
            if image.mode.startswith(("I", "F")) or image.format in ("WEBP", "AVIF", "HEIF")
            else 3
        )
        aspect = _pixel_aspect(image)
        return round(image.width * image.height * 4 * (copies - 1 + max(aspect, 1 / aspect)))


@contextmanager
def _opened(source: ImageSource, max_pixels: int) -> Iterator[Image.Image]:
    """Yields the undecoded image, and words whatever goes wrong while it is in use."""
    _raise_pillows_limit(max_pixels)
    try:
        if isinstance(source, Image.Image):
            yield source
        elif isinstance(source, bytes | Path):
            with _file(source) as file:
                yield _identify(file)
        elif isinstance(source, io.BufferedReader):  # Its opener closes it.
            source.seek(0)
            yield _identify(source)
        else:
            yield _from_array(source, max_pixels)
    except (InputError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise InputError(
            f"The image is far above the limit of {max_pixels:,} pixels (limits.image_pixels). Scale it down."
        ) from None
    except Exception as error:  # decoders raise all sorts, and their words may hold addresses
        raise InputError(
            "The image is truncated, damaged or already closed. Save or open it again."
        ) from error


def _raise_pillows_limit(pixels: int) -> None:
    """It is process-wide and may be lower than ours, which we check ourselves."""
    if Image.MAX_IMAGE_PIXELS is not None:
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, pixels)


_raise_pillows_limit(Limits.image_pixels)  # for the images that callers open themselves


def _file(source: bytes | Path) -> BinaryIO:
    if isinstance(source, bytes):
        return io.BytesIO(source)
    try:
        if source.exists() and not source.is_file():
            raise UnreadableFileError(
                f"{checks.show(str(source))} is not a regular file. Name an image file."
            )
        return source.open("rb")
    except OSError as error:
        raise UnreadableFileError(
            f"Cannot read {checks.show(str(source))}: {error.strerror}."
        ) from None


def _identify(file: BinaryIO) -> Image.Image:
    head = file.read(1024)
    if not head:
        raise InputError("The image is empty: it has 0 bytes.")
    Image.init()
    with suppress(UnidentifiedImageError):
        return Image.open(file, formats=[name for name in FORMATS if name in Image.OPEN])
    if head[4:12] in _HEIC_BRANDS:
        try:
            importlib.import_module("pillow_heif").register_heif_opener()
        except ImportError:
            raise InputError(
                "HEIC needs a decoder. Run `pip install pillow-heif`, or save it as JPEG."
            ) from None
        return Image.open(file, formats=["HEIF"])
    for sign, message in _NOT_IMAGES.items():
        if sign in head.lower():
            raise InputError(message)
    raise UnknownFormatError(
        f"The image is damaged or in an unsupported format. Save it as one of {', '.join(FORMATS)}."
    )


def _from_array(source: Any, max_pixels: int) -> Image.Image:
    """Each library's own convention holds, since a shape such as (3, 500, 3) cannot tell the two apart."""
    if isinstance(source, np.ndarray):
        array, form = source, "A numpy image must be (height, width, channels)"
    elif type(source).__module__.startswith("torch"):
        tensor, form = source.detach().cpu(), "A torch image must be (channels, height, width)"
        array = (tensor.float() if tensor.is_floating_point() else tensor).numpy()
        array = np.moveaxis(array, 0, -1) if array.ndim == 3 else array
    else:
        raise InputError(
            f"An image must be a PIL image, an array, bytes, a path or a URL, got {checks.show(source)}."
        )
    if array.ndim not in (2, 3) or (array.ndim == 3 and not 1 <= array.shape[2] <= 4):
        raise InputError(
            f"{form} with 1 to 4 channels, or (height, width); got shape {tuple(source.shape)}."
        )
    _check_size((array.shape[1], array.shape[0]), max_pixels)
    if array.dtype != np.uint8:
        white = 65535 if array.dtype == np.uint16 else 1 if array.dtype.kind in "fb" else 255
        if array.dtype.kind not in "fbiu" or not (array.min() >= 0 and array.max() <= white):
            raise InputError(
                f"An image of {array.dtype} must hold values from 0 to {white}. Pass uint8 pixels."
            )
        array = _to_bytes(array, white)
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)


def _pages(image: Image.Image) -> int:
    return getattr(image, "n_frames", 1) if image.format == "TIFF" else 1


def _check_size(size: tuple[int, int], max_pixels: int) -> None:
    if not 0 < size[0] * size[1] <= max_pixels:
        raise InputError(
            f"The image is {size[0]}x{size[1]}; it must have from 1 to {max_pixels:,} pixels (limits.image_pixels). "
            "Resize it."
        )


def _as_viewed(image: Image.Image, max_pixels: int) -> Image.Image:
    # Pillow turns a TIFF upright as it loads, and drops the tag; it leaves other formats as they are stored.
    turned_on_load = _orientation(image) if image.format == "TIFF" else 1
    image.load()
    orientation = _orientation(image)
    picture = _to_rgb(image)
    if orientation in _UPRIGHT:
        picture = picture.transpose(_UPRIGHT[orientation])
    aspect = _pixel_aspect(image)
    if max(orientation, turned_on_load) >= 5:
        aspect = 1 / aspect
    if aspect == 1:
        return picture
    size = (round(picture.width * max(1, 1 / aspect)), round(picture.height * max(1, aspect)))
    _check_size(size, max_pixels)
    return picture.resize(size, Image.Resampling.BICUBIC)


def _orientation(image: Image.Image) -> int:
    with suppress(Exception):  # viewers ignore damaged EXIF
        if (orientation := image.getexif().get(ExifTags.Base.Orientation)) in _UPRIGHT:
            return int(orientation)
    return 1


def _pixel_aspect(image: Image.Image) -> float:
    """A stored pixel's height over its width. Only faxes and scans mean it; a photo's dpi is often noise."""
    if image.format == "TIFF" or image.mode == "1":
        with suppress(KeyError, TypeError, ValueError, ZeroDivisionError):
            across, down = image.info["dpi"]
            if 1 / 8 <= (aspect := float(across) / float(down)) <= 8:
                return aspect
    return 1


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _to_8_bits(image)
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        from PIL import ImageCms  # slow to import, and rarely needed

        with suppress(ImageCms.PyCMSError):  # without a sound profile, the plain formula below does
            rgb = ImageCms.createProfile("sRGB")
            image = (
                ImageCms.profileToProfile(image, io.BytesIO(profile), rgb, outputMode="RGB")
                or image
            )
    if image.has_transparency_data:
        return _on_white(image)
    return image if image.mode == "RGB" else image.convert("RGB")


def _on_white(image: Image.Image) -> Image.Image:
    picture, rows = Image.new("RGB", image.size, None), max(1, _STRIP // image.width)
    for top in range(0, image.height, rows):
        strip = image.crop((0, top, image.width, min(top + rows, image.height)))
        rgba = (strip.convert("LA") if strip.mode == "La" else strip).convert("RGBA")
        picture.paste(
            Image.alpha_composite(Image.new("RGBA", strip.size, "white"), rgba).convert("RGB"),
            (0, top),
        )
    return picture


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Scales deep grey, which Pillow's own conversion would clip to white."""
    levels = np.asarray(image)
    tags = getattr(image, "tag_v2", {})
    if image.mode.startswith("I;16"):
        white = 2 ** tags.get(ExifTags.Base.BitsPerSample, (16,))[0] - 1
    else:  # 32-bit modes state no range, so take the first usual one that fits
        levels = np.nan_to_num(levels)
        usual = (1, 255, 65535) if image.mode == "F" else (255, 65535)
        peak = levels.max()
        white = next((white for white in usual if peak <= white), peak)
    grey = _to_bytes(levels, white)
    if (
        tags.get(ExifTags.Base.PhotometricInterpretation) == 0
    ):  # white is zero, which Pillow heeds only up to 8 bits
        grey = 255 - grey
    if "transparency" in image.info:
        grey[levels == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def _to_bytes(levels: NDArray[Any], white: float) -> NDArray[np.uint8]:
    scaled: NDArray[np.float32] = levels.astype(np.float32) * np.float32(255 / white)
    return np.rint(scaled, out=scaled).clip(0, 255, out=scaled).astype(np.uint8)
