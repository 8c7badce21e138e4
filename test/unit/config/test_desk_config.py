from pathlib import Path

import pytest

from fisheye_perception.config.desks import MAX_DESKS, parse_hold
from fisheye_perception.config.editor import room_to_raw_config
from fisheye_perception.config.loader import parse_room_config, parse_yaml
from fisheye_perception.errors import InputError


def parse_room(text):
    return parse_room_config(parse_yaml(f"cameras: {{a: {{source: a.mp4}}}}\n{text}"), Path())


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("90s", 90),
        ("5 min", 300),
        ("5m", 300),
        ("2 Minutes", 120),
        ("1.5 h", 5400),
        ("1h30m", 5400),
    ],
)
def test_hold_is_read_in_common_units(text, seconds):
    assert parse_hold(text) == seconds


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("desk_hold: 5", "desk_hold.*give a unit"),
        ("desk_hold: 500 ms", "desk_hold.*give a unit"),
        ("desk_hold: -5 min", "desk_hold.*give a unit"),
        ("desk_hold: 25 h", "desk_hold.*from 10 s to 24 h"),
        ("desks: {a: {floor: [0, 0], hold: 1 s}}", "desks.a.hold.*from 10 s"),
        ("desks: {a: {floor: [[0, 0], [1, 1]]}}", "desks.a.floor.*one point"),
        ("desks: {a: {floor: [1, 2, 3]}}", "desks.a.floor.*one point"),
        ("desks: {a: {picture: [300, 200]}}", "desks.a.picture.*not pixels"),
        ("desks: {a: {}}", "desks.a.*either `floor` or `picture`"),
    ],
)
def test_invalid_desk_setting_names_its_key(text, message):
    with pytest.raises(InputError, match=message):
        parse_room(text)


def test_too_many_desks_are_rejected():
    desks = {str(index): {"floor": [0, 0]} for index in range(MAX_DESKS + 1)}
    with pytest.raises(InputError, match=f"desks.*{MAX_DESKS}"):
        parse_room_config({"cameras": {"a": {"source": "a.mp4"}}, "desks": desks}, Path())


def test_desks_survive_a_round_trip_through_raw_config():
    room = parse_room("desk_hold: 2 min\ndesks: {a: {floor: [1, 2]}, b: {picture: [[0.5, 0.25]]}}")

    copy = parse_room_config(room_to_raw_config(room), Path())

    assert [desk.points for desk in copy.desks.values()] == [((1, 2),), ((0.5, 0.25),)]
    assert (copy.desks, copy.desk_hold) == (room.desks, "2 min")
