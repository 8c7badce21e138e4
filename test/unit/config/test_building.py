import pytest
from support.common import save_room

from fisheye_perception.config.building import is_building_file, load_building_config
from fisheye_perception.config.loader import load_room_config
from fisheye_perception.errors import InputError

ROOM = {"cameras": {"a": {"topic": "/image"}}}


def save_building(directory, rooms, **raw_config):
    files = [save_room(directory, {"name": name} | room, name).name for name, room in rooms.items()]
    return save_room(directory, {"rooms": files} | raw_config, "building")


def test_invalid_room_excludes_only_itself(tmp_path):
    building = load_building_config(save_building(tmp_path, {"lab": ROOM, "hall": {}}))

    assert list(building.rooms) == [tmp_path / "lab.yaml"]
    assert "cameras: is required" in building.errors[tmp_path / "hall.yaml"]


@pytest.mark.parametrize(
    ("rooms", "raw_config", "message"),
    [
        ({"a": ROOM, "b": ROOM | {"name": "a"}}, {}, "a.yaml and .*b.yaml .* same `name`"),
        (dict.fromkeys("ab", ROOM | {"history": {"path": "h"}}), {}, "`history.path`"),
        (dict.fromkeys("ab", ROOM | {"bacnet": {"address": "127.0.0.1"}}), {}, "`bacnet.port`"),
        ({"a": ROOM}, {"name": "a"}, "name: a is also the name of a room"),
        ({"a": ROOM | {"host": "east"}}, {}, "host: is required"),
        ({"a": ROOM}, {"room": []}, "room: unknown key"),
    ],
    ids=["name", "history", "bacnet", "building name", "host", "key"],
)
def test_invalid_building_error_names_the_key(tmp_path, rooms, raw_config, message):
    with pytest.raises(InputError, match=message):
        load_building_config(save_building(tmp_path, rooms, **raw_config))


@pytest.mark.parametrize(
    ("text", "expected"),
    [("rooms: [a.yaml]", True), ("{cameras: a, rooms: 1}", False), ("", False), ("a: [", False)],
)
def test_building_file_is_recognized_by_its_keys(tmp_path, text, expected):
    (tmp_path / "site.yaml").write_text(text)

    assert is_building_file(tmp_path / "site.yaml") is expected


def test_loaders_name_a_file_of_the_other_type(tmp_path):
    path = save_building(tmp_path, {"lab": ROOM})

    with pytest.raises(InputError, match="is a building file"):
        load_room_config(path)
    with pytest.raises(InputError, match="is a room file"):
        load_building_config(tmp_path / "lab.yaml")


def test_default_ports_are_distinct_and_avoid_an_explicit_one(tmp_path):
    rooms = {"a": ROOM, "b": ROOM | {"dashboard": {"port": 8400}}, "c": ROOM}

    building = load_building_config(save_building(tmp_path, rooms))

    assert list(map(building.get_dashboard_port, building.rooms)) == [8484, 8400, 8486]
    assert building.dashboard_port == 8401


@pytest.mark.parametrize(
    ("room_hours", "raw_config", "expected"),
    [
        (["Sat 10-14", "Sat 10-14"], {}, "Sat 10-14"),
        (["Sat 10-14", "always"], {}, "Mon-Fri 9:00-17:00"),
        (["Sat 10-14", "Sat 10-14"], {"working_hours": "always"}, "always"),
    ],
)
def test_working_hours_default_to_those_of_all_rooms(tmp_path, room_hours, raw_config, expected):
    rooms = {f"r{index}": ROOM | {"working_hours": text} for index, text in enumerate(room_hours)}

    building = load_building_config(save_building(tmp_path, rooms, **raw_config))

    assert building.working_hours == expected
