"""The CSV file of counts."""

import csv
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TextIO

from fisheye_perception.config.room import RoomConfig
from fisheye_perception.files import is_stream, open_text_output
from fisheye_perception.timing import to_microseconds
from fisheye_perception.types import Occupancy


@contextmanager
def open_count_file(path: Path | None) -> Iterator[TextIO]:
    """Open `path` for writing, or standard output if it is None.

    If a write fails, an incomplete last row is removed, since it could read as another count.
    """
    is_opened = False
    try:
        with open_text_output(path) if path else nullcontext(sys.stdout) as file:
            is_opened = True
            yield file
    except OSError:
        if is_opened and path and not is_stream(path):
            with suppress(OSError):
                os.truncate(path, path.read_bytes().rfind(b"\n") + 1)
        raise


class CountCsvWriter:
    """Writes the header on construction, and flushes each row. An unknown count is empty."""

    def __init__(self, file: TextIO, room: RoomConfig) -> None:
        self._file = file
        self._writer = csv.writer(file, lineterminator="\n")
        self._zone_names = list(room.zones)
        self._line_names = list(room.lines)
        self._has_desks = bool(room.desks)
        # The prefixes also prevent a spreadsheet from evaluating a name as a formula.
        zones = [f"zone:{name}" for name in room.zones]
        lines = [f"{direction}:{name}" for name in room.lines for direction in ("in", "out")]
        desks = ["free_desks"] if room.desks else []
        self._writer.writerow(["time", "count", "status", "live_cameras", *zones, *lines, *desks])

    def write_row(self, occupancy: Occupancy) -> None:
        """Write one row with the header's columns, even if zones or lines have changed."""
        timestamp = to_microseconds(occupancy.timestamp) / 1e6  # rounds like one from a message
        camera_count = len(occupancy.live_cameras)
        row = [f"{timestamp:.3f}", occupancy.count, occupancy.status.name, camera_count]
        counts = {zone.name: zone.count for zone in occupancy.zones}
        totals = {line.name: (line.total_in, line.total_out) for line in occupancy.lines}
        row += [counts.get(name) for name in self._zone_names]
        row += [total for name in self._line_names for total in totals.get(name, (None, None))]
        if self._has_desks:
            row.append(occupancy.free_desk_count)
        self._writer.writerow(row)
        self._file.flush()
