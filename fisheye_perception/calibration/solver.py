"""Estimates lenses and poses from moving people, and rejects a result that may be wrong."""

from dataclasses import replace

import numpy as np

from fisheye_perception.calibration import registration
from fisheye_perception.calibration.bundle_adjustment import BundleAdjustmentResult, adjust_bundle
from fisheye_perception.calibration.registration import MIN_SHARED_BOXES, MORE_DATA_ADVICE
from fisheye_perception.calibration.report import Calibration, Residuals
from fisheye_perception.calibration.rig import BOX_MARGIN, Rig, select_samples
from fisheye_perception.errors import InputError
from fisheye_perception.fusion.camera_view import BODY_CENTER_HEIGHT_METERS
from fisheye_perception.geometry.image_circle import Circle
from fisheye_perception.geometry.lens import Lens
from fisheye_perception.geometry.pose import wrap_degrees
from fisheye_perception.types import Array, ImageSize, SynchronizedFrameSet

RIG_ANNEALING_METERS = (0.3, 0.15, 0.05, 0)
MIN_MOVING_BOXES = 30
MAX_ERROR_BOX_SIZES = 0.12
MAX_BOX_MARGIN_METERS = 0.3
MAX_POSITION_STDDEV_METERS = 0.5
MAX_POSITION_STDDEV_PER_METER = 0.05  # added for the distance from the first camera


def calibrate_cameras(
    frame_sets: list[SynchronizedFrameSet],
    height: float,
    lenses: dict[str, Lens] | None = None,
    circles: dict[str, Circle] | None = None,
    camera_names: list[str] | None = None,
) -> Calibration:
    """Return a calibration with the first camera `height` meters above the origin, at yaw 0.

    `lenses` stay fixed, and image `circles` are priors for the other cameras' lenses.
    `camera_names` selects and orders the cameras. Raises InputError, with the cause, if the boxes
    do not determine the result.
    """
    image_sizes: dict[str, ImageSize] = {}
    for frame_set in frame_sets:
        for name, observation in frame_set.observations.items():
            record_image_size(image_sizes, name, observation.boxes.image_size)
    if not (names := camera_names or list(image_sizes)):
        raise InputError("there are no frames to calibrate from")
    samples = select_samples(frame_sets, names)
    moving_counts = np.bincount(samples.camera_indices[samples.is_moving], minlength=len(names))
    if moving_counts.min() < MIN_MOVING_BOXES:
        name = names[moving_counts.argmin()]
        raise registration.CameraError(
            f"{name}: has {moving_counts.min()} boxes of moving people, and needs "
            f"{MIN_MOVING_BOXES}; {MORE_DATA_ADVICE}",
            [name],
        )
    optics = [(lenses or {}).get(name) or (circles or {}).get(name) for name in names]
    rig = Rig.from_prior([image_sizes[name] for name in names], optics, samples, height)
    result = adjust_bundle(rig, samples, np.arange(len(samples.boxes)), step_count=6)
    if len(names) > 1:
        rig = registration.register_cameras(result.rig, samples, names)
        rig = registration.refine_rig(rig, samples, RIG_ANNEALING_METERS)
        labels = registration.associate_samples(rig, samples)
        labels = registration.apply_identities(samples, labels)
        result = adjust_bundle(rig, samples, labels, step_count=8)
    calibration = Calibration({}, {}, {}, result.body_positions)
    for index, (name, pose) in enumerate(zip(names, result.rig.poses, strict=True)):
        calibration.lenses[name] = result.rig.lenses[index]
        calibration.poses[name] = replace(pose, yaw=wrap_degrees(pose.yaw))
        try:
            calibration.residuals[name] = _validate_camera(result, index)
        except InputError as error:
            raise registration.CameraError(f"{name}: {error}", [name]) from None
    if abs(box_margin := result.rig.parameters[0, BOX_MARGIN]) > MAX_BOX_MARGIN_METERS:
        cause = "tall" if box_margin > 0 else "short"
        raise InputError(f"{names[0]}: a height of {height:g} m makes people too {cause}")
    return calibration


def record_image_size(image_sizes: dict[str, ImageSize], name: str, size: ImageSize) -> None:
    """Store a camera's image size. Raises InputError if it is unknown or has changed."""
    if not all(size):
        raise InputError(f"{name}: its boxes lack the images' `width` and `height`")
    if (first_size := image_sizes.setdefault(name, size)) != size:
        raise InputError(
            f"{name}: its images change from {first_size[0]} x {first_size[1]} to "
            f"{size[0]} x {size[1]}; calibrate from images of one size"
        )


def _validate_camera(result: BundleAdjustmentResult, index: int) -> Residuals:
    """Return a camera's residuals, if they are small and its pose is well determined."""
    camera_counts = np.bincount(result.body_indices)[result.body_indices]
    is_shared = camera_counts >= min(len(result.rig.poses), 2)
    mask = is_shared & (result.samples.camera_indices == index)
    if mask.sum() < MIN_SHARED_BOXES:
        raise InputError(f"only {mask.sum()} of its boxes fit any calibration; {MORE_DATA_ADVICE}")
    median_error = float(np.median(result.pixel_errors[mask]))
    box_sizes = np.sqrt(result.samples.boxes.xywha[mask, 2:4].prod(1))
    if np.median(result.pixel_errors[mask] / box_sizes) > MAX_ERROR_BOX_SIZES:
        raise InputError(
            f"its reprojection error is {median_error:.0f} pixels; it moved during the capture, "
            "is not synchronized with the others, or does not look down through a fisheye lens"
        )
    stddev = _propagate_covariance(result.rig.select_cameras([index]), result.covariances[index])
    distance = np.hypot(*result.rig.parameters[index, :2])
    if not stddev < MAX_POSITION_STDDEV_METERS + MAX_POSITION_STDDEV_PER_METER * distance:
        raise InputError(f"its position uncertainty would be {stddev:.1f} m; {MORE_DATA_ADVICE}")
    degrees = float(np.degrees(median_error / np.mean(result.rig.lenses[index].focal)))
    return Residuals(int(mask.sum()), median_error, degrees, stddev)


def _propagate_covariance(rig: Rig, covariance: Array) -> float:
    """Return the RMS displacement, in meters, of a ring of floor points around a single camera."""
    ring = np.exp(2j * np.pi * np.arange(12) / 12)
    rays = np.c_[ring.real, ring.imag, np.full(12, -0.6)]
    pixels = rig.lenses[0].project(rays @ rig.poses[0].matrix)

    def intersect_floor(rig: Rig) -> Array:
        *origin, height = rig.poses[0].position
        rays = rig.lenses[0].unproject(pixels) @ rig.poses[0].matrix.T
        return origin - rays[:, :2] / rays[:, 2:] * (height - BODY_CENTER_HEIGHT_METERS)

    variances, axes = np.linalg.eigh(covariance)
    points = [intersect_floor(rig.with_offset(a)) for a in (axes * np.sqrt(variances.clip(0))).T]
    return float(np.sqrt(np.square(points - intersect_floor(rig)).sum() / len(pixels)))
