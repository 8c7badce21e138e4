import sqlite3
from contextlib import closing

import pytest
from support.histories import START_TIME, create_recorder, execute_sql, read_counts

from fisheye_perception.history.database import HistoryReader, open_for_writing
from fisheye_perception.history.hourly_cache import MAX_HOURS_PER_FILL

HOUR_COUNT = MAX_HOURS_PER_FILL + 10
END_TIME = START_TIME + HOUR_COUNT * 3600
DESK = {"floor": [[0, 0], [1, 0], [1, 1]]}
# The offsets of the start and of the end, and the step.
QUERIES = [(0, 0, 3600), (0, 0, 86400), (1800, -600, 7200), (-7200, 7200, 5400), (60, 0, 600)]


@pytest.fixture
def path(tmp_path, rng):
    """A history without a cache, with an outage of several hours and many short ones."""
    path = tmp_path / "history.sqlite"
    rows = [
        (minute, zone, *rng.integers(1, 60, 7).tolist())
        for minute in range(START_TIME, END_TIME, 420)
        for zone in ("", "desk")
        if not 10_000 < minute - START_TIME < 20_000
    ]
    with closing(open_for_writing(path)) as connection, connection:
        connection.executemany("INSERT INTO counts VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", rows)
    return path


def run_queries(path):
    with closing(HistoryReader(path)) as reader:
        return [
            reader.read_counts(START_TIME + start, END_TIME + end, step)
            for start, end, step in QUERIES
        ]


def flush_recorder(path, flush_count=2, zone="desk"):
    recorder = create_recorder(path, zones={zone: DESK})
    for _ in range(flush_count):
        recorder.flush(END_TIME)


def count_cached_hours(path):
    with closing(sqlite3.connect(path)) as connection:
        return connection.execute("SELECT count(DISTINCT minute) FROM hourly_counts").fetchone()[0]


@pytest.mark.parametrize(("flush_count", "hour_count"), [(1, MAX_HOURS_PER_FILL), (2, 56)])
def test_partial_or_full_cache_changes_no_result(path, flush_count, hour_count):
    expected = run_queries(path)

    flush_recorder(path, flush_count)

    assert count_cached_hours(path) == hour_count
    assert run_queries(path) == expected


@pytest.mark.parametrize(
    "statement",
    [
        f"DELETE FROM counts WHERE minute < {START_TIME + 5000}",
        f"UPDATE counts SET minute = {START_TIME + 7260} WHERE minute = {START_TIME}",
        f"INSERT INTO counts VALUES ({START_TIME + 60}, 'new', 60, 0, 60, 60, 1, 0, 0)",
    ],
)
def test_results_follow_a_change_by_another_program(path, statement):
    flush_recorder(path)
    original = run_queries(path)

    execute_sql(path, statement)
    results = run_queries(path)
    execute_sql(path, "DELETE FROM hourly_counts")

    assert original != results == run_queries(path)


def test_cached_hours_follow_a_renamed_zone(path):
    flush_recorder(path)

    flush_recorder(path, zone="table")

    assert {row.zone for row in read_counts(path, step=3600)} == {"", "table"}


def test_whole_hours_are_read_from_the_cache(path):
    flush_recorder(path)

    execute_sql(path, "UPDATE hourly_counts SET peak = 99")

    assert {row.peak for row in read_counts(path, step=3600)} == {99}


@pytest.mark.parametrize("includes_zones", [False, True])
def test_query_of_one_minute_does_not_scan_the_table(path, includes_zones):
    flush_recorder(path)
    instructions = []

    with closing(HistoryReader(path)) as reader:
        [(row_count,)] = reader.fetch_rows("SELECT count(*) FROM counts")
        reader._connection.set_progress_handler(lambda: instructions.append(1), 1)
        rows = reader.read_counts(START_TIME, START_TIME + 60, 60, includes_zones=includes_zones)

    assert len(rows) == 1 + includes_zones
    assert len(instructions) < row_count
