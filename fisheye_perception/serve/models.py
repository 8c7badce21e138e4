"""The models that the rooms of one process share."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from fisheye_perception.config.room import RoomConfig
from fisheye_perception.detection.backends.base import LoadedModel
from fisheye_perception.detection.registry import ModelCache
from fisheye_perception.runtime import get_cpu_count

MIN_SLOT_COUNT = 2  # so that a stalled room leaves one for the others


class ModelPool:
    """Loads each distinct model once, and divides the cores among `room_count` rooms."""

    def __init__(self, room_count: int) -> None:
        self._thread_count = max(get_cpu_count() // max(room_count, 1), 1)
        self._cache = ModelCache()
        self._slots = threading.Semaphore(max(get_cpu_count(), MIN_SLOT_COUNT))

    def get_model(self, room: RoomConfig) -> LoadedModel:
        """Return the room's model. Raises InputError if it cannot be loaded."""
        return self._cache.load_model(room, self._thread_count)

    @contextmanager
    def limit_concurrency(self, timeout: float) -> Iterator[None]:
        """Wait for a free core, since each concurrent inference needs its own memory.

        After `timeout` seconds the block runs anyway, so that stalled rooms stop no other.
        """
        has_slot = self._slots.acquire(timeout=timeout)
        try:
            yield
        finally:
            if has_slot:
                self._slots.release()
