import errno
import resource
from pathlib import Path

import pytest
from support.dashboards import SINGLE_CAMERA_YAML, DashboardHarness
from support.histories import (
    START_TIME,
    VERSION_1_SQL,
    InlineExecutor,
    execute_sql,
    make_occupancy,
    write_samples,
)

from fisheye_perception.config.loader import load_room_config
from fisheye_perception.history import hand_counts, sidecar
from fisheye_perception.history.recorder import HistoryRecorder
from fisheye_perception.types import Status

URL = "/api/hand-counts"
FILE_NAME = "room.history.sqlite-hand-counts"


@pytest.fixture
def dashboard(tmp_path):
    return DashboardHarness(tmp_path)


def add_count(dashboard, hand_count, system_count=3, status=Status.OK):
    dashboard.occupancy = make_occupancy(system_count, status=status)
    return dashboard.client.post(URL, json={"count": hand_count})


def list_counts(dashboard):
    return [entry["hand_count"] for entry in dashboard.client.get(URL).json["entries"]]


def test_accuracy_includes_degraded_and_excludes_unknown_counts(dashboard):
    add_count(dashboard, 10, 11)
    add_count(dashboard, 10, 7, Status.DEGRADED)

    body = add_count(dashboard, 50, None).json

    assert [(entry["system_count"], entry["status"]) for entry in body["entries"]] == [
        (11, "OK"),
        (7, "DEGRADED"),
        (None, "UNKNOWN"),
    ]
    assert body["accuracy"] == {
        "sample_count": 2,
        "mean_absolute_error": 2,
        "bias": -1,
        "relative_error": 0.2,
    }


def test_unknown_count_alone_has_no_accuracy(dashboard):
    assert add_count(dashboard, 0, None).json["accuracy"] is None


def test_empty_room_has_no_relative_error(dashboard):
    assert add_count(dashboard, 0, 1).json["accuracy"]["relative_error"] is None


@pytest.mark.parametrize("line", ["", "history: false\n", "history: {path: data/a.db}\n"])
def test_counts_survive_a_restart_and_create_no_database(tmp_path, line):
    add_count(DashboardHarness(tmp_path, SINGLE_CAMERA_YAML + line), 4)

    assert list_counts(DashboardHarness(tmp_path, SINGLE_CAMERA_YAML + line)) == [4]
    [path] = [path for path in tmp_path.rglob("*.*") if path.name != "room.yaml"]
    assert path.name.endswith("-hand-counts")
    assert path.stat().st_mode & 0o777 == 0o600


def test_stored_history_is_not_modified(dashboard, tmp_path):
    execute_sql(history_path := tmp_path / "room.history.sqlite", VERSION_1_SQL)
    content = history_path.read_bytes()

    assert add_count(dashboard, 4).status_code == 200
    assert history_path.read_bytes() == content


def test_read_only_directory_falls_back_to_the_state_directory(dashboard, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    add_count(dashboard, 1)
    replace_file = sidecar._replace_file

    def replace_unless_read_only(path: Path, content):
        if path.parent == tmp_path:
            raise OSError(errno.EROFS, "Read-only file system")
        replace_file(path, content)

    monkeypatch.setattr(sidecar, "_replace_file", replace_unless_read_only)
    add_count(dashboard, 2)

    assert list_counts(dashboard) == [1, 2]


def test_delete_removes_only_that_entry(dashboard):
    entry_id = add_count(dashboard, 1).json["entries"][0]["id"]
    add_count(dashboard, 2)

    dashboard.client.post(f"{URL}/delete", json={"id": entry_id})

    assert list_counts(dashboard) == [2]


@pytest.mark.parametrize("count", [-1, 2.5, "3", True, None, 10_000])
def test_invalid_count_is_rejected(dashboard, count):
    assert "whole number from 0 to 9999" in add_count(dashboard, count).json["error"]
    assert list_counts(dashboard) == []


def test_count_beyond_the_limit_is_rejected(dashboard, monkeypatch):
    monkeypatch.setattr(hand_counts, "MAX_ENTRIES", 1)
    add_count(dashboard, 1)

    assert "delete some" in add_count(dashboard, 2).json["error"]
    assert list_counts(dashboard) == [1]


@pytest.mark.parametrize("url", [URL, f"{URL}/delete"])
def test_change_needs_the_token_and_json(dashboard, url):
    body = {"count": 2, "id": add_count(dashboard, 1).json["entries"][0]["id"]}

    assert dashboard.app.test_client().post(url, json=body).status_code == 401
    assert dashboard.client.post(url, data=body).status_code == 415
    assert list_counts(dashboard) == [1]


def test_damaged_file_is_reported_and_kept(dashboard, tmp_path):
    (tmp_path / FILE_NAME).write_text("[{")

    error = add_count(dashboard, 1).json["error"]

    assert f"`{FILE_NAME}` is damaged" in error
    assert str(tmp_path) not in error
    assert (tmp_path / FILE_NAME).read_text() == "[{"


def test_count_entered_before_a_renamed_history_moves_is_kept(tmp_path):
    def record_history(room_path):
        recorder = HistoryRecorder(load_room_config(room_path), InlineExecutor)
        write_samples(recorder, 0, 10)
        recorder.close(START_TIME + 10)

    (old_path := tmp_path / "old.yaml").write_text(SINGLE_CAMERA_YAML)
    record_history(old_path)
    hand_counts.add_hand_count(tmp_path / "old.history.sqlite", 1, make_occupancy(1), 0)
    old_path.unlink()
    dashboard = DashboardHarness(tmp_path)

    add_count(dashboard, 2)
    record_history(dashboard.path)

    assert not list(tmp_path.glob("old*"))
    assert list_counts(dashboard) == [1, 2]


def test_full_disk_keeps_the_earlier_counts(dashboard, tmp_path, monkeypatch):
    monkeypatch.setattr(sidecar, "RESERVED_BYTES", 0)
    add_count(dashboard, 1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    resource.setrlimit(resource.RLIMIT_FSIZE, ((tmp_path / FILE_NAME).stat().st_size, limits[1]))
    try:
        response = add_count(dashboard, 2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    assert response.status_code == 503
    assert list_counts(dashboard) == [1]
