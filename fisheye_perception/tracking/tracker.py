"""Online multi-object tracking in one camera's images: the default tracker and its baseline."""

import logging
import math
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np
from scipy.special import logit

from fisheye_perception.config.room import RoomConfig
from fisheye_perception.config.tracker import MAX_ID_TIMEOUT_SECONDS
from fisheye_perception.detection.repp import PUBLISHED_CONFIG, link_boxes
from fisheye_perception.detection.retractions import find_retractions
from fisheye_perception.geometry.assignment import solve_sparse_assignment
from fisheye_perception.geometry.boxes import compute_iou, compute_paired_iou, find_nearby_pairs
from fisheye_perception.tracking import association, kalman_filter, state
from fisheye_perception.tracking.association import CandidatePairs
from fisheye_perception.tracking.state import TRACK_DTYPE, TrackerConfig, TrackMeasurements
from fisheye_perception.types import NO_ID, Array, Boxes, ImageSize

# A detector's errors last, so frames that are closer together than this count for less.
CORRELATION_SECONDS = 1.0
MAX_PREDICTION_SECONDS = 10.0
NEW_TRACK_LOG_ODDS = -30.0  # no history: the first detection alone sets the probability

WARNING_INTERVAL_SECONDS = 60.0
MIN_FEATURE_IOU = 0.2  # of a track and the detection whose features it takes
TENTATIVE_TIMEOUT_SECONDS = 5.0  # without a detection, for a track that was never confirmed
MAX_COAST_SECONDS = 10.0
SMOOTHING_SECONDS = 1.0  # of a track's score and colors
DUPLICATE_IOU = 0.5
HYSTERESIS_LOG_ODDS = 1.0  # keeps a borderline track from flickering between close frames

BASELINE_MIN_SCORE = 0.3

log = logging.getLogger(__name__)


class TrackObservations(NamedTuple):
    """One frame's input to `update_existence`. Each array has a row per track."""

    scores: Array  # of the matched detection; 0 for a miss
    speeds: Array  # body sizes per second
    motion: Array  # from 0 to 1: how much the box changed, apart from its predicted movement


def update_existence(
    log_odds: Array, observations: TrackObservations, elapsed: Array | float, config: TrackerConfig
) -> Array:
    """Return the tracks' log odds after a frame that is `elapsed` seconds after the previous one.

    This is a Bernoulli filter. A detected track never has lower odds than a new track on that
    detection would have, so someone who returns to a lost track is confirmed as fast as anyone.
    """
    squared_speeds = np.square(np.minimum(observations.speeds, 1))
    exit_rates = config.stationary_exit_rate + config.moving_exit_rate * squared_speeds
    survival = np.exp(-exit_rates * np.minimum(elapsed, MAX_PREDICTION_SECONDS))
    prior = np.log(survival / (np.exp(-log_odds) + (1 + 1e-9) - survival) + 1e-12)

    score_odds = observations.scores / (1 - observations.scores) * (1 / config.neutral_score - 1)
    ratios = config.occlusion_probability + (1 - config.occlusion_probability) * score_odds
    weight = -np.expm1(elapsed / -CORRELATION_SECONDS)
    # Between distant frames, a changed box may as well be another object's.
    motion = (1 - weight) * observations.motion
    hit = weight * (config.score_weight * np.log(ratios) + config.motion_weight * motion)
    detected = hit + np.maximum(prior, (weight - 1) * config.birth_penalty)
    return np.where(observations.scores > 0, detected, prior - weight * config.miss_penalty)


class OnlineTracker(ABC):
    """Tracks the people in one camera. Ids count from `first_id`, and continue after a reset."""

    def __init__(self, first_id: int = 1) -> None:
        self._next_id = first_id
        self._last_warning_time = -math.inf
        self.reset()

    def reset(self) -> None:
        """Delete all tracks."""
        self._timestamp = -math.inf
        self._image_size: ImageSize | None = None
        self._previous_tracks = Boxes.from_arrays(np.zeros(0), np.zeros(0), (0, 0))

    def update(self, timestamp: float, detections: Boxes) -> Boxes:
        """Return the confirmed tracks at `timestamp`, in seconds, with their ids.

        An earlier `timestamp` or another image size resets the tracker.
        """
        if not (is_valid := detections.get_valid_mask()).all():
            detections = detections[is_valid]
            if abs(timestamp - self._last_warning_time) > WARNING_INTERVAL_SECONDS:
                self._last_warning_time = timestamp
                log.warning("dropped %d boxes that are empty or not finite", (~is_valid).sum())
        if timestamp < self._timestamp or detections.image_size != self._image_size:
            self.reset()
        elapsed = timestamp - self._timestamp
        self._timestamp = timestamp
        self._image_size = detections.image_size
        tracks = self._update_tracks(elapsed, detections)
        if detections.features or self._previous_tracks.features:
            tracks = self._previous_tracks = self._attach_features(tracks, detections)
        return tracks

    @abstractmethod
    def _update_tracks(self, elapsed: float, detections: Boxes) -> Boxes:
        """`elapsed` is the seconds since the previous frame, and infinite for the first."""

    def _attach_features(self, tracks: Boxes, detections: Boxes) -> Boxes:
        """Give each track the features of the detection under it, or else its previous ones."""
        previous = self._previous_tracks
        track_indices, detection_indices = find_nearby_pairs(tracks.xywha, detections.xywha)
        ious = compute_paired_iou(tracks.xywha[track_indices], detections.xywha[detection_indices])
        matches = solve_sparse_assignment(track_indices, detection_indices, ious - MIN_FEATURE_IOU)
        track_indices, detection_indices = track_indices[matches], detection_indices[matches]
        _, continued_indices, previous_indices = np.intersect1d(
            tracks.ids, previous.ids, return_indices=True
        )
        features = {}
        for name in (detections if len(detections) else previous).features:
            values = features[name] = tracks.get_feature(name).copy()
            values[continued_indices] = previous.get_feature(name)[previous_indices]
            values[track_indices] = detections.get_feature(name)[detection_indices]
        return replace(tracks, features=features)

    def _allocate_ids(self, count: int) -> Array:
        self._next_id += count
        return np.arange(self._next_id - count, self._next_id)


class Tracker(OnlineTracker):
    """The default tracker: a Kalman filter and an existence probability for each track.

    A track's score is the moving average of its detections' scores, and decays while it has none.
    A lost track's id can be recovered for `id_timeout` seconds.
    """

    def __init__(
        self,
        config: TrackerConfig | None = None,
        first_id: int = 1,
        id_timeout: float = MAX_ID_TIMEOUT_SECONDS,
    ) -> None:
        self._id_timeout = id_timeout
        self._config = config or TrackerConfig.load()
        self._confirm_log_odds = logit(self._config.confirm_probability)
        super().__init__(first_id)

    @classmethod
    def from_room(cls, room: RoomConfig, first_id: int = 1) -> Self:
        """Return a tracker with the settings of the room's `tracker` section."""
        config = replace(TrackerConfig.load(), **room.tracker.model_dump(exclude={"id_timeout"}))
        return cls(config, first_id, room.tracker.id_timeout)

    def reset(self) -> None:
        """Delete all tracks."""
        super().reset()
        self._tracks = np.zeros(0, TRACK_DTYPE)
        self._birth_count = 0

    def _update_tracks(self, elapsed: float, detections: Boxes) -> Boxes:
        if (is_retraction := find_retractions(detections)).any():
            # As a lost track, it could pass its id to someone across a line: a false crossing.
            ious = compute_iou(self._tracks["xywha"], detections.xywha[is_retraction])
            self._tracks = self._tracks.compress(ious.max(1) < DUPLICATE_IOU)
            detections = detections[~is_retraction]
        if elapsed == math.inf:
            self._ground_plane = state.NominalGroundPlane(detections.image_size)
        else:
            kalman_filter.predict(self._tracks, elapsed, self._ground_plane, self._config)
        measurements = TrackMeasurements.from_detections(
            detections, self._ground_plane, self._config
        )
        self._update_existence(self._apply_measurements(measurements), elapsed)
        self._confirm_tracks(elapsed)
        tracks = self._tracks.compress(self._tracks["is_confirmed"])
        self._prune_tracks()
        scores = tracks["score"] * np.exp(tracks["time_since_update"] / -MAX_COAST_SECONDS)
        xywha, ids = tracks["xywha"].copy(), tracks["id"].copy()
        return Boxes(xywha, scores, ids, np.square(tracks["colors"]), detections.image_size)

    def _apply_measurements(self, measurements: TrackMeasurements) -> TrackObservations:
        """Correct the matched tracks, and start one on each other detection but a duplicate."""
        track_count = len(self._tracks)
        pairs = association.find_candidates(self._tracks, measurements)
        matches = association.associate_detections(self._tracks, measurements, pairs, self._config)
        duplicate_ious = association.compute_duplicate_ious(
            measurements, pairs, matches, track_count
        )
        self._correct_tracks(matches, measurements)
        is_new = duplicate_ious < DUPLICATE_IOU
        is_new[matches.detection_indices] = False
        self._create_tracks(measurements, is_new.nonzero()[0])

        scores, motion = np.zeros((2, len(self._tracks)))
        scores[matches.track_indices] = measurements.scores[matches.detection_indices]
        scores[track_count:] = measurements.scores[is_new]
        size_changes = np.abs(matches.log_size_ratios)
        changes = np.square(matches.shifts + (size_changes[:, 0] + size_changes[:, 1]) / 2)
        # A box that overlaps a better one may only follow that person's movements.
        independence = np.maximum(1 - duplicate_ious[matches.detection_indices] / DUPLICATE_IOU, 0)
        half_change = (self._config.measurement_stddev / 2) ** 2
        motion[matches.track_indices] = independence * changes / (changes + half_change)
        return TrackObservations(scores, state.get_speeds(self._tracks), motion)

    def _correct_tracks(self, matches: CandidatePairs, measurements: TrackMeasurements) -> None:
        tracks = self._tracks.take(matches.track_indices)
        kalman_filter.correct(tracks, matches, measurements, self._ground_plane)
        weights = -np.expm1(tracks["time_since_update"] / -SMOOTHING_SECONDS)
        scores = measurements.scores[matches.detection_indices]
        tracks["score"] += weights * (scores - tracks["score"])
        if measurements.colors.any():
            changes = measurements.colors[matches.detection_indices] - tracks["colors"]
            tracks["colors"] = state.normalize_rows(tracks["colors"] + weights[:, None] * changes)
        tracks["time_since_update"] = 0
        self._tracks.put(matches.track_indices, tracks)

    def _create_tracks(self, measurements: TrackMeasurements, indices: Array) -> None:
        if not len(indices):
            return
        tracks = np.zeros(len(indices), TRACK_DTYPE)
        tracks["xywha"] = measurements.xywha[indices]
        tracks["position"] = measurements.positions[indices]
        tracks["body_size"] = measurements.body_sizes[indices]
        tracks["position_variance"] = tracks["size_variance"] = measurements.variances[indices]
        tracks["velocity_variance"] = (association.MAX_SPEED / 2) ** 2
        tracks["log_odds"] = NEW_TRACK_LOG_ODDS
        tracks["score"] = measurements.scores[indices]
        tracks["colors"] = measurements.colors[indices]
        tracks["id"] = NO_ID
        tracks["birth_index"] = self._birth_count + np.arange(len(indices))
        self._birth_count += len(indices)
        # As bytes: NumPy would take longer to compare the fields than to process the frame.
        track_bytes = np.concatenate([self._tracks.view(np.uint8), tracks.view(np.uint8)])
        self._tracks = track_bytes.view(TRACK_DTYPE)

    def _update_existence(self, observations: TrackObservations, elapsed: float) -> None:
        tracks = self._tracks
        tracks["log_odds"] = update_existence(
            tracks["log_odds"], observations, elapsed, self._config
        )

    def _confirm_tracks(self, elapsed: float) -> None:
        """Mark the tracks to report, and give each of them an id."""
        tracks = self._tracks
        ids, time_since_update = tracks["id"], tracks["time_since_update"]
        is_confirmed = tracks["is_confirmed"]
        hysteresis = HYSTERESIS_LOG_ODDS * math.exp(-elapsed / CORRELATION_SECONDS)
        is_likely = tracks["log_odds"] >= self._confirm_log_odds - hysteresis * is_confirmed
        is_confirmed[:] = is_likely & (time_since_update <= MAX_COAST_SECONDS)
        has_id = ids != NO_ID
        if len(new_indices := (is_confirmed & ~has_id).nonzero()[0]):
            lost_indices = (has_id & ~(is_confirmed & (time_since_update == 0))).nonzero()[0]
            new_matches, lost_matches = association.recover_lost_tracks(
                tracks.take(new_indices), tracks.take(lost_indices)
            )
            replaced_indices = lost_indices[lost_matches]
            ids[new_indices[new_matches]] = ids[replaced_indices]
            ids[replaced_indices] = NO_ID
            is_confirmed[replaced_indices] = False
            time_since_update[replaced_indices] = math.inf
            unmatched_indices = np.delete(new_indices, new_matches)
            ids[unmatched_indices] = self._allocate_ids(len(unmatched_indices))

    def _prune_tracks(self) -> None:
        # After the frame and not before it, so that a gap between frames deletes no track.
        tracks = self._tracks
        timeouts = np.where(tracks["id"] == NO_ID, TENTATIVE_TIMEOUT_SECONDS, self._id_timeout)
        keep_mask = tracks["is_confirmed"] | (tracks["time_since_update"] < timeouts)
        self._tracks = tracks.compress(keep_mask)


class AssociationTracker(OnlineTracker):
    """Tezcan et al. (2022): links consecutive frames by REPP's similarity. A miss ends a track."""

    def reset(self) -> None:
        """Delete all tracks."""
        super().reset()
        self._xywha = np.zeros((0, 5))
        self._ids = np.zeros(0, int)

    def _update_tracks(self, elapsed: float, detections: Boxes) -> Boxes:
        boxes = detections[detections.scores >= BASELINE_MIN_SCORE]
        min_probability = PUBLISHED_CONFIG.min_link_probability
        links = link_boxes(self._xywha, boxes.xywha, boxes.image_size, min_probability)
        is_linked = links >= 0
        ids = np.empty(len(boxes), int)
        ids[is_linked] = self._ids[links[is_linked]]
        ids[~is_linked] = self._allocate_ids(int((~is_linked).sum()))
        self._xywha = boxes.xywha.copy()
        self._ids = ids.copy()
        return replace(boxes, ids=ids)
