from dataclasses import replace

import numpy as np
import pytest
from support.synthetic_rig import assert_poses_close

from fisheye_perception.calibration.alignment import (
    FloorTransform,
    align_with_building,
    align_with_old_frame,
)
from fisheye_perception.errors import InputError

TWO_CAMERAS = ["camera_1", "camera_2"]


def test_fit_recovers_random_similarity_and_inverse_reverses_it(rng):
    for _ in range(20):
        factor, translation, *source = rng.normal(0, 3, (7, 2)) @ [1, 1j]
        target = FloorTransform(factor, translation).transform_points(np.array(source))

        fit = FloorTransform.from_points(
            np.array(source), target, rng.uniform(1, 9, 5), with_scale=True
        )

        assert (fit.factor, fit.translation) == pytest.approx((factor, translation))
        assert fit.get_inverse().transform_points(target) == pytest.approx(source)


@pytest.mark.parametrize(
    ("camera_count", "change"),
    [(3, {"position": (5.0, 7.5, 2.92)}), (3, {"pitch": 6}), (3, {"yaw": 9}), (2, {"yaw": 9})],
)
def test_old_frame_is_recovered_when_one_camera_has_moved(
    true_calibration, transform_randomly, camera_count, change
):
    poses = dict(list(true_calibration.poses.items())[:camera_count])
    poses["camera_1"] = replace(poses["camera_1"], **change)
    calibration = transform_randomly(true_calibration._replace(poses=poses))

    result = align_with_old_frame(calibration, true_calibration.poses)

    assert_poses_close(result.calibration.poses, poses, 1e-6)
    assert result.notes == ["Frame: the file's. Moved or rotated since: camera_1."]


def test_single_camera_keeps_its_old_pose(true_calibration, transform_randomly):
    old_poses = {"camera_1": true_calibration.poses["camera_1"]}

    result = align_with_old_frame(transform_randomly(true_calibration, names=old_poses), old_poses)

    assert_poses_close(result.calibration.poses, old_poses, 1e-6)


@pytest.mark.parametrize(
    ("scale", "names", "omitted"),
    [(1, ["camera_1"], "camera_2, camera_3"), (1.5, TWO_CAMERAS, "camera_3")],
)
def test_omitted_cameras_are_rejected_when_old_frame_is_not_recovered(
    true_calibration, transform_randomly, scale, names, omitted
):
    calibration = transform_randomly(true_calibration, scale, names)

    with pytest.raises(InputError, match=f"^{omitted} would be left in another frame"):
        align_with_old_frame(calibration, true_calibration.poses)


def test_new_frame_is_reported_when_no_cameras_match(true_calibration, transform_randomly):
    calibration = transform_randomly(true_calibration, 1.5)

    result = align_with_old_frame(calibration, true_calibration.poses)

    assert result.calibration is calibration
    assert "a new frame" in result.notes[1]


def test_new_frame_is_refused_for_floor_shapes(true_calibration, transform_randomly):
    calibration = transform_randomly(true_calibration, 1.5)

    with pytest.raises(InputError, match="'desk' would be left in another frame"):
        align_with_old_frame(calibration, true_calibration.poses, ["desk"])


def test_omitted_camera_is_moved_into_building_frame(true_calibration, transform_randomly):
    transform = FloorTransform(1.1j, 4 - 2j)
    local = transform.get_inverse().transform_calibration(true_calibration)
    calibration = local._replace(poses={name: local.poses[name] for name in TWO_CAMERAS})

    result = align_with_building(calibration, transform_randomly(local).poses, transform)

    assert list(result.omitted_poses) == ["camera_3"]
    assert_poses_close(result.omitted_poses, true_calibration.poses, 1e-6)


@pytest.mark.parametrize(
    "old_names", [[*TWO_CAMERAS, "camera_3"], ["camera_3"]], ids=["same frame", "no shared camera"]
)
def test_omitted_camera_in_building_frame_is_unchanged(true_calibration, old_names):
    poses = true_calibration.poses
    calibration = true_calibration._replace(poses={name: poses[name] for name in TWO_CAMERAS})

    result = align_with_building(calibration, {n: poses[n] for n in old_names}, FloorTransform())

    assert result.omitted_poses == {}
