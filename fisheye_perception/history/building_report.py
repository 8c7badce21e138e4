"""Reports on a building: its total, and one row or group of columns for each room."""

import csv
from functools import partial
from itertools import pairwise
from typing import NamedTuple, TextIO

from fisheye_perception.config.working_hours import WorkingHours
from fisheye_perception.history.building import BuildingHistory
from fisheye_perception.history.charts import TimeAxis
from fisheye_perception.history.database import (
    MINUTE_SECONDS,
    ROOM_ZONE_NAME,
    CountRow,
    HistoryReader,
)
from fisheye_perception.history.local_time import (
    WorkingSchedule,
    choose_step,
    generate_boundaries,
    get_overlap_seconds,
    get_previous_period,
    to_local_datetime,
)
from fisheye_perception.history.report import COUNT_COLUMNS, get_count_cells, render_page
from fisheye_perception.history.summary import (
    CountSource,
    read_steps,
    read_sums,
    sum_rows,
    summarize_period,
)

MAX_ROOM_STEP_COUNT = 100  # in each room's small chart
CSV_CHUNK_ROWS = 1000  # read from each room at a time


class RoomFigures(NamedTuple):
    """A room's steps, their sums, and the sums over the time that the report's headline covers."""

    steps: list[CountRow]
    total: CountRow
    headline: CountRow


def render_building_html(
    history: BuildingHistory, start: int, end: int, step: int, hours: WorkingHours | None = None
) -> str:
    """Render the page. `hours` overrides the building's working hours."""
    hours = hours or history.working_hours
    history.load_range(get_previous_period(start, end, now=end)[0], end)  # opens each room once
    summary = summarize_period(history, start, end, hours, history.rate)
    boundaries = list(generate_boundaries(start, end, step))
    room_step = max(step, choose_step(end - start, MAX_ROOM_STEP_COUNT))
    room_boundaries = list(generate_boundaries(start, end, room_step))
    written_end = min(end, history.written_time)
    working_intervals = WorkingSchedule(hours, start, end).list_intervals(start, written_end)

    def read_figures(reader: HistoryReader) -> RoomFigures:
        steps = _read_rows(reader, room_boundaries, written_end)
        total = sum_rows(steps)
        if not summary.is_split:
            return RoomFigures(steps, total, total)
        sums = read_sums(reader, working_intervals, includes_zones=False)
        return RoomFigures(steps, total, sums[ROOM_ZONE_NAME])

    figures = history.map_rooms(read_figures)
    known_seconds = summary.total.row.known_seconds
    missing_seconds = dict.fromkeys(history.rooms, known_seconds)
    for label, room_figures in figures.items():
        missing_seconds[label] -= room_figures.total.known_seconds
    capacities = [room.capacity if room else None for room in history.rooms.values()]
    return render_page(
        "building_report.html",
        history=history,
        step=step,
        summary=summary,
        capacity=sum(filter(None, capacities)) if all(capacities) else None,
        axis=TimeAxis(boundaries, summary.expected_range),
        total_rows=read_steps(history, boundaries, includes_zones=False)[ROOM_ZONE_NAME],
        room_axis=TimeAxis(room_boundaries, summary.expected_range),
        figures=figures,
        # Rooms that start or stop together differ by some seconds.
        missing_seconds={
            label: seconds
            for label, seconds in missing_seconds.items()
            if seconds >= min(MINUTE_SECONDS, known_seconds)
        },
    )


def write_building_csv(
    file: TextIO, history: BuildingHistory, boundaries: list[int], hours: WorkingHours | None = None
) -> None:
    """Stream one row per interval between `boundaries`. An unknown value is an empty cell.

    `hours` overrides the building's working hours.
    """
    first, last = boundaries[0], boundaries[-1]
    history.load_range(first, last)
    schedule = WorkingSchedule(hours or history.working_hours, first, last)
    header = ["start", "end", *COUNT_COLUMNS, "degraded_seconds", "missing_rooms"]
    header += [f"working_{column}" for column in ("seconds", *COUNT_COLUMNS)]
    header += [f"{column}:{label}" for label in history.rooms for column in COUNT_COLUMNS]
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(header)
    for chunk_index in range(0, len(boundaries) - 1, CSV_CHUNK_ROWS):
        chunk = boundaries[chunk_index : chunk_index + CSV_CHUNK_ROWS + 1]
        read_rows = partial(_read_rows, boundaries=chunk, written_end=history.written_time)
        totals, room_rows = read_rows(history), history.map_rooms(read_rows)
        for index, (start, end) in enumerate(pairwise(chunk)):
            total = totals[index]
            rooms = dict.fromkeys(history.rooms, CountRow())
            rooms |= {label: rows[index] for label, rows in room_rows.items()}
            missing_rooms = [
                label
                for label, room in rooms.items()
                if not room.known_seconds or round(total.known_seconds - room.known_seconds)
            ]
            intervals = schedule.list_intervals(start, end)
            working = read_sums(history, intervals)[ROOM_ZONE_NAME]
            degraded_seconds = round(total.degraded_seconds, 1) if total.known_seconds else None
            row: list[object] = [to_local_datetime(time).isoformat() for time in (start, end)]
            row += [*_get_cells(total), degraded_seconds, ";".join(missing_rooms)]
            row += [get_overlap_seconds(intervals, start, end), *_get_cells(working)]
            writer.writerow([*row, *(cell for room in rooms.values() for cell in _get_cells(room))])


def _read_rows(source: CountSource, boundaries: list[int], written_end: int) -> list[CountRow]:
    """Return one row per interval, without the time after `written_end`, which the total lacks."""
    clipped = sorted({min(boundary, written_end) for boundary in boundaries})
    rows = read_steps(source, clipped, includes_zones=False)[ROOM_ZONE_NAME]
    return rows + [CountRow()] * (len(boundaries) - len(clipped))


def _get_cells(row: CountRow) -> list[float | None]:
    return get_count_cells(row if row.known_seconds else None)
