"""History databases and time zones for tests."""

import sqlite3
import time
from concurrent.futures import Executor, Future
from contextlib import closing, contextmanager
from datetime import datetime

import numpy as np
import pytest
from support.common import save_room

from fisheye_perception.config.loader import parse_room_config
from fisheye_perception.history.database import HistoryReader, open_for_writing
from fisheye_perception.history.local_time import to_local_datetime
from fisheye_perception.history.recorder import HistoryRecorder
from fisheye_perception.types import LineTotals, Occupancy, Status

CENTRAL_EUROPEAN_TIME = "CET-1CEST,M3.5.0,M10.5.0/3"
ZONE_NAMES = ["<b>", "$x$", "=1+1", 'café, "bar"']  # the last has no counts
LINE_NAME = "</svg>+1"
START_TIME = 1_700_002_800  # on the hour
ALL_TIME = (0, 2**40)
DOOR = {"floor": [[0, 0], [1, 0]]}

# Never change this: users have such files.
VERSION_1_SQL = """
CREATE TABLE counts (
    minute INTEGER, zone TEXT, known_seconds REAL, degraded_seconds REAL, occupied_seconds REAL,
    person_seconds REAL, peak INTEGER, stays INTEGER, stay_seconds REAL,
    PRIMARY KEY (minute, zone)) WITHOUT ROWID;
CREATE TABLE crossings (
    minute INTEGER, line TEXT, inward INTEGER, outward INTEGER,
    PRIMARY KEY (minute, line)) WITHOUT ROWID;
CREATE TABLE heat (
    hour INTEGER, x REAL, y REAL, person_seconds REAL, PRIMARY KEY (hour, x, y)) WITHOUT ROWID;
CREATE TABLE totals (line TEXT PRIMARY KEY, inward INTEGER, outward INTEGER) WITHOUT ROWID;
PRAGMA application_id = 1179210568;
PRAGMA user_version = 1;
PRAGMA journal_mode = WAL;
INSERT INTO counts VALUES (1700002800, '', 60, 10, 30, 90, 4, 0, 0);
INSERT INTO counts VALUES (1700002800, 'desk', 50, 0, 25, 25, 1, 1, 25);
INSERT INTO crossings VALUES (1700002800, 'door', 4, 1);
INSERT INTO heat VALUES (1700002800, -0.5, 1.0, 90);
INSERT INTO totals VALUES ('door', 40, 37);
"""


class InlineExecutor(Executor):
    def submit(self, function, *arguments):
        future = Future()
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)
        return future


def make_history_room(path, rate=2, history=None, **raw_config):
    defaults = {"cameras": {"top": {"source": "a.mp4"}}, "lines": {"door": DOOR}, "rate": rate}
    history = {"path": str(path), **(history or {})}
    return parse_room_config(defaults | raw_config | {"history": history}, path.parent)


def create_recorder(path, **raw_config):
    """Return a recorder that writes in the calling thread."""
    return HistoryRecorder(make_history_room(path, **raw_config), InlineExecutor)


def make_occupancy(count, totals=(0, 0), status=Status.OK, zones=(), line="door"):
    status = Status.UNKNOWN if count is None else status
    return Occupancy(0, status, count, zones=zones, lines=(LineTotals(line, *totals),))


def write_samples(recorder, offset, duration, count=1, totals=(0, 0), step=2.5, **options):
    """Write a constant occupancy from `offset` seconds after START_TIME, and flush."""
    start = START_TIME + offset
    for now in np.append(np.arange(start + 0.5, start + duration, step), start + duration).tolist():
        occupancy = make_occupancy(count, totals, **options)
        recorder.update(now, occupancy, [np.array([1.2, -0.2])] * count)
    recorder.flush(now)


def get_totals(recorder, line="door"):
    """Return the published (in, out) of a recorder without new crossings, or None if unknown."""
    lines = recorder.update(START_TIME, make_occupancy(None, line=line)).lines
    return (lines[0].total_in, lines[0].total_out) if lines else None


def read_counts(path, step=60):
    with closing(HistoryReader(path)) as reader:
        return reader.read_counts(*ALL_TIME, step)


def read_crossings(path):
    with closing(HistoryReader(path)) as reader:
        return reader.read_crossings(*ALL_TIME)


def read_row_offsets(path):
    return [row.start - START_TIME for row in read_counts(path)]


def get_fault_codes(recorder):
    return [fault.code for fault in recorder.get_faults()]


def execute_sql(path, script):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)


def to_timestamp(text):
    return int(datetime.fromisoformat(text).timestamp())


@contextmanager
def use_time_zone(rule):
    """Set TZ to a POSIX rule, which needs no time zone files."""
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TZ", rule)
            time.tzset()
            yield
    finally:
        time.tzset()


def write_weekend_room(directory):
    """Write a room and its history from Saturday to Monday, across the end of European DST.

    4 people are present from 9:00 to 12:00 each day, and Saturday is unknown from 18:00.
    """
    zone = {"floor": [[0, 0], [2, 0], [2, 2], [0, 2]], "capacity": 2}
    raw_config = {
        "name": "lab",
        "capacity": 10,
        "cameras": {"top": {"source": "a.mp4", "pose": {"position": [3, 1, 3]}}},
        "zones": dict.fromkeys(ZONE_NAMES, zone),
        "lines": {LINE_NAME: {"floor": [[0, 3], [1, 3]]}},
    }
    outage = range(to_timestamp("2025-10-25 18:00"), to_timestamp("2025-10-26"))
    rows = []
    for minute in range(to_timestamp("2025-10-25"), to_timestamp("2025-10-28"), 60):
        if minute not in outage:
            is_occupied = 9 <= to_local_datetime(minute).hour < 12
            room_sums = (60, 240, 4, 0, 0) if is_occupied else (0,) * 5
            zone_sums = (60, 60, 1, 1, 30) if is_occupied else (0,) * 5
            rows.append((minute, "", 60, 0, *room_sums))
            rows += [(minute, name, 60, 0, *zone_sums) for name in ZONE_NAMES[:3]]
    hour = to_timestamp("2025-10-26 09:00")
    cells = [(hour, 0, 1.5, 3600), (hour, 2.5, 0, 900), (hour, 900, 900, 1)]
    with closing(open_for_writing(directory / "room.history.sqlite")) as connection, connection:
        connection.executemany("INSERT INTO counts VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", rows)
        connection.execute("INSERT INTO crossings VALUES (?, ?, 7, 5)", (hour, LINE_NAME))
        connection.executemany("INSERT INTO heat VALUES (?, ?, ?, ?)", cells)
    return save_room(directory, raw_config)


def write_counts(path, since, until, get_count, zone_names=("",)):
    """Add each minute's `get_count(local_datetime)`, which is None for unknown, to each zone."""
    rows = [
        (minute, name, 60, 0, 60 * bool(count), 60 * count, count, 0, 0)
        for minute in range(to_timestamp(since), to_timestamp(until), 60)
        if (count := get_count(datetime.fromtimestamp(minute))) is not None
        for name in zone_names
    ]
    with closing(open_for_writing(path)) as connection, connection:
        connection.executemany("INSERT INTO counts VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", rows)


def get_office_count(local_time, person_count=10):
    """Return the count of an office that is full from 9 to 17 on weekdays, and otherwise empty."""
    return person_count if local_time.weekday() < 5 and 9 <= local_time.hour < 17 else 0
