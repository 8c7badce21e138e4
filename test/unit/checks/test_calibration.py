from dataclasses import replace

import numpy as np
import pytest
from support.checks import (
    CIRCLE,
    LENS,
    assert_single_problem,
    make_probe,
    make_room,
    select_problems,
)
from support.synthetic_rig import make_random_cameras, make_room_config

from fisheye_perception.checks.calibration import check_agreement, check_coverage, check_lenses
from fisheye_perception.checks.results import FAILURE, OK, SKIPPED, WARNING
from fisheye_perception.simulation.synthetic_tracks import (
    generate_trajectories,
    observe_trajectories,
)

CAMERA = {"lens": LENS, "pose": {"position": [0, 0, 3]}}
HALF_MASKED_CAMERA = CAMERA | {"exclude": {"window": [[0.5, 0], [1, 0], [1, 1], [0.5, 1]]}}


def make_zones(min_x, max_x):
    return {"zones": {"desk": {"floor": [[min_x, -1], [max_x, -1], [max_x, 1], [min_x, 1]]}}}


def test_lens_matches_a_downscaled_image():
    probe = make_probe(image_size=(512, 512), circle=CIRCLE.scale(0.5, 0.5))

    assert [result.status for result in check_lenses(make_room(2, CAMERA), {"a": probe})] == [OK]


@pytest.mark.parametrize(("camera_count", "status"), [(1, WARNING), (2, FAILURE)])
@pytest.mark.parametrize(
    "overrides", [{"centre": [570, 512]}, {"focal": [640, 640]}, {"focal": [160, 160]}]
)
def test_lens_that_does_not_match_the_circle_is_reported(overrides, camera_count, status):
    room = make_room(camera_count, CAMERA | {"lens": LENS | overrides})

    assert_single_problem(check_lenses(room, {"a": make_probe()}), status, "its lens")


def test_lens_check_is_skipped_without_a_circle():
    results = check_lenses(make_room(2, CAMERA), {"a": make_probe(circle=None)})

    assert_single_problem(results, SKIPPED, "no image circle")


@pytest.mark.parametrize(
    ("pose_change", "person_count", "status", "text"),
    [
        ({}, 8, OK, "agree"),
        ({"yaw": 90}, 8, FAILURE, "camera_2 seems to have been rotated"),
        ({"position": (3.0, 6.0, 3.0)}, 8, FAILURE, "camera_2"),
        ({}, 0, SKIPPED, "too few people"),
    ],
)
def test_agreement_detects_a_displaced_camera(pose_change, person_count, status, text):
    rng = np.random.default_rng(0)
    cameras = make_random_cameras(rng, [(2, 3), (6, 3)])
    lens, pose = cameras["camera_2"]
    true_cameras = cameras | {"camera_2": (lens, replace(pose, **pose_change))}
    trajectories = generate_trajectories(rng, 8, (8, 6), 4)[:, :person_count]
    frame_sets = observe_trajectories(rng, true_cameras, trajectories)
    tracks = {name: [frame_set.observations[name] for frame_set in frame_sets] for name in cameras}

    [result] = check_agreement(make_room_config(cameras), tracks)

    assert result.status is status
    assert text in result.message


def test_zone_outside_the_exclusion_is_covered():
    room = make_room(1, HALF_MASKED_CAMERA, **make_zones(-3, -1))

    assert select_problems(check_coverage(room)) == []


@pytest.mark.parametrize(
    ("camera", "shapes", "status", "text"),
    [
        (HALF_MASKED_CAMERA, make_zones(1, 3), FAILURE, "no camera sees the zone 'desk'"),
        (CAMERA, make_zones(0, 25), WARNING, "zone 'desk'"),
        (CAMERA, {"lines": {"door": {"floor": [[40, 0], [40, 1]]}}}, FAILURE, "line 'door'"),
    ],
)
def test_masked_or_distant_shape_is_reported(camera, shapes, status, text):
    assert_single_problem(check_coverage(make_room(1, camera, **shapes)), status, text)
