"""Decides who is counted, from the cameras that detect a person and those that should."""

import numpy as np

from fisheye_perception.config.fusion import FusionConfig
from fisheye_perception.fusion.person_tracks import PersonTracks
from fisheye_perception.timing import compute_ema_weight
from fisheye_perception.types import Array

# The existence score is in units of detection score. A person counts while it is not negative.
UNOBSERVED_PENALTY = 0.3
NEW_TRACK_PENALTY = 5.0
MAX_EXISTENCE_SCORE = 2.0
EXISTENCE_TIME_CONSTANT_SECONDS = 1.5
CONFIRMATION_SECONDS = 2.5  # a missed or false detection ends within this time
OUTCOME_MEMORY_EVENTS = 20


class ExistenceFilter:
    """Keeps each person's existence score.

    It learns whether this input's new single-camera tracks are mostly false, and its lost tracks
    mostly missed detections. Only then does it delay the former and bridge the latter, so exact
    boxes are counted as they are.
    """

    def __init__(self, config: FusionConfig) -> None:
        self._config = config
        self._false_new_tracks = _OutcomeAverage()
        self._missed_detections = _OutcomeAverage()

    def update(
        self,
        elapsed_seconds: float,
        people: PersonTracks,
        is_detected: Array,
        score_sums: Array,
        visibility: Array,
    ) -> Array:
        """Update the existence columns of `people`, and return which of them are counted.

        `is_detected` and `visibility` are (people, cameras), and `score_sums` is (people,).
        """
        camera_counts = is_detected.sum(1)
        is_observed = camera_counts > 0
        if is_detected.shape[1] == 1:  # no other camera can confirm or refute the tracker
            return is_observed
        penalties = self._config.miss_penalty * (visibility * ~is_detected).sum(1)
        penalties = np.minimum(penalties, self._config.max_miss_penalty)  # walls are not modeled
        targets = np.where(
            is_observed,
            np.minimum(score_sums - penalties, MAX_EXISTENCE_SCORE),
            -UNOBSERVED_PENALTY - penalties,
        )
        is_new = (people.ages == 0) & (camera_counts == 1) & np.isfinite(elapsed_seconds)
        weight = compute_ema_weight(elapsed_seconds, EXISTENCE_TIME_CONSTANT_SECONDS)
        scores = people.existence_scores + weight * (targets - people.existence_scores)
        new_track_penalties = NEW_TRACK_PENALTY * is_new * self._false_new_tracks.is_majority()
        scores = np.where(people.ages > 0, scores, targets - new_track_penalties)
        # A second camera cancels the new track's penalty at once.
        confirmed_scores = np.maximum(scores, np.minimum(targets, 0))
        people.existence_scores = np.where(camera_counts > 1, confirmed_scores, scores)
        self._record_outcomes(people, camera_counts, is_new)
        is_bridged = people.is_missed & self._missed_detections.is_majority()
        people.is_counted = (people.existence_scores >= 0) & (is_observed | is_bridged)
        return people.is_counted

    def _record_outcomes(self, people: PersonTracks, camera_counts: Array, is_new: Array) -> None:
        is_observed = camera_counts > 0
        is_due = people.ages >= CONFIRMATION_SECONDS
        is_confirmed = people.is_tentative & ((camera_counts > 1) | (is_observed & is_due))
        is_refuted = people.is_tentative & ~is_observed & is_due
        self._false_new_tracks.update(int(is_refuted.sum()), int(is_confirmed.sum()))
        people.is_tentative = (people.is_tentative & ~is_confirmed & ~is_refuted) | is_new
        has_left = people.times_since_update >= CONFIRMATION_SECONDS
        self._missed_detections.update(
            people.is_missed[is_observed].sum(), people.is_missed[has_left].sum()
        )
        was_established = people.is_missed | (people.is_counted & ~people.is_tentative)
        people.is_missed = ~is_observed & ~has_left & was_established


class _OutcomeAverage:
    """Whether recent outcomes were positive more often than negative."""

    def __init__(self) -> None:
        self._balance = -1.0

    def update(self, positive_count: int, negative_count: int) -> None:
        weight = compute_ema_weight(positive_count + negative_count, OUTCOME_MEMORY_EVENTS)
        self._balance = self._balance * (1 - weight) + (positive_count - negative_count)

    def is_majority(self) -> bool:
        return bool(self._balance > 0)
