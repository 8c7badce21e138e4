from dataclasses import replace
from functools import cache

import cv2
import numpy as np
import pytest
from support.common import compute_recall, read_demo_images, read_demo_labels

from fisheye_perception.detection.backends.compact import (
    STRIDE,
    TARGET_CIRCLE_DIAMETER,
    CompactBackend,
    DetectionRegion,
    ProjectionCache,
)
from fisheye_perception.detection.change_detector import REFRESH_SECONDS, ImagePyramid
from fisheye_perception.detection.onnx_engine import OnnxEngine
from fisheye_perception.geometry.dewarp import BLOCK_PIXELS, Strip
from fisheye_perception.geometry.image_circle import Circle, find_circle
from fisheye_perception.runtime import MODEL_DIRECTORY

MIN_SCORE = 0.3


@cache
def load_engine():
    return OnnxEngine(MODEL_DIRECTORY / "compact.onnx", thread_count=1)


class CountingNetwork:
    def __init__(self):
        self.engine = load_engine()
        self.pixel_count = 0
        self.shapes = []

    def __call__(self, image):
        self.pixel_count += image[..., 0].size
        self.shapes.append(image.shape)
        return self.engine(image)


def create_backend(network, full_projections=False, lens=None):
    backend = CompactBackend(network, full_projections)
    backend.configure(MIN_SCORE, lens)
    return backend


def compute_agreement(detections, image, lens=None):
    """Return the recall of `detections` against a full run on `image`, and the reverse."""
    [expected] = create_backend(CountingNetwork(), lens=lens).update(0, ImagePyramid(image))
    return [
        compute_recall(first[first[:, 5] > 0.5, :5], second[:, :5])
        for first, second in ((expected, detections), (detections, expected))
    ]


def light_with_lamp(image):
    y, x = np.ogrid[: image.shape[0], : image.shape[1]]
    return (image * 0.6 * (np.hypot(x - 380, y - 600) < 290)[..., None]).astype(np.uint8)


def test_still_people_keep_their_boxes_for_an_hour(demo_image):
    network, rng = CountingNetwork(), np.random.default_rng(0)
    backend = create_backend(network)
    images = [
        cv2.add(demo_image, rng.integers(0, 12, demo_image.shape, np.uint8)) for _ in range(3)
    ]
    [first] = backend.update(0, ImagePyramid(images[0]))
    full_pixel_count = network.pixel_count
    for index, timestamp in enumerate([*np.arange(2, 60, 2), *np.arange(60, 3600, 700)]):
        [detections] = backend.update(timestamp, ImagePyramid(images[index % 3]))
        assert compute_recall(first[first[:, 5] > 0.6, :5], detections[:, :5]) == 1
        if timestamp == 60:
            assert 60 / REFRESH_SECONDS + 0.5 < network.pixel_count / full_pixel_count < 7


def test_skipping_follows_people_who_walk_in():
    backend = create_backend(network := CountingNetwork())
    agreements, pixel_counts, images = [], [], read_demo_images("camera_2", 15, 20)
    for index, image in enumerate(images):
        [detections] = backend.update(index / 4, ImagePyramid(image))
        pixel_counts.append(network.pixel_count)
        if index % 5 == 4:
            agreements += compute_agreement(detections, image)
    assert np.mean(agreements) > 0.97
    assert network.pixel_count < 0.7 * pixel_counts[0] * len(images)


def test_proposals_skip_pixels_and_lose_no_person(demo_image):
    network, full_network = CountingNetwork(), CountingNetwork()
    [actual] = create_backend(network).update(0, ImagePyramid(demo_image))
    [expected] = create_backend(full_network, True).update(0, ImagePyramid(demo_image))
    assert compute_recall(expected[expected[:, 5] > 0.5, :5], actual[:, :5]) == 1
    assert network.pixel_count < 0.95 * full_network.pixel_count


def create_strip_cache():
    """Return a cache, and a proposal in its block 10."""
    strip = Strip(Circle((512, 512), (500, 500)), 2048, 91, 50)
    proposals = strip.to_image(np.array([[10.5 * BLOCK_PIXELS, 100]]))
    return ProjectionCache(strip, DetectionRegion(needs_proposals=True), 4), proposals


def create_constant_network(logit):
    cell = np.array([100, 100, 20, 40, 1, 0, logit], np.float32)
    return lambda image: np.tile(cell, (image.shape[0] // STRIDE, image.shape[1] // STRIDE, 1))


def test_due_block_waits_for_a_proposal_and_then_runs_once(demo_image):
    cache, proposals = create_strip_cache()
    assert cache.select_ranges([(0, 20)], proposals[:0], MIN_SCORE) == []
    assert cache.select_ranges([], proposals, MIN_SCORE) == [(10, 11)]
    cache.update(create_constant_network(-6), demo_image, [(10, 11)], MIN_SCORE)
    assert cache.select_ranges([], proposals, MIN_SCORE) == []


def test_due_block_with_a_detection_runs_without_a_proposal(demo_image):
    cache, proposals = create_strip_cache()
    cache.update(create_constant_network(2), demo_image, [(10, 11)], MIN_SCORE)
    assert cache.select_ranges([(0, 20)], proposals[:0], MIN_SCORE) == [(10, 11)]


def test_full_projections_give_three_shapes_and_skip_a_repeated_image():
    backend = create_backend(network := CountingNetwork(), full_projections=True)
    for index, image in enumerate(read_demo_images("camera_2", 3, 20)):
        [detections] = backend.update(index / 4, ImagePyramid(image))
    call_count = len(network.shapes)
    backend.update(index / 4, ImagePyramid(image))
    assert (len(set(network.shapes)), len(network.shapes)) == (3, call_count)
    assert compute_agreement(detections, image)[0] == 1


@pytest.mark.parametrize("timestamp", [0, -100])
def test_new_scene_replaces_all_detections(demo_room, demo_image, timestamp):
    lens = demo_room.cameras["camera_3"].lens  # both runs must use the same circle
    backend = create_backend(CountingNetwork(), lens=lens)
    image = read_demo_images("camera_3", 1, 100)[0]
    backend.update(0, ImagePyramid(demo_image))
    [detections] = backend.update(timestamp, ImagePyramid(image))
    assert min(compute_agreement(detections, image, lens)) > 0.9


def test_first_image_sets_the_circle_even_near_the_default(demo_image):
    backend, image = create_backend(CountingNetwork()), demo_image[12:-12, 12:-12]
    backend.update(0, ImagePyramid(image))
    assert backend.circle == find_circle(image)


def test_lamplight_does_not_replace_a_known_circle(demo_image):
    backend, lamp_image = create_backend(CountingNetwork()), light_with_lamp(demo_image)
    backend.update(0, ImagePyramid(demo_image))
    backend.update(1, ImagePyramid(lamp_image))
    assert find_circle(lamp_image).radii[0] < 300
    assert backend.circle.get_distance(find_circle(demo_image)) < 0.02


def test_circle_is_dropped_when_the_scene_extends_beyond_it(demo_image):
    backend = create_backend(CountingNetwork())
    rimless = cv2.resize(demo_image[200:-200, 200:-200], demo_image.shape[1::-1])
    backend.update(0, ImagePyramid(light_with_lamp(rimless)))
    assert backend.circle.radii[0] < 300
    backend.update(1, ImagePyramid(rimless))
    assert backend.circle == Circle.from_image_size((1024, 1024))


@pytest.mark.parametrize(("lens_size", "is_used"), [((1024, 1024), True), ((1920, 1080), False)])
def test_calibrated_lens_gives_the_circle_if_it_fits(demo_room, demo_image, lens_size, is_used):
    backend = create_backend(CountingNetwork())
    backend.configure(MIN_SCORE, replace(demo_room.cameras["camera_1"].lens, size=lens_size))
    backend.update(0, ImagePyramid(light_with_lamp(demo_image)))
    assert (backend.circle.get_distance(find_circle(demo_image)) < 0.03) == is_used


def test_small_people_are_detected_in_high_detail(demo_room, demo_image):
    """A lens of 2.5 times the focal length makes people as small as a high ceiling does."""
    backend, lens = create_backend(CountingNetwork()), demo_room.cameras["camera_1"].lens
    backend.configure(MIN_SCORE, replace(lens, focal=tuple(2.5 * np.array(lens.focal))))
    [detections] = backend.update(0, ImagePyramid(demo_image))
    assert backend.min_image_side == 2 * TARGET_CIRCLE_DIAMETER
    assert compute_recall(read_demo_labels("camera_1")[0].boxes.xywha, detections[:, :5]) >= 0.7

    backend.configure(MIN_SCORE, lens)
    for index in range(1, 5):
        backend.update(index * 2 * REFRESH_SECONDS, ImagePyramid(demo_image))
    assert backend.min_image_side == TARGET_CIRCLE_DIAMETER
