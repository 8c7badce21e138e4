"""Working hours, written as text such as `Mon-Fri 9:00-17:00, Sat 10-14`."""

import re
from dataclasses import dataclass
from functools import cache
from typing import Annotated, NamedTuple

from pydantic import AfterValidator, BeforeValidator, Field

from fisheye_perception.config.base import SchemaAlternatives

DEFAULT_WORKING_HOURS = "Mon-Fri 9:00-17:00"
DAY_MINUTES = 24 * 60
DAY_NAMES = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")

_ALWAYS = ("always", "24/7")
_DASH = r"\s*(?:[-\u2013\u2014]|\bto\b)\s*"
_TIME = r"(\d{1,2})(?:[:.](\d\d))?(?:\s*([ap]m)\b)?"
_TOKEN = re.compile(
    rf"[\s,;]*(?:{_TIME}{_DASH}{_TIME}(?![\d:.])|([a-z]+)(?:{_DASH}([a-z]+))?:?)[\s,;]*"
)
_EXAMPLE = "expected days and times, such as `Mon-Fri 9:00-17:00, Sat 10-14`, or `always`"


class Shift(NamedTuple):
    """A weekly interval. Monday is 0, and an overnight shift's `end_minute` exceeds 1440."""

    weekday: int
    start_minute: int
    end_minute: int


@dataclass(frozen=True)
class WorkingHours:
    """Shifts in local wall-clock time, which may overlap, and the `text` that describes them."""

    text: str
    shifts: tuple[Shift, ...]


@cache
def parse_working_hours(text: str) -> WorkingHours:
    """Parse groups of days and the times that follow them, or raise ValueError."""
    normalized = "mon-sun 0-24" if text.strip().lower() in _ALWAYS else text.strip().lower()
    shifts: list[Shift] = []
    weekdays: list[int] = []
    has_times = False  # whether `weekdays` is complete
    position = 0
    while position < len(normalized) and (match := _TOKEN.match(normalized, position)):
        position = match.end()
        if match[7]:
            first, last = _parse_weekday(match[7]), _parse_weekday(match[8] or match[7])
            days = [(first + offset) % 7 for offset in range((last - first) % 7 + 1)]
            weekdays = days if has_times else weekdays + days
            has_times = False
        elif weekdays:
            shifts += [Shift(weekday, *_parse_time_range(match)) for weekday in weekdays]
            has_times = True
        else:
            raise ValueError(f"{text!r} has times before any day; {_EXAMPLE}")
    if position < len(normalized) or not has_times:
        raise ValueError(f"{text!r} is not valid; {_EXAMPLE}")
    return WorkingHours(text.strip(), tuple(shifts))


def _parse_weekday(name: str) -> int:
    for weekday, full_name in enumerate(DAY_NAMES):
        if len(name) >= 2 and full_name.startswith(name):
            return weekday
    raise ValueError(f"{name!r} is not a day from Mon to Sun; {_EXAMPLE}")


def _parse_time_range(match: re.Match[str]) -> tuple[int, int]:
    text = match[0].strip(" ,;")
    start, end = _parse_minute(*match.group(1, 2, 3)), _parse_minute(*match.group(4, 5, 6))
    if start is None or end is None or start in (end, DAY_MINUTES):
        raise ValueError(f"{text!r} must be two different times from 0:00 to 24:00")
    duration = (end - start) % DAY_MINUTES or DAY_MINUTES
    # With neither a leading zero nor a suffix, the 5 of `9-5` or the 1 of `1-5pm` may mean pm.
    is_start_bare, is_end_bare = (not match[i + 2] and match[i][0] != "0" for i in (1, 4))
    may_end_in_pm = is_end_bare and 60 <= start < 13 * 60 and (end < start or end < 9 * 60)
    may_start_in_pm = (
        is_start_bare and match[6] == "pm" and end - start > 12 * 60 and start < 6 * 60
    )
    if may_end_in_pm or may_start_in_pm:
        raise ValueError(f"{text!r} is ambiguous; write 9:00-17:00, 9am-5pm, or 09:00-05:00")
    return start, start + duration


def _parse_minute(hour_text: str, minute_text: str | None, suffix: str | None) -> int | None:
    hour, minute = int(hour_text), int(minute_text or 0)
    if suffix and not 1 <= hour <= 12:
        return None
    if suffix:
        hour = hour % 12 + (12 if suffix == "pm" else 0)
    return 60 * hour + minute if minute < 60 and 60 * hour + minute <= DAY_MINUTES else None


def _convert_to_text(value: object) -> str:
    if value is None:
        return DEFAULT_WORKING_HOURS
    return ", ".join(map(str, value)) if isinstance(value, list) else str(value)


WorkingHoursText = Annotated[
    str,
    Field(max_length=500),
    AfterValidator(lambda text: parse_working_hours(text).text),
    BeforeValidator(_convert_to_text),
    SchemaAlternatives([{"type": "array", "items": {"type": "string"}}, {"type": "null"}]),
]
