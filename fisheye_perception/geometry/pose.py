"""A camera's position and orientation in the room's frame."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fisheye_perception.types import Array

X_AXIS = 0
Y_AXIS = 1
Z_AXIS = 2
_OPTICAL_TO_NADIR = np.diag([1.0, -1.0, -1.0])


def wrap_degrees[Degrees: (float, Array)](degrees: Degrees) -> Degrees:
    """Return the same angle in [-180, 180)."""
    return (degrees + 180) % 360 - 180


def make_rotation_matrix(axis: int, radians: float) -> Array:
    """Return the right-handed rotation (3 x 3) about `X_AXIS`, `Y_AXIS` or `Z_AXIS`."""
    first, second = (axis + 1) % 3, (axis + 2) % 3
    matrix = np.eye(3)
    matrix[first, first] = matrix[second, second] = np.cos(radians)
    matrix[second, first], matrix[first, second] = np.sin(radians), -np.sin(radians)
    return matrix


def quaternion_to_matrix(quaternion: tuple[float, float, float, float]) -> Array:
    """Return the rotation (3 x 3) of x, y, z and w, which are normalized first."""
    *vector, w = np.divide(quaternion, np.linalg.norm(quaternion))
    cross_product = np.cross(np.eye(3), vector)
    return np.eye(3) + 2 * w * cross_product + 2 * cross_product @ cross_product


@dataclass(frozen=True)
class Pose:
    """Meters and degrees in the room's frame, whose z is up from the floor.

    With no rotation the camera looks straight down, with x to the right and y up the image.
    It is then rotated about the room's x (roll), y (pitch) and z (yaw), in that order.
    """

    position: tuple[float, float, float]
    yaw: float = 0.0
    pitch: float = 0.0
    roll: float = 0.0

    @classmethod
    def from_matrix(cls, transform: Array) -> "Pose":
        """Return the pose of a transform (4 x 4) from the optical frame to the room's frame."""
        rotation = transform[:3, :3] @ _OPTICAL_TO_NADIR
        yaw = np.arctan2(rotation[1, 0], rotation[0, 0])
        pitch = np.arctan2(-rotation[2, 0], np.hypot(*rotation[2, 1:]))
        roll = np.arctan2(*rotation[2, 1:])
        x, y, z = transform[:3, 3].tolist()
        return cls((x, y, z), *np.degrees([yaw, pitch, roll]).tolist())

    @cached_property
    def matrix(self) -> Array:
        """The rotation (3 x 3) from the optical frame to the room's frame."""
        angles = np.radians([self.roll, self.pitch, self.yaw])
        roll, pitch, yaw = map(make_rotation_matrix, (X_AXIS, Y_AXIS, Z_AXIS), angles)
        return yaw @ pitch @ roll @ _OPTICAL_TO_NADIR

    def to_optical(self, points: Array) -> Array:
        """Return points (... x 3) of the room's frame in the optical frame."""
        return (points - self.position) @ self.matrix
