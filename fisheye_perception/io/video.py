"""Reads and writes video files, through PyAV."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from functools import partial
from pathlib import Path

import av
import cv2
import numpy as np
from av.container import InputContainer

from fisheye_perception.config.camera import CameraConfig
from fisheye_perception.config.secrets import redact_url
from fisheye_perception.errors import InputError
from fisheye_perception.io.container import open_container
from fisheye_perception.io.decoder import VideoDecoder, convert_to_bgr
from fisheye_perception.io.frame import Frame
from fisheye_perception.io.freeze import FreezeDetector, reject_frozen_frames
from fisheye_perception.io.image_codec import check_image_size
from fisheye_perception.types import Array, BgrImage, ImageSize

VIDEO_SUFFIXES = (".mp4", ".mkv", ".mov", ".avi")
DEFAULT_FPS = 25.0
MAX_FPS = 1000  # a header with this rate or more states only its clock's resolution
MIN_INTACT_FRACTION = 0.95  # of the stated duration; less is reported as truncation
MAX_GAP_SECONDS = 13 * 3600  # half of MPEG-TS's range, beyond which a gap is a step back
_UNTIMED_FORMATS = ("h264", "hevc", "mjpeg", "jpeg_pipe")

log = logging.getLogger(__name__)


class VideoFile:
    """A recording, oriented and scaled as a player shows it.

    Timestamps are the file's presentation times, starting at zero. `fps` applies if the file
    states no frame rate. `camera` gives the freeze timeout and the calibrated image size.
    """

    def __init__(
        self, path: Path, fps: float = DEFAULT_FPS, camera: CameraConfig | None = None
    ) -> None:
        self._path = path
        self._freeze_timeout = camera.freeze_timeout if camera else 0
        with self._open() as (container, stream):
            is_timed = container.format.name not in _UNTIMED_FORMATS
            # For a bare stream, `average_rate` is FFmpeg's default and not the header's.
            rates = [stream.average_rate, stream.guessed_rate] if is_timed else []
            rates.append(stream.codec_context.framerate)
            stated_fps = next((rate for rate in rates if rate and rate < MAX_FPS), None)
            self.fps = float(stated_fps or fps)
            if not stated_fps:
                log.warning("%s: states no frame rate, so `fps` applies: %g", path, fps)
            self._create_timeline = partial(_Timeline, self.fps, is_timed)
            self.duration = self._measure_duration(container, stream)
            self.frame_count = stream.frames or round(self.duration * self.fps)
        with self._open() as (container, stream):
            self._convert = _create_converter(container, stream, camera)

    def read_frames(self) -> Iterator[Frame]:
        """Yield every intact frame, named by its 1-based index."""
        detector = FreezeDetector(self._freeze_timeout, is_encoded=True)
        return reject_frozen_frames(self._decode_frames(), detector)

    def _measure_duration(self, container: InputContainer, stream: av.VideoStream) -> float:
        # FFmpeg estimates the duration of these formats from their first and last timestamps.
        may_jump = container.format.flags & av.format.Flags.ts_discont.value
        if container.duration and not may_jump and container.format.name not in _UNTIMED_FORMATS:
            if stream.duration and stream.time_base:
                return float(stream.duration * stream.time_base)
            # The container's may be an end time, or that of the audio.
            if not container.start_time and len(container.streams) == 1:
                return container.duration / av.time_base
        timeline = self._create_timeline()
        for index, packet in enumerate(container.demux(stream)):
            if packet.size:
                dts = packet.dts  # unlike presentation times, these are in order
                timeline.update(index, None if dts is None else float(dts * packet.time_base))
        return timeline.duration

    def _decode_frames(self) -> Iterator[Frame]:
        timeline = self._create_timeline()
        # FFmpeg's guesses for missing presentation times ignore reordering, in AVI for example.
        with self._open(fflags="nofillin") as (container, stream):
            decoder = VideoDecoder(stream, str(self._path), self._convert)
            for packet in container.demux(stream):
                for frame in decoder.decode(packet):
                    timestamp = timeline.update(frame.frame_index, frame.presentation_time)
                    yield frame.to_frame(timestamp)
        if not timeline.duration:
            cause = "it is corrupt or encrypted, or has no key frame"
            raise InputError(f"{self._path}: has no intact frame: {cause}")
        if timeline.duration < MIN_INTACT_FRACTION * self.duration - 1:
            message = "%s: is truncated or corrupt: only %.1f s of its %.1f s can be decoded"
            log.warning(message, self._path, timeline.duration, self.duration)

    @contextmanager
    def _open(self, **options: str) -> Iterator[tuple[InputContainer, av.VideoStream]]:
        options["protocol_whitelist"] = "file"  # a playlist must not open network connections
        name = redact_url(str(self._path))
        try:
            with open_container(str(self._path.absolute()), name, options) as opened:
                yield opened
        except InputError:
            if _is_mp4_without_index(self._path):
                raise InputError(
                    f"{name}: the MP4 has no index (moov box): its recording or copy is "
                    "unfinished; export it again"
                ) from None
            raise


class _Timeline:
    """Maps a file's times to seconds from its start, across joined parts and clock steps."""

    def __init__(self, fps: float, is_timed: bool) -> None:
        self._frame_interval = 1 / fps
        self._is_timed = is_timed
        self._offset = math.inf
        self._previous: tuple[int, float] | None = None
        self.duration = 0.0

    def update(self, frame_index: int, file_time: float | None) -> float:
        previous_index, previous_timestamp = self._previous or (frame_index, 0.0)
        timestamp = previous_timestamp + (frame_index - previous_index) * self._frame_interval
        if self._is_timed and file_time is not None:
            if not 0 <= file_time + self._offset - previous_timestamp < MAX_GAP_SECONDS:
                self._offset = timestamp - file_time
            timestamp = file_time + self._offset
        self._previous = frame_index, timestamp
        self.duration = timestamp + self._frame_interval
        return timestamp


def _is_mp4_without_index(path: Path) -> bool:
    """Walk the top-level boxes, each of which starts with its size and its type."""
    box_types: list[bytes] = []
    with suppress(OSError, ValueError, OverflowError), path.open("rb") as file:
        file_size = path.stat().st_size
        offset = 0
        while len(header := file.read(16)) >= 8:
            size = int.from_bytes(header[:4])
            size = int.from_bytes(header[8:]) if size == 1 else size
            offset += size
            if not box_types or offset <= file_size:
                box_types.append(header[4:8])
            if size < 8 or box_types[0] != b"ftyp":
                break
            file.seek(offset)
    return box_types[:1] == [b"ftyp"] and b"moov" not in box_types


def _create_converter(
    container: InputContainer, stream: av.VideoStream, camera: CameraConfig | None
) -> Callable[[av.VideoFrame], BgrImage] | None:
    """Return the conversion that applies the display matrix and the pixel aspect ratio, if any."""
    matrix: Array = np.eye(2)
    width, height = stream.codec_context.width, stream.codec_context.height
    with suppress(av.InvalidDataError):
        frame = next(container.decode(stream), None)
        if frame and (side_data := frame.side_data.get("DISPLAYMATRIX")):
            matrix = np.frombuffer(bytes(side_data), np.int32).reshape(3, 3)[:2, :2]
    is_transposed = abs(matrix[0, 1]) > abs(matrix[0, 0])
    x_sign, y_sign = np.where((matrix[::-1] if is_transposed else matrix).diagonal() < 0, -1, 1)
    pixel_aspect = float(stream.sample_aspect_ratio or 1)
    if (pixel_aspect, is_transposed, x_sign, y_sign) == (1, False, 1, 1):
        return None
    size = round(width * pixel_aspect), height
    display_size = (size[1], size[0]) if is_transposed else size
    if _is_calibrated_for(camera, (width, height)) and not _is_calibrated_for(camera, display_size):
        return None

    def convert(frame: av.VideoFrame) -> BgrImage:
        image = convert_to_bgr(frame)
        if pixel_aspect != 1:
            image = cv2.resize(image, check_image_size(size))
        image = image.swapaxes(0, 1) if is_transposed else image
        return np.ascontiguousarray(image[::y_sign, ::x_sign])

    return convert


def _is_calibrated_for(camera: CameraConfig | None, size: ImageSize) -> bool:
    with suppress(InputError):
        return bool(camera and camera.lens and camera.lens.resize(size))
    return False


@contextmanager
def open_video_writer(path: Path, fps: float) -> Iterator[Callable[[BgrImage], None]]:
    """Yield a function that appends an image as H.264, scaled to the size of the first."""
    with av.open(str(path.absolute()), "w") as container:
        rate = Fraction(fps).limit_denominator(1001)
        stream = container.add_stream("h264", rate, options={"crf": "22", "preset": "veryfast"})
        codec = stream.codec_context

        def append_image(image: BgrImage) -> None:
            if not codec.is_open:  # yuv420p needs even sides
                codec.height, codec.width = (side // 2 * 2 for side in image.shape[:2])
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "bgr24")))

        yield append_image
        if codec.is_open:
            container.mux(stream.encode())
