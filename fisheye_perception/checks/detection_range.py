"""Where people are large enough to detect, and which zones, lines and desks lie beyond that.

A person's size is the square root of their box's area, in pixels.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress

import numpy as np

from fisheye_perception.checks.cameras import ProbeResult
from fisheye_perception.checks.results import OK, SKIPPED, WARNING, CheckResult
from fisheye_perception.config.room import SHAPE_KEYS, RoomConfig
from fisheye_perception.config.zones import ShapeConfig
from fisheye_perception.detection.backends.compact import TARGET_CIRCLE_DIAMETER
from fisheye_perception.errors import InputError
from fisheye_perception.fusion.camera_view import (
    BODY_CENTER_HEIGHT_METERS,
    UNCALIBRATED_POSE,
    ZERO_VISIBILITY_DEGREES,
    CameraView,
)
from fisheye_perception.geometry.image_circle import Circle
from fisheye_perception.geometry.lens import Lens
from fisheye_perception.geometry.pose import Pose
from fisheye_perception.occupancy.coverage import MIN_COVERAGE, sample_points
from fisheye_perception.types import Array

MIN_PERSON_PIXELS = 24  # below it, over a fifth of people are lost: see bench/person_size.py
BODY_DIAMETER_METERS = 0.85  # of a sphere that appears as large as the median box of FRIDA
MAX_RESOLVED_DIAMETER = 2 * TARGET_CIRCLE_DIAMETER  # the model reduces a larger image circle
MAX_LISTED_SHAPES = 12
_ANGLE_STEP_RADIANS = 1e-3
_ADVICE = "Use a stream of a higher resolution, or add a camera nearer to it."


def compute_person_sizes(lens: Lens, pose: Pose, rays: Array) -> Array:
    """Return the sizes of people on (..., 3) unit `rays` of the optical frame; 0 off the floor."""
    angles = np.arccos(rays[..., 2].clip(-1, 1)).clip(_ANGLE_STEP_RADIANS)
    radii = lens.compute_radii(angles)
    radial_scales = (lens.compute_radii(angles + _ANGLE_STEP_RADIANS) - radii) / _ANGLE_STEP_RADIANS
    area_scales = math.prod(lens.focal) * radial_scales * radii / np.sin(angles)
    reduction = min(MAX_RESOLVED_DIAMETER / (2 * min(Circle.from_lens(lens).radii)), 1)
    drop = max(pose.position[2] - BODY_CENTER_HEIGHT_METERS, BODY_DIAMETER_METERS / 2)
    inverse_distances = (rays @ -pose.matrix[2]).clip(0) / drop
    sizes: Array = BODY_DIAMETER_METERS * inverse_distances * np.sqrt(area_scales.clip(0))
    return reduction * sizes


def compute_detection_radius(lens: Lens, height: float) -> float:
    """Return the meters along the floor within which people have `MIN_PERSON_PIXELS`.

    The camera looks straight down from `height` meters, and `lens.size` is its resolution. The
    radius is at most `compute_view_radius(height)`, and 0 if people are too small everywhere.
    """
    pose = Pose((0.0, 0.0, height))
    distances = np.linspace(0, compute_view_radius(height), 1000)
    rays = _get_rays(pose, np.c_[distances, np.zeros_like(distances)])
    is_large = compute_person_sizes(lens, pose, rays) >= MIN_PERSON_PIXELS
    return float(distances[np.logical_and.accumulate(is_large)].max(initial=0))


def compute_view_radius(height: float) -> float:
    """Return the meters along the floor beyond which people hide one another, at any resolution."""
    drop = max(height - BODY_CENTER_HEIGHT_METERS, 0)
    return drop * math.tan(math.radians(ZERO_VISIBILITY_DEGREES))


def find_lenses(room: RoomConfig, probes: Mapping[str, ProbeResult]) -> dict[str, Lens]:
    """Return each camera's lens at its probed resolution, or else a 180-degree one in its circle.

    A camera that has neither a usable `lens` nor a visible image circle is omitted.
    """
    lenses = {}
    for name in room.image_cameras:
        lens = room.cameras[name].lens
        probe = probes.get(name, ProbeResult())
        if lens:
            with suppress(InputError):  # another aspect ratio, which `check_camera` reports
                lenses[name] = lens.resize(probe.image_size) if probe.images else lens
        elif circle := probe.circle:
            x_focal, y_focal = (radius / (math.pi / 2) for radius in circle.radii)
            lenses[name] = Lens(probe.image_size, circle.center, (x_focal, y_focal))
    return lenses


def is_too_small(lens: Lens, pose: Pose | None, points: Array) -> Array:
    """Return whether people are too small at (..., 2) fractions of the image size."""
    rays = lens.unproject(points * lens.size)
    return compute_person_sizes(lens, pose or UNCALIBRATED_POSE, rays) < MIN_PERSON_PIXELS


def check_detection_range(room: RoomConfig, name: str, lens: Lens | None) -> CheckResult:
    """Report how far a camera detects people: in meters only if it has a pose."""
    if not lens:
        return CheckResult(
            SKIPPED, name, "its range is unknown without a `lens` or an image circle"
        )
    pose = room.cameras[name].pose
    height = (pose or UNCALIBRATED_POSE).position[2]
    radius = compute_detection_radius(lens, height)
    condition = f"at its height of {height:.1f} m" if pose else f"if it is {height:g} m high"
    if not radius:
        message = f"{condition}, people are too small to detect everywhere"
        return CheckResult(WARNING, name, message, "Raise its resolution, or mount it lower.")
    degrees = math.degrees(math.atan2(radius, height - BODY_CENTER_HEIGHT_METERS))
    extent = f"within {radius:.1f} m" if pose else f"up to {degrees:.0f} degrees off its axis"
    reason = "are too small" if radius < compute_view_radius(height) else "hide one another"
    message = f"{condition}, it detects people {extent}; further out they {reason}"
    return CheckResult(OK, name, message)


def check_shape_ranges(room: RoomConfig, lenses: Mapping[str, Lens]) -> Iterator[CheckResult]:
    """Warn of the shapes in which people are in view, but too small for every camera."""
    views = {name: CameraView(room.cameras[name], lens.size) for name, lens in lenses.items()}
    for key in SHAPE_KEYS:
        fractions = {
            name: _compute_small_fraction(room, shape, lenses, views)
            for name, shape in getattr(room, key).items()
        }
        labels = [
            repr(name) if key == "desks" else f"{name!r} ({fraction:.0%} of it)"
            for name, fraction in fractions.items()
            if fraction > 1 - MIN_COVERAGE
        ]
        if len(labels) > MAX_LISTED_SHAPES:
            labels[MAX_LISTED_SHAPES:] = [f"and {len(labels) - MAX_LISTED_SHAPES} more"]
        if labels:
            kind = key if len(labels) > 1 else key.removesuffix("s")
            message = f"people are too small to detect at the {kind} {', '.join(labels)}"
            yield CheckResult(WARNING, "areas", message, _ADVICE)


def _compute_small_fraction(
    room: RoomConfig,
    shape: ShapeConfig,
    lenses: Mapping[str, Lens],
    views: Mapping[str, CameraView],
) -> float:
    """Return 0 if a camera that may see the shape has an unknown lens."""
    points = sample_points(shape) if len(shape.points) > 1 else np.array(shape.points)
    placed_names = [name for name in room.cameras if name not in room.uncalibrated_cameras]
    is_seen, is_large = np.zeros((2, len(points)), bool)
    for name in [shape.camera] if shape.camera else placed_names:
        if name not in lenses:
            return 0.0
        lens, pose = lenses[name], room.cameras[name].pose or UNCALIBRATED_POSE
        if shape.camera:
            is_in_view = views[name].contains_image_points(points)
            rays = lens.unproject(points * lens.size)
        else:
            is_in_view = np.isfinite(views[name].compute_view_angles(points))
            rays = _get_rays(pose, points)
        is_seen |= is_in_view
        is_large |= is_in_view & (compute_person_sizes(lens, pose, rays) >= MIN_PERSON_PIXELS)
    return float((is_seen & ~is_large).mean())


def _get_rays(pose: Pose, positions: Array) -> Array:
    """Return the unit rays to people at (N, 2) floor positions."""
    rays = pose.to_optical(np.c_[positions, np.full(len(positions), BODY_CENTER_HEIGHT_METERS)])
    unit_rays: Array = rays / np.linalg.norm(rays, axis=1, keepdims=True).clip(1e-9)
    return unit_rays
