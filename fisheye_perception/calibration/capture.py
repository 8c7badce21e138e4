"""Collects a calibration's input: boxes by period, and image circles. No image is stored."""

import math
import time
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import dropwhile

import numpy as np

from fisheye_perception.calibration.solver import record_image_size
from fisheye_perception.config.room import RoomConfig
from fisheye_perception.errors import InputError
from fisheye_perception.geometry.image_circle import Circle, find_circle
from fisheye_perception.io.frame import limit_duration
from fisheye_perception.io.image_codec import to_image
from fisheye_perception.io.sources import STARTUP_TIMEOUT_SECONDS
from fisheye_perception.pipeline.detection_stage import FrameBatch, RoomDetector
from fisheye_perception.progress import show_progress
from fisheye_perception.timing import get_camera_timeout, get_period_index
from fisheye_perception.types import CameraObservation, ImageSize, SynchronizedFrameSet

DEFAULT_LIVE_DURATION_SECONDS = 180.0
CIRCLE_INTERVAL_SECONDS = 5.0  # so that a person at the rim or a dark period affects few samples
MAX_CIRCLE_SAMPLES = 15


class CalibrationDataset:
    """Groups observations by period. They may be added in any order."""

    def __init__(self, camera_names: list[str], rate: float) -> None:
        self.image_sizes: dict[str, ImageSize] = {}
        self._names = camera_names
        self._rate = rate
        self._periods: dict[int, dict[str, CameraObservation]] = {}
        self._circles: dict[str, list[tuple[float, ...]]] = {name: [] for name in camera_names}
        self._next_circle_times = dict.fromkeys(camera_names, -math.inf)

    def add_observation(self, name: str, observation: CameraObservation) -> None:
        """Store one camera's boxes, and occasionally measure its image circle."""
        record_image_size(self.image_sizes, name, observation.boxes.image_size)
        period = self._periods.setdefault(get_period_index(observation.timestamp, self._rate), {})
        period.setdefault(name, replace(observation, image=None))
        circles = self._circles[name]
        is_due = observation.timestamp >= self._next_circle_times[name]
        if observation.image is not None and is_due and len(circles) < MAX_CIRCLE_SAMPLES:
            self._next_circle_times[name] = observation.timestamp + CIRCLE_INTERVAL_SECONDS
            with suppress(InputError):
                if circle := find_circle(to_image(observation.image)):
                    circles.append(circle.center + circle.radii)

    def get_frame_sets(self) -> list[SynchronizedFrameSet]:
        """Return them in time order. Raises InputError if a camera is in none with another."""
        periods = [self._periods[index] for index in sorted(self._periods)]
        if missing := [name for name in self._names if name not in self.image_sizes]:
            raise InputError(f"{', '.join(missing)}: sent no frame")
        synchronized = {name for period in periods if len(period) > 1 for name in period}
        isolated = [name for name in self._names if name not in synchronized]
        if isolated and len(self._names) > 1:
            raise InputError(
                f"{', '.join(isolated)}: no frame is from the same period as another camera's; "
                "are the cameras' clocks synchronized?"
            )
        # The solver applies the given height to the first camera that it encounters.
        return [
            SynchronizedFrameSet(
                max(observation.timestamp for observation in period.values()),
                {name: period[name] for name in self._names if name in period},
            )
            for period in dropwhile(lambda period: self._names[0] not in period, periods)
        ]

    def get_image_circles(self) -> dict[str, Circle]:
        """Return the median circle of each camera whose rim is visible."""
        medians = {name: np.median(c, 0).tolist() for name, c in self._circles.items() if c}
        return {name: Circle((x, y), (rx, ry)) for name, (x, y, rx, ry) in medians.items()}


def capture_dataset(
    room: RoomConfig,
    frame_batches: Iterable[FrameBatch],
    source_duration: float,
    max_duration: float | None = None,
    first_frame_timeout: float = 0.0,
) -> CalibrationDataset:
    """Detect people until the input ends, `max_duration` seconds have passed, or Ctrl-C.

    `source_duration` is infinite for live input. A generator of `frame_batches` is closed.
    `first_frame_timeout` extends the seconds that a live camera has for its first frame.
    """
    dataset = CalibrationDataset(list(room.cameras), room.rate)
    if math.isinf(source_duration):
        duration = max_duration or DEFAULT_LIVE_DURATION_SECONDS
        startup_timeout = max(first_frame_timeout, STARTUP_TIMEOUT_SECONDS)
        batches = _limit_live_input(frame_batches, duration, room, startup_timeout)
    else:
        duration = min(source_duration, max_duration or math.inf)
        batches = limit_duration(frame_batches, max_duration, lambda batch: batch[0][1].timestamp)
    frame_count = duration * room.rate * len(room.cameras)
    total = math.ceil(frame_count) if math.isfinite(frame_count) else None
    with ExitStack() as stack, suppress(KeyboardInterrupt):
        if isinstance(frame_batches, Generator):
            stack.callback(frame_batches.close)  # or its threads would decode during the solve
        for name, observation in show_progress(RoomDetector(room).run(batches), "Capturing", total):
            dataset.add_observation(name, observation)
    return dataset


def _limit_live_input(
    batches: Iterable[FrameBatch], duration: float, room: RoomConfig, startup_timeout: float
) -> Iterator[FrameBatch]:
    """`duration` starts once every camera has sent a frame. One that sends none ends the input."""
    deadline = time.monotonic() + startup_timeout + get_camera_timeout(room.rate)
    missing = set(room.cameras)
    for batch in batches:
        if missing and not (missing := missing - {name for name, _ in batch}):
            deadline = time.monotonic() + duration
        if time.monotonic() > deadline:
            return
        yield batch
