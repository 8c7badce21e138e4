import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from support.histories import (
    ALL_TIME,
    DOOR,
    START_TIME,
    create_recorder,
    read_counts,
    read_crossings,
    write_samples,
)

from fisheye_perception.history.database import HistoryReader


@pytest.fixture
def pending_path(path):
    """Stop a room after two minutes, during the second of which a reader locks its history."""
    recorder = create_recorder(path)
    write_samples(recorder, 0, 60)
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript("BEGIN; SELECT * FROM counts")
        write_samples(recorder, 60, 60, count=2, totals=(3, 1))
        recorder.close(START_TIME + 120)
    return Path(f"{path}-pending")


def test_rows_of_a_locked_history_are_added_by_the_next_run(path, pending_path):
    assert pending_path.stat().st_mode & 0o777 == 0o600

    create_recorder(path, lines={"gate": DOOR}).close(START_TIME + 180)

    assert [row.person_seconds for row in read_counts(path)] == [60, 120]
    assert read_crossings(path) == {"gate": (3, 1)}
    with closing(HistoryReader(path)) as reader:
        assert reader.read_heatmap(*ALL_TIME) == [(1, -0.5, 180)]
    assert not pending_path.exists()


def test_pending_rows_are_added_once_if_their_file_outlasts_a_kill(path, pending_path):
    content = pending_path.read_bytes() + b'\n[{"zone": {'

    for _ in range(2):
        pending_path.write_bytes(content)
        create_recorder(path).close(START_TIME + 180)

    assert [row.known_seconds for row in read_counts(path)] == [60, 60]
