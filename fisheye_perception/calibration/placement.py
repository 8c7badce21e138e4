"""Solves a camera's pose from points that are matched between its image and the floor."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fisheye_perception.calibration import alignment
from fisheye_perception.calibration.alignment import FloorTransform
from fisheye_perception.config.camera import MAX_CAMERA_HEIGHT_METERS, MIN_CAMERA_HEIGHT_METERS
from fisheye_perception.errors import InputError
from fisheye_perception.geometry.lens import Lens
from fisheye_perception.geometry.pose import Pose
from fisheye_perception.types import Array, ComplexPoints

MIN_TILT_POINT_COUNT = 5  # with fewer, a tilt would hide a mismatched point
MAX_RESIDUAL_METERS = 0.5  # root mean square
_UNIT_POSE = Pose((0.0, 0.0, 1.0))


class PoseFit(NamedTuple):
    """A pose, and the meters by which it misses each floor point."""

    pose: Pose
    residuals: list[float]

    @property
    def rms_residual(self) -> float:
        """The root mean square of `residuals`."""
        return float(np.sqrt(np.mean(np.square(self.residuals))))


def solve_pose(lens: Lens, pixels: Array, floor_points: Array) -> PoseFit:
    """Return the pose that maps (N, 2) `pixels` to (N, 2) `floor_points`, in meters.

    Below `MIN_TILT_POINT_COUNT` points, the camera is taken to look straight down. Raises
    InputError if the points are degenerate, mirrored or inconsistent.
    """
    rays, target = lens.unproject(pixels), floor_points @ [1, 1j]
    _validate_points(rays, target)
    fit = _fit_pose(rays, target)
    if not fit.rms_residual <= MAX_RESIDUAL_METERS:
        # Three points often fit their mirror image by chance.
        is_mirrored = _fit_pose(rays, target.conj()).rms_residual < MAX_RESIDUAL_METERS / 2
        cause = (
            "they are mirrored; check their order, and whether the camera flips its image"
            if is_mirrored
            else f"check point {np.argmax(fit.residuals) + 1}, or add more for a tilted camera"
        )
        raise InputError(
            f"the points miss by {fit.rms_residual:.2f} m, and the limit is "
            f"{MAX_RESIDUAL_METERS:g} m: {cause}"
        )
    if not MIN_CAMERA_HEIGHT_METERS <= fit.pose.position[2] <= MAX_CAMERA_HEIGHT_METERS:
        raise InputError(
            f"the points put the camera {fit.pose.position[2]:.1f} m above the floor; expected "
            f"{MIN_CAMERA_HEIGHT_METERS:g} to {MAX_CAMERA_HEIGHT_METERS:g}. Check the plan's scale"
        )
    return fit


def _validate_points(rays: Array, target: ComplexPoints) -> None:
    if (count := alignment.count_distinct_points(target)) < alignment.MIN_POINT_COUNT:
        raise InputError(
            f"needs at least {alignment.MIN_POINT_COUNT} points that are "
            f"{alignment.MIN_SEPARATION_METERS:g} m apart on the floor, and has {count}"
        )
    if rays[:, 2].min() < np.cos(np.radians(alignment.MAX_NADIR_DEGREES)):
        raise InputError(
            f"point {rays[:, 2].argmin() + 1} is over {alignment.MAX_NADIR_DEGREES} degrees from "
            "the image's center; choose one nearer to the camera"
        )
    # The lowest camera gives the image points their smallest extent on the floor.
    source = MIN_CAMERA_HEIGHT_METERS * _intersect_floor(rays, _UNIT_POSE)
    for points, frame in ((target, "on the floor"), (source, "in the image")):
        offsets = np.c_[points.real, points.imag] - [points.real.mean(), points.imag.mean()]
        minor_axis = np.linalg.svd(offsets, full_matrices=False)[2][-1]
        if np.ptp(offsets @ minor_axis) < alignment.MIN_SEPARATION_METERS:
            raise InputError(f"the points are nearly on one line {frame}; add one to its side")


def _intersect_floor(rays: Array, pose: Pose) -> ComplexPoints:
    """Return the floor points of optical `rays`, relative to the point below the camera."""
    x, y, z = (rays @ pose.matrix.T).T
    return (x + 1j * y) * pose.position[2] / np.maximum(-z, 1e-3)


def _fit_pose(rays: Array, target: ComplexPoints) -> PoseFit:
    """For a given tilt, the position, height and yaw are a similarity, which has a closed form."""
    from scipy.optimize import least_squares  # slow to import

    weights = rays[:, 2] ** 2  # a pixel covers more floor further out

    def fit_similarity(tilt: Array) -> tuple[Pose, ComplexPoints]:
        pose = replace(_UNIT_POSE, pitch=float(tilt[0]), roll=float(tilt[1]))
        source = _intersect_floor(rays, pose)
        transform = FloorTransform.from_points(source, target, weights, with_scale=True)
        return transform.transform_pose(pose), transform.transform_points(source) - target

    tilt = np.zeros(2)
    if alignment.count_distinct_points(target) >= MIN_TILT_POINT_COUNT:
        tilt = least_squares(
            lambda tilt: (fit_similarity(tilt)[1] * np.sqrt(weights)).view(float), tilt
        ).x
    pose, errors = fit_similarity(tilt)
    return PoseFit(pose, np.abs(errors).tolist())
