"""The clock grid that a room's cameras sample on (multiples of 1 / rate), and timeouts.

Times are seconds, and rates are frames per second. Nothing here reads a clock.
"""

import math

DEFAULT_RATE = 2.0
MIN_RATE = 0.01
MAX_RATE = 120
_ROUNDING_PERIODS = 0.01  # containers round their timestamps to a millisecond
_MIN_SIMULATED_SPEED = 0.1  # a simulated clock that runs slower than this has stopped


def get_period_index(timestamp: float, rate: float) -> int:
    """Return the index of the period that contains `timestamp`."""
    return math.floor(timestamp * rate + _ROUNDING_PERIODS)


def round_up_to_period(timestamp: float, rate: float) -> float:
    """Return the first grid time that is not earlier than `timestamp`."""
    return math.ceil(timestamp * rate - _ROUNDING_PERIODS) / rate


def to_microseconds(timestamp: float) -> int:
    """Return whole microseconds, which is the precision of a float at today's date."""
    return round(timestamp * 1e6)


def get_camera_timeout(rate: float) -> float:
    """Return the time without a frame after which a camera is missing."""
    return max(3 / rate, 1.5)


def compute_ema_weight(elapsed_seconds: float, time_constant_seconds: float) -> float:
    """Return the weight, from 0 to 1, of a new sample in an exponential moving average."""
    return -math.expm1(-elapsed_seconds / time_constant_seconds)


class Sampler:
    """Accepts the first frame of each period.

    A frame that is slightly out of order is rejected. A longer step back restarts the sequence.
    """

    def __init__(self, rate: float) -> None:
        self._rate = rate
        self._period_index = -math.inf
        self._max_disorder_periods = get_camera_timeout(rate) * rate

    def try_accept(self, timestamp: float) -> bool:
        """Return whether this is the first frame of its period, and if so record it."""
        period_index = get_period_index(timestamp, self._rate)
        if 0 <= self._period_index - period_index < self._max_disorder_periods:
            return False
        self._period_index = period_index
        return True


class Watchdog:
    """Expires when an event has not occurred for longer than `timeout`, or never has."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.last_event_time = -math.inf

    def reset(self, now: float) -> None:
        """Record the event."""
        self.last_event_time = now

    def postpone(self, event_time: float, now: float) -> None:
        """Move the last event to `now` if it occurred at `event_time`."""
        if self.last_event_time == event_time:
            self.last_event_time = now

    def is_expired(self, now: float) -> bool:
        """Return whether the last event is older than `timeout`."""
        return now - self.last_event_time > self.timeout


class ExponentialBackoff:
    """Retry delays that double from `initial_delay` up to `max_delay`."""

    def __init__(self, initial_delay: float, max_delay: float) -> None:
        self._initial_delay = initial_delay
        self._max_delay = max_delay
        self.reset()

    def reset(self) -> None:
        """Return to the initial delay, after a success."""
        self._delay = self._initial_delay

    def next_delay(self) -> float:
        """Return the delay before the next attempt, and double the one after it."""
        delay = self._delay
        self._delay = min(2 * delay, self._max_delay)
        return delay


class RecordingClock:
    """A steady clock from a recording's timestamps, whose cameras' clocks may differ or jump."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._offsets: dict[str, float] = {}
        self.now = 0.0

    def update(self, camera_name: str, timestamp: float) -> float:
        """Advance to the next frame, and return the time since the first."""
        elapsed = timestamp + self._offsets.get(camera_name, -math.inf)
        if elapsed < self.now - self._timeout:  # a new camera, or a step back
            self._offsets[camera_name] = self.now - timestamp
        self.now = max(self.now, elapsed)
        return self.now


class SimulatedSteadyClock:
    """A steady clock for timeouts under simulated time.

    It follows the slower of the two clocks, so that one which is fast or jumps makes no working
    camera late. It keeps a minimum speed, so that a stopped simulation still times out.
    """

    def __init__(self) -> None:
        self._previous_times: tuple[float, float] | None = None
        self._now = 0.0

    def update(self, steady_time: float, simulated_time: float) -> float:
        """Return the time since the first call."""
        previous_steady, previous_simulated = self._previous_times or (steady_time, simulated_time)
        self._previous_times = steady_time, simulated_time
        steady_step = steady_time - previous_steady
        simulated_step = abs(simulated_time - previous_simulated)
        self._now += min(steady_step, max(simulated_step, _MIN_SIMULATED_SPEED * steady_step))
        return self._now
