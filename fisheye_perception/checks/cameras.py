"""Probes cameras, and checks each one's connection, images, mask and timestamps."""

import ctypes
import math
import ssl
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

import av
import numpy as np

from fisheye_perception.checks.results import FAILURE, OK, SKIPPED, WARNING, CheckResult
from fisheye_perception.config.camera import CameraConfig
from fisheye_perception.config.room import RoomConfig
from fisheye_perception.config.secrets import find_unset_variables, is_device, is_url
from fisheye_perception.detection.backends.compact import TARGET_CIRCLE_DIAMETER
from fisheye_perception.detection.change_detector import ImagePyramid
from fisheye_perception.detection.image_faults import ImageFaultDetector, is_blank
from fisheye_perception.detection.mask import Mask
from fisheye_perception.detection.visibility import MAX_DARK_LEVEL
from fisheye_perception.errors import InputError, prefix_errors
from fisheye_perception.faults import Fault, FaultCode
from fisheye_perception.geometry.image_circle import Circle, find_circle
from fisheye_perception.io.frame import CameraFaultError
from fisheye_perception.io.image_codec import decode_downscaled, decode_image
from fisheye_perception.io.sources import Source, get_first_frame_timeout
from fisheye_perception.timing import Sampler, get_camera_timeout
from fisheye_perception.types import ImageSize

DISCONNECT_TIMEOUT_SECONDS = 1.0
WARMUP_SECONDS = 0.5  # frames that were buffered while connecting arrive in a burst
MAX_CIRCLE_DISTANCE = 0.03  # between the first image's circle and the last's, in radii
MIN_CIRCLE_DIAMETER_PIXELS = 600
MIN_NOTABLE_DECODE_CORES = 0.05
FRAMES_PER_PERIOD = 2.5  # enough to sample a room's cameras at nearly the same time
MIN_UNMASKED_FRACTION = 0.25
MIN_CLOCK_TOLERANCE_SECONDS = 0.25  # the jitter of frames on a loaded machine
_TIME_ERROR = 5  # the state of an unsynchronized clock in adjtimex(2)


@dataclass(frozen=True)
class ProbeResult:
    """Measurements of one camera. It has `images` unless it has an `error`."""

    error: Exception | None = None
    is_live: bool = False
    image_size: ImageSize = (0, 0)
    fps: float = 0.0  # measured if live; 0 if only one frame arrived
    images: list[tuple[float, bytes]] = field(default_factory=list)  # timestamp and JPEG
    frame_times: list[tuple[float, float]] = field(default_factory=list)  # timestamp, receive time
    circle: Circle | None = None
    decode_seconds: float = 0.0  # CPU time per frame
    encode_seconds: float = 0.0  # CPU time per sampled frame
    has_only_key_frames: bool = True  # between key frames, a codec repeats a static room exactly

    def format_summary(self) -> str:
        """Return the image size, the frame rate and the image circle as one line."""
        rate = f"{self.fps:.3g} frames per second" if self.fps else "unknown frame rate"
        circle = "no fisheye circle"
        if self.circle:
            circle = f"fisheye circle of {2 * max(self.circle.radii):.0f} pixels"
        return f"{self.image_size[0]} x {self.image_size[1]}, {rate}, {circle}"


def get_probe_rate(room_rate: float) -> float:
    """Return the images per second that a probe samples: `room_rate`, clamped to 1 to 4."""
    return min(max(room_rate, 1.0), 4.0)


def probe_sources(
    sources: dict[str, Source], rate: float, duration: float
) -> dict[str, ProbeResult]:
    """Sample the first `duration` seconds of recordings, and the same interval of live cameras."""
    threads = {name: _ProbeThread(source, rate, duration) for name, source in sources.items()}
    start_time = time.monotonic()
    try:
        for name, thread in threads.items():
            deadline = start_time + get_first_frame_timeout(sources[name]) + duration
            thread.completed.wait(max(deadline - time.monotonic(), 0))
    finally:
        for thread in threads.values():
            thread.stopped.set()
        deadline = time.monotonic() + DISCONNECT_TIMEOUT_SECONDS
        for thread in threads.values():  # exiting while a thread is in OpenCV aborts the process
            thread.join(max(deadline - time.monotonic(), 0))
    return {name: thread.get_result() for name, thread in threads.items()}


class _ProbeThread(threading.Thread):
    def __init__(self, source: Source, rate: float, duration: float) -> None:
        super().__init__(daemon=True)
        self._source = source
        self._duration = duration
        self._is_live = source.frame_count is None
        self._sampler = Sampler(rate)
        self._images: deque[tuple[float, bytes]] = deque(maxlen=round(duration * rate) + 1)
        self._image_size = (0, 0)
        self._frame_times: list[tuple[float, float]] = []
        self._encode_durations: list[float] = []
        self._cpu_seconds = 0.0
        self._has_only_key_frames = True
        self._error = InputError("no image arrived")  # reported only if there are no images
        self.completed = threading.Event()
        self.stopped = threading.Event()
        self.start()

    def run(self) -> None:
        try:
            self._read_frames()
        except InputError as error:
            if not self.stopped.is_set():
                self._error = error
                self._images.clear()
        finally:
            self.completed.set()

    def get_result(self) -> ProbeResult:
        images, times = list(self._images), list(self._frame_times)
        if not images:
            return ProbeResult(self._error)
        encode_seconds = sum(self._encode_durations)
        decode_seconds = (self._cpu_seconds - encode_seconds) / len(times)
        encode_seconds /= len(self._encode_durations)
        fps = self._source.fps
        if self._is_live:
            steady_times = [pair for pair in times if pair[1] >= times[0][1] + WARMUP_SECONDS]
            times = steady_times if len(steady_times) > 1 else times
            fps = (len(times) - 1) / max(times[-1][1] - times[0][1], 1e-6)
        try:
            first, last = (find_circle(decode_image(images[index][1])) for index in (0, -1))
        except InputError as error:
            return ProbeResult(error)
        # A circle that moves belongs to the scene, not to the lens.
        circle = last if first and last and first.get_distance(last) < MAX_CIRCLE_DISTANCE else None
        details = decode_seconds, encode_seconds, self._has_only_key_frames
        return ProbeResult(
            None, self._is_live, self._image_size, fps, images, times, circle, *details
        )

    def _read_frames(self) -> None:
        for frame in self._source.read_frames():
            now = time.time()
            cpu_time = time.thread_time()
            if not self._frame_times:
                start_cpu_time = cpu_time  # excludes connecting
            if self.stopped.is_set() or (not self._is_live and frame.timestamp >= self._duration):
                return
            self._frame_times.append((frame.timestamp, now))
            if self._sampler.try_accept(frame.timestamp):
                try:
                    with prefix_errors(frame.file_name):
                        jpeg, self._image_size = frame.encode_jpeg()
                    self._encode_durations.append(time.thread_time() - cpu_time)
                    self._images.append((frame.timestamp, jpeg))
                    self._has_only_key_frames &= frame.is_key_frame
                except InputError as error:
                    self._error = error
            self._cpu_seconds = time.thread_time() - start_cpu_time
            if self._is_live and now - self._frame_times[0][1] >= self._duration:
                self.completed.set()
        if self._is_live:
            raise InputError(f"the stream ended after {len(self._frame_times)} frames")


def check_variables(name: str, *values: object) -> list[CheckResult]:
    """Return a failure for each unset `${NAME}` in the strings among `values`."""
    variables = find_unset_variables(" ".join(text for text in values if isinstance(text, str)))
    advice = "Run `export {}=...` here, and set it wherever the room is launched."
    return [
        CheckResult(FAILURE, name, f"the environment variable {key} is not set", advice.format(key))
        for key in variables
    ]


def check_camera(room: RoomConfig, name: str, probe: ProbeResult) -> Iterator[CheckResult]:
    """Check a camera's images, and its lens size and mask against them."""
    camera = room.cameras[name]
    if probe.error:
        advice = _get_source_advice(camera, probe.error)
        failure = CheckResult(FAILURE, name, str(probe.error), advice)
        yield from check_variables(name, camera.source) or [failure]
    else:
        yield CheckResult(OK, name, probe.format_summary())
        if probe.fps < 0.9 * room.rate:
            status = FAILURE if probe.fps * get_camera_timeout(room.rate) < 1 else WARNING
            message = f"its frame rate is below `rate`, which is {room.rate:g}"
            yield CheckResult(status, name, message, "Raise the camera's, or lower `rate`.")
        yield from _check_images(name, camera, probe)
        yield from _suggest_smaller_stream(name, room.rate, probe)
    try:
        if camera.lens and not probe.error:
            camera.lens.resize(probe.image_size)
    except InputError as error:
        advice = "Restore the camera's calibrated image format, or run `fisheye calibrate` again."
        yield CheckResult(FAILURE, name, str(error), advice)
    try:
        if mask := Mask.from_config(camera):
            fraction = mask.grid.mean()
            message = f"its mask and exclusions leave {fraction:.0%} of the image"
            advice = "Only white pixels outside `exclude` count. Is the mask inverted?"
            codes = [] if probe.error else [f.code for f in find_image_faults(camera, probe)]
            if not fraction or FaultCode.IMAGE_EXCLUDED in codes:
                yield CheckResult(FAILURE, name, f"{message}, and none of the room", advice)
            elif fraction < MIN_UNMASKED_FRACTION:
                yield CheckResult(WARNING, name, message, advice)
            else:
                yield CheckResult(OK, name, message)
    except InputError as error:
        yield CheckResult(FAILURE, name, str(error), "`mask` must be white where people count.")


def _suggest_smaller_stream(name: str, rate: float, probe: ProbeResult) -> Iterator[CheckResult]:
    """Name the camera settings that would save CPU time without a loss of accuracy."""
    cores = probe.decode_seconds * probe.fps
    if not probe.is_live or cores < MIN_NOTABLE_DECODE_CORES:
        return
    settings = []
    fps = math.ceil(FRAMES_PER_PERIOD * rate)
    if probe.fps > 1.5 * fps:
        settings.append(f"{fps} frames per second")
    diameter = 2 * min(probe.circle.radii) if probe.circle else min(probe.image_size)
    if diameter > 1.5 * TARGET_CIRCLE_DIAMETER:
        settings.append(
            f"a fisheye circle of {TARGET_CIRCLE_DIAMETER} pixels "
            f"({2 * TARGET_CIRCLE_DIAMETER} under a high ceiling)"
        )
    if settings:
        message = f"decoding every frame takes {cores:.2f} cores"
        advice = f"A smaller stream would do: set the camera to {' and '.join(settings)}."
        yield CheckResult(OK, name, message, advice)


def _get_source_advice(camera: CameraConfig, error: Exception) -> str:
    match error.__context__:  # the FFmpeg error, whose own text may contain the password
        case av.HTTPUnauthorizedError() | av.HTTPForbiddenError():
            return (
                "Check the user name and the password. Percent-encode any @, /, ? or # in them, "
                "or write ${NAME} and set that variable."
            )
        case av.HTTPNotFoundError() | av.HTTPBadRequestError():
            return "The camera responds, but not at this path: see its manual."
        case ConnectionRefusedError():
            return "Check the port, and that the stream is enabled in the camera's settings."
        case ssl.SSLCertVerificationError():
            return (
                "For a self-signed camera, write the room file with --no-probe, and set the "
                "camera's `ca_file`."
            )
    if not camera.source:
        return "`ros2 topic list -t` lists the available topics."
    if is_url(camera.source):
        return "Check that the camera is reachable."
    if is_device(camera.source):
        return "Stop any program that uses the device, and add this user to the group `video`."
    return "Check the path, its permissions and its format. A URL starts with rtsp:// or http://."


def find_image_faults(camera: CameraConfig, probe: ProbeResult) -> list[Fault]:
    """Return the faults that the detection stage would report for the probe's last image."""
    image, _ = decode_downscaled(probe.images[-1][1], TARGET_CIRCLE_DIAMETER)
    mask = None
    with suppress(InputError):  # `check_camera` reports it
        mask = Mask.from_config(camera)
    try:
        return ImageFaultDetector(0, camera.lens).update(0, ImagePyramid(image), mask)
    except CameraFaultError as error:
        return [Fault(error.code, str(error))]


def _check_images(name: str, camera: CameraConfig, probe: ProbeResult) -> Iterator[CheckResult]:
    image, _ = decode_downscaled(probe.images[-1][1], TARGET_CIRCLE_DIAMETER)
    if is_blank(image):
        is_dark = np.median(image[len(image) // 2]) < MAX_DARK_LEVEL  # the corners are black
        advice = "Uncover the lens, disable the camera's privacy mode, or turn on the light."
        yield CheckResult(FAILURE, name, f"the image is {'black' if is_dark else 'blank'}", advice)
        return
    for fault in find_image_faults(camera, probe):
        if fault.code is FaultCode.IMAGE_LAYOUT:
            advice = (
                "Nobody is counted in it. The view is often named `fisheye`, `overview` or `1O`."
            )
            yield CheckResult(FAILURE, name, fault.message, advice)
            return
        if fault.code is FaultCode.VIEW_OBSCURED:
            advice = "Turn on the light or the infrared, uncover the lens, or exclude that part."
            yield CheckResult(WARNING, name, fault.message, advice)
    is_repeated = len(probe.images) > 2 and len({jpeg for _, jpeg in probe.images}) == 1
    if is_repeated and probe.has_only_key_frames:
        advice = "Check again while someone moves in view. If it persists, restart the camera."
        yield CheckResult(WARNING, name, "the image is frozen, or nothing moves", advice)
    if not probe.circle:
        advice = "Use the camera's fisheye view, not a dewarped one. A circle may exceed the frame."
        yield CheckResult(WARNING, name, "the image shows no fisheye circle", advice)
    elif 2 * max(probe.circle.radii) < MIN_CIRCLE_DIAMETER_PIXELS:
        advice = "Use the camera's main stream: a circle of 1000 pixels or more is best."
        yield CheckResult(WARNING, name, "the image is small, so distant people are missed", advice)


def is_clock_synchronized() -> bool | None:
    """Return whether NTP or PTP disciplines the kernel's clock, or None if that is unknown."""
    if sys.platform != "linux":
        return None
    state = ctypes.CDLL(None).adjtimex(ctypes.create_string_buffer(512))  # zeros only query
    return None if state < 0 else state != _TIME_ERROR


def check_clocks(room: RoomConfig, probes: dict[str, ProbeResult]) -> Iterator[CheckResult]:
    """Check this machine's clock, and each live camera's timestamps against it."""
    if (is_synchronized := is_clock_synchronized()) is None:
        message = "this machine does not report whether its clock is synchronized"
        yield CheckResult(SKIPPED, "clocks", message, "Run `timedatectl` or `chronyc tracking`.")
    elif is_synchronized:
        yield CheckResult(OK, "clocks", "this machine's clock is synchronized")
    else:
        message = "this machine's clock is not synchronized, so timestamps may be wrong"
        advice = "Run `sudo timedatectl set-ntp true`, or install chrony."
        yield CheckResult(WARNING, "clocks", message, advice)
    for name, probe in probes.items():
        if probe.is_live:
            yield _check_timestamps(room, name, probe)


def _check_timestamps(room: RoomConfig, name: str, probe: ProbeResult) -> CheckResult:
    timestamps, receive_times = np.transpose(probe.frame_times)
    delays = receive_times - timestamps
    if len(delays) < 2:
        return CheckResult(SKIPPED, "clocks", f"{name}: too few frames", "Increase --seconds.")
    if not room.cameras[name].topic:
        # A stream's timestamps are mapped to the local clock, so only a growing delay is visible.
        initial_offset, offset = (half.min() for half in np.array_split(delays, 2))
        drift = (offset - initial_offset) / max(np.ptp(receive_times) / 2, 1e-6)
        message = (
            f"{name}: its stream is {offset:.1f} s behind, and drifts {drift:.2f} s per second"
        )
        advice = "Lower the camera's frame rate or bit rate, unless its clock runs slow."
        can_fail = True
    elif np.ptp(timestamps):
        delay = np.median(delays)
        offset = abs(delay)
        direction = "behind" if delay >= 0 else "ahead of"
        message = f"{name}: its timestamps are {offset:.2f} s {direction} this machine's clock"
        advice = "Synchronize its driver's machine by NTP, and have the driver use that clock."
        can_fail = len(room.cameras) > 1
    else:
        advice = "Have its driver stamp each image with the capture time."
        return CheckResult(FAILURE, "clocks", f"{name}: all its timestamps are equal", advice)
    if offset <= max(0.5 / room.rate, MIN_CLOCK_TOLERANCE_SECONDS):
        return CheckResult(OK, "clocks", message)
    status = FAILURE if can_fail and offset > get_camera_timeout(room.rate) else WARNING
    return CheckResult(status, "clocks", message, advice)
