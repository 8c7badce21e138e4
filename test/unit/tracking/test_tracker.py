import pickle
from dataclasses import fields, replace

import numpy as np
import pytest
from support.common import make_boxes, make_random_xywha

from fisheye_perception.geometry.boxes import compute_iou
from fisheye_perception.geometry.lens import Lens
from fisheye_perception.tracking.state import TrackerConfig
from fisheye_perception.tracking.tracker import AssociationTracker, Tracker
from fisheye_perception.types import Boxes

STATIONARY_BOX = (400, 400, 60, 110, 20)
CLUTTER_BOX = (900, 900, 40, 40, 0)
RED, BLUE = np.eye(16, dtype=np.float32)[[0, 8]]
every_rate = pytest.mark.parametrize("fps", [1, 2, 10, 30])
every_method = pytest.mark.parametrize("method", [Tracker, AssociationTracker])


def track_ids(fps, duration, get_boxes, method=Tracker):
    tracker = method()
    timestamps = np.arange(duration * fps) / fps
    return [
        tracker.update(timestamp, get_boxes(timestamp)).ids.tolist() for timestamp in timestamps
    ]


def make_box(x, y=480):
    return (x, y, 60, 110, 0)


def add_jitter(rng, pixels=4):
    return STATIONARY_BOX + rng.normal(0, pixels, 5)


@pytest.mark.parametrize("fps", [1, 2, 10, 30, "uneven"])
def test_crossing_people_keep_their_ids(rng, fps):
    gaps = rng.uniform(0.02, 1, 15) if fps == "uneven" else np.full(8 * fps, 1 / fps)
    tracker = Tracker()
    for timestamp in gaps.cumsum() - gaps[0]:
        xywha = np.array([make_box(200 + 70 * timestamp), make_box(800 - 70 * timestamp, 540)])
        order = rng.permutation(2) if timestamp else [0, 1]
        tracks = tracker.update(timestamp, make_boxes((xywha + rng.normal(0, 2, (2, 5)))[order]))
        assert tracks.ids.tolist() == [1, 2]
        assert tracks.xywha[:, :2] == pytest.approx(xywha[:, :2], abs=20)


@every_rate
def test_straight_walk_past_the_camera_is_one_track(fps):
    lens = Lens.from_image_size((1024, 1024))

    def get_boxes(timestamp):
        position = np.array([1.4 * timestamp - 5, 1.5, 2.0])
        x, y = lens.project(position[None])[0]
        size = 330 / np.linalg.norm(position)
        return make_boxes([(x, y, 0.7 * size, size, np.degrees(np.arctan2(y - 512, x - 512)) + 90)])

    assert track_ids(fps, 7, get_boxes) == [[1]] * 7 * fps


@every_method
def test_same_rectangle_written_three_ways_is_one_steady_track(method):
    tracker = method()
    for index, (*sides, angle) in enumerate([(60, 110, 179), (110, 60, 89), (60, 110, -1)] * 3):
        tracks = tracker.update(index / 10, make_boxes([(300, 300, *sides, angle)]))
        assert tracks.ids.tolist() == [1]
        assert tracks.xywha[0] == pytest.approx([300, 300, *sides, angle])


def test_nearly_square_box_is_not_rotated_by_its_changing_angles(rng):
    tracker, square = Tracker(), np.array([(300, 300, 80, 80, 44.0)])
    for index in range(50):
        xywha = square + rng.normal(0, 1.5, 5) + [0, 0, 0, 0, 90 * rng.integers(-4, 4)]
        tracks = tracker.update(index / 10, make_boxes(xywha))
        assert tracks.ids.tolist() == [1]
        assert compute_iou(tracks.xywha, square) > 0.8


@pytest.mark.parametrize("fps", [2, 10])
def test_short_miss_is_bridged_and_someone_who_left_is_dropped(fps):
    def get_boxes(timestamp):
        return make_boxes([STATIONARY_BOX] if timestamp < 3 or 3.4 < timestamp < 6 else [])

    ids = track_ids(fps, 12, get_boxes)
    assert ids[: 6 * fps] == [[1]] * 6 * fps
    assert ids[9 * fps :] == [[]] * 3 * fps


def test_stationary_person_is_bridged_for_longer_than_a_moving_one():
    def count_bridged_frames(speed):
        ids = track_ids(10, 20, lambda t: make_boxes([make_box(200 + speed * t)] * int(t < 6)))
        return sum(map(len, ids[60:]))

    assert 0 < count_bridged_frames(90) < count_bridged_frames(0) < 100


@every_rate
def test_id_is_recovered_after_an_occlusion(fps):
    ids = track_ids(fps, 8, lambda t: make_boxes([make_box(200 + 80 * t)] * int(not 3 < t < 5.5)))
    assert ids[5 * fps] == []
    assert ids[-1] == [1]


@every_rate
@pytest.mark.parametrize("swapped", [False, True])
def test_colors_decide_the_ids_after_an_occlusion(fps, swapped):
    tracker, xywha = Tracker(), [make_box(430), make_box(590)]
    for timestamp in np.arange(12 * fps) / fps:
        colors = np.array([BLUE, RED] if swapped and timestamp > 5 else [RED, BLUE])
        boxes = replace(make_boxes(xywha), appearance=colors)
        tracks = tracker.update(timestamp, boxes[:0] if 2 < timestamp < 8 else boxes)
    assert tracks.ids[np.argsort(tracks.xywha[:, 0])].tolist() == ([2, 1] if swapped else [1, 2])


def test_person_in_other_colors_does_not_take_a_lost_id():
    def get_boxes(timestamp):
        boxes = replace(
            make_boxes([STATIONARY_BOX]), appearance=np.array([RED if timestamp < 5 else BLUE])
        )
        return boxes[:0] if 2 < timestamp < 8 else boxes

    assert track_ids(2, 12, get_boxes)[-1] == [2]


@pytest.mark.parametrize("fps", [2, 30])
def test_one_false_box_is_never_confirmed(fps):
    assert not any(
        track_ids(fps, 5, lambda timestamp: make_boxes([STATIONARY_BOX] * int(timestamp == 2), 0.7))
    )


@pytest.mark.parametrize("score", [0.55, 0.9])
def test_someone_who_never_moves_is_counted_from_the_first_frame_on(score):
    assert track_ids(1, 400, lambda _: make_boxes([STATIONARY_BOX], score)) == [[1]] * 400


@every_rate
def test_new_person_is_confirmed_within_a_second(fps):
    assert track_ids(fps, 3, lambda t: make_boxes([STATIONARY_BOX] * int(t >= 1), 0.85))[
        2 * fps
    ] == [1]


@every_rate
def test_returning_person_is_confirmed_as_fast_as_a_new_one(fps):
    def get_delay(has_visited):
        def get_boxes(timestamp):
            is_present = timestamp >= 40 or (has_visited and timestamp < 5)
            return make_boxes([STATIONARY_BOX] * int(is_present), 0.7)

        return track_ids(fps, 45, get_boxes)[40 * fps :].index([1])

    assert get_delay(has_visited=True) <= get_delay(has_visited=False) <= 3 * fps


@every_rate
def test_person_on_a_long_rejected_box_is_confirmed_within_a_second(fps):
    ids = track_ids(fps, 42, lambda t: make_boxes([STATIONARY_BOX], 0.9 if t >= 40 else 0.1))
    assert not any(ids[: 40 * fps])
    assert ids[41 * fps] == [1]


@every_rate
def test_track_survives_a_second_of_weak_boxes(fps):
    ids = track_ids(fps, 8, lambda t: make_boxes([STATIONARY_BOX], 0.1 if 4 <= t < 5 else 0.9))
    assert ids == [[1]] * 8 * fps


@every_rate
def test_track_that_is_left_on_a_weak_box_ends(fps):
    ids = track_ids(fps, 40, lambda t: make_boxes([STATIONARY_BOX], 0.15 if t > 10 else 0.9))
    assert ids[-1] == []


@pytest.mark.parametrize("fps", [2, 10, 30])
@pytest.mark.parametrize(("jitter_pixels", "expected_ids"), [(5, [1]), (0, [])])
def test_faint_box_is_confirmed_only_if_it_moves(fps, jitter_pixels, expected_ids):
    rng = np.random.default_rng(0)
    ids = track_ids(fps, 20, lambda _: make_boxes([add_jitter(rng, jitter_pixels)], 0.3))
    assert ids[-1] == expected_ids


def test_config_has_at_most_15_parameters():
    assert len(fields(TrackerConfig)) <= 15


@pytest.mark.parametrize("fps", [2, 10])
def test_id_follows_a_person_who_leaves_a_chair(fps):
    tracker = Tracker()
    for timestamp in np.arange(16 * fps) / fps:
        walk_time = max(timestamp - 10, 0)
        distance = 80 * (walk_time + np.expm1(-walk_time))  # getting up takes about a second
        xywha = [make_box(400 + distance), make_box(400)]
        tracks = tracker.update(timestamp, make_boxes(xywha, [0.8, 0.2])[: 1 + int(timestamp > 10)])
        assert tracks.ids.tolist() == [1]
    assert tracks.xywha[0, 0] == pytest.approx(xywha[0][0], abs=20)


def test_association_links_boxes_from_0_3_and_a_miss_ends_a_track():
    def get_boxes(timestamp):
        return make_boxes(
            [make_box(200 + 30 * timestamp), CLUTTER_BOX], [0.2 if timestamp == 1 else 0.3, 0.29]
        )

    assert track_ids(10, 2, get_boxes, AssociationTracker) == [[1]] * 10 + [[]] + [[2]] * 9


@every_method
def test_time_that_jumps_back_resets_with_new_ids(method):
    tracker = method()
    ids = [
        tracker.update(timestamp, make_boxes([STATIONARY_BOX])).ids[0]
        for timestamp in (9, 10, 10, 1e9, 3)
    ]
    assert ids == [1, 1, 1, 1, 2]


@every_method
def test_bad_boxes_are_left_out_with_one_warning(method, caplog):
    tracker = method()
    boxes = make_boxes([(np.nan, 1, 2, 3, 4), STATIONARY_BOX, (9, 9, 0, 3, 4), (9, 1e300, 5, 3, 4)])
    for timestamp in range(3):
        assert tracker.update(timestamp, boxes).xywha == pytest.approx(np.array([STATIONARY_BOX]))
    assert caplog.messages == ["dropped 3 boxes that are empty or not finite"]


@every_method
@pytest.mark.filterwarnings("error")
def test_any_boxes_give_usable_tracks_with_distinct_ids(rng, method):
    tracker, timestamp = method(), 0.0
    size = [(0, 0), (1, 1), (640, 480)][rng.integers(3)]
    for _ in range(150):
        count, timestamp = (
            rng.choice([0, 1, 8, 130]),
            timestamp + rng.choice([0, 1e-6, 0.1, 1, 1e5]),
        )
        xywha = make_random_xywha(rng, count) * rng.choice([1e-3, 1, 1, 1, 1e5], (count, 5))
        colors = rng.normal(size=(count, 16)).astype(np.float32) * rng.integers(2)
        boxes = replace(
            Boxes.from_arrays(xywha, rng.uniform(-1, 2, count), size), appearance=colors
        )
        tracks = tracker.update(timestamp, boxes)
        assert tracks.get_valid_mask().all()
        assert len(set(tracks.ids[tracks.ids > 0])) == len(tracks)


@every_method
def test_thousand_people_keep_their_ids(method):
    rng, tracker = np.random.default_rng(0), method()
    xywha = np.array([make_box(150 * (index % 32), 150 * (index // 32)) for index in range(1000)])
    for index in range(10):
        moved = xywha + rng.normal(0, 1, xywha.shape) + [3 * index, 0, 0, 0, 0]
        tracks = tracker.update(index / 10, make_boxes(moved, size=(5000, 5000)))
        assert tracks.ids.tolist() == list(range(1, 1001))
        assert tracks.xywha[:, :2] == pytest.approx(moved[:, :2], abs=10)


@every_method
def test_memory_is_flat_over_a_week_of_visitors(method):
    rng, tracker, sizes = np.random.default_rng(0), method(), []
    for start in np.arange(0, 7 * 86400, 2400):
        xywha = make_random_xywha(rng, 5, 1024)
        for second in range(3):
            tracks = tracker.update(start + second, make_boxes(xywha))
        sizes.append(len(pickle.dumps(tracker)))
    assert tracks.ids.max() > 500
    assert max(sizes[-36:]) < 1.2 * max(sizes[:36])


def add_hue_features(boxes, hues):
    return replace(boxes, features={"ch": np.eye(256, dtype=np.float32)[hues]})


@pytest.mark.parametrize("method", [Tracker, AssociationTracker])
def test_features_follow_their_tracks_and_do_not_change_them(method, rng):
    tracker, plain, hues = method(), method(), np.array([10, 20, 30])
    xywha = np.array([[200, 300, 50, 90, 0], [245, 300, 50, 90, 0], [700, 600, 60, 80, 40]])
    for step, count in enumerate([3] * 12 + [2, 3, 3, 3, 0, 3]):
        order = rng.permutation(count)
        boxes = make_boxes(xywha[order] + rng.normal(0, 1, (count, 5)))
        tracks = tracker.update(step / 2, add_hue_features(boxes, hues[order]) if count else boxes)
        expected = plain.update(step / 2, boxes)
        assert (tracks.xywha == expected.xywha).all()
        assert (tracks.ids == expected.ids).all()
        assert len(tracks) == (3 if method is Tracker else count)
        person_indices = np.abs(tracks.xywha[:, :1] - xywha[:, 0]).argmin(1)
        assert (tracks.get_feature("ch").argmax(1) == hues[person_indices]).all()


@every_method
def test_ids_start_at_first_id(method):
    assert method(first_id=500).update(0, make_boxes([STATIONARY_BOX])).ids.tolist() == [500]
