"""Detects a displaced camera: one that would agree better with the others if it were rotated."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import NamedTuple

import numpy as np

from fisheye_perception.faults import Fault, FaultCode
from fisheye_perception.fusion.localization import FloorMeasurements, compute_frame_set_bearings
from fisheye_perception.fusion.rotation_search import (
    EXTRA_STDDEV_METERS,
    MIN_PEAK_DISTANCE_DEGREES,
    BoxSample,
    RotationSearch,
    compute_best_log_odds,
    compute_rotation_degrees,
)
from fisheye_perception.geometry.boxes import get_centers
from fisheye_perception.geometry.lens import Lens
from fisheye_perception.geometry.pose import Pose
from fisheye_perception.types import Array, Boxes, ImageSize, SynchronizedFrameSet

CHECK_INTERVAL_SECONDS = 1.0  # one camera is checked at a time, which bounds the cost
MAX_BOXES_PER_CHECK = 24
MAX_REFERENCE_COUNT = 128  # the boxes of other cameras that are nearest to the checked one
GRID_CELLS_PER_SIDE = 24  # an image cell has one sample, however long a person sits in it
SAMPLE_TIMEOUT_SECONDS = 8.0
MIN_SAMPLE_COUNT = 8
MAX_SAMPLE_COUNT = 48
# A rotation beats another if its mean gain per sample exceeds all three of these.
MIN_GAIN_LOG_ODDS = 0.4
MIN_GAIN_FRACTION = 0.25
MIN_GAIN_STANDARD_ERRORS = 2.0
# A small rotation can gain up to this much by fitting the errors of the body model.
MIN_DISPLACED_GAIN_FRACTION = 0.5
MIN_NEW_MATCH_COUNT = 2  # only a box without a match counts a person twice
_NO_ROTATION = np.eye(3)[None]
_FAULT_MESSAGE = (
    "it does not match its calibrated pose, so it is left out; restore its orientation, or run "
    "`fisheye calibrate` with --keep-lenses"
)


class _Gain(NamedTuple):
    mean_log_odds: float = 0.0
    is_significant: bool = False


@dataclass
class _CameraState:
    lens: Lens | None = None
    samples: dict[complex, BoxSample] = field(default_factory=dict)  # by cell, oldest first
    # The best mean log odds of the calibrated pose, since a search last confirmed it.
    verified_fit: float | None = None
    is_displaced: bool = False


class PoseDriftMonitor:
    """Needs two cameras that see the same people. A camera is displaced until it fits again.

    Cameras that are not in `poses` are neither checked nor used as a reference.
    """

    def __init__(self, poses: dict[str, Pose], get_lens: Callable[[str, ImageSize], Lens]) -> None:
        self._poses = poses
        self._get_lens = get_lens
        self.reset()

    def reset(self) -> None:
        """Discard all samples, and trust every pose."""
        self._states = {name: _CameraState() for name in self._poses}
        self._last_check_time = -np.inf
        self._check_count = 0

    def update(self, frame_set: SynchronizedFrameSet) -> bool:
        """Check the next camera if that is due, and return whether it changes `get_faults`."""
        timestamp = frame_set.timestamp
        boxes_by_camera = {
            name: observation.boxes
            for name, observation in frame_set.observations.items()
            if len(observation.boxes) and name in self._poses
        }
        is_due = abs(timestamp - self._last_check_time) >= CHECK_INTERVAL_SECONDS
        if len(boxes_by_camera) < 2 or not is_due:
            return False
        self._last_check_time = timestamp
        self._check_count += 1
        name = list(boxes_by_camera)[self._check_count % len(boxes_by_camera)]
        state = self._states[name]
        was_displaced = state.is_displaced
        self._add_samples(name, timestamp, boxes_by_camera)
        gains = {name: self._check_camera(name)}
        if was_displaced or not gains[name].is_significant:
            return state.is_displaced != was_displaced
        # Its neighbors appear off too, so the one with the largest gain is the displaced one.
        for other in boxes_by_camera:
            if other != name and not self._states[other].is_displaced:
                self._add_samples(other, timestamp, boxes_by_camera)
                gains[other] = self._check_camera(other)
        name = max(gains, key=gains.__getitem__)
        if not gains[name].is_significant:
            return False
        self._states[name].is_displaced = True
        for other_state in self._states.values():
            if not other_state.is_displaced:
                other_state.samples.clear()
        return True

    def remove_displaced(self, frame_set: SynchronizedFrameSet) -> SynchronizedFrameSet:
        """Return `frame_set` without the displaced cameras, unless it has no other."""
        names = self._get_displaced_cameras()
        observations = {n: item for n, item in frame_set.observations.items() if n not in names}
        return replace(frame_set, observations=observations) if observations else frame_set

    def get_faults(self) -> list[Fault]:
        """Return a POSE_DRIFT fault for each displaced camera."""
        names = self._get_displaced_cameras()
        return [Fault(FaultCode.POSE_DRIFT, _FAULT_MESSAGE, name) for name in names]

    def _get_displaced_cameras(self) -> list[str]:
        return [name for name, state in self._states.items() if state.is_displaced]

    def _add_samples(self, name: str, timestamp: float, boxes_by_camera: dict[str, Boxes]) -> None:
        excluded = [name, *self._get_displaced_cameras()]
        references = {n: boxes for n, boxes in boxes_by_camera.items() if n not in excluded}
        if not references:
            return
        state, boxes = self._states[name], boxes_by_camera[name]
        lens = self._get_lens(name, boxes.image_size)
        if lens != state.lens:
            state.lens, state.samples = lens, {}
        order = np.random.default_rng(self._check_count).permutation(len(boxes))
        boxes = boxes[order[:MAX_BOXES_PER_CHECK]]
        information, log_odds = self._match_references(name, boxes, references)
        cells = np.round(get_centers(boxes.xywha) * GRID_CELLS_PER_SIDE / min(lens.size))
        samples = state.samples
        for cell, box, box_log_odds in zip(cells.tolist(), boxes.xywha, log_odds, strict=True):
            samples.pop(cell, None)  # keeps the dict ordered by age
            samples[cell] = BoxSample(timestamp, box, information, box_log_odds)
        for cell in list(samples)[:-MIN_SAMPLE_COUNT]:
            is_old = abs(timestamp - samples[cell].timestamp) > SAMPLE_TIMEOUT_SECONDS
            if is_old or len(samples) > MAX_SAMPLE_COUNT:
                del samples[cell]

    def _match_references(
        self, name: str, boxes: Boxes, references: dict[str, Boxes]
    ) -> tuple[Array, list[float]]:
        """Return the nearest references' information matrices, and each box's best log odds.

        Positions are relative to the camera `name`.
        """
        parts = {name: boxes, **references}
        cameras = [(self._get_lens(n, parts[n].image_size), self._poses[n]) for n in parts]
        box_counts = list(map(len, parts.values()))
        all_boxes = Boxes.concatenate(*parts.values())
        bearings = compute_frame_set_bearings(all_boxes.xywha, box_counts, cameras)
        camera_indices = np.arange(len(parts)).repeat(box_counts)
        x, y, heights = np.array([pose.position for _, pose in cameras]).T.take(camera_indices, 1)
        origins = x - x[0] + 1j * (y - y[0])
        measurements = FloorMeasurements.from_boxes(
            all_boxes, camera_indices, [bearings], origins, heights, EXTRA_STDDEV_METERS
        )
        information, bodies = measurements.information, measurements.estimates
        nearest = np.arange(len(boxes), len(all_boxes))
        if len(nearest) > MAX_REFERENCE_COUNT:
            nearest = nearest[np.abs(bodies.positions[nearest]).argsort()[:MAX_REFERENCE_COUNT]]
        pairs = np.arange(len(boxes))[:, None], nearest
        log_odds = compute_best_log_odds(measurements, information, bodies, pairs, heights[0])
        return information.take(nearest, 2), log_odds[: len(boxes)].tolist()

    def _check_camera(self, name: str) -> _Gain:
        """Return the gain of the best rotation, if it is distinct. Restores a camera that fits."""
        state = self._states[name]
        if not state.lens or len(state.samples) < MIN_SAMPLE_COUNT:
            return _Gain()
        if state.verified_fit is not None:
            fit = fmean(sample.log_odds for sample in state.samples.values())
            # The search is the cost, and no rotation can gain enough while the fit is this good.
            if fit * (1 + MIN_GAIN_FRACTION) > state.verified_fit:
                state.verified_fit = max(fit, state.verified_fit)
                return _Gain()
        state.verified_fit = None
        search = RotationSearch(list(state.samples.values()), state.lens, self._poses[name])
        rotations = np.r_[_NO_ROTATION, search.propose_rotations()]
        log_odds = search.score_rotations(rotations)
        means = log_odds.mean(1)
        best = int(means.argmax())
        distances = compute_rotation_degrees(rotations, rotations[best])
        runner_up = np.argmax(np.where(distances > MIN_PEAK_DISTANCE_DEGREES, means, -1))
        # Cameras with no people in common have a best rotation too, but it is not distinct.
        if not _is_significantly_better(log_odds[best], log_odds[runner_up]):
            return _Gain()
        if means[0] * (1 + MIN_GAIN_FRACTION) > means[best]:
            state.verified_fit = float(means[best])
            state.is_displaced = False
        gain = means[best] - means[0]
        new_match_count = np.count_nonzero(log_odds[best]) - np.count_nonzero(log_odds[0])
        is_significant = (
            _is_significantly_better(log_odds[best], log_odds[0])
            and gain > MIN_DISPLACED_GAIN_FRACTION * means[0]
            and new_match_count >= MIN_NEW_MATCH_COUNT
        )
        return _Gain(gain, bool(is_significant))


def _is_significantly_better(first: Array, second: Array) -> bool:
    gains = first - second
    noise = MIN_GAIN_STANDARD_ERRORS * gains.std(ddof=1) / np.sqrt(len(gains))
    return bool(gains.mean() > max(MIN_GAIN_LOG_ODDS, MIN_GAIN_FRACTION * second.mean(), noise))
