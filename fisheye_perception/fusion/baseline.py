"""Cross-camera matching as Cokbas, Ishwar and Konrad (2023) published it.

Its features are `dl` (an embedding), `ch` (a hue histogram), `ppd` (point-to-point distance) and
`cbd` (count-based distance). Probabilities are logarithms, as a softmax over pixels underflows.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from fisheye_perception.config.fusion import FusionConfig
from fisheye_perception.errors import InputError
from fisheye_perception.geometry.lens import Lens
from fisheye_perception.geometry.pose import Pose
from fisheye_perception.types import Array, Boxes, ComplexPoints

MEAN_HEIGHT_METERS = 1.68
CANDIDATE_HEIGHTS_METERS = np.linspace(1.28, 2.08, 21)
REFERENCE_SIDE_PIXELS = 2048  # `ppd` is scaled to it, so that one temperature suits any resolution
MAX_BATCH_DISTANCES = 2**22
MAX_GREEDY_PASSES = 5  # over the full matrix
# Each feature in the product can divide the probabilities by the number of people.
THRESHOLD_GRID = np.array(
    [0, *(float(f"{value:.2g}") for value in np.logspace(-8, -1, 141)), *np.arange(11, 100) / 100]
)


class CameraDetections(NamedTuple):
    """One camera's boxes in one frame, with its lens at their resolution."""

    boxes: Boxes
    lens: Lens
    pose: Pose


class Matches(NamedTuple):
    """Matched boxes of two cameras."""

    query_indices: Array
    gallery_indices: Array
    log_probabilities: Array

    def filter_by_probability(self, threshold: float) -> "Matches":
        """Return the matches whose probability is at least `threshold`."""
        keep_mask = np.exp(self.log_probabilities) >= threshold
        return Matches(*(column[keep_mask] for column in self))


class PaperMatcher:
    """Matches every pair of a room's cameras. It keeps no state."""

    def __init__(self, config: FusionConfig) -> None:
        self._config = config

    def validate_boxes(self, boxes: Boxes) -> None:
        """Raise InputError if the boxes lack a configured appearance feature."""
        for name in self._config.appearance_features:
            if len(boxes) and name not in boxes.features:
                raise InputError(
                    f"fusion.features: the boxes lack `{name}`, which comes from the images; "
                    "give their detector the same `fusion` keys, or use only ppd or cbd"
                )

    def compute_labels(self, cameras: Sequence[CameraDetections]) -> Array:
        """Return a label from 0 for each box, camera after camera, unique within its camera."""
        config = self._config
        for camera in cameras:
            self.validate_boxes(camera.boxes)
        matches = {}
        for query, gallery in combinations(range(len(cameras)), 2):
            distances = [
                compute_distances(name, cameras[query], cameras[gallery])
                for name in config.features
            ]
            all_matches = match_bidirectionally(distances, config.temperature)
            matches[query, gallery] = all_matches.filter_by_probability(config.threshold)
        return merge_matches([len(camera.boxes) for camera in cameras], matches)


def compute_distances(feature: str, query: CameraDetections, gallery: CameraDetections) -> Array:
    """Return one feature's (query, gallery) distances. Swapping the cameras transposes them."""
    if not (len(query.boxes) and len(gallery.boxes)):
        return np.zeros((len(query.boxes), len(gallery.boxes)))
    if compute_one_way := {"ppd": _compute_ppd, "cbd": _compute_cbd}.get(feature):
        return compute_one_way(query, gallery) + compute_one_way(gallery, query).T
    return compute_appearance_distances(feature, query.boxes, gallery.boxes)


def compute_appearance_distances(feature: str, query: Boxes, gallery: Boxes) -> Array:
    """Return the distances by `dl` or `ch`. A box without the feature is at the mean distance."""
    first = query.get_feature(feature).astype(float)
    second = gallery.get_feature(feature).astype(float)
    metric = {"dl": _compute_cosine_distances, "ch": _compute_jensen_shannon}[feature]
    distances = metric(first, second)
    is_known = np.outer(first.any(1), second.any(1))
    return np.where(is_known, distances, distances[is_known].mean() if is_known.any() else 0)


def _compute_cosine_distances(first: Array, second: Array) -> Array:
    norms = np.outer(np.linalg.norm(first, axis=1), np.linalg.norm(second, axis=1))
    return 1 - first @ second.T / np.maximum(norms, 1e-30)


def _compute_jensen_shannon(first: Array, second: Array) -> Array:
    """In bits, row by row, as all pairs of a crowd's histograms would not fit in memory."""
    first, second = (
        counts / np.maximum(counts.sum(1), 1e-30)[:, None]
        for counts in (first.clip(0), second.clip(0))
    )
    mixture_entropies = np.array([_compute_entropy((row + second) / 2) for row in first])
    return mixture_entropies - np.add.outer(_compute_entropy(first), _compute_entropy(second)) / 2


def _compute_entropy(probabilities: Array) -> Array:
    return -(probabilities * np.log2(probabilities + 1e-30)).sum(1)


def _compute_ppd(query: CameraDetections, gallery: CameraDetections) -> Array:
    [pixels] = _transfer_centers(query, gallery, np.array([MEAN_HEIGHT_METERS]))
    return _measure_to_centers(pixels, gallery) * REFERENCE_SIDE_PIXELS / min(gallery.lens.size)


def _compute_cbd(query: CameraDetections, gallery: CameraDetections) -> Array:
    pixels = _transfer_centers(query, gallery, CANDIDATE_HEIGHTS_METERS)
    batches = np.array_split(pixels, 1 + pixels.size * len(gallery.boxes) // MAX_BATCH_DISTANCES)
    nearest = np.concatenate([_measure_to_centers(batch, gallery).argmin(2) for batch in batches])
    return len(pixels) - (nearest[:, :, None] == np.arange(len(gallery.boxes))).sum(0)


def _transfer_centers(
    query: CameraDetections, gallery: CameraDetections, heights: Array
) -> ComplexPoints:
    """Return the (heights, query boxes) pixels at which the gallery's camera would see them."""
    rays = query.lens.unproject(query.boxes.xywha[:, :2]) @ query.pose.matrix.T
    depths = query.pose.position[2] - heights[:, None, None] / 2
    baseline = np.subtract(query.pose.position, gallery.pose.position)
    # Scaled by the ray's descent, so that one which never descends points at the horizon.
    directions = baseline * (-rays[:, 2:]).clip(0) + depths * rays
    return gallery.lens.project(directions @ gallery.pose.matrix) @ [1, 1j]


def _measure_to_centers(pixels: ComplexPoints, gallery: CameraDetections) -> Array:
    return np.abs(pixels[..., None] - gallery.boxes.xywha[:, :2] @ [1, 1j])


def compute_log_probabilities(distances: Sequence[Array], temperature: float) -> Array:
    """Return the logarithm of the product of the features' row-wise softmaxes."""
    logits = np.array(distances, float) / -temperature
    logits -= logits.max(2, keepdims=True, initial=-np.inf)
    # Without the maximum's 1, which would round every near certainty to the same probability.
    remainders = np.exp(logits).sum(2, where=logits < 0) + ((logits == 0).sum(2) - 1).clip(0)
    return (logits - np.log1p(remainders)[..., None]).sum(0)


def match_bidirectionally(distances: Sequence[Array], temperature: float) -> Matches:
    """Return the likelier of the greedy matchings in the two directions.

    They are compared before any threshold, which would favor the one with fewer matches.
    """
    forward = match_greedily(compute_log_probabilities(distances, temperature))
    transposed = [matrix.T for matrix in distances]
    backward = match_greedily(compute_log_probabilities(transposed, temperature))
    if forward.log_probabilities.sum() >= backward.log_probabilities.sum():
        return forward
    return Matches(backward.gallery_indices, backward.query_indices, backward.log_probabilities)


def match_greedily(scores: Array) -> Matches:
    """Select the largest entry, remove its row and column, and repeat."""
    rows = np.arange(scores.shape[0])
    columns = np.arange(scores.shape[1])
    matched_columns = np.full(len(rows), -1)
    remaining = scores
    visited_count = 0
    while remaining.size and visited_count < MAX_GREEDY_PASSES * scores.size:
        # An entry that is the maximum of its row and its column will be selected: take all at once.
        best = remaining.argmax(1)
        is_mutual = remaining.argmax(0)[best] == np.arange(len(rows))
        matched_columns[rows[is_mutual]] = columns[best[is_mutual]]
        rows = rows[~is_mutual]
        columns = np.delete(columns, best[is_mutual])
        visited_count += remaining.size
        remaining = scores[rows[:, None], columns]
    if remaining.size:  # stacked boxes all prefer one column, so a pass would match only one
        for row, column in _follow_nearest_neighbor_chain(remaining):
            matched_columns[rows[row]] = columns[column]
    rows = (matched_columns >= 0).nonzero()[0]
    return Matches(rows, matched_columns[rows], scores[rows, matched_columns[rows]])


def _follow_nearest_neighbor_chain(scores: Array) -> Iterator[tuple[int, int]]:
    """Yield the greedy matches one at a time, in quadratic time for any `scores`."""
    remaining = np.nan_to_num(scores)
    stack = list(range(len(scores)))
    matched_rows: set[int] = set()
    while len(matched_rows) < min(scores.shape):
        if (row := stack[-1]) in matched_rows:
            stack.pop()
            continue
        column = int(remaining[row].argmax())
        if (best_row := int(remaining[:, column].argmax())) != row:
            stack.append(best_row)
            continue
        remaining[row] = remaining[:, column] = -np.inf
        matched_rows.add(row)
        yield row, column


def merge_matches(box_counts: Sequence[int], matches: Mapping[tuple[int, int], Matches]) -> Array:
    """Return a label for each box, from the matches of each pair of camera indices.

    Matches merge, likeliest first, unless that would give one person two boxes of one camera.
    """
    starts = np.cumsum([0, *box_counts])
    edges = [
        edge
        for (first, second), (queries, galleries, scores) in matches.items()
        for edge in np.c_[-scores, starts[first] + queries, starts[second] + galleries].tolist()
    ]
    labels = np.arange(starts[-1])
    cameras = [{camera} for camera, count in enumerate(box_counts) for _ in range(count)]
    for _, first_box, second_box in sorted(edges):
        target, source = labels[[int(first_box), int(second_box)]]
        if cameras[target].isdisjoint(cameras[source]):
            cameras[target] |= cameras[source]
            labels[labels == source] = target
    return np.unique(labels, return_inverse=True)[1]


def count_people_by_threshold(box_count: int, matches: Matches, thresholds: Array) -> Array:
    """Return the people in two cameras with `box_count` boxes in total, at each threshold."""
    return box_count - (np.exp(matches.log_probabilities)[:, None] >= thresholds).sum(0)


def find_best_threshold_index(errors: Array) -> int:
    """Return the first index on the last axis with the smallest sum of absolute `errors`."""
    return int(errors.reshape(-1, errors.shape[-1]).sum(0).argmin())
