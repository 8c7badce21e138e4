from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from support.common import make_boxes, read_demo_labels

from fisheye_perception.config.fusion import FusionConfig
from fisheye_perception.errors import InputError
from fisheye_perception.evaluation.matching import MatchingMetrics
from fisheye_perception.fusion.baseline import (
    CANDIDATE_HEIGHTS_METERS,
    THRESHOLD_GRID,
    CameraDetections,
    Matches,
    PaperMatcher,
    compute_appearance_distances,
    compute_distances,
    compute_log_probabilities,
    count_people_by_threshold,
    find_best_threshold_index,
    match_bidirectionally,
    match_greedily,
    merge_matches,
)
from fisheye_perception.geometry.lens import Lens
from fisheye_perception.geometry.pose import Pose

LENS = Lens.from_image_size((2048, 2048))
POSES = [Pose((0, 0, 2.5), 30, 2), Pose((4, 1, 2.8), -100, 0, 3)]


def observe_people(positions, pose, height=1.68, lens=LENS):
    centers = np.c_[np.reshape(positions, (-1, 2)), np.full(len(positions), height / 2)]
    xywha = [[*pixel, 50, 100, 0] for pixel in lens.project(pose.to_optical(centers))]
    return CameraDetections(make_boxes(xywha, size=lens.size), lens, pose)


def compute_labels(cameras, **options):
    return PaperMatcher(FusionConfig(method="paper", **options)).compute_labels(cameras)


def make_boxes_with_feature(name, values):
    boxes = make_boxes([[9, 9, 5, 5, 0]] * len(values))
    return replace(boxes, features={name: np.array(values, float)})


def measure_through_floor(query, gallery, height):
    rays = query.lens.unproject(query.boxes.xywha[:, :2]) @ query.pose.matrix.T
    origin = np.array(query.pose.position)
    positions = [(origin + ray * (height / 2 - origin[2]) / ray[2])[:2] for ray in rays]
    pixels = observe_people(positions, gallery.pose, height).boxes.xywha[:, :2]
    return np.linalg.norm(pixels[:, None] - gallery.boxes.xywha[:, :2], axis=2)


@pytest.fixture
def query(rng):
    return observe_people(rng.uniform(-3, 6, (5, 2)), POSES[0])


@pytest.fixture
def gallery(rng):
    return observe_people(rng.uniform(-3, 6, (7, 2)), POSES[1])


def test_ppd_follows_its_definition(query, gallery):
    forward = measure_through_floor(query, gallery, 1.68)
    expected = forward + measure_through_floor(gallery, query, 1.68).T
    assert compute_distances("ppd", query, gallery) == pytest.approx(expected, abs=0.01)


def test_cbd_follows_its_definition(query, gallery):
    expected = np.full((5, 7), 42)
    for height in CANDIDATE_HEIGHTS_METERS:
        expected[range(5), measure_through_floor(query, gallery, height).argmin(1)] -= 1
        expected[measure_through_floor(gallery, query, height).argmin(1), range(7)] -= 1
    assert (compute_distances("cbd", query, gallery) == expected).all()


def test_ppd_does_not_depend_on_the_resolution(rng):
    positions = rng.uniform(-3, 6, (4, 2))
    large, small = (
        compute_distances("ppd", *(observe_people(positions, pose, 1.5, lens) for pose in POSES))
        for lens in (LENS, LENS.resize((512, 512)))
    )
    assert small == pytest.approx(large)


def test_box_above_the_horizon_is_mapped_to_the_horizon():
    boxes = make_boxes([[2060, 1024, 9, 9, 0]])
    cameras = [CameraDetections(boxes, LENS, Pose((0, y, 2.5))) for y in (0, 3)]
    assert compute_distances("ppd", *cameras) < 1


@pytest.mark.parametrize(("feature", "distance"), [("ch", 0.31128), ("dl", 1 - 0.5**0.5)])
def test_appearance_distance_follows_its_definition(feature, distance):
    query = make_boxes_with_feature(feature, [[1, 0, 0], [2, 2, 0]])
    gallery = make_boxes_with_feature(feature, [[3, 0, 0], [0, 0, 1], [0, 0, 0]])
    mean = (distance + 2) / 4  # for the box whose feature is unknown
    expected = np.array([[0, 1, mean], [distance, 1, mean]])
    actual = compute_appearance_distances(feature, query, gallery)
    assert actual == pytest.approx(expected, abs=1e-5)


def test_probability_is_the_product_of_softmaxes(rng):
    distances = rng.uniform(0, 40, (2, 4, 6))
    weights = np.exp(-distances / 10)
    expected = (weights / weights.sum(2, keepdims=True)).prod(0)
    assert np.exp(compute_log_probabilities(distances, 10)) == pytest.approx(expected)


def test_log_probabilities_do_not_underflow():
    assert compute_log_probabilities([np.array([[9e4, 8e4]])], 10).tolist() == [[-1000, 0]]


@pytest.mark.parametrize("level_count", [3, 1000])
def test_greedy_matching_selects_the_largest_entry_first(rng, level_count):
    for _ in range(20):
        scores = rng.integers(level_count, size=rng.integers(1, 12, 2)).astype(float)
        expected = {}
        for row, column in sorted(product(*map(range, scores.shape)), key=lambda i: -scores[i]):
            if row not in expected and column not in expected.values():
                expected[row] = column
        assert dict(zip(*match_greedily(scores)[:2], strict=True)) == expected


def test_bidirectional_matching_keeps_the_likelier_direction():
    distances = np.array([[0.0, 30], [10, 100], [90, 31]])
    forward = match_greedily(compute_log_probabilities([distances], 10))
    backward = match_greedily(compute_log_probabilities([distances.T], 10))
    assert forward.log_probabilities.sum() > backward.log_probabilities.sum()
    expected = forward.query_indices.tolist()
    assert sorted(expected) != sorted(backward.gallery_indices)
    assert match_bidirectionally([distances], 10).query_indices.tolist() == expected
    assert match_bidirectionally([distances.T], 10).gallery_indices.tolist() == expected


def test_threshold_separates_unlikely_pairs():
    cameras = [
        observe_people([(1, 1), (-3, 0)], POSES[0]),
        observe_people([(1, 1), (1.1, 1)], POSES[1]),
    ]
    assert compute_labels(cameras, features="ppd").tolist() == [0, 1, 0, 1]
    assert compute_labels(cameras, features="ppd", threshold=0.5).tolist() == [0, 1, 0, 2]


def test_one_box_per_camera_is_matched_at_any_threshold():
    cameras = [observe_people([(-5, 0)], POSES[0]), observe_people([(9, 0)], POSES[1])]
    assert compute_labels(cameras, threshold=1).tolist() == [0, 0]


def test_grid_search_finds_the_threshold_with_the_true_count():
    matches = Matches(np.arange(3), np.arange(3), np.log([0.9, 0.305, 0.001]))
    counts = count_people_by_threshold(7, matches, THRESHOLD_GRID)
    assert (counts[0], counts[-1]) == (4, 7)
    assert THRESHOLD_GRID[find_best_threshold_index(np.abs(counts - 6))] == 0.31


def test_merge_skips_matches_that_give_a_person_two_boxes_of_one_camera():
    def make_match(query, gallery, probability):
        return Matches(np.array([query]), np.array([gallery]), np.log([probability]))

    matches = {
        (0, 1): make_match(0, 0, 0.9),
        (1, 2): make_match(0, 0, 0.2),
        (0, 2): make_match(1, 0, 0.8),
    }
    assert merge_matches([2, 1, 1], matches).tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize("features", ["ppd", "cbd", "PPD+CBD"])
@pytest.mark.parametrize("box_counts", [(9,), (0, 0), (0, 5), (12, 1), (7, 0, 7), (12, 12, 12)])
def test_labels_equal_the_true_identities_for_any_cameras(demo_room, features, box_counts):
    cameras = [
        CameraDetections(read_demo_labels(name)[40].boxes[:count], camera.lens, camera.pose)
        for (name, camera), count in zip(demo_room.cameras.items(), box_counts, strict=False)
    ]
    labels = compute_labels(cameras, features=features)
    true_ids = np.concatenate([camera.boxes.ids for camera in cameras])
    assert ((labels[:, None] == labels) == (true_ids[:, None] == true_ids)).all()
    assert set(labels) == set(range(len(set(true_ids))))


def test_missing_appearance_feature_is_refused():
    with pytest.raises(InputError, match="lack `ch`"):
        compute_labels([observe_people([(1, 1)], pose) for pose in POSES], features="ch+ppd")


def test_color_decides_matches_that_position_cannot():
    cameras = []
    for pose, hue_bins in zip(POSES, ([3, 90], [90, 3]), strict=True):
        camera = observe_people([(1, 1), (1, 1)], pose)
        boxes = replace(camera.boxes, features={"ch": np.eye(256)[hue_bins]})
        cameras.append(camera._replace(boxes=boxes))
    assert compute_labels(cameras, features="ch+ppd").tolist() == [0, 1, 1, 0]


def test_matching_metrics_count_only_people_in_both_cameras():
    metrics = MatchingMetrics()
    assert metrics.compute_metrics() == {"QMS": None, "mAP": None}
    is_same_person = np.array([1, 2, 3])[:, None] == [1, 2]
    metrics.add_distances(is_same_person, [np.array([[0.0, 50], [40, 40], [90, 10]])], 10)
    assert metrics.compute_metrics() == {"QMS": 50, "mAP": 100 * (1 + 1 / 2 + 1 + 1 / 2) / 4}
