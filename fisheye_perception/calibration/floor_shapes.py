"""Keeps `floor` zones, lines and desks on their physical position when a camera is calibrated."""

from typing import NamedTuple

import numpy as np

from fisheye_perception.config.base import RawConfig
from fisheye_perception.config.room import SHAPE_KEYS, RoomConfig
from fisheye_perception.fusion.camera_view import UNCALIBRATED_POSE
from fisheye_perception.geometry.lens import Lens
from fisheye_perception.geometry.pose import Pose
from fisheye_perception.types import Array

MAX_NADIR_DEGREES = 70  # a vertex further out could end above the horizon
COORDINATE_DIGITS = 3


class Projection(NamedTuple):
    """The lens and the pose by which a camera locates people."""

    lens: Lens
    pose: Pose


def transfer_points(points: Array, old: Projection, new: Projection) -> Array:
    """Return the (N, 2) floor points that `new` has at the pixels where `old` has `points`."""
    offsets = points - old.pose.position[:2]
    height = old.pose.position[2]
    # A distant point is transferred at the limit, and then scaled back out.
    max_distance = height * np.tan(np.radians(MAX_NADIR_DEGREES))
    scales = np.maximum(np.linalg.norm(offsets, axis=1, keepdims=True) / max_distance, 1)
    old_rays = np.c_[offsets / scales, np.full(len(points), -height)] @ old.pose.matrix
    rays = new.lens.unproject(old.lens.project(old_rays)) @ new.pose.matrix.T
    slopes = rays[:, :2] / np.maximum(-rays[:, 2:], 0.05)
    return new.pose.position[:2] + slopes * new.pose.position[2] * scales


def move_floor_shapes(
    raw_config: RawConfig, room: RoomConfig, camera_name: str, new: Projection
) -> RawConfig:
    """Return the sections of `raw_config` whose `floor` shapes move with a camera of `room`."""
    camera = room.cameras[camera_name]
    old_lens = camera.lens or Lens.from_image_size(new.lens.size)
    old = Projection(old_lens.resize(new.lens.size), camera.pose or UNCALIBRATED_POSE)
    sections: RawConfig = {}
    for key in SHAPE_KEYS:
        for name, shape in getattr(room, key).items():
            if not shape.floor:
                continue
            points = transfer_points(np.array(shape.floor), old, new).round(COORDINATE_DIGITS) + 0.0
            if np.array_equal(points, shape.floor):
                continue
            entry = raw_config[key][name]
            floor = points.reshape(np.shape(entry["floor"])).tolist()  # a desk can be one [x, y]
            # Without an id, a shape that has moved would start a new history.
            entry = entry | {"floor": floor, "id": shape.id or name}
            sections.setdefault(key, dict(raw_config[key]))[name] = entry
    return sections
