"""Measures how much of a view darkness or a cover hides, and watches a dark room for changes."""

import math

import cv2
import numpy as np

from fisheye_perception.detection.change_detector import ImagePyramid
from fisheye_perception.detection.mask import GRID_SIDE
from fisheye_perception.timing import compute_ema_weight
from fisheye_perception.types import Array

# Between these gray levels, darkened real frames lose their people despite any gain.
INVISIBLE_LEVEL = 12
VISIBLE_LEVEL = 28
DARK_OFFSET = 16  # gray levels; it keeps the noise in shadows from counting as texture
# Texture is the mean local contrast, which barely depends on the lighting.
FEATURELESS_TEXTURE = 0.003
MAX_COVER_TEXTURE = 0.006
MAX_COVER_TEXTURE_RATIO = 1 / 3  # of the same cell's earlier texture
TEXTURE_TIME_CONSTANT_SECONDS = 60.0
# People add texture. If that were learned, a plain floor would seem covered once they have left.
MIN_TEXTURE_DOUBLING_SECONDS = 6 * 3600.0
# Fractions of the view. Rooms have dark and plain parts, but these do not lose their texture.
MAX_HIDDEN_FRACTION = 0.3
MAX_COVERED_FRACTION = 0.12
CLEAR_RATIO = 0.8  # of those fractions, to end a fault; the gap is hysteresis

MAX_DARK_LEVEL = 40  # the median; a camera's gain lifts the noise
MIN_BRIGHTENING_LEVELS = 8
EXPOSURE_SETTLING_SECONDS = 10.0


class OcclusionDetector:
    """Compares each cell's brightness with fixed limits, and its texture with its running mean."""

    def __init__(self) -> None:
        self.is_obscured = False
        self._mean_texture = np.zeros((GRID_SIDE, GRID_SIDE), np.float32)
        self._timestamp = -math.inf

    def update(self, timestamp: float, pyramid: ImagePyramid, region: Array) -> bool:
        """Return whether a large part of `region`, a mask of grid cells, is dark or covered."""
        if not region.any():
            return False
        gray = pyramid.get_grid(2 * GRID_SIDE)
        log_gray = np.log(gray + DARK_OFFSET)
        texture = cv2.blur(_halve(cv2.absdiff(log_gray, cv2.blur(log_gray, (3, 3)))), (5, 5))
        levels = cv2.dilate(_halve(gray), np.ones((3, 3), np.uint8))
        texture[levels < INVISIBLE_LEVEL] = 0  # only noise
        darkness = ((VISIBLE_LEVEL - levels) / (VISIBLE_LEVEL - INVISIBLE_LEVEL)).clip(0, 1)
        hidden = np.maximum(darkness, texture < FEATURELESS_TEXTURE)
        is_covered = texture < (MAX_COVER_TEXTURE_RATIO * self._mean_texture).clip(
            max=MAX_COVER_TEXTURE
        )
        ratio = CLEAR_RATIO if self.is_obscured else 1
        self.is_obscured = bool(
            hidden[region].mean() > ratio * MAX_HIDDEN_FRACTION
            or is_covered[region].mean() > ratio * MAX_COVERED_FRACTION
        )
        if not self.is_obscured:
            elapsed = abs(timestamp - self._timestamp)
            weight = compute_ema_weight(elapsed, TEXTURE_TIME_CONSTANT_SECONDS)
            growth = elapsed / MIN_TEXTURE_DOUBLING_SECONDS  # infinite for the first image
            max_step = growth * (self._mean_texture + FEATURELESS_TEXTURE)
            self._mean_texture += np.minimum(weight * (texture - self._mean_texture), max_step)
            self._timestamp = timestamp
        return self.is_obscured


class DarkImageMonitor:
    """Tells whether a room has stayed dark since it was last seen clearly.

    Whoever enters brings some light: an open door's, or a torch's.
    """

    def __init__(self) -> None:
        self._was_clear = False
        self._dark_levels: Array | None = None
        self._start_time = 0.0

    def record_clear_view(self) -> None:
        """End the dark period, and allow the next one."""
        self._was_clear = True
        self._dark_levels = None

    def update(self, timestamp: float, pyramid: ImagePyramid, is_blank: bool) -> bool:
        """Return whether an image that is not clear is the unchanged dark room."""
        if not self._was_clear or (self._dark_levels is None and not is_blank):
            return False
        # Opening removes the camera's running clock, and the indicator lights of appliances.
        gray = pyramid.get_grid(2 * GRID_SIDE)
        grid = _halve(cv2.morphologyEx(gray, cv2.MORPH_OPEN, np.ones((5, 5), np.uint8)))
        # Without the median, a change of gain is no change.
        median = np.median(grid)
        levels = (grid - median).clip(0)
        if self._dark_levels is None:
            self._dark_levels = levels
            self._start_time = timestamp
        is_brighter = (levels - self._dark_levels).max() > MIN_BRIGHTENING_LEVELS
        self._was_clear = not is_brighter and median <= MAX_DARK_LEVEL
        if abs(timestamp - self._start_time) < EXPOSURE_SETTLING_SECONDS:
            self._dark_levels = levels
        return bool(self._was_clear)


def _halve(image: Array) -> Array:
    return cv2.resize(image, None, None, 0.5, 0.5, cv2.INTER_AREA)
