from dataclasses import replace

import numpy as np
import pytest

from fisheye_perception.calibration.report import CAMERA_COLOR, draw_floor_plan, format_camera_table
from fisheye_perception.geometry.pose import Pose


def test_camera_table_has_documented_columns_and_no_negative_zero(true_calibration):
    poses = {"camera_1": Pose((-0.001, 2, 3), yaw=-0.01, pitch=4)}

    header, row, _ = format_camera_table(true_calibration._replace(poses=poses))

    cells = dict(zip(header.split(), row.split(), strict=True))
    expected = {"camera": "camera_1", "x": "0.00", "y": "2.00", "height": "3.00", "yaw": "0.0"}
    expected |= {"tilt": "4.0", "focal": "325.8"}
    assert cells == expected | {"boxes": "100", "pixels": "1.0", "degrees": "0.20", "doubt": "0.05"}


def test_floor_plan_has_x_right_and_y_up_despite_outlier(true_calibration):
    positions = np.r_[np.tile(true_calibration.person_positions, 100), 9e3]

    def compute_camera_centroid(x, y):
        poses = dict(true_calibration.poses)
        poses["camera_3"] = replace(poses["camera_3"], position=(x, y, 3))
        image = draw_floor_plan(
            true_calibration._replace(poses=poses, person_positions=positions), []
        )
        return np.argwhere((image == CAMERA_COLOR).all(2)).mean(0)

    reference = compute_camera_centroid(4, 3)
    assert compute_camera_centroid(7, 3) - reference == pytest.approx([0, 100], abs=15)
    assert compute_camera_centroid(4, 4.5) - reference == pytest.approx([-50, 0], abs=8)
