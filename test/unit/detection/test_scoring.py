import numpy as np
import pytest

from fisheye_perception.detection.scoring import HysteresisScoreGate, ScoreCalibration
from fisheye_perception.types import Boxes


def test_score_gate_passes_weak_boxes_only_while_someone_is_present():
    gate, xywha = HysteresisScoreGate(), np.tile([50.0, 50, 20, 40, 0], (2, 1))
    frames = [(0, 0.35), (1, 0.6), (9, 0.3), (18, 0.3), (27, 0.15), (29, 0.15), (30, 0.3)]
    counts = [
        len(gate.update(t, Boxes.from_arrays(xywha, [best, 0.12], (0, 0)))) for t, best in frames
    ]
    assert counts == [0, 2, 2, 2, 2, 0, 0]


def test_min_raw_score_is_the_inverse_of_the_best_case(rng):
    calibration = ScoreCalibration.load()
    min_score = rng.uniform(0.01, 0.9)
    raw_scores = np.array([calibration.get_min_raw_score(min_score)])
    assert calibration.compute_scores(raw_scores, 1) == pytest.approx([min_score])
