"""The one way from a file, an array or a PIL image to the RGB picture that a viewer would show."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from lorgnette.core import checks
from lorgnette.core.errors import InputError
from lorgnette.core.limits import Limits
from lorgnette.inputs.media.colour import array_to_8_bits, is_deep_grey, to_rgb
from lorgnette.inputs.media.formats import read_header

if TYPE_CHECKING:
    from torch import Tensor

ImageSource: TypeAlias = "Image.Image | NDArray[Any] | Tensor | bytes | Path | BinaryIO"

_BYTES_PER_PIXEL = 4  # Pillow stores RGB with a fourth byte.
# How many copies of an image can exist at once while it is decoded and converted.
_USUAL_COPIES = 3
_MOST_COPIES = 6
_FORMATS_WITH_MOST_COPIES = ("WEBP", "AVIF", "HEIF")
_MOST_CHANNELS = 4
_MOST_PIXEL_ASPECT = 8  # A larger one is taken for a damaged header.
# In a TIFF's NewSubfileType, these mark a thumbnail or the transparency of another image.
_REDUCED_OR_MASK = 0b101
_MOST_TIFF_COPIES = 32  # A pyramid of halvings has fewer.

# These three describe the values of EXIF's orientation tag.
_UPRIGHT = 1
_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = (5, 6, 7, 8)


class UnreadableFileError(InputError):
    """Its message names a path, which an untrusted caller must not see."""


def open_image(source: ImageSource, *, max_pixels: int = Limits.image_pixels) -> Image.Image:
    """Decodes `source` whole. An animation gives its first frame.

    A caller's own PIL image is never changed, and is returned itself if it needs no change.
    """
    with _opened(source, max_pixels) as image, _at_only_page(image):
        _check_size(image.size, max_pixels)
        picture = _as_viewed(image, max_pixels)
        if picture is source and _tiff_frames(image) > 1:
            picture = image.copy()  # The caller's image goes back to the frame that it was at.
        if picture is source:
            return picture
        if picture is image:
            picture = image.copy()  # A copy is not tied to the file, which is about to be closed.
        # Without its metadata, the picture is not rotated or stretched again if it comes back here.
        picture.info = {}
        return picture


def check_format(source: ImageSource) -> None:
    """Reads only the header. Raises InputError unless it is that of an image that we decode."""
    with _opened(source, Limits.image_pixels):
        pass


def decoding_bytes(source: ImageSource, *, max_pixels: int = Limits.image_pixels) -> int:
    """Returns the most memory that `open_image` takes, judged by the header."""
    with _opened(source, max_pixels) as image, _at_only_page(image):
        _check_size(image.size, max_pixels)
        copies = _USUAL_COPIES
        if is_deep_grey(image) or image.format in _FORMATS_WITH_MOST_COPIES:
            copies = _MOST_COPIES
        # The last copy is larger than the others if it is stretched to square pixels.
        aspect = _pixel_aspect(image)
        stretch = max(aspect, 1 / aspect)
        return round(image.width * image.height * _BYTES_PER_PIXEL * (copies - 1 + stretch))


@contextmanager
def _opened(source: ImageSource, max_pixels: int) -> Iterator[Image.Image]:
    """Yields the undecoded image. Whatever goes wrong while it is in use becomes an InputError."""
    _raise_pillows_limit(max_pixels)
    try:
        if isinstance(source, Image.Image):
            yield source
        elif isinstance(source, bytes):
            yield read_header(io.BytesIO(source))
        elif isinstance(source, Path):
            with _open_file(source) as file:
                yield read_header(file)
        elif isinstance(source, io.BufferedReader):
            # The caller opened this file, so the caller closes it.
            source.seek(0)
            yield read_header(source)
        else:
            yield _from_array(source, max_pixels)
    except (InputError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise InputError(
            f"The image is far above the limit of {max_pixels:,} pixels (limits.image_pixels). "
            "Scale it down."
        ) from None
    except Exception as error:
        # Decoders raise errors of every type, and their messages may hold memory addresses.
        raise InputError(
            "The image is truncated, damaged or already closed. Save or open it again."
        ) from error


def _raise_pillows_limit(pixels: int) -> None:
    """Pillow's limit holds for the whole process, and must not refuse what ours allows."""
    if Image.MAX_IMAGE_PIXELS is not None:
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, pixels)


# Callers may open a large image themselves before they pass it.
_raise_pillows_limit(Limits.image_pixels)


def _open_file(path: Path) -> BinaryIO:
    shown = checks.show(str(path))
    try:
        if path.exists() and not path.is_file():
            raise UnreadableFileError(f"{shown} is not a regular file. Name an image file.")
        return path.open("rb")
    except OSError as error:
        raise UnreadableFileError(f"Cannot read {shown}: {error.strerror}.") from None


def _from_array(source: Any, max_pixels: int) -> Image.Image:
    """The library decides where the channels are, since a shape such as (3, 500, 3) cannot."""
    if isinstance(source, np.ndarray):
        array = source
        convention = "A numpy image must be (height, width, channels)"
    elif type(source).__module__.startswith("torch"):  # This spares importing torch.
        array = _tensor_to_array(source)
        convention = "A torch image must be (channels, height, width)"
    else:
        raise InputError(
            "An image must be a PIL image, an array, bytes, a path or a URL, "
            f"got {checks.show(source)}."
        )
    has_channels = array.ndim == 3 and 1 <= array.shape[2] <= _MOST_CHANNELS
    if array.ndim != 2 and not has_channels:
        raise InputError(
            f"{convention} with 1 to {_MOST_CHANNELS} channels, or (height, width); "
            f"got shape {tuple(source.shape)}."
        )
    height, width = array.shape[:2]
    _check_size((width, height), max_pixels)
    pixels = array_to_8_bits(array)
    if has_channels and pixels.shape[2] == 1:
        pixels = pixels[..., 0]
    return Image.fromarray(pixels)


def _tensor_to_array(tensor: "Tensor") -> NDArray[Any]:
    tensor = tensor.detach().cpu()
    if tensor.is_floating_point():
        tensor = tensor.float()  # numpy has no bfloat16.
    array = tensor.numpy()
    if array.ndim == 3:
        return np.moveaxis(array, 0, -1)
    return array


@contextmanager
def _at_only_page(image: Image.Image) -> Iterator[None]:
    """Refuses a TIFF of several pages, and steps past the smaller copies that one page may have."""
    frames = _tiff_frames(image)
    if frames == 1:
        yield
        return
    original = image.tell()
    try:
        pages: Sequence[int] = range(frames)
        if frames <= _MOST_TIFF_COPIES:
            pages = [frame for frame in pages if _is_page(image, frame)] or pages
        if len(pages) > 1:
            raise InputError(
                f"This TIFF has {len(pages)} pages, but an image slot takes one. "
                "Read it with `lorgnette convert`, or pass a .copy() of each page."
            )
        image.seek(pages[0])
        yield
    finally:
        image.seek(original)  # The image may be the caller's own.


def _tiff_frames(image: Image.Image) -> int:
    return getattr(image, "n_frames", 1) if image.format == "TIFF" else 1


def _is_page(tiff: Image.Image, frame: int) -> bool:
    tiff.seek(frame)
    return not tiff.getexif().get(ExifTags.Base.NewSubfileType, 0) & _REDUCED_OR_MASK


def _check_size(size: tuple[int, int], max_pixels: int) -> None:
    width, height = size
    if not 1 <= width * height <= max_pixels:
        raise InputError(
            f"The image is {width}x{height}; it must have from 1 to {max_pixels:,} pixels "
            "(limits.image_pixels). Resize it."
        )


def _as_viewed(image: Image.Image, max_pixels: int) -> Image.Image:
    """Decodes the image, and makes it RGB, upright and of square pixels."""
    # Pillow turns a TIFF upright as it loads it, and drops the tag. It does so for no other format.
    applied_by_pillow = _orientation(image) if image.format == "TIFF" else _UPRIGHT
    image.load()
    orientation = _orientation(image)
    picture = to_rgb(image)
    if orientation != _UPRIGHT:
        picture = picture.transpose(_TRANSPOSES[orientation])

    aspect = _pixel_aspect(image)
    if orientation in _SIDEWAYS or applied_by_pillow in _SIDEWAYS:
        aspect = 1 / aspect
    if aspect == 1:
        return picture
    # One side grows and neither shrinks, so that no detail is lost.
    width = round(picture.width * max(1, 1 / aspect))
    height = round(picture.height * max(1, aspect))
    _check_size((width, height), max_pixels)
    return picture.resize((width, height), Image.Resampling.BICUBIC)


def _orientation(image: Image.Image) -> int:
    with suppress(Exception):  # Viewers ignore damaged EXIF too.
        orientation = image.getexif().get(ExifTags.Base.Orientation)
        if orientation in _TRANSPOSES:
            return int(orientation)
    return _UPRIGHT


def _pixel_aspect(image: Image.Image) -> float:
    """Returns a stored pixel's height over its width.

    Only faxes and scans have oblong pixels. The dpi of a photo is often wrong, so it is ignored.
    """
    if image.format != "TIFF" and image.mode != "1":
        return 1
    with suppress(KeyError, TypeError, ValueError, ZeroDivisionError):
        horizontal_dpi, vertical_dpi = image.info["dpi"]
        aspect = float(horizontal_dpi) / float(vertical_dpi)
        if 1 / _MOST_PIXEL_ASPECT <= aspect <= _MOST_PIXEL_ASPECT:
            return aspect
    return 1
