"""The conversion of the files that installers have."""

import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image
from support.drawings import MARKER_FRACTIONS, decode_image, encode_image, find_marker, make_drawing

from fisheye_perception.errors import InputError
from fisheye_perception.io import drawing_converter
from fisheye_perception.io.drawing_converter import convert_to_webp

DRAWING = make_drawing().convert("RGB")
PNG = encode_image(DRAWING)
TRANSPARENT_BLACK = (0, 0, 0, 0)


@pytest.fixture(autouse=True)
def limit_result_size(monkeypatch):
    monkeypatch.setattr(drawing_converter, "MAX_SIDE_PIXELS", 400)


def make_rotated_photo(image_format):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    exif[ExifTags.Base.Artist] = "Jane Doe"
    return encode_image(DRAWING.rotate(90, expand=True), image_format, exif=exif)


def assert_dark_on_light(pixels):
    assert pixels.shape == (200, 400, 3)
    assert pixels[100, 200].min() > 240
    assert pixels[100, 2].max() < 30


@pytest.mark.parametrize(
    "content",
    [
        *(
            pytest.param(encode_image(DRAWING, name), id=name)
            for name in ("PNG", "JPEG", "WEBP", "TIFF", "BMP", "GIF", "PDF")
        ),
        *(
            pytest.param(make_rotated_photo(name), id=f"rotated {name}")
            for name in ("JPEG", "PNG", "WEBP", "TIFF")
        ),
        pytest.param(encode_image(DRAWING.convert("CMYK"), "JPEG"), id="CMYK"),
        pytest.param(encode_image(make_drawing(background=TRANSPARENT_BLACK)), id="transparent"),
        pytest.param(encode_image(make_drawing((1500, 750))), id="large"),
    ],
)
def test_result_is_upright_without_metadata(content):
    result = convert_to_webp(content)

    pixels = decode_image(result)
    assert_dark_on_light(pixels)
    assert find_marker(pixels) == pytest.approx(np.multiply(MARKER_FRACTIONS, (400, 200)), abs=1)
    assert b"Jane Doe" not in result


def make_white_lines_on_transparency():
    image = Image.new("LA", DRAWING.size, 255)
    image.putalpha(DRAWING.convert("L").point(lambda level: 255 - level))
    return image


@pytest.mark.parametrize(
    "image",
    [
        pytest.param(DRAWING.convert("1"), id="1 bit"),
        pytest.param(
            Image.fromarray(np.asarray(DRAWING.convert("L"), np.uint16) * 240 + 4000), id="16 bits"
        ),
        pytest.param(make_drawing(background="black", line_color="white"), id="CAD screen"),
        pytest.param(make_white_lines_on_transparency(), id="white lines"),
    ],
)
def test_lines_are_dark_on_light(image):
    assert_dark_on_light(decode_image(convert_to_webp(encode_image(image))))


def test_converted_drawing_is_not_encoded_again():
    result = convert_to_webp(PNG)

    assert convert_to_webp(result) == result


def make_png_header(width, height):
    chunk = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + PNG[33:]


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (b"", "not a readable PDF, PNG"),
        (b"AC1032\0\0", "is a DWG file; export it as PDF"),
        (b"  0\nSECTION\n  2\nHEADER", "is a DXF file"),
        (b'<?xml version="1.0"?><svg></svg>', "is an SVG file"),
        (b"\0\0\0\x18ftypheic", "is a HEIC"),
        (PNG[:-200], "is damaged or incomplete"),
        (b"%PDF-1.7\n", "is a PDF that is damaged"),
        (make_png_header(13_000, 12_000), "13000 x 12000 pixels; the limit is 150 million"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_error_names_the_cause(content, expected_message, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", None)

    with pytest.raises(InputError, match=expected_message):
        convert_to_webp(content)
