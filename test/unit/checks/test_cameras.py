import cv2
import numpy as np
import pytest
from support.checks import LENS, assert_single_problem, make_probe, make_room, select_problems

from fisheye_perception.checks import cameras
from fisheye_perception.checks.results import FAILURE, SKIPPED, WARNING


def check_probe(probe, **camera):
    return cameras.check_camera(make_room(camera=camera), "a", probe)


def make_black_image_with_clock(image):
    return cv2.putText(np.zeros_like(image), "12:00", (5, 40), 0, 1.5, (255, 255, 255), 3)


def test_good_camera_has_no_problem(demo_image):
    probe = make_probe(demo_image, demo_image[::-1], demo_image)

    assert select_problems(check_probe(probe, lens=LENS)) == []


@pytest.mark.parametrize(
    ("make_images", "status", "text"),
    [
        (lambda image: [make_black_image_with_clock(image)], FAILURE, "black"),
        (lambda image: [np.full_like(image, 128)], FAILURE, "blank"),
        (lambda image: [image // 13], WARNING, "too dark"),
        (lambda image: [np.tile(image[256:768, 256:768], (2, 2, 1))], FAILURE, "tiled view"),
        (lambda image: [image] * 3, WARNING, "frozen"),
    ],
)
def test_unusable_image_is_reported(demo_image, make_images, status, text):
    assert_single_problem(check_probe(make_probe(*make_images(demo_image))), status, text)


@pytest.mark.parametrize(
    ("overrides", "status", "text"),
    [
        ({"circle": None}, WARNING, "no fisheye circle"),
        ({"fps": 1}, WARNING, "below `rate`"),
        ({"fps": 0.3}, FAILURE, "below `rate`"),
        ({"image_size": (1920, 1080)}, FAILURE, "1920"),
    ],
)
def test_unsuitable_format_is_reported(demo_image, overrides, status, text):
    assert_single_problem(check_probe(make_probe(demo_image, **overrides), lens=LENS), status, text)


def test_repeats_between_key_frames_are_not_frozen(demo_image):
    probe = make_probe(*[demo_image] * 3, has_only_key_frames=False)

    assert select_problems(check_probe(probe)) == []


def test_exclusion_of_the_image_circle_fails(demo_image):
    polygon = [[0.02, 0.02], [0.98, 0.02], [0.98, 0.98], [0.02, 0.98]]
    results = check_probe(make_probe(demo_image), exclude={"all": polygon})

    assert_single_problem(results, FAILURE, "none of the room")


def test_missing_mask_fails(demo_image):
    results = check_probe(make_probe(demo_image), mask="absent.png")

    assert_single_problem(results, FAILURE, "absent.png")


def test_mostly_black_mask_warns_with_the_unmasked_fraction(demo_image, tmp_path):
    cv2.imwrite(mask := str(tmp_path / "mask.png"), np.eye(8, dtype=np.uint8))

    assert_single_problem(check_probe(make_probe(demo_image), mask=mask), WARNING, "12%")


@pytest.mark.parametrize(
    ("source_key", "get_timestamp", "expected"),
    [
        ("source", lambda now: now - 0.02, []),
        ("source", lambda now: now * 0.7, [WARNING]),
        ("source", lambda now: now * 0.1, [FAILURE]),
        ("topic", lambda now: now - 0.05, []),
        ("topic", lambda now: now + 0.6, [WARNING]),
        ("topic", lambda now: now + 37, [FAILURE]),
        ("topic", lambda _: 2, [FAILURE]),
    ],
)
def test_clock_status_follows_the_offset(monkeypatch, source_key, get_timestamp, expected):
    monkeypatch.setattr(cameras, "is_clock_synchronized", lambda: None)
    room = make_room(2, {"source": None, source_key: "/a"})
    probe = make_probe(frame_times=[(get_timestamp(now), now) for now in np.arange(0, 4, 0.1)])

    problems = select_problems(cameras.check_clocks(room, {"a": probe}))

    assert [problem.status for problem in problems] == [SKIPPED, *expected]


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"fps": 25}, ["set the camera to 5 frames per second."]),
        ({"fps": 5, "circle": None, "image_size": (2992, 2992)}, ["to a fisheye circle of 1000"]),
        ({"fps": 5}, []),
        ({"fps": 25, "is_live": False}, []),
        ({"fps": 25, "decode_seconds": 1e-4}, []),
    ],
)
def test_smaller_stream_is_named_if_it_saves_cpu_time(demo_image, overrides, expected):
    results = check_probe(make_probe(demo_image, **{"decode_seconds": 0.02} | overrides))

    advice = [result.advice for result in results if "smaller stream" in result.advice]
    assert len(advice) == len(expected)
    assert all(text in advice[0] for text in expected)
