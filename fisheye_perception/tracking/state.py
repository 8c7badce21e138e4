"""The default tracker's parameters, measurements and track records.

Lengths are in body sizes unless stated otherwise. A body size is the square root of a box's area.
It is about a meter for anyone, so neither the camera's height nor its resolution is needed.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fisheye_perception.geometry.boxes import get_centers
from fisheye_perception.runtime import load_parameters
from fisheye_perception.types import APPEARANCE_BINS, Array, Boxes, ImageSize

# Less than a fisheye's 90 degrees: too flat a projection costs little, and too curved a one much.
EDGE_ANGLE_RADIANS = 1.25  # off the axis, at half of the image's longer side
HORIZON_ANGLE_RADIANS = 1.1  # beyond it the scale is constant, so that positions stay finite
_UNBOUNDED = 1e12
_ANGLES = np.append(np.linspace(0, HORIZON_ANGLE_RADIANS, 64), _UNBOUNDED)
_RANGES = np.append(np.tan(_ANGLES[:-1]), _UNBOUNDED / np.cos(HORIZON_ANGLE_RADIANS) ** 2)
SCORE_RANGE = (0.001, 0.99)  # bounds the odds of a score

TRACK_DTYPE = np.dtype(
    [
        ("xywha", float, 5),  # pixels and degrees
        ("position", complex),  # ground units
        ("velocity", complex),  # ground units per second
        ("body_size", float),  # ground units
        ("position_variance", float),
        ("position_velocity_covariance", float),
        ("velocity_variance", float),
        ("size_variance", float),  # of the logarithm of a side
        ("log_odds", float),  # that the track is a person who is present
        ("is_confirmed", bool),
        ("score", float),  # moving average over its detections
        ("time_since_update", float),  # seconds
        ("birth_index", int),  # unique, also for tentative tracks
        ("id", int),  # NO_ID until it is first confirmed
        ("colors", np.float32, APPEARANCE_BINS),
    ]
)


@dataclass(frozen=True)
class TrackerConfig:
    """Lengths are in body sizes, and times in seconds.

    Attributes
    ----------
    measurement_stddev
        Error of the center and the sides of a box with a score of 1. It grows as the score falls.
    stationary_process_noise, moving_process_noise
        Variance that the velocity gains per second: at rest, and in addition per unit of speed.
    stationary_size_noise, moving_size_noise
        The same for the logarithm of a side, per unit of squared speed.
    match_odds
        Prior odds that a detection continues a track. Higher values bridge larger jumps.
    neutral_score
        Score that changes no log odds. Lower values detect faint people and more clutter.
    score_weight
        Independent observations per second that the scores of one track are worth.
    occlusion_probability
        Chance that a person gives a low score. It bounds the log odds that a low score costs.
    motion_weight
        Log odds per second for a box that keeps moving or changing its shape.
    miss_penalty
        Log odds lost per second without a detection.
    birth_penalty
        Log odds against a track that appears between two frames in quick succession.
    stationary_exit_rate, moving_exit_rate
        Rate at which a person ceases to be at their track: at rest, and in addition when walking.
    confirm_probability
        Existence probability from which a track is reported. It is below one half because some
        people have no track at all, and a count should not be biased low.
    """

    measurement_stddev: float
    stationary_process_noise: float
    moving_process_noise: float
    stationary_size_noise: float
    moving_size_noise: float
    match_odds: float
    neutral_score: float
    score_weight: float
    occlusion_probability: float
    motion_weight: float
    miss_penalty: float
    birth_penalty: float
    stationary_exit_rate: float
    moving_exit_rate: float
    confirm_probability: float

    @classmethod
    def load(cls) -> "TrackerConfig":
        """Return the fitted values."""
        return cls(**load_parameters("tracker"))


class NominalGroundPlane:
    """Maps pixels to ground positions and back. Both are complex numbers, x + iy.

    Under the camera, one ground unit is one pixel. If `image_size` is (0, 0), the mapping is the
    identity.
    """

    def __init__(self, image_size: ImageSize) -> None:
        focal_length = (max(image_size) / 2 or _UNBOUNDED) / EDGE_ANGLE_RADIANS
        self._center = complex(*image_size) / 2
        self._radii = _ANGLES * focal_length
        self._ranges = _RANGES * focal_length

    def to_ground(self, pixels: Array) -> tuple[Array, Array]:
        """Return the ground positions, and the ground units per pixel at each of them."""
        offsets = pixels - self._center
        radii = np.abs(offsets) + 1e-9
        scales = np.interp(radii, self._radii, self._ranges) / radii
        return offsets * scales, scales

    def to_image(self, positions: Array) -> tuple[Array, Array]:
        """Return the pixels, and the ground units per pixel at each of them."""
        ranges = np.abs(positions) + 1e-9
        scales = ranges / np.interp(ranges, self._ranges, self._radii)
        return positions / scales + self._center, scales


class TrackMeasurements(NamedTuple):
    """One frame's detections, in the units of `TRACK_DTYPE`. Each array has a row per detection."""

    xywha: Array
    positions: Array
    body_sizes: Array
    scores: Array
    variances: Array  # of the position, and of the logarithm of a side
    colors: Array  # unit vectors whose dot product is the Bhattacharyya coefficient; 0 if unknown

    @classmethod
    def from_detections(
        cls, detections: Boxes, ground_plane: NominalGroundPlane, config: TrackerConfig
    ) -> "TrackMeasurements":
        """Convert detections that are finite and have an area."""
        xywha = np.ascontiguousarray(detections.xywha, float)
        positions, scales = ground_plane.to_ground(get_centers(xywha))
        scores = np.minimum(np.maximum(detections.scores, SCORE_RANGE[0]), SCORE_RANGE[1])
        variances = config.measurement_stddev**2 / np.sqrt(scores)
        colors = normalize_rows(np.sqrt(np.abs(detections.appearance)))
        return cls(xywha, positions, get_pixel_sizes(xywha) * scales, scores, variances, colors)


def get_pixel_sizes(xywha: Array) -> Array:
    """Return the body size of each box, in pixels."""
    return np.sqrt(xywha[:, 2] * xywha[:, 3])


def get_speeds(tracks: Array) -> Array:
    """Return the speed of each track, in body sizes per second."""
    return np.abs(tracks["velocity"]) / tracks["body_size"]


def normalize_rows(vectors: Array) -> Array:
    """Scale each row to unit length. A row of zeros stays zero."""
    return vectors / (np.sqrt(np.einsum("ij,ij->i", vectors, vectors)) + 1e-12)[:, None]
