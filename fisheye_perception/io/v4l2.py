"""Reads a V4L2 device's pixel format, which FFmpeg would replace with its own preference."""

import ctypes
import fcntl
import os
from contextlib import suppress

_VIDEO_CAPTURE = 1  # V4L2_BUF_TYPE_VIDEO_CAPTURE
_INPUT_FORMATS_BY_FOURCC = {
    b"MJPG": "mjpeg",
    b"JPEG": "mjpeg",
    b"H264": "h264",
    b"YUYV": "yuyv422",
    b"UYVY": "uyvy422",
    b"YU12": "yuv420p",
    b"NV12": "nv12",
    b"BGR3": "bgr24",
    b"RGB3": "rgb24",
    b"GREY": "gray",
}


class _Format(ctypes.Structure):
    """`struct v4l2_format`, whose 200-byte union is aligned like a pointer."""

    _fields_ = (
        ("type", ctypes.c_uint32),
        ("_alignment", ctypes.c_void_p * 0),
        ("size", ctypes.c_uint32 * 2),
        ("fourcc", ctypes.c_char * 4),
        ("_remainder", ctypes.c_char * 188),
    )


VIDIOC_G_FMT = 0xC0005604 | ctypes.sizeof(_Format) << 16  # _IOWR('V', 4, struct v4l2_format)


def read_format_options(device_path: str) -> dict[str, str]:
    """Return the FFmpeg options that keep the device's current format, if that is known."""
    current = _Format(type=_VIDEO_CAPTURE)
    with suppress(OSError):  # FFmpeg reports why it cannot open the device
        descriptor = os.open(device_path, os.O_RDWR | os.O_NONBLOCK)
        try:
            fcntl.ioctl(descriptor, VIDIOC_G_FMT, current)
        finally:
            os.close(descriptor)
    input_format = _INPUT_FORMATS_BY_FOURCC.get(current.fourcc)
    return {"input_format": input_format} if input_format else {}
