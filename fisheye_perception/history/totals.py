"""Line totals that survive restarts, and never go back.

They are saved in a small file beside the history, which a lock, a full disk and a restored backup
do not affect. The database has a copy, for a history that is moved without that file. If the
history's directory is read-only, the file is in the user's state directory.
"""

import errno
import json
from collections.abc import Iterable, Mapping
from concurrent.futures import Executor, Future
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from fisheye_perception.config.zones import ShapeIdentity, match_identities
from fisheye_perception.history.database import (
    HistoryError,
    HistoryReader,
    is_uninitialized,
)
from fisheye_perception.history.shapes import Shapes, parse_shapes, reconcile_shapes
from fisheye_perception.history.sidecar import get_sidecar_paths, write_sidecar
from fisheye_perception.types import LineTotals

TOTALS_SUFFIX = "-totals"
TOTALS_SETTING = "line_totals"
LOAD_TIMEOUT_SECONDS = 0.1
_NO_SPACE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

type Counts = dict[str, tuple[int, int]]  # inward and outward crossings, by line name


class TotalsSnapshot(NamedTuple):
    """The totals of current and deleted lines. Of two snapshots, the higher `revision` is newer."""

    revision: int
    shapes: Shapes
    counts: Counts


def read_totals(history_path: Path) -> TotalsSnapshot:
    """Return the newest stored totals. Raise HistoryError if they exist but are inaccessible."""
    snapshots = []
    for path in get_sidecar_paths(history_path, TOTALS_SUFFIX):
        with suppress(OSError, ValueError, TypeError, AttributeError):
            snapshots.append(_parse_snapshot(path.read_bytes()))
    try:
        if not is_uninitialized(history_path, LOAD_TIMEOUT_SECONDS):
            with closing(HistoryReader(history_path, LOAD_TIMEOUT_SECONDS)) as reader:
                snapshots.append(_read_database_totals(reader))
    except HistoryError as error:
        if error.is_transient and not snapshots:
            raise
    return max(snapshots, key=lambda snapshot: snapshot.revision, default=TotalsSnapshot(0, {}, {}))


def write_totals(history_path: Path, snapshot: TotalsSnapshot) -> None:
    """Save the totals durably, or raise HistoryError."""
    write_sidecar(history_path, TOTALS_SUFFIX, json.dumps(snapshot).encode())


def _parse_snapshot(text: str | bytes) -> TotalsSnapshot:
    revision, shapes, counts = json.loads(text)
    return TotalsSnapshot(
        int(revision),
        parse_shapes(shapes),
        {name: (int(inward), int(outward)) for name, (inward, outward) in counts.items()},
    )


def _read_database_totals(reader: HistoryReader) -> TotalsSnapshot:
    if text := reader.read_setting(TOTALS_SETTING):
        return _parse_snapshot(text)
    counts = {row[0]: row[1:] for row in reader.fetch_rows("SELECT * FROM totals")}  # version 1
    return TotalsSnapshot(0, {name: ShapeIdentity(name) for name in counts}, counts)


def add_counts(counts: Counts, increments: Counts) -> Counts:
    """Return the sums by line name."""
    sums = dict(counts)
    for name, (inward, outward) in increments.items():
        previous_inward, previous_outward = sums.get(name, (0, 0))
        sums[name] = previous_inward + inward, previous_outward + outward
    return sums


def _rename_counts(counts: Counts, renames: Mapping[str, str]) -> Counts:
    return {renames[name]: value for name, value in counts.items() if name in renames}


class LineTotalsStore:
    """Accumulates a counter's crossings, and saves them in `executor` before they are published."""

    def __init__(self, history_path: Path, lines: Shapes, executor: Executor) -> None:
        self.error: HistoryError | None = None  # of the latest write
        self.is_loaded = False
        self._path = history_path
        self._executor = executor
        self._lines = lines
        self._shapes = lines
        self._revision = 0
        self._is_modified = False
        self._was_reset = False
        self._counter_counts: Counts = {}
        self._counts: Counts = {}
        self._saving_counts: Counts = {}
        self._published_counts: Counts = {}
        self._write: Future[None] | None = None

    def load(self, stored: TotalsSnapshot) -> None:
        """Add the totals of earlier runs, unless they have been reset since."""
        stored = stored._replace(counts={}) if self._was_reset else stored
        self._shapes, renames = reconcile_shapes(stored.shapes, self._lines)
        self._published_counts = _rename_counts(stored.counts, renames)
        counts = _rename_counts(self._counts, {name: name for name in self._lines})
        self._counts = add_counts(self._published_counts, counts)
        self._revision = stored.revision + 1
        self._is_modified = bool(self._shapes)  # which reserves the file's space
        self.is_loaded = True

    def get_snapshot(self) -> TotalsSnapshot | None:
        """Return the totals, saved or not, or None before `load`."""
        return (
            TotalsSnapshot(self._revision, self._shapes, self._counts) if self.is_loaded else None
        )

    def update(self, lines: Iterable[LineTotals]) -> Counts:
        """Add and return the crossings since the counter's previous totals."""
        increments = {}
        for line in lines:
            inward, outward = self._counter_counts.get(line.name, (0, 0))
            self._counter_counts[line.name] = line.total_in, line.total_out
            if line.total_in > inward or line.total_out > outward:
                increments[line.name] = (
                    max(0, line.total_in - inward),
                    max(0, line.total_out - outward),
                )
        if increments:
            self._set_counts(add_counts(self._counts, increments))
        return increments

    def get_totals(self, lines: Iterable[LineTotals]) -> tuple[LineTotals, ...]:
        """Return `lines` with the totals that a restart cannot lower, or none if unknown."""
        if not self.is_loaded or (self.error and self._counts != self._published_counts):
            return ()
        pairs = ((line, self._published_counts.get(line.name, (0, 0))) for line in lines)
        return tuple(replace(line, total_in=total[0], total_out=total[1]) for line, total in pairs)

    def apply_lines(self, lines: Shapes) -> None:
        """Follow an edit of the room file, as the counter does."""
        if lines == self._lines:
            return
        renames = {old: new for new, old in match_identities(self._lines, lines).items()}
        self._counter_counts = _rename_counts(self._counter_counts, renames)
        self._lines = lines
        self._shapes, renames = reconcile_shapes(self._shapes, lines)
        self._saving_counts = _rename_counts(self._saving_counts, renames)
        self._published_counts = _rename_counts(self._published_counts, renames)
        self._set_counts(_rename_counts(self._counts, renames))

    def reset(self) -> None:
        """Set the totals to zero, together with the counter's."""
        self._was_reset = True
        self._shapes = self._lines
        self._counter_counts = {}
        self._saving_counts = {}
        self._published_counts = {}
        if self._counts:
            self._set_counts({})

    def save(self, *, retry: bool = False) -> None:
        """Collect the result of the previous write, and start another if one is needed."""
        self._collect_write()
        is_needed = retry if self.error else self._is_modified
        if is_needed and not self._write and (snapshot := self.get_snapshot()):
            self._is_modified = False
            self._saving_counts = self._counts
            self._write = self._executor.submit(write_totals, self._path, snapshot)
            self._collect_write()
        if self.error and getattr(self.error.__cause__, "errno", 0) not in _NO_SPACE_ERRORS:
            # Where nothing can be saved, as on a read-only system, crossings are still counted.
            self._published_counts = self._saving_counts = self._counts

    def _set_counts(self, counts: Counts) -> None:
        self._counts = counts
        self._revision += 1
        self._is_modified = True

    def _collect_write(self) -> None:
        if not (self._write and self._write.done()):
            return
        write, self._write = self._write, None
        try:
            write.result()
        except HistoryError as error:
            self.error = error
        else:
            self.error = None
            self._published_counts = self._saving_counts
