"""Live cameras: network streams, snapshot URLs and V4L2 devices."""

import errno
import itertools
import math
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager, suppress

import av
from av.container import Flags, InputContainer

from fisheye_perception.config.camera import CameraConfig
from fisheye_perception.config.secrets import expand_url, get_url_scheme, is_device, redact_url
from fisheye_perception.errors import InputError
from fisheye_perception.io.capture_clock import BacklogEstimator
from fisheye_perception.io.container import open_container
from fisheye_perception.io.decoder import DecodedFrame, VideoDecoder, get_packet_time
from fisheye_perception.io.frame import Frame
from fisheye_perception.io.freeze import (
    MAX_KEY_FRAME_INTERVAL_SECONDS,
    FreezeDetector,
    reject_frozen_frames,
)
from fisheye_perception.io.rtp import ACCESS_UNIT_DELIMITERS, assemble_frames
from fisheye_perception.io.static_scene import StaticSceneDecoder
from fisheye_perception.io.tls import check_certificate, resolve_ca_file
from fisheye_perception.io.v4l2 import read_format_options

STREAM_TIMEOUT_SECONDS = 5.0  # to connect, or to receive any data
KEY_FRAME_TIMEOUT_SECONDS = MAX_KEY_FRAME_INTERVAL_SECONDS  # to receive an intact frame
_IMAGE_FORMATS = ("image2", "jpeg_pipe", "mjpeg", "png_pipe", "bmp_pipe", "webp_pipe")
_UNTIMED_FORMATS = (*_IMAGE_FORMATS, "mpjpeg", "h264", "hevc")
_PROBE_OPTIONS = {"analyzeduration": "500000", "fpsprobesize": "0"}
_RTSP_OPTIONS = {
    "rtsp_transport": "tcp",  # a lost UDP packet corrupts the image
    "allowed_media_types": "video",
    "probesize": "32",  # one payload: the session description names the codec
    "fflags": "noparse+nofillin",
}


class VideoStream:
    """A live camera. It connects when `read_frames` is iterated.

    A snapshot URL is polled at `fps`. `camera` gives the TLS, decoding and freeze settings.
    """

    frame_count = None
    duration = math.inf

    def __init__(self, address: str, fps: float, camera: CameraConfig | None = None) -> None:
        self.fps = fps
        self.first_frame_timeout = 2 * STREAM_TIMEOUT_SECONDS + KEY_FRAME_TIMEOUT_SECONDS
        self._address = expand_url(address)
        self._name = redact_url(address)
        self._is_rtsp = get_url_scheme(self._address) in ("rtsp", "rtsps")
        self._ca_file = resolve_ca_file(camera.ca_file if camera else None)
        self._verifies_certificate = camera.verify if camera else True
        self._hwaccel = camera.hwaccel if camera else None
        self._may_skip_frames = camera.skip_static_frames if camera else True
        # It outlives a connection, so that reconnecting does not hide a freeze.
        self._freeze_detector = FreezeDetector(camera.freeze_timeout if camera else 0, True)

    def read_frames(self) -> Iterator[Frame]:
        """Yield every frame with its capture time, until the camera disconnects."""
        return reject_frozen_frames(self._receive_frames(False), self._freeze_detector)

    def read_frames_with_repeats(self) -> Iterator[Frame]:
        """Like `read_frames`, but the frames of a static scene may repeat its last key frame."""
        frames = self._receive_frames(self._may_skip_frames)
        return reject_frozen_frames(frames, self._freeze_detector)

    def _receive_frames(self, skips_frames: bool) -> Iterator[Frame]:
        for request_index in itertools.count():
            frame_count = 0
            with self._connect() as (container, stream), ThreadPoolExecutor(1) as executor:
                format_name = container.format.name
                packets = self._demux_packets(container, stream, executor)
                has_timestamps = format_name not in _UNTIMED_FORMATS
                for frame, age in self._decode_packets(
                    packets, stream, has_timestamps, skips_frames
                ):
                    frame_count += 1
                    frame_index = request_index + frame.frame_index
                    yield frame._replace(frame_index=frame_index).to_frame(time.time() - age)
            if frame_count != 1 or format_name not in _IMAGE_FORMATS:
                return
            time.sleep(-time.time() % (1 / self.fps))  # a snapshot: poll on the clock grid

    @contextmanager
    def _connect(self) -> Iterator[tuple[InputContainer, av.VideoStream]]:
        options = _PROBE_OPTIONS | {"tls_verify": str(int(self._verifies_certificate))}
        options |= {"ca_file": self._ca_file} if self._ca_file else {}
        options |= _RTSP_OPTIONS if self._is_rtsp else {}
        options |= read_format_options(self._address) if is_device(self._address) else {}
        timeout = STREAM_TIMEOUT_SECONDS
        try:
            with open_container(
                self._address, self._name, options, timeout, self._hwaccel
            ) as opened:
                yield opened
        except InputError as error:
            if self._verifies_certificate and getattr(error.__context__, "errno", 0) == errno.EIO:
                check_certificate(self._address, self._name, self._ca_file, timeout)
            raise

    def _has_access_units(self, stream: av.VideoStream) -> bool:
        return self._is_rtsp and stream.codec_context.name in ACCESS_UNIT_DELIMITERS

    def _demux_packets(
        self, container: InputContainer, stream: av.VideoStream, executor: Executor
    ) -> Iterator[av.Packet]:
        if self._has_access_units(stream):
            yield from assemble_frames(self._wait_for_payloads(container, stream), stream, executor)
            return
        container.flags &= ~(Flags.no_parse.value | Flags.no_fillin.value)
        try:
            yield from container.demux()  # all streams: audio can continue after the video stops
        except av.FFmpegError as error:
            # This is how FFmpeg reports the end of a snapshot that has no Content-Length.
            if error.errno != errno.EIO or container.format.name not in _IMAGE_FORMATS:
                raise

    def _wait_for_payloads(
        self, container: InputContainer, stream: av.VideoStream
    ) -> Iterator[av.Packet]:
        """Some servers start a session, and send nothing until the next key frame."""
        deadline = time.monotonic() + KEY_FRAME_TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            with suppress(av.ExitError):
                payloads = container.demux(stream)
                return itertools.chain([next(payloads)], payloads)
        raise InputError(f"{self._name}: sends no video for {KEY_FRAME_TIMEOUT_SECONDS:g} s")

    def _decode_packets(
        self,
        packets: Iterable[av.Packet],
        stream: av.VideoStream,
        has_timestamps: bool,
        skips_frames: bool = False,
    ) -> Iterator[tuple[DecodedFrame, float]]:
        """Yield the intact frames, each with its age in seconds."""
        decoder = VideoDecoder(stream, self._name)
        static_decoder = None
        if skips_frames and self._has_access_units(stream):
            static_decoder = StaticSceneDecoder(decoder, stream.codec_context.name)
        backlog = BacklogEstimator()
        age = 0.0
        last_frame_time = time.monotonic()  # a step of the system clock must not look like a delay
        for packet in packets:
            receive_time = time.monotonic()
            if receive_time - last_frame_time > KEY_FRAME_TIMEOUT_SECONDS:
                raise InputError(
                    f"{self._name}: no intact frame for {KEY_FRAME_TIMEOUT_SECONDS:g} s: "
                    "the stream is corrupt, or its key frames are further apart"
                )
            if packet.stream_index != stream.index:
                continue
            if static_decoder:
                frames = static_decoder.decode(packet, age)
            else:
                frames = decoder.decode(packet)
            if has_timestamps and (packet_time := get_packet_time(packet)) is not None:
                reorder_depth = stream.codec_context.reorder_depth
                age = backlog.update(packet_time, receive_time, reorder_depth)
            for frame in frames:
                yield frame, age
                last_frame_time = time.monotonic()
