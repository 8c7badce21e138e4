"""Reports on a history: a CSV table, and a self-contained HTML page."""

import csv
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from itertools import pairwise
from typing import TextIO

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from fisheye_perception.config.room import RoomConfig
from fisheye_perception.config.working_hours import (
    DEFAULT_WORKING_HOURS,
    WorkingHours,
    parse_working_hours,
)
from fisheye_perception.history.charts import TimeAxis, choose_tick_step
from fisheye_perception.history.database import (
    DESKS_ZONE_NAME,
    RESERVED_ZONE_NAMES,
    ROOM_ZONE_NAME,
    CountRow,
    HistoryError,
    HistoryReader,
)
from fisheye_perception.history.floor_map import FloorMap
from fisheye_perception.history.hand_counts import compute_accuracy, read_hand_counts
from fisheye_perception.history.labels import PLOT_WIDTHS
from fisheye_perception.history.local_time import (
    WorkingSchedule,
    generate_boundaries,
    get_overlap_seconds,
    to_local_datetime,
)
from fisheye_perception.history.steps import summarize_step
from fisheye_perception.history.summary import (
    MIN_KNOWN_FRACTION,
    read_steps,
    read_sums,
    sum_rows,
    summarize_period,
)
from fisheye_perception.progress import show_progress
from fisheye_perception.timing import DEFAULT_RATE
from fisheye_perception.types import Array

COUNT_COLUMNS = ("known_seconds", "mean", "peak", "occupied")


def write_csv(
    file: TextIO,
    reader: HistoryReader,
    boundaries: list[int],
    room: RoomConfig | None,
    hours: WorkingHours | None = None,
    *,
    shows_progress: bool = True,
) -> None:
    """Stream one row per interval between `boundaries`. An unknown value is an empty cell.

    `hours` overrides the room's working hours.
    """
    first, last = boundaries[0], boundaries[-1]
    zone_names, line_names = reader.read_names(first, last)
    if room:
        zone_names = list(dict.fromkeys([*room.zones, *zone_names]))
        line_names = list(dict.fromkeys([*room.lines, *line_names]))
    has_desks = bool(room and room.desks) or reader.has_zone(DESKS_ZONE_NAME, first, last)
    schedule = WorkingSchedule(hours or _get_working_hours(room), first, last)
    # The column prefixes also stop a spreadsheet from evaluating a name as a formula.
    zone_columns = (*COUNT_COLUMNS, "stays", "mean_stay_seconds")
    header = ["start", "end", *COUNT_COLUMNS, "degraded_seconds"]
    header += [f"{column}:{name}" for name in zone_names for column in zone_columns]
    header += [f"{direction}:{name}" for name in line_names for direction in ("in", "out")]
    header += [f"working_{column}" for column in ("seconds", *COUNT_COLUMNS)]
    header += [f"desks_{column}" for column in COUNT_COLUMNS if has_desks]
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(header)
    steps: Iterable[tuple[int, int]] = pairwise(boundaries)
    if shows_progress:
        steps = show_progress(steps, "Exporting", len(boundaries) - 1)
    for start, end in steps:
        counts = {row.zone: row for row in reader.read_counts(start, end, end - start)}
        crossings = reader.read_crossings(start, end)
        total = counts.get(ROOM_ZONE_NAME)
        row: list[object] = [to_local_datetime(boundary).isoformat() for boundary in (start, end)]
        row += [*get_count_cells(total), total and round(total.degraded_seconds, 1)]
        for zone in map(counts.get, zone_names):
            mean_dwell = round(zone.stay_seconds / zone.stays, 1) if zone and zone.stays else None
            row += [*get_count_cells(zone), zone and zone.stays, mean_dwell]
        for name in line_names:
            row += crossings.get(name, (0, 0) if total else (None, None))
        intervals = schedule.list_intervals(start, end)
        working = total
        if intervals != [(start, end)]:
            working = read_sums(reader, intervals, includes_zones=False).get(ROOM_ZONE_NAME)
        row += [get_overlap_seconds(intervals, start, end), *get_count_cells(working)]
        row += get_count_cells(counts.get(DESKS_ZONE_NAME)) if has_desks else []
        writer.writerow(row)


def render_html(
    reader: HistoryReader,
    start: int,
    end: int,
    step: int,
    title: str,
    room: RoomConfig | None,
    hours: WorkingHours | None = None,
) -> str:
    """Render the page. Without `room`, it has no capacities, outlines or cameras.

    `hours` overrides the room's working hours.
    """
    hours = hours or _get_working_hours(room)
    summary = summarize_period(reader, start, end, hours, room.rate if room else DEFAULT_RATE)
    boundaries = list(generate_boundaries(start, end, step))
    zones = read_steps(reader, boundaries)
    lines: dict[str, Array] = defaultdict(lambda: np.zeros((len(boundaries) - 1, 2), int))
    for index, interval in enumerate(pairwise(boundaries)):
        for name, crossings in reader.read_crossings(*interval).items():
            lines[name][index] = crossings
    zone_names = [*(room.zones if room else ()), *sorted(zones.keys() - RESERVED_ZONE_NAMES)]
    line_names = [*(room.lines if room else ()), *sorted(lines)]
    working_intervals = WorkingSchedule(hours, start, end).list_intervals(start, end)
    cells = reader.read_heatmap(start, end)
    return render_page(
        "report.html",
        title=title,
        room=room,
        step=step,
        summary=summary,
        axis=TimeAxis(boundaries, summary.expected_range),
        room_rows=zones[ROOM_ZONE_NAME],
        desk_rows=zones.get(DESKS_ZONE_NAME),
        desks_zone_name=DESKS_ZONE_NAME,
        zones={name: zones[name] for name in zone_names},
        working_rows=read_sums(reader, working_intervals) if summary.is_split else None,
        lines={name: lines[name] for name in line_names},
        floor=FloorMap(np.array(cells), room) if cells else None,
        **_read_accuracy(reader, start, end),
    )


def render_page(template_name: str, **context: object) -> str:
    """Render one of the templates of this package."""
    return _create_environment().get_template(template_name).render(context)


@cache
def _create_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__name__), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.filters["local_time"] = to_local_datetime
    environment.filters["tick_step"] = choose_tick_step
    environment.filters["total"] = sum_rows
    environment.globals["summarize_step"] = summarize_step
    environment.globals["PLOT_WIDTHS"] = PLOT_WIDTHS
    environment.globals["MIN_KNOWN_FRACTION"] = MIN_KNOWN_FRACTION
    return environment


def _get_working_hours(room: RoomConfig | None) -> WorkingHours:
    return parse_working_hours(room.working_hours if room else DEFAULT_WORKING_HOURS)


def _read_accuracy(reader: HistoryReader, start: int, end: int) -> dict[str, object]:
    """An unreadable file of hand counts is named on the page, and does not prevent the report."""
    error_reason = ""
    try:
        entries = [entry for entry in read_hand_counts(reader.path) if start <= entry.time < end]
    except HistoryError as error:
        entries, error_reason = [], error.reason
    accuracy = compute_accuracy(entries)
    return {"hand_counts": entries, "accuracy": accuracy, "hand_count_error": error_reason}


def get_count_cells(row: CountRow | None) -> list[float | None]:
    """Return the CSV cells of COUNT_COLUMNS. An unknown value is None."""
    if not row:
        return [0, None, None, None]
    occupied = round(row.occupied_fraction, 3)
    return [round(row.known_seconds, 1), round(row.mean, 3), int(row.peak), occupied]
