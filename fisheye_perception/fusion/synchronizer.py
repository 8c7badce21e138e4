"""Groups the cameras' observations by period, and filters those with unusable timestamps."""

import math

from fisheye_perception.timing import get_camera_timeout, get_period_index
from fisheye_perception.types import CameraObservation, SynchronizedFrameSet

# At a low rate, an offset within the camera timeout still counts moving people twice.
MAX_CLOCK_OFFSET_SECONDS = 3.0
MAX_IDLE_INTERVAL_SECONDS = 1.0  # between the frames of a camera that slows down in a still room


class Synchronizer:
    """Forms frame sets without waiting for a camera that is missing.

    It uses timestamps alone, never receive times, so that a replay gives the same frame sets.
    """

    def __init__(self, camera_names: list[str], rate: float) -> None:
        self._camera_names = camera_names
        self._rate = rate
        self._timeout_periods = round(get_camera_timeout(rate) * rate)
        self._idle_periods = math.ceil(MAX_IDLE_INTERVAL_SECONDS * rate)
        self.reset()

    def reset(self) -> None:
        """Discard all pending observations."""
        self._queues: dict[str, dict[int, CameraObservation]] = {
            name: {} for name in self._camera_names
        }
        self._latest_periods: dict[str, int] = {}
        self._idle_cameras: set[str] = set()
        self._released_period = 0
        self._consecutive_late_count = 0

    def update(
        self, camera_name: str, observation: CameraObservation
    ) -> list[SynchronizedFrameSet]:
        """Add one camera's observation, and return the frame sets that it completes."""
        period = get_period_index(observation.timestamp, self._rate)
        timeout = self._timeout_periods
        has_jumped_back = period < max(self._queues[camera_name], default=period) - timeout
        is_late = period <= self._released_period
        self._consecutive_late_count = self._consecutive_late_count + 1 if is_late else 0
        # If everything is late, the leading camera had a wrong clock and is now missing.
        if has_jumped_back or self._consecutive_late_count > timeout * len(self._camera_names):
            self.reset()
        if not self._latest_periods:
            self._latest_periods = dict.fromkeys(self._camera_names, period - 1)
            self._released_period = period - 1
        self._latest_periods[camera_name] = max(period, self._latest_periods[camera_name])
        queue = self._queues[camera_name]
        if queue and period > max(queue):
            self._update_idle_state(
                camera_name, observation.timestamp - queue[max(queue)].timestamp
            )
        queue.setdefault(period, observation)
        newest = max(self._latest_periods.values())
        live_cameras = [
            name for name, latest in self._latest_periods.items() if latest >= newest - timeout
        ]
        last_period = min(self._latest_periods[name] for name in live_cameras)
        return self._pop_sets(last_period, live_cameras)

    def flush(self) -> list[SynchronizedFrameSet]:
        """Return the frame sets that still wait for a camera."""
        return self._pop_sets(max(self._latest_periods.values(), default=0), self._camera_names)

    def _update_idle_state(self, camera_name: str, interval: float) -> None:
        """Idle means slower than the rate, but not so slow that the camera timed out."""
        if 1.5 < interval * self._rate <= self._timeout_periods:
            self._idle_cameras.add(camera_name)
        else:
            self._idle_cameras.discard(camera_name)

    def _pop_sets(self, last_period: int, live_cameras: list[str]) -> list[SynchronizedFrameSet]:
        if last_period <= self._released_period:
            return []
        frame_sets = [
            self._build_frame_set(period, live_cameras)
            for period in sorted(set().union(*self._queues.values()))
            if self._released_period < period <= last_period
        ]
        self._released_period = last_period
        for queue in self._queues.values():
            # The newest released observation stays, to bridge a dropped frame.
            for period in [period for period in sorted(queue) if period <= last_period][:-1]:
                del queue[period]
        return frame_sets

    def _build_frame_set(self, period: int, live_cameras: list[str]) -> SynchronizedFrameSet:
        observations = {}
        for name, queue in self._queues.items():
            max_age = self._timeout_periods if name in live_cameras else 0
            if name in self._idle_cameras:  # its timeout runs from when its next frame is due
                max_age = self._idle_periods + self._timeout_periods
            if usable_periods := [queued for queued in queue if 0 <= period - queued <= max_age]:
                observations[name] = queue[max(usable_periods)]
        timestamp = max(observation.timestamp for observation in observations.values())
        return SynchronizedFrameSet(timestamp, observations)


class BacklogFilter:
    """Rejects one camera's messages that queued up while a link was down.

    The camera's clock may be offset, so only a change in its latency matters. A backlog drains at
    once, and a change that outlasts `timeout` seconds is the camera's new latency.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._latency = math.inf
        self._last_accept_time = -math.inf
        self._resume_time: float | None = None

    def try_accept(self, receive_time: float, timestamp: float) -> bool:
        """Return whether the message is current, and if so record its latency."""
        if self._resume_time is None and receive_time - self._last_accept_time > self._timeout:
            self._resume_time = receive_time
        is_draining = (
            self._resume_time is not None and receive_time - self._resume_time < self._timeout
        )
        if is_draining and receive_time - timestamp > self._latency + self._timeout:
            return False
        self._latency = receive_time - timestamp
        self._last_accept_time = receive_time
        self._resume_time = None
        return True


class ClockOffsetMonitor:
    """Measures the cameras' clocks against the one that is nearest to this machine's."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._samples: dict[str, tuple[float, float]] = {}  # wall time, and the timestamp's lead

    def update(self, camera_name: str, wall_time: float, timestamp: float) -> None:
        """Record a message that was received at `wall_time`."""
        self._samples[camera_name] = wall_time, timestamp - wall_time

    def get_offsets(self, wall_time: float) -> dict[str, float]:
        """Return the seconds by which each offset camera is ahead; negative if it is behind."""
        leads = {
            camera_name: lead
            for camera_name, (sample_time, lead) in self._samples.items()
            if abs(wall_time - sample_time) <= self._timeout
        }
        reference = min(leads.values(), key=abs, default=0)
        return {
            camera_name: lead - reference
            for camera_name, lead in leads.items()
            if abs(lead - reference) > min(self._timeout, MAX_CLOCK_OFFSET_SECONDS)
        }
