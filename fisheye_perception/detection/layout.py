"""Recognizes tiled and dewarped views, in which people would be counted twice or missed.

A missing rim proves nothing, because a fisheye image may fill the frame.
"""

import cv2
import numpy as np

from fisheye_perception.detection.change_detector import ImagePyramid
from fisheye_perception.detection.mask import GRID_SIDE, compute_grid_radii
from fisheye_perception.geometry.image_circle import Circle, find_circle, has_scene_outside
from fisheye_perception.types import Array

MIN_SCENE_STDDEV = 3  # gray levels along a row; a black bar has less
MAX_OVERLAY_STDDEV = 1  # of a privacy mask or a banner
MIN_SEAM_IMAGE_SIDE = 500
SEAM_SAMPLE_COUNT = 192
MIN_SEAM_FRACTION = 0.55  # of a row
FULL_SEAM_FRACTION = 0.85
MIN_SEAM_VARIATION = 0.3
MIN_PANORAMA_ASPECT_RATIO = 2.5
MIN_WRAP_CORRELATION = 0.7
MAX_RIM_RADIUS = 1.25  # of the radius at 90 degrees; beyond the rim of a 220-degree lens
MIN_SURROUND_RADIUS = 1.05
MAX_SURROUND_LEVEL = 40
MIN_CORNER_CELL_COUNT = 40
MIN_CORNER_SPREAD = 12  # interquartile range, in gray levels
MIN_SAME_SCENE_CORRELATION = 0.3
MAX_UNRELATED_CORRELATION = 0.1  # a room keeps about 0.2 between lamplight and infrared
LINE_IMAGE_SIDE = 640
MIN_LINE_PIXELS = 12
MAX_LINE_ERROR_RADIANS = 0.03
MIN_UPRIGHT_LENGTH = 0.7  # on each side, in image heights
MIN_UPRIGHT_LINE_COUNT = 5  # on each side; more than privacy masks have


class LayoutDetector:
    """Checks one camera's images. `is_calibrated` means that its circle is known in advance."""

    def __init__(self, is_calibrated: bool) -> None:
        self._is_calibrated = is_calibrated
        # The relative radii and the gray levels of the last clear fisheye image's grid cells.
        self._reference: tuple[Array, Array] | None = None

    def update(self, pyramid: ImagePyramid, circle: Circle, is_clear: bool) -> str | None:
        """Return a description of the image's layout, or None for a fisheye view.

        `circle` is in normalized coordinates. `is_clear` is False if much of it is obscured.
        """
        grid = pyramid.get_grid(GRID_SIDE)
        radii = compute_grid_radii(circle)
        # The tests are too slow for every image.
        if self._correlate_with_reference(grid) < MIN_SAME_SCENE_CORRELATION:
            layout = self._find_layout(pyramid, grid, radii, is_clear)
            # A rim with nothing beyond it outweighs all other evidence.
            if layout and not _has_rim(pyramid):
                return layout
        if is_clear:
            self._reference = radii, grid
        return None

    def _correlate_with_reference(self, grid: Array) -> float:
        if not self._reference:
            return 0
        radii, reference = self._reference
        return correlate_edges(grid, reference, radii)

    def _find_layout(
        self, pyramid: ImagePyramid, grid: Array, radii: Array, is_clear: bool
    ) -> str | None:
        gray, _ = pyramid.get_thumbnail(MIN_SEAM_IMAGE_SIDE)
        if _has_seam(gray) or _has_seam(cv2.transpose(gray)):
            return "a tiled view"
        if _is_panorama(pyramid.get_thumbnail()[0]):
            return "a dewarped panorama"
        exceeds_lens = self._is_calibrated and _has_scene(grid[radii > MAX_RIM_RADIUS])
        if exceeds_lens or self._has_lost_surround(grid):
            return "a dewarped or tiled view"
        return "a dewarped view" if is_clear and _has_upright_lines(pyramid) else None

    def _has_lost_surround(self, grid: Array) -> bool:
        # If the scene is related, the corners of a full-frame image may only be better lit.
        if not self._reference or self._correlate_with_reference(grid) > MAX_UNRELATED_CORRELATION:
            return False
        radii, reference = self._reference
        before, after = (levels[radii > MIN_SURROUND_RADIUS] for levels in (reference, grid))
        return bool(
            _has_scene(after) and not _has_scene(before) and np.median(before) < MAX_SURROUND_LEVEL
        )


def correlate_edges(first: Array, second: Array, radii: Array) -> float:
    """Return the correlation of two grids' edges well inside the rim, whose `radii` are 1."""
    edges = [(levels - cv2.blur(levels, (5, 5)))[radii < 0.8] for levels in (first, second)]
    return _compute_correlation(*edges)


def _has_rim(pyramid: ImagePyramid) -> bool:
    circle = find_circle(pyramid.image)
    return circle is not None and not has_scene_outside(pyramid.image, circle)


def _has_seam(gray: Array) -> bool:
    """Return whether a row in the middle half is a pixel-sharp border between two scenes."""
    margin = max(len(gray) // 4 - 6, 0)
    size = (SEAM_SAMPLE_COUNT, len(gray) - 2 * margin)
    rows = cv2.resize(gray[margin:][: size[1]], size, interpolation=cv2.INTER_AREA).astype(float)
    steps = np.abs(rows[2:] - rows[:-2])
    is_step = steps[3:-3] > 2 * np.maximum(steps[:-6], steps[6:]) + 2
    index = is_step.sum(1).argmax()
    if (fraction := is_step[index].mean()) < MIN_SEAM_FRACTION:
        return False
    sides = rows[[index, index + 8]][:, is_step[index]]
    if sides.std(1).min() < MAX_OVERLAY_STDDEV:
        return False
    # The edge of a desk right below the camera is straight too, but it has a constant contrast,
    # and does not span the longer side.
    if fraction > FULL_SEAM_FRACTION and gray.shape[1] >= gray.shape[0]:
        return True
    contrasts = sides[0] - sides[1]
    return bool(contrasts.std() > MIN_SEAM_VARIATION * np.abs(contrasts).mean())


def _is_panorama(thumbnail: Array) -> bool:
    """Return whether the scene is a wide strip, or continues from its right edge at its left."""
    rows = thumbnail[thumbnail[:, ::8].std(1) > MIN_SCENE_STDDEV]  # without black bars
    borders = rows[:, [0, -1]].T.astype(np.float32, order="C")
    if len(rows) < 16 or borders.std(1).min() <= MIN_SCENE_STDDEV:
        return False
    if rows.shape[1] >= MIN_PANORAMA_ASPECT_RATIO * len(rows):
        return True
    return _compute_correlation(*(borders - cv2.blur(borders, (15, 1)))) > MIN_WRAP_CORRELATION


def _has_scene(levels: Array) -> bool:
    """Return whether grid cells vary more than a plain surround with a caption does."""
    if len(levels) < MIN_CORNER_CELL_COUNT:
        return False
    lower, upper = np.sort(levels)[[len(levels) // 4, 3 * len(levels) // 4]]
    return bool(upper - lower > MIN_CORNER_SPREAD)


def _has_upright_lines(pyramid: ImagePyramid) -> bool:
    """Return whether the room's verticals meet far below the image's center, instead of in it.

    Only the upper corners are used, where a fisheye's lines are radial or tangential.
    """
    gray, _ = pyramid.get_thumbnail(LINE_IMAGE_SIDE)
    scale = LINE_IMAGE_SIDE / max(gray.shape)
    gray = cv2.resize(gray, None, None, scale, scale, cv2.INTER_AREA)
    height, width = gray.shape
    lines = cv2.createLineSegmentDetector().detect(gray[: height // 2])[0]
    if lines is None:
        return False
    starts, ends = lines.reshape(-1, 2, 2).swapaxes(0, 1) - np.array([width, height]) / 2
    (x, y), (dx, dy) = (starts + ends).T / 2, (ends - starts).T
    lengths = np.hypot(dx, dy)
    vanishing_y = height / np.linspace(1e-3, 1.5, 30)[:, None]
    sines = np.abs(dx * (vanishing_y - y) + dy * x) / (lengths * np.hypot(x, vanishing_y - y))
    is_inlier = (sines < MAX_LINE_ERROR_RADIANS) & (lengths > MIN_LINE_PIXELS)
    sides = np.stack([x < -0.15 * width, x > 0.15 * width], 1).astype(float)
    is_long = (is_inlier * lengths) @ sides > MIN_UPRIGHT_LENGTH * height
    return bool((is_long & (is_inlier @ sides >= MIN_UPRIGHT_LINE_COUNT)).all(1).any())


def _compute_correlation(first: Array, second: Array) -> float:
    """Return the normalized correlation of two vectors whose means are near 0."""
    return float(first @ second / max(np.linalg.norm(first) * np.linalg.norm(second), 1e-6))
