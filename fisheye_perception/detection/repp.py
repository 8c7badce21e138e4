"""REPP (Tezcan et al., 2022): links boxes into tubelets, to rescore, smooth and interpolate."""

import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import takewhile

import numpy as np

from fisheye_perception.detection.nms import MAX_IOU
from fisheye_perception.detection.scoring import expit
from fisheye_perception.geometry.assignment import assign_greedily
from fisheye_perception.geometry.boxes import (
    align_boxes,
    average_boxes,
    compute_iou,
    compute_paired_iou,
    find_nearby_pairs,
)
from fisheye_perception.types import MAX_BOXES, NO_ID, Array, Boxes, ImageSize

MIN_INPUT_SCORE = 0.02  # what a detector should report, for tubelets to be complete
# A logistic regression on `compute_link_features`. `tools/fit_links.py` fits it on CEPDOF.
LINK_COEFFICIENTS = np.array([8.82, 2.88, 3.91, -1.77, 14.41, -9.57])
DEFAULT_IMAGE_SIDE = 1024  # for a box file that gives no size
GAP_PENALTY_PER_SECOND = 0.1  # of link probability, while a tubelet has no box


@dataclass(frozen=True)
class ReppConfig:
    """Times are seconds.

    Attributes
    ----------
    min_score
        Boxes with lower scores are dropped.
    min_tubelet_frames
        Shorter tubelets are dropped. 2 drops every box that has no link.
    min_link_probability
        Lower values link more of a fast person's boxes, and more of different people's.
    max_gap
        Longer gaps recover more missed boxes, and invent more between two people.
    window_radius
        Of the mean score. Longer is steadier, and slower to detect someone on an empty chair.
    peak_weight
        Fraction of its excess over the mean that a score retains. At low rates, a moving person is
        often linked to low-scoring boxes on furniture, and with 0 would be lost.
    smoothing_stddev
        Of the Gaussian filter on boxes. Larger values remove more jitter, and cut corners.
        0 disables it.
    """

    min_score: float = 0.0
    min_tubelet_frames: int = 1
    min_link_probability: float = 0.5
    max_gap: float = 5.0
    window_radius: float = 15.0
    peak_weight: float = 0.75
    smoothing_stddev: float = 0.2


# As in utils/cepdof_repp_cfg.json of the authors' RAPiD-T.
PUBLISHED_CONFIG = ReppConfig(
    min_score=0.1,
    min_tubelet_frames=2,
    min_link_probability=0.7,
    max_gap=0,
    window_radius=math.inf,
    peak_weight=0,
    smoothing_stddev=0,
)


def compute_link_features(
    earlier: Array, later: Array, size: ImageSize
) -> tuple[Array, Array, Array]:
    """Return the indices of nearby pairs of `earlier` and `later` boxes, and their features.

    The features are distance, width ratio, height ratio, angle difference, IoU and a constant 1.
    """
    rows, columns = find_nearby_pairs(earlier, later)
    first = earlier[rows]
    second = align_boxes(later[columns], first[:, 4])
    distances = np.hypot(*(first - second)[:, :2].T) / (max(size) or DEFAULT_IMAGE_SIDE)
    ratios = np.minimum(first, second)[:, 2:4] / np.maximum(first, second)[:, 2:4]
    angles = np.abs(first - second)[:, 4] / 90
    features = [distances, ratios, angles, compute_paired_iou(first, second), np.ones(len(rows))]
    return rows, columns, np.column_stack(features)


def link_boxes(
    earlier: Array, later: Array, size: ImageSize, min_probability: float, gaps: Array | None = None
) -> Array:
    """Return, for each `later` box, the index of the `earlier` one that it continues, or -1.

    The most probable pairs are linked first. `gaps` are the ages of the earlier boxes, in seconds.
    """
    rows, columns, features = compute_link_features(earlier, later, size)
    probabilities = expit(features @ LINK_COEFFICIENTS)
    costs = -probabilities if gaps is None else GAP_PENALTY_PER_SECOND * gaps[rows] - probabilities
    indices = np.flatnonzero(probabilities >= min_probability)
    indices = indices[np.argsort(costs[indices], kind="stable")]
    indices = indices[assign_greedily(rows[indices], columns[indices])]
    links = np.full(len(later), -1)
    links[columns[indices]] = rows[indices]
    return links


@dataclass(frozen=True)
class _LinkedFrame:
    index: int
    timestamp: float
    boxes: Boxes  # with the ids of their tubelets, ascending
    predecessors: Array  # N x 6: each tubelet's previous box and timestamp; NaN if it is new

    def get_tubelet_scores(self) -> Iterable[tuple[int, float]]:
        return zip(self.boxes.ids.tolist(), self.boxes.scores.tolist(), strict=True)


class Repp:
    """Returns each frame after `delay` seconds of later ones. An infinite delay is offline."""

    def __init__(self, delay: float, config: ReppConfig | None = None) -> None:
        self._config = config or ReppConfig()
        self._delay = min(delay, self._config.window_radius)  # later frames change nothing
        self.reset()

    def reset(self) -> None:
        """Discard all frames."""
        self._tubelet_ends = np.zeros((0, 6))  # each tubelet's last box and timestamp
        self._tubelet_ids = np.zeros(0, int)
        self._next_id = 0
        self._frame_count = 0
        self._timestamp = -math.inf
        self._past_frames: deque[_LinkedFrame] = deque()
        self._pending_frames: deque[_LinkedFrame] = deque()
        self._totals: dict[int, list[float]] = {}  # by id: sum of scores, first and last frame

    def update(self, timestamp: float, boxes: Boxes) -> list[Boxes]:
        """Return the frames that are ready, oldest first. A jump in time starts a new clip."""
        is_continuous = 0 <= timestamp - self._timestamp <= self._config.window_radius
        results = [] if is_continuous else self.flush()
        frame = self._link_frame(timestamp, boxes[boxes.get_valid_mask()])
        self._timestamp = timestamp
        self._pending_frames.append(frame)
        for tubelet_id, score in frame.get_tubelet_scores():
            score_sum, first_index, _ = self._totals.get(tubelet_id, [0, frame.index, 0])
            self._totals[tubelet_id] = [score_sum + score, first_index, frame.index]
        pending = self._pending_frames
        while pending and timestamp - pending[0].timestamp >= self._delay - 1e-6:
            results.append(self._pop_result())
        return results

    def flush(self) -> list[Boxes]:
        """Return all pending frames. The next frame starts a new clip."""
        results = [self._pop_result() for _ in range(len(self._pending_frames))]
        self.reset()
        return results

    def _link_frame(self, timestamp: float, all_boxes: Boxes) -> _LinkedFrame:
        """Extend the tubelets that have a box within `max_gap` or in the previous frame."""
        config = self._config
        boxes = all_boxes[all_boxes.scores >= config.min_score]
        is_active = self._tubelet_ends[:, 5] >= min(timestamp - config.max_gap, self._timestamp)
        ends, end_ids = self._tubelet_ends[is_active], self._tubelet_ids[is_active]
        gaps = timestamp - ends[:, 5]
        size = boxes.image_size
        links = link_boxes(ends[:, :5], boxes.xywha, size, config.min_link_probability, gaps)
        is_linked = links >= 0
        links = links[is_linked]
        ids = self._next_id + np.arange(len(boxes))
        ids[is_linked] = end_ids[links]
        predecessors = np.full((len(boxes), 6), np.nan)
        predecessors[is_linked] = ends[links]
        new_ends = np.c_[boxes.xywha, np.full(len(boxes), timestamp)]
        self._tubelet_ends = np.concatenate([np.delete(ends, links, 0), new_ends])
        self._tubelet_ids = np.concatenate([np.delete(end_ids, links), ids])
        self._next_id += len(boxes)
        self._frame_count += 1
        order = np.argsort(ids)
        linked = replace(boxes, ids=ids)[order]
        return _LinkedFrame(self._frame_count, timestamp, linked, predecessors[order])

    def _pop_result(self) -> Boxes:
        frame = self._pending_frames.popleft()
        self._past_frames.append(frame)
        self._prune_frames(frame.timestamp - self._config.window_radius)
        detected = replace(frame.boxes, xywha=self._smooth_boxes(frame))
        boxes = Boxes.concatenate(detected, *self._interpolate_gaps(frame))
        totals = np.reshape([self._totals[box_id] for box_id in boxes.ids.tolist()], (-1, 3))
        first_indices = np.maximum(totals[:, 1], self._past_frames[0].index)
        scores = totals[:, 0] / (totals[:, 2] - first_indices + 1)
        excesses = (detected.scores - scores[: len(detected)]).clip(0)
        scores[: len(detected)] += self._config.peak_weight * excesses
        is_long_enough = totals[:, 2] - totals[:, 1] + 1 >= self._config.min_tubelet_frames
        boxes = replace(boxes, scores=scores.clip(0, 1))[is_long_enough]
        boxes = boxes[np.argsort(-boxes.scores, kind="stable")[:MAX_BOXES]]
        return replace(boxes, ids=np.full(len(boxes), NO_ID))

    def _prune_frames(self, min_timestamp: float) -> None:
        while self._past_frames[0].timestamp < min_timestamp:
            frame = self._past_frames.popleft()
            for tubelet_id, score in frame.get_tubelet_scores():
                self._totals[tubelet_id][0] -= score
                if self._totals[tubelet_id][2] == frame.index:
                    del self._totals[tubelet_id]

    def _smooth_boxes(self, frame: _LinkedFrame) -> Array:
        boxes = frame.boxes
        stddev = self._config.smoothing_stddev
        if not (len(boxes) and stddev):
            return boxes.xywha
        radius = min(3 * stddev, self._delay)  # an asymmetric window would displace a moving box
        window = _select_window(reversed(self._past_frames), frame, radius)
        window += _select_window(self._pending_frames, frame, radius)
        ids = np.concatenate([other.boxes.ids for other in window])
        indices = np.searchsorted(boxes.ids, ids).clip(max=len(boxes) - 1)
        is_match = boxes.ids[indices] == ids
        offsets = (_get_box_timestamps(window) - frame.timestamp) / stddev
        scores = np.concatenate([other.boxes.scores for other in window])
        weights = np.exp(-0.5 * offsets**2) * (scores + 1e-6)
        votes = np.concatenate([other.boxes.xywha for other in window])
        return average_boxes(boxes.xywha, indices[is_match], votes[is_match], weights[is_match])

    def _interpolate_gaps(self, frame: _LinkedFrame) -> list[Boxes]:
        """Return boxes for the tubelets that have some before and after `frame`, but none in it."""
        if not (window := _select_window(self._pending_frames, frame, self._config.max_gap)):
            return []
        predecessors = np.concatenate([other.predecessors for other in window])
        indices = np.flatnonzero(predecessors[:, 5] < frame.timestamp)
        ends = Boxes.concatenate(*(other.boxes for other in window))[indices]
        starts = align_boxes(predecessors[indices, :5], ends.xywha[:, 4])
        start_times, end_times = predecessors[indices, 5], _get_box_timestamps(window)[indices]
        fractions = (frame.timestamp - start_times) / (end_times - start_times)
        boxes = replace(ends, xywha=starts + (ends.xywha - starts) * fractions[:, None])
        return [boxes[compute_iou(boxes.xywha, frame.boxes.xywha).max(1, initial=0) <= MAX_IOU]]


def _select_window(
    frames: Iterable[_LinkedFrame], center: _LinkedFrame, radius: float
) -> list[_LinkedFrame]:
    max_offset = radius + 1e-6
    return list(takewhile(lambda f: abs(f.timestamp - center.timestamp) <= max_offset, frames))


def _get_box_timestamps(frames: list[_LinkedFrame]) -> Array:
    return np.repeat([frame.timestamp for frame in frames], [len(frame.boxes) for frame in frames])
