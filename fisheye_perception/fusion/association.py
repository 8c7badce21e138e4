"""Decides which boxes from different cameras show the same person."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from fisheye_perception.fusion.localization import (
    FloorMeasurements,
    compute_histogram_roots,
    estimate_positions,
)
from fisheye_perception.geometry.assignment import solve_sparse_assignment
from fisheye_perception.types import Array

# The prior that a box has a match, by the number of boxes in the busiest camera.
PRIOR_BOX_COUNTS = (20, 60)
PRIOR_LOG_ODDS = (9.0, 5.0)
UNEXPECTED_LOG_ODDS = -4.0  # that a box shows a known person who is not predicted there
# The fraction of its own candidate's log odds that a box takes into a group. Without it, one
# person who was split in two would stay split.
CARRYOVER_WEIGHT = 0.7
HUE_WEIGHT = 12.0  # log odds per unit of distance below the mean
MEAN_HUE_DISTANCE = 0.22
MAX_STABLE_BOX_COUNT = 120  # among more boxes, some prediction is nearly always wrong
# The rows of `_stack_terms`.
_SIZE_ROW = 0
_INFORMATION_ROWS = slice(1, 17)
_HISTOGRAM_ROWS = slice(17, None)


class AssociationCandidates(NamedTuple):
    """Known people whom a box may show, sorted by box and then by person."""

    person_indices: Array
    box_indices: Array
    log_odds: Array  # above UNEXPECTED_LOG_ODDS


NO_CANDIDATES = AssociationCandidates(np.zeros(0, int), np.zeros(0, int), np.zeros(0))


def compute_prior_log_odds(measurements: FloorMeasurements) -> float:
    """Return the prior of a match. A crowd has more occlusion and more chance alignments."""
    max_box_count = np.bincount(measurements.camera_indices).max(initial=0)
    return float(np.interp(max_box_count, PRIOR_BOX_COUNTS, PRIOR_LOG_ODDS))


def group_measurements(
    measurements: FloorMeasurements,
    candidates: AssociationCandidates,
    person_count: int,
    prior_log_odds: float,
) -> Array:
    """Return an (N,) label for the boxes: a known person's index, or a number past them.

    The cameras are assigned one at a time, optimally, to the groups that the others form, so no
    label has two boxes of one camera. A box that gains nothing stays alone. All but the last camera
    are then assigned again, as their first assignment did not see the later ones.

    These passes are skipped if `candidates` alone give labels that no camera's pass would change.
    """
    box_count = len(measurements.camera_indices)
    if person_count and 0 < box_count <= MAX_STABLE_BOX_COUNT:
        stable_labels = _find_stable_labels(measurements, candidates, person_count, prior_log_odds)
        if stable_labels is not None:
            return stable_labels
    groups = _Groups(measurements, person_count + box_count)
    labels = np.full(box_count, -1)
    starts = np.flatnonzero(np.diff(measurements.camera_indices, prepend=-1, append=-1))
    camera_ranges = [np.arange(*bounds) for bounds in pairwise(starts)]
    candidate_codes = candidates.box_indices * len(groups.sizes) + candidates.person_indices
    padded_codes = np.append(candidate_codes, -1)
    padded_log_odds = np.append(candidates.log_odds, 0)
    for camera_boxes in camera_ranges + camera_ranges[:-1]:
        first_box = camera_boxes[0]
        if labels[first_box] >= 0:
            groups.add(labels[camera_boxes], camera_boxes, -1)
        pair_labels, pair_boxes, log_odds = groups.score_pairs(camera_boxes)
        pair_codes = pair_boxes * len(groups.sizes) + pair_labels
        lookup = candidate_codes.searchsorted(pair_codes)
        log_odds += prior_log_odds + np.where(
            padded_codes[lookup] == pair_codes,
            padded_log_odds[lookup],
            UNEXPECTED_LOG_ODDS * (pair_labels < person_count),
        )
        # Known people who have no box yet are candidates too.
        unused = np.arange(*candidates.box_indices.searchsorted([first_box, camera_boxes[-1] + 1]))
        unused = unused[groups.sizes[candidates.person_indices[unused]] == 0]
        unused_people, unused_boxes, unused_log_odds = (column[unused] for column in candidates)
        log_odds += _compute_carryovers(unused_boxes, unused_log_odds, box_count)[pair_boxes]
        pair_labels = np.concatenate([pair_labels, unused_people])
        pair_boxes = np.concatenate([pair_boxes, unused_boxes])
        log_odds = np.concatenate([log_odds, unused_log_odds])
        selected = solve_sparse_assignment(pair_boxes - first_box, pair_labels, log_odds)
        free_labels = (groups.sizes[person_count:] == 0).nonzero()[0]
        labels[camera_boxes] = person_count + free_labels[: len(camera_boxes)]
        labels[pair_boxes[selected]] = pair_labels[selected]
        groups.add(labels[camera_boxes], camera_boxes, 1)
    return labels


def _find_stable_labels(
    measurements: FloorMeasurements,
    candidates: AssociationCandidates,
    person_count: int,
    prior_log_odds: float,
) -> Array | None:
    """Return each box's predicted person, or None if any camera would be assigned otherwise.

    All cameras are tested in one batch, which costs about as much as one camera's pass.
    """
    people, boxes, predicted_log_odds = candidates
    cameras = measurements.camera_indices
    pair_cameras = cameras[boxes]
    columns = pair_cameras * person_count + people
    predicted = solve_sparse_assignment(boxes, columns, predicted_log_odds)
    if len(predicted) < len(cameras):
        return None
    labels = people[predicted]
    # (boxes, candidates): a candidate's group is the person's boxes in the other cameras.
    is_member = (labels[:, None] == people) & (cameras[:, None] != pair_cameras)
    groups = _stack_terms(measurements) @ is_member
    is_unused = groups[_SIZE_ROW] == 0
    information = groups[_INFORMATION_ROWS].reshape(4, 4, -1)
    pair_indices = np.arange(len(boxes))
    log_odds = prior_log_odds + measurements.compute_match_log_odds(
        information, estimate_positions(information), pair_indices, boxes
    )
    log_odds += _compute_hue_log_odds(groups[_HISTOGRAM_ROWS], pair_indices, measurements, boxes)
    log_odds += _compute_carryovers(boxes, predicted_log_odds * is_unused, len(cameras))[boxes]
    log_odds[is_unused] = 0
    selected = solve_sparse_assignment(boxes, columns, predicted_log_odds + log_odds)
    return labels if np.array_equal(selected, predicted) else None


def _compute_carryovers(box_indices: Array, unused_log_odds: Array, box_count: int) -> Array:
    """Return the log odds that each box takes into a group, from the people who have no box."""
    best_log_odds = np.zeros(box_count)
    np.maximum.at(best_log_odds, box_indices, unused_log_odds)
    return CARRYOVER_WEIGHT * best_log_odds


def _stack_terms(measurements: FloorMeasurements) -> Array:
    """Return the (rows, N) values that are summed over a group."""
    ones = np.ones((1, len(measurements.scores)))
    return np.concatenate([ones, *measurements.information, measurements.histograms])


class _Groups:
    """The sums over each label's boxes."""

    def __init__(self, measurements: FloorMeasurements, label_count: int) -> None:
        self._measurements = measurements
        self._terms = _stack_terms(measurements)
        self._sums = np.zeros((len(self._terms), label_count))
        self.sizes = self._sums[_SIZE_ROW]

    def add(self, labels: Array, box_indices: Array, sign: int) -> None:
        self._sums[:, labels] = self._sums.take(labels, 1) + sign * self._terms.take(box_indices, 1)

    def score_pairs(self, camera_boxes: Array) -> tuple[Array, Array, Array]:
        """Return the label, box index and log odds of each pair that passes the gate."""
        measurements = self._measurements
        used_labels = self.sizes.nonzero()[0]
        if not len(used_labels):
            return used_labels, used_labels, np.zeros(0)
        groups = self._sums.take(used_labels, 1)
        information = groups[_INFORMATION_ROWS].reshape(4, 4, -1)
        bodies = estimate_positions(information)
        body_indices, box_indices = measurements.find_candidate_pairs(
            bodies, np.arange(len(used_labels)), camera_boxes
        )
        log_odds = measurements.compute_match_log_odds(
            information, bodies, body_indices, box_indices
        )
        histograms = groups[_HISTOGRAM_ROWS]
        log_odds += _compute_hue_log_odds(histograms, body_indices, measurements, box_indices)
        return used_labels[body_indices], box_indices, log_odds


def _compute_hue_log_odds(
    histograms: Array, group_indices: Array, measurements: FloorMeasurements, box_indices: Array
) -> Array | float:
    """From the Hellinger distance of each group and box pair; 0 where either is unknown."""
    if not measurements.has_histograms:
        return 0.0
    group_roots, is_group_known = compute_histogram_roots(histograms)
    box_roots, is_box_known = measurements.histogram_roots
    overlap = np.einsum(
        "bn,bn->n", group_roots.take(group_indices, 1), box_roots.take(box_indices, 1)
    )
    is_known = is_group_known[group_indices] & is_box_known[box_indices]
    return HUE_WEIGHT * (MEAN_HUE_DISTANCE - np.sqrt(np.maximum(1 - overlap, 0))) * is_known
