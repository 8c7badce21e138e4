from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
from support.synthetic_rig import make_random_cameras, make_room_config

from fisheye_perception.fusion.pose_monitor import PoseDriftMonitor
from fisheye_perception.fusion.rotation_search import RotationSearch
from fisheye_perception.pipeline.fusion_stage import FusionStage
from fisheye_perception.simulation.synthetic_tracks import (
    DEFAULT_FPS,
    generate_trajectories,
    observe_trajectories,
)
from fisheye_perception.types import Status

CAMERA_POSITIONS = [(2, 3), (6, 3), (10, 3)]


class MonitoredRoom:
    """Random cameras, and a monitor that has their initial poses."""

    def __init__(self, rng, positions):
        self.rng = rng
        self.cameras = make_random_cameras(rng, positions)
        self.timestamp = 0
        poses = {name: pose for name, (_, pose) in self.cameras.items()}
        self.monitor = PoseDriftMonitor(poses, lambda name, _: self.cameras[name][0])

    def generate_frame_sets(self, duration, yaw=0, roll=0):
        """Return the boxes of 8 people, with the second camera rotated."""
        lens, pose = self.cameras["camera_2"]
        rotated = {"camera_2": (lens, replace(pose, yaw=pose.yaw + yaw, roll=pose.roll + roll))}
        trajectories = generate_trajectories(self.rng, 8, (12, 6), duration)
        return observe_trajectories(self.rng, self.cameras | rotated, trajectories)

    def observe_people(self, duration, **rotation):
        return self.update(self.generate_frame_sets(duration, **rotation))

    def update(self, frame_sets):
        """Return the names of the displaced cameras after each frame set, joined."""
        displaced_cameras = []
        for frame_set in frame_sets:
            self.timestamp += 1 / DEFAULT_FPS
            self.monitor.update(replace(frame_set, timestamp=self.timestamp))
            displaced_cameras.append(",".join(fault.camera for fault in self.monitor.get_faults()))
        return displaced_cameras


@pytest.mark.parametrize("rotation", [{"yaw": 10}, {"roll": -8}, {"yaw": 100, "roll": 12}])
def test_rotated_camera_is_reported_until_it_is_restored(rotation):
    room = MonitoredRoom(np.random.default_rng(0), CAMERA_POSITIONS)
    assert not any(room.observe_people(20))
    assert set(room.observe_people(40, **rotation)[-20:]) == {"camera_2"}
    assert room.observe_people(30)[-1] == ""


@pytest.mark.parametrize("camera_count", [2, 3])
@pytest.mark.parametrize(("yaw", "roll"), [(40, 0), (100, 12), (200, -30)])
def test_camera_rotated_before_the_start_is_reported(camera_count, yaw, roll):
    room = MonitoredRoom(np.random.default_rng(0), CAMERA_POSITIONS[:camera_count])
    assert room.observe_people(12, yaw=yaw, roll=roll)[-1] == "camera_2"


def test_two_rotated_cameras_are_both_reported():
    room = MonitoredRoom(np.random.default_rng(0), [*CAMERA_POSITIONS, (4, 1), (8, 5)])
    lens, pose = room.cameras["camera_4"]
    room.cameras["camera_4"] = lens, replace(pose, yaw=pose.yaw + 70)
    assert room.observe_people(25, yaw=30)[-1] == "camera_2,camera_4"


def test_rotated_camera_is_left_out_of_the_count_until_it_is_restored():
    room = MonitoredRoom(np.random.default_rng(0), CAMERA_POSITIONS)
    stage = FusionStage(make_room_config(room.cameras))
    trajectories = generate_trajectories(room.rng, 8, (12, 6), 40)
    lens, pose = room.cameras["camera_2"]
    rotated = room.cameras | {"camera_2": (lens, replace(pose, yaw=pose.yaw + 60))}
    for frame_sets, expected_status, camera_count in [
        (observe_trajectories(room.rng, rotated, trajectories[:30]), Status.DEGRADED, 2),
        (observe_trajectories(room.rng, room.cameras, trajectories)[30:], Status.OK, 3),
    ]:
        occupancies = [stage.fuse(frame_set).occupancy for frame_set in frame_sets][-10:]
        assert {occupancy.status for occupancy in occupancies} == {expected_status}
        assert {len(occupancy.live_cameras) for occupancy in occupancies} == {camera_count}
        assert np.median([occupancy.count for occupancy in occupancies]) == 8


def test_displaced_camera_counts_while_it_is_the_only_one():
    room = MonitoredRoom(np.random.default_rng(0), CAMERA_POSITIONS)
    assert room.observe_people(12, yaw=40)[-1] == "camera_2"
    frame_set = room.generate_frame_sets(1)[0]
    frame_set = replace(frame_set, observations={"camera_2": frame_set.observations["camera_2"]})
    assert list(room.monitor.remove_displaced(frame_set).observations) == ["camera_2"]


def test_fitting_cameras_are_seldom_searched():
    room = MonitoredRoom(np.random.default_rng(0), CAMERA_POSITIONS)
    propose_rotations = RotationSearch.propose_rotations
    with patch.object(
        RotationSearch, "propose_rotations", autospec=True, side_effect=propose_rotations
    ) as search:
        room.observe_people(40)
    assert search.call_count <= 10


@pytest.mark.parametrize(("seed", "max_distance"), [(4, 4), (4, 7)])
def test_few_shared_people_do_not_displace_a_fitting_camera(seed, max_distance):
    room = MonitoredRoom(np.random.default_rng(seed), [(3, 3), (9, 3)])
    trajectories = generate_trajectories(room.rng, 2, (12, 6), 120)
    frame_sets = observe_trajectories(room.rng, room.cameras, trajectories, max_distance)
    assert not any(room.update(frame_sets))


def test_cameras_with_no_people_in_common_are_not_reported(rng):
    room = MonitoredRoom(rng, [(3, 3), (9, 3)])
    left, right = (
        observe_trajectories(
            rng, {name: room.cameras[name]}, generate_trajectories(rng, 6, (5, 6), 40) + offset
        )
        for name, offset in [("camera_1", (0, 0)), ("camera_2", (7, 0))]
    )
    frame_sets = [
        replace(first, observations=first.observations | second.observations)
        for first, second in zip(left, right, strict=True)
    ]
    assert not any(room.update(frame_sets))
