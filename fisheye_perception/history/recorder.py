"""Records a room's history as sums per minute. Nothing about an individual is stored."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fisheye_perception.config.outputs import HistoryConfig
from fisheye_perception.config.room import RoomConfig
from fisheye_perception.faults import Fault, FaultCode
from fisheye_perception.history import database
from fisheye_perception.history.batch import Batch
from fisheye_perception.history.database import HOUR_SECONDS, MINUTE_SECONDS, CountRow, HistoryError
from fisheye_perception.history.database_writer import DatabaseWriter
from fisheye_perception.history.shapes import get_room_shapes
from fisheye_perception.history.totals import LineTotalsStore, TotalsSnapshot
from fisheye_perception.timing import get_camera_timeout
from fisheye_perception.types import Array, Occupancy, Status, ZoneState

FLUSH_INTERVAL_SECONDS = 5.0
STARTUP_TIMEOUT_SECONDS = 1.0  # for the line totals, which the first result should have
MAX_STALLED_FLUSHES = 12  # intervals without a reply from the disk, after which that is a fault
MAX_PENDING_ROWS = 100_000  # per table, while writing fails; the oldest are dropped


class HistoryRecorder:
    """Buffers occupancy samples, and writes them in other threads. `now` is a Unix timestamp.

    Only the constructor, briefly, and `close` wait for the disk. No method raises on a storage
    error: rows stay in memory, and `get_faults` reports the cause.

    Parameters
    ----------
    create_executor
        Returns an executor that runs one call at a time.
    """

    def __init__(
        self,
        room: RoomConfig,
        create_executor: Callable[[], Executor] = lambda: ThreadPoolExecutor(1, "history"),
    ) -> None:
        self._config = room.history or HistoryConfig()
        self._path = Path(self._config.path)
        self._rate = room.rate
        self._writer = DatabaseWriter(room, self._config)
        self._batch = Batch(get_room_shapes(room))
        self._closed_batches: list[Batch] = []  # the first `_writing_count` are being written
        self._writing_count = 0
        # The totals have their own thread, so that a locked database does not delay them.
        self._executor = create_executor()
        self._totals_executor = create_executor()
        self._totals = LineTotalsStore(
            self._path, self._batch.shapes["line"], self._totals_executor
        )
        self._load: Future[TotalsSnapshot] | None = self._executor.submit(self._writer.load_totals)
        self._write: Future[float] | None = None
        self._error: HistoryError | None = None
        self._retention_days = self._config.retention_days
        self._stalled_flush_count = 0
        self._is_urgent = False
        self._last_update_time = -math.inf
        self._last_flush_time = -math.inf
        self._last_count: int | None = None
        wait([self._load], STARTUP_TIMEOUT_SECONDS)
        self._collect_results()

    def get_faults(self) -> list[Fault]:
        """Return the cause if the latest write failed, and any unconfirmed lower retention."""
        faults = []
        error = self._error or self._totals.error
        if self._stalled_flush_count > MAX_STALLED_FLUSHES:
            error = HistoryError(self._path, "the disk does not respond")
        if error:
            message = f"the history cannot be saved ({error.reason})"
            faults.append(Fault(FaultCode.HISTORY_ERROR, message, detail=str(error.path)))
        if (days := self._retention_days) > self._config.retention_days:
            message = (
                f"the history keeps {days:g} days; to delete rows older than "
                f"{self._config.retention_days:g} days, add `lowered_from: {days:g}` beside `days`"
            )
            faults.append(Fault(FaultCode.CONFIG_INVALID, message))
        return faults

    def update(
        self, now: float, occupancy: Occupancy, positions: Iterable[Array] = ()
    ) -> Occupancy:
        """Add a sample for the time since the previous one. `positions` are floor (x, y) meters.

        The line totals of `occupancy` are a counter's that started at 0. The returned occupancy
        has the saved totals instead, which include a crossing from the next call on. It has no
        lines while their totals are unknown.
        """
        start = self._get_sample_start(now)
        has_risen = (occupancy.count or 0) > (self._last_count or 0)
        has_ended = occupancy.count is None and self._last_count is not None
        self._last_update_time = now
        self._last_count = occupancy.count
        is_degraded = occupancy.status == Status.DEGRADED
        for zone in (ZoneState(database.ROOM_ZONE_NAME, occupancy.count), *occupancy.zones):
            self._add_counts(start, now, zone, is_degraded=is_degraded)
        # Only the number is stored, since a single desk's record is one person's attendance.
        desk_states = [desk.occupied for desk in occupancy.desks]
        if known_states := [state for state in desk_states if state is not None]:
            desks = ZoneState(database.DESKS_ZONE_NAME, sum(known_states))
            self._add_counts(start, now, desks, is_degraded=is_degraded or None in desk_states)
        self._add_positions(start, now, positions)
        increments = self._totals.update(occupancy.lines)
        for name, (inward, outward) in increments.items():
            key = _round_down(now, MINUTE_SECONDS), name
            previous = self._batch.crossings.get(key, (0, 0))
            self._batch.crossings[key] = previous[0] + inward, previous[1] + outward
        # A crash should lose no peak or crossing, nor the counts that precede an outage.
        self._is_urgent |= has_risen or has_ended or bool(increments)
        self.flush_if_due(now)
        return replace(occupancy, lines=self._totals.get_totals(occupancy.lines))

    def apply_config(self, room: RoomConfig, now: float) -> None:
        """Follow the room's zones and lines. Call this when the counter does."""
        if (shapes := get_room_shapes(room)) != self._batch.shapes:
            self._closed_batches.append(self._batch)
            self._batch = Batch(shapes)
            self._totals.apply_lines(shapes["line"])
            self.flush(now)

    def reset(self, now: float) -> None:
        """Set the line totals to zero, as the counter does. The crossings per minute remain."""
        self._totals.reset()
        self.flush(now)

    def flush_if_due(self, now: float) -> None:
        """Flush periodically. Call this also without samples, so that rows expire."""
        self._collect_results()
        self._totals.save()
        is_due = abs(now - self._last_flush_time) >= FLUSH_INTERVAL_SECONDS
        if is_due or (self._is_urgent and not (self._error or self._write)):
            self.flush(now)

    def flush(self, now: float) -> None:
        """Start to write the pending rows, unless the previous write is still in progress."""
        self._collect_results()
        self._last_flush_time = now
        self._totals.save(retry=True)
        tables: list[dict[Any, Any]]
        tables = [self._batch.counts, self._batch.crossings, self._batch.heatmap]
        for rows in tables:
            for key in list(rows)[:-MAX_PENDING_ROWS]:
                del rows[key]
        if self._write:
            self._stalled_flush_count += 1
            self._is_urgent = True
            return
        if not (self._totals.is_loaded or self._load):
            self._load = self._executor.submit(self._writer.load_totals)
            self._collect_results()
        # While writing fails, one open batch collects the samples, so that its size is limited.
        self._is_urgent = bool(self._error and self._closed_batches)
        if not self._is_urgent:
            self._closed_batches.append(self._batch)
            self._batch = Batch(self._batch.shapes)
        self._writing_count = len(self._closed_batches)
        arguments = list(self._closed_batches), self._totals.get_snapshot(), now
        self._write = self._executor.submit(self._writer.write, *arguments)
        self._collect_results()
        if self._is_urgent and not (self._error or self._write):
            self.flush(now)

    def close(self, now: float) -> None:
        """Write the pending rows and totals, and wait. Under a lock, the next run adds the rows."""
        self._wait_for_threads()
        self._error = None  # so that the open batch is included
        self.flush(now)
        self._wait_for_threads()
        self._save_unwritten_batches()
        self._totals.save()  # they may have been loaded only just now
        self._executor.shutdown()
        self._totals_executor.shutdown()

    def _save_unwritten_batches(self) -> None:
        # Beside a file that can never be written, they would accumulate and not expire.
        if self._closed_batches and self._error and self._error.is_transient:
            self._writer.save_pending_batches(self._closed_batches)

    def _wait_for_threads(self) -> None:
        wait([executor.submit(int) for executor in (self._executor, self._totals_executor)])
        self._collect_results()

    def _collect_results(self) -> None:
        if self._load and self._load.done():
            load, self._load = self._load, None
            try:
                self._totals.load(load.result())
            except HistoryError as error:
                self._error = error
        if self._write and self._write.done():
            write, self._write = self._write, None
            self._stalled_flush_count = 0
            try:
                self._retention_days = write.result()
            except HistoryError as error:
                self._error = error
            else:
                self._error = None
                del self._closed_batches[: self._writing_count]

    def _add_positions(self, start: float, end: float, positions: Iterable[Array]) -> None:
        points = np.reshape(list(positions), (-1, 2))
        cell_indices = np.floor(points[np.isfinite(points).all(1)] / database.HEATMAP_CELL_METERS)
        corners = map(tuple, (cell_indices * database.HEATMAP_CELL_METERS).tolist())
        hour = _round_down(end, HOUR_SECONDS)
        for (x, y), person_count in Counter(corners).items():
            self._batch.heatmap[hour, x, y] += person_count * (end - start)

    def _get_sample_start(self, now: float) -> float:
        """After a gap, a sample covers one period, but no time that was reported as unknown."""
        elapsed = now - self._last_update_time
        if self._last_count is not None and 0 < elapsed <= 2 * get_camera_timeout(self._rate):
            return self._last_update_time
        period = 1 / self._rate
        return now - (max(elapsed, 0.001) if 0 <= elapsed < period else period)

    def _add_counts(self, start: float, end: float, zone: ZoneState, *, is_degraded: bool) -> None:
        if zone.count is None:
            return
        for minute in range(_round_down(start, MINUTE_SECONDS), math.ceil(end), MINUTE_SECONDS):
            duration = min(end, minute + MINUTE_SECONDS) - max(start, minute)
            dwells = zone.completed_dwells if end <= minute + MINUTE_SECONDS else ()
            sample = CountRow(
                known_seconds=duration,
                degraded_seconds=duration if is_degraded else 0.0,
                occupied_seconds=duration if zone.count else 0.0,
                person_seconds=duration * zone.count,
                peak=int(zone.count),  # SQLite would store a NumPy integer as a blob
                stays=len(dwells),
                stay_seconds=sum(dwells),
            )
            row = self._batch.counts.get((minute, zone.name)) or CountRow(minute, zone.name)
            self._batch.counts[minute, zone.name] = row.add_row(sample)


def _round_down(timestamp: float, step: int) -> int:
    return int(timestamp // step * step)
