"""The region of interest in a camera's image."""

from collections.abc import Iterable
from functools import cached_property, lru_cache
from pathlib import Path

import cv2
import numpy as np

from fisheye_perception.config.camera import CameraConfig
from fisheye_perception.config.zones import Point
from fisheye_perception.errors import InputError, prefix_errors
from fisheye_perception.faults import FaultCode
from fisheye_perception.geometry.image_circle import Circle
from fisheye_perception.io.frame import CameraFaultError
from fisheye_perception.io.image_codec import decode_unchanged, read_image_bytes
from fisheye_perception.types import Array, Boxes, ImageSize

GRID_SIDE = 64
MAX_RELATIVE_RADIUS = 0.95  # no box is centered nearer to the rim
_GRID_POINTS = np.mgrid[0.5:GRID_SIDE, 0.5:GRID_SIDE].T.reshape(-1, 2)  # x and y, row by row
_INSCRIBED_CIRCLE = Circle.from_image_size((1, 1))


class Mask:
    """The light part of an image file of any size, minus polygons in normalized coordinates."""

    def __init__(
        self, path: Path | None, excluded_polygons: Iterable[tuple[Point, ...]] = ()
    ) -> None:
        self._bitmap = _read_bitmap(path) if path else np.ones((1, 1), bool)
        self._excluded_polygons = [np.array(polygon, np.float32) for polygon in excluded_polygons]

    @classmethod
    def from_config(cls, camera: CameraConfig) -> "Mask | None":
        """Return the camera's mask, or None if it has neither `mask` nor `exclude`."""
        path = Path(camera.mask) if camera.mask else None
        return cls(path, camera.exclude.values()) if path or camera.exclude else None

    def contains(self, points: Array, image_size: ImageSize) -> Array:
        """Return which `points` (N x 2, in pixels of `image_size`) are in the region."""
        size = np.array(self._bitmap.shape[::-1])
        normalized = points / image_size
        x, y = (normalized * size).astype(int).clip(0, size - 1).T
        is_inside = self._bitmap[y, x]
        for polygon in self._excluded_polygons:
            signs = [cv2.pointPolygonTest(polygon, point, False) for point in normalized.tolist()]
            is_inside &= np.less(signs, 0)
        return is_inside

    def select_boxes(self, boxes: Boxes) -> Boxes:
        """Return the boxes centered in the region; all of them if their image size is unknown.

        Raises CameraFaultError if the region is empty.
        """
        self.require_region()
        if not all(boxes.image_size):
            return boxes
        boxes = boxes[boxes.get_valid_mask()]
        return boxes[self.contains(boxes.xywha[:, :2], boxes.image_size)]

    def require_region(self, circle: Circle = _INSCRIBED_CIRCLE) -> None:
        """Raise CameraFaultError if the region `is_empty`."""
        if self.is_empty(circle):
            message = "its `mask` and `exclude` hide the whole image"
            raise CameraFaultError(FaultCode.IMAGE_EXCLUDED, message)

    @cached_property
    def grid(self) -> Array:
        """Whether each cell of a grid of `GRID_SIDE` x `GRID_SIDE` is in the region."""
        return self.contains(_GRID_POINTS, (GRID_SIDE, GRID_SIDE)).reshape(GRID_SIDE, GRID_SIDE)

    def is_empty(self, circle: Circle = _INSCRIBED_CIRCLE) -> bool:
        """Return whether the region misses the image `circle`, in normalized coordinates."""
        return not self.grid[compute_grid_radii(circle) < MAX_RELATIVE_RADIUS].any()


@lru_cache
def compute_grid_radii(circle: Circle) -> Array:
    """Return each grid cell's distance from the center of a normalized `circle`, in radii."""
    return circle.get_relative_radii(_GRID_POINTS / GRID_SIDE).reshape(GRID_SIDE, GRID_SIDE)


def _read_bitmap(path: Path) -> Array:
    if not path.is_file():
        raise InputError(f"{path}: the mask is not a readable image")
    data = read_image_bytes(path)
    with prefix_errors(f"{path}: the mask"):
        channels = np.atleast_3d(decode_unchanged(data))
    brightness = channels[..., :3].max(2)
    # Relative to the maximum, so that 0/1, 8-bit and 16-bit masks all work.
    bitmap = brightness > brightness.max() / 2
    if channels.shape[2] == 4:
        bitmap &= channels[..., 3] > channels[..., 3].max() / 2
    if not bitmap.any():
        raise InputError(f"{path}: the mask hides everything; paint the region of interest white")
    return bitmap
