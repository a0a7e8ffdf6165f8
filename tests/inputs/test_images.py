"""From files and arrays to the picture that a viewer would show."""

import io
import struct
import sys
import zlib

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageOps

from lorgnette.core.errors import InputError
from lorgnette.inputs.media.images import open_image

GREY = np.kron(np.array([[0, 60, 120], [180, 220, 250]], np.uint8), np.ones((16, 16), np.uint8))
RGB = np.dstack([GREY, GREY[::-1], GREY[:, ::-1]])
PICTURE = Image.fromarray(RGB)
ORIENTATION = ExifTags.Base.Orientation
WHITE_IS_ZERO = {ExifTags.Base.PhotometricInterpretation: 0}


def saved(image, format, **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def assert_shows(data, expected, tolerance=0):
    """The bytes, Pillow's reading of them and a second pass all give the same picture."""
    expected = np.asarray(Image.fromarray(np.asarray(expected)).convert("RGB"), int)
    for picture in (
        open_image(data),
        open_image(Image.open(io.BytesIO(data))),
        open_image(open_image(data)),
    ):
        assert picture.mode == "RGB"
        assert np.abs(np.asarray(picture) - expected).mean() <= tolerance


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_once(format, orientation):
    exif = Image.Exif()
    exif[ORIENTATION] = orientation
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(saved(PICTURE, "PNG", exif=exif))))
    assert_shows(saved(PICTURE, format, exif=exif), upright, tolerance=6)


def test_damaged_exif_is_ignored():
    assert_shows(saved(PICTURE, "PNG", exif=b"Exif\0\0garbage!"), RGB)


@pytest.mark.parametrize(
    ("mode", "format", "options"),
    [
        ("CMYK", "JPEG", {}),
        ("CMYK", "JPEG", {"icc_profile": b"broken"}),
        ("CMYK", "TIFF", {}),
        ("RGB", "JPEG", {"progressive": True, "dpi": (72, 144)}),
        ("RGB", "BMP", {}),
        ("RGB", "AVIF", {}),
        ("RGB", "GIF", {"save_all": True, "append_images": [PICTURE.rotate(180)]}),
        ("RGB", "MPO", {"save_all": True, "append_images": [PICTURE.rotate(180)]}),
    ],
)
def test_ordinary_forms_give_their_first_picture(mode, format, options):
    assert_shows(saved(PICTURE.convert(mode), format, **options), RGB, tolerance=6)


def all_black_cmyk_profile():
    """Returns a minimal ICC profile, whose one table maps every CMYK colour to black in Lab."""
    channels_and_grid = bytes([4, 3, 2, 0])
    identity_matrix = (np.eye(3) * 65536).astype(">i4").tobytes()
    identity_curve = bytes(range(256))
    black_corners = bytes([0, 128, 128]) * 2**4
    table = b"mft1\0\0\0\0" + channels_and_grid + identity_matrix
    table += identity_curve * 4 + black_corners + identity_curve * 3

    table_offset = 144
    size = table_offset + len(table)
    header = struct.pack(">I4xB3x12s12x4s88x", size, 2, b"prtrCMYKLab ", b"acsp")
    tag_list = struct.pack(">I4sII", 1, b"A2B0", table_offset, len(table))
    return header + tag_list + table


@pytest.mark.parametrize("format", ["JPEG", "TIFF"])
def test_cmyk_follows_its_colour_profile(format):
    data = saved(PICTURE.convert("CMYK"), format, icc_profile=all_black_cmyk_profile())
    assert_shows(data, np.zeros_like(RGB), tolerance=1)


@pytest.mark.parametrize(
    ("mode", "format"), [("RGBA", "PNG"), ("LA", "PNG"), ("RGBA", "WEBP"), ("RGBA", "TIFF")]
)
def test_alpha_is_laid_on_white(mode, format):
    ink = Image.new(mode, PICTURE.size, "black")
    ink.putalpha(Image.fromarray(255 - GREY))
    assert_shows(saved(ink, format), GREY, tolerance=1)


@pytest.mark.parametrize("format", ["PNG", "GIF"])
def test_a_transparent_palette_entry_is_white(format):
    data = saved(Image.fromarray(GREY).convert("P"), format, transparency=0)
    assert_shows(data, np.where(GREY == 0, 255, GREY))


def test_deep_grey_is_scaled():
    deep = Image.fromarray(GREY.astype(np.uint16) * 257)
    for format in ("PNG", "TIFF", "PPM"):
        assert_shows(saved(deep, format), GREY)
    assert_shows(saved(deep, "PNG", transparency=0), np.where(GREY == 0, 255, GREY))
    assert_shows(saved(deep, "TIFF", tiffinfo=WHITE_IS_ZERO), 255 - GREY)
    assert_shows(saved(Image.fromarray(GREY.astype(np.float32) / 255), "TIFF"), GREY)


def test_a_fax_gets_its_true_proportions():
    fax = Image.fromarray(GREY > 100)
    square = saved(fax, "TIFF", compression="group4", dpi=(200, 200))
    assert_shows(square, fax.convert("L"))
    oblong = saved(fax, "TIFF", compression="group4", dpi=(200, 100))
    assert_shows(oblong, fax.resize((48, 64)).convert("L"), tolerance=6)
    sideways = saved(fax, "TIFF", dpi=(200, 100), tiffinfo={ORIENTATION: 6})
    assert open_image(sideways).size == (64, 48)


def test_a_tiff_of_several_pages_is_refused(tmp_path):
    path = tmp_path / "pages.png"  # The content decides, not the name.
    PICTURE.save(path, "TIFF", save_all=True, append_images=[Image.new("L", (5, 7), 9)])
    with pytest.raises(InputError, match="2 pages"):
        open_image(path)


def test_arrays_follow_their_library_and_not_their_shape():
    strip = RGB[15:18, 15:18]  # Its shape is (3, 3, 3).
    tensor = torch.tensor(strip).permute(2, 0, 1)
    for source in (
        strip,
        strip / 255,
        strip.astype(np.int64),
        strip.astype(np.uint16) * 257,
        tensor,
        tensor / 255,
    ):
        assert np.array_equal(open_image(source), strip)
    assert open_image(np.zeros((1, 1, 1), np.uint8)).size == (1, 1)


def png_claiming(width, height):
    data = saved(PICTURE, "PNG")
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("source", "words"),
    [
        (b"", "empty"),
        (saved(PICTURE, "JPEG")[:-40], "truncated"),
        (saved(PICTURE, "PNG")[:-40], "truncated"),
        (saved(PICTURE, "TIFF")[:-40], "truncated"),
        (saved(PICTURE, "PDF"), "lorgnette convert"),
        (saved(PICTURE, "EPS"), "EPS"),
        (saved(PICTURE, "PCX"), "unsupported format"),
        (b'<?xml version="1.0"?><svg/>', "SVG"),
        (b"\0\0\0\x0cjP  \r\n\x87\n\0\0\0\x14ftypjp2 ", "JPEG 2000"),
        (b"<!DOCTYPE html><p>Not found", "HTML"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "pillow-heif"),
        (png_claiming(16001, 16000), "16001x16000.*256,000,000"),
        (png_claiming(100000, 100000), "256,000,000"),
        (np.zeros((3, 8, 8), np.uint8), "height, width, channels"),
        (torch.zeros(8, 8, 3), "channels, height, width"),
        (np.zeros((0, 8, 3), np.uint8), "8x0"),
        (np.full((2, 2), 200.0), "from 0 to 1"),
        (np.full((2, 2), np.nan), "from 0 to 1"),
        (object(), "type object"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_the_cause(source, words, monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(InputError, match=words):
        open_image(source)


def test_paths_that_are_not_files(tmp_path):
    with pytest.raises(InputError, match="No such file"):
        open_image(tmp_path / "absent.png")
    with pytest.raises(InputError, match="not a regular file"):
        open_image(tmp_path)


def test_the_pixel_limit_itself_passes():
    assert np.array_equal(open_image(saved(PICTURE, "PNG"), max_pixels=GREY.size), RGB)
    with pytest.raises(InputError, match=r"48x32.*limits\.image_pixels"):
        open_image(PICTURE, max_pixels=GREY.size - 1)


def test_strips_leave_no_seam(monkeypatch):
    clear = Image.fromarray(np.dstack([RGB, GREY]))
    monkeypatch.setattr("lorgnette.inputs.media.colour._STRIP_PIXELS", 5 * clear.width)
    white = Image.new("RGBA", clear.size, "white")
    assert_shows(saved(clear, "PNG"), Image.alpha_composite(white, clear))
