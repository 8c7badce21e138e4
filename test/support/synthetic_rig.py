"""Random cameras for synthetic people, and the floor error of a calibration."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from fisheye_perception.config.camera import lens_to_raw_config, pose_to_raw_config
from fisheye_perception.config.loader import parse_room_config
from fisheye_perception.geometry.lens import Lens
from fisheye_perception.geometry.pose import Pose
from fisheye_perception.types import NO_ID

IMAGE_SIZE = (1024, 1024)
CAMERA_HEIGHT = 3.0
MAX_TILT_DEGREES = 5
BODY_CENTER_METERS = 0.85
MAX_EVALUATED_RANGE_METERS = 5


def make_random_lens(rng):
    k1 = rng.uniform(-0.04, 0.01)
    focal = rng.uniform(490, 512) / (np.pi / 2 * (1 + k1 * (np.pi / 2) ** 2))
    return Lens(IMAGE_SIZE, tuple(rng.uniform(505, 519, 2).tolist()), (focal, focal), (k1,))


def make_random_cameras(rng, positions):
    """Return (lens, pose) by name. The first is at CAMERA_HEIGHT, and the others within 0.2 m."""
    heights = CAMERA_HEIGHT + np.r_[0, rng.uniform(-0.2, 0.2, len(positions) - 1)]
    max_angles = [180, MAX_TILT_DEGREES / 2**0.5, MAX_TILT_DEGREES / 2**0.5]
    angles = rng.uniform(-1, 1, (len(positions), 3)) * max_angles
    return {
        f"camera_{i + 1}": (make_random_lens(rng), Pose((*position, heights[i]), *angles[i]))
        for i, position in enumerate(positions)
    }


def make_room_config(cameras):
    raw_cameras = {
        name: {"source": name, "lens": lens_to_raw_config(lens), "pose": pose_to_raw_config(pose)}
        for name, (lens, pose) in cameras.items()
    }
    return parse_room_config({"cameras": raw_cameras}, Path())


def remove_ids(frame_sets):
    def anonymize(observation):
        boxes = observation.boxes
        return replace(observation, boxes=replace(boxes, ids=np.full(len(boxes), NO_ID)))

    return [
        replace(
            frame_set, observations={n: anonymize(o) for n, o in frame_set.observations.items()}
        )
        for frame_set in frame_sets
    ]


def compute_floor_errors(true_cameras, calibration, positions):
    """Return the meters between true and estimated body centers, after a rigid alignment."""
    expected = []
    estimated = []
    for name, (lens, pose) in true_cameras.items():
        ranges = np.linalg.norm(positions - pose.position[:2], axis=1)
        nearby = positions[ranges < MAX_EVALUATED_RANGE_METERS]
        centers = np.c_[nearby, np.full(len(nearby), BODY_CENTER_METERS)]
        pixels = lens.project(pose.to_optical(centers))
        rays = calibration.lenses[name].unproject(pixels) @ calibration.poses[name].matrix.T
        *origin, height = calibration.poses[name].position
        points = origin - rays[:, :2] / rays[:, 2:] * (height - BODY_CENTER_METERS)
        estimated.append(points @ [1, 1j])
        expected.append(nearby @ [1, 1j])
    expected, estimated = (z - z.mean() for z in map(np.concatenate, (expected, estimated)))
    return np.abs(estimated * np.exp(1j * np.angle(np.vdot(estimated, expected))) - expected)


def assert_poses_close(poses, expected_poses, tolerance_meters, matrix_tolerance=0.01):
    for name, pose in poses.items():
        expected = expected_poses[name]
        np.testing.assert_allclose(pose.position, expected.position, 0, tolerance_meters)
        np.testing.assert_allclose(pose.matrix, expected.matrix, 0, matrix_tolerance)
