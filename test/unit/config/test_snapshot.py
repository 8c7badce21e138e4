import pytest
from support.common import save_room

from fisheye_perception.config.building import load_building_config
from fisheye_perception.config.loader import ConfigReloader, load_room_config
from fisheye_perception.config.snapshot import SNAPSHOT_VARIABLE, open_shared_file
from fisheye_perception.faults import FaultCode

RAW_CONFIG = {"cameras": {"door": {"topic": "/image"}}}
TRIANGLE = [[0, 0], [1, 0], [1, 1]]
EDITED_CONFIG = {
    "cameras": {"door": {"topic": "/image", "exclude": {"screen": TRIANGLE}}},
    "zones": {"desk": {"picture": TRIANGLE}},
}


@pytest.fixture
def path(monkeypatch, tmp_path):
    """A room file that a launch has read."""
    with open_shared_file() as snapshot_path:
        monkeypatch.setenv(SNAPSHOT_VARIABLE, snapshot_path)
        path = save_room(tmp_path, RAW_CONFIG)
        load_room_config(path, from_snapshot=True)
        yield path


def test_respawned_node_keeps_the_launched_settings_and_gets_edited_shapes(path):
    peer = ConfigReloader(path)
    save_room(path.parent, EDITED_CONFIG | {"name": "hall", "rate": 5})

    respawned = ConfigReloader(path)

    assert peer.reload()
    assert respawned.room == peer.room
    assert (peer.room.name, peer.room.rate, list(peer.room.zones)) == ("room", 2, ["desk"])
    assert list(respawned.room.cameras["door"].exclude) == ["screen"]
    assert respawned.fault.code is FaultCode.CONFIG_INVALID


@pytest.mark.parametrize("text", [None, "cameras: [", "cameras: {other: {topic: /image}}"])
def test_respawned_node_gets_the_last_applied_edit_if_the_file_is_unusable(path, text):
    peer = ConfigReloader(path)
    save_room(path.parent, EDITED_CONFIG)
    peer.reload()
    path.unlink()
    if text:
        path.write_text(text)
    peer.reload()

    respawned = ConfigReloader(path)

    assert (respawned.room, respawned.fault) == (peer.room, peer.fault)
    assert list(respawned.room.zones) == ["desk"]


def test_building_is_read_as_it_was_launched(path):
    building_path = save_room(path.parent, {"rooms": [path.name]}, "building")
    expected = load_building_config(building_path)
    save_room(path.parent, RAW_CONFIG | {"name": "hall"})
    building_path.unlink()

    assert load_building_config(building_path) == expected


def test_file_that_is_no_snapshot_is_left_unchanged(monkeypatch, tmp_path):
    (other_path := tmp_path / "other").write_text("data")
    monkeypatch.setenv(SNAPSHOT_VARIABLE, str(other_path))

    ConfigReloader(save_room(tmp_path, RAW_CONFIG))

    assert other_path.read_text() == "data"
