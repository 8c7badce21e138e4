"""The veto of a camera that sees nobody where another camera has a weak box."""

from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
from support.common import make_boxes, read_demo_config

from fisheye_perception.config.loader import parse_room_config
from fisheye_perception.faults import FaultCode
from fisheye_perception.fusion.disagreement import DISAGREEMENT_TIMEOUT_SECONDS
from fisheye_perception.fusion.fusion import MultiCameraFusion
from fisheye_perception.simulation.synthetic_tracks import project_people
from fisheye_perception.types import CameraObservation

WEAK_SCORE = 0.42
SEAT = (5.5, 6.0)
SEATS = [(5.5, 4.5), SEAT, (5.5, 7.5)]
PATH_TO_SEAT = np.linspace([(5.5, 1.5)], [SEAT], 10)
DISAGREEMENT = [(FaultCode.CAMERA_DISAGREES, "camera_2")]
# In camera_2's image, SEAT is in the upper half.
UPPER_HALF = [[0, 0], [1, 0], [1, 0.5], [0, 0.5]]
LOWER_HALF = [[0, 0.5], [1, 0.5], [1, 1], [0, 1]]


class TwoCameraRoom:
    """The demo's first two cameras, at one frame set per second."""

    def __init__(self, **second_camera):
        cameras = read_demo_config()["cameras"]
        cameras = {"camera_1": cameras["camera_1"], "camera_2": cameras["camera_2"] | second_camera}
        self.room = parse_room_config({"cameras": cameras}, Path())
        self.fusion = MultiCameraFusion(self.room)
        self.timestamp = 0

    def count_people(self, trajectories, is_covered=True, obscured_cameras=()):
        """Return the last count. While `is_covered`, camera_2 detects nobody."""
        for positions in np.array(trajectories, float):
            self.timestamp += 1
            observations = {}
            for name, camera in self.room.cameras.items():
                heights = np.full(len(positions), 1.7)
                xywha = project_people(camera.lens, camera.pose, positions, heights)
                boxes = replace(make_boxes(xywha, WEAK_SCORE), ids=np.arange(len(positions)))
                boxes = boxes[:0] if is_covered and name == "camera_2" else boxes
                observations[name] = CameraObservation(self.timestamp, boxes)
            result = self.fusion.update(self.timestamp, observations, obscured_cameras)
        return len(result.people)

    def get_faults(self):
        return [(fault.code, fault.camera) for fault in self.fusion.get_faults()]


@pytest.fixture
def covered_room():
    room = TwoCameraRoom()
    assert room.count_people([SEATS] * 5) == 0
    assert room.count_people([SEATS] * 15) == len(SEATS)
    assert room.get_faults() == DISAGREEMENT
    return room


def test_camera_that_misses_one_walking_person_loses_its_veto_while_they_sit():
    room = TwoCameraRoom()
    assert room.count_people([*PATH_TO_SEAT, *[[SEAT]] * 90]) == 1
    assert room.get_faults() == DISAGREEMENT


def test_one_chair_costs_no_veto(rng):
    room = TwoCameraRoom()
    assert room.count_people(rng.normal(SEAT, 0.15, (120, 1, 2))) == 0
    assert room.get_faults() == []


def test_short_false_tracks_of_one_id_cost_no_veto():
    room = TwoCameraRoom()
    for seat in SEATS * 2:
        room.count_people([[seat]] * 2)
        room.count_people(np.empty((4, 0, 2)))
    assert room.get_faults() == []


def test_brief_occlusion_of_several_people_costs_no_veto():
    room = TwoCameraRoom()
    for _ in range(3):
        room.count_people([SEATS] * 2, is_covered=False)
        room.count_people([SEATS] * 8)
        assert room.get_faults() == []


def test_uncovered_camera_regains_its_veto(covered_room):
    assert covered_room.count_people([SEATS] * 2, is_covered=False) == len(SEATS)
    assert covered_room.get_faults() == []
    assert covered_room.count_people([[SEAT]] * 8) == 0


def test_disagreement_expires_without_misses(covered_room):
    covered_room.timestamp += DISAGREEMENT_TIMEOUT_SECONDS
    covered_room.count_people(np.empty((2, 0, 2)))
    assert covered_room.get_faults() == []


def test_exclusion_over_the_obstacle_ends_the_disagreement(covered_room):
    covered_room.fusion.apply_config(TwoCameraRoom(exclude={"wall": UPPER_HALF}).room)
    assert covered_room.count_people([[SEAT]] * 2) == 1
    assert covered_room.get_faults() == []


def test_obscured_camera_has_no_veto():
    assert TwoCameraRoom().count_people([[SEAT]], obscured_cameras=["camera_2"]) == 1


@pytest.mark.parametrize(("polygon", "expected_count"), [(UPPER_HALF, 1), (LOWER_HALF, 0)])
def test_exclusion_disables_the_veto_only_inside_it(polygon, expected_count):
    assert TwoCameraRoom(exclude={"a": polygon}).count_people([[SEAT]]) == expected_count


@pytest.mark.parametrize(("rows", "expected_count"), [([[0], [255]], 1), ([[255], [0]], 0)])
def test_mask_disables_the_veto_only_inside_it(tmp_path, rows, expected_count):
    cv2.imwrite(path := str(tmp_path / "mask.png"), np.array(rows, np.uint8))
    assert TwoCameraRoom(mask=path).count_people([[SEAT]]) == expected_count
