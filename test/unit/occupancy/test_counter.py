from pathlib import Path

import numpy as np
import pytest
from support.common import make_boxes, read_demo_config

from fisheye_perception.config.loader import parse_room_config
from fisheye_perception.occupancy.counter import OccupancyCounter, compute_building_total
from fisheye_perception.types import FusionResult, LineTotals, Occupancy, Person, Status

SQUARE = [[0, 0], [2, 0], [2, 2], [0, 2]]
DOOR = {"floor": [[0, 0], [2, 0]]}  # inward is towards positive y
PERIOD_SECONDS = 0.5


def make_room(**overrides):
    return parse_room_config({"cameras": {"a": {"source": "a.mp4"}}} | overrides, Path())


def make_fusion_result(positions, camera_names="a"):
    """`positions` are by person id. They are also the box centers, in fractions of the image."""
    people = [
        Person(person_id, np.array(position, float), np.eye(2), np.zeros(2), {})
        for person_id, position in positions.items()
    ]
    boxes = make_boxes([[1024 * x, 1024 * y, 9, 9, 0] for x, y in positions.values()])
    boxes.ids[:] = list(positions)
    return FusionResult(people, dict.fromkeys(camera_names, boxes))


def move_person(counter, path, start_time=0):
    """A position of None is a missed detection."""
    return [
        counter.update(
            start_time + index * PERIOD_SECONDS,
            make_fusion_result({} if position is None else {1: position}),
        )
        for index, position in enumerate(path)
    ]


def count_crossings(path, line=DOOR):
    (totals,) = move_person(OccupancyCounter(make_room(lines={"door": line})), path)[-1].lines
    return totals.total_in, totals.total_out


def get_zone_states(path):
    counter = OccupancyCounter(make_room(zones={"z": {"floor": SQUARE}}))
    return [occupancy.zones[0] for occupancy in move_person(counter, path)]


@pytest.fixture
def counter_after_entry():
    counter = OccupancyCounter(make_room(lines={"door": DOOR}))
    move_person(counter, [(1, -1), (1, 1)])
    return counter


def test_position_noise_on_a_boundary_changes_no_count(rng):
    path = np.add([1, 0], rng.normal(0, 0.08, (200, 2)).clip(-0.24, 0.24))
    assert len({zone.count for zone in get_zone_states(path)}) == 1
    assert count_crossings(path) == (0, 0)


def test_person_just_inside_a_zone_is_counted_after_settling():
    counts = [zone.count for zone in get_zone_states([(1, -1)] + [(1, 0.15)] * 12)]
    assert counts == [0] * 10 + [1] * 3


def test_dwell_spans_missed_detections_until_the_person_leaves():
    states = get_zone_states([(1, 1)] * 5 + [None] * 4 + [(1, 1)] * 2 + [(1, 3)])
    assert [zone.count for zone in states[4:]] == [1, 0, 0, 0, 0, 1, 1, 0]
    assert states[-2].max_dwell == 5
    assert states[-1].completed_dwells == (5,)


def test_zone_without_a_live_camera_is_unknown():
    cameras = read_demo_config()["cameras"]
    cameras["camera_2"]["pose"]["position"] = [40, 0, 3]
    zones = {"near": {"floor": SQUARE}, "far": {"floor": np.add(SQUARE, [39, 0]).tolist()}}
    counter = OccupancyCounter(make_room(cameras=cameras, zones=zones))
    occupancy = counter.update(0, make_fusion_result({}, ["camera_1", "camera_3"]))
    assert [zone.count for zone in occupancy.zones] == [0, None]
    assert [zone.count for zone in counter.update_unknown(1).zones] == [None, None]


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        pytest.param([(1, -1), (1, 1)], (1, 0), id="in"),
        pytest.param([(1, 1), (1, 0.1), (1, -0.1), (1, -1)], (0, 1), id="out"),
        pytest.param([(1, -1), (1, 0.1), (1, -1)], (0, 0), id="reverses"),
        pytest.param([(3, -1), (3, 1), (1, 1)], (0, 0), id="around the end"),
        pytest.param([(1, 1), (1, -0.1), *[None] * 5], (0, 1), id="lost after the line"),
        pytest.param([(1, 1), (1, 0.1), *[None] * 5], (0, 0), id="lost before the line"),
    ],
)
def test_line_counts_people_who_cross_it(path, expected):
    assert count_crossings(path) == expected


def test_net_crossings_equal_the_change_of_side_on_a_random_walk(rng):
    rotation = np.exp(1j * rng.uniform(0, 7))
    walk = rng.normal(0, 0.4, (300, 2)).cumsum(0) @ [1, 1j]
    path = np.r_[-1j, walk.real + 1j * np.sin(walk.imag), 1j] * rotation
    ends = [[end.real, end.imag] for end in (-99 * rotation, 99 * rotation)]
    total_in, total_out = count_crossings(np.c_[path.real, path.imag], {"floor": ends})
    assert total_in - total_out == 1 < total_in


def test_inward_side_of_an_image_line_is_its_left_on_screen():
    line = {"picture": [[0.2, 0.5], [0.8, 0.5]]}
    assert count_crossings([(0.5, 0.6), (0.5, 0.4)], line) == (1, 0)


def test_moved_line_keeps_its_totals(counter_after_entry):
    counter_after_entry.apply_config(make_room(lines={"door": {"floor": [[0, 1.5], [2, 1.5]]}}))
    assert move_person(counter_after_entry, [(1, 1)], 1)[0].lines == (LineTotals("door", 1, 0),)


def test_renamed_line_keeps_its_totals_and_its_people(counter_after_entry):
    counter_after_entry.apply_config(make_room(lines={"exit": DOOR}))
    assert move_person(counter_after_entry, [(1, -1)], 1)[0].lines == (LineTotals("exit", 1, 1),)


def test_new_line_with_the_name_of_a_deleted_one_starts_at_zero(counter_after_entry):
    counter_after_entry.apply_config(make_room())
    counter_after_entry.apply_config(make_room(lines={"door": {"floor": [[0, 1], [2, 1]]}}))
    assert counter_after_entry.update_unknown(2).lines == (LineTotals("door"),)


@pytest.mark.parametrize(
    ("zones", "expected_dwell"),
    [
        pytest.param({"z": {"floor": SQUARE, "capacity": 3}}, 10, id="capacity"),
        pytest.param({"desk": {"floor": SQUARE}}, 10, id="renamed"),
        pytest.param({"z": {"floor": [*SQUARE[:3], [0, 3]]}}, 10, id="reshaped"),
        pytest.param({"z": {"floor": [*SQUARE[:3], [0, 3]], "id": "other"}}, 0, id="replaced"),
    ],
)
def test_dwell_follows_the_zone_through_an_edit(zones, expected_dwell):
    counter = OccupancyCounter(make_room(zones={"z": {"floor": SQUARE}}))
    move_person(counter, [(1, 1)])
    counter.apply_config(make_room(zones=zones))
    (zone,) = move_person(counter, [(1, 1)], 10)[0].zones
    ((name, config),) = zones.items()
    assert (zone.name, zone.capacity) == (name, config.get("capacity"))
    assert zone.max_dwell == expected_dwell


def test_backward_time_jump_adds_no_crossing(counter_after_entry):
    assert move_person(counter_after_entry, [(1, -9)], -50)[0].lines == (LineTotals("door", 1, 0),)


def test_reset_zeroes_the_line_totals(counter_after_entry):
    counter_after_entry.reset()
    assert counter_after_entry.update_unknown(2).lines == (LineTotals("door"),)


def test_capacity_alert_ignores_brief_changes():
    counter = OccupancyCounter(make_room(capacity=1))
    alerts = []
    for index, count in enumerate([1, 2, 1] + [2] * 6 + [1, 2] + [1] * 11):
        fusion_result = make_fusion_result(dict.fromkeys(range(count), (0, 0)))
        alerts.append(counter.update(index * PERIOD_SECONDS, fusion_result).over_capacity)
    assert alerts == [False] * 7 + [True] * 14 + [False]


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ((Status.OK, 2), (Status.OK, 3), (Status.OK, 5)),
        ((Status.OK, 2), (Status.DEGRADED, 3), (Status.DEGRADED, 5)),
        ((Status.OK, 2), (Status.UNKNOWN, None), (Status.DEGRADED, 2)),
        ((Status.UNKNOWN, None), (Status.UNKNOWN, None), (Status.UNKNOWN, None)),
    ],
)
def test_building_total_never_counts_a_missing_room_as_empty(first, second, expected):
    total = compute_building_total({"a": Occupancy(0, *first), "b": Occupancy(0, *second)})
    assert (total.status, total.count) == expected


def test_each_shape_counts_as_if_it_were_the_only_one(rng):
    zones = {f"zone_{x}": {"floor": np.add(SQUARE, [x, 0]).tolist()} for x in (-2, -1)}
    lines = {f"line_{y}": {"floor": [[-2, y], [1, y]]} for y in (0, 1)}
    combined = OccupancyCounter(make_room(zones=zones, lines=lines))
    separate = [
        OccupancyCounter(make_room(zones=dict([zone]), lines=dict([line])))
        for zone, line in zip(zones.items(), lines.items(), strict=True)
    ]
    for index in range(100):
        # Ids are replaced over time, so that absent people expire.
        ids = index // 10 + rng.choice(6, 4, replace=False)
        result = make_fusion_result(
            dict(zip(ids.tolist(), rng.uniform(-2, 2, (4, 2)), strict=True))
        )
        occupancy = combined.update(2.0 * index, result)
        expected = [counter.update(2.0 * index, result) for counter in separate]
        assert occupancy.lines == tuple(item.lines[0] for item in expected)
        assert occupancy.zones == tuple(item.zones[0] for item in expected)
    assert all(line.total_in and line.total_out for line in occupancy.lines)
