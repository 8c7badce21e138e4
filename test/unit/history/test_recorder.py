import os
import shutil
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support.histories import (
    ALL_TIME,
    START_TIME,
    VERSION_1_SQL,
    create_recorder,
    execute_sql,
    get_fault_codes,
    get_totals,
    make_history_room,
    make_occupancy,
    read_counts,
    read_row_offsets,
    write_samples,
)
from support.users import unprivileged_directory

from fisheye_perception.faults import FaultCode
from fisheye_perception.history import recorder as recorder_module
from fisheye_perception.history.database import (
    DAY_SECONDS,
    DESKS_ZONE_NAME,
    HOUR_SECONDS,
    HistoryError,
    HistoryReader,
)
from fisheye_perception.history.recorder import HistoryRecorder
from fisheye_perception.types import DeskState, LineTotals, Status, ZoneState


def test_sums_equal_the_integrals_of_irregular_samples(path, rng):
    recorder = create_recorder(path)
    times = START_TIME + np.cumsum(rng.uniform(0.1, 1.4, 400))
    counts = rng.integers(0, 5, 400)
    degraded_mask = rng.random(400) < 0.3
    for now, count, is_degraded in zip(times.tolist(), counts, degraded_mask, strict=True):
        zones = (ZoneState("desk", min(count, 1), completed_dwells=(2.0,)), ZoneState("uncovered"))
        status = Status.DEGRADED if is_degraded else Status.OK
        occupancy = make_occupancy(count, status=status, zones=zones)
        recorder.update(now, occupancy, rng.uniform(-3, 3, (count, 2)))
    recorder.close(now)

    durations = np.diff(times, prepend=times[0] - 0.5)
    occupied_seconds = durations @ (counts > 0)
    person_seconds = durations @ counts
    room, desk = read_counts(path, DAY_SECONDS)
    expected = [durations.sum(), durations @ degraded_mask, occupied_seconds, person_seconds, 4]
    assert room[2:7] == pytest.approx(expected)
    assert desk[5:] == pytest.approx([occupied_seconds, 1, 400, 800])
    assert max(row.known_seconds for row in read_counts(path)) == pytest.approx(60)
    with closing(HistoryReader(path)) as reader:
        cells = reader.read_heatmap(*ALL_TIME)
    assert np.sum(cells, axis=0)[2] == pytest.approx(person_seconds)


def test_unknown_time_has_no_rows_but_an_empty_room_does(path):
    recorder = create_recorder(path)
    write_samples(recorder, 0, 60, count=3)
    recorder.update(START_TIME + 61, make_occupancy(None))
    write_samples(recorder, 180, 60, count=0)
    write_samples(recorder, 600, 60, count=2)  # as after a suspend, which sends no UNKNOWN

    assert read_row_offsets(path) == [0, 180, 600]
    assert [row.mean for row in read_counts(path)] == [3, 0, 2]


def test_first_sample_at_a_low_rate_covers_no_unknown_time(path):
    recorder = create_recorder(path, rate=0.01)
    recorder.update(START_TIME, make_occupancy(None))
    recorder.update(START_TIME + 10, make_occupancy(1))

    assert [row.known_seconds for row in read_counts(path)] == [10]


def test_reset_clears_totals_but_not_crossings(path):
    recorder = create_recorder(path)
    recorder.update(START_TIME + 2, make_occupancy(1, (4, 1)))
    recorder.reset(START_TIME + 3)
    recorder.update(START_TIME + 4, make_occupancy(1, (0, 2)))
    recorder.close(START_TIME + 5)

    assert get_totals(create_recorder(path)) == (0, 2)
    with closing(HistoryReader(path)) as reader:
        assert reader.read_crossings(START_TIME, START_TIME + 60) == {"door": (4, 3)}


def test_retention_overwrites_expired_rows_but_not_totals(path):
    recorder = create_recorder(path, history={"days": 1 / 12}, rate=0.01)
    recorder.update(START_TIME, make_occupancy(1, (5, 0), zones=(ZoneState("expired_zone", 1),)))
    write_samples(recorder, 0, 5 * HOUR_SECONDS, totals=(5, 0), step=300)
    end = START_TIME + 5 * HOUR_SECONDS
    recorder.close(end)

    expiry_time = end - 2 * HOUR_SECONDS
    with closing(HistoryReader(path)) as reader:
        assert reader.get_time_range() == (expiry_time, end)
        assert not reader.read_crossings(*ALL_TIME)
        assert not reader.read_heatmap(START_TIME, expiry_time)
    assert b"expired_zone" not in path.read_bytes()
    assert get_totals(create_recorder(path)) == (5, 0)


@pytest.mark.parametrize("is_restarted", [False, True])
@pytest.mark.parametrize("clock_jump", [3650 * DAY_SECONDS, -START_TIME + HOUR_SECONDS])
def test_retention_deletes_nothing_after_a_brief_clock_jump(path, clock_jump, is_restarted):
    recorder = create_recorder(path)
    write_samples(recorder, 0, 60)
    for offset in (clock_jump, clock_jump + 60, 180):
        recorder = create_recorder(path) if is_restarted else recorder
        write_samples(recorder, offset, 60)

    assert {0, 180} <= set(read_row_offsets(path))


def test_retention_resumes_one_hour_after_a_long_downtime(path):
    write_samples(create_recorder(path), 0, 60)
    recorder = create_recorder(path, rate=0.01)
    downtime = 100 * DAY_SECONDS

    write_samples(recorder, downtime, HOUR_SECONDS - 60, step=300)
    assert read_row_offsets(path)[0] == 0

    write_samples(recorder, downtime + HOUR_SECONDS - 60, 120, step=300)
    assert read_row_offsets(path)[0] >= downtime - 120  # the first sample covers a period


def test_flush_if_due_expires_rows_without_new_samples(path):
    recorder = create_recorder(path, history={"days": 0.001})
    write_samples(recorder, 0, 60)

    recorder.flush_if_due(START_TIME + 70)
    assert read_row_offsets(path) == [0]

    recorder.flush_if_due(START_TIME + 100)
    assert read_row_offsets(path) == []


@pytest.mark.parametrize(
    ("create_file", "reason"),
    [
        (lambda path: execute_sql(path, "CREATE TABLE counts (x)"), "another program's"),
        (lambda path: execute_sql(path, "PRAGMA application_id = 7"), "another program's"),
        (lambda path: execute_sql(path, VERSION_1_SQL + "PRAGMA user_version = 3"), "version 3"),
        (lambda path: path.write_text("cameras: {}\n" * 20), "not a database"),
        (lambda path: (execute_sql(path, VERSION_1_SQL), os.truncate(path, 5000)), "malformed"),
    ],
)
def test_invalid_file_is_reported_and_unmodified_until_removed(path, create_file, reason):
    create_file(path)
    original_content = path.read_bytes()
    recorder = create_recorder(path, lines={})
    write_samples(recorder, 0, 60)

    [fault] = recorder.get_faults()
    assert (fault.code, fault.detail) == (FaultCode.HISTORY_ERROR, str(path))
    assert reason in fault.message
    assert path.name not in fault.message
    with pytest.raises(HistoryError, match=reason):
        read_counts(path)
    assert path.read_bytes() == original_content
    assert list(path.parent.iterdir()) == [path]

    path.unlink()
    recorder.flush(START_TIME + 60)
    assert not recorder.get_faults()
    assert read_counts(path)[0].known_seconds == 60


@pytest.mark.parametrize("read_only_name", ["room.sqlite", "."], ids=["file", "directory"])
def test_pending_rows_are_written_once_history_is_writable(read_only_name):
    with unprivileged_directory() as directory:
        path = directory / "room.sqlite"
        execute_sql(path, VERSION_1_SQL)
        (directory / read_only_name).chmod(0o500)
        assert read_row_offsets(path) == [0, 0]
        recorder = create_recorder(path)
        write_samples(recorder, 60, 60, totals=(2, 0))
        occupancy = recorder.update(START_TIME + 120, make_occupancy(None, (2, 0)))
        assert occupancy.lines == (LineTotals("door", 42, 37),)
        assert get_fault_codes(recorder) == [FaultCode.HISTORY_ERROR]

        (directory / read_only_name).chmod(0o700)
        recorder.flush(START_TIME + 120)

        assert not recorder.get_faults()
        assert read_row_offsets(path) == [0, 0, 60]
        assert get_totals(create_recorder(path)) == (42, 37)


def test_rows_and_reset_are_written_once_another_writer_unlocks(path):
    execute_sql(path, VERSION_1_SQL)
    recorder = create_recorder(path)
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("BEGIN IMMEDIATE")
        write_samples(recorder, 120, 10, totals=(1, 0))
        recorder.reset(START_TIME + 130)
        write_samples(recorder, 130, 10, totals=(1, 0))
        assert get_fault_codes(recorder) == [FaultCode.HISTORY_ERROR]

    recorder.flush(START_TIME + 140)

    start = START_TIME + 120
    with closing(HistoryReader(path)) as reader:
        assert reader.read_counts(start, start + 60, 60)[0].known_seconds == 20
        assert reader.read_crossings(start, start + 60) == {"door": (2, 0)}
    assert get_totals(create_recorder(path)) == (1, 0)


def test_deleted_file_is_recreated_with_the_published_totals(path):
    recorder = create_recorder(path)
    write_samples(recorder, 0, 60, totals=(3, 1))
    path.unlink()
    write_samples(recorder, 60, 60, totals=(4, 1))
    Path(f"{path}-totals").unlink()

    assert read_row_offsets(path) == [60]
    assert get_totals(create_recorder(path)) == (4, 1)


def test_heatmap_ignores_a_nan_position(path):
    positions = [np.array([np.nan, 0]), np.array([1.2, -0.2])]
    create_recorder(path).update(START_TIME + 1, make_occupancy(2), positions)

    with closing(HistoryReader(path)) as reader:
        assert reader.read_heatmap(*ALL_TIME) == [(1, -0.5, 0.5)]


def test_oldest_pending_rows_are_dropped_at_the_limit(path, monkeypatch):
    monkeypatch.setattr(recorder_module, "MAX_PENDING_ROWS", 2)
    path.mkdir()
    recorder = create_recorder(path)
    for minute in range(4):
        write_samples(recorder, 60 * minute, 60, totals=(minute + 1, 0))
    path.rmdir()
    recorder.flush(START_TIME + 240)

    assert read_row_offsets(path)[-2:] == [120, 180]
    assert 60 not in read_row_offsets(path)
    assert get_totals(create_recorder(path)) == (4, 0)


def test_counting_does_not_wait_for_a_stalled_disk(path, monkeypatch):
    monkeypatch.setattr(recorder_module, "STARTUP_TIMEOUT_SECONDS", 0)
    execute_sql(path, VERSION_1_SQL)
    disk_ready = threading.Event()

    def create_stalled_executor():
        executor = ThreadPoolExecutor(1)
        executor.submit(disk_ready.wait, 60)
        return executor

    recorder = HistoryRecorder(make_history_room(path), create_stalled_executor)
    write_samples(recorder, 60, 120, totals=(2, 0))
    fault_codes, totals = get_fault_codes(recorder), get_totals(recorder)
    disk_ready.set()
    recorder.close(START_TIME + 180)

    assert (fault_codes, totals) == ([FaultCode.HISTORY_ERROR], None)
    assert read_counts(path, DAY_SECONDS)[0].known_seconds == 180
    assert get_totals(create_recorder(path)) == (42, 37)


def test_history_that_is_moved_away_has_all_its_rows(path):
    recorder = create_recorder(path)
    write_samples(recorder, 0, 120)

    moved_path = path.rename(path.with_name("moved.sqlite"))
    write_samples(recorder, 120, 60)

    assert [row.known_seconds for row in read_counts(moved_path)] == [60, 60]
    assert read_row_offsets(path) == [120]


@pytest.mark.parametrize("restore_backup", [shutil.move, shutil.copy])
def test_restored_backup_keeps_its_rows_and_does_not_lower_totals(path, restore_backup):
    backup_path = path.with_name("backup.sqlite")
    execute_sql(backup_path, VERSION_1_SQL)
    recorder = create_recorder(path)
    write_samples(recorder, 60, 60, totals=(90, 80))

    restore_backup(backup_path, path)
    assert get_totals(create_recorder(path)) == (90, 80)
    write_samples(recorder, 120, 60, totals=(90, 80))

    assert not recorder.get_faults()
    assert read_row_offsets(path) == [0, 0, 120]
    with closing(HistoryReader(path)) as reader:
        assert reader.fetch_rows("PRAGMA integrity_check") == [("ok",)]


@pytest.mark.parametrize("is_existing", [False, True])
def test_history_files_are_private(path, is_existing):
    if is_existing:
        execute_sql(path, VERSION_1_SQL)
        path.chmod(0o644)

    write_samples(create_recorder(path), 60, 5)

    assert [file.stat().st_mode & 0o777 for file in path.parent.iterdir()] == [0o600] * 2


@pytest.mark.parametrize("is_version_1", [False, True])
def test_lower_retention_deletes_rows_only_when_confirmed(path, is_version_1):
    if is_version_1:
        execute_sql(path, VERSION_1_SQL)
    else:
        write_samples(create_recorder(path), 0, 60)

    def run_recorder(**history):
        recorder = create_recorder(path, history=history)
        for offset in range(0, HOUR_SECONDS + 1, 600):  # which confirms the clock
            recorder.flush(START_TIME + 10 * DAY_SECONDS + offset)
        return recorder.get_faults()

    for confirmation in ({}, {"lowered_from": 30}):
        [fault] = run_recorder(days=7, **confirmation)
        assert "`lowered_from: 90`" in fault.message
        assert 0 in read_row_offsets(path)

    assert not run_recorder(days=7, lowered_from=90)
    assert not read_row_offsets(path)


def test_short_retention_of_a_version_1_file_needs_no_confirmation_after_downtime(path):
    execute_sql(path, VERSION_1_SQL)
    minutes = range(START_TIME + 60, START_TIME + DAY_SECONDS, 60)
    rows = ", ".join(f"({minute}, '')" for minute in minutes)
    execute_sql(path, f"INSERT INTO counts (minute, zone) VALUES {rows}")
    recorder = create_recorder(path, history={"days": 1})

    recorder.flush(START_TIME + 2 * DAY_SECONDS)

    assert not recorder.get_faults()


def test_only_the_number_of_occupied_desks_is_stored(path):
    recorder = create_recorder(path, rate=1)
    for second, states in enumerate([(True, True, False), (True, None, False), (None,) * 3], 1):
        desks = tuple(map(DeskState, ("Ada", "Bob", "Eve"), states))
        recorder.update(START_TIME + second, replace(make_occupancy(2), desks=desks))
    recorder.close(START_TIME + 3)
    write_samples(create_recorder(path), 60, 1)  # a restart renames the rows of deleted zones

    [row] = [row for row in read_counts(path) if row.zone]

    assert (row.zone, row.known_seconds, row.degraded_seconds) == (DESKS_ZONE_NAME, 2, 1)
    assert (row.mean, row.peak) == (1.5, 2)
