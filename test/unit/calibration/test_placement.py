from dataclasses import replace

import numpy as np
import pytest

from fisheye_perception.calibration.floor_shapes import Projection, transfer_points
from fisheye_perception.calibration.placement import solve_pose
from fisheye_perception.errors import InputError
from fisheye_perception.geometry.lens import Lens
from fisheye_perception.geometry.pose import Pose

LENS = Lens.from_image_size((1280, 960))
POSE = Pose((500_010.0, 5_400_004.0, 2.7), yaw=-140)
OFFSETS = np.array([[-3, -2], [3, -1.5], [2, 3], [-2.5, 2], [0.5, 0.5], [0, -3]])


def project_offsets(offsets, pose=POSE):
    """Return the pixels and the floor points of `offsets` from the camera."""
    points = np.add(offsets, pose.position[:2])
    return LENS.project(pose.to_optical(np.c_[points, np.zeros(len(points))])), points


@pytest.mark.parametrize(("count", "pose"), [(3, POSE), (5, replace(POSE, pitch=12, roll=-7))])
def test_exact_points_give_the_pose(count, pose):
    fit = solve_pose(LENS, *project_offsets(OFFSETS[:count], pose))

    assert fit.pose.position == pytest.approx(pose.position, abs=0.005)
    assert fit.pose.matrix == pytest.approx(pose.matrix, abs=0.002)
    assert fit.rms_residual < 0.005


def test_inexact_point_has_the_largest_residual():
    pixels, points = project_offsets(OFFSETS)
    points[2] += [0.5, -0.4]

    assert np.argmax(solve_pose(LENS, pixels, points).residuals) == 2


@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        (OFFSETS[:0], "at least 3 points"),
        ([[0, 0], [0.1, 0], [2, 2], [2, 2.1]], "at least 3 points .* has 2"),
        ([[-2, 1], [0, 1.1], [2, 1], [3, 1]], "one line on the floor"),
        ([[0, 0], [2, 0], [0, 40]], "point 3 is over 80 degrees"),
    ],
)
def test_degenerate_points_are_refused(offsets, message):
    with pytest.raises(InputError, match=message):
        solve_pose(LENS, *project_offsets(offsets))


@pytest.mark.parametrize(
    ("edit_points", "message"),
    [
        (lambda points: points[:, ::-1], "mirrored"),
        (lambda points: points * 0.3, r"0\.8 m above the floor"),
        (lambda points: points + np.outer(np.arange(6) == 1, [0, 4]), "check point 2"),
    ],
)
def test_inconsistent_floor_points_are_refused(edit_points, message):
    pixels, points = project_offsets(OFFSETS)

    with pytest.raises(InputError, match=message):
        solve_pose(LENS, pixels, edit_points(points))


def test_one_pixel_for_all_floor_points_is_refused():
    with pytest.raises(InputError, match="one line in the image"):
        solve_pose(LENS, np.full((6, 2), 500.0), OFFSETS)


def test_distant_vertices_stay_around_a_tilted_camera():
    corners = 100 * np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]])
    old, new = (Projection(LENS, Pose((0, 0, 3), pitch=pitch)) for pitch in (0, 10))

    assert np.array_equal(np.sign(transfer_points(corners, old, new)), np.sign(corners))
