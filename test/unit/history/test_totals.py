import errno
import sqlite3
from concurrent.futures import Executor, Future
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
from support.histories import (
    START_TIME,
    VERSION_1_SQL,
    create_recorder,
    execute_sql,
    get_totals,
    make_occupancy,
    read_crossings,
    write_samples,
)
from support.users import unprivileged_directory

from fisheye_perception.history import sidecar
from fisheye_perception.history.totals import LineTotalsStore, TotalsSnapshot
from fisheye_perception.types import LineTotals


@contextmanager
def lock_database(path):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript("PRAGMA journal_mode = DELETE; BEGIN EXCLUSIVE")
        yield


@pytest.fixture
def full_disk(monkeypatch):
    """Return a function that makes the creation of files and every database write fail."""

    def raise_no_space(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def fill_disk():
        monkeypatch.setattr(sidecar, "write_atomically", raise_no_space)
        monkeypatch.setattr("fisheye_perception.history.database.open_for_writing", raise_no_space)

    return fill_disk


def record_crossings(recorder, totals):
    return recorder.update(START_TIME + 1, make_occupancy(1, totals)).lines


def test_totals_continue_after_a_kill(path):
    record_crossings(create_recorder(path), (3, 1))

    assert record_crossings(create_recorder(path), (1, 0)) == (LineTotals("door", 4, 1),)


def test_crossing_is_published_only_after_it_is_saved(path):
    write = Future()
    executor = Executor()
    executor.submit = lambda *_: write
    store = LineTotalsStore(path, {}, executor)
    store.load(TotalsSnapshot(0, {}, {}))
    lines = (LineTotals("door", 3, 1),)

    store.update(lines)
    store.save()
    assert store.get_totals(lines) == (LineTotals("door", 0, 0),)

    write.set_result(None)
    store.save()
    assert store.get_totals(lines) == lines


def test_totals_survive_a_kill_during_a_full_disk(path, full_disk):
    recorder = create_recorder(path)
    write_samples(recorder, 0, 5, totals=(9, 1))
    full_disk()

    assert record_crossings(recorder, (1000, 1)) == (LineTotals("door", 1000, 1),)
    assert get_totals(create_recorder(path)) == (1000, 1)


def test_totals_are_unknown_while_a_full_disk_has_no_reserved_file(path, full_disk):
    execute_sql(path, VERSION_1_SQL)
    full_disk()

    assert record_crossings(create_recorder(path), (1, 0)) == ()


def test_totals_continue_when_history_is_locked_at_launch(path):
    record_crossings(create_recorder(path), (3, 1))

    with lock_database(path):
        assert get_totals(create_recorder(path)) == (3, 1)


def test_totals_of_a_locked_version_1_file_are_unknown_until_it_is_unlocked(path):
    execute_sql(path, VERSION_1_SQL)
    with lock_database(path):
        recorder = create_recorder(path)
        assert record_crossings(recorder, (2, 0)) == ()

    recorder.flush(START_TIME + 10)

    assert record_crossings(recorder, (2, 0)) == (LineTotals("door", 42, 37),)
    assert read_crossings(path) == {"door": (6, 1)}


@pytest.mark.parametrize("content", [b"", b"[1, 2, 3]", b"\xff"])
def test_totals_come_from_the_database_when_their_file_is_invalid(path, content):
    write_samples(create_recorder(path), 0, 5, totals=(3, 1))
    Path(f"{path}-totals").write_bytes(content)

    assert get_totals(create_recorder(path)) == (3, 1)


def test_totals_survive_a_restart_in_a_read_only_directory(monkeypatch):
    with unprivileged_directory() as directory:
        monkeypatch.setenv("XDG_STATE_HOME", str(directory))
        (directory / "rooms").mkdir(0o500)
        path = directory / "rooms" / "room.sqlite"
        record_crossings(create_recorder(path), (3, 1))

        assert record_crossings(create_recorder(path), (1, 0)) == (LineTotals("door", 4, 1),)

        path.parent.chmod(0o700)
        assert get_totals(create_recorder(path)) == (4, 1)
        assert not list(directory.glob("fisheye_perception/*"))
