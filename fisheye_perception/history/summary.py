"""A period's usage inside and outside working hours, its peak, and the period before it."""

import calendar
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from typing import NamedTuple

from fisheye_perception.config.working_hours import WorkingHours
from fisheye_perception.history.database import (
    HOUR_SECONDS,
    MINUTE_SECONDS,
    ROOM_ZONE_NAME,
    CountRow,
)
from fisheye_perception.history.local_time import (
    WEEK_SECONDS,
    Interval,
    WorkingSchedule,
    generate_boundaries,
    get_overlap_seconds,
    get_previous_period,
)
from fisheye_perception.history.steps import CountSource, get_written_time
from fisheye_perception.timing import DEFAULT_RATE

MIN_KNOWN_FRACTION = 0.8  # of each period, for a comparison


class Usage(NamedTuple):
    """The sums over some time, whose `duration` is the seconds known if there is no outage."""

    row: CountRow = CountRow()
    duration: float = 0.0

    @property
    def is_comparable(self) -> bool:
        """Whether enough of the time is known to compare it with another period."""
        return self.row.known_seconds >= MIN_KNOWN_FRACTION * self.duration > 0


@dataclass(frozen=True)
class Summary:
    """A period of one room or building.

    Attributes
    ----------
    expected_range
        The part of the period that is known if there is no outage.
    week
        The usage of each local hour, by abbreviated weekday.
    peak_time
        The first minute with the highest count; None if nobody was counted.
    previous
        The counterpart of `headline` in `previous_period`; None unless both are comparable.
    """

    period: Interval
    expected_range: tuple[float, float]
    hours: WorkingHours
    total: Usage
    working: Usage
    outside: Usage
    week: dict[str, list[Usage]]
    peak_time: int | None
    previous_period: Interval
    previous: Usage | None = None

    @property
    def headline(self) -> Usage:
        """The usage in working hours, or at all hours if no working time is known."""
        return self.working if self.working.row.known_seconds else self.total

    @property
    def is_split(self) -> bool:
        """Whether `headline` omits some time, which `outside` covers."""
        return bool(self.working.row.known_seconds and self.outside.duration)


def summarize_period(
    source: CountSource, start: int, end: int, hours: WorkingHours, rate: float = DEFAULT_RATE
) -> Summary:
    """Summarize the room's rows. `rate` tells how recent a sample may be and not yet be written."""
    expected_range = _find_expected_range(source, start, end, rate)
    schedule = WorkingSchedule(hours, start, end)
    working_intervals = schedule.list_intervals(start, end)
    # Each of these intervals is in one local hour, and entirely inside or outside working hours.
    first, last = source.get_time_range() or (start, end)
    first, last = max(start, first), min(end, last)
    edges = [edge for interval in schedule.list_intervals(first, last) for edge in interval]
    boundaries = sorted({*generate_boundaries(first, last, HOUR_SECONDS), *edges})
    rows = read_steps(source, boundaries, includes_zones=False)[ROOM_ZONE_NAME]
    rows_by_is_working: dict[bool, list[CountRow]] = defaultdict(list)
    rows_by_hour: dict[tuple[int, int], list[CountRow]] = defaultdict(list)
    seconds_by_hour: dict[tuple[int, int], float] = defaultdict(float)
    for row, interval in zip(rows, pairwise(boundaries), strict=True):
        rows_by_is_working[bool(schedule.list_intervals(*interval))].append(row)
        local_time = time.localtime(interval[0])
        key = local_time.tm_wday, local_time.tm_hour
        rows_by_hour[key].append(row)
        seconds_by_hour[key] += get_overlap_seconds([interval], *expected_range)
    duration = get_overlap_seconds([(start, end)], *expected_range)
    working_seconds = get_overlap_seconds(working_intervals, *expected_range)
    working = Usage(sum_rows(rows_by_is_working[True]), working_seconds)
    outside = Usage(sum_rows(rows_by_is_working[False]), duration - working_seconds)
    week = {
        name: [Usage(sum_rows(rows_by_hour[day, h]), seconds_by_hour[day, h]) for h in range(24)]
        for day, name in enumerate(calendar.day_abbr)
    }
    summary = Summary(
        period=(start, end),
        expected_range=expected_range,
        hours=hours,
        total=Usage(working.row.add_row(outside.row), duration),
        working=working,
        outside=outside,
        week=week,
        peak_time=_find_peak_time(source, rows, boundaries),
        previous_period=_choose_previous_period(start, end, hours),
    )
    return replace(summary, previous=_read_previous_usage(source, summary))


def sum_rows(rows: Iterable[CountRow]) -> CountRow:
    """Return the sums of `rows` and their highest peak."""
    columns = list(zip(CountRow(), *rows, strict=True))
    sums = CountRow(0, ROOM_ZONE_NAME, *map(sum, columns[2:]))
    return sums._replace(peak=max(columns[CountRow._fields.index("peak")]))


def read_steps(
    source: CountSource, boundaries: list[int], *, includes_zones: bool = True
) -> dict[str, list[CountRow]]:
    """Return one row per interval between `boundaries`, by zone name. An unknown row is empty."""
    intervals = list(pairwise(boundaries))
    indices = {start: index for index, (start, _) in enumerate(intervals)}
    zones: dict[str, list[CountRow]] = defaultdict(lambda: [CountRow()] * len(intervals))
    # Equal steps share a query. It covers about a week at most, because it blocks the writer.
    # With zones, sorting the rows of several steps would take longer than separate queries.
    query_seconds = MINUTE_SECONDS if includes_zones else WEEK_SECONDS
    for (step, _), group in groupby(intervals, lambda i: (i[1] - i[0], i[0] // query_seconds)):
        run = list(group)
        for row in source.read_counts(run[0][0], run[-1][1], step, includes_zones=includes_zones):
            zones[row.zone][indices[row.start]] = row
    return zones


def read_sums(
    source: CountSource, intervals: Iterable[Interval], *, includes_zones: bool = True
) -> dict[str, CountRow]:
    """Return the sums over all `intervals`, by zone name. An unknown zone's row is empty."""
    zones: dict[str, list[CountRow]] = defaultdict(list)
    for start, end in intervals:
        for row in source.read_counts(start, end, end - start, includes_zones=includes_zones):
            zones[row.zone].append(row)
    return defaultdict(CountRow, {name: sum_rows(rows) for name, rows in zones.items()})


def _find_expected_range(
    source: CountSource, start: int, end: int, rate: float
) -> tuple[float, float]:
    """Omit what is not yet written, and the rest of the history's first and last minutes."""

    def get_unknown_seconds(minute: int) -> float:
        rows = source.read_counts(minute, minute + MINUTE_SECONDS, MINUTE_SECONDS)
        return MINUTE_SECONDS - rows[0].known_seconds if rows else 0

    first, last = source.get_time_range() or (start, end)
    start_margin = get_unknown_seconds(first) if start == first else 0
    end_margin = get_unknown_seconds(last - MINUTE_SECONDS) if end == last else 0
    return start + start_margin, min(end - end_margin, get_written_time(time.time(), rate))


def _find_peak_time(source: CountSource, rows: list[CountRow], boundaries: list[int]) -> int | None:
    peaks = [row.peak for row in rows]
    if not any(peaks):
        return None
    index = peaks.index(max(peaks))
    start, end = boundaries[index : index + 2]
    minutes = source.read_counts(start, end, MINUTE_SECONDS, includes_zones=False)
    return max(minutes, key=lambda row: row.peak, default=rows[index]).start


def _choose_previous_period(start: int, end: int, hours: WorkingHours) -> Interval:
    """Go back a week if the preceding days have other working hours, as a weekend does."""
    now = time.time()
    preceding, week_before = (get_previous_period(start, end, now, days) for days in (1, 7))
    preceding_seconds, week_before_seconds = (
        get_overlap_seconds(WorkingSchedule(hours, *period).list_intervals(*period), *period)
        for period in (preceding, week_before)
    )
    return preceding if preceding_seconds == week_before_seconds else week_before


def _read_previous_usage(source: CountSource, summary: Summary) -> Usage | None:
    if not summary.headline.is_comparable:
        return None
    start, end = summary.previous_period
    intervals = [(start, end)]
    if summary.headline is summary.working:
        intervals = WorkingSchedule(summary.hours, start, end).list_intervals(start, end)
    row = read_sums(source, intervals, includes_zones=False)[ROOM_ZONE_NAME]
    usage = Usage(row, get_overlap_seconds(intervals, start, end))
    return usage if usage.is_comparable else None
