"""A sample-based background model, which tells people from furniture by their pixels over time.

The camera is fixed, so a chair looks as it did earlier, and a person does not. Each box is compared
with a few gray thumbnails of the last minutes, and is judged by the one that it resembles most.
The thumbnails stay in memory. A person who has moved is counted while they keep still.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from fisheye_perception.detection.change_detector import ImagePyramid
from fisheye_perception.detection.scoring import ScoreCalibration
from fisheye_perception.geometry.boxes import compute_corners, compute_half_axes, compute_paired_iou
from fisheye_perception.timing import compute_ema_weight
from fisheye_perception.types import Array

ILLUMINATION_KERNEL_SIZE = (9, 9)
DARK_OFFSET = 0.5  # of the image's bright level; it keeps the noise in shadows from being amplified
MIN_CONTRAST_CHANGE = 0.04
NOISE_STDDEV_COUNT = 3
# Codecs, vibration and lamps change edges more than flat areas. The background shows by how much.
MIN_EDGE_STRENGTH = 0.15
EDGE_QUANTILE = 0.9
OUTLIER_COUNT = 20  # grid pixels that a quantile skips, such as those of an undetected person
MIN_CORRELATION = 0.5  # below it, the images show different scenes

_GRID = (slice(2, None, 5), slice(2, None, 5))
_GRADIENT_KERNEL = np.ones((3, 3), np.uint8)

MIN_THUMBNAIL_SIDE = 170
SNAPSHOT_INTERVAL_SECONDS = 2.0
SNAPSHOT_COUNT = 8
MAX_SNAPSHOT_AGE_SECONDS = 300.0
MAX_EDGE_TOLERANCE = 0.2  # a snapshot that needs more was taken in other lighting

PERSON_SCORE = 0.5
MIN_ACTIVATION_CHANGE = 0.08  # the fraction of a static box's samples that makes it active
MIN_OBJECT_RAW_SCORE = 0.25  # weaker boxes have no history
MIN_HISTORY_IOU = 0.35
MIN_HOLD_VISIBILITY = 0.4  # a box that lies mostly under a better one must not inherit its hold
MAX_DEPARTURE_DISTANCE = 4.0  # body sizes: a walk of one snapshot interval

# Pixels that keep changing while no box is on them are dynamic background: a screen, a tree.
DYNAMIC_TIME_CONSTANT_SECONDS = 40.0
MIN_DYNAMIC_CHANGE_RATE = 0.3

# Sample points keep to the middle of a box, in units of its half axes.
_SAMPLE_AXES = (np.linspace(-0.75, 0.75, 10), np.linspace(-0.75, 0.75, 14))
_SAMPLE_POINTS = np.stack(np.meshgrid(*_SAMPLE_AXES), 2).reshape(-1, 2)
_NO_OWNER = np.iinfo(np.int16).max

# Fractions of a box's samples that changed.
MIN_MOVEMENT_CHANGE = 0.025  # as likely for a person as for furniture
MIN_ENTRY_CHANGE = 0.15
MAX_POSTURE_CHANGE = 0.4  # with more, the box may show something else, such as the vacated chair

# How long a person may keep still, by the number of movements that they have made in a row. One may
# be a nudged chair. The last timeout only ends a wrong hold: nobody is that still for an hour.
HOLD_TIMEOUTS_SECONDS = np.array([0, 0, 30, 60, 3600])
MAX_MOVEMENT_COUNT = len(HOLD_TIMEOUTS_SECONDS) - 1
MAX_COUNT_AFTER_LARGE_CHANGE = 2
MAX_MOVEMENT_GAP_SECONDS = 30.0
MIN_SCORE_RATIO = 0.65  # of one object's raw scores across a movement
MEAN_SCORE_WEIGHT = 0.1  # per snapshot; noise must not make a chair clear for one frame

RECORD_DTYPE = np.dtype(
    [
        ("xywha", float, 5),  # thumbnail pixels
        ("raw_score", float),
        ("mean_score", float),  # of the raw scores since the box last changed much
        ("min_change", float),  # against the snapshot that the box resembles most
        ("activity", float),
        ("movement_count", int),
        ("movement_time", float),
        ("is_arriving", bool),  # it came from elsewhere, and has not yet been still
    ]
)


@dataclass(frozen=True)
class Texture:
    """`planes` is height x width x 3: local contrast, edge strength, and contrast per gray level.

    `grid` holds every fifth row and column of it, as N x 3.
    """

    planes: Array
    grid: Array

    @classmethod
    def from_image(cls, gray: Array) -> "Texture":
        """Compute the texture, in which smooth illumination cancels out."""
        levels = np.arange(256, dtype=np.float32) + 4
        levels += DARK_OFFSET * np.percentile(gray[::8, ::8], 90)
        logarithms = cv2.LUT(gray, np.log(levels))
        illumination = cv2.blur(logarithms, ILLUMINATION_KERNEL_SIZE)
        contrast = cv2.subtract(logarithms, cv2.blur(illumination, ILLUMINATION_KERNEL_SIZE))
        edges = cv2.morphologyEx(contrast, cv2.MORPH_GRADIENT, _GRADIENT_KERNEL)
        planes = cv2.merge([contrast, edges, cv2.LUT(gray, 1 / levels)])
        return cls(planes, planes[_GRID].reshape(-1, 3))

    def sample(self, pixel_indices: Array) -> Array:
        """Return the planes at flat `pixel_indices`, with a last axis of 3."""
        return self.planes.reshape(-1, 3).take(pixel_indices, 0)


class Tolerances(NamedTuple):
    """How far textures differ where nothing moved. Each array has a row per earlier texture."""

    noise: Array  # gray levels
    edges: Array  # fraction of the edge strength; infinite for another scene


def estimate_tolerances(current: Texture, earlier_grids: Array, is_background: Array) -> Tolerances:
    """Compare `current` with M `earlier_grids` (3 x M x N) where `is_background` (M x N)."""
    contrast, edges, gains = current.grid.T
    earlier_contrast, earlier_edges, earlier_gains = earlier_grids
    edges, gains = np.maximum(edges, earlier_edges), np.maximum(gains, earlier_gains)
    differences = np.abs(contrast - earlier_contrast)
    is_lit = is_background & (edges > 1e-3)  # the image circle's surround may have no noise at all
    # Half of a normal distribution lies within 0.675 standard deviations.
    noise_stddevs = _compute_quantiles(differences / gains, is_lit, 0.5) / 0.675
    ratios = np.maximum(differences - noise_stddevs[:, None] * gains, 0) / (edges + 1e-6)
    is_edge = is_background & (edges > MIN_EDGE_STRENGTH)
    edge_tolerances = _compute_quantiles(ratios, is_edge, EDGE_QUANTILE)

    earlier_contrast = earlier_contrast * is_background
    norms = np.sqrt((is_background @ contrast**2) * np.square(earlier_contrast).sum(1))
    edge_tolerances[earlier_contrast @ contrast <= MIN_CORRELATION * norms] = np.inf
    return Tolerances(NOISE_STDDEV_COUNT * noise_stddevs, edge_tolerances)


def detect_changes(current: Array, earlier: Array, noise: Array, edge_tolerance: Array) -> Array:
    """Return a mask of the changed pixels, from samples of two textures (... x 3)."""
    noise_limits = noise * np.maximum(current[..., 2], earlier[..., 2])
    edge_limits = edge_tolerance * np.maximum(current[..., 1], earlier[..., 1])
    limits = np.maximum(noise_limits, MIN_CONTRAST_CHANGE) + edge_limits
    return np.abs(current[..., 0] - earlier[..., 0]) > limits


def _compute_quantiles(values: Array, mask: Array, quantile: float) -> Array:
    """Return the quantile of each row's non-negative `values` under `mask`; 0 if there are few."""
    ranks = ((1 - quantile) * mask.sum(1)).astype(int) + OUTLIER_COUNT
    return np.sort(values * mask)[np.arange(len(values)), (values.shape[1] - 1 - ranks).clip(0)]


@dataclass(frozen=True)
class _Frame:
    """`owners` holds, for each pixel in a box, its index into `records`; else `_NO_OWNER`."""

    timestamp: float
    texture: Texture
    owners: Array
    is_background: Array  # at the pixels of `texture.grid`
    records: Array


class BackgroundModel:
    """Measures the activity of one camera's boxes."""

    def __init__(self, calibration: ScoreCalibration) -> None:
        self._calibration = calibration
        self._snapshots: list[_Frame] = []

    def update(self, timestamp: float, pyramid: ImagePyramid, detections: Array) -> Array:
        """Return each detection's activity, from -1 (static) over 0 (unknown) to 1 (a person).

        A box that is clearly a person by its raw scores is never below 0.
        `detections` are rows of box and raw score (N x 6) in the image's pixels, best first.
        An earlier `timestamp` or another image size resets the model.
        """
        thumbnail, downscale_factor = pyramid.get_thumbnail(MIN_THUMBNAIL_SIDE)
        records = np.zeros(len(detections), RECORD_DTYPE)
        records["xywha"] = detections[:, :5] / [*[downscale_factor] * 4, 1]
        records["raw_score"] = records["mean_score"] = detections[:, 5]
        is_object = records["raw_score"] >= MIN_OBJECT_RAW_SCORE
        owners = _draw_owners(thumbnail.shape, records, is_object)
        is_background = owners[_GRID].ravel() == _NO_OWNER
        frame = _Frame(timestamp, Texture.from_image(thumbnail), owners, is_background, records)
        newest = self._snapshots[-1] if self._snapshots else None
        if not newest or timestamp < newest.timestamp or thumbnail.shape != newest.owners.shape:
            self._snapshots = []
            self._add_snapshot(frame)
            self._change_rates = np.zeros(thumbnail.shape, np.float32)
            self._edge_tolerance = math.inf
        elif len(self._snapshots) > 1 or (frame.texture.grid != newest.texture.grid).any():
            self._compare_snapshots(frame)  # an exactly repeated image measures no activity
        activities = records["activity"]
        clearness = self._calibration.compute_clearness(records["mean_score"])
        return np.where(activities < 0, activities * (1 - clearness), activities)

    def _compare_snapshots(self, frame: _Frame) -> None:
        """Fill in the records of `frame`, and keep it as a snapshot if one is due."""
        snapshots, records = self._snapshots, frame.records
        is_background = self._background_masks & frame.is_background
        tolerances = estimate_tolerances(frame.texture, self._grids, is_background)
        # Vibration or a poor codec raises the tolerance in every frame, and new lighting in one.
        max_tolerance = max(MAX_EDGE_TOLERANCE, 2 * self._edge_tolerance)
        is_comparable = tolerances.edges < max_tolerance
        if is_comparable.any():
            self._measure_activity(frame, tolerances, is_comparable)
        elif self._edge_tolerance < math.inf:  # otherwise, the images are unrelated
            previous = self._find_previous(records, np.full(len(records), len(snapshots) - 1))
            for name in ("activity", "movement_count", "movement_time"):
                records[name] = previous[name]
            np.maximum(records["mean_score"], previous["mean_score"], out=records["mean_score"])
        self._edge_tolerance = float(tolerances.edges.min())
        elapsed = frame.timestamp - snapshots[-1].timestamp
        if elapsed >= SNAPSHOT_INTERVAL_SECONDS or not is_comparable.any():
            if is_comparable[-1]:
                self._update_change_rates(frame, elapsed, tolerances)
            self._add_snapshot(frame)

    def _measure_activity(self, frame: _Frame, tolerances: Tolerances, is_usable: Array) -> None:
        records = frame.records
        ages = frame.timestamp - np.array([snapshot.timestamp for snapshot in self._snapshots])
        min_age = min(SNAPSHOT_INTERVAL_SECONDS, ages[is_usable].max())
        indices = np.flatnonzero(is_usable & (ages >= min_age))[::-1]  # newest first
        pixels = _get_sample_pixels(records["xywha"], frame.owners.shape)
        changes, visibilities = self._measure_changes(frame, pixels, indices, tolerances)

        # A box continues the newest snapshot that it matches, or if it has moved, the newest.
        matching_indices = indices[(changes <= MIN_MOVEMENT_CHANGE).argmax(0)]
        previous = self._find_previous(records, matching_indices)
        previous["movement_count"] *= visibilities >= MIN_HOLD_VISIBILITY
        has_departure = np.zeros(len(records), bool)
        if previous["is_arriving"].any():
            has_departure = self._find_departures(frame, indices[0], tolerances)
        records["min_change"] = changes.min(0)
        is_on_hold = _update_holds(frame, previous, changes[0], has_departure, self._calibration)

        activities = _compute_activities(records, previous, matching_indices != indices[0])
        if min_age < SNAPSHOT_INTERVAL_SECONDS:  # too soon to call a person static
            activities = np.maximum(activities, previous["activity"])
        is_dynamic = self._change_rates.take(pixels).mean(1) >= MIN_DYNAMIC_CHANGE_RATE
        records["activity"] = np.where(is_dynamic, -1, np.where(is_on_hold, 1, activities))

    def _measure_changes(
        self, frame: _Frame, pixels: Array, indices: Array, tolerances: Tolerances
    ) -> tuple[Array, Array]:
        """Return the changed fractions (snapshot `indices` x boxes), and the visible fractions."""
        earlier = np.stack([self._snapshots[index].texture.sample(pixels) for index in indices])
        limits = tolerances.noise[indices, None, None], tolerances.edges[indices, None, None]
        is_changed = detect_changes(frame.texture.sample(pixels), earlier, *limits)
        # A better box that may be a person accounts for the change in its own pixels.
        is_likely = self._calibration.compute_scores(frame.records["raw_score"], 1) >= PERSON_SCORE
        owners = _draw_owners(frame.owners.shape, frame.records, is_likely)
        is_visible = owners.take(pixels) >= np.arange(len(frame.records))[:, None]
        return (is_changed & is_visible).mean(2), is_visible.mean(1)

    def _find_departures(self, frame: _Frame, index: int, tolerances: Tolerances) -> Array:
        """Return a mask of the boxes near someone in snapshot `index` who has since moved away."""
        snapshot = self._snapshots[index]
        records = snapshot.records
        scores = self._calibration.compute_scores(records["raw_score"], records["activity"])
        people = records["xywha"][scores >= PERSON_SCORE]
        pixels = _get_sample_pixels(people, frame.owners.shape)
        samples = frame.texture.sample(pixels), snapshot.texture.sample(pixels)
        limits = tolerances.noise[index], tolerances.edges[index]
        is_changed = detect_changes(*samples, *limits)
        departed = people[is_changed.mean(1) > MIN_ENTRY_CHANGE]
        distances = np.linalg.norm(frame.records["xywha"][:, None, :2] - departed[:, :2], axis=2)
        return (distances < MAX_DEPARTURE_DISTANCE * np.sqrt(departed[:, 2:4].prod(1))).any(1)

    def _find_previous(self, records: Array, snapshot_indices: Array) -> Array:
        """Return the record of the object at each box in its snapshot, or else a static one."""
        previous = np.zeros(len(records), RECORD_DTYPE)
        centers = _get_pixel_indices(records["xywha"][:, :2], self._change_rates.shape)
        for box_index, snapshot_index in enumerate(snapshot_indices):
            snapshot = self._snapshots[snapshot_index]
            if (owner := snapshot.owners.take(centers[box_index])) != _NO_OWNER:
                previous[box_index] = snapshot.records[owner]
        indices = np.flatnonzero(previous["raw_score"])
        ious = compute_paired_iou(records["xywha"][indices], previous["xywha"][indices])
        previous[indices[ious < MIN_HISTORY_IOU]] = 0
        previous["activity"][previous["raw_score"] == 0] = -1
        return previous

    def _update_change_rates(self, frame: _Frame, elapsed: float, tolerances: Tolerances) -> None:
        newest = self._snapshots[-1]
        is_free = (frame.owners == _NO_OWNER) & (newest.owners == _NO_OWNER)
        limits = tolerances.noise[-1], tolerances.edges[-1]
        is_changed = detect_changes(frame.texture.planes, newest.texture.planes, *limits)
        # One snapshot is one observation, however long the gap before it.
        elapsed = min(elapsed, 2 * SNAPSHOT_INTERVAL_SECONDS)
        weight = compute_ema_weight(elapsed, DYNAMIC_TIME_CONSTANT_SECONDS)
        cv2.accumulateWeighted(
            is_changed.view(np.uint8), self._change_rates, weight, is_free.view(np.uint8)
        )

    def _add_snapshot(self, frame: _Frame) -> None:
        snapshots = self._snapshots
        if len(snapshots) == SNAPSHOT_COUNT:
            ages = frame.timestamp - np.array([old.timestamp for old in snapshots]) + 1e-3
            # Thinning where ages are closest in ratio spaces the snapshots logarithmically.
            is_expired = ages[0] > MAX_SNAPSHOT_AGE_SECONDS
            del snapshots[0 if is_expired else int((ages[:-2] / ages[2:]).argmin()) + 1]
        snapshots.append(frame)
        self._grids = np.stack([snapshot.texture.grid.T for snapshot in snapshots], 1)
        self._background_masks = np.stack([snapshot.is_background for snapshot in snapshots])


def _draw_owners(shape: tuple[int, ...], records: Array, is_selected: Array) -> Array:
    """Return an image that holds the index of the first selected box over each pixel."""
    owners = np.full(shape, _NO_OWNER, np.int16)
    indices = np.flatnonzero(is_selected)[::-1]
    polygons = compute_corners(records["xywha"][indices]).astype(np.int32)
    for index, polygon in zip(indices.tolist(), polygons, strict=True):
        cv2.fillConvexPoly(owners, polygon, (index,))
    return owners


def _get_sample_pixels(xywha: Array, shape: tuple[int, ...]) -> Array:
    """Return flat pixel indices: boxes x samples."""
    points = xywha[:, None, :2] + _SAMPLE_POINTS @ np.stack(compute_half_axes(xywha), 1)
    return _get_pixel_indices(points, shape)


def _get_pixel_indices(points: Array, shape: tuple[int, ...]) -> Array:
    pixels = points.astype(int)
    return np.ravel_multi_index((pixels[..., 1], pixels[..., 0]), shape, mode="clip")


def _compute_activities(records: Array, previous: Array, has_reverted: Array) -> Array:
    """Map each box's change to [-1, 1]. `has_reverted` marks a return to an earlier state."""
    # A key frame or a shadow changes a few pixels of furniture once.
    is_furniture = has_reverted | ((previous["raw_score"] > 0) & (previous["activity"] < 0))
    neutral_changes = np.where(is_furniture, MIN_ACTIVATION_CHANGE, MIN_MOVEMENT_CHANGE)
    return (records["min_change"] - neutral_changes) / (records["min_change"] + neutral_changes)


def _update_holds(
    frame: _Frame,
    previous: Array,
    newest_changes: Array,
    has_departure: Array,
    calibration: ScoreCalibration,
) -> Array:
    """Continue `previous` in the frame's records, and return which people may keep still.

    `previous` has a raw score of 0 for a new box. `newest_changes` are against the newest snapshot.
    `has_departure` marks the boxes that someone has just moved away from.
    """
    records, timestamp = frame.records, frame.timestamp
    raw_scores, min_changes = records["raw_score"], records["min_change"]
    has_moved = min_changes > MIN_MOVEMENT_CHANGE
    is_new = previous["raw_score"] == 0
    is_same_object = ~has_moved | (raw_scores >= MIN_SCORE_RATIO * previous["raw_score"])
    is_same_posture = ~has_moved | (newest_changes <= MAX_POSTURE_CHANGE)
    means = np.where(is_same_object & is_same_posture & ~is_new, previous["mean_score"], raw_scores)
    records["mean_score"] = means + MEAN_SCORE_WEIGHT * (raw_scores - means)

    counts = previous["movement_count"]
    max_gaps = np.maximum(HOLD_TIMEOUTS_SECONDS[counts], MAX_MOVEMENT_GAP_SECONDS)
    is_recent = timestamp - previous["movement_time"] < max_gaps
    counts = (counts * is_recent + has_moved) * is_same_object
    max_counts = np.where(is_same_posture, MAX_MOVEMENT_COUNT, MAX_COUNT_AFTER_LARGE_CHANGE)
    counts = np.minimum(counts, max_counts)
    # Furniture does not move by itself: whoever moved it goes on moving after it has stopped.
    has_stopped = previous["is_arriving"] & ~has_moved & ~has_departure
    counts[has_stopped & (records["mean_score"] >= calibration.arrival_score)] = MAX_MOVEMENT_COUNT
    counts[has_moved & (records["mean_score"] >= calibration.clear_score)] = MAX_MOVEMENT_COUNT
    has_arrived = (min_changes > MIN_ENTRY_CHANGE) & (is_new | (previous["activity"] > 0))
    records["is_arriving"] = has_arrived | (has_moved & previous["is_arriving"])
    records["movement_count"] = counts
    records["movement_time"] = np.where(has_moved, timestamp, previous["movement_time"])
    return timestamp - records["movement_time"] < HOLD_TIMEOUTS_SECONDS[counts]
