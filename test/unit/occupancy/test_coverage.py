from pathlib import Path

import cv2
import numpy as np
import pytest
from support.common import make_boxes

from fisheye_perception.config.loader import parse_room_config
from fisheye_perception.geometry.image_circle import Circle
from fisheye_perception.occupancy.counter import OccupancyCounter
from fisheye_perception.occupancy.coverage import find_coverage_gaps
from fisheye_perception.types import Boxes, FusionResult, Status

LENS = {"size": [1024, 1024], "centre": [512, 512], "focal": [326, 326]}
CALIBRATED = {"lens": LENS, "pose": {"position": [0, 0, 3]}}
RIGHT_EXCLUDED = {"exclude": {"window": [[0.5, 0], [1, 0], [1, 1], [0.5, 1]]}}


def make_rectangle(min_x, max_x, min_y=-1, max_y=1):
    return [[min_x, min_y], [max_x, min_y], [max_x, max_y], [min_x, max_y]]


def make_room(zone, *cameras):
    raw_cameras = {f"c{index}": {"source": "a.mp4"} | item for index, item in enumerate(cameras)}
    return parse_room_config({"cameras": raw_cameras, "zones": {"desk": zone}}, Path())


def count_empty_zone(room, camera_names=None, image_size=(1024, 1024)):
    boxes = dict.fromkeys(camera_names or room.cameras, make_boxes([], size=image_size))
    occupancy = OccupancyCounter(room).update(0, FusionResult([], boxes))
    assert camera_names or occupancy.status is Status.OK
    return occupancy.zones[0].count


@pytest.mark.parametrize(
    ("zone", "cameras"),
    [
        pytest.param({"floor": make_rectangle(40, 42)}, [{}], id="distant, uncalibrated"),
        pytest.param({"floor": make_rectangle(40, 42)}, [CALIBRATED] * 2, id="distant"),
        pytest.param({"floor": make_rectangle(1, 3)}, [RIGHT_EXCLUDED], id="excluded"),
        pytest.param({"floor": make_rectangle(1, 3)}, [CALIBRATED | RIGHT_EXCLUDED] * 2, id="both"),
        pytest.param({"picture": make_rectangle(0.6, 0.8, 0.4, 0.6)}, [RIGHT_EXCLUDED], id="image"),
        pytest.param({"picture": make_rectangle(0, 0.1, 0, 0.1)}, [CALIBRATED], id="corner"),
        pytest.param(
            {"floor": make_rectangle(-1, 1, 4, 5)},
            [CALIBRATED | {"lens": LENS | {"size": [1024, 500], "centre": [512, 250]}}],
            id="cropped",
        ),
    ],
)
def test_zone_that_no_camera_sees_is_unknown_with_a_warning(zone, cameras):
    room = make_room(zone, *cameras)
    assert count_empty_zone(room) is None
    (gap,) = find_coverage_gaps(room)
    assert gap.message == "no camera sees the zone 'desk', so its count is unknown"


def test_zone_inside_a_mask_is_unknown(tmp_path):
    cv2.imwrite(path := str(tmp_path / "mask.png"), np.array([[255, 0]], np.uint8))
    assert count_empty_zone(make_room({"floor": make_rectangle(1, 3)}, {"mask": path})) is None
    assert count_empty_zone(make_room({"floor": make_rectangle(-3, -1)}, {"mask": path})) == 0


def test_partly_excluded_zone_is_counted_with_a_warning():
    room = make_room({"floor": make_rectangle(-2, 2)}, RIGHT_EXCLUDED)
    assert count_empty_zone(room) == 0
    assert [gap.coverage for gap in find_coverage_gaps(room)] == pytest.approx([0.5], abs=0.01)


def test_zone_is_unknown_while_its_only_unmasked_camera_is_missing():
    room = make_room({"floor": make_rectangle(1, 3)}, CALIBRATED | RIGHT_EXCLUDED, CALIBRATED)
    assert find_coverage_gaps(room) == []
    assert [count_empty_zone(room, [name]) for name in room.cameras] == [None, 0]


def test_uncalibrated_coverage_follows_the_image_size():
    camera = {"exclude": {"edge": make_rectangle(0.72, 1, 0, 1)}}
    room = make_room({"floor": make_rectangle(3, 4)}, camera)
    assert count_empty_zone(room) is None
    assert count_empty_zone(room, image_size=(1920, 1080)) == 0


@pytest.mark.parametrize(
    ("zone_side", "image_size", "expected"),
    [
        (0.1, (1024, 1024), None),
        (0.1, (2048, 2048), None),
        (0.3, (2048, 2048), 0),
        (0.1, (1920, 1080), 0),
    ],
)
def test_corner_zone_without_a_lens_is_unknown_outside_the_largest_circle(
    zone_side, image_size, expected
):
    room = make_room({"picture": make_rectangle(0, zone_side, 0, zone_side)}, {})
    assert count_empty_zone(room, image_size=image_size) == expected


def test_box_in_a_corner_shows_that_the_scene_fills_the_image():
    counter = OccupancyCounter(make_room({"picture": make_rectangle(0, 0.1, 0, 0.1)}, {}))
    corner_boxes = Boxes.from_arrays([[950, 950, 30, 60, 0]], [0.9], (1024, 1024))
    sequence = [corner_boxes[:0], corner_boxes, corner_boxes[:0]]
    results = [counter.update(0, FusionResult([], {"c0": boxes})) for boxes in sequence]
    assert [result.zones[0].count for result in results] == [None, 0, 0]


def test_zone_beside_a_measured_circle_is_a_gap():
    room = make_room({"picture": make_rectangle(0, 0.15, 0.4, 0.6)}, {})
    assert find_coverage_gaps(room, (1920, 1080)) == []
    (gap,) = find_coverage_gaps(room, (1920, 1080), Circle((960, 540), (540, 540)))
    assert gap.coverage == 0


def test_new_exclusion_makes_a_zone_unknown():
    zone = {"floor": make_rectangle(1, 3)}
    counter = OccupancyCounter(make_room(zone, {}))
    counter.apply_config(make_room(zone, RIGHT_EXCLUDED))
    assert counter.update(0, FusionResult([], {"c0": make_boxes([])})).zones[0].count is None
