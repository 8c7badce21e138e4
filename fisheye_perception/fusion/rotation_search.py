"""Finds the rotation of one camera under which its boxes best match the other cameras'."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fisheye_perception.fusion.camera_view import BODY_CENTER_HEIGHT_METERS
from fisheye_perception.fusion.localization import (
    FloorMeasurements,
    PositionEstimate,
    compute_bearings,
    estimate_positions,
)
from fisheye_perception.geometry.lens import Lens
from fisheye_perception.geometry.pose import Pose
from fisheye_perception.types import Array, Boxes

MAX_TILT_DEGREES = 45
GRID_STEP_DEGREES = 4
MATCH_RADIUS_DEGREES = 8  # about the error of a direction that another camera predicts
GATE_DEGREES = 20
MIN_PEAK_DISTANCE_DEGREES = 20
CANDIDATES_PER_PEAK = 10
MATCH_LOG_ODDS = 2.0
EXTRA_STDDEV_METERS = 0.05
_MATCH_RADIUS_RADIANS = math.radians(MATCH_RADIUS_DEGREES)
_GATE_COSINE = np.cos(np.radians(GATE_DEGREES))


def _make_rotations(vectors: Array) -> Array:
    """Return the (N, 3, 3) matrices of (N, 3) rotation vectors in degrees (Rodrigues' formula)."""
    angles = np.radians(np.linalg.norm(vectors, axis=1))[:, None, None]
    skew = np.cross(np.eye(3), np.radians(vectors)[:, None])
    first_order = np.sinc(angles / np.pi) * skew
    return np.eye(3) + first_order + np.sinc(angles / (2 * np.pi)) ** 2 / 2 * skew @ skew


_STEPS = np.arange(MAX_TILT_DEGREES // GRID_STEP_DEGREES + 1) * GRID_STEP_DEGREES
_GRID = np.stack(np.meshgrid(*[np.r_[-_STEPS[1:], _STEPS]] * 2, 0), -1).reshape(-1, 3)
_TILTS = _make_rotations(_GRID[np.linalg.norm(_GRID, axis=1) <= MAX_TILT_DEGREES])
_YAWS = _make_rotations(np.outer(np.arange(0, 360, GRID_STEP_DEGREES), [0, 0, 1]))


class BoxSample(NamedTuple):
    """One box, and the other cameras' simultaneous boxes, with the camera above the origin."""

    timestamp: float
    xywha: Array
    reference_information: Array  # (4, 4, references)
    log_odds: float  # of its best match in the calibrated pose


def compute_rotation_degrees(rotations: Array, other: Array) -> Array:
    """Return the angle between each of (N, 3, 3) `rotations` and the (3, 3) `other`."""
    return np.degrees(np.arccos((((rotations * other).sum((1, 2)) - 1) / 2).clip(-1, 1)))


def compute_best_log_odds(
    queries: FloorMeasurements,
    information: Array,
    bodies: PositionEstimate,
    pairs: tuple[Array, Array],
    camera_height: float,
) -> Array:
    """Return the log odds of each query's best match, and at least 0.

    The queries' camera is above the origin. `bodies` are the estimates from `information`.
    `pairs` has the query and body indices to compare, which broadcast against each other.
    """
    query_indices, body_indices = pairs
    headings, angles = queries.bearings.headings, queries.bearings.center_angles
    depth = camera_height - BODY_CENTER_HEIGHT_METERS
    products = (headings.conj() * np.sin(angles))[query_indices] * bodies.positions[body_indices]
    projections = products.real + (depth * np.cos(angles))[query_indices]
    distances = np.hypot(np.abs(bodies.positions), depth)
    is_gated = projections > _GATE_COSINE * distances[body_indices]
    query_indices, body_indices = (item[is_gated] for item in np.broadcast_arrays(*pairs))
    log_odds = queries.compute_match_log_odds(information, bodies, body_indices, query_indices)
    best_log_odds = np.zeros(len(angles))
    np.maximum.at(best_log_odds, query_indices, MATCH_LOG_ODDS + log_odds)
    return best_log_odds


class RotationSearch:
    """Rotations are (3, 3) matrices in the room's frame, applied after the calibrated `pose`."""

    def __init__(self, samples: Sequence[BoxSample], lens: Lens, pose: Pose) -> None:
        self._lens = lens
        self._pose = pose
        self._xywha = np.array([sample.xywha for sample in samples])
        parts = [sample.reference_information for sample in samples]
        self._information = np.concatenate(parts, 2)
        self._box_indices = np.repeat(np.arange(len(parts)), [part.shape[2] for part in parts])
        self._bodies = estimate_positions(self._information)
        self._box_rays = lens.unproject(self._xywha[:, :2]) @ pose.matrix.T

    def propose_rotations(self) -> Array:
        """Return the best rotations around the two highest peaks of a Hough vote.

        A tilt fixes each box's angle from vertical, so each pair of a box and a body at a similar
        angle votes for the one yaw that aligns them.
        """
        rays = self._box_rays @ _TILTS.swapaxes(1, 2)
        box_angles = np.arccos(rays[..., 2].clip(-1, 1)).astype(np.float32)
        body_z = BODY_CENTER_HEIGHT_METERS - self._pose.position[2]
        body_angles = np.arctan2(np.abs(self._bodies.positions), body_z).astype(np.float32)
        # (tilts, bodies), in single precision and indexed flat: a crowd has millions of entries.
        errors = np.abs(box_angles.take(self._box_indices, 1) - body_angles)
        voters = (errors < _MATCH_RADIUS_RADIANS).ravel().nonzero()[0]
        weights = 1 - errors.take(voters) / _MATCH_RADIUS_RADIANS
        box_headings = np.arctan2(rays[..., 1], rays[..., 0]).astype(np.float32)
        body_headings = np.angle(self._bodies.positions).astype(np.float32)
        yaws = (body_headings - box_headings.take(self._box_indices, 1)).take(voters)
        yaw_bins = np.rint(yaws / math.radians(GRID_STEP_DEGREES)).astype(int)
        yaw_bins = np.arange(len(_YAWS)).take(yaw_bins, mode="wrap")  # faster than the remainder
        bins = voters // len(body_angles) * len(_YAWS) + yaw_bins
        votes = np.bincount(bins, weights, len(_TILTS) * len(_YAWS)).reshape(len(_TILTS), -1)
        votes = 2 * votes + np.roll(votes, 1, 1) + np.roll(votes, -1, 1)
        best_bins = np.argsort(-votes, axis=None)[: votes.size // 20]
        rotations = _YAWS[best_bins % len(_YAWS)] @ _TILTS[best_bins // len(_YAWS)]
        is_distant = compute_rotation_degrees(rotations, rotations[0]) > MIN_PEAK_DISTANCE_DEGREES
        return np.r_[rotations[:CANDIDATES_PER_PEAK], rotations[is_distant][:CANDIDATES_PER_PEAK]]

    def score_rotations(self, rotations: Array) -> Array:
        """Return the (rotations, samples) log odds of each box's best match, and at least 0."""
        sample_count = len(self._xywha)
        count = len(rotations) * sample_count
        xywha = np.tile(self._xywha, (len(rotations), 1))
        queries = FloorMeasurements.from_boxes(
            Boxes.from_arrays(xywha, np.ones(count), self._lens.size),
            np.zeros(count, int),
            [compute_bearings(self._xywha, self._lens, rotations @ self._pose.matrix)],
            np.zeros(count, complex),
            np.full(count, self._pose.position[2]),
            EXTRA_STDDEV_METERS,
        )
        query_indices = np.arange(0, count, sample_count)[:, None] + self._box_indices
        pairs = query_indices, np.arange(len(self._box_indices))
        log_odds = compute_best_log_odds(
            queries, self._information, self._bodies, pairs, self._pose.position[2]
        )
        return log_odds.reshape(len(rotations), -1)
