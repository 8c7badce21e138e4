"""Reads a source in real time on a thread, with reconnection and looped playback."""

import itertools
import logging
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from fisheye_perception.errors import InputError
from fisheye_perception.io.frame import Frame, sample_frames
from fisheye_perception.io.sources import Source
from fisheye_perception.timing import ExponentialBackoff, round_up_to_period

MIN_RETRY_DELAY_SECONDS = 0.5
MAX_RETRY_DELAY_SECONDS = 8.0
MIN_UPTIME_SECONDS = 10.0  # a connection that lasts this long resets the backoff
MAX_FRAME_AGE_SECONDS = 1.5
BACKLOG_TIMEOUT_SECONDS = 4.5  # without a recent frame, before reconnecting

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PlaybackSchedule:
    """The playback times that keep a room's recordings synchronized."""

    start_time: float  # Unix time
    loop_period: float  # seconds between restarts; 0 plays once

    @classmethod
    def from_sources(
        cls, sources: Iterable[Source], start_time: float, rate: float, loop: bool
    ) -> "PlaybackSchedule":
        """With `loop`, all recordings restart when the longest has ended."""
        durations = [source.duration for source in sources if source.frame_count is not None]
        loop_period = round_up_to_period(max([1 / rate, *durations]), rate) if loop else 0.0
        return cls(round_up_to_period(start_time, rate), loop_period)


class FrameReader:
    """Samples a source at `rate`, and keeps only the newest frame.

    `on_frame` is called on the reader's thread, which starts on construction. `error_message`
    is empty while frames arrive, and never contains a password.
    """

    def __init__(
        self, source: Source, rate: float, schedule: PlaybackSchedule, on_frame: Callable[[], None]
    ) -> None:
        self.error_message = "waiting for the first frame"
        self._source = source
        self._rate = rate
        self._schedule = schedule
        self._on_frame = on_frame
        self._steady_to_wall_offset = time.time() - time.monotonic()
        self._newest_frame: Frame | None = None
        self._lock = threading.RLock()
        self._stop_event = threading.Event()
        threading.Thread(target=self._run, daemon=True).start()

    def pop_frame(self) -> Frame | None:
        """Remove and return the newest frame."""
        with self._lock:
            frame, self._newest_frame = self._newest_frame, None
        return frame

    def stop(self) -> None:
        """Stop reading. `on_frame` is not called after this returns."""
        with self._lock:
            self._stop_event.set()

    def _run(self) -> None:
        is_live = self._source.frame_count is None
        backoff = ExponentialBackoff(MIN_RETRY_DELAY_SECONDS, MAX_RETRY_DELAY_SECONDS)
        while not self._stop_event.is_set():
            connect_time = self._get_time()
            try:
                for frame in self._read_stream() if is_live else self._play_recording():
                    with self._lock:
                        if self._stop_event.is_set():
                            return
                        self._newest_frame = frame
                        self.error_message = ""
                        self._on_frame()
                    if self._get_time() - connect_time > MIN_UPTIME_SECONDS:
                        backoff.reset()
                message = "the stream ended" if is_live else "the recording ended"
            except InputError as error:
                message = str(error)
            except Exception as error:  # the thread must survive; the text can contain a password
                message = f"the source cannot be read: {type(error).__name__}"
            if message != self.error_message and not self._stop_event.is_set():
                log.warning("%s", message)
            self.error_message = message
            if not is_live and not self._schedule.loop_period:
                return
            self._wait_until(self._get_time() + backoff.next_delay())

    def _read_stream(self) -> Iterator[Frame]:
        """Drop stale frames. Raise if they persist, since only reconnecting clears the buffers."""
        last_frame_time = self._get_time()
        read_frames = getattr(self._source, "read_frames_with_repeats", self._source.read_frames)
        for frame in sample_frames(read_frames(), self._rate):
            if time.time() - frame.timestamp < MAX_FRAME_AGE_SECONDS:
                last_frame_time = self._get_time()
                yield frame
            elif self._get_time() - last_frame_time > BACKLOG_TIMEOUT_SECONDS:
                raise InputError("the stream falls behind: the network or this machine is too slow")

    def _play_recording(self) -> Iterator[Frame]:
        start_time, period = self._schedule.start_time, self._schedule.loop_period
        first_loop = max(math.floor((self._get_time() - start_time) / period), 0) if period else 0
        for loop_index in itertools.count(first_loop) if period else [0]:
            for frame in sample_frames(self._source.read_frames(), self._rate):
                due_time = start_time + loop_index * period + frame.timestamp
                if not self._wait_until(due_time):
                    return
                if self._get_time() - due_time < 1 / self._rate:
                    step_periods = (time.time() - self._get_time()) * self._rate
                    yield replace(frame, timestamp=due_time + round(step_periods) / self._rate)
            if not self._wait_until(start_time + (loop_index + 1) * period - 0.5 / self._rate):
                return

    def _get_time(self) -> float:
        """Return the Unix time without any steps of the system clock since construction."""
        return self._steady_to_wall_offset + time.monotonic()

    def _wait_until(self, deadline: float) -> bool:
        """Return False if the reader was stopped first."""
        return not self._stop_event.wait(deadline - self._get_time())
