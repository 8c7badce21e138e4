from contextlib import closing

import pytest

from fisheye_perception.errors import InputError
from fisheye_perception.live.pause import PauseMarker, PauseStore, request_pause


@pytest.fixture
def paths(tmp_path, monkeypatch):
    """Return a paused room file, and the same file name in another directory."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    (path := tmp_path / "room.yaml").touch()
    PauseMarker(path, "lab").store(True)
    (tmp_path / "other").mkdir()
    return path, tmp_path / "other" / "room.yaml"


def test_pause_follows_a_moved_room_file_until_it_is_lifted(paths):
    path, other_path = paths
    marker = PauseMarker(path.rename(other_path), "lab")
    assert marker.exists()
    assert not PauseMarker(other_path, "hall").exists()

    marker.store(True)
    marker.store(False)

    assert not marker.exists()


def test_copy_of_a_room_file_neither_has_nor_lifts_its_pause(paths):
    path, other_path = paths
    assert not PauseMarker(other_path, "lab").exists()

    PauseMarker(other_path, "lab").store(False)

    assert PauseMarker(path, "lab").exists()


def test_marker_that_disappears_without_a_request_resumes_nothing(paths):
    marker = PauseMarker(paths[0], "lab")
    with closing(PauseStore(marker)) as store:
        store.store(True)

        marker.store(False)

        assert store.read_request() is None


def test_request_that_a_running_room_does_not_follow_is_an_error(paths):
    marker = PauseMarker(paths[0], "lab")
    with closing(PauseStore(marker)) as store:
        store.store(False)

        with pytest.raises(InputError, match="the room is still counting"):
            request_pause(marker, True, timeout=0)
