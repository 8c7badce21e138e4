"""Detection scores: their calibration to probabilities, and the default threshold."""

import math
from dataclasses import dataclass

import numpy as np

from fisheye_perception.runtime import load_parameters
from fisheye_perception.types import Array, Boxes

CLEAR_SCORE_RAMP = 0.08  # of raw score below `clear_score`, over which the penalty sets in
MIN_SCORE = 0.1
GATE_OPEN_SCORE = 0.4
GATE_HOLD_SCORE = 0.25
GATE_CLOSE_TIMEOUT_SECONDS = 10.0


def expit(log_odds: Array) -> Array:
    """Return the logistic function. Importing SciPy's would add 22 MB to a detector."""
    return 0.5 + 0.5 * np.tanh(0.5 * log_odds)


def logit(probabilities: Array) -> Array:
    """Return the log odds of `probabilities`, which are clipped to keep them finite."""
    probabilities = np.clip(probabilities, 1e-6, 1 - 1e-6)
    return np.log(probabilities / (1 - probabilities))


@dataclass(frozen=True)
class ScoreCalibration:
    """A logistic regression on the raw score's log odds and on a box's activity.

    Attributes
    ----------
    slope, intercept
        Platt scaling of the raw score. Alone, they give a single image's scores.
    active_bonus
        Log odds that a box gains when its pixels are new.
    static_penalty
        Log odds that a box loses when its pixels are as they were earlier.
    arrival_score
        Raw score from which something that arrived by itself is a person, however still it is.
    clear_score
        Raw score from which a static box loses nothing, so that someone asleep is counted.
    """

    slope: float
    intercept: float
    active_bonus: float
    static_penalty: float
    arrival_score: float
    clear_score: float

    @classmethod
    def load(cls) -> "ScoreCalibration":
        """Return the values that were fitted to the shipped weights."""
        return cls(**load_parameters("score_calibration"))

    def compute_scores(self, raw_scores: Array, activities: Array | float = 0) -> Array:
        """Return probabilities. `activities` run from -1 (static) over 0 (unknown) to 1."""
        weights = np.where(activities > 0, self.active_bonus, self.static_penalty)
        log_odds = self.slope * logit(raw_scores) + self.intercept
        return expit(log_odds + weights * activities)

    def compute_clearness(self, raw_scores: Array) -> Array:
        """Return 1 from `clear_score` up, and 0 for raw scores that furniture reaches."""
        return (1 + (raw_scores - self.clear_score) / CLEAR_SCORE_RAMP).clip(0, 1)

    def get_min_raw_score(self, min_score: float) -> float:
        """Return the lowest raw score that can give `min_score`."""
        log_odds = logit(np.array(min_score)) - self.intercept - self.active_bonus
        return float(expit(log_odds / self.slope))


class HysteresisScoreGate:
    """Passes low scores only while someone is clearly present.

    It opens at `GATE_OPEN_SCORE`, and closes after a timeout without `GATE_HOLD_SCORE`.
    """

    def __init__(self) -> None:
        self._last_hold_time = -math.inf

    def update(self, timestamp: float, detections: Boxes) -> Boxes:
        """Return the detections from `MIN_SCORE` up if the gate is open, and none otherwise."""
        is_open = 0 <= timestamp - self._last_hold_time <= GATE_CLOSE_TIMEOUT_SECONDS
        if detections.scores.max(initial=0) >= (GATE_HOLD_SCORE if is_open else GATE_OPEN_SCORE):
            self._last_hold_time = timestamp
            is_open = True
        return detections[detections.scores >= (MIN_SCORE if is_open else math.inf)]
