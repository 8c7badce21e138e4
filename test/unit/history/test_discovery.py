import errno
from pathlib import Path

import pytest
from support.common import parse_csv, run_cli, save_room
from support.histories import (
    DOOR,
    START_TIME,
    VERSION_1_SQL,
    InlineExecutor,
    execute_sql,
    get_totals,
    make_occupancy,
    read_row_offsets,
    write_samples,
)

from fisheye_perception.config.loader import load_room_config
from fisheye_perception.history.hand_counts import add_hand_count, read_hand_counts
from fisheye_perception.history.recorder import HistoryRecorder

RAW_CONFIG = {"cameras": {"top": {"source": "a.mp4"}}, "lines": {"door": DOOR}}


def launch_recorder(room_path, namespace=""):
    return HistoryRecorder(load_room_config(room_path).with_namespace(namespace), InlineExecutor)


@pytest.fixture
def room_path(tmp_path):
    room_path = save_room(tmp_path, RAW_CONFIG)
    write_samples(launch_recorder(room_path), 0, 10, totals=(3, 1))
    return room_path


def test_renamed_room_file_continues_its_history(room_path, tmp_path):
    recorder = launch_recorder(room_path.rename(tmp_path / "hall.yaml"))

    assert get_totals(recorder) == (3, 1)
    assert read_row_offsets(tmp_path / "hall.history.sqlite") == [0]
    assert not list(tmp_path.glob("room*"))


def test_hand_counts_follow_a_renamed_room_file(room_path, tmp_path):
    add_hand_count(tmp_path / "room.history.sqlite", 7, make_occupancy(6), START_TIME)

    launch_recorder(room_path.rename(tmp_path / "hall.yaml"))

    assert [entry.hand_count for entry in read_hand_counts(tmp_path / "hall.history.sqlite")] == [7]


def test_report_finds_the_history_of_a_renamed_room_file(room_path, tmp_path):
    [row] = parse_csv(run_cli("report", room_path.rename(tmp_path / "hall.yaml"), "--csv", "-"))

    assert row["in:door"] == "3"


def test_renamed_room_file_continues_a_version_1_history(tmp_path):
    execute_sql(tmp_path / "room.history.sqlite", VERSION_1_SQL)
    zones = {"desk": {"floor": [[0, 0], [1, 0], [1, 1]]}}

    recorder = launch_recorder(save_room(tmp_path, RAW_CONFIG | {"zones": zones}, "hall"))

    assert get_totals(recorder) == (40, 37)


@pytest.mark.usefixtures("room_path")
def test_copied_room_file_starts_its_own_history(tmp_path):
    assert get_totals(launch_recorder(save_room(tmp_path, RAW_CONFIG, "hall"))) == (0, 0)


def test_room_with_other_cameras_does_not_take_an_orphaned_history(room_path, tmp_path):
    room_path.unlink()
    raw_config = RAW_CONFIG | {"cameras": {"top": {"source": "b.mp4"}}}

    assert get_totals(launch_recorder(save_room(tmp_path, raw_config, "hall"))) == (0, 0)


def test_history_that_was_moved_away_is_not_taken_back(room_path, tmp_path):
    (tmp_path / "room.history.sqlite").rename(tmp_path / "old.history.sqlite")

    launch_recorder(room_path).close(START_TIME + 60)

    assert read_row_offsets(tmp_path / "room.history.sqlite") == []
    assert read_row_offsets(tmp_path / "old.history.sqlite") == [0]


def test_each_namespace_continues_its_own_history_after_a_rename(room_path, tmp_path):
    write_samples(launch_recorder(room_path, "east"), 0, 10, totals=(7, 2))
    room_path = room_path.rename(tmp_path / "hall.yaml")

    totals = [get_totals(launch_recorder(room_path, name)) for name in ("west", "east", "")]

    assert totals == [(0, 0), (7, 2), (3, 1)]
    assert (tmp_path / "hall.history.east.sqlite").exists()


def test_report_reads_the_history_of_its_namespace(tmp_path):
    room_path = save_room(tmp_path, RAW_CONFIG)
    write_samples(launch_recorder(room_path, "east"), 0, 10, totals=(7, 2))

    assert len(parse_csv(run_cli("report", room_path, "--namespace", "east", "--csv", "-"))) == 1


@pytest.fixture
def other_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("other")


@pytest.fixture
def stream_room_path(tmp_path):
    raw_config = RAW_CONFIG | {"name": "lab", "cameras": {"top": {"source": "rtsp://a.example"}}}
    room_path = save_room(tmp_path, raw_config)
    write_samples(launch_recorder(room_path), 0, 10, totals=(3, 1))
    return room_path


@pytest.mark.parametrize("is_other_device", [False, True])
def test_moved_room_file_continues_its_history(
    stream_room_path, other_directory, monkeypatch, is_other_device
):
    def refuse_rename(*_):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    room_path = stream_room_path.rename(other_directory / "room.yaml")
    if is_other_device:
        monkeypatch.setattr(Path, "rename", refuse_rename)

    assert get_totals(launch_recorder(room_path)) == (3, 1)
    assert read_row_offsets(other_directory / "room.history.sqlite") == [0]
    assert not list(stream_room_path.parent.iterdir())


def test_copy_in_another_directory_starts_its_own_history(stream_room_path, other_directory):
    (room_path := other_directory / "room.yaml").write_text(stream_room_path.read_text())

    assert get_totals(launch_recorder(room_path)) == (0, 0)


def test_other_room_does_not_take_a_history_from_another_directory(
    stream_room_path, other_directory
):
    stream_room_path.unlink()
    room_path = save_room(other_directory, RAW_CONFIG | {"name": "lab"})

    assert get_totals(launch_recorder(room_path)) == (0, 0)
