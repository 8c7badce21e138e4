"""Detects a camera that keeps missing people whom other cameras see, as behind a partial cover."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import compress

import numpy as np

from fisheye_perception.types import ComplexPoints

MIN_VISIBILITY = 0.75  # a healthy camera misses people further out
MIN_MISSED_SECONDS = 2.5  # most false and missed detections end sooner
# Misses within this radius are one blind spot, so a chair is one, however long it is detected.
BLIND_SPOT_RADIUS_METERS = 1.0
MIN_BLIND_SPOT_SECONDS = 10.0  # from its first to its last miss; people occlude others briefly
MIN_BLIND_SPOT_COUNT = 3
BLIND_SPOT_TIMEOUT_SECONDS = 60.0
DISAGREEMENT_TIMEOUT_SECONDS = 300.0


@dataclass
class _BlindSpot:
    position: complex
    person_id: int
    first_miss_time: float
    last_miss_time: float


class DisagreementMonitor:
    """One camera's blind spots: floor positions where it misses a person and detects nobody.

    Attributes
    ----------
    is_disagreeing
        Set at `MIN_BLIND_SPOT_COUNT` lasting blind spots. Cleared once the camera detects people
        at as many in a row, or has missed nobody for `DISAGREEMENT_TIMEOUT_SECONDS`.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Discard all blind spots."""
        self.is_disagreeing = False
        self._spots: list[_BlindSpot] = []
        self._recovered_count = 0

    @property
    def has_blind_spots(self) -> bool:
        """Whether `update` can change anything while nobody is missed."""
        return bool(self._spots)

    def update(
        self, timestamp: float, missed: Mapping[int, complex], detected: ComplexPoints
    ) -> None:
        """Add the positions of the people whom the camera misses, by id, and of those it sees."""
        if not (self._spots or missed):
            return
        spot_count = len(self._spots)
        self._spots = [spot for spot in self._spots if not _is_near(spot.position, detected)]
        self._recovered_count += spot_count - len(self._spots)
        for person_id, position in missed.items():
            if not _is_near(position, detected):
                self._add_miss(timestamp, person_id, position)
        idle_seconds = [timestamp - spot.last_miss_time for spot in self._spots]
        if self.is_disagreeing:
            # Only detections remove single blind spots here, as those that remain prove nothing.
            has_expired = min(idle_seconds, default=np.inf) > DISAGREEMENT_TIMEOUT_SECONDS
            if has_expired or self._recovered_count >= MIN_BLIND_SPOT_COUNT:
                self.reset()
            return
        self._spots = list(compress(self._spots, np.less(idle_seconds, BLIND_SPOT_TIMEOUT_SECONDS)))
        durations = np.array([spot.last_miss_time - spot.first_miss_time for spot in self._spots])
        lasting_count = int((durations >= MIN_BLIND_SPOT_SECONDS).sum())
        self.is_disagreeing = lasting_count >= MIN_BLIND_SPOT_COUNT
        self._recovered_count = 0

    def _add_miss(self, timestamp: float, person_id: int, position: complex) -> None:
        is_new = True
        for spot in self._spots:
            is_near = abs(spot.position - position) <= BLIND_SPOT_RADIUS_METERS
            is_new &= not is_near
            # A person who is still missed renews their whole path, as when they have sat down.
            is_continued = timestamp - spot.last_miss_time < MIN_MISSED_SECONDS
            if is_near or (is_continued and spot.person_id == person_id):
                spot.last_miss_time = timestamp
        if is_new:
            self._spots.append(_BlindSpot(position, person_id, timestamp, timestamp))
            self._recovered_count = 0


def _is_near(position: complex, others: ComplexPoints) -> bool:
    return bool((np.abs(others - position) <= BLIND_SPOT_RADIUS_METERS).any())
