"""Assigns detections to tracks, and lost ids to newly confirmed tracks."""

from typing import NamedTuple

import numpy as np
from scipy.special import expit

from fisheye_perception.geometry import assignment
from fisheye_perception.geometry.assignment import MAX_PAIR_COUNT
from fisheye_perception.geometry.boxes import align_boxes, get_centers
from fisheye_perception.tracking.state import TrackerConfig, TrackMeasurements, get_pixel_sizes
from fisheye_perception.types import Array

MAX_SPEED = 2.0  # body sizes per second: a brisk walk
MAX_RECOVERY_DISTANCE = 5.0  # body sizes
STUDENT_T_DOF = 4  # heavy tails: a sudden start is rare, but not impossible
CLUTTER_LIKELIHOOD = 0.01  # so that a weak or lost track can still be matched where it is
# One person's colors mostly differ by under 0.05, and two people's by over 0.1.
NEUTRAL_COLOR_DISTANCE = 0.1


class CandidatePairs(NamedTuple):
    """Pairs of a track and a nearby detection. Each array has a row per pair."""

    track_indices: Array
    detection_indices: Array
    predicted_xywha: Array  # the track's box, written with the angle nearest to the detection's
    shifts: Array  # between the centers in the image, in body sizes
    log_size_ratios: Array  # pairs x 2: the detection's sides over the track's
    ious: Array


def find_candidates(tracks: Array, measurements: TrackMeasurements) -> CandidatePairs:
    """Return the pairs whose detection is within the track's gate."""
    pixel_sizes = get_pixel_sizes(tracks["xywha"])
    gate_radii = pixel_sizes * (1 + MAX_SPEED * np.minimum(tracks["time_since_update"], 1))
    track_indices, detection_indices = assignment.find_pairs_within(
        get_centers(tracks["xywha"]), gate_radii, get_centers(measurements.xywha), MAX_PAIR_COUNT
    )
    detected = measurements.xywha.take(detection_indices, 0)
    predicted = align_boxes(tracks["xywha"].take(track_indices, 0), detected[:, 4])
    track_sides, detection_sides = predicted[:, 2:4], detected[:, 2:4]
    offsets = get_centers(detected) - get_centers(predicted)
    # Neighbors stand nearly parallel, so this IoU ignores the angle between the boxes.
    aligned_offsets = offsets * np.exp(-1j * np.pi / 180 * predicted[:, 4])
    spans = (track_sides + detection_sides) / 2 - np.abs(aligned_offsets.view(float).reshape(-1, 2))
    spans = np.maximum(np.minimum(spans, np.minimum(track_sides, detection_sides)), 0)
    intersections, sizes = spans[:, 0] * spans[:, 1], pixel_sizes[track_indices]
    unions = sizes * sizes + detection_sides[:, 0] * detection_sides[:, 1] - intersections
    return CandidatePairs(
        track_indices,
        detection_indices,
        predicted,
        np.abs(offsets) / sizes,
        np.log(detection_sides / track_sides),
        intersections / unions,
    )


def associate_detections(
    tracks: Array, measurements: TrackMeasurements, pairs: CandidatePairs, config: TrackerConfig
) -> CandidatePairs:
    """Return the one-to-one matches with the greatest total log odds."""
    track_indices, detection_indices = pairs.track_indices, pairs.detection_indices
    measurement_variances = measurements.variances[detection_indices]
    position_variances = tracks["position_variance"][track_indices] + measurement_variances
    size_variances = tracks["size_variance"][track_indices] + measurement_variances
    innovations = measurements.positions[detection_indices] - tracks["position"][track_indices]
    distances = np.abs(innovations) / tracks["body_size"][track_indices]
    size_errors = np.einsum("ij,ij->i", pairs.log_size_ratios, pairs.log_size_ratios)
    mahalanobis_squared = distances * distances / position_variances + size_errors / size_variances
    # A likely track prefers a high score. So someone who stands up keeps their track, and the weak
    # detection on their chair gets another.
    existence = expit(tracks["log_odds"][track_indices])
    score_ratios = measurements.scores[detection_indices] / config.neutral_score
    likelihoods = existence * score_ratios + CLUTTER_LIKELIHOOD
    log_odds = np.log(config.match_odds * likelihoods / position_variances)
    log_odds -= (STUDENT_T_DOF / 2 + 2) * np.log1p(mahalanobis_squared / STUDENT_T_DOF)
    if measurements.colors.any():
        color_distances = compute_color_distances(
            tracks["colors"], measurements.colors, (track_indices, detection_indices), default=0
        )
        log_odds -= color_distances / NEUTRAL_COLOR_DISTANCE
    matches = assignment.solve_sparse_assignment(track_indices, detection_indices, log_odds)
    return CandidatePairs(*(column.take(matches, 0) for column in pairs))


def compute_duplicate_ious(
    measurements: TrackMeasurements,
    pairs: CandidatePairs,
    matches: CandidatePairs,
    track_count: int,
) -> Array:
    """Return each detection's greatest IoU with a track that matched a higher-scoring one."""
    matched_scores = np.zeros(track_count)
    matched_scores[matches.track_indices] = measurements.scores[matches.detection_indices]
    is_weaker = matched_scores[pairs.track_indices] > measurements.scores[pairs.detection_indices]
    ious = np.zeros(len(measurements.scores))
    np.maximum.at(ious, pairs.detection_indices, pairs.ious * is_weaker)
    return ious


def recover_lost_tracks(new_tracks: Array, lost_tracks: Array) -> tuple[Array, Array]:
    """Return the indices of new tracks, and of the lost tracks that they continue.

    Equal colors double the distance that is accepted, and clearly different ones exclude a match.
    """
    body_sizes = new_tracks["body_size"]
    gate_radii = 2 * MAX_RECOVERY_DISTANCE * body_sizes
    new_indices, lost_indices = assignment.find_pairs_within(
        new_tracks["position"], gate_radii, lost_tracks["position"], MAX_PAIR_COUNT
    )
    offsets = new_tracks["position"][new_indices] - lost_tracks["position"][lost_indices]
    distances = np.abs(offsets) / body_sizes[new_indices]
    lost_seconds = lost_tracks["time_since_update"][lost_indices]
    max_distances = np.minimum(1 + MAX_SPEED * lost_seconds, MAX_RECOVERY_DISTANCE)
    color_distances = compute_color_distances(
        new_tracks["colors"],
        lost_tracks["colors"],
        (new_indices, lost_indices),
        NEUTRAL_COLOR_DISTANCE,
    )
    gains = 2 - distances / max_distances - color_distances / NEUTRAL_COLOR_DISTANCE
    matches = assignment.solve_sparse_assignment(new_indices, lost_indices, gains)
    return new_indices[matches], lost_indices[matches]


def compute_color_distances(
    first: Array, second: Array, pairs: tuple[Array, Array], default: float
) -> Array:
    """Return 1 minus the Bhattacharyya coefficient of paired rows; `default` if one is unknown."""
    rows, columns = pairs
    is_known = first.any(1)[rows] & second.any(1)[columns]
    coefficients = np.einsum("ij,ij->i", first.take(rows, 0), second.take(columns, 0))
    return np.where(is_known, 1 - coefficients, default)
