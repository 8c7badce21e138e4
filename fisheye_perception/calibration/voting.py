"""Hypotheses for the relative pose of two cameras, by Hough voting over simultaneous boxes."""

from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.special import kl_div

from fisheye_perception.calibration.rig import Samples
from fisheye_perception.fusion.localization import PositionEstimate
from fisheye_perception.geometry.assignment import find_pairs_within
from fisheye_perception.types import NO_ID, Array

YAW_BINS_RADIANS = np.radians(np.arange(0, 360, 6))
CELL_METERS = 0.5
GRID_RADIUS_CELLS = 48
NMS_RADIUS_BINS = 3
MAX_VOTE_COUNT = 30_000
SHUFFLED_VOTE_WEIGHT = 0.7  # below 1, as a slow person also votes correctly in shuffled frames
HYPOTHESIS_COUNT = 3
AFFINITY_CELL_METERS = 1.5

type CameraPair = tuple[int, int]  # ascending indices


class PoseHypothesis(NamedTuple):
    """The second camera of a pair, in the frame of the first."""

    votes: float
    position: complex  # meters
    yaw: float  # radians


def compute_affinities(samples: Samples, estimates: PositionEstimate) -> dict[CameraPair, float]:
    """Return how likely each pair of cameras is to share people, at a fraction of a vote's cost.

    A shared person occupies a floor cell of each camera at the same time. The affinity is the
    largest Poisson deviance of such a co-occurrence count from that of independent cells.
    """
    frame_count = samples.frame_indices.max() + 1
    occupancies = []  # (frames, cells) for each camera
    for camera_index in np.unique(samples.camera_indices):
        mask = samples.is_moving & (samples.camera_indices == camera_index)
        cells = np.round(estimates.positions[mask] / AFFINITY_CELL_METERS)
        cells, columns = np.unique(cells, return_inverse=True)
        entries = np.ones(len(columns)), (samples.frame_indices[mask], columns)
        occupancies.append(csr_array(entries, (frame_count, len(cells))))
    affinities = {}
    for (i, first), (j, second) in combinations(enumerate(occupancies), 2):
        expected = np.outer(first.sum(0), second.sum(0)) / frame_count
        observed = np.maximum((first.T @ second).toarray(), expected)
        affinities[i, j] = float(kl_div(observed, expected).max())
    return affinities


def vote_by_motion(
    samples: Samples, estimates: PositionEstimate, pair: CameraPair
) -> list[PoseHypothesis]:
    """Subtract the votes of shuffled frames, which cancels the peaks due to the room's shape."""
    moving = np.flatnonzero(samples.is_moving)
    first, second = (moving[samples.camera_indices[moving] == index] for index in pair)
    frames = samples.frame_indices
    shuffled_frames = np.random.default_rng(0).permutation(frames.max() + 1)[frames]
    votes = []
    for second_frames in (frames[second], shuffled_frames[second]):
        rows, columns = _join_frames(frames[first], second_frames)
        subset = np.random.default_rng(0).permutation(len(rows))[:MAX_VOTE_COUNT]
        votes.append(_accumulate_votes(estimates, first[rows[subset]], second[columns[subset]]))
    return _find_peaks(votes[0] - SHUFFLED_VOTE_WEIGHT * votes[1], HYPOTHESIS_COUNT)


def vote_by_ids(
    samples: Samples, estimates: PositionEstimate, pair: CameraPair
) -> list[PoseHypothesis]:
    """Return the best pose by the votes of boxes with equal ids, if there are any."""
    ids = samples.boxes.ids
    first, second = (np.flatnonzero((ids != NO_ID) & (samples.camera_indices == i)) for i in pair)
    rows, columns = _join_frames(samples.frame_indices[first], samples.frame_indices[second])
    is_same_id = ids[first[rows]] == ids[second[columns]]
    votes = _accumulate_votes(estimates, first[rows[is_same_id]], second[columns[is_same_id]])
    return _find_peaks(votes, 1) if is_same_id.any() else []


def _join_frames(first_frames: Array, second_frames: Array) -> tuple[Array, Array]:
    """Return the index pairs with equal frame indices."""
    return find_pairs_within(first_frames + 0j, np.full(len(first_frames), 0.5), second_frames + 0j)


def _accumulate_votes(estimates: PositionEstimate, first: Array, second: Array) -> Array:
    """Return (yaw, x, y) votes of box pairs for the poses at which they are one person."""
    shape = len(YAW_BINS_RADIANS), 2 * GRID_RADIUS_CELLS, 2 * GRID_RADIUS_CELLS
    rotated = np.exp(1j * YAW_BINS_RADIANS)[:, None] * estimates.positions[second]
    cells = (estimates.positions[first] - rotated) / CELL_METERS
    x, y = (np.floor([cells.real, cells.imag]) + GRID_RADIUS_CELLS).clip(0, shape[1] - 1)
    bins = np.ravel_multi_index((np.arange(shape[0])[:, None], x.astype(int), y.astype(int)), shape)
    stddevs = np.hypot(estimates.position_stddevs[first], estimates.position_stddevs[second])
    weights = np.tile(1 / (0.5 + stddevs), shape[0])
    votes = np.bincount(bins.ravel(), weights, np.prod(shape)).reshape(shape)
    votes[:, [0, -1]] = votes[:, :, [0, -1]] = 0  # the border holds all out-of-range votes
    return votes


def _find_peaks(votes: Array, peak_count: int) -> list[PoseHypothesis]:
    for axis in (0, 1, 2, 1, 2):  # box filters
        votes = votes + np.roll(votes, 1, axis) + np.roll(votes, -1, axis)
    peaks = []
    for _ in range(peak_count):
        yaw_bin, *cell = np.unravel_index(votes.argmax(), votes.shape)
        position = complex(*(np.array(cell) - GRID_RADIUS_CELLS + 0.5) * CELL_METERS)
        peaks.append(PoseHypothesis(votes.max(), position, YAW_BINS_RADIANS[yaw_bin]))
        yaw_bins = (yaw_bin + np.arange(-NMS_RADIUS_BINS, NMS_RADIUS_BINS + 1)) % len(votes)
        x, y = (slice(max(i - NMS_RADIUS_BINS, 0), i + NMS_RADIUS_BINS + 1) for i in cell)
        votes[yaw_bins, x, y] = 0
    return peaks
