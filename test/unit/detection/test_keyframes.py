"""A camera's reference view across restarts."""

import cv2
import pytest
from support.common import run_cli
from support.frames import TWO_PEOPLE_MODEL, make_frame, make_single_camera_room

from fisheye_perception.config.loader import load_room_config, parse_room_config
from fisheye_perception.detection.keyframes import get_keyframe_path
from fisheye_perception.pipeline.detection_stage import DetectionStage

LENS = {"size": [1024, 1024], "centre": [512, 512], "focal": [326, 326]}
POSE = {"position": [0, 0, 3]}


@pytest.fixture(autouse=True)
def state_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    return tmp_path / "fisheye_perception"


@pytest.fixture
def rotated_image(demo_image):
    return cv2.rotate(demo_image, cv2.ROTATE_90_CLOCKWISE)


def make_room(camera=None, width=0.5):
    zone = {"picture": [[0, 0], [width, 0], [width, 1], [0, 1]]}
    return make_single_camera_room(camera, zones={"desk": zone})


def start_stage(room, image, is_live=True):
    stage = DetectionStage(room, "a", TWO_PEOPLE_MODEL, is_live=is_live)
    assert stage.update(make_frame(0, image), 0)
    return stage


def get_codes_after_start(room, image):
    return [fault.code for fault in start_stage(room, image).get_faults(0)]


def test_rotation_is_a_fault_across_restarts_until_it_is_undone(demo_image, rotated_image):
    unrelated_image = cv2.flip(demo_image, 0)
    images = [demo_image, rotated_image, unrelated_image, demo_image]
    codes = [get_codes_after_start(make_room(), image) for image in images]
    assert codes == [[], ["pose_drift"], ["pose_drift"], []]


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        (make_room(), make_room(width=0.6), []),
        (make_room({"pose": POSE}), make_room({"pose": POSE | {"yaw": 90}}), []),
        (make_room({"pose": POSE}), make_room({"pose": POSE}, width=0.6), ["pose_drift"]),
    ],
    ids=["redrawn", "recalibrated", "redrawn_with_a_wrong_pose"],
)
def test_new_setup_takes_a_new_reference(demo_image, rotated_image, before, after, expected):
    start_stage(before, demo_image)
    assert get_codes_after_start(after, rotated_image) == expected


@pytest.mark.parametrize(
    ("second_camera", "expected"),
    [
        ({}, ["pose_drift"]),
        ({"lens": LENS, "pose": POSE | {"manual": True}}, ["pose_drift"]),
        ({"lens": LENS, "pose": POSE}, []),
    ],
    ids=["unplaced", "manual", "measured"],
)
def test_reference_is_kept_unless_a_second_camera_checks_the_pose(
    tmp_path, demo_image, rotated_image, second_camera, expected
):
    camera = {"lens": LENS, "pose": POSE}
    start_stage(make_single_camera_room(camera), demo_image)
    cameras = {"a": {"topic": "/a", **camera}, "b": {"topic": "/b", **second_camera}}
    room = parse_room_config({"cameras": cameras}, tmp_path)
    assert get_codes_after_start(room, rotated_image) == expected


def test_calibration_with_an_equal_result_takes_a_new_reference(
    tmp_path, demo_image, rotated_image
):
    path = tmp_path / "room.yaml"
    path.write_text(f"cameras: {{a: {{topic: /a, lens: {LENS}, pose: {POSE}}}}}")
    start_stage(load_room_config(path), demo_image)
    run_cli("calibrate", path, "--height", 3, "--keep-lenses")
    assert get_codes_after_start(load_room_config(path), rotated_image) == []


def test_redrawing_replaces_the_private_file(state_directory, demo_image):
    stage = start_stage(make_room(), demo_image)
    stage.apply_config(room := make_room(width=0.6))
    stage.update(make_frame(1, demo_image), 1)
    (path,) = state_directory.iterdir()
    assert path == get_keyframe_path(room, "a")
    assert [item.stat().st_mode & 0o777 for item in (state_directory, path)] == [0o700, 0o600]


def test_recordings_store_nothing(state_directory, demo_image):
    start_stage(make_room(), demo_image, is_live=False)
    start_stage(make_room({"topic": None, "source": "a.mp4"}), demo_image)
    assert not state_directory.exists()


@pytest.mark.parametrize("byte_count", [0, 3, 1000])
def test_truncated_file_is_replaced(demo_image, rotated_image, byte_count, caplog):
    start_stage(room := make_room(), demo_image)
    path = get_keyframe_path(room, "a")
    path.write_bytes(path.read_bytes()[:byte_count])
    assert get_codes_after_start(room, rotated_image) == []
    assert "unreadable" in caplog.text
    assert get_codes_after_start(room, demo_image) == ["pose_drift"]


def test_unwritable_directory_does_not_stop_the_count(state_directory, demo_image, caplog):
    state_directory.touch()
    assert get_codes_after_start(make_room(), demo_image) == []
    assert "a restart will take the current view" in caplog.text
