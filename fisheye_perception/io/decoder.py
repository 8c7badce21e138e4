"""Decodes a video's packets to frames, and drops the corrupt ones."""

import itertools
import logging
import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import av

from fisheye_perception.io.frame import Frame
from fisheye_perception.io.image_codec import check_image_size, encode_jpeg
from fisheye_perception.types import BgrImage, ImageContent, LazyImage

WARNING_INTERVAL_SECONDS = 60.0

log = logging.getLogger(__name__)


class VideoImage(LazyImage):
    """Keeps its JPEG and its pixels, because a static stream repeats its frames."""

    def __init__(self, frame: av.VideoFrame) -> None:
        self.size = check_image_size((frame.width, frame.height))
        self._frame = frame
        self._lock = threading.Lock()  # a frame has one scaler, and two threads may share it
        self._images: dict[int, BgrImage] = {}
        self._jpeg = b""

    def to_bgr(self, downscale_factor: int = 1) -> BgrImage:
        """Return the pixels, which are downscaled before their color is converted."""
        with self._lock:
            if downscale_factor not in self._images:
                self._images[downscale_factor] = convert_to_bgr(self._frame, downscale_factor)
            return self._images[downscale_factor]

    def to_jpeg(self) -> bytes:
        """Return the full-size image as a JPEG."""
        self._jpeg = self._jpeg or encode_jpeg(self.to_bgr())
        return self._jpeg


class DecodedFrame(NamedTuple):
    """An intact frame. `frame_index` counts the corrupt ones too."""

    frame_index: int
    presentation_time: float | None
    is_key_frame: bool
    load: Callable[[], ImageContent]

    def to_frame(self, timestamp: float) -> Frame:
        """Return the frame at `timestamp`, named by its 1-based index."""
        file_name = f"{self.frame_index + 1:06d}.jpg"
        return Frame(timestamp, file_name, self.load, is_key_frame=self.is_key_frame)


class VideoDecoder:
    """Rejects frames from an error to the next key frame, as error concealment hides people.

    `name` is the source's name in warnings. `convert` replaces the plain conversion to BGR, and
    also applies to MJPEG, whose packets are otherwise passed on as JPEG files.
    """

    def __init__(
        self,
        stream: av.VideoStream,
        name: str,
        convert: Callable[[av.VideoFrame], BgrImage] | None = None,
    ) -> None:
        self._stream = stream
        self._name = name
        self._convert = convert
        self._passes_jpeg = stream.codec_context.name == "mjpeg" and not convert
        self._indices = itertools.count()
        self.is_corrupt = False
        self._last_warning_time = -math.inf
        self._has_intact_frame = False
        stream.codec_context.thread_count = 1  # multithreaded H.264 does not report errors
        if stream.codec_context.name in ("hevc", "mjpeg"):  # these do not flag errors by default
            stream.codec_context.options["err_detect"] = "explode+crccheck"

    def decode(self, packet: av.Packet) -> list[DecodedFrame]:
        """Return the intact frames that `packet` completes. An empty packet ends the video."""
        if self._passes_jpeg:
            load = partial(bytes, packet)
            frame = DecodedFrame(next(self._indices), get_packet_time(packet), True, load)
            return [frame] if packet.size else []
        video_frames = self._decode_packet(packet)
        if not video_frames and self.is_corrupt and packet.size:
            self._drop_frame()
        return list(filter(None, map(self._validate_frame, video_frames)))

    def discard_references(self) -> None:
        """Discard all earlier frames, so that decoding can restart at a key frame."""
        codec = self._stream.codec_context
        with suppress(av.FFmpegError):
            codec.decode(None)  # or a failed frame is output later, without a flag
        codec.flush_buffers()

    def _decode_packet(self, packet: av.Packet) -> list[av.VideoFrame]:
        # The H.265 decoder can miss a gap in the data, which the container may have noticed.
        if not (packet.is_corrupt and self._stream.codec_context.name == "hevc"):
            with suppress(av.InvalidDataError):
                return self._stream.decode(packet)
        self.is_corrupt = True
        self.discard_references()
        return []

    def _validate_frame(self, frame: av.VideoFrame) -> DecodedFrame | None:
        self.is_corrupt = frame.is_corrupt or (self.is_corrupt and not frame.key_frame)
        if self.is_corrupt:
            self._drop_frame()
            return None
        self._has_intact_frame = True
        load = partial(self._convert or VideoImage, frame)
        frame_time = _to_seconds(frame.dts if frame.pts is None else frame.pts, self._stream)
        return DecodedFrame(next(self._indices), frame_time, frame.key_frame, load)

    def _drop_frame(self) -> None:
        next(self._indices)
        is_due = time.monotonic() - self._last_warning_time > WARNING_INTERVAL_SECONDS
        if is_due and self._has_intact_frame:  # a stream may start between key frames
            self._last_warning_time = time.monotonic()
            log.warning("%s: skipping corrupt frames until the next key frame", self._name)


def get_packet_time(packet: av.Packet) -> float | None:
    """Return the presentation time in seconds, or else the decoding time, if there is one."""
    return _to_seconds(packet.dts if packet.pts is None else packet.pts, packet)


def _to_seconds(ticks: int | None, owner: av.Packet | av.VideoStream) -> float | None:
    return None if ticks is None or not owner.time_base else float(ticks * owner.time_base)


def convert_to_bgr(frame: av.VideoFrame, downscale_factor: int = 1) -> BgrImage:
    """Return the pixels as stored, with each side divided by `downscale_factor`."""
    size = check_image_size((frame.width, frame.height))
    width, height = (side // downscale_factor for side in size)
    interpolation = "AREA" if downscale_factor > 1 else None
    return frame.reformat(
        width, height, "bgr24", interpolation=interpolation, threads=1
    ).to_ndarray()
