"""A room's occupancy as its outputs see it."""

import threading
from collections.abc import Callable

from fisheye_perception.config.room import RoomConfig
from fisheye_perception.occupancy.counter import make_initial_occupancy
from fisheye_perception.timing import Watchdog, get_camera_timeout
from fisheye_perception.types import Occupancy, Status


class OccupancyMonitor:
    """Holds `occupancy`, which is UNKNOWN at the start and once the room stops reporting.

    It has no lines until the first update. `now` is on a steady clock. Thread-safe.
    """

    def __init__(
        self, room: RoomConfig, timestamp: float, on_change: Callable[[Occupancy], None]
    ) -> None:
        self._on_change = on_change
        # The fusion publishes nothing for one camera timeout while it waits for a failed camera.
        self.timeout = 2 * get_camera_timeout(room.rate)
        self._watchdog = Watchdog(self.timeout)
        self._lock = threading.RLock()
        self.occupancy = make_initial_occupancy(timestamp, room)

    def update(self, occupancy: Occupancy, now: float) -> None:
        """Take the room's newest result."""
        with self._lock:
            self._watchdog.reset(now)
            self.occupancy = occupancy
            self._on_change(occupancy)

    def check_timeout(self, now: float, timestamp: float) -> None:
        """Discard a count that is older than `timeout`."""
        with self._lock:
            if self._watchdog.is_expired(now):
                self.discard_count(timestamp)

    def discard_count(self, timestamp: float) -> None:
        """Set the status to UNKNOWN."""
        with self._lock:
            if self.occupancy.status != Status.UNKNOWN:
                self.occupancy = self.occupancy.as_unknown(timestamp)
                self._on_change(self.occupancy)
