"""Projections of a ceiling fisheye in which people look as they do in ordinary photos.

People stand along the image's radii. A Mercator strip of the ring shows them upright and keeps
their shape; a small patch covers the center, which the strip leaves out. The lens is taken as
equidistant, with 90 degrees at the rim.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property

import cv2
import numpy as np

from fisheye_perception.geometry.boxes import compute_half_axes
from fisheye_perception.geometry.image_circle import Circle
from fisheye_perception.types import Array, BgrImage, ImageSize

BLOCK_PIXELS = 32  # the network's coarsest stride, which its projections' sides are multiples of
WRAP_MARGIN_PIXELS = 64  # repeated on each side, so that someone on the seam is complete


class Projection(ABC):
    """A resampling of the image. Disc coordinates put the lens's rim on the unit circle."""

    size: ImageSize

    def __init__(self, circle: Circle) -> None:
        self.circle = circle

    @abstractmethod
    def _to_disc(self, x: Array, y: Array) -> tuple[Array, Array]: ...

    @abstractmethod
    def _from_disc(self, x: Array, y: Array) -> tuple[Array, Array]: ...

    def is_primary(self, points: Array) -> Array:
        """Return a mask of the projection's points (N x 2) that do not only repeat others."""
        return np.ones(len(points), bool)

    def to_image(self, points: Array) -> Array:
        """Return the image's pixels for the projection's pixels (... x 2)."""
        disc = np.stack(self._to_disc(points[..., 0], points[..., 1]), -1)
        return disc * self.circle.radii + self.circle.center

    def from_image(self, points: Array) -> Array:
        """Return the projection's pixels for the image's pixels (... x 2)."""
        disc = (points - self.circle.center) / self.circle.radii
        return np.stack(self._from_disc(disc[..., 0], disc[..., 1]), -1)

    def get_off_axis_degrees(self, points: Array) -> Array:
        """Return the angle from the lens's axis of the projection's pixels (... x 2)."""
        return 90 * np.hypot(*self._to_disc(points[..., 0], points[..., 1]))

    def compute_maps(self, columns: Array, rows: Array) -> tuple[Array, Array]:
        """Return `cv2.remap`'s maps for a grid of the projection's coordinates."""
        disc = self._to_disc(*np.meshgrid(columns.astype("f4"), rows.astype("f4"), sparse=True))
        x, y = np.broadcast_arrays(*disc)
        x_map = x * self.circle.radii[0] + (self.circle.center[0] - 0.5)
        y_map = y * self.circle.radii[1] + (self.circle.center[1] - 0.5)
        return np.asarray(x_map, np.float32), np.asarray(y_map, np.float32)

    @cached_property
    def _maps(self) -> tuple[Array, Array]:
        x, y = self.compute_maps(np.arange(self.size[0]) + 0.5, np.arange(self.size[1]) + 0.5)
        return cv2.convertMaps(x, y, cv2.CV_16SC2)

    def render(self, image: BgrImage, columns: slice = slice(None)) -> BgrImage:
        """Return the dewarped `image`, or only some `columns` of it."""
        integer_map, fraction_map = self._maps
        return cv2.remap(image, integer_map[:, columns], fraction_map[:, columns], cv2.INTER_LINEAR)


class Strip(Projection):
    """A ring from `outer_degrees` to about `inner_degrees` off the axis, unrolled."""

    def __init__(
        self,
        circle: Circle,
        ring_width: int,
        outer_degrees: float,
        inner_degrees: float,
        wrap_margin: int = WRAP_MARGIN_PIXELS,
    ) -> None:
        super().__init__(circle)
        self._ring_width = ring_width
        self._wrap_margin = wrap_margin
        self._pixels_per_radian = ring_width / (2 * np.pi)
        self._top, bottom = np.log(np.tan(np.radians([outer_degrees, inner_degrees]) / 2)).tolist()
        block_count = round((self._top - bottom) * self._pixels_per_radian / BLOCK_PIXELS)
        self.size = (ring_width + 2 * wrap_margin, block_count * BLOCK_PIXELS)

    def _to_disc(self, x: Array, y: Array) -> tuple[Array, Array]:
        radius = np.arctan(np.exp(self._top - y / self._pixels_per_radian)) * 4 / np.pi
        bearing = (x - self._wrap_margin) / self._pixels_per_radian
        return radius * np.sin(bearing), -radius * np.cos(bearing)

    def _from_disc(self, x: Array, y: Array) -> tuple[Array, Array]:
        height = self._top - np.log(np.tan(np.hypot(x, y).clip(1e-3, 1.9) * np.pi / 4))
        bearing = np.arctan2(x, -y) % (2 * np.pi)
        scale = self._pixels_per_radian
        return bearing * scale + self._wrap_margin, height * scale

    def is_primary(self, points: Array) -> Array:
        """Return a mask of the points that are not deep in the repeated margins."""
        return np.abs(points[:, 0] - self.size[0] / 2) < self._ring_width / 2 + 12


class CenterPatch(Projection):
    """The center of the image, to 40 degrees off the axis, in a square of `side` pixels."""

    def __init__(self, circle: Circle, side: int) -> None:
        super().__init__(circle)
        self.size = (side, side)
        self._center = side / 2
        self._scale = side / 0.9  # pixels per radius

    def _to_disc(self, x: Array, y: Array) -> tuple[Array, Array]:
        return (x - self._center) / self._scale, (y - self._center) / self._scale

    def _from_disc(self, x: Array, y: Array) -> tuple[Array, Array]:
        return x * self._scale + self._center, y * self._scale + self._center


def warp_boxes(xywha: Array, warp: Callable[[Array], Array]) -> Array:
    """Map boxes (N x 5) through a smooth `warp` of points (... x 2), by their edges' midpoints."""
    u, v = compute_half_axes(xywha)
    left, right, head, foot = warp(xywha[:, :2] + np.array([-u, u, -v, v]))
    axis = foot - head
    degrees = np.degrees(np.arctan2(-axis[:, 0], axis[:, 1]))
    widths, heights = np.hypot(*(right - left).T), np.hypot(*axis.T)
    return np.column_stack([(head + foot) / 2, widths, heights, degrees])
