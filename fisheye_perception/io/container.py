"""Opens a video file, stream or device with PyAV, and names the cause of a failure."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

import av
from av.codec.hwaccel import HWAccel, HWDevice, hwdevices_available
from av.container import InputContainer

from fisheye_perception.config.secrets import is_device
from fisheye_perception.errors import InputError, prefix_errors
from fisheye_perception.io.image_codec import MAX_SIDE_PIXELS, check_image_size


@contextmanager
def open_container(
    address: str,
    name: str,
    options: dict[str, str],
    timeout: float | None = None,
    hwaccel: str | None = None,
) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    """Yield the container and its video stream.

    An FFmpeg error becomes an InputError that starts with `name`, and has that error as its
    `__context__`. `timeout` is the seconds to open the container, and to read each packet.
    `hwaccel` is the type of the device that decodes, if it is not the CPU.
    """
    deadline = time.monotonic() + (timeout or math.inf)
    input_format = "v4l2" if is_device(address) else None
    options = options | {"max_pixels": str(MAX_SIDE_PIXELS**2)}  # probing decodes a frame
    with prefix_errors(name):
        accelerator = _create_accelerator(hwaccel) if hwaccel else None
    try:
        with av.open(
            address, "r", input_format, options, timeout=timeout, hwaccel=accelerator
        ) as container:
            deadline = math.inf
            with prefix_errors(name):
                stream = _select_video_stream(container)
            yield container, stream
    except av.FFmpegError as error:
        # While RTSP connects, FFmpeg reports a timeout as invalid data.
        timed_out = isinstance(error, av.ExitError) or time.monotonic() >= deadline
        # str(error) contains the whole address, and `strerror` does not.
        cause = f"no data for {timeout:g} s" if timeout and timed_out else error.strerror
        raise InputError(f"{name}: cannot be read as video: {cause}") from None


def _create_accelerator(device_type: str) -> HWAccel:
    """Open the device first, since its errors would otherwise look like the camera's."""
    if device_type not in (available_types := hwdevices_available()):
        raise InputError(
            f"`hwaccel` is {device_type}; this build of PyAV has: {', '.join(available_types)}"
        )
    try:
        HWDevice(device_type)
    except av.FFmpegError as error:
        message = f"`hwaccel` is {device_type}, but no such device can be opened: {error.strerror}"
        raise InputError(message) from None
    # Frames stay on the device, so that only the sampled ones are downloaded.
    return HWAccel(device_type, is_hw_owned=True)


def _select_video_stream(container: InputContainer) -> av.VideoStream:
    cover_art = av.stream.Disposition.attached_pic
    stream = next((s for s in container.streams.video if not s.disposition & cover_art), None)
    if stream is None or container.format.name == "tty":
        raise InputError("contains no video")
    if not (codec := stream.codec_context):
        raise InputError("the video's codec is unsupported; use H.264, H.265 or MJPEG")
    if codec.width:  # a stream may not have reported its size yet
        check_image_size((codec.width, codec.height))
    return stream
