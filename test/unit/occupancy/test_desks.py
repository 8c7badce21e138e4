"""Desks on a fake clock, with a hold time of one minute."""

from pathlib import Path

import numpy as np
import pytest
from support.common import make_boxes, read_demo_config

from fisheye_perception.config.loader import parse_room_config
from fisheye_perception.occupancy.counter import OccupancyCounter, compute_building_total
from fisheye_perception.types import DeskState, FusionResult, Occupancy, Person, Status

PERIOD_SECONDS = 0.5
LEFT = (0.0, 0.0)
RIGHT = (0.9, 0.0)
DESKS = {"left": {"floor": LEFT}, "right": {"floor": RIGHT}}
BOX_PIXELS = 70


class DeskRoom:
    """Positions are by person id. They are also the box centers, in fractions of the image."""

    def __init__(self, **overrides):
        self._raw_config = {"cameras": {"a": {"source": "a.mp4"}}, "desk_hold": "1 min"}
        self._raw_config |= {"desks": DESKS} | overrides
        self.config = parse_room_config(self._raw_config, Path())
        self.counter = OccupancyCounter(self.config)
        self.now = 0.0

    def edit(self, **overrides):
        self.counter.apply_config(parse_room_config(self._raw_config | overrides, Path()))

    def observe(self, duration, positions=None, cameras=None, obscured_cameras=()):
        """Return the desks' states after `duration` seconds."""
        positions = positions or {}
        people = [
            Person(person_id, np.array(position, float), np.eye(2), np.zeros(2), {})
            for person_id, position in positions.items()
        ]
        rows = [[1024 * x, 1024 * y, BOX_PIXELS, BOX_PIXELS, 0] for x, y in positions.values()]
        boxes = make_boxes(rows)
        boxes.ids[:] = list(positions)
        result = FusionResult(people, dict.fromkeys(cameras or self.config.cameras, boxes))
        for _ in range(round(duration / PERIOD_SECONDS)):
            self.now += PERIOD_SECONDS
            occupancy = self.counter.update(self.now, result, obscured_cameras)
        return [desk.occupied for desk in occupancy.desks]


@pytest.fixture
def room():
    room = DeskRoom()
    assert room.observe(61) == [False, False]
    return room


def test_empty_desk_is_unknown_for_its_hold_time_after_the_start():
    room = DeskRoom(desks=DESKS | {"right": {"floor": RIGHT, "hold": "90s"}})
    assert room.observe(60) == [None, None]
    assert room.observe(1) == [False, None]
    assert room.observe(30) == [False, False]


def test_seated_person_is_found_before_the_start_has_settled():
    assert DeskRoom().observe(11, {1: LEFT}) == [True, None]


def test_desk_is_occupied_after_the_entry_delay(room):
    assert room.observe(10, {1: LEFT}) == [False, False]
    assert room.observe(0.5, {1: LEFT}) == [True, False]


def test_desk_is_free_after_the_hold_time(room):
    room.observe(20, {1: LEFT})
    assert room.observe(60) == [True, False]
    assert room.observe(0.5) == [False, False]


def test_person_outside_the_radius_occupies_nothing(room):
    assert room.observe(30, {1: (0, 0.75)}) == [False, False]
    room.edit(desk_radius=1)
    assert room.observe(11, {1: (0, 0.75)}) == [True, False]


@pytest.mark.parametrize("person_ids", [range(20), [1] * 20], ids=["queue", "pacing"])
def test_people_who_walk_past_occupy_nothing(room, person_ids):
    for person_id in person_ids:
        for y in np.arange(-3, 3, 0.3):
            assert room.observe(PERIOD_SECONDS, {person_id: (0, y)}) == [False, False]


def test_missed_detections_do_not_restart_the_entry_delay(room):
    for _ in range(12):
        room.observe(1, {1: LEFT})
        states = room.observe(1, {2: (5, 5)})
    assert states == [True, False]


def test_noisy_person_between_two_desks_occupies_one(room, rng):
    positions = rng.normal([0.45, 0], 0.08, (400, 2))
    states = [room.observe(PERIOD_SECONDS, {1: position}) for position in positions]
    assert max(map(sum, states)) == 1
    assert {sum(item) for item in states[100:]} == {1}


def test_person_who_changes_desks_releases_the_first(room):
    room.observe(20, {1: LEFT})
    assert room.observe(5, {1: RIGHT}) == [True, False]
    assert room.observe(6, {1: RIGHT}) == [False, True]


def test_two_people_nearest_to_one_desk_occupy_both(room):
    assert room.observe(11, {1: LEFT, 2: (0.4, 0)}) == [True, True]


def test_new_id_of_a_seated_person_keeps_the_desk_occupied(room):
    room.observe(20, {1: LEFT})
    assert {tuple(room.observe(1, {2: LEFT})) for _ in range(90)} == {(True, False)}


def test_unknown_room_has_only_unknown_desks(room):
    room.observe(20, {1: LEFT})
    occupancy = room.counter.update_unknown(room.now)
    assert occupancy.desks == (DeskState("left"), DeskState("right"))
    assert occupancy.free_desk_count is None


@pytest.mark.parametrize(("outage", "expected"), [(5, [True, False]), (20, [True, None])])
def test_only_an_outage_that_could_hide_a_seated_person_ends_free(room, outage, expected):
    room.observe(20, {1: LEFT})
    room.now += outage
    assert room.observe(1) == expected


def test_hold_that_ends_soon_after_an_outage_becomes_unknown(room):
    room.observe(20, {1: LEFT})
    room.now += 50
    assert room.observe(20) == [None, None]
    assert room.observe(41) == [False, False]


def test_desk_is_unknown_without_a_live_clear_camera_that_covers_it():
    cameras = dict(list(read_demo_config()["cameras"].items())[:2])
    for camera, x in zip(cameras.values(), (0, 50), strict=True):
        camera["pose"]["position"][:2] = x, 0
    desks = {name: {"floor": [x, 0]} for name, x in [("near", 0), ("far", 50), ("hidden", 25)]}
    room = DeskRoom(cameras=cameras, desks=desks)
    assert room.observe(61) == [False, False, None]
    assert room.observe(1, cameras=["camera_1"]) == [False, None, None]
    assert room.observe(1, obscured_cameras=["camera_1"]) == [None, False, None]


def test_image_desk_measures_distance_by_the_size_of_the_box():
    room = DeskRoom(desks={"desk": {"picture": [0.5, 0.5]}})
    assert room.observe(61, {1: (0.5 + 1.1 * BOX_PIXELS / 1024, 0.5)}) == [False]
    assert room.observe(11, {1: (0.5 + 0.9 * BOX_PIXELS / 1024, 0.5)}) == [True]


def test_image_desk_is_unknown_while_its_camera_is_down():
    desks = {"desk": {"picture": [0.5, 0.5], "camera": "camera_2"}}
    room = DeskRoom(cameras=read_demo_config()["cameras"], desks=desks)
    assert room.observe(11, {1: (0.5, 0.5)}) == [True]
    assert room.observe(1, {1: (0.5, 0.5)}, cameras=["camera_1", "camera_3"]) == [None]


def test_edit_keeps_a_renamed_desk_and_observes_a_new_one_briefly(room):
    room.observe(20, {1: LEFT})
    room.edit(desks={"new": {"floor": [2, 2]}, "renamed": {"floor": LEFT}})
    assert room.observe(1) == [None, True]
    assert room.observe(10) == [False, True]


def test_first_desk_of_a_running_room_is_free_after_the_entry_delay():
    room = DeskRoom(desks={})
    room.observe(1)
    room.edit(desks=DESKS)
    assert room.observe(11) == [False, False]


def test_recording_that_restarts_has_no_earlier_state(room):
    room.observe(20, {1: LEFT})
    room.now = 0.0
    assert room.observe(15) == [None, None]


@pytest.mark.parametrize(
    ("states", "expected"),
    [([], None), ([None], None), ([True, None], None), ([True, True], 0), ([False, None], 1)],
)
def test_free_desk_count_is_zero_only_if_all_are_occupied(states, expected):
    desks = [DeskState(str(index), state) for index, state in enumerate(states)]
    rooms = {desk.name: Occupancy(0, Status.OK, 0, desks=(desk,)) for desk in desks}
    assert Occupancy(0, desks=tuple(desks)).free_desk_count == expected
    assert compute_building_total(rooms).free_desk_count == expected
