from dataclasses import replace

import cv2
import numpy as np
import pytest
from support.common import compute_recall, detect_people, read_demo_labels

from fisheye_perception.detection.detector import Detector
from fisheye_perception.geometry.dewarp import warp_boxes
from fisheye_perception.geometry.image_circle import find_circle
from fisheye_perception.io.image_codec import encode_jpeg
from fisheye_perception.tracking.tracker import Tracker


@pytest.mark.parametrize(
    ("size", "matrix"),
    [
        ((1024, 1024), [[1, 0, 0], [0, 1, 0]]),
        ((2048, 2048), [[2, 0, 0], [0, 2, 0]]),
        ((1024, 760), [[1, 0, 0], [0, 1, -132]]),
        ((1600, 1024), [[1, 0, 500], [0, 1, 0]]),
        ((768, 1024), [[0.75, 0, 0], [0, 1, 0]]),
        ((1024, 1024), [[0, -1, 1024], [1, 0, 0]]),
    ],
    ids=["plain", "large", "cropped", "off center", "stretched", "rotated"],
)
def test_people_are_detected_for_any_framing_of_the_circle(model, demo_image, size, matrix):
    matrix = np.array(matrix, float)
    labels = read_demo_labels("camera_1")[0].boxes.xywha
    labels = warp_boxes(labels, lambda points: points @ matrix[:, :2].T + matrix[:, 2])
    labels = labels[((labels[:, :2] > 30) & (labels[:, :2] < np.subtract(size, 30))).all(1)]
    detections = detect_people(model, cv2.warpAffine(demo_image, matrix, size), 0.4)
    assert detections.image_size == size
    assert compute_recall(labels, detections.xywha) >= 0.7
    assert compute_recall(detections.xywha, labels) >= 0.7


@pytest.mark.parametrize("scale", [1, 4])
def test_large_jpeg_gives_boxes_in_its_own_pixels(model, demo_image, scale):
    large = cv2.resize(demo_image, (1024 * scale + 1, 1024 * scale + 3))
    detections = detect_people(model, encode_jpeg(large), 0.3)
    assert detections.image_size == large.shape[1::-1]
    expected = detect_people(model, demo_image, 0.6).xywha * [scale, scale, scale, scale, 1]
    assert compute_recall(expected, detections.xywha) == 1


@pytest.mark.parametrize("light", [1, 0.12], ids=["infrared", "dim"])
def test_people_are_detected_in_infrared_and_dim_images(model, demo_image, light):
    gray = np.repeat(demo_image[..., 2:], 3, 2) if light == 1 else demo_image
    noisy = gray * light + np.random.default_rng(0).normal(0, 1.5, demo_image.shape)
    detections = detect_people(model, noisy.clip(0, 255).astype(np.uint8), 0.4).xywha
    labels = read_demo_labels("camera_1")[0].boxes.xywha
    assert min(compute_recall(labels, detections), compute_recall(detections, labels)) >= 0.7


def test_people_with_a_clear_score_stay_counted_in_a_noisy_still_image(model, demo_image):
    """Motionless people with lower scores may be dropped, so the count itself is not stable."""
    raw_model = replace(model, calibration=None)
    clear_people = detect_people(raw_model, demo_image, model.calibration.clear_score).xywha
    person_count = len(read_demo_labels("camera_1")[0].boxes)
    detector, tracker, rng = Detector(model), Tracker(), np.random.default_rng(0)
    assert len(clear_people)

    for timestamp in [*np.arange(0, 12, 0.5), 60, 600, 7200]:
        noisy = cv2.add(demo_image, rng.integers(0, 8, demo_image.shape, np.uint8))
        [(_, detections)] = detector.update(timestamp, noisy, None)
        tracks = tracker.update(timestamp, detections)

        assert compute_recall(clear_people, tracks.xywha) == 1, timestamp
        assert len(tracks) <= person_count, timestamp


def test_apply_config_keeps_the_background_model(model, demo_image):
    detector, rng = Detector(model, 0.5), np.random.default_rng(0)

    def get_scores(timestamp):
        noisy = cv2.add(demo_image, rng.integers(0, 3, demo_image.shape, np.uint8))
        return detector.update(timestamp, noisy, None)[0][1].scores

    first, static = get_scores(0), get_scores(3)
    detector.apply_config(0.4, None)
    assert (get_scores(6) >= 0.5).sum() <= len(static) + 1 < len(first)


def test_apply_config_keeps_the_image_circle(model, demo_image):
    backend = model.create_backend()
    detector = Detector(replace(model, create_backend=lambda: backend))
    detector.update(0, demo_image, None)
    circle = backend.circle
    lamp = cv2.circle(np.zeros_like(demo_image), (380, 600), 290, (1, 1, 1), cv2.FILLED)
    lamp_image = demo_image // 2 * lamp

    detector.apply_config(0.4, None)
    detector.update(1, lamp_image, None)

    assert find_circle(lamp_image).radii[0] < 300
    assert backend.circle == circle


def test_apply_config_lowers_the_threshold_on_an_unchanged_image(model, demo_image):
    raw_model = replace(model, calibration=None)
    detector = Detector(raw_model, 0.8)
    [(_, before)] = detector.update(0, demo_image, None)

    detector.apply_config(0.1, None)
    [(_, after)] = detector.update(1, demo_image, None)

    assert len(before) < len(after) == len(detect_people(raw_model, demo_image, 0.1))
