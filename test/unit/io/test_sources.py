import struct

import numpy as np
import pytest
from support.cameras import TEXTURE

from fisheye_perception.errors import InputError
from fisheye_perception.io.image_codec import decode_downscaled, decode_unchanged, encode_jpeg
from fisheye_perception.io.sources import open_source

JPEG = encode_jpeg(np.zeros((32, 32, 3), np.uint8))


def test_directory_is_read_in_natural_order_without_other_files(tmp_path):
    for name in ("10.jpg", "9.JPG", "._9.jpg", "Thumbs.db"):
        (tmp_path / name).write_bytes(JPEG)
    frames = open_source(str(tmp_path), 2).read_frames()
    assert [(frame.image_id, frame.timestamp) for frame in frames] == [("9", 0), ("10", 0.5)]


def test_jpeg_file_is_not_encoded_again(tmp_path):
    (path := tmp_path / "image.jpg").write_bytes(JPEG)
    [frame] = open_source(str(path), 2).read_frames()
    assert frame.encode_jpeg() == (JPEG, (32, 32))


def test_directory_with_duplicate_image_ids_is_rejected(tmp_path):
    for name in ("1.jpg", "1.png"):
        (tmp_path / name).write_bytes(JPEG)
    with pytest.raises(InputError, match="2 images are named 1"):
        open_source(str(tmp_path), 2)


@pytest.mark.parametrize(
    ("name", "message"),
    [("missing.mp4", "no such file"), ("notes.txt", "video"), ("", "contains no images")],
)
def test_invalid_source_error_names_path(tmp_path, name, message):
    (tmp_path / "notes.txt").write_text("some text\n" * 100)
    with pytest.raises(InputError, match=f"{tmp_path / name}: .*{message}"):
        open_source(str(tmp_path / name), 2)


@pytest.mark.parametrize(
    "address",
    [
        "ftp://admin:hunter2@127.0.0.1/a",
        "admin:hunter2@127.0.0.1/a",
        "ftp://127.0.0.1/?key=hunter2",
    ],
)
def test_invalid_address_error_omits_secret(address):
    with pytest.raises(InputError, match=r"127\.0\.0\.1") as error:
        open_source(address, 2)
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize("byte_order", "<>")
@pytest.mark.parametrize(("orientation", "turn_count"), [(1, 0), (3, 2), (6, -1), (8, 1)])
def test_exif_orientation_is_applied(tmp_path, orientation, turn_count, byte_order):
    directory = struct.pack(f"{byte_order}HIHHHIHHI", 42, 8, 1, 0x0112, 3, 1, orientation, 0, 0)
    exif = b"Exif\0\0" + (b"II" if byte_order == "<" else b"MM") + directory
    segment = b"\xff\xe1" + struct.pack(">H", len(exif) + 2) + exif
    jpeg = encode_jpeg(TEXTURE)
    (path := tmp_path / "image.jpg").write_bytes(jpeg[:2] + segment + jpeg[2:])
    [frame] = open_source(str(path), 2).read_frames()
    expected = np.rot90(TEXTURE, turn_count).astype(int)
    published, size = frame.encode_jpeg()
    assert size == decode_downscaled(frame.load(), 16)[1] == expected.shape[1::-1]
    for image in (frame.decode_image(), decode_unchanged(published)):
        assert np.abs(image - expected).mean() < 10
