"""Time ranges and steps in the local time zone, where a day can have 23 or 25 hours."""

import math
import re
import time
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta
from operator import itemgetter

from fisheye_perception.config.working_hours import WorkingHours
from fisheye_perception.errors import InputError
from fisheye_perception.history.database import DAY_SECONDS, HOUR_SECONDS, MINUTE_SECONDS

WEEK_SECONDS = 7 * DAY_SECONDS
MAX_TIMESTAMP = 2**33  # in the year 2242
_UNIT_SECONDS = {"w": WEEK_SECONDS, "d": DAY_SECONDS, "h": HOUR_SECONDS, "m": MINUTE_SECONDS}
_ROUND_STEP_MINUTES = (1, 2, 5, 10, 15, 30, 60, 120, 180, 360, 720, 1440)

type Interval = tuple[int, int]  # Unix timestamps: the start, and the end, which is excluded


def to_local_datetime(timestamp: float) -> datetime:
    """Convert a Unix timestamp to local time, with the UTC offset that applied at that time."""
    return datetime.fromtimestamp(timestamp).astimezone()


def parse_step(text: str) -> int:
    """Return the seconds in a step such as `15m`. Every day must have the same steps."""
    step = _parse_duration(text)
    if not step or (DAY_SECONDS % step and step % DAY_SECONDS):
        raise InputError(f"{text!r} must divide a day or be a multiple of one: 15m, 1h, 1d, 1w")
    return step


def parse_time(text: str, *, is_range_end: bool) -> int:
    """Parse an ISO 8601 time, or an age such as `7d`, to a Unix timestamp on a minute boundary.

    With `is_range_end`, the time is rounded up and a date without a time includes that day.
    """
    text = text.strip()
    if (age := _parse_duration(text)) is not None:
        timestamp = time.time() - age
    else:
        extra_days = 1 if is_range_end and len(text) <= len("YYYY-MM-DD") else 0
        try:
            timestamp = (datetime.fromisoformat(text) + timedelta(days=extra_days)).timestamp()
        except (ValueError, OverflowError):
            examples = "2026-03-29, '2026-03-29 14:30' or 7d"
            raise InputError(f"{text!r} is not a valid time; expected {examples}") from None
    minutes = min(max(timestamp, 0), MAX_TIMESTAMP) / MINUTE_SECONDS
    return (math.ceil(minutes) if is_range_end else math.floor(minutes)) * MINUTE_SECONDS


def choose_step(duration: int, max_step_count: int) -> int:
    """Return the shortest round step, in seconds, that gives at most `max_step_count` steps."""
    for minutes in _ROUND_STEP_MINUTES:
        if duration / (minutes * MINUTE_SECONDS) <= max_step_count:
            return minutes * MINUTE_SECONDS
    return math.ceil(duration / max_step_count / WEEK_SECONDS) * WEEK_SECONDS


def generate_boundaries(start: int, end: int, step: int) -> Iterator[int]:
    """Yield `start`, the later multiples of `step` in local time, and `end`.

    Weeks start on Monday.
    """
    origin = datetime.fromtimestamp(start).replace(hour=0, minute=0, second=0)
    origin -= timedelta(days=origin.weekday() if step % WEEK_SECONDS == 0 else 0)
    step_length = timedelta(seconds=step)
    boundary = start
    while boundary < end:
        yield boundary
        if step <= HOUR_SECONDS:  # the hour that repeats when DST ends counts as two
            boundary += step - (boundary + time.localtime(boundary).tm_gmtoff) % step
        else:
            step_index = (datetime.fromtimestamp(boundary) - origin) // step_length + 1
            wall_time = origin + step_index * step_length
            candidates = (int(wall_time.replace(fold=fold).timestamp()) for fold in (0, 1))
            boundary = next(candidate for candidate in candidates if candidate > boundary)
    yield end


def get_overlap_seconds(intervals: Iterable[Interval], start: float, end: float) -> float:
    """Return the length of the parts of `intervals` that are between `start` and `end`."""
    return sum(max(0, min(last, end) - max(first, start)) for first, last in intervals)


def get_previous_period(start: int, end: int, now: float, min_days: int = 1) -> Interval:
    """Return the period before, at the same times of day, and only as far as this one has elapsed.

    It starts at least `min_days` earlier. That of whole calendar months is as many calendar months.
    """
    first, last = datetime.fromtimestamp(start), datetime.fromtimestamp(end)
    if end <= now and all(f"{edge:%d %H:%M}" == "01 00:00" for edge in (first, last)):
        month_index = 12 * (2 * first.year - last.year) + 2 * first.month - last.month - 1
        return int(datetime(month_index // 12, month_index % 12 + 1, 1).timestamp()), start
    shift = timedelta(days=max(min_days, math.ceil((last - first) / timedelta(days=1))))
    last = min(last, datetime.fromtimestamp(max(now, start) // MINUTE_SECONDS * MINUTE_SECONDS))
    return int((first - shift).timestamp()), int((last - shift).timestamp())


class WorkingSchedule:
    """The working hours between two timestamps. Shifts follow the wall clock across DST."""

    def __init__(self, hours: WorkingHours, start: int, end: int) -> None:
        origin = datetime.fromtimestamp(start).replace(hour=0, minute=0, second=0)
        origin -= timedelta(days=origin.weekday() + 7)  # Sunday's shift can reach into Monday
        self._intervals: list[Interval] = []
        for week_index in range((end - start) // WEEK_SECONDS + 3):
            for weekday, *minutes in sorted(hours.shifts):
                midnight = origin + timedelta(weeks=week_index, days=weekday)
                self._add_interval(
                    *(int((midnight + timedelta(minutes=m)).timestamp()) for m in minutes)
                )

    def list_intervals(self, start: int, end: int) -> list[Interval]:
        """Return the disjoint working intervals in time order, clipped to `start` and `end`."""
        first_index = bisect_right(self._intervals, start, key=itemgetter(1))
        end_index = bisect_left(self._intervals, end, key=itemgetter(0))
        intervals = self._intervals[first_index:end_index] if start < end else []
        return [(max(first, start), min(last, end)) for first, last in intervals]

    def _add_interval(self, start: int, end: int) -> None:
        if start >= end:  # in the hour that DST skips
            return
        while self._intervals and start <= self._intervals[-1][1]:
            previous_start, previous_end = self._intervals.pop()
            start, end = min(start, previous_start), max(end, previous_end)
        self._intervals.append((start, end))


def _parse_duration(text: str) -> int | None:
    match = re.fullmatch(r"([0-9]{1,5}) ?(m|min|h|d|w)", text.strip())
    return int(match[1]) * _UNIT_SECONDS[match[2][0]] if match else None
