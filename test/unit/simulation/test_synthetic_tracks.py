import numpy as np
import pytest

from fisheye_perception.geometry.lens import Lens
from fisheye_perception.geometry.pose import Pose
from fisheye_perception.simulation import synthetic_tracks
from fisheye_perception.types import NO_ID

LENS = Lens.from_image_size((1024, 1024))
POSE = Pose((0, 0, 3))


def test_trajectories_move_at_walking_speed(rng):
    trajectories = synthetic_tracks.generate_trajectories(rng, 3, (20, 20), duration=30, fps=4)

    speeds = 4 * np.linalg.norm(np.diff(trajectories, axis=0), axis=2)

    assert trajectories.shape == (120, 3, 2)
    assert 0.6 <= np.median(speeds) <= 1.2


def test_projected_box_is_centered_on_the_body_and_points_away_from_the_image_center():
    [xywha] = synthetic_tracks.project_people(LENS, POSE, np.array([[3.0, 0]]), np.array([1.7]))

    feet, head = LENS.project(POSE.to_optical(np.array([[3.0, 0, 0], [3, 0, 1.7]])))
    height_axis = np.array([-np.sin(np.radians(xywha[4])), np.cos(np.radians(xywha[4]))])
    assert xywha[:2] == pytest.approx((feet + head) / 2, abs=12)
    assert abs(height_axis @ (head - feet)) == pytest.approx(np.linalg.norm(head - feet), rel=0.01)


def test_camera_observes_only_people_within_max_distance(rng):
    trajectories = np.array([[[1.0, 0], [5, 0], [0, 3]]])

    [frame_set] = synthetic_tracks.observe_trajectories(rng, {"a": (LENS, POSE)}, trajectories, 4)

    assert frame_set.observations["a"].boxes.ids.tolist() == [0, 2]


def test_detections_have_no_ids_and_miss_some_tracks(demo_room):
    frame_sets = synthetic_tracks.generate_tracks(demo_room, 16, frame_count=40, fps=2)

    detections = synthetic_tracks.generate_detections(frame_sets, "camera_1")

    track_count = sum(len(frame_set.observations["camera_1"].boxes) for frame_set in frame_sets)
    assert sum(map(len, detections)) / track_count == pytest.approx(0.95, abs=0.03)
    assert all((boxes.ids == NO_ID).all() for boxes in detections)
