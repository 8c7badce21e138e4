"""The time range and the step of a report, from a user's options."""

import time
from pathlib import Path

from fisheye_perception.errors import InputError, prefix_errors
from fisheye_perception.history import local_time
from fisheye_perception.history.database import DAY_SECONDS, HistoryError
from fisheye_perception.history.steps import CountSource

DEFAULT_STEP_COUNT = 400


def resolve_time_range(
    source: CountSource, path: Path, since: str | None, until: str | None, prefix: str = "--"
) -> local_time.Interval:
    """Parse the options, whose default is all the counts. Errors name them with `prefix`.

    Raises HistoryError for `path` if the range has no counts.
    """
    if not (time_range := source.get_time_range()):
        raise HistoryError(path, "has no counts yet; they are recorded while a camera is live")
    # Rows from a clock that was years ahead must not stretch the default range.
    first, last = source.get_time_range(before=time.time() + 365 * DAY_SECONDS) or time_range
    with prefix_errors(f"{prefix}since"):
        start = first if since is None else local_time.parse_time(since, is_range_end=False)
    with prefix_errors(f"{prefix}until"):
        end = last if until is None else local_time.parse_time(until, is_range_end=True)
    if since and until and start >= end:
        raise InputError(f"{prefix}until ({until}) must be later than {prefix}since ({since})")
    if (source.get_time_range(before=end) or (start, start))[1] <= start:
        first_time, last_time = map(local_time.to_local_datetime, (first, last))
        available = f"{first_time:%Y-%m-%d %H:%M} to {last_time:%Y-%m-%d %H:%M}"
        raise HistoryError(path, f"has no counts in that time range; it covers {available}")
    return start, end
