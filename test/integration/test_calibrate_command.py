import json
import re
import shutil
import stat
from dataclasses import replace

import cv2
import numpy as np
import pytest
import yaml
from rosbags.rosbag2 import StoragePlugin
from support.bags import write_demo_bag
from support.common import DEMO_DIRECTORY, DEMO_FPS, run_cli
from support.synthetic_rig import assert_poses_close

from fisheye_perception.calibration.alignment import FloorTransform
from fisheye_perception.cli.calibrate import CalibrationInputs, capture_room
from fisheye_perception.config.loader import load_room_config, parse_room_config
from fisheye_perception.errors import InputError

NAMES = ["camera_1", "camera_2", "camera_3"]
BOX_FILES = [f"{name}={DEMO_DIRECTORY}/truth/{name}.json" for name in NAMES]
BOX_OPTIONS = ["--fps", DEMO_FPS, "--seconds", 30]
VALID_ARGUMENTS = [*BOX_FILES, "--fps", DEMO_FPS, "-o", "room.yaml"]
SECRET_URL = "rtsp://me:hunter2@camera.invalid/main"  # never opened


def save_camera_positions(directory, poses):
    points = {name: {"camera": name, "floor": [*poses[name].position[:2]]} for name in poses}
    (path := directory / "points.yaml").write_text(yaml.safe_dump({"points": points}))
    return path


def test_box_files_without_ids_give_room_and_plan(tmp_path, demo_room):
    box_files = []
    for name in NAMES:  # a flat list, as in FRIDA
        rows = json.loads((DEMO_DIRECTORY / f"truth/{name}.json").read_text())["annotations"]
        rows = [row | {"width": 1024, "height": 1024, "person_id": None} for row in rows]
        (tmp_path / f"{name}.json").write_text(json.dumps(rows))
        box_files.append(f"{name}={tmp_path / name}.json")
    path = tmp_path / "new" / "room.yaml"

    output = run_cli("calibrate", *box_files, *BOX_OPTIONS, "--height", 2.92, "-o", path)

    assert re.search(r"camera_1 +0\.00 +0\.00 +2\.92 +0\.0 ", output)
    estimated, expected = (
        np.array([complex(*pose.position[:2]) for pose in room.poses.values()])
        for room in (load_room_config(path), demo_room)
    )
    transform = FloorTransform.from_points(estimated, expected, np.ones(3), with_scale=False)
    assert transform.transform_points(estimated) == pytest.approx(expected, abs=0.2)
    assert cv2.imread(str(path.with_name("room-plan.png"))).shape[1] >= 1000
    run_cli("fuse", path, *box_files, "--fps", DEMO_FPS, "-o", tmp_path / "fused")
    assert (tmp_path / "fused/camera_3.json").exists()
    assert not list(tmp_path.rglob("*.bak"))


def test_recalibration_corrects_rotated_camera_and_changes_only_poses(tmp_path, demo_room):
    text = (
        (DEMO_DIRECTORY / "room.yaml").read_text().replace("camera_2.mp4", f"{SECRET_URL}  # hall")
    )
    (path := tmp_path / "room.yaml").write_text(text.replace("yaw: 134.4", "yaw: 110"))
    path.chmod(0o600)

    output = run_cli("calibrate", *BOX_FILES, *BOX_OPTIONS, "-o", path, "--keep-lenses")

    assert_poses_close(load_room_config(path).poses, demo_room.poses, 0.25, 0.05)
    changed_lines = set(text.splitlines()) - set(path.read_text().splitlines())
    assert {line.split()[0] for line in changed_lines} <= {"position:", "yaw:", "pitch:", "roll:"}
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert "Moved or rotated since: camera_2." in output
    assert "hunter2" not in output


def test_lens_file_and_control_points_are_applied(tmp_path, demo_room):
    (lens_path := tmp_path / "lens.yaml").write_text(
        "K: [651.6, 0, 1031.7, 0, 651.6, 1030.5, 0, 0, 1]\nD: [-0.012, 0, 0, 0]\nDIM: [2048, 2048]"
    )
    options = ["--lens", f"camera_1={lens_path}", "--plan", tmp_path / "plan.jpg"]
    options += ["--points", save_camera_positions(tmp_path, demo_room.poses), "--height", 2.92]

    run_cli("calibrate", *BOX_FILES, *BOX_OPTIONS, *options, "-o", tmp_path / "room.yaml")

    room = load_room_config(tmp_path / "room.yaml")
    true_lens = demo_room.cameras["camera_1"].lens
    assert room.cameras["camera_1"].lens == replace(true_lens, distortion=(-0.012, 0, 0, 0))
    assert_poses_close(room.poses, demo_room.poses, 0.25, 0.05)
    assert (tmp_path / "plan.jpg").read_bytes().startswith(b"\xff\xd8")


def test_one_video_gives_lens_and_relative_source(tmp_path, demo_room):
    (video := tmp_path / "door.mp4").symlink_to(DEMO_DIRECTORY / "camera_1.mp4")
    path = tmp_path / "room.yaml"

    run_cli("calibrate", f"door={video}", "--height", 2.92, "--seconds", 25, "-o", path)

    assert "source: door.mp4" in path.read_text()
    lens, expected = load_room_config(path).cameras["door"].lens, demo_room.cameras["camera_1"].lens
    assert lens.center == pytest.approx(expected.center, abs=3)
    assert lens.focal == pytest.approx(expected.focal, rel=0.05)


def test_every_replaced_calibration_is_kept_in_a_private_backup(tmp_path, demo_room):
    shutil.copy(DEMO_DIRECTORY / "room.yaml", path := tmp_path / "room.yaml")
    contents = []
    for offset in (10, 20):
        transform = FloorTransform(1, offset)
        poses = {name: transform.transform_pose(pose) for name, pose in demo_room.poses.items()}
        contents.append(path.read_bytes())
        points = save_camera_positions(tmp_path, poses)
        output = run_cli("calibrate", path, "--points", points, "--tie-only")

    backups = sorted(tmp_path.glob("*.bak"))
    assert [backup.read_bytes() for backup in backups] == contents
    assert {stat.S_IMODE(backup.stat().st_mode) for backup in backups} == {0o600}
    assert f"{path}.2.bak" in output


def test_tie_only_transforms_poses_without_opening_sources(tmp_path, demo_room):
    path = shutil.copy(DEMO_DIRECTORY / "room.yaml", tmp_path)  # without its videos
    transform = FloorTransform(1j, 100)
    poses = {name: transform.transform_pose(pose) for name, pose in demo_room.poses.items()}

    run_cli("calibrate", path, "--points", save_camera_positions(tmp_path, poses), "--tie-only")

    room = load_room_config(tmp_path / "room.yaml")
    assert_poses_close(room.poses, poses, 1e-6, 1e-6)
    assert all(room.cameras[name].lens == demo_room.cameras[name].lens for name in NAMES)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-o", "room.yaml"], "give a room file"),
        ([*BOX_FILES, *BOX_OPTIONS], "-o: name the room file"),
        ([*BOX_FILES, "-o", "room.yaml"], "--fps: give"),
        ([*BOX_FILES, *BOX_OPTIONS, "-o", "new.yaml"], "--height: give the meters .* camera_1"),
        ([*VALID_ARGUMENTS, "--seconds", 0.1], "camera_1: .*moving people"),
        (VALID_ARGUMENTS[2:], "camera_1, camera_2 would be left in another frame"),
        ([BOX_FILES[0], *VALID_ARGUMENTS], "once for each camera"),
        (["camera_1=a.mp4", *VALID_ARGUMENTS[1:]], "for all of the cameras or for none"),
        ([f"{SECRET_URL}?a=b", "-o", "room.yaml"], r"rtsp://camera.invalid.*give NAME="),
        (["front__door=a.json", *VALID_ARGUMENTS[3:]], "ROS"),
        ([*VALID_ARGUMENTS, "--lens", "attic=a.yaml"], "once for each NAME of camera_1, camera_2"),
        ([*VALID_ARGUMENTS, "--tie-only"], "--tie-only: give a calibrated room file"),
        ([*VALID_ARGUMENTS, "--plan", "plan.pdf"], "must end in .png"),
        ([*VALID_ARGUMENTS, "--bag", "bag"], "one of NAME=SOURCE, --bag"),
        (["room.yaml", "--launched", "--bag", "bag"], "one of NAME=SOURCE, --bag"),
        ([*VALID_ARGUMENTS, "--points", "room.yaml"], "unknown key"),
        (["room.yaml", "attic"], "'attic': .*camera_1, camera_2, camera_3"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_error_names_cause_and_changes_no_file(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    shutil.copy(DEMO_DIRECTORY / "room.yaml", tmp_path)

    assert re.search(message, run_cli("calibrate", *arguments, fails=True))

    assert [path.name for path in tmp_path.iterdir()] == ["room.yaml"]
    assert (tmp_path / "room.yaml").read_text() == (DEMO_DIRECTORY / "room.yaml").read_text()


def test_capture_from_videos_applies_masks_and_measures_circles(tmp_path, demo_room):
    cv2.imwrite(str(tmp_path / "left.png"), np.array([[255, 0]], np.uint8))
    (path := tmp_path / "room.yaml").write_text("cameras: {a: {topic: /a, mask: left.png}}")
    videos = f"a={DEMO_DIRECTORY}/camera_1.mp4", f"b={DEMO_DIRECTORY}/camera_2.mp4"
    inputs = CalibrationInputs(videos, path, None)

    dataset = capture_room(inputs.build_capture_room(), max_duration=1.5)

    frame_sets = dataset.get_frame_sets()
    assert [(s.timestamp, *s.observations) for s in frame_sets] == [
        (t, "a", "b") for t in (0, 0.5, 1)
    ]
    masked, unmasked = frame_sets[0].observations.values()
    assert masked.image is None
    assert masked.boxes.xywha[:, 0].max() < 512 < unmasked.boxes.xywha[:, 0].max()
    circle = dataset.get_image_circles()["b"]
    assert circle.center == pytest.approx(demo_room.cameras["camera_2"].lens.center, abs=3)
    assert circle.radii == pytest.approx((497, 497), abs=6)
    assert [camera.topic for camera in inputs.room.cameras.values()] == ["/a", None]


def test_capture_from_bag_needs_images_of_every_camera(tmp_path):
    def make_room(cameras):
        return parse_room_config({"cameras": cameras}, tmp_path, allow_uncalibrated=True)

    topics = {"camera_1": "/a/compressed", "camera_2": "/room/b/image_raw/compressed"}
    bag = write_demo_bag(tmp_path / "bag", StoragePlugin.MCAP, topics, 3)
    cameras = {"a": {"topic": "/a/compressed"}, "b": {"source": "/dev/video9"}}

    frame_sets = capture_room(make_room(cameras), bag).get_frame_sets()

    assert [list(frame_set.observations) for frame_set in frame_sets] == [["a", "b"]] * 2
    with pytest.raises(InputError, match="has no images for c"):
        capture_room(make_room(cameras | {"c": {"topic": "/c"}}), bag)


def test_known_lens_and_height_need_no_capture(tmp_path):
    (lens_path := tmp_path / "lens.yaml").write_text(
        "{K: [320, 0, 511.5, 0, 320, 511.5, 0, 0, 1], D: [0, 0, 0, 0], DIM: [1024, 1024]}"
    )
    (path := tmp_path / "room.yaml").write_text("cameras: {top: {source: absent.mp4}}")
    output = run_cli("calibrate", path, "--height", 2.8, "--lens", f"top={lens_path}")
    camera = load_room_config(path).cameras["top"]
    assert (camera.lens.focal, camera.pose.position) == ((320, 320), (0, 0, 2.8))
    assert "taken to look straight down" in output


def test_room_with_frame_id_needs_control_points(tmp_path):
    (path := tmp_path / "room.yaml").write_text("{frame_id: map, cameras: {top: {topic: /top}}}")
    error = run_cli("calibrate", path, "--height", 2.8, fails=True)
    assert "--points: is required, to find the origin of `map`" in error
