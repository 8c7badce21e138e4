import math
import shutil
import sqlite3
from contextlib import closing

import pytest
from support.histories import START_TIME, VERSION_1_SQL, execute_sql
from support.users import unprivileged_directory

from fisheye_perception.history.database import (
    CountRow,
    HistoryError,
    HistoryReader,
    open_for_writing,
)


def test_reader_returns_every_table_of_a_version_1_file(path):
    execute_sql(path, VERSION_1_SQL)
    end = START_TIME + 60

    with closing(HistoryReader(path)) as reader:
        assert reader.get_time_range() == (START_TIME, end)
        assert reader.get_time_range(before=START_TIME) is None
        assert reader.read_counts(START_TIME, end, 60) == [
            CountRow(START_TIME, "", 60, 10, 30, 90, 4, 0, 0),
            CountRow(START_TIME, "desk", 50, 0, 25, 25, 1, 1, 25),
        ]
        assert reader.read_crossings(START_TIME, end) == {"door": (4, 1)}
        assert reader.read_heatmap(end, end + 60) == [(-0.5, 1, 90)]
        assert reader.read_names(START_TIME, end) == (["desk"], ["door"])


def test_reader_raises_and_creates_nothing_when_file_is_missing(path):
    with pytest.raises(HistoryError, match="no history yet"):
        HistoryReader(path)

    assert not list(path.parent.iterdir())


def test_reader_creates_no_journal_beside_an_idle_file(path):
    open_for_writing(path).close()

    with closing(HistoryReader(path)) as reader:
        assert reader.get_time_range() is None
        assert list(path.parent.iterdir()) == [path]


def test_add_row_sums_columns_and_takes_the_maximum_peak():
    first = CountRow(60, "desk", 10, 1, 5, 20, 4, 1, 7)
    second = CountRow(120, "desk", 30, 2, 5, 10, 2, 2, 8)

    assert first.add_row(second) == CountRow(60, "desk", 40, 3, 10, 30, 4, 3, 15)


def test_mean_is_nan_without_known_time():
    assert math.isnan(CountRow().mean)
    assert math.isnan(CountRow().occupied_fraction)


def test_reader_rolls_back_the_journal_of_a_killed_writer(path):
    execute_sql(path, VERSION_1_SQL)
    copy_path = path.with_name("copy.sqlite")
    with closing(open_for_writing(path)) as connection:
        connection.execute("PRAGMA cache_size = 1")  # so that the transaction reaches the file
        connection.executemany("INSERT INTO counts (minute, zone) VALUES (?, '')", zip(range(9000)))
        for suffix in ("", "-journal"):
            shutil.copy(f"{path}{suffix}", f"{copy_path}{suffix}")

    with closing(HistoryReader(copy_path, timeout=0)) as reader:
        assert reader.get_time_range() == (START_TIME, START_TIME + 60)


def test_reader_names_a_journal_that_it_cannot_recover_in_a_read_only_directory():
    with unprivileged_directory() as directory:
        with closing(sqlite3.connect(directory / "room.sqlite")) as connection:
            connection.executescript(VERSION_1_SQL)
            for suffix in ("", "-wal"):
                shutil.copy(directory / f"room.sqlite{suffix}", directory / f"copy.sqlite{suffix}")
        directory.chmod(0o500)

        with pytest.raises(HistoryError, match="copy its files to a writable directory"):
            HistoryReader(directory / "copy.sqlite")
