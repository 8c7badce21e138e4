"""Decides which rows have expired. Deletion is final, so a change must be confirmed."""

import math
import sqlite3

from fisheye_perception.config.outputs import DEFAULT_RETENTION_DAYS, HistoryConfig
from fisheye_perception.history.database import DAY_SECONDS, HOUR_SECONDS, MINUTE_SECONDS

RETENTION_SETTING = "retention_days"
MAX_CLOCK_JUMP_SECONDS = 2 * HOUR_SECONDS  # a longer forward jump needs confirmation
CLOCK_CONFIRMATION_SECONDS = HOUR_SECONDS
MAX_CLOCK_STEP_SECONDS = 10 * MINUTE_SECONDS  # a longer step restarts the confirmation

# The trusted time is the 60th newest minute, since a wrong clock may have written the newest.
_SELECT_STATE = """
    SELECT (SELECT value FROM settings WHERE key = ?), (SELECT min(minute) FROM counts),
        (SELECT min(minute) FROM (SELECT DISTINCT minute FROM counts ORDER BY minute DESC LIMIT 60))
"""


class RetentionPolicy:
    """One database's retention. `days` stays above a lower configured value until confirmed."""

    def __init__(self, connection: sqlite3.Connection, config: HistoryConfig, now: float) -> None:
        days, first_minute, trusted_time = connection.execute(
            _SELECT_STATE, [RETENTION_SETTING]
        ).fetchone()
        self.days = config.retention_days
        if first_minute is not None:
            days = days or _infer_days(self.days, first_minute, trusted_time, now)
            if not math.isclose(days, config.lowered_from or 0, rel_tol=1e-5):
                self.days = max(days, self.days)
        self._trusted_time: float | None = trusted_time
        self._previous_time = -math.inf
        self._last_step_time = -math.inf

    def update(self, now: float) -> float:
        """Return the timestamp before which rows have expired."""
        if abs(now - self._previous_time) > MAX_CLOCK_STEP_SECONDS:
            self._last_step_time = now
        self._previous_time = now
        if (
            self._trusted_time is None
            or now - self._trusted_time <= MAX_CLOCK_JUMP_SECONDS
            or now - self._last_step_time >= CLOCK_CONFIRMATION_SECONDS
        ):
            self._trusted_time = now
        return self._trusted_time - self.days * DAY_SECONDS


def _infer_days(configured_days: float, first_minute: int, last_minute: int, now: float) -> float:
    """Return the retention of a version 1 file, which does not store it."""
    span_days = (last_minute - first_minute) / DAY_SECONDS
    if span_days > max(configured_days, DEFAULT_RETENTION_DAYS):
        return math.ceil(span_days)
    if span_days <= configured_days and math.isclose(span_days, configured_days, rel_tol=0.1):
        return configured_days  # that retention has been deleting rows
    has_older_rows = now - first_minute > configured_days * DAY_SECONDS + HOUR_SECONDS
    return DEFAULT_RETENTION_DAYS if has_older_rows else configured_days
