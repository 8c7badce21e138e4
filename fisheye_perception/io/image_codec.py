"""Decoding, normalization and encoding of images. Invalid data raises InputError."""

import io
import re
import struct
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from fisheye_perception.errors import InputError
from fisheye_perception.files import read_bytes_limited
from fisheye_perception.types import Array, BgrImage, ImageContent, ImageSize, LazyImage

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff")
MAX_FILE_BYTES = 256 * 2**20
MIN_SIDE_PIXELS = 16
MAX_SIDE_PIXELS = 8192
JPEG_QUALITY = 90
TARGET_BRIGHTNESS = 120  # the 90th percentile of the training images' levels
MAX_BRIGHTNESS_GAIN = 12.0
_DOWNSCALE_FLAGS = {4: cv2.IMREAD_REDUCED_COLOR_4, 2: cv2.IMREAD_REDUCED_COLOR_2}
_MISSING_BLOCK_LEVEL = 128  # libjpeg fills the blocks that have no data with this gray
_CORRUPT_JPEG_MESSAGE = "the JPEG is truncated or corrupt"
_UNREADABLE_MESSAGE = "not a readable image"
# The directory entry of the orientation tag (0x0112, one SHORT), in either byte order.
_EXIF_ORIENTATION = re.compile(
    rb"\x01\x12\0\x03\0\0\0\x01\0([\x01-\x08])|\x12\x01\x03\0\x01\0\0\0([\x01-\x08])\0"
)

# Channel count and conversion to BGR. OpenCV names a Bayer pattern by its second row.
_CHANNEL_LAYOUTS = {
    "bgr": (3, None),
    "rgb": (3, cv2.COLOR_RGB2BGR),
    "bgra": (4, cv2.COLOR_BGRA2BGR),
    "rgba": (4, cv2.COLOR_RGBA2BGR),
    "mono": (1, cv2.COLOR_GRAY2BGR),
    "bayer_rggb": (1, cv2.COLOR_BayerBG2BGR),
    "bayer_bggr": (1, cv2.COLOR_BayerRG2BGR),
    "bayer_gbrg": (1, cv2.COLOR_BayerGR2BGR),
    "bayer_grbg": (1, cv2.COLOR_BayerGB2BGR),
}
_ENCODINGS = {
    **{f"{name}{bits}": layout for name, layout in _CHANNEL_LAYOUTS.items() for bits in (8, 16)},
    # cv_bridge's `passthrough`, in OpenCV's channel order. 16UC1 is a depth image (REP 118).
    "8UC1": _CHANNEL_LAYOUTS["mono"],
    **dict.fromkeys(("8UC3", "16UC3"), _CHANNEL_LAYOUTS["bgr"]),
    **dict.fromkeys(("8UC4", "16UC4"), _CHANNEL_LAYOUTS["bgra"]),
    "yuv422": (2, cv2.COLOR_YUV2BGR_UYVY),
    "uyvy": (2, cv2.COLOR_YUV2BGR_UYVY),
    "yuv422_yuy2": (2, cv2.COLOR_YUV2BGR_YUY2),
    "yuyv": (2, cv2.COLOR_YUV2BGR_YUY2),
    "nv12": (1, cv2.COLOR_YUV2BGR_NV12),
    "nv21": (1, cv2.COLOR_YUV2BGR_NV21),
}


def read_image_bytes(path: Path) -> bytes:
    """Read an image file of at most MAX_FILE_BYTES, without decoding it."""
    return read_bytes_limited(path, MAX_FILE_BYTES)


def check_image_size(size: ImageSize, min_side: int = MIN_SIDE_PIXELS) -> ImageSize:
    """Return `size` (width, height) if it is within the limits. Call this before allocating."""
    if not min_side <= min(size) <= max(size) <= MAX_SIDE_PIXELS:
        raise InputError(
            f"the image is {size[0]} x {size[1]}; "
            f"each side must be {min_side} to {MAX_SIDE_PIXELS} pixels"
        )
    return size


def is_jpeg(data: bytes) -> bool:
    """Check the magic number, since file names and format fields are often wrong."""
    return data.startswith(b"\xff\xd8")


def read_jpeg_size(data: bytes, min_side: int = MIN_SIDE_PIXELS) -> ImageSize:
    """Return (width, height) as displayed. Reject truncation, which would hide people."""
    (width, height), orientation = _read_jpeg_header(data)
    return check_image_size((height, width) if orientation > 4 else (width, height), min_side)


def is_upright_jpeg(data: bytes) -> bool:
    """Return whether `data` is a JPEG that looks the same whether or not EXIF is applied."""
    return is_jpeg(data) and _read_jpeg_header(data)[1] == 1


def _read_jpeg_header(data: bytes) -> tuple[ImageSize, int]:
    """Return the stored size and the EXIF orientation, of which 5 to 8 transpose the image."""
    offset = 2
    orientation = 1
    while offset + 9 <= len(data) and data[offset] == 0xFF:
        marker, length, _, height, width = struct.unpack_from(">BHBHH", data, offset + 1)
        if 0xC0 <= marker <= 0xCF and marker not in (0xC4, 0xC8, 0xCC):  # start of frame
            if data.rfind(b"\xff\xd9", offset) < 0:
                break
            return (width, height), orientation
        is_exif = marker == 0xE1 and data.startswith(b"Exif", offset + 4)
        if is_exif and (match := _EXIF_ORIENTATION.search(data, offset, offset + 2 + length)):
            orientation = ord(match[1] or match[2])
        offset += 1 if marker == 0xFF else 2 + length
    raise InputError(_CORRUPT_JPEG_MESSAGE)


def to_image(content: ImageContent) -> BgrImage:
    """Return the pixels, decoding `content` if it is encoded."""
    if isinstance(content, LazyImage):
        return content.to_bgr()
    return decode_image(content) if isinstance(content, bytes) else content


def read_image_size(content: ImageContent) -> ImageSize:
    """Return (width, height) as displayed. A JPEG or a video frame is not converted for it."""
    if isinstance(content, LazyImage):
        return content.size
    if isinstance(content, bytes) and is_jpeg(content):
        return read_jpeg_size(content)
    height, width = to_image(content).shape[:2]
    return width, height


def decode_downscaled(content: ImageContent, min_side: int) -> tuple[BgrImage, ImageSize]:
    """Return the pixels and the original size. The pixels must not be modified.

    A JPEG or a video frame is halved while it keeps `min_side`.
    """
    if isinstance(content, LazyImage) or (isinstance(content, bytes) and is_jpeg(content)):
        size = read_image_size(content)
        for factor, flag in _DOWNSCALE_FLAGS.items():
            if min(size) >= factor * min_side:
                if isinstance(content, LazyImage):
                    return content.to_bgr(factor), size
                return decode_image(content, flag), size
    image = to_image(content)
    return image, (image.shape[1], image.shape[0])


def decode_image(data: bytes, color_flag: int = cv2.IMREAD_COLOR) -> BgrImage:
    """Decode an image file to 8 bits, with its EXIF orientation applied."""
    flags = color_flag | cv2.IMREAD_ANYDEPTH
    return _convert_to_uint8(_decode_file(data, flags, MIN_SIDE_PIXELS))


def decode_unchanged(data: bytes) -> Array:
    """Decode an image file with its own channels and bit depth, and no minimum size."""
    return _decode_file(data, cv2.IMREAD_UNCHANGED, min_side=1)


def encode_jpeg(image: BgrImage) -> bytes:
    """Encode an image at JPEG_QUALITY."""
    return cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY])[1].tobytes()


def normalize_brightness(image: BgrImage) -> tuple[BgrImage, float]:
    """Return `image` and the gain applied to it, which is 1 unless it is underexposed."""
    step = max(len(image) // 48, 1)
    level = float(np.percentile(image[::step, ::step], 90))
    gain = min(TARGET_BRIGHTNESS / max(level, 1), MAX_BRIGHTNESS_GAIN)
    return (cv2.convertScaleAbs(image, alpha=gain), gain) if gain > 1 else (image, 1)


def decode_image_message(message: Any) -> ImageContent:  # noqa: ANN401
    """Return the pixels of an Image or the bytes of a CompressedImage, from rclpy or rosbags."""
    if hasattr(message, "encoding"):
        check_image_size((message.width, message.height))
        return _convert_to_bgr(_unpack_raw_image(message), message.encoding)
    data = bytes(message.data)
    # image_transport writes `rgb8; jpeg compressed bgr8`, where the last encoding is optional.
    original_encoding, _, compression = message.format.partition(";")
    stored_encoding = compression.partition("compressed")[2].strip()
    if "tiff" in compression:  # the only format for which it keeps the original channel order
        stored_encoding = stored_encoding or original_encoding
    if stored_encoding.startswith("rgb"):
        return _convert_to_bgr(decode_image(data), "rgb8")
    encoding = stored_encoding or original_encoding
    if encoding in _ENCODINGS and encoding.startswith("bayer"):
        pixels = decode_image(data, cv2.IMREAD_ANYCOLOR)
        return _convert_to_bgr(pixels, encoding) if pixels.ndim == 2 else pixels
    return data


def _unpack_raw_image(message: Any) -> Array:  # noqa: ANN401
    """Return an Image's channels as uint8, without row padding."""
    encoding, width, height, step = message.encoding, message.width, message.height, message.step
    if encoding not in _ENCODINGS:
        raise InputError(f"the encoding is {encoding!r}; expected one of {', '.join(_ENCODINGS)}")
    byte_order = ">" if message.is_bigendian else "<"
    dtype = np.dtype(f"{byte_order}u2" if "16" in encoding else "u1")
    data = np.frombuffer(message.data, np.uint8)
    row_count = height
    if encoding.startswith("nv"):
        row_count = height * 3 // 2
        if len(data) == height * step == row_count * width:
            step = width  # the driver inflated `step` so that len(data) == height * step
    row_bytes = width * _ENCODINGS[encoding][0] * dtype.itemsize
    # Like cv_bridge, reject surplus bytes too: too small a step would shear the image.
    if step < row_bytes or len(data) != row_count * step:
        raise InputError(
            f"{len(data)} bytes with a step of {step} are not a {width} x {height} {encoding} image"
        )
    pixels = np.ascontiguousarray(data.reshape(row_count, step)[:, :row_bytes]).view(dtype)
    return _convert_to_uint8(pixels.reshape(row_count, width, -1))


def _convert_to_uint8(pixels: Array) -> Array:
    """Scale by the maximum, since no format says whether a sensor uses 10, 12 or 16 bits."""
    if pixels.dtype == np.uint8:
        return pixels
    if pixels.dtype.kind == "f":
        raise InputError("the image has floating-point pixels; expected 8 or 16 bits")
    max_level = np.atleast_3d(pixels)[..., :3].max()  # alpha always uses the full range
    return (pixels >> max(int(max_level).bit_length() - 8, 0)).astype(np.uint8)


def _convert_to_bgr(pixels: Array, encoding: str) -> BgrImage:
    _, conversion = _ENCODINGS[encoding]
    try:
        return pixels if conversion is None else cv2.cvtColor(pixels, conversion)
    except cv2.error:
        raise InputError(f"the encoding {encoding} needs an even width and height") from None


def _decode_file(data: bytes, flags: int, min_side: int) -> Array:
    if is_jpeg(data):
        read_jpeg_size(data, min_side)
    else:
        import imagesize  # OpenCV cannot read a header alone

        size = imagesize.get(io.BytesIO(data), exif_rotation=False)
        if min(size) < 0:
            raise InputError(_UNREADABLE_MESSAGE)
        check_image_size(size, min_side)
    try:
        pixels = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    except cv2.error:
        pixels = None
    if pixels is None:
        raise InputError(_UNREADABLE_MESSAGE)
    corners = pixels[[0, 0, -1, -1], [0, -1, 0, -1]].reshape(4, -1)  # any can be the last block
    if is_jpeg(data) and (corners == _MISSING_BLOCK_LEVEL).all(1).any() and _has_data_gap(data):
        raise InputError(_CORRUPT_JPEG_MESSAGE)
    return pixels


def _has_data_gap(jpeg: bytes) -> bool:
    """Detect missing scan data with FFmpeg, since OpenCV only prints a warning."""
    import av  # slow to import, and rarely needed

    decoder = av.CodecContext.create("mjpeg", "r")
    decoder.options = {"err_detect": "explode"}
    try:
        decoder.decode(av.Packet(jpeg))
    except av.FFmpegError:
        return True
    return False
