"""A room with one camera and its shapes gets a second camera, which is placed or calibrated."""

import json
import stat
from dataclasses import replace

import numpy as np
import pytest
from support.common import DEMO_DIRECTORY, DEMO_FPS, run_cli
from support.dashboards import DashboardHarness
from support.synthetic_rig import make_random_cameras

from fisheye_perception.config.loader import ConfigReloader, load_room_config, parse_room_config
from fisheye_perception.config.zones import get_shape_key, match_shapes
from fisheye_perception.datasets.box_file import read_box_file
from fisheye_perception.faults import FaultCode
from fisheye_perception.fusion.fusion import MultiCameraFusion
from fisheye_perception.geometry.lens import Lens
from fisheye_perception.geometry.pose import Pose
from fisheye_perception.pipeline.fusion_stage import FusionStage
from fisheye_perception.simulation.synthetic_tracks import (
    generate_trajectories,
    observe_trajectories,
)
from fisheye_perception.types import CameraObservation, Status

FIRST_CAMERA_YAML = """\
rate: 2
cameras:
  west:
    source: rtsp://west.example/main  # above the door
zones:
  left: {picture: [[0, 0], [0.5, 0], [0.5, 1], [0, 1]]}
  table: {floor: [[0, -2], [2, -2], [2, 0], [0, 0]]}
lines:
  middle: {picture: [[0.5, 0], [0.5, 1]]}
desks:
  corner: {floor: [1, 1]}
"""
SECOND_SOURCE = "east=rtsp://east.example/main"  # never opened
LENS = Lens.from_image_size((1024, 1024))
CAMERAS = {"west": (LENS, Pose((3, 3, 3), yaw=90)), "east": (LENS, Pose((11, 3, 3), yaw=-30))}
POSES = {name: {"position": pose.position, "yaw": pose.yaw} for name, (_, pose) in CAMERAS.items()}


@pytest.fixture(scope="module")
def frame_sets():
    rng = np.random.default_rng(0)
    return observe_trajectories(rng, CAMERAS, generate_trajectories(rng, 6, (14, 6), 20), 5.5)


@pytest.fixture
def path(tmp_path):
    (path := tmp_path / "room.yaml").write_text(FIRST_CAMERA_YAML)
    return path


@pytest.fixture
def dashboard(path):
    run_cli("init", SECOND_SOURCE, "--add", "--no-probe", "-o", path)
    return DashboardHarness(path.parent, path.read_text())


def count_frame_sets(stage, frame_sets, camera_names=CAMERAS):
    """Return the occupancy of each frame set."""
    results = [
        result
        for frame_set in frame_sets
        for name in camera_names
        for result in stage.update(name, frame_set.observations[name], frame_set.timestamp)
    ]
    return [result.occupancy for result in results + stage.flush()]


def count_first_camera(directory, frame_sets):
    (path := directory / "first.yaml").write_text(FIRST_CAMERA_YAML)
    return count_frame_sets(FusionStage(load_room_config(path)), frame_sets, ["west"])


def get_zone_counts(occupancies, index):
    return np.array([occupancy.zones[index].count for occupancy in occupancies])


def test_added_camera_keeps_comments_and_shapes(path):
    old_room = load_room_config(path)

    output = run_cli("init", "rtsp://me:hunter2@east.example/", "--add", "--no-probe", "-o", path)

    room = load_room_config(path)
    assert (list(room.cameras), room.unplaced_cameras) == (["west", "camera_2"], ["camera_2"])
    assert room.shapes == old_room.shapes
    assert "  # above the door" in path.read_text()
    assert path.read_text().count("camera: west") == 2
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert "Place cameras" in output
    assert "hunter2" not in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([SECOND_SOURCE], "add the cameras to it with --add"),
        (["west=rtsp://east.example/main", "--add"], "two cameras are named west"),
        (["rtsp://west.example/main", "--add"], "already has this camera, as west"),
        ([SECOND_SOURCE, "--add", "--force"], "omit --force"),
    ],
)
def test_refused_addition_changes_nothing(path, arguments, message):
    assert message in run_cli("init", *arguments, "--no-probe", "-o", path, fails=True)
    assert path.read_text() == FIRST_CAMERA_YAML


def test_camera_without_a_pose_is_reported_and_changes_no_count(dashboard, frame_sets, tmp_path):
    stage = FusionStage(dashboard.load_room())

    occupancies = count_frame_sets(stage, frame_sets)

    expected = count_first_camera(tmp_path, frame_sets)
    assert occupancies == [replace(item, status=Status.DEGRADED) for item in expected]
    (fault,) = stage.get_faults(frame_sets[-1].timestamp)
    assert (fault.code, fault.camera) == (FaultCode.TRANSFORM_MISSING, "east")
    assert "Place cameras" in fault.message


def test_saved_poses_apply_without_a_restart(dashboard, frame_sets, tmp_path):
    reloader = ConfigReloader(dashboard.path)
    stage = FusionStage(reloader.room)

    assert dashboard.client.post("/api/placement", json={"poses": POSES}).status_code == 200

    assert reloader.reload()
    assert reloader.fault is None
    stage.apply_config(reloader.room, 0.0)
    occupancies = count_frame_sets(stage, frame_sets)
    visible_ids = [
        {*item.observations["west"].boxes.ids, *item.observations["east"].boxes.ids}
        for item in frame_sets
    ]
    assert [item.count for item in occupancies] == list(map(len, visible_ids))
    assert {item.status for item in occupancies} == {Status.OK}
    expected = count_first_camera(tmp_path, frame_sets)
    # Two people who pass each other can swap their ids.
    (line,), (expected_line,) = occupancies[-1].lines, expected[-1].lines
    assert line.total_in == pytest.approx(expected_line.total_in, abs=1)
    assert line.total_out == pytest.approx(expected_line.total_out, abs=1)
    assert expected_line.total_in > 2
    for index in range(2):
        assert get_zone_counts(expected, index).any()
        assert (
            np.mean(get_zone_counts(occupancies, index) == get_zone_counts(expected, index)) > 0.9
        )


def test_floor_shapes_move_with_the_first_camera_and_keep_their_identity(dashboard):
    old_room = dashboard.load_room()

    for _ in range(2):  # a client repeats a request whose response it has lost
        dashboard.client.post("/api/placement", json={"poses": POSES})

    room = dashboard.load_room()
    assert room.zones["table"].floor == ((5, 3), (5, 5), (3, 5), (3, 3))
    assert room.desks["corner"].floor == ((2, 4),)
    assert match_shapes(old_room.zones, room.zones) == {"left": "left", "table": "table"}
    assert get_shape_key("table", room.zones["table"].id) == "table"
    assert "  # above the door" in dashboard.path.read_text()


def test_floor_shapes_stay_on_request(dashboard):
    old_shapes = dashboard.load_room().shapes

    dashboard.client.post("/api/placement", json={"poses": POSES, "moves_shapes": False})

    assert dashboard.load_room().shapes == old_shapes


def test_first_camera_stays_counted_when_only_the_second_is_placed(dashboard):
    dashboard.client.post("/api/placement", json={"poses": {"east": POSES["east"]}})

    assert dashboard.load_room().uncalibrated_cameras == []


@pytest.mark.parametrize(
    ("poses", "headers", "status_code"),
    [
        (POSES, {"Authorization": ""}, 401),
        ({"north": POSES["east"]}, {}, 422),
        ({"east": {"position": [0, 0, 0.5]}}, {}, 422),
        ({"east": {"position": [1e300, 0, 3]}}, {}, 422),
        ([], {}, 422),
    ],
)
def test_refused_placement_changes_nothing(dashboard, poses, headers, status_code):
    text = dashboard.path.read_text()

    response = dashboard.client.post("/api/placement", json={"poses": poses}, headers=headers)

    assert response.status_code == status_code
    assert dashboard.path.read_text() == text


def test_pose_with_a_new_lens_awaits_a_restart_with_its_shapes(path):
    reloader = ConfigReloader(path)
    calibration = (
        "    pose: {position: [4, 4, 3]}\n    lens: {size: [9, 9], centre: [4, 4], focal: [3, 3]}"
    )

    path.write_text(
        FIRST_CAMERA_YAML.replace("zones:", f"{calibration}\nzones:").replace("2]", "3]")
    )

    assert not reloader.reload()
    assert "restart" in reloader.fault.message


def test_inexact_manual_poses_keep_the_count_and_raise_no_fault(tmp_path):
    rng = np.random.default_rng(0)
    cameras = make_random_cameras(rng, [(3, 3), (11, 3)])
    trajectories = generate_trajectories(rng, 10, (14, 6), 40)
    raw_cameras = {}
    for (name, (_, pose)), sign in zip(cameras.items(), (1, -1), strict=True):
        position = np.add(pose.position, sign * np.array([0.1, 0.2, 0.1])).tolist()
        raw_pose = {"position": position, "yaw": pose.yaw + 3, "manual": True}
        raw_cameras[name] = {"source": name, "pose": raw_pose}
    stage = FusionStage(parse_room_config({"cameras": raw_cameras}, tmp_path))

    frame_sets = observe_trajectories(rng, cameras, trajectories, 5.5)
    occupancies = count_frame_sets(stage, frame_sets, cameras)

    assert {item.status for item in occupancies} == {Status.OK}
    assert np.mean([abs(item.count - 10) for item in occupancies]) < 0.3


def format_box_arguments(**demo_names):
    files = [f"{name}={DEMO_DIRECTORY}/truth/{demo}.json" for name, demo in demo_names.items()]
    return [*files, "--fps", DEMO_FPS, "--seconds", 30, "--height", 2.92]


def locate_people(room, boxes):
    result = MultiCameraFusion(room).update(0.0, {"west": CameraObservation(0.0, boxes)})
    return np.array([person.position for person in result.people])


def test_floor_shapes_stay_on_their_people_after_calibrate(path):
    frames = read_box_file(DEMO_DIRECTORY / "truth/camera_1.json")
    boxes = frames[0].boxes
    positions = locate_people(load_room_config(path), boxes)
    desks = "".join(f"  d{i}: {{floor: {point}}}\n" for i, point in enumerate(positions.tolist()))
    path.write_text(FIRST_CAMERA_YAML + desks)

    output = run_cli("calibrate", path, *format_box_arguments(west="camera_1"))

    room = load_room_config(path)
    desk_points = np.array([desk.floor[0] for desk in room.desks.values()])[1:]
    errors = np.linalg.norm(desk_points - locate_people(room, boxes), axis=1)
    unmoved_errors = np.linalg.norm(positions - locate_people(room, boxes), axis=1)
    assert np.median(errors) < np.median(unmoved_errors) / 2
    assert "moved with west" in output


def test_calibrate_names_placement_and_keeps_a_manual_pose(path, tmp_path):
    content = json.loads((DEMO_DIRECTORY / "truth/camera_3.json").read_text())
    (empty_path := tmp_path / "far.json").write_text(json.dumps(content | {"annotations": []}))
    arguments = [path, *format_box_arguments(west="camera_1", east="camera_2"), f"far={empty_path}"]
    assert "use Place cameras on its dashboard" in run_cli("calibrate", *arguments, fails=True)
    far_camera = "  far:\n    source: far.mp4\n    pose: {position: [40, 0, 3], manual: true}\n"
    west_pose = "    pose: {position: [5, 6, 3], yaw: 20, manual: true}\n"
    path.write_text(FIRST_CAMERA_YAML.replace("zones:", f"{west_pose}{far_camera}zones:"))

    output = run_cli("calibrate", *arguments)

    room = load_room_config(path)
    assert far_camera in path.read_text()
    assert "left unchanged: far." in output
    assert list(room.measured_poses) == ["west", "east"]
    assert room.poses["west"].position == pytest.approx((5, 6, 2.92), abs=0.01)
