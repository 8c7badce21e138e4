"""The Kalman filter of each person on the floor, and the boxes that it predicts."""

import math

import numpy as np

from fisheye_perception.fusion.association import UNEXPECTED_LOG_ODDS, AssociationCandidates
from fisheye_perception.fusion.localization import (
    MEAN_HEAD_HEIGHT_METERS,
    PRIOR_INFORMATION,
    Bearings,
    FloorMeasurements,
    estimate_positions,
)
from fisheye_perception.geometry.assignment import solve_sparse_assignment
from fisheye_perception.types import NO_ID, Array

SEARCH_TIMEOUT_SECONDS = 5.0  # a missed person is expected near their last position for this long
ACCELERATION_NOISE = 0.22  # meters per second, accumulated in a second
ACCELERATION_NOISE_PER_SPEED = 0.7  # moving people change course more readily
HEAD_HEIGHT_NOISE = 0.04  # meters, accumulated in a second
VELOCITY_DECAY_SECONDS = 3.0
INITIAL_SPEED_STDDEV = 0.6
MAX_SPEED = 2.0  # meters per second, of a brisk walk
# The terms of the log odds that a box shows a known person.
MOTION_LOG_ODDS = 5.0
MOTION_WEIGHT = 0.6  # discounted, as a box's errors are correlated from frame to frame
SAME_BOX_LOG_ODDS = 2.7
SAME_BOX_SLOPE = 0.9
SAME_TRACK_LOG_ODDS = 3.0
PERSISTENCE_LOG_ODDS = 4.5
MIN_EXISTENCE_LOG_ODDS = -2.0
STATIONARY_SPEED = 0.5  # above it, a box at a person's last position may as well be another's
# From one frame to the next, in box sizes: lateral, top, bottom and width.
BOX_CHANGE_STDDEVS = np.array([[0.08], [0.04], [0.15], [0.12]])
_IDENTITY = np.eye(3)


class PersonTracks:
    """Arrays with one row per person. A state is x, y, head height, vx and vy, in meters."""

    def __init__(self, person_count: int, camera_count: int) -> None:
        self.ids = np.full(person_count, NO_ID)
        self.states = np.tile([0, 0, MEAN_HEAD_HEIGHT_METERS, 0, 0], (person_count, 1))
        covariance = np.diag([1e5, 1e5, 1, INITIAL_SPEED_STDDEV**2, INITIAL_SPEED_STDDEV**2])
        self.covariances = np.tile(covariance, (person_count, 1, 1))
        self.times_since_update = np.zeros(person_count)
        self.ages = np.zeros(person_count)
        # The latest track and box in each camera.
        self.track_ids = np.full((person_count, camera_count), NO_ID)
        self.box_shapes = np.full((person_count, camera_count, 5), np.nan)
        # How long only other cameras have detected the person.
        self.missed_seconds = np.zeros((person_count, camera_count))
        # ExistenceFilter updates these.
        self.existence_scores = np.zeros(person_count)
        self.is_counted = np.zeros(person_count, bool)
        self.is_tentative = np.zeros(person_count, bool)
        self.is_missed = np.zeros(person_count, bool)

    def __len__(self) -> int:
        return len(self.ids)

    def keep_rows(self, keep_mask: Array) -> None:
        """Delete the other people."""
        vars(self).update({name: column[keep_mask] for name, column in vars(self).items()})

    def append_rows(self, person_count: int) -> None:
        """Add people with the initial state."""
        for name, column in vars(PersonTracks(person_count, self.track_ids.shape[1])).items():
            setattr(self, name, np.concatenate([getattr(self, name), column]))

    def predict(self, elapsed_seconds: float) -> None:
        """Advance every state with a damped constant velocity."""
        self.times_since_update += elapsed_seconds
        self.ages += elapsed_seconds
        step = min(elapsed_seconds, SEARCH_TIMEOUT_SECONDS)
        velocity_decay = math.exp(-step / VELOCITY_DECAY_SECONDS)
        transition, noise = np.zeros((2, 5, 5))
        transition.flat[::6] = 1, 1, 1, velocity_decay, velocity_decay
        transition[0, 3] = transition[1, 4] = step * (1 + velocity_decay) / 2
        noise.flat[::6] = step**3 / 3, step**3 / 3, 0, step, step
        noise[0, 3] = noise[1, 4] = noise[3, 0] = noise[4, 1] = step**2 / 2
        speeds = np.minimum(np.hypot(self.states[:, 3], self.states[:, 4]), MAX_SPEED)
        accelerations = ACCELERATION_NOISE + ACCELERATION_NOISE_PER_SPEED * speeds
        self.states = self.states @ transition.T
        self.covariances = transition @ self.covariances @ transition.T
        self.covariances += noise * accelerations[:, None, None] ** 2
        self.covariances[:, 2, 2] += HEAD_HEIGHT_NOISE**2 * step

    def find_track_owners(self, camera_indices: Array, track_ids: Array) -> Array:
        """Return the index of the person whom each camera track last showed, or -1."""
        people, cameras = (self.track_ids != NO_ID).nonzero()
        known_tracks = zip(cameras.tolist(), self.track_ids[people, cameras].tolist(), strict=True)
        owners = dict(zip(known_tracks, people.tolist(), strict=True))
        tracks = zip(camera_indices.tolist(), track_ids.tolist(), strict=True)
        return np.array([owners.get(track, -1) for track in tracks], int)

    def find_candidates(
        self, measurements: FloorMeasurements, owners: Array
    ) -> AssociationCandidates:
        """Score pairs by the predicted position, the last box in that camera, and the track id."""
        offsets = np.zeros((len(self), 3, 4))
        offsets[..., :3] = _IDENTITY
        offsets[..., 3] = -self.states[:, :3]
        weighted_offsets = np.linalg.solve(self.covariances[:, :3, :3], offsets)
        information = offsets.transpose(0, 2, 1) @ weighted_offsets
        information = np.ascontiguousarray(information.transpose(1, 2, 0))
        bodies = estimate_positions(information)
        recent_people = (self.times_since_update <= SEARCH_TIMEOUT_SECONDS).nonzero()[0]
        people, boxes = measurements.find_candidate_pairs(
            bodies, recent_people, np.arange(len(owners))
        )
        owned_boxes = (owners >= 0).nonzero()[0]
        is_other = owners[boxes] != people
        people = np.concatenate([owners[owned_boxes], people[is_other]])
        boxes = np.concatenate([owned_boxes, boxes[is_other]])
        motion = measurements.compute_match_log_odds(information, bodies, people, boxes)
        log_odds = np.maximum(MOTION_WEIGHT * (MOTION_LOG_ODDS + motion), UNEXPECTED_LOG_ODDS)
        stationary_weights = 1 / (1 + np.square(self.states[:, 3:]).sum(1) / STATIONARY_SPEED**2)
        log_odds += stationary_weights[people] * _compute_same_box_log_odds(
            self.box_shapes[people, measurements.camera_indices[boxes]].T,
            measurements.bearings,
            boxes,
        )
        log_odds += np.minimum(np.maximum(self.existence_scores, MIN_EXISTENCE_LOG_ODDS), 0)[people]
        owned_log_odds = log_odds[: len(owned_boxes)]
        owned_log_odds[:] = np.maximum(owned_log_odds, 0) + SAME_TRACK_LOG_ODDS
        order = (log_odds > UNEXPECTED_LOG_ODDS).nonzero()[0]
        order = order[(boxes[order] * len(self) + people[order]).argsort()]
        return AssociationCandidates(people[order], boxes[order], log_odds[order])

    def assign_groups(self, box_groups: Array, candidates: AssociationCandidates) -> Array:
        """Return each box's label: the person whom its group continues, or a number past them."""
        pair_codes, pair_indices = np.unique(
            box_groups[candidates.box_indices] * len(self) + candidates.person_indices,
            return_inverse=True,
        )
        groups, people = np.divmod(pair_codes, max(len(self), 1))
        # People seldom vanish just as a new one appears beside them.
        log_odds = PERSISTENCE_LOG_ODDS * np.maximum(self.existence_scores[people], 0)
        log_odds += (
            np.bincount(pair_indices, candidates.log_odds - UNEXPECTED_LOG_ODDS)
            + UNEXPECTED_LOG_ODDS * np.bincount(box_groups)[groups]
        )
        selected = solve_sparse_assignment(groups, people, log_odds)
        labels = len(self) + np.arange(len(self) + len(box_groups))
        labels[groups[selected]] = people[selected]
        return labels[box_groups]

    def correct(
        self, measurements: FloorMeasurements, labels: Array, owners: Array, information: Array
    ) -> None:
        """Update the person in each box's label. `information` is (4, 4, people), summed."""
        people = np.bincount(labels).nonzero()[0]
        total = information.transpose(2, 0, 1)[people] + PRIOR_INFORMATION
        precisions = total[:, :3, :3]
        states = self.states[people]
        covariances = self.covariances[people]
        gradients = precisions @ states[:, :3, None] + total[:, :3, 3:]
        gains = covariances[..., :3] @ np.linalg.inv(
            _IDENTITY + precisions @ covariances[:, :3, :3]
        )
        self.states[people] = states - (gains @ gradients)[..., 0]
        covariances = covariances - gains @ precisions @ covariances[:, :3]
        self.covariances[people] = (covariances + covariances.transpose(0, 2, 1)) / 2
        self.times_since_update[people] = 0
        cameras = measurements.camera_indices
        is_owned = owners >= 0
        self.track_ids[owners[is_owned], cameras[is_owned]] = NO_ID
        self.track_ids[labels, cameras] = measurements.track_ids
        self.box_shapes[labels, cameras] = _stack_box_shapes(measurements.bearings).T


def _stack_box_shapes(bearings: Bearings) -> Array:
    headings, center, top, bottom, width = bearings
    directions = headings * center
    return np.array([directions.real, directions.imag, top, bottom, width])


def _compute_same_box_log_odds(previous: Array, bearings: Bearings, box_indices: Array) -> Array:
    """A box's errors persist, so one that barely changed shows the same person."""
    current = _stack_box_shapes(bearings).take(box_indices, 1)
    headings = bearings.headings[box_indices]
    change = current - previous
    change[1] = change[1] * headings.real - change[0] * headings.imag
    change[1:4] /= np.sqrt((current[2] - current[3]) * current[4])
    change[4] = np.log(current[4] / previous[4])
    squared_residuals = np.square(change[1:] / BOX_CHANGE_STDDEVS).sum(0)
    return np.fmax(SAME_BOX_LOG_ODDS - SAME_BOX_SLOPE * np.log1p(squared_residuals / 2), 0)
