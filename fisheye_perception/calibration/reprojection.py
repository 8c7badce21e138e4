"""The residuals of the bundle adjustment, and their Jacobian.

In shapes, N counts boxes and P parameters per camera. An axis of 2 is a box's top and bottom end.
"""

from itertools import pairwise

import numpy as np

from fisheye_perception.calibration.rig import (
    BOX_MARGIN,
    HEIGHT,
    INTRINSICS,
    PITCH,
    ROLL,
    YAW,
    Rig,
    Samples,
    X,
    Y,
)
from fisheye_perception.fusion.localization import HEAD_RADIUS_METERS, compute_outlines
from fisheye_perception.types import Array, ComplexPoints

FOOT_RADIUS_METERS = 0.25  # the feet are a sphere as wide as a stride
FOOT_HEIGHT_METERS = 0.17
NOISE_BOX_SIZES = np.array([0.06, 0.05, 0.1])  # lateral, top edge, bottom edge
_DELTA_RADIANS = 1e-6
_BODY_X, _BODY_Y, _HEAD_HEIGHT = range(-3, 0)  # the Jacobian's last rows


class ReprojectionModel:
    """The measured ends of the boxes, and the model that projects bodies onto them."""

    def __init__(self, rig: Rig, samples: Samples, body_indices: Array, is_moving: Array) -> None:
        self.body_indices = body_indices
        self.camera_starts = np.searchsorted(samples.camera_indices, range(len(rig.poses) + 1))
        self.camera_slices = [slice(*bounds) for bounds in pairwise(self.camera_starts)]
        outlines = [
            compute_outlines(samples.boxes.xywha[rows], lens, pose.matrix)
            for rows, lens, pose in zip(self.camera_slices, rig.lenses, rig.poses, strict=True)
        ]
        centers, self._up, lengths, widths = map(np.concatenate, zip(*outlines, strict=True))
        self._measured_ends = centers + np.outer([0.5, -0.5], self._up * lengths)
        self.pixel_stddevs = np.outer(np.sqrt(lengths * widths), NOISE_BOX_SIZES)
        self.pixel_stddevs[~is_moving[body_indices], 2] *= 100  # their feet may be anywhere

    def linearize(self, rig: Rig, states: Array) -> tuple[Array, Array]:
        """Return (N, 3) lateral, top and bottom errors in standard deviations, and their Jacobian.

        The Jacobian is (P + 3, N, 3): by each box's own camera, and then by its body's `states`.
        """
        residuals = np.empty((len(self.body_indices), 3))
        jacobian = np.empty((rig.parameters.shape[1] + 3, *residuals.shape))
        for index, rows in enumerate(self.camera_slices):
            ends, derivatives = _project_bodies(rig, index, states[self.body_indices[rows]])
            residuals[rows] = self._normalize_offsets(ends - self._measured_ends[:, rows], rows)
            jacobian[:, rows] = self._normalize_offsets(derivatives, rows)
        return residuals, jacobian

    def _normalize_offsets(self, offsets: ComplexPoints, rows: slice) -> Array:
        """Convert (..., 2, N) pixel offsets to (..., N, 3) errors."""
        top, bottom = np.moveaxis(offsets * self._up[rows].conj(), -2, 0)
        errors = np.stack([(top.imag + bottom.imag) / 2, top.real, bottom.real], -1)
        return errors / self.pixel_stddevs[rows]


def _project_bodies(rig: Rig, index: int, states: Array) -> tuple[ComplexPoints, Array]:
    """Return the (2, N) ends of bodies in one camera's image, and (P + 3, 2, N) derivatives."""
    camera, rotation = rig.parameters[index], rig.poses[index].matrix
    offsets = states[:, X] - camera[X] + 1j * (states[:, Y] - camera[Y])
    ranges = np.maximum(np.abs(offsets), 1e-9)
    headings = offsets / ranges
    depths = camera[HEIGHT] - np.array([states[:, 2], np.full(len(states), FOOT_HEIGHT_METERS)])
    distances = np.sqrt(ranges**2 + depths**2)
    signs = np.array([[1], [-1]])
    radii = signs * (np.array([[HEAD_RADIUS_METERS], [FOOT_RADIUS_METERS]]) + camera[BOX_MARGIN])
    angular_radii = radii / distances
    nadir_angles = np.arctan2(ranges, depths) + angular_radii
    sines, cosines = np.sin(nadir_angles), np.cos(nadir_angles)

    # Each ray and its two tangents, in the optical frame. Only the lens is differenced.
    forward = np.c_[headings.real, headings.imag] @ rotation[:2]
    lateral = np.c_[-headings.imag, headings.real] @ rotation[:2]
    rays = sines[..., None] * forward - cosines[..., None] * rotation[2]
    radial = cosines[..., None] * forward + sines[..., None] * rotation[2]
    perturbed = np.array([rays, rays + _DELTA_RADIANS * radial, rays + _DELTA_RADIANS * lateral])
    pixels = rig.lenses[index].project(perturbed) @ [1, 1j]
    by_radial, by_lateral = (pixels[1:] - pixels[0]) / _DELTA_RADIANS

    derivatives = np.zeros((len(camera) + 3, *depths.shape), complex)
    by_range = by_radial * ((depths - angular_radii * ranges) / distances**2)
    by_sideways = by_lateral * (sines / ranges)
    derivatives[_BODY_X] = by_range * headings.real - by_sideways * headings.imag
    derivatives[_BODY_Y] = by_range * headings.imag + by_sideways * headings.real
    derivatives[[X, Y]] = -derivatives[[_BODY_X, _BODY_Y]]
    derivatives[HEIGHT] = by_radial * (-(ranges + angular_radii * depths) / distances**2)
    derivatives[_HEAD_HEIGHT, 0] = -derivatives[HEIGHT, 0]
    derivatives[BOX_MARGIN] = by_radial * (signs / distances)
    derivatives[INTRINSICS] = rig.differentiate_intrinsics(index, rays, pixels[0])
    yaw = np.radians(camera[YAW])
    room_axes = {YAW: [0, 0, 1], PITCH: [-np.sin(yaw), np.cos(yaw), 0], ROLL: rotation[:, 0]}
    for column, room_axis in room_axes.items():
        axis = np.radians(room_axis @ rotation)
        derivatives[column] = by_radial * (lateral @ axis) - by_lateral * (radial @ axis)
    return pixels[0], derivatives
