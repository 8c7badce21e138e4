"""A building's history, which is summed from its rooms' histories minute by minute.

The rooms store no instant's count, and reach their peaks at different times. The building's `peak`
in a minute is therefore the mean of the total, rounded up, or a room's own peak if that is higher.
At least that many people were counted at once. Time in which the total lacks a room is degraded.
"""

import math
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from itertools import groupby
from pathlib import Path

import numpy as np

from fisheye_perception.config.building import LoadedBuilding
from fisheye_perception.config.namespaces import normalize_namespace
from fisheye_perception.config.room import RoomConfig
from fisheye_perception.config.working_hours import parse_working_hours
from fisheye_perception.history.database import (
    DAY_SECONDS,
    HOUR_SECONDS,
    MINUTE_SECONDS,
    ROOM_ZONE_NAME,
    CountRow,
    HistoryError,
    HistoryReader,
)
from fisheye_perception.history.discovery import find_history
from fisheye_perception.history.local_time import Interval
from fisheye_perception.history.steps import get_written_time
from fisheye_perception.timing import DEFAULT_RATE
from fisheye_perception.types import Array

DAY_MINUTES = DAY_SECONDS // MINUTE_SECONDS
ROUNDING_TOLERANCE = 0.01  # seconds or people, after summing values that are read in thousandths
_COLUMNS = ("known_seconds", "degraded_seconds", "occupied_seconds", "person_seconds", "peak")
# A column as one string of integers is twice as fast as Python rows, and releases the GIL.
_SELECT_MINUTES = f"""
    SELECT group_concat(minute),
        {", ".join(f"group_concat(CAST({name} * 1000 + 0.5 AS INTEGER))" for name in _COLUMNS)}
    FROM counts WHERE minute >= :start AND minute < :end AND +zone = '{ROOM_ZONE_NAME}'"""


class BuildingHistory:
    """A `CountSource` of the total.

    Attributes
    ----------
    rooms
        Each room's configuration, or None if its file is invalid, by label.
    errors
        Why a room has no history, by label. It contains no path.
    paths
        The history of each room that has one, by label.
    rate
        The lowest rate of any room.
    written_time
        The end of the last minute that every running room has written, at which the total ends.
    """

    def __init__(self, building: LoadedBuilding, namespace: str = "") -> None:
        self.name = f"{normalize_namespace(namespace)}/{building.config.name}".removeprefix("/")
        self.working_hours = parse_working_hours(building.working_hours)
        self.rooms: dict[str, RoomConfig | None] = {}
        self.errors: dict[str, str] = {}
        self.paths: dict[str, Path] = {}
        self.rate = min((room.rate for room in building.rooms.values()), default=DEFAULT_RATE)
        written_time = get_written_time(time.time(), self.rate)
        self.written_time = int(written_time // MINUTE_SECONDS * MINUTE_SECONDS)
        self._days: dict[int, Array | None] = {}  # (DAY_MINUTES, len(_COLUMNS)), by UTC day
        for path in building.room_paths:
            label = building.get_room_label(path)
            room = building.rooms.get(path)
            self.rooms[label] = room = room and room.with_namespace(namespace)
            if not (room and room.history):
                self.errors[label] = "it has `history: false`" if room else "its file is invalid"
                continue
            try:
                self.paths[label] = find_history(Path(room.history.path), room)
            except HistoryError as error:
                self.errors[label] = error.reason
        self._time_ranges: dict[float, Interval | None] = {}

    def map_rooms[Result](self, function: Callable[[HistoryReader], Result]) -> dict[str, Result]:
        """Apply `function` to one history at a time. A room that fails is added to `errors`."""
        results = {}
        for label, path in self.paths.items():
            if label not in self.errors:
                try:
                    with closing(HistoryReader(path)) as reader:
                        results[label] = function(reader)
                except HistoryError as error:
                    self.errors[label] = error.reason
        return results

    def get_time_range(self, before: float = math.inf) -> Interval | None:
        """Return the range of the minutes that any room has counted before that time."""
        before = min(before, self.written_time)
        if before not in self._time_ranges:
            results = self.map_rooms(lambda reader: reader.get_time_range(before))
            starts, ends = list(zip(*filter(None, results.values()), strict=True)) or ((), ())
            self._time_ranges[before] = (min(starts), max(ends)) if starts else None
        return self._time_ranges[before]

    def load_range(self, start: int, end: int) -> range:
        """Read the days that a range overlaps, unless they are cached, and return their indices."""
        first, last = self.get_time_range() or (0, 0)
        days = range(max(start, first) // DAY_SECONDS, math.ceil(min(end, last) / DAY_SECONDS))
        if new_days := [day for day in days if day not in self._days]:
            interval = new_days[0] * DAY_SECONDS, min((new_days[-1] + 1) * DAY_SECONDS, last)
            totals: dict[int, _DayTotal] = defaultdict(_DayTotal)

            def add_room(reader: HistoryReader) -> None:
                for day, minutes in _read_days(reader, *interval).items():
                    totals[day].add_room(minutes)

            self.map_rooms(add_room)
            for day in new_days:
                self._days[day] = totals[day].to_array(len(self.rooms)) if day in totals else None
        return days

    def read_counts(
        self, start: int, end: int, step: int, *, includes_zones: bool = True
    ) -> list[CountRow]:
        """Return the total's row in each step that has data, as `HistoryReader` does."""
        del includes_zones
        rows: dict[int, CountRow] = {}
        for day in self.load_range(start, end):
            if (values := self._days[day]) is None:
                continue
            times = day * DAY_SECONDS + np.arange(DAY_MINUTES) * MINUTE_SECONDS
            is_selected = (times >= start) & (times < end) & (values[:, 0] > 0)
            times, values = times[is_selected], values[is_selected]
            starts, indices = np.unique(times - (times - start) % step, return_index=True)
            sums = np.add.reduceat(values[:, :-1], indices).tolist()
            peaks = np.maximum.reduceat(values[:, -1], indices).astype(int).tolist()
            for step_start, seconds, peak in zip(starts.tolist(), sums, peaks, strict=True):
                row = CountRow(step_start, ROOM_ZONE_NAME, *seconds)._replace(peak=peak)
                rows[step_start] = row.add_row(rows[step_start]) if step_start in rows else row
        return list(rows.values())


class _DayTotal:
    """Accumulates the rooms' minutes of one day."""

    def __init__(self) -> None:
        self._room_count = 0
        self._maxima = np.zeros((DAY_MINUTES, len(_COLUMNS)))
        self._person_seconds = np.zeros(DAY_MINUTES)
        self._min_ok_seconds = np.full(DAY_MINUTES, np.inf)

    def add_room(self, minutes: Array) -> None:
        known_seconds, degraded_seconds, _, person_seconds, _ = minutes.T
        self._room_count += 1
        self._maxima = np.maximum(self._maxima, minutes)
        self._person_seconds += person_seconds
        self._min_ok_seconds = np.minimum(self._min_ok_seconds, known_seconds - degraded_seconds)

    def to_array(self, room_count: int) -> Array:
        """The total is known or occupied as long as any room is, and OK as long as all are."""
        known_seconds, _, occupied_seconds, _, room_peak = self._maxima.T
        ok_seconds = self._min_ok_seconds if self._room_count == room_count else 0
        mean = self._person_seconds / np.maximum(known_seconds, 1)
        peak = np.maximum(np.ceil(mean - ROUNDING_TOLERANCE), room_peak)
        degraded_seconds = known_seconds - ok_seconds
        return np.column_stack(
            [known_seconds, degraded_seconds, occupied_seconds, self._person_seconds, peak]
        )


def _read_days(reader: HistoryReader, start: int, end: int) -> dict[int, Array]:
    """Return the `_COLUMNS` of each minute, by UTC day. `start` is the start of a day."""
    days: dict[int, Array] = defaultdict(lambda: np.zeros((DAY_MINUTES, len(_COLUMNS))))
    hours = reader.read_counts(start, end, HOUR_SECONDS, includes_zones=False)
    # Most hours are at night, and their cached sums determine every minute.
    for (day, constant_count), group in groupby(hours, _classify_hour):
        run = list(group)
        if constant_count is None:
            interval = {"start": run[0].start, "end": min(run[-1].start + HOUR_SECONDS, end)}
            [texts] = reader.fetch_rows(_SELECT_MINUTES, **interval)
            times, *columns = (np.fromstring(text or "", np.int64, sep=",") for text in texts)
            days[day][times % DAY_SECONDS // MINUTE_SECONDS] = np.transpose(columns) / 1000
            continue
        occupied_seconds = MINUTE_SECONDS if constant_count else 0
        row = MINUTE_SECONDS, 0, occupied_seconds, MINUTE_SECONDS * constant_count, constant_count
        indices = [hour.start % DAY_SECONDS // HOUR_SECONDS for hour in run]
        days[day].reshape(24, -1, len(_COLUMNS))[indices] = row
    return days


def _classify_hour(hour: CountRow) -> tuple[int, int | None]:
    """Return the day, and the count if it was OK and constant throughout the hour."""
    deviations = (
        hour.known_seconds - HOUR_SECONDS,
        hour.degraded_seconds,
        hour.person_seconds - hour.peak * HOUR_SECONDS,
    )
    is_constant = max(map(abs, deviations)) < ROUNDING_TOLERANCE
    return hour.start // DAY_SECONDS, hour.peak if is_constant else None
