from itertools import cycle

import numpy as np
import pytest
import yaml
from support.synthetic_rig import assert_poses_close

from fisheye_perception.calibration.alignment import fit_control_points, read_control_points
from fisheye_perception.errors import InputError

POINT_NAMES = ["door", "sink", "desk", "post", "mat"]


@pytest.fixture
def points(true_calibration):
    """The calibration's person positions, each at its rounded pixel in one of the cameras."""
    lenses, poses, _, positions = true_calibration
    points = {}
    for name, position, camera in zip(POINT_NAMES, positions.tolist(), cycle(poses)):
        floor = [position.real, position.imag]
        pixel = lenses[camera].project(poses[camera].to_optical(np.array([*floor, 0])))
        points[name] = {"camera": camera, "pixel": pixel.round().tolist(), "floor": floor}
    return points


@pytest.fixture
def fit_points(tmp_path):
    def fit(calibration, points):
        path = tmp_path / "points.yaml"
        path.write_text(yaml.safe_dump({"points": points}))
        return fit_control_points(calibration, read_control_points(path, calibration.poses))

    return fit


@pytest.mark.parametrize("scale", [1, 0.9, 1.1])
def test_pixel_points_recover_frame_and_scale(
    true_calibration, transform_randomly, points, fit_points, scale
):
    calibration = transform_randomly(true_calibration, scale)

    fit = fit_points(calibration, points)

    result = fit.transform.transform_calibration(calibration)
    assert_poses_close(result.poses, true_calibration.poses, 0.03)
    assert result.person_positions == pytest.approx(true_calibration.person_positions, abs=0.03)
    assert max(fit.residuals.values()) < 0.05
    assert (abs(fit.transform.factor) == pytest.approx(1, abs=1e-9)) == (scale == 1)
    assert not fit.is_collinear


def test_camera_positions_recover_frame(true_calibration, transform_randomly, fit_points):
    poses = true_calibration.poses
    points = {name: {"camera": name, "floor": [*poses[name].position[:2]]} for name in poses}
    calibration = transform_randomly(true_calibration)

    transform = fit_points(calibration, points).transform

    assert_poses_close(transform.transform_calibration(calibration).poses, poses, 1e-6)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda name, point: {"floor": point["floor"][::-1]}, "mirrored"),
        (lambda name, point: {"floor": [100 * x for x in point["floor"]]}, "are they in meters"),
        (
            lambda name, point: {"floor": [4, 6.5]} if name == "mat" else {},
            r"points\.mat: is 1\.\d",
        ),
        (lambda name, point: {"floor": [len(point["camera"]), ord(name[1]) % 7]}, "inconsistent"),
        (lambda name, point: {"floor": [1, 2 if name == "door" else 0]}, "at least 3 points"),
        (lambda name, point: {"pixel": [1500, 3]}, "1500, 3 is outside the image of 1024 x 1024"),
        (lambda name, point: {"pixel": [2, 3]}, "over 80 degrees"),
        (lambda name, point: {"camera": "attic"}, "'attic' is none of the cameras"),
        (lambda name, point: {"floor": [1, 5, 2, 5]}, r"floor: .*at most 2"),
    ],
)
def test_invalid_points_error_names_cause(true_calibration, points, fit_points, corrupt, message):
    corrupted = {name: point | corrupt(name, point) for name, point in points.items()}

    with pytest.raises(InputError, match=message):
        fit_points(true_calibration, corrupted)


def test_file_without_points_is_rejected(true_calibration, fit_points):
    with pytest.raises(InputError, match=r"at least 3 points .* has 0"):
        fit_points(true_calibration, {})
