import struct
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from support.common import compute_recall, detect_people
from support.images import convert_from_bgr

from fisheye_perception.detection.mask import Mask
from fisheye_perception.errors import InputError
from fisheye_perception.io.image_codec import (
    decode_image,
    decode_image_message,
    encode_jpeg,
    read_jpeg_size,
    to_image,
)

BLUE, GREEN, RED = COLOR = (40, 120, 200)
Y, U, V = 132, 80, 167  # COLOR in BT.601
WIDTH = 32
HEIGHT = 16
RAW_ROWS = {
    "bgr8": [[BLUE, GREEN, RED] * WIDTH] * HEIGHT,
    "rgb8": [[RED, GREEN, BLUE] * WIDTH] * HEIGHT,
    "bgra8": [[BLUE, GREEN, RED, 255] * WIDTH] * HEIGHT,
    "rgba8": [[RED, GREEN, BLUE, 255] * WIDTH] * HEIGHT,
    "yuv422": [[U, Y, V, Y] * 16] * HEIGHT,
    "yuv422_yuy2": [[Y, U, Y, V] * 16] * HEIGHT,
    "nv12": [[Y] * WIDTH] * HEIGHT + [[U, V] * 16] * 8,
    "nv21": [[Y] * WIDTH] * HEIGHT + [[V, U] * 16] * 8,
    "bayer_rggb8": [[RED, GREEN] * 16, [GREEN, BLUE] * 16] * 8,
    "bayer_bggr8": [[BLUE, GREEN] * 16, [GREEN, RED] * 16] * 8,
    "bayer_gbrg8": [[GREEN, BLUE] * 16, [RED, GREEN] * 16] * 8,
    "bayer_grbg8": [[GREEN, RED] * 16, [BLUE, GREEN] * 16] * 8,
}


def make_raw_message(encoding, rows, padding=0):
    rows = np.pad(np.array(rows, np.uint8), ((0, 0), (0, padding)))
    layout = {"width": WIDTH, "height": HEIGHT, "step": rows.shape[1]}
    return SimpleNamespace(encoding=encoding, data=rows.tobytes(), is_bigendian=False, **layout)


@pytest.mark.parametrize("padding", [0, 5])
@pytest.mark.parametrize("encoding", RAW_ROWS)
def test_raw_encoding_decodes_to_expected_color(encoding, padding):
    image = decode_image_message(make_raw_message(encoding, RAW_ROWS[encoding], padding))
    assert image.shape == (HEIGHT, WIDTH, 3)
    assert np.abs(image - np.array(COLOR)).max() <= 3


def test_nv12_accepts_step_that_includes_chroma():
    message = make_raw_message("nv12", RAW_ROWS["nv12"])
    message.step = WIDTH * 3 // 2
    assert np.abs(decode_image_message(message) - np.array(COLOR)).max() <= 3


@pytest.mark.parametrize("bits", [10, 12, 16])
def test_mono16_brightness_is_independent_of_sensor_depth(bits):
    rows = np.full((HEIGHT, WIDTH), 200 << bits - 8, "<u2").view(np.uint8)
    assert (decode_image_message(make_raw_message("mono16", rows)) == 200).all()


@pytest.mark.parametrize(
    ("overrides", "error"),
    [
        ({"step": 10}, "step of 10"),
        ({"step": 40}, "step of 40"),
        ({"data": bytes(40 * HEIGHT)}, "640 bytes with a step of 32"),
        ({"data": bytes(100)}, "100 bytes"),
        ({"encoding": "32FC1"}, "'32FC1'"),
        ({"width": 50000}, "8192"),
    ],
)
def test_invalid_raw_message_is_rejected(overrides, error):
    message = make_raw_message("mono8", np.zeros((HEIGHT, WIDTH)))
    with pytest.raises(InputError, match=error):
        decode_image_message(SimpleNamespace(**vars(message) | overrides))


def test_jpeg_truncated_at_any_length_is_rejected(rng):
    jpeg = encode_jpeg(rng.integers(0, 255, (48, 64, 3), np.uint8))
    assert read_jpeg_size(jpeg) == (64, 48)
    for length in range(len(jpeg) - 2):
        with pytest.raises(InputError):
            decode_image(jpeg[:length])


@pytest.mark.parametrize("offset", [20_000, 100_000])
@pytest.mark.parametrize("gap_length", [1400, 40_000])
def test_jpeg_with_missing_scan_data_is_rejected(demo_image, offset, gap_length):
    jpeg = encode_jpeg(demo_image)
    with pytest.raises(InputError, match="corrupt"):
        decode_image(jpeg[:offset] + jpeg[offset + gap_length :])


def test_intact_jpeg_with_missing_block_gray_is_accepted():
    assert (decode_image(encode_jpeg(np.full((48, 64, 3), 128, np.uint8))) == 128).all()


@pytest.mark.parametrize("suffix", [".png", ".bmp", ".webp", ".tiff"])
def test_truncated_lossless_file_is_rejected(rng, suffix):
    noise = rng.integers(0, 255, (32, 32, 3), np.uint8)
    data = cv2.imencode(suffix, noise)[1].tobytes()
    assert (decode_image(data) == noise).all()
    for length in [*range(40), len(data) // 2]:
        with pytest.raises(InputError):
            decode_image(data[:length])


def make_oversized_header(suffix):
    data = bytearray(cv2.imencode(suffix, np.zeros((17, 19), np.uint8))[1])
    if suffix == ".webp":  # lossless: 14 bits for each side, minus one
        struct.pack_into("<I", data, 21, 15999 | 15999 << 14)
    elif suffix == ".tiff":
        [offset] = struct.unpack_from("<I", data, 4)
        for entry in (0, 1):
            struct.pack_into("<H", data, offset + 10 + 12 * entry, 16000)
    else:
        layout = {".png": ">II", ".bmp": "<ii", ".jpg": ">HH"}[suffix]
        offset = {".png": 16, ".bmp": 18, ".jpg": data.find(b"\xff\xc0") + 5}[suffix]
        struct.pack_into(layout, data, offset, 16000, 16000)
    return bytes(data)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".bmp", ".webp", ".tiff"])
def test_oversized_image_or_mask_is_rejected_by_header(tmp_path, suffix):
    (path := tmp_path / f"huge{suffix}").write_bytes(make_oversized_header(suffix))
    with pytest.raises(InputError, match=r"16000 x 16000.* 8192"):
        decode_image(path.read_bytes())
    with pytest.raises(InputError, match=r"huge.*16000 x 16000.* 8192"):
        Mask(path)


@pytest.fixture(scope="module")
def reference_boxes(model, demo_image):
    return detect_people(model, demo_image, 0.3)


def assert_same_detections(model, expected, message):
    actual = detect_people(model, decode_image_message(message), 0.3)
    assert compute_recall(expected.xywha[expected.scores > 0.6], actual.xywha) == 1
    assert compute_recall(actual.xywha[actual.scores > 0.6], expected.xywha) == 1


@pytest.mark.parametrize(
    "encoding",
    [
        *("rgb8", "bgr8", "bgra8", "rgb16", "mono8", "mono16", "yuyv", "uyvy", "nv12", "nv21"),
        *("bayer_rggb8", "bayer_gbrg8", "bayer_bggr16", "bayer_grbg16"),
    ],
)
def test_padded_big_endian_message_preserves_detections(
    model, demo_image, reference_boxes, encoding
):
    pixels = np.pad(convert_from_bgr(demo_image, encoding), ((0, 0), (0, 7)), constant_values=255)
    rows = np.ascontiguousarray(pixels, pixels.dtype.newbyteorder(">")).view(np.uint8)
    layout = {"width": 1024, "height": 1024, "step": rows.shape[1]}
    message = SimpleNamespace(encoding=encoding, data=rows.tobytes(), is_bigendian=True, **layout)
    assert_same_detections(model, reference_boxes, message)


@pytest.mark.parametrize(
    ("format_field", "encoding", "suffix"),
    [
        ("png", "bgr8", ".png"),
        ("rgb8; jpeg compressed bgr8", "bgr8", ".jpg"),
        ("bgr8; jpeg compressed rgb8", "rgb8", ".jpg"),
        ("rgb16; png compressed bgr16", "bgr16", ".png"),
        ("mono16; png compressed ", "mono16", ".png"),
        ("bayer_rggb8; jpeg compressed ", "bayer_rggb8", ".jpg"),
        ("bayer_rggb8; jpeg compressed mono8", "mono8", ".jpg"),
        ("bayer_gbrg16; png compressed ", "bayer_gbrg16", ".png"),
    ],
)
def test_image_transport_format_preserves_detections_and_color(
    model, demo_image, reference_boxes, format_field, encoding, suffix
):
    data = cv2.imencode(suffix, convert_from_bgr(demo_image, encoding).reshape(1024, 1024, -1))[1]
    message = SimpleNamespace(format=format_field, data=data)
    assert_same_detections(model, reference_boxes, message)
    if "mono" not in encoding:
        mean_color = to_image(decode_image_message(message)).mean((0, 1))
        assert mean_color == pytest.approx(demo_image.mean((0, 1)), abs=1.5)
