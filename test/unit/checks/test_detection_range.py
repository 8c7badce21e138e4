import math

import numpy as np
import pytest
from support.checks import LENS, assert_single_problem, make_probe, make_room

from fisheye_perception.checks import detection_range
from fisheye_perception.checks.detection_range import (
    check_detection_range,
    check_shape_ranges,
    compute_detection_radius,
    compute_person_sizes,
    compute_view_radius,
    find_lenses,
)
from fisheye_perception.checks.results import SKIPPED, WARNING
from fisheye_perception.geometry.lens import Lens
from fisheye_perception.geometry.pose import Pose

SMALL_LENS = Lens.from_image_size((400, 400))
FAR_SQUARE = [[7, 0], [8, 0], [8, 1], [7, 1]]


def make_camera(x=0):
    return {"source": "a.mp4", "lens": LENS, "pose": {"position": [x, 0, 3]}}


def check_shapes(cameras, **shapes):
    room = make_room(cameras=cameras, **shapes)
    return list(check_shape_ranges(room, dict.fromkeys(cameras, SMALL_LENS)))


@pytest.mark.parametrize("model", ["equidistant", "equisolid"])
@pytest.mark.parametrize("pitch", [0, 20])
def test_person_size_matches_a_projected_square(model, pitch):
    lens = Lens((1000, 1000), (500, 500), (320, 320), model=model)
    pose = Pose((0, 0, 4), pitch=pitch)
    center = pose.to_optical(np.array([6, 0, detection_range.BODY_CENTER_HEIGHT_METERS]))
    ray = center / np.linalg.norm(center)
    half_axes = detection_range.BODY_DIAMETER_METERS / 2 * np.linalg.svd(ray[None])[2][1:]
    sides = lens.project(center + half_axes) - lens.project(center - half_axes)

    size = compute_person_sizes(lens, pose, ray)

    assert size == pytest.approx(math.sqrt(abs(np.linalg.det(sides))), rel=0.01)


def test_radius_grows_with_resolution_up_to_what_the_model_resolves():
    lenses = [Lens.from_image_size((side, side)) for side in (1000, 2000, 4000)]

    low, high, highest = (compute_detection_radius(lens, 8) for lens in lenses)

    assert 0 < low < high == pytest.approx(highest)


def test_radius_ends_where_people_hide_one_another():
    assert compute_detection_radius(Lens.from_image_size((2000, 2000)), 3) == compute_view_radius(3)


def test_range_is_in_meters_only_with_a_pose():
    rooms = make_room(camera=make_camera()), make_room()

    with_pose, without_pose = (check_detection_range(room, "a", SMALL_LENS) for room in rooms)

    assert f"within {compute_detection_radius(SMALL_LENS, 3):.1f} m" in with_pose.message
    assert "degrees off its axis" in without_pose.message


def test_camera_warns_if_people_are_too_small_everywhere():
    result = check_detection_range(make_room(), "a", Lens.from_image_size((100, 100)))

    assert_single_problem([result], WARNING, "too small to detect everywhere")


def test_range_is_skipped_without_a_lens_or_an_image_circle():
    lenses = find_lenses(make_room(), {"a": make_probe(circle=None)})

    assert check_detection_range(make_room(), "a", lenses.get("a")).status is SKIPPED


def test_lens_has_the_probed_resolution():
    probes = {"a": make_probe(np.zeros((16, 16, 3), np.uint8), image_size=(512, 512))}

    assert find_lenses(make_room(camera=make_camera()), probes)["a"].focal == (160, 160)


@pytest.mark.parametrize(
    ("key", "near", "far"),
    [
        ("zones", {"floor": [[0, 0], [1, 0], [1, 1]]}, {"floor": FAR_SQUARE}),
        ("lines", {"floor": [[0, 0], [1, 0]]}, {"floor": FAR_SQUARE[:2]}),
        ("desks", {"floor": [1, 1]}, {"floor": FAR_SQUARE[0]}),
        ("desks", {"picture": [0.5, 0.5]}, {"picture": [0.08, 0.5]}),
    ],
)
def test_only_the_distant_shape_warns(key, near, far):
    results = check_shapes({"a": make_camera()}, **{key: {"near": near, "far": far}})

    assert_single_problem(results, WARNING, f"at the {key[:-1]} 'far'")


def test_nearer_camera_prevents_the_warning():
    cameras = {"a": make_camera(), "b": make_camera(x=7)}

    assert check_shapes(cameras, zones={"far": {"floor": FAR_SQUARE}}) == []
