from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from support.common import make_boxes

pytest.importorskip("trackeval", reason="refitting needs the `trackeval` extra")

from fisheye_perception.datasets.box_file import BoxFrame
from fisheye_perception.detection.scoring import ScoreCalibration
from fisheye_perception.tracking.state import TrackerConfig
from fisheye_perception.training import refit


def test_score_calibration_recovers_platt_scaling_and_suppresses_furniture(rng):
    raw_scores = rng.uniform(0.05, 0.95, 20_000)
    probabilities = ScoreCalibration(2, -0.5, 0, 0, 1, 1).compute_scores(raw_scores)
    is_person = (rng.random(len(raw_scores)) < probabilities).astype(float)
    activities = np.where((is_person == 0) & (raw_scores < 0.6), -1.0, 0)
    samples = refit.ScoreSamples(raw_scores, activities, is_person, np.full(len(raw_scores), 1e-3))

    calibration = refit.fit_score_calibration([samples])

    assert (calibration.slope, calibration.intercept) == pytest.approx((2, -0.5), abs=0.1)
    assert calibration.arrival_score < 0.6 < calibration.clear_score
    assert calibration.compute_scores(np.array([0.58]), -1) < 0.1


def test_existence_fit_adapts_to_a_detector_with_low_scores():
    person, clutter = (300, 300, 60, 110, 0), (700, 700, 60, 110, 0)
    labels = {index: BoxFrame(index, "", make_boxes([person])) for index in range(30)}
    detections = [make_boxes([person, clutter], [0.2, 0.02])] * 30
    scene = refit.DetectedScene("room", "", [index / 2 for index in labels], detections, labels)
    config = TrackerConfig.load()

    samples = refit.collect_existence_samples(scene, config)
    fitted = refit.fit_existence([samples, samples], config)

    assert refit.compute_quality(scene, config) == 0
    assert refit.compute_quality(scene, fitted) > 90


def test_sweep_applies_only_a_consistent_gain():
    config = TrackerConfig.load()
    configs = list(refit.generate_sweep(config))
    qualities = np.zeros((3, len(configs)))
    qualities[:, 2] = [1, 2, 1]
    qualities[:, 3] = [9, -4, -4]

    selected = refit.select_from_sweep(configs, qualities)

    assert selected == replace(config, measurement_stddev=configs[2].measurement_stddev)


def test_cross_validation_scores_each_scene_and_their_group(rng):
    person, clutter = (60, 60, 30, 50, 0), (140, 140, 30, 50, 0)
    labels = {index: BoxFrame(index, "", make_boxes([person])) for index in range(4)}
    images = list(rng.integers(0, 256, (len(labels), 200, 200, 3), np.uint8))
    detections = [np.array([[*person, 0.9], [*clutter, 0.1]])] * len(labels)
    scenes = [
        refit.ImageScene(name, list(labels), images, detections, labels, is_sequence=True)
        for name in ("first", "second")
    ]

    with ThreadPoolExecutor(1) as executor:
        start = ScoreCalibration.load(), TrackerConfig.load()
        metrics = refit.ParameterFit(scenes, [], *start, executor).cross_validate()

    names = ["own_detector/first", "own_detector/second", "own_detector"]
    assert metrics == {name: {"count_error": 0} for name in names}
