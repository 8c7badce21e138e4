"""Which cameras see which part of a zone or a line."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import compress
from typing import Literal

import numpy as np
import shapely

from fisheye_perception.config.room import RoomConfig
from fisheye_perception.config.zones import ShapeConfig, ZoneConfig
from fisheye_perception.fusion.camera_view import NOMINAL_IMAGE_SIZE, CameraView
from fisheye_perception.geometry.image_circle import Circle
from fisheye_perception.types import Array, ImageSize

SAMPLES_PER_SIDE = 20
MAX_COVERAGE_DEGREES = 70  # off axis; further out, only the camera with the best view covers
MIN_COVERAGE = 0.8
MAX_LISTED_DESKS = 3


def find_covering_cameras(
    points: Array, views: Mapping[str, CameraView], image_camera: str | None = None
) -> Array:
    """Return which of `views` cover each of (N, 2) `points`, as (cameras, N) booleans.

    The points are meters on the floor, or fractions of the image of `image_camera`.
    """
    if image_camera:
        is_covered = np.zeros((len(views), len(points)), bool)
        if image_camera in views:
            index = list(views).index(image_camera)
            is_covered[index] = views[image_camera].contains_image_points(points)
        return is_covered
    angles = np.array([view.compute_view_angles(points) for view in views.values()])
    return np.isfinite(angles) & (angles <= np.maximum(angles.min(0), MAX_COVERAGE_DEGREES))


class ShapeCoverage:
    """The cameras that cover each point of a regular sample of a shape.

    Attributes
    ----------
    fraction
        The part of the shape that any camera sees, from 0 to 1.
    """

    def __init__(self, shape: ShapeConfig, views: Mapping[str, CameraView]) -> None:
        is_covered = find_covering_cameras(sample_points(shape), views, shape.camera)
        self._camera_names = list(views)
        self._is_covered = is_covered
        self.fraction = float(is_covered.any(0).mean())

    def is_covered_by(self, camera_names: Collection[str]) -> bool:
        """Return whether these cameras cover most of the visible part. False if there is none."""
        is_selected = [name in camera_names for name in self._camera_names]
        return bool(self._is_covered[is_selected].any(0).mean() > self.fraction / 2)


@dataclass(frozen=True)
class CoverageGap:
    """A zone or line of which the cameras see only the fraction `coverage`, from 0 to 1.

    All unseen desks are one gap, whose `name` lists them.
    """

    kind: Literal["zone", "line", "desks"]
    name: str
    coverage: float

    @property
    def message(self) -> str:
        """The warning for the user."""
        if self.kind == "desks":
            return f"no camera sees these desks, so their state is unknown: {self.name}"
        label = f"{self.kind} {self.name!r}"
        if self.coverage:
            return f"the cameras see only {max(self.coverage, 0.01):.0%} of the {label}"
        effect = "its count is unknown" if self.kind == "zone" else "it counts no crossings"
        return f"no camera sees the {label}, so {effect}"


def has_known_views(room: RoomConfig) -> bool:
    """Return whether some camera counts, and none awaits CameraInfo or TF."""
    excluded = room.uncalibrated_cameras
    return excluded == room.unplaced_cameras and len(excluded) < len(room.cameras)


def find_coverage_gaps(
    room: RoomConfig, image_size: ImageSize = NOMINAL_IMAGE_SIZE, circle: Circle | None = None
) -> list[CoverageGap]:
    """Return the zones, lines and desks with less than `MIN_COVERAGE` in view and unmasked.

    `image_size` and `circle` describe a camera without a lens, as for `CameraView`.
    """
    if not has_known_views(room):
        return []
    excluded = room.unplaced_cameras
    views = {
        name: CameraView(camera, image_size, circle)
        for name, camera in room.cameras.items()
        if name not in excluded
    }
    gaps = [
        CoverageGap("zone", name, ShapeCoverage(zone, views).fraction)
        for name, zone in room.zones.items()
    ]
    gaps += [
        CoverageGap("line", name, ShapeCoverage(line, views).fraction)
        for name, line in room.lines.items()
    ]
    if names := _find_unseen_desks(room, views):
        text = ", ".join(map(repr, names[:MAX_LISTED_DESKS]))
        if len(names) > MAX_LISTED_DESKS:
            text += f" and {len(names) - MAX_LISTED_DESKS} more"
        gaps.append(CoverageGap("desks", text, 0.0))
    return [gap for gap in gaps if gap.coverage < MIN_COVERAGE]


def _find_unseen_desks(room: RoomConfig, views: Mapping[str, CameraView]) -> list[str]:
    unseen_names: list[str] = []
    for camera_name in dict.fromkeys(desk.camera for desk in room.desks.values()):
        names = [name for name, desk in room.desks.items() if desk.camera == camera_name]
        points = np.array([room.desks[name].points[0] for name in names])
        unseen_names += compress(names, ~find_covering_cameras(points, views, camera_name).any(0))
    return unseen_names


def sample_points(shape: ShapeConfig) -> Array:
    """Return (N, 2) points that are spread evenly over a zone, or along a line."""
    if not isinstance(shape, ZoneConfig):
        return np.linspace(shape.points[0], shape.points[1], SAMPLES_PER_SIDE)
    polygon = shapely.Polygon(shape.points)
    edges = np.linspace(polygon.bounds[:2], polygon.bounds[2:], SAMPLES_PER_SIDE + 1)
    grid = np.stack(np.meshgrid(*(edges[1:] + edges[:-1]).T / 2), 2)
    points = grid[shapely.contains_xy(polygon, grid[..., 0], grid[..., 1])]
    return np.r_[points, polygon.representative_point().coords]
