"""The SQL of `hourly_counts`, which spares a long report 59 of every 60 rows of `counts`.

It has the columns of `counts`, summed over the UTC hour that starts at `minute`. Triggers delete
an hour when any program changes one of its minutes, and queries read a missing hour's minutes. The
table is therefore optional, and never changes a result.
"""

import sqlite3

TABLE_NAME = "hourly_counts"
MAX_HOURS_PER_FILL = 48  # limits the time for which the database is locked
SUM_COLUMNS = """
    sum(known_seconds), sum(degraded_seconds), sum(occupied_seconds), sum(person_seconds),
    max(peak), sum(stays), sum(stay_seconds)"""

_CHANGED_ROWS = {"insert": ["NEW"], "update": ["OLD", "NEW"], "delete": ["OLD"]}
_FIND_HOUR = "SELECT min(minute) / 3600 * 3600 FROM counts WHERE minute >="
# The hours that have rows. Each takes one index lookup, where DISTINCT would visit every row.
_WITH_HOURS = f"""
    WITH RECURSIVE hours(hour) AS (
        {_FIND_HOUR} :start UNION ALL SELECT ({_FIND_HOUR} hour + 3600) FROM hours WHERE hour < :end
    )"""
_IS_WITHIN_STEP = """
    minute >= :start AND minute <= :end - 3600 AND (minute - :start) % :step + 3600 <= :step"""
_SELECT_UNCACHED_HOURS = f"""
    SELECT hour FROM hours WHERE hour < :end
    AND NOT EXISTS (SELECT 1 FROM {TABLE_NAME} WHERE minute = hour AND {_IS_WITHIN_STEP})"""
_JOIN_MINUTES = (
    "CROSS JOIN counts ON minute >= max(hour, :start) AND minute < min(hour + 3600, :end)"
)

# Equivalent to the rows of `counts` from :start to :end, for sums over each :step.
SELECT_COUNTS = f"""
    {_WITH_HOURS} SELECT * FROM {TABLE_NAME} WHERE {_IS_WITHIN_STEP}
    UNION ALL SELECT counts.* FROM ({_SELECT_UNCACHED_HOURS}) {_JOIN_MINUTES}"""
WHOLE_RANGE = {"start": 0, "end": 2**40, "step": 2**40}  # parameters of SELECT_COUNTS


def create_cache(connection: sqlite3.Connection, columns: str) -> None:
    """Create the table with the column definitions of `counts`, and its triggers, if missing."""
    connection.execute(f"CREATE TABLE IF NOT EXISTS {TABLE_NAME} ({columns}) WITHOUT ROWID")
    for event, rows in _CHANGED_ROWS.items():
        body = "".join(
            f"DELETE FROM {TABLE_NAME} WHERE minute = {row}.minute / 3600 * 3600;" for row in rows
        )
        connection.execute(
            f"CREATE TRIGGER IF NOT EXISTS on_{event} AFTER {event} ON counts BEGIN {body} END"
        )


def fill_cache(connection: sqlite3.Connection, end_hour: int) -> bool:
    """Add some missing hours before the timestamp `end_hour`. Return whether there were any."""
    statement = f"""
        INSERT INTO {TABLE_NAME} {_WITH_HOURS} SELECT hour, zone, {SUM_COLUMNS}
        FROM ({_SELECT_UNCACHED_HOURS} LIMIT {MAX_HOURS_PER_FILL}) {_JOIN_MINUTES}
        GROUP BY hour, zone"""
    return connection.execute(statement, WHOLE_RANGE | {"end": end_hour}).rowcount > 0
