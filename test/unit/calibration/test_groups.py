from pathlib import Path

import numpy as np
import pytest

from fisheye_perception.calibration.alignment import FloorTransform
from fisheye_perception.calibration.groups import calibrate_groups
from fisheye_perception.calibration.registration import CameraError
from fisheye_perception.calibration.report import Calibration
from fisheye_perception.config.camera import lens_to_raw_config
from fisheye_perception.config.loader import parse_room_config
from fisheye_perception.geometry.lens import Lens
from fisheye_perception.geometry.pose import Pose

TRUE_POSITIONS = {"a": 0, "b": 20, "c": 24, "d": 50, "e": 54}
OVERLAPPING_GROUPS = ["a", "bc", "de"]


def make_room(manual="", measured="", unplaced=""):
    cameras = {name: {"source": name} for name in sorted(manual + measured + unplaced)}
    for name in manual:
        cameras[name]["pose"] = {"position": [TRUE_POSITIONS[name], 0.2, 3], "manual": True}
    for name in measured:
        cameras[name]["pose"] = {"position": [TRUE_POSITIONS[name], 0, 3]}
        cameras[name]["lens"] = lens_to_raw_config(Lens.from_image_size((64, 64)))
    return parse_room_config({"cameras": cameras}, Path())


def solve_group(names):
    """Return the true poses in an arbitrary frame, as the solver does for overlapping cameras."""
    group = next(group for group in OVERLAPPING_GROUPS if names[0] in group)
    if isolated_names := [name for name in names if name not in group]:
        raise CameraError(f"{isolated_names[0]}: does not overlap", isolated_names)
    transform = FloorTransform(1j, 7)
    poses = {name: transform.transform_pose(Pose((TRUE_POSITIONS[name], 0, 3))) for name in names}
    return Calibration({}, poses, {}, np.empty(0, complex))


def calibrate_room(room):
    return calibrate_groups(room, list(room.cameras), solve_group)


def test_each_group_is_aligned_with_its_manual_poses():
    result = calibrate_room(make_room(manual="abde", unplaced="c"))

    positions = {name: pose.position[:2] for name, pose in result.calibration.poses.items()}
    assert positions == {name: pytest.approx((TRUE_POSITIONS[name], 0.2)) for name in "bcde"}
    assert result.manual_names == ["d", "e"]
    assert "left unchanged: a." in result.notes[-1]


def test_measured_pose_alone_fixes_the_frame_of_its_group():
    result = calibrate_room(make_room(manual="ac", measured="b"))

    assert result.calibration.poses["c"].position == pytest.approx((24, 0, 3))
    assert not result.manual_names


@pytest.mark.parametrize(
    ("room_keys", "name"), [({"manual": "bc", "unplaced": "d"}, "d"), ({"manual": "ab"}, "b")]
)
def test_isolated_camera_is_refused_without_a_pose_or_any_result(room_keys, name):
    with pytest.raises(CameraError, match=f"{name}: does not overlap"):
        calibrate_room(make_room(**room_keys))
