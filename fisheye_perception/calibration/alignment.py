"""Aligns a calibration with measured control points, or with the room file's previous frame."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field

from fisheye_perception.calibration.report import Calibration
from fisheye_perception.config.base import BaseConfig
from fisheye_perception.config.loader import read_yaml, validate_config
from fisheye_perception.config.zones import MAX_COORDINATE_METERS
from fisheye_perception.errors import InputError, prefix_errors
from fisheye_perception.geometry.pose import Pose, wrap_degrees
from fisheye_perception.types import Array, ComplexPoints

LANDMARK_DISTANCE_METERS = 6.0  # from a camera to the landmark that represents its yaw
INLIER_METERS = 0.3
INLIER_METERS_PER_METER = 0.02  # added, as the scales of two calibrations differ
MAX_TILT_CHANGE_DEGREES = 3.0
MAX_POINT_COUNT = 200
MIN_POINT_COUNT = 3  # any two fit exactly
MIN_SEPARATION_METERS = 0.5
POSITION_STDDEV_METERS = 0.08  # of the measurement and the camera's position together
RAY_STDDEV_RADIANS = np.radians(0.4)  # of the pixel and the lens together
MAX_Z_SCORE = 3.0
MAX_NADIR_DEGREES = 80  # beyond it, one pixel covers too much floor
MAX_SCALE = 1.25

Poses = dict[str, Pose]
_Coordinate = Annotated[float, Field(ge=-MAX_COORDINATE_METERS, le=MAX_COORDINATE_METERS)]


@dataclass(frozen=True)
class FloorTransform:
    """The 2D similarity `factor * z + translation`. `factor` holds the rotation and the scale."""

    factor: complex = 1
    translation: complex = 0

    @classmethod
    def from_points(
        cls, source: ComplexPoints, target: ComplexPoints, weights: Array, *, with_scale: bool
    ) -> "FloorTransform":
        """Return the weighted least-squares (Procrustes) transform from `source` to `target`."""
        source_mean, target_mean = np.average([source, target], axis=1, weights=weights)
        covariance = (weights * np.conj(source - source_mean) * (target - target_mean)).sum()
        variance = max((weights * np.abs(source - source_mean) ** 2).sum(), 1e-12)
        factor = covariance / variance if with_scale else np.exp(1j * np.angle(covariance))
        return cls(complex(factor), complex(target_mean - factor * source_mean))

    def get_inverse(self) -> "FloorTransform":
        """Return the inverse transform."""
        return FloorTransform(1 / self.factor, -self.translation / self.factor)

    def transform_points(self, points: ComplexPoints) -> ComplexPoints:
        """Return floor points in the target frame."""
        return self.factor * points + self.translation

    def transform_pose(self, pose: Pose) -> Pose:
        """Return a pose in the target frame. The height scales with the floor."""
        x, y, height = pose.position
        point = self.factor * complex(x, y) + self.translation
        yaw = wrap_degrees(pose.yaw + float(np.angle(self.factor, deg=True)))
        return replace(pose, position=(point.real, point.imag, height * abs(self.factor)), yaw=yaw)

    def transform_calibration(self, calibration: Calibration) -> Calibration:
        """Return a calibration in the target frame."""
        poses = {name: self.transform_pose(pose) for name, pose in calibration.poses.items()}
        residuals = {
            name: errors._replace(position_stddev=errors.position_stddev * abs(self.factor))
            for name, errors in calibration.residuals.items()
        }
        positions = self.transform_points(calibration.person_positions)
        return Calibration(calibration.lenses, poses, residuals, positions)


class AlignedCalibration(NamedTuple):
    """A calibration in its output frame."""

    calibration: Calibration
    notes: list[str]  # for the user
    omitted_poses: Poses  # new poses of cameras that were not calibrated
    manual_names: Collection[str] = ()  # calibrated cameras whose position remains approximate


def check_shared_cameras(names: Collection[str], old_poses: Poses) -> None:
    """Raise InputError if cameras are omitted, and too few others can recover their frame."""
    if old_poses.keys() - names and len(old_poses.keys() & names) < 2:
        raise _make_frame_error(names, old_poses, "fewer than two cameras have a pose in the file")


def align_with_old_frame(
    calibration: Calibration, old_poses: Poses, shape_names: Collection[str] = ()
) -> AlignedCalibration:
    """Return the calibration in the frame of `old_poses`, if that can be recovered.

    If not, raise InputError if omitted cameras or the floor shapes `shape_names` are in that frame.
    """
    poses = calibration.poses
    check_shared_cameras(poses, old_poses)
    if recovery := _recover_old_frame(poses, old_poses):
        transform, moved_names = recovery
        note = f"Frame: the file's. Moved or rotated since: {', '.join(moved_names) or 'none'}."
        if len(shared_names := poses.keys() & old_poses) == 1:
            note = f"Frame: the file's, assuming that {shared_names.pop()}'s pose is unchanged."
        return AlignedCalibration(transform.transform_calibration(calibration), [note], {})
    if old_poses.keys() - poses:
        raise _make_frame_error(poses, old_poses, "too few cameras match their pose in the file")
    if old_poses and shape_names:
        raise InputError(
            f"the zones and lines {', '.join(map(repr, shape_names))} would be left in another "
            "frame, as too few cameras match their pose in the file. Give --points in the file's "
            "frame, or write to a new file with -o and redraw them"
        )
    notes = [f"Frame: {next(iter(poses))} is above the origin, with a yaw of 0."]
    if old_poses:
        notes.append("This is a new frame: too few cameras match their pose in the file.")
    return AlignedCalibration(calibration, notes, {})


def align_with_poses(calibration: Calibration, old_poses: Poses, measured: Poses) -> Calibration:
    """Return the calibration in the frame of `old_poses`, of which `measured` are precise.

    Without a precise one, this is the least-squares fit to the manual poses.
    """
    poses = calibration.poses
    if measured.keys().isdisjoint(poses):
        source, target = _get_shared_landmarks(poses, old_poses)
        weights = np.ones(len(source))
        transform = FloorTransform.from_points(source, target, weights, with_scale=False)
    elif recovery := _recover_old_frame(poses, measured):
        transform, _ = recovery
    else:
        raise InputError(
            f"too few of {', '.join(poses)} match their pose in the file to recover its frame. "
            "Place them on the dashboard first, or give --points in the file's frame"
        )
    return transform.transform_calibration(calibration)


def align_with_building(
    calibration: Calibration, old_poses: Poses, transform: FloorTransform
) -> AlignedCalibration:
    """Apply the control points' `transform`, also to omitted cameras if they need it."""
    aligned = transform.transform_calibration(calibration)
    result = AlignedCalibration(aligned, ["Frame: the control points'."], {})
    omitted = [name for name in old_poses if name not in calibration.poses]
    new_landmarks, old_landmarks = _get_shared_landmarks(aligned.poses, old_poses)
    errors = np.abs(new_landmarks - old_landmarks).reshape(-1, 2).max(1)
    if not omitted or np.count_nonzero(errors <= INLIER_METERS) > 1:
        return result
    if len(errors) > 1 and (recovery := _recover_old_frame(calibration.poses, old_poses)):
        result.notes.append(f"Not calibrated, but moved into this frame: {', '.join(omitted)}.")
        for name in omitted:
            pose = recovery[0].get_inverse().transform_pose(old_poses[name])
            result.omitted_poses[name] = transform.transform_pose(pose)
    else:
        result.notes.append(f"Unchanged, and assumed to be in this frame: {', '.join(omitted)}.")
    return result


def _recover_old_frame(new: Poses, old: Poses) -> tuple[FloorTransform, list[str]] | None:
    """Return the transform to the old frame by exhaustive RANSAC, and the cameras that moved.

    Any one camera fits any frame, so of several, at least two must have kept their position.
    """
    if not (names := [name for name in new if name in old]):
        return None
    source, target = _get_shared_landmarks(new, old)
    hypotheses = []
    for pair in map(list, combinations(range(len(source)), 2)):
        transform = FloorTransform.from_points(
            source[pair], target[pair], np.ones(2), with_scale=False
        )
        errors = np.abs(transform.transform_points(source) - target)
        distances = np.abs(source - source[pair].mean())
        is_inlier = errors <= INLIER_METERS + INLIER_METERS_PER_METER * distances
        hypotheses.append(((is_inlier.sum(), -errors[is_inlier].sum()), is_inlier))
    _, is_inlier = max(hypotheses, key=lambda hypothesis: hypothesis[0])
    if is_inlier.sum() < min(3, len(source)):
        return None
    moved_names = []
    for name, is_unmoved in zip(names, is_inlier.reshape(-1, 2).all(1), strict=True):
        tilt = np.hypot(new[name].pitch - old[name].pitch, new[name].roll - old[name].roll)
        if not is_unmoved or tilt > MAX_TILT_CHANGE_DEGREES:
            moved_names.append(name)
    return FloorTransform.from_points(source, target, is_inlier, with_scale=False), moved_names


def _get_shared_landmarks(new: Poses, old: Poses) -> tuple[ComplexPoints, ComplexPoints]:
    """Return two floor points per shared camera, in each frame: one below it and one ahead."""
    landmarks = []
    for poses in (new, old):
        shared = [poses[name] for name in new if name in old]
        origins = np.array([complex(*pose.position[:2]) for pose in shared])
        headings = np.exp(1j * np.radians([pose.yaw for pose in shared]))
        landmarks.append(np.c_[origins, origins + LANDMARK_DISTANCE_METERS * headings].ravel())
    return landmarks[0], landmarks[1]


def _make_frame_error(names: Collection[str], old_poses: Poses, cause: str) -> InputError:
    omitted = ", ".join(name for name in old_poses if name not in names)
    return InputError(
        f"{omitted} would be left in another frame, as {cause}. Calibrate all cameras together, "
        "give --points in the file's frame, or write to a new file"
    )


class ControlPoint(BaseConfig):
    """A floor position in meters: at a camera's pixel, or without one directly below it."""

    camera: str
    pixel: tuple[_Coordinate, _Coordinate] | None = None
    floor: tuple[_Coordinate, _Coordinate]


class _PointsFile(BaseConfig):
    points: Annotated[dict[str, ControlPoint], Field(max_length=MAX_POINT_COUNT)]


class ControlPointFit(NamedTuple):
    """The transform to the building's frame, and each point's residual in meters."""

    transform: FloorTransform
    residuals: dict[str, float]
    is_collinear: bool  # their mirror image fits too

    def format_lines(self) -> list[str]:
        """Return the report for the user."""
        residuals = ", ".join(f"{name} {error:.2f}" for name, error in self.residuals.items())
        lines = [f"Control point residuals in meters: {residuals}."]
        if abs((scale := abs(self.transform.factor)) - 1) > 1e-6:
            lines.append(f"They scale all lengths, including heights, by {scale:.3f}.")
        if self.is_collinear:
            lines.append("They are nearly collinear, which hides swapped axes: check the plan.")
        return lines


def read_control_points(path: Path, camera_names: Collection[str]) -> dict[str, ControlPoint]:
    """Read and validate a points file, and return its points by name."""
    raw_config = read_yaml(path)
    with prefix_errors(str(path)):
        points = validate_config(_PointsFile, raw_config).points
        for name, point in points.items():
            if point.camera not in camera_names:
                raise InputError(
                    f"points.{name}.camera: {point.camera!r} is none of the cameras "
                    f"that are being calibrated: {', '.join(camera_names)}"
                )
        positions = np.array([complex(*point.floor) for point in points.values()])
        if (count := count_distinct_points(positions)) < MIN_POINT_COUNT:
            raise InputError(
                f"needs at least {MIN_POINT_COUNT} points that are {MIN_SEPARATION_METERS:g} m "
                f"apart, and has {count}"
            )
    return points


def fit_control_points(
    calibration: Calibration, points: dict[str, ControlPoint]
) -> ControlPointFit:
    """Fit a rigid transform, or a similarity if the scale error is significant."""
    projections = [_project_point(calibration, name, point) for name, point in points.items()]
    source, stddevs = map(np.array, zip(*projections, strict=True))
    target = np.array([complex(*point.floor) for point in points.values()])
    weights = stddevs**-2
    mirror_fits = (_compute_errors(source, target.conj(), weights) <= MAX_Z_SCORE * stddevs).all()
    if (_compute_errors(source, target, weights) > MAX_Z_SCORE * stddevs).any():
        if mirror_fits:
            raise InputError(
                "the points are mirrored: seen from above, y must point 90 degrees "
                "counterclockwise from x. Are x and y swapped, or does a camera flip its image?"
            )
        raise InputError(_describe_outliers(list(points), source, target, stddevs))
    transform = FloorTransform.from_points(source, target, weights, with_scale=True)
    if not 1 / MAX_SCALE <= (scale := abs(transform.factor)) <= MAX_SCALE:
        raise InputError(
            f"the points are {scale:.3g} times as far apart as the cameras measure: "
            "are they in meters, and is --height correct?"
        )
    scale_precision = (weights * np.abs(source - np.average(source, weights=weights)) ** 2).sum()
    if abs(scale - 1) * np.sqrt(scale_precision) < 1:
        transform = FloorTransform.from_points(source, target, weights, with_scale=False)
    residuals = np.abs(transform.transform_points(source) - target).tolist()
    return ControlPointFit(transform, dict(zip(points, residuals, strict=True)), bool(mirror_fits))


def _project_point(
    calibration: Calibration, name: str, point: ControlPoint
) -> tuple[complex, float]:
    """Return the point's position in the calibration's frame, and its standard deviation."""
    lens, pose = calibration.lenses[point.camera], calibration.poses[point.camera]
    origin = complex(*pose.position[:2])
    if point.pixel is None:
        return origin, POSITION_STDDEV_METERS
    prefix = f"points.{name}.pixel: {point.pixel[0]:g}, {point.pixel[1]:g}"
    if not all(0 <= value <= side for value, side in zip(point.pixel, lens.size, strict=True)):
        raise InputError(f"{prefix} is outside the image of {lens.size[0]} x {lens.size[1]}")
    x, y, z = pose.matrix @ lens.unproject(np.array(point.pixel))
    if -z < np.cos(np.radians(MAX_NADIR_DEGREES)):
        raise InputError(f"{prefix} is over {MAX_NADIR_DEGREES} degrees from straight down")
    distance = pose.position[2] / -z
    stddev = np.hypot(POSITION_STDDEV_METERS, RAY_STDDEV_RADIANS * distance / z)
    return origin + complex(x, y) * distance, float(stddev)


def count_distinct_points(positions: ComplexPoints) -> int:
    """Return how many positions are `MIN_SEPARATION_METERS` or more from all earlier ones."""
    distances = np.abs(positions[:, None] - positions)
    return int((~np.tril(distances < MIN_SEPARATION_METERS, -1).any(1)).sum())


def _compute_errors(source: ComplexPoints, target: ComplexPoints, weights: Array) -> Array:
    """Return residuals in the source's units, so that a wrong unit is not an inconsistency."""
    transform = FloorTransform.from_points(source, target, weights, with_scale=True)
    return np.abs(transform.transform_points(source) - target) / max(abs(transform.factor), 1e-12)


def _describe_outliers(names: list[str], source: Array, target: Array, stddevs: Array) -> str:
    """Name the outlier, if leave-one-out fits identify exactly one."""
    outliers = {}
    for index, mask in enumerate(~np.eye(len(names), dtype=bool)):
        errors = _compute_errors(source, target, np.where(mask, stddevs**-2, 0))
        is_consistent = (errors / stddevs)[mask].max() <= MAX_Z_SCORE
        if is_consistent and count_distinct_points(target[mask]) >= MIN_POINT_COUNT:
            outliers[names[index]] = errors[index]
    if len(outliers) == 1:
        name, error = outliers.popitem()
        return f"points.{name}: is {error:.2f} m from the position that the other points imply"
    max_error = _compute_errors(source, target, stddevs**-2).max()
    return (
        f"the points are inconsistent by up to {max_error:.2f} m: check "
        f"{', '.join(outliers) or 'every pixel and measurement'}, and that all are on the floor"
    )
