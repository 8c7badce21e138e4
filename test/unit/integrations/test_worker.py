from support.outputs import make_occupancy, make_readings

from fisheye_perception.config.room import RoomConfig
from fisheye_perception.integrations.worker import Reading, ReadingBuilder, build_readings
from fisheye_perception.types import Occupancy, ZoneState


def test_unknown_zone_has_no_values():
    _, zone = make_readings(1, {"desk": None}, dwell=5)

    assert set(zone.values.values()) == {None}


def test_zone_without_capacity_has_no_alert():
    _, zone = build_readings(Occupancy(0, zones=(ZoneState("desk", 1),)))

    assert list(zone.values) == ["count", "occupied", "mean_dwell", "longest_dwell"]


def test_pending_line_has_unknown_totals():
    _, line = build_readings(make_occupancy(None), pending_lines=["door"])

    assert line == Reading("line", "door", {"in": None, "out": None})


def test_as_unknown_clears_all_values_and_sets_status():
    room, line = (reading.as_unknown() for reading in make_readings(3, lines=["door"]))

    assert room == make_readings(None)[0]
    assert room.values["status"] == "UNKNOWN"
    assert line.values == {"in": None, "out": None}


def make_room(**ids_by_name):
    lines = {name: {"floor": [[0, 0], [1, 0]], "id": key} for name, key in ids_by_name.items()}
    return RoomConfig(cameras={"a": {"topic": "/images"}}, lines=lines)


def get_keys(readings):
    return [reading.key for reading in readings[1:]]


def test_key_is_constant_while_a_rename_reaches_the_occupancy():
    builder = ReadingBuilder()
    steps = [("door", "door"), ("gate", "door"), ("gate", "gate")]

    for configured_name, counted_name in steps:
        room = make_room(**{configured_name: "line-1"})
        assert get_keys(builder.update(room, make_occupancy(1, lines=[counted_name]))) == ["line-1"]


def test_new_line_with_a_former_name_or_a_copied_id_gets_its_own_key():
    room = make_room(door=None, gate="door", copy="door")

    readings = ReadingBuilder().update(room, make_occupancy(1, lines=room.lines))

    assert get_keys(readings) == ["door/door", "door", "door/copy"]


def test_lines_are_unknown_while_the_history_withholds_the_totals():
    _, line = ReadingBuilder().update(make_room(door=None), make_occupancy(3))

    assert line == Reading("line", "door", {"in": None, "out": None})
