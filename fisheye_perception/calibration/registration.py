"""Incremental registration of cameras: Hough voting, then association and refinement in turn."""

from contextlib import suppress
from dataclasses import replace
from functools import cache, partial

import numpy as np

from fisheye_perception.calibration.bundle_adjustment import adjust_bundle
from fisheye_perception.calibration.rig import FIXED_STDDEV, YAW, Rig, Samples, X, Y
from fisheye_perception.calibration.voting import (
    PoseHypothesis,
    compute_affinities,
    vote_by_ids,
    vote_by_motion,
)
from fisheye_perception.errors import InputError
from fisheye_perception.fusion.association import NO_CANDIDATES, group_measurements
from fisheye_perception.fusion.localization import FloorMeasurements
from fisheye_perception.geometry.assignment import solve_sparse_assignment
from fisheye_perception.geometry.pose import wrap_degrees
from fisheye_perception.types import NO_ID, Array

SHORTLIST_PAIR_COUNT = 4  # of the highest affinity, for each camera that is registered
COARSE_BOX_COUNT = 800  # to refine each hypothesis of a pair
BATCH_BOXES_PER_CAMERA = 500  # an assignment's cost is quadratic in its size
MAX_ATTEMPTS_PER_CAMERA = 3
PAIR_ANNEALING_METERS = (0.4, 0.3, 0.2, 0.15, 0.1, 0.05, 0)
OCCLUSION_SCALE = 0.85  # occluded feet inflate ranges, so a shorter baseline is tested too
MIN_SHARED_BOXES = 15
MIN_Z_SCORE = 5.0
MIN_SCORE_RATIO = 1.3  # of the best pose to any distinct one
DISTINCT_POSE_METERS = 1.0
DISTINCT_POSE_DEGREES = 15.0
MORE_DATA_ADVICE = "have someone walk through the entire room for a few minutes"
MATCH_PRIOR_LOG_ODDS = 4.0  # stricter than the fusion's: a missed pair costs nothing here
SCORE_PRIOR_LOG_ODDS = 2.0
FRAME_GAP_METERS = 150.0
MIN_ID_AGREEMENT = 0.8  # with the geometric matches, for ids to count as identities


class CameraError(InputError):
    """The capture does not determine the poses of `camera_names`."""

    def __init__(self, message: str, camera_names: list[str]) -> None:
        super().__init__(message)
        self.camera_names = camera_names


def associate_samples(rig: Rig, samples: Samples, pose_stddev: float = 0.0) -> Array:
    """Return a body label for each box. `pose_stddev` is the rig's remaining error in meters."""
    labels = np.empty(len(samples.boxes), int)
    label_count = 0
    for batch in _split_frames(samples, len(rig.parameters)):
        measurements = _localize_frames(rig, samples[batch], pose_stddev)
        groups = group_measurements(measurements, NO_CANDIDATES, 0, MATCH_PRIOR_LOG_ODDS)
        labels[batch] = label_count + groups
        label_count += len(batch)
    return labels


def _split_frames(samples: Samples, camera_count: int) -> list[Array]:
    """Return the box indices of batches of entire frames."""
    cumulative_counts = np.bincount(samples.frame_indices).cumsum()[samples.frame_indices]
    batch_indices = cumulative_counts // (BATCH_BOXES_PER_CAMERA * camera_count)
    return [np.flatnonzero(batch_indices == index) for index in np.unique(batch_indices)]


def refine_rig(rig: Rig, samples: Samples, annealing_schedule: tuple[float, ...]) -> Rig:
    """Alternate association and bundle adjustment, once for each `pose_stddev` of the schedule."""
    for pose_stddev in annealing_schedule:
        labels = associate_samples(rig, samples, pose_stddev)
        rig = adjust_bundle(rig, samples, labels, step_count=2).rig
    return rig


def _score_pair(rig: Rig, samples: Samples) -> Array:
    """Return each box's log odds of matching the second camera, minus those of shuffled frames."""
    frames = samples.frame_indices
    shuffled_frames = np.random.default_rng(1).permutation(frames.max() + 1)[frames]
    shuffled = replace(
        samples, frame_indices=np.where(samples.camera_indices, shuffled_frames, frames)
    )
    return _compute_match_scores(rig, samples) - _compute_match_scores(rig, shuffled)


def _compute_match_scores(rig: Rig, samples: Samples) -> Array:
    scores = np.zeros(len(samples.boxes))
    for batch in _split_frames(samples, 2):
        floor = _localize_frames(rig, samples[batch], 0.0)
        first, second = (np.flatnonzero(floor.camera_indices == index) for index in (0, 1))
        rows, columns = floor.find_candidate_pairs(floor.estimates, first, second)
        log_odds = floor.compute_match_log_odds(floor.information, floor.estimates, rows, columns)
        log_odds += SCORE_PRIOR_LOG_ODDS
        matches = solve_sparse_assignment(rows, columns, log_odds)
        scores[batch[rows[matches]]] = log_odds[matches]
    return scores


def apply_identities(samples: Samples, labels: Array) -> Array:
    """Return labels from the boxes' ids if those agree across cameras, and else `labels`."""
    ids = samples.boxes.ids
    order = np.argsort(labels, kind="stable")
    is_same_body = np.diff(labels[order]) == 0
    is_same_id = (np.diff(ids[order]) == 0) & (ids[order[1:]] != NO_ID)
    if (is_same_id & is_same_body).sum() <= MIN_ID_AGREEMENT * is_same_body.sum():
        return labels
    # Annotations sometimes repeat an id within a frame. Those boxes stay unmatched.
    rows = np.c_[samples.frame_indices, samples.camera_indices, ids]
    _, inverse, counts = np.unique(rows, axis=0, return_inverse=True, return_counts=True)
    unique_tags = np.where((counts[inverse.ravel()] > 1) | (ids == NO_ID), np.arange(len(ids)), -1)
    rows = np.c_[samples.frame_indices, ids, unique_tags]
    return np.unique(rows, axis=0, return_inverse=True)[1].ravel()


def _localize_frames(rig: Rig, samples: Samples, pose_stddev: float) -> FloorMeasurements:
    """Tile the frames far apart on one floor, so that one assignment associates them all."""
    frames, tile_indices = np.unique(samples.frame_indices, return_inverse=True)
    x, y = np.divmod(tile_indices, int(np.sqrt(len(frames))) + 1)
    spacing = FRAME_GAP_METERS + np.ptp(rig.parameters[:, [X, Y]], axis=0).max()
    return rig.localize_samples(samples, pose_stddev, spacing * (x + 1j * y))


def register_cameras(rig: Rig, samples: Samples, names: list[str]) -> Rig:
    """Move the cameras from the origin into the first one's frame, strongest pair first."""
    estimates = rig.localize_samples(samples).estimates
    affinities = compute_affinities(samples, estimates)
    untried_pairs = sorted(affinities, key=affinities.__getitem__, reverse=True)
    get_hypotheses = cache(partial(vote_by_motion, samples, estimates))
    parameters = rig.parameters.copy()
    errors: dict[int, list[str]] = {index: [] for index in range(1, len(names))}  # unregistered
    while errors:
        eligible = {index for index in errors if len(errors[index]) < MAX_ATTEMPTS_PER_CAMERA}
        pairs = [pair for pair in untried_pairs if eligible & {*pair} and {*pair} - errors.keys()]
        if not pairs:
            message = f"{names[min(errors)]}: {errors[min(errors)][0]}"
            raise CameraError(message, [names[index] for index in errors])
        pair = max(pairs[:SHORTLIST_PAIR_COUNT], key=lambda pair: get_hypotheses(pair)[0].votes)
        untried_pairs.remove(pair)
        anchor, target = pair[::-1] if pair[0] in errors else pair
        hypotheses = vote_by_ids(samples, estimates, pair) + get_hypotheses(pair)
        try:
            pair_rig = _register_pair(
                rig.select_cameras(pair), samples.select_cameras(pair), hypotheses, names[anchor]
            )
        except InputError as error:
            errors[target].append(str(error))
            continue
        # Apply the rigid transform that takes the anchor from the pair's frame to the room's.
        local = dict(zip(pair, pair_rig.parameters, strict=True))
        yaw = parameters[anchor, YAW] - local[anchor][YAW]
        offset = complex(*local[target][:2] - local[anchor][:2]) * np.exp(1j * np.radians(yaw))
        parameters[target] = local[target]
        parameters[target, [X, Y]] = parameters[anchor, [X, Y]] + [offset.real, offset.imag]
        parameters[target, YAW] += yaw
        del errors[target]
    return replace(rig, parameters=parameters)


def _register_pair(
    rig: Rig, samples: Samples, hypotheses: list[PoseHypothesis], anchor_name: str
) -> Rig:
    """Return a rig of two cameras with the best pose. All boxes are used to test the poses."""
    shorter = hypotheses[0]._replace(position=OCCLUSION_SCALE * hypotheses[0].position)

    def search_poses(max_box_count: int) -> Rig:
        rigs = [_refine_pair(rig, samples, pose, max_box_count) for pose in [*hypotheses, shorter]]
        return _select_best_rig(rigs, samples, anchor_name)

    if len(samples.boxes) > COARSE_BOX_COUNT:
        with suppress(InputError):  # a subsample may have too few boxes in a small overlap
            return refine_rig(search_poses(COARSE_BOX_COUNT), samples, (0,))
    return search_poses(len(samples.boxes))


def _refine_pair(rig: Rig, samples: Samples, start: PoseHypothesis, max_box_count: int) -> Rig:
    rig = replace(rig, parameters=rig.parameters.copy(), prior_stddevs=rig.prior_stddevs.copy())
    rig.prior_stddevs[0, [X, Y, YAW]] = FIXED_STDDEV
    rig.parameters[1, [X, Y, YAW]] = start.position.real, start.position.imag, np.degrees(start.yaw)
    # Rows of seats also match when shifted by one seat, so begin with moving people only.
    moving_samples = samples[samples.is_moving].subsample_frames(max_box_count)
    rig = refine_rig(rig, moving_samples, PAIR_ANNEALING_METERS)
    return refine_rig(rig, samples.subsample_frames(max_box_count), PAIR_ANNEALING_METERS[-2:])


def _select_best_rig(rigs: list[Rig], samples: Samples, anchor_name: str) -> Rig:
    """Apply a significance test and a ratio test to the poses of the second camera."""
    results = [(_score_pair(rig, samples), rig) for rig in rigs]
    (scores, best_rig), *alternatives = sorted(results, key=lambda result: -result[0].sum())
    shared_count = np.count_nonzero(scores[samples.is_moving] > 0)
    if shared_count < MIN_SHARED_BOXES or scores.sum() < MIN_Z_SCORE * np.linalg.norm(scores):
        raise InputError(
            f"shares too few moving people with any registered camera, such as {anchor_name}; the "
            "cameras do not overlap or are not synchronized, nobody walked through the overlap, "
            "or --height is wrong"
        )
    for other_scores, other_rig in alternatives:
        x, y, yaw = (other_rig.parameters - best_rig.parameters)[1, [X, Y, YAW]]
        is_distinct = np.hypot(x, y) > DISTINCT_POSE_METERS
        is_distinct |= abs(wrap_degrees(yaw)) > DISTINCT_POSE_DEGREES
        if is_distinct and MIN_SCORE_RATIO * other_scores.sum() > scores.sum():
            advice = f"{MORE_DATA_ADVICE}, by many routes"
            raise InputError(f"its pose relative to {anchor_name} is ambiguous; {advice}")
    return best_rig
