"""The part of the floor, and of the image, in which a camera detects people."""

import numpy as np

from fisheye_perception.config.camera import CameraConfig
from fisheye_perception.detection.mask import Mask
from fisheye_perception.errors import InputError
from fisheye_perception.geometry.image_circle import Circle
from fisheye_perception.geometry.lens import MAX_FIT_ANGLE_RADIANS, Lens
from fisheye_perception.geometry.pose import Pose
from fisheye_perception.types import Array, ImageSize

UNCALIBRATED_POSE = Pose((0.0, 0.0, 3.0))
NOMINAL_IMAGE_SIZE = (1024, 1024)
BODY_CENTER_HEIGHT_METERS = 0.85
MAX_RELATIVE_RADIUS = MAX_FIT_ANGLE_RADIANS / (np.pi / 2)  # of a visible point; the rim is at 1
# Off the optical axis. Further out, people occlude one another.
FULL_VISIBILITY_DEGREES = 60
ZERO_VISIBILITY_DEGREES = 80
_AXES = np.array([[1, 0], [0, 1], [-1, 0], [0, -1]])
# A mask drops a box by its center, which can be this far from the estimated body's.
_BOX_CENTER_OFFSETS_METERS = 0.25 * _AXES


class CameraView:
    """A camera's field of view, minus its mask and exclusions.

    Parameters
    ----------
    image_size
        Gives the nominal lens of a camera that has no calibrated one.
    circle
        That camera's image circle, in pixels. Without it, the scene fills the image.
    """

    def __init__(
        self,
        camera: CameraConfig,
        image_size: ImageSize = NOMINAL_IMAGE_SIZE,
        circle: Circle | None = None,
    ) -> None:
        self._circle = circle
        self._has_lens = camera.lens is not None
        self._lens = camera.lens or Lens.from_image_size(image_size)
        self._pose = camera.pose or UNCALIBRATED_POSE
        self._origin_ray = self._pose.to_optical(np.array([0, 0, BODY_CENTER_HEIGHT_METERS]))
        self._is_mask_known = True
        try:
            self._mask = Mask.from_config(camera)
        except InputError:  # the file is on the camera's host, or its detector reports the error
            self._mask = Mask(None, camera.exclude.values())
            self._is_mask_known = False
        # The pixels within ZERO_VISIBILITY_DEGREES form an axis-aligned ellipse.
        angle = np.radians(ZERO_VISIBILITY_DEGREES)
        extremes = self._lens.project(np.c_[np.sin(angle) * _AXES, np.full(4, np.cos(angle))])
        self._is_cropped = bool(((extremes < 0) | (extremes > self._lens.size)).any())

    def contains_image_points(self, points: Array) -> Array:
        """Return which (N, 2) fractions of the image size are in the image circle and unmasked."""
        is_inside = ((points >= 0) & (points <= 1)).all(1)
        if self._has_lens:
            rays = self._lens.unproject(points * self._lens.size)
            is_inside &= rays[:, 2] > np.cos(MAX_FIT_ANGLE_RADIANS)
        elif self._circle:
            is_inside &= (
                self._circle.get_relative_radii(points * self._lens.size) < MAX_RELATIVE_RADIUS
            )
        if self._mask:
            is_inside[is_inside] = self._mask.contains(points[is_inside], (1, 1))
        return is_inside

    def compute_view_angles(self, positions: Array) -> Array:
        """Return the degrees off axis of people at (N, 2) floor positions; inf for hidden ones."""
        rays = positions @ self._pose.matrix[:2] + self._origin_ray
        degrees = np.degrees(np.arctan2(np.hypot(rays[:, 0], rays[:, 1]), rays[:, 2]))
        is_visible = degrees < ZERO_VISIBILITY_DEGREES
        if self._mask or self._is_cropped:
            pixels = self._lens.project(rays[is_visible])
            is_visible[is_visible] = self.contains_image_points(pixels / self._lens.size)
        return np.where(is_visible, degrees, np.inf)

    def compute_visibility(self, positions: Array) -> Array:
        """Return how surely people at (N, 2) floor positions are detected, from 0 to 1.

        It is 0 everywhere if the mask file is unreadable, as that may hide any position.
        """
        angles = self.compute_view_angles(positions)
        if self._mask:
            neighbors = (positions + _BOX_CENTER_OFFSETS_METERS[:, None]).reshape(-1, 2)
            is_hidden = np.isinf(self.compute_view_angles(neighbors))
            angles[is_hidden.reshape(len(_BOX_CENTER_OFFSETS_METERS), -1).any(0)] = np.inf
        visibility = np.interp(angles, [FULL_VISIBILITY_DEGREES, ZERO_VISIBILITY_DEGREES], [1, 0])
        return visibility * self._is_mask_known
