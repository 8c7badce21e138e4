"""A room's counts in equal time steps, with the time in each that was unknown or degraded."""

import math
from typing import NamedTuple, Protocol

from fisheye_perception.history.database import CountRow

MAX_WRITE_DELAY_SECONDS = 15  # more recent samples may not be in the database yet


class CountSource(Protocol):
    """The queries of a `HistoryReader` that a summary needs."""

    def get_time_range(self, before: float = math.inf) -> tuple[int, int] | None:
        """Return the range of the counted minutes."""

    def read_counts(
        self, start: int, end: int, step: int, *, includes_zones: bool = True
    ) -> list[CountRow]:
        """Return the rows of each step that has data."""


class Step(NamedTuple):
    """One step that has a count. `mean` and `peak` cover its known time."""

    start: int
    mean: float
    peak: int
    unknown_seconds: int
    degraded_seconds: int


def get_written_time(now: float, rate: float) -> float:
    """Return the timestamp up to which a room that runs at `rate` has written its samples."""
    return now - MAX_WRITE_DELAY_SECONDS - 1 / rate


def summarize_step(row: CountRow, start: int, duration: float) -> Step:
    """Return the step of `duration` seconds from `start`, whose sums are `row`."""
    unknown_seconds = max(0, round(duration - row.known_seconds))
    return Step(start, row.mean, row.peak, unknown_seconds, round(row.degraded_seconds))


def read_room_steps(
    reader: CountSource, start: int, end: int, step: int, written_time: float
) -> list[Step]:
    """Return the steps that have a count. Time after `written_time` is not unknown."""
    return [
        summarize_step(row, row.start, min(step, min(end, written_time) - row.start))
        for row in reader.read_counts(start, end, step, includes_zones=False)
        if row.known_seconds
    ]
