"""Bounding boxes of walking cylinders: a fast substitute for rendering and detecting people."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.random import Generator

from fisheye_perception.config.room import RoomConfig
from fisheye_perception.geometry.lens import Lens
from fisheye_perception.geometry.pose import Pose
from fisheye_perception.types import (
    APPEARANCE_BINS,
    Array,
    Boxes,
    CameraObservation,
    SynchronizedFrameSet,
)

DEFAULT_FPS = 2
DEFAULT_PERSON_COUNT = 16  # as in the demo
BODY_RADIUS_METERS = 0.28
MAX_DISTANCE_METERS = 7.0
FLOOR_MARGIN_METERS = 3.0  # beyond the outermost cameras
BOX_NOISE_FRACTION = 0.03  # of the box size
MISS_PROBABILITY = 0.05
_UNCALIBRATED_CAMERA = Lens.from_image_size((1024, 1024)), Pose((0, 0, 3))


def generate_trajectories(
    rng: Generator,
    person_count: int,
    floor_size: Sequence[float],
    duration: float,
    fps: float = DEFAULT_FPS,
) -> Array:
    """Return (frames, people, 2) meters: random waypoint motion with collision avoidance."""
    positions, goals = rng.uniform(0, floor_size, (2, person_count, 2))
    speeds = rng.uniform(0.6, 1.2, (person_count, 1))
    trajectories = []
    for _ in range(round(duration * fps)):
        goal_distances = np.linalg.norm(goals - positions, axis=1, keepdims=True)
        positions = positions + speeds / fps * (goals - positions) / goal_distances
        offsets = positions[:, None] - positions
        distances = np.linalg.norm(offsets, axis=2, keepdims=True) + 1e-9
        positions = positions + (offsets / distances * (0.6 - distances).clip(0)).sum(1) / 2
        goals = np.where(goal_distances < 1, rng.uniform(0, floor_size, (person_count, 2)), goals)
        trajectories.append(positions)
    return np.array(trajectories)


def project_people(lens: Lens, pose: Pose, positions: Array, heights: Array) -> Array:
    """Return the (N, 5) xywha boxes of people with (N, 2) `positions` and (N,) `heights` in meters.

    A body is four rings of 12 points. 2D points are complex numbers here (`ComplexPoints`).
    """
    radii = [0.6 * BODY_RADIUS_METERS, BODY_RADIUS_METERS, BODY_RADIUS_METERS, 0.08]
    rings = np.outer(radii, np.exp(2j * np.pi * np.arange(12) / 12)).ravel()
    rings = rings + positions @ [[1], [1j]]
    ring_heights = np.repeat([0, 0.5, 0.8, 1], 12) * heights[:, None]
    points = np.stack([rings.real, rings.imag, ring_heights], 2)
    pixels = lens.project(pose.to_optical(points.reshape(-1, 3))).reshape(-1, 48, 2) @ [1, 1j]
    height_axes = pixels[:, -12:].mean(1) - pixels[:, :12].mean(1)
    width_axes = 1j * height_axes / np.abs(height_axes)
    aligned_pixels = (pixels / width_axes[:, None])[..., None].view(float)
    low, high = aligned_pixels.min(1), aligned_pixels.max(1)
    centers = (low + high) @ [0.5, 0.5j] * width_axes
    return np.c_[centers.real, centers.imag, high - low, np.degrees(np.angle(width_axes))]


def observe_trajectories(
    rng: Generator,
    cameras: Mapping[str, tuple[Lens, Pose]],
    trajectories: Array,
    max_distance: float = MAX_DISTANCE_METERS,
    fps: float = DEFAULT_FPS,
) -> list[SynchronizedFrameSet]:
    """Return noisy boxes, with true ids, of those within `max_distance` meters of each camera."""
    heights = rng.normal(1.71, 0.08, len(trajectories[0]))
    frame_sets = []
    for index, positions in enumerate(trajectories):
        observations = {}
        for name, (lens, pose) in cameras.items():
            distances = np.linalg.norm(positions - pose.position[:2], axis=1)
            ids = np.flatnonzero(distances < max_distance)
            xywha = project_people(lens, pose, positions[ids], heights[ids])
            noise = rng.normal(0, BOX_NOISE_FRACTION, (len(ids), 4))
            xywha[:, :4] += noise * xywha[:, [2, 2, 2, 3]]
            boxes = Boxes.from_arrays(xywha, np.full(len(ids), 0.8), lens.size)
            observations[name] = CameraObservation(index / fps, replace(boxes, ids=ids))
        frame_sets.append(SynchronizedFrameSet(index / fps, observations))
    return frame_sets


def generate_tracks(
    room: RoomConfig, person_count: int, frame_count: int, fps: float
) -> list[SynchronizedFrameSet]:
    """Return the tracks of a crowd under the room's cameras, with distinct color histograms."""
    rng = np.random.default_rng(0)
    cameras = {
        name: (camera.lens, camera.pose) if camera.lens and camera.pose else _UNCALIBRATED_CAMERA
        for name, camera in room.cameras.items()
    }
    camera_positions = np.array([pose.position[:2] for _, pose in cameras.values()])
    floor_size = (np.ptp(camera_positions, axis=0) + 2 * FLOOR_MARGIN_METERS).tolist()
    trajectories = generate_trajectories(rng, person_count, floor_size, frame_count / fps, fps)
    trajectories = trajectories + camera_positions.min(0) - FLOOR_MARGIN_METERS
    frame_sets = observe_trajectories(rng, cameras, trajectories, fps=fps)
    histograms = rng.dirichlet(np.full(APPEARANCE_BINS, 0.3), person_count).astype(np.float32)
    for frame_set in frame_sets:
        for observation in frame_set.observations.values():
            observation.boxes.appearance[:] = histograms[observation.boxes.ids]
    return frame_sets


def generate_detections(frame_sets: list[SynchronizedFrameSet], camera_name: str) -> list[Boxes]:
    """Return one camera's boxes as detections: without ids, with random scores and misses."""
    rng = np.random.default_rng(0)
    detections = []
    for frame_set in frame_sets:
        tracks = frame_set.observations[camera_name].boxes
        boxes = Boxes.from_arrays(tracks.xywha, rng.uniform(0.5, 1, len(tracks)), tracks.image_size)
        is_detected = rng.random(len(tracks)) > MISS_PROBABILITY
        detections.append(replace(boxes, appearance=tracks.appearance)[is_detected])
    return detections


def compute_mean_box_count(frame_sets: list[SynchronizedFrameSet]) -> int:
    """Return the mean number of boxes in a frame set, over all cameras."""
    observations = (item for frame_set in frame_sets for item in frame_set.observations.values())
    return round(sum(len(observation.boxes) for observation in observations) / len(frame_sets))
