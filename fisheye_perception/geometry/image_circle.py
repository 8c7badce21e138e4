"""Finds the lens's image circle, also where it is cropped, off center or stretched."""

from dataclasses import dataclass

import cv2
import numpy as np

from fisheye_perception.geometry.lens import Lens
from fisheye_perception.types import Array, BgrImage, ImageSize

THUMBNAIL_SIDE = 256
RIM_TOLERANCE_PIXELS = 1.5  # of the thumbnail
MIN_RIM_POINT_COUNT = 60
RANSAC_ITERATION_COUNT = 150
MAX_STRETCH = 1.9  # a 16:9 image squeezed to a square still fits
# Captions and the glow beyond the rim stay below these.
OUTSIDE_RADIUS_RATIO = 1.1
MAX_OUTSIDE_FRACTION = 0.04  # of the image
MAX_POOL_DIAMETER_RATIO = 0.9  # of the shorter side
MAX_POOL_EDGE_RATIO = 0.25  # of the brightness at the center; vignetting leaves more


@dataclass(frozen=True)
class Circle:
    """The rim of the lens's image, in pixels. The two radii differ where it was stretched."""

    center: tuple[float, float]
    radii: tuple[float, float]

    @classmethod
    def from_image_size(cls, size: ImageSize) -> "Circle":
        """Return the default for an image that shows no rim: it spans the longer side."""
        return cls((size[0] / 2, size[1] / 2), (max(size) / 2, max(size) / 2))

    @classmethod
    def from_lens(cls, lens: Lens) -> "Circle":
        """Return the circle at 90 degrees off the axis of `lens`."""
        x_radius, y_radius = (lens.project(np.eye(3)[:2]) - lens.center).diagonal().tolist()
        return cls(lens.center, (x_radius, y_radius))

    def scale(self, x_scale: float, y_scale: float) -> "Circle":
        """Return the circle in a resized image."""
        (x, y), (x_radius, y_radius) = self.center, self.radii
        return Circle((x * x_scale, y * y_scale), (x_radius * x_scale, y_radius * y_scale))

    def get_distance(self, other: "Circle") -> float:
        """Return the largest difference in center or radius, as a fraction of the radius."""
        differences = np.subtract(self.center + self.radii, other.center + other.radii)
        return float(np.abs(differences).max() / max(self.radii))

    def get_relative_radii(self, points: Array) -> Array:
        """Return the distance of `points` (N x 2) from the center, where the rim is at 1."""
        return np.hypot(*((points - self.center) / self.radii).T)


def find_circle(image: BgrImage) -> Circle | None:
    """Return the circle, or None where too little of its rim is visible."""
    scene_mask = _segment_scene(image)
    size = np.array(scene_mask.shape[::-1])
    points = _find_outline(scene_mask)
    if len(points) < MIN_RIM_POINT_COUNT:
        return None
    circle_support, circle = _fit_ellipse(points, size, is_stretched=False)
    ellipse_support, ellipse = _fit_ellipse(points, size, is_stretched=True)
    if max(circle_support, ellipse_support) < MIN_RIM_POINT_COUNT:
        return None
    # Two short arcs fit many ellipses, so an ellipse needs clearly more support.
    best = ellipse if ellipse_support > 1.15 * circle_support else circle
    x, y, x_radius, y_radius = best.tolist()
    rim = Circle((x, y), (x_radius, y_radius)).scale(*(image.shape[1::-1] / size).tolist())
    return None if _is_pool_of_light(image, rim) else rim


def has_scene_outside(image: BgrImage, circle: Circle) -> bool:
    """Return whether `image` shows part of the room well outside `circle`, which is then wrong."""
    scene_mask = _segment_scene(image)[::4, ::4]
    points = np.argwhere(scene_mask)[:, ::-1] * (image.shape[1] / scene_mask.shape[1])
    outside_count = (circle.get_relative_radii(points) > OUTSIDE_RADIUS_RATIO).sum()
    return bool(outside_count > MAX_OUTSIDE_FRACTION * scene_mask.size)


def _is_pool_of_light(image: BgrImage, circle: Circle) -> bool:
    """Return whether a small `circle` fades out towards its edge, as the light of one lamp does."""
    if 2 * min(circle.radii) > MAX_POOL_DIAMETER_RATIO * min(image.shape[:2]):
        return False
    step = max(min(image.shape[:2]) // 64, 1)
    levels = image[::step, ::step].max(2)
    points = np.indices(levels.shape)[::-1].reshape(2, -1).T * step
    radii = circle.get_relative_radii(points).reshape(levels.shape)
    edge_level, center_level = levels[abs(radii - 0.9) < 0.05].mean(), levels[radii < 0.5].mean()
    return bool(edge_level < MAX_POOL_EDGE_RATIO * center_level)


def _segment_scene(image: BgrImage) -> Array:
    """Return a thumbnail that is 1 where the image differs from the plain surround, else 0."""
    scale = THUMBNAIL_SIDE / max(image.shape[:2])
    size = np.array([max(round(side * scale), 8) for side in image.shape[1::-1]])
    # Sampling at twice the size and averaging is far cheaper than averaging every pixel.
    samples = cv2.resize(image, (size * 2).tolist(), interpolation=cv2.INTER_NEAREST_EXACT)
    blue, green, red = cv2.split(cv2.resize(samples, size.tolist(), interpolation=cv2.INTER_AREA))
    values = cv2.max(cv2.max(blue, green), red)
    ends = (slice(None, 6), slice(-6, None))
    surround = min(float(np.median(values[rows, columns])) for rows in ends for columns in ends)
    contrast = np.abs(values.astype(np.float32) - surround)
    threshold = np.clip(0.3 * np.percentile(contrast[::4, ::4], 80), 3, 32)
    # Opening removes the time and the name that cameras print in the corners.
    scene_mask = (contrast > threshold).astype(np.uint8)
    return cv2.morphologyEx(scene_mask, cv2.MORPH_OPEN, np.ones((5, 5), np.uint8))


def _find_outline(scene_mask: Array) -> Array:
    """Return the points where the scene meets the surround, relative to the mask's center."""
    size = np.array(scene_mask.shape[::-1])
    contours, _ = cv2.findContours(scene_mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)
    min_area = 0.02 * scene_mask.size
    outlines = [contour[:, 0] for contour in contours if cv2.contourArea(contour) > min_area]
    points = np.concatenate([np.empty((0, 2)), *outlines])
    is_interior = ((points > 1) & (points < size - 2)).all(1)
    return points[is_interior] + 0.5 - size / 2


def _fit_ellipse(points: Array, size: Array, is_stretched: bool) -> tuple[float, Array]:
    """RANSAC for an axis-aligned ellipse or a circle: its support, and its x, y, rx and ry."""
    squares = points**2 if is_stretched else (points**2).sum(1, keepdims=True)
    terms = np.c_[squares, points]
    rng = np.random.default_rng(0)
    sample_indices = rng.integers(len(points), size=(RANSAC_ITERATION_COUNT, terms.shape[1]))
    hypotheses = _solve_ellipses(terms[sample_indices])
    distances = _compute_signed_distances(hypotheses, points)
    is_inlier = np.abs(distances) < RIM_TOLERANCE_PIXELS
    # Dark furniture moves the outline inwards, but nothing in the room can move it outwards.
    support = is_inlier.sum(1) - (distances > 2 * RIM_TOLERANCE_PIXELS).sum(1)
    # Where little of the rim is visible, the fit nearer to the image's center is likelier.
    support = support * (1 - np.abs(hypotheses[:, :2] / size).sum(1).clip(0, 0.3))
    support[~_is_plausible(hypotheses, size)] = 0
    best_index = support.argmax()
    if support[best_index] <= 0:
        return 0, hypotheses[best_index]
    refined = _solve_ellipses(terms[None, is_inlier[best_index]])
    ellipse = refined[0] if _is_plausible(refined, size)[0] else hypotheses[best_index]
    return support[best_index], ellipse + np.r_[size / 2, 0, 0]


def _solve_ellipses(terms: Array) -> Array:
    """Fit a x^2 + b y^2 + c x + d y = 1 to each stack of terms. Rows of NaN are not ellipses."""
    transposed = terms.transpose(0, 2, 1)
    normal = transposed @ terms + 1e-6 * np.eye(terms.shape[2])
    weights = np.linalg.solve(normal, transposed.sum(2, keepdims=True))[..., 0]
    quadratic, linear = weights[:, :-2], weights[:, -2:]
    with np.errstate(all="ignore"):
        center = -linear / (2 * quadratic)
        level = 1 + (quadratic * center**2).sum(1, keepdims=True)
        return np.c_[center, np.sqrt(level / quadratic) * np.ones(2)]


def _compute_signed_distances(ellipses: Array, points: Array) -> Array:
    """Return ellipses x points, in pixels. Positive is outside."""
    x, y, rx, ry = ellipses.astype(np.float32).T[..., None]
    px, py = points.astype(np.float32).T
    with np.errstate(all="ignore"):
        return (np.sqrt(((px - x) / rx) ** 2 + ((py - y) / ry) ** 2) - 1) * (rx + ry) / 2


def _is_plausible(ellipses: Array, size: Array) -> Array:
    minor, major = ellipses[:, 2:].min(1), ellipses[:, 2:].max(1)
    is_centered = (np.abs(ellipses[:, :2]) < 0.45 * size).all(1)
    has_valid_size = (minor > 0.25 * size.min()) & (major < size.max())
    return is_centered & has_valid_size & (major < MAX_STRETCH * minor)
