"""Estimates when a live camera captured its frames, from their timestamps and arrival times."""

import heapq
import math

MAX_CLOCK_DRIFT = 1e-3  # the fraction by which a camera's clock may run slow
MAX_BACKLOG_SECONDS = 30.0  # a longer delay is a jump of the camera's clock


class CaptureClock:
    """Maps presentation times to the local clock, by the frame with the minimum delay."""

    def __init__(self) -> None:
        self._offset = math.inf
        self._last_receive_time = 0.0

    def update(self, presentation_time: float, receive_time: float) -> float:
        """Return the capture time in seconds, late by the unobservable minimum delay."""
        self._offset += MAX_CLOCK_DRIFT * (receive_time - self._last_receive_time)
        self._last_receive_time = receive_time
        if not 0 <= receive_time - presentation_time - self._offset <= MAX_BACKLOG_SECONDS:
            self._offset = receive_time - presentation_time
        return presentation_time + self._offset


class BacklogEstimator:
    """Measures how late packets arrive, without the delay of reordering, which is no backlog.

    With B-frames, only the sorted presentation times are regular. Without them, sorting would make
    a camera seem late when it lowers its frame rate. So both orders have a clock.
    """

    def __init__(self) -> None:
        self._arrival_clock = CaptureClock()
        self._sorted_clock = CaptureClock()
        self._time_heap: list[float] = []

    def update(self, presentation_time: float, receive_time: float, reorder_depth: int) -> float:
        """Return the backlog in seconds. `reorder_depth` is the decoder's delay in frames."""
        capture_time = self._arrival_clock.update(presentation_time, receive_time)
        heapq.heappush(self._time_heap, presentation_time)
        while len(self._time_heap) > reorder_depth:
            sorted_time = heapq.heappop(self._time_heap)
            capture_time = max(capture_time, self._sorted_clock.update(sorted_time, receive_time))
        return receive_time - capture_time
