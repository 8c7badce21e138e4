"""Lenses from CameraInfo and poses from TF, up to the people's positions."""

from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from support import robots
from support.bags import START_TIME
from support.common import parse_csv, read_demo_config, read_demo_labels, run_cli, save_room
from support.frames import TwoPeopleBackend, make_frame

from fisheye_perception.bags.messages import BOX_ARRAY_TYPE, serialize_boxes
from fisheye_perception.bags.writer import BagWriter
from fisheye_perception.config.loader import parse_room_config
from fisheye_perception.detection.backends.base import LoadedModel
from fisheye_perception.errors import InputError
from fisheye_perception.faults import FaultCode
from fisheye_perception.geometry.lens import Lens
from fisheye_perception.geometry.pose import Pose
from fisheye_perception.io.lens_import import lens_from_camera_info
from fisheye_perception.io.robot_calibration import get_camera_info_topic
from fisheye_perception.pipeline.fusion_stage import FusionStage
from fisheye_perception.pipeline.pipeline import Pipeline
from fisheye_perception.types import CameraObservation, Status

DEMO = parse_room_config(read_demo_config() | {"zones": {}, "lines": {}}, Path())
BOXES = {name: read_demo_labels(name)[0].boxes for name in DEMO.cameras}
LENS = Lens((1280, 960), (650.5, 470.5), (300, 302), (-0.01, 0.002, 0, 0))
RAYS = np.array([[0.3, -0.2, 1], [-1, 0.5, 0.6], [0.1, 0.9, 0.4]])
CODES = FaultCode


class Robot:
    """Sends the demo's first labels to a fusion stage, in frames named NAME_optical."""

    def __init__(self, room=None, **overrides):
        raw_config = robots.make_robot_config(DEMO.cameras, **overrides)
        self.room = room or parse_room_config(raw_config, Path())
        self.stage = FusionStage(self.room)
        self.now = 100.0

    def send_transform(self, parent, child, matrix, is_static=True):
        message = robots.make_tf_message(parent, child, matrix, self.now)
        self.stage.calibration.transforms.update(message, is_static=is_static)

    def send_calibration(self, names=DEMO.cameras):
        self.send_transform("map", "floor", robots.FLOOR_IN_MAP)
        for name in names:
            camera = DEMO.cameras[name]
            self.stage.calibration.update_camera_info(name, robots.make_camera_info(camera.lens))
            self.send_transform("floor", f"{name}_optical", robots.get_pose_matrix(camera.pose))
        return self

    def count(self, period_count=8):
        results = []
        for _ in range(period_count):
            self.now += 0.5
            for name in self.room.cameras:
                header = robots.make_header(self.now, f"{name}_optical")
                tracks = CameraObservation(self.now, BOXES[name], header=header)
                results += self.stage.update(name, tracks, self.now)
        return results[-1] if results else None

    def get_faults(self):
        faults = self.stage.get_faults(self.now)
        return {(f.code, f.camera): f.message for f in faults if f.code is not CODES.CAMERA_MISSING}


def get_positions(result):
    return np.array([person.position for person in result.fusion.people])


def assert_same_points(actual, expected, tolerance=0.02):
    assert len(actual) == len(expected) > 0
    assert np.linalg.norm(actual[:, None] - expected, axis=2).min(0).max() < tolerance


@pytest.mark.parametrize(
    "topic", ["/robot/top/image_raw", "/robot/top/image_raw/compressed", "/robot/top/boxes"]
)
def test_camera_info_is_sibling_of_base_topic(topic):
    assert get_camera_info_topic(topic) == "/robot/top/camera_info"


def test_camera_info_gives_lens_after_roi_and_binning():
    roi = robots.make_roi(160, 20, 960, 920)
    lens = lens_from_camera_info(robots.make_camera_info(LENS, roi=roi, binning_x=2, binning_y=4))
    assert lens.size == (480, 230)
    assert lens.project(RAYS) == pytest.approx((LENS.project(RAYS) - [160, 20]) / [2, 4])


def test_camera_info_of_unified_model_projects_as_kalibr_does():
    info = robots.make_camera_info(LENS, distortion_model="omni", d=np.array([0.8]))
    depths = RAYS[:, 2:] + 0.8 * np.linalg.norm(RAYS, axis=1, keepdims=True)
    expected = RAYS[:, :2] / depths * LENS.focal + LENS.center
    assert lens_from_camera_info(info).project(RAYS) == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"k": np.zeros(9), "distortion_model": ""}, "has not been calibrated"),
        ({"distortion_model": "plumb_bob"}, "'plumb_bob'; expected one of equidistant"),
        ({"d": np.array([np.nan, 0, 0, 0])}, "D: must contain only finite"),
        ({"d": np.full(5, 0.01)}, "D has 5 values; expected 4"),
        ({"width": 0, "height": 0}, "width and height are 0"),
        ({"roi": robots.make_roi(1000, 0, 640, 480)}, "roi exceeds"),
        ({"binning_x": 4000}, "binning of 4000"),
    ],
)
def test_unusable_camera_info_is_rejected_with_cause(overrides, cause):
    with pytest.raises(InputError, match=cause):
        lens_from_camera_info(robots.make_camera_info(LENS, **overrides))


def test_people_come_out_in_map_as_with_room_file_calibration():
    corners = robots.to_map([[-20, -20], [20, -20], [20, 20], [-20, 20]]).tolist()
    result = Robot(zones={"all": {"floor": corners}}).send_calibration().count()
    assert result.occupancy.status == Status.OK
    assert result.occupancy.zones[0].count == result.occupancy.count
    assert_same_points(get_positions(result), robots.to_map(get_positions(Robot(DEMO).count())))


def test_missing_calibration_gives_named_faults_and_no_count():
    robot = Robot()
    assert robot.count() is None
    codes = CODES.CAMERA_INFO_MISSING, CODES.TRANSFORM_MISSING
    faults = robot.get_faults()
    assert set(faults) == {(code, name) for code in codes for name in DEMO.cameras}
    assert "from `map` to `camera_1_optical`" in faults[CODES.TRANSFORM_MISSING, "camera_1"]


def test_camera_is_left_out_until_its_calibration_arrives():
    robot = Robot().send_calibration(["camera_2", "camera_3"])
    occupancy = robot.count().occupancy
    assert (occupancy.status, occupancy.live_cameras) == (Status.DEGRADED, ("camera_2", "camera_3"))
    assert robot.send_calibration().count().occupancy.status == Status.OK
    assert robot.get_faults() == {}


@pytest.mark.parametrize(
    ("pose", "cause"),
    [(Pose((0, 0, 0.3)), "is 0.3 m above `map`"), (Pose((0, 0, 3), pitch=90), "an optical frame")],
)
def test_implausible_transform_is_a_fault(pose, cause):
    robot = Robot().send_calibration()
    robot.send_transform("floor", "camera_1_optical", robots.get_pose_matrix(pose))
    assert "camera_1" not in robot.count().occupancy.live_cameras
    assert cause in robot.get_faults()[CODES.TRANSFORM_INVALID, "camera_1"]


def test_dynamic_transform_times_out():
    robot = Robot().send_calibration()
    robot.send_transform("map", "floor", robots.FLOOR_IN_MAP, is_static=False)
    assert robot.count(10).occupancy.status == Status.OK
    robot.count(1)
    assert "publisher has stopped" in robot.get_faults()[CODES.TRANSFORM_MISSING, "camera_1"]


@pytest.mark.parametrize("meters", [0.2, 30])
def test_changed_transform_is_followed(meters):
    robot = Robot().send_calibration()
    before = get_positions(robot.count())
    matrix = robots.FLOOR_IN_MAP.copy()
    matrix[0, 3] += meters
    robot.send_transform("map", "floor", matrix)
    assert robot.count(1).occupancy.count == len(before)
    assert_same_points(get_positions(robot.count()), before + np.array([meters, 0]), 0.05)


def test_edit_of_room_keeps_calibration_of_silent_cameras():
    robot = Robot().send_calibration()
    count = robot.count().occupancy.count
    robot.stage.apply_config(robot.room.model_copy(update={"capacity": 50}), robot.now)
    occupancy = robot.count(1).occupancy
    assert (occupancy.status, occupancy.count, occupancy.capacity) == (Status.OK, count, 50)


def test_single_camera_without_frame_id_ignores_camera_info_and_tf():
    room = parse_room_config({"cameras": {"camera_1": {"topic": "/image"}}}, Path())
    expected = get_positions(Robot(room).count())
    assert_same_points(get_positions(Robot(room).send_calibration().count()), expected, 1e-9)


def test_single_camera_with_pose_counts_without_camera_info():
    camera = {"topic": "/image", "pose": {"position": [0, 0, 3]}}
    robot = Robot(parse_room_config({"cameras": {"camera_1": camera}}, Path()))
    assert robot.count().occupancy.status == Status.OK


def test_frame_id_rejects_source_without_calibration():
    with pytest.raises(InputError, match=r"cameras\.a\.pose: is required"):
        parse_room_config({"frame_id": "map", "cameras": {"a": {"source": "a.mp4"}}}, Path())


def test_detector_takes_lens_from_camera_info():
    class LensRecordingBackend(TwoPeopleBackend):
        def update(self, timestamp, pyramid):
            lenses.append(self._lens)
            return super().update(timestamp, pyramid)

    lenses = []
    room = parse_room_config(robots.make_robot_config(["a"]), Path())
    pipeline = Pipeline(room, model=LoadedModel(LensRecordingBackend))
    lens = Lens((256, 256), (128, 128), (80, 80), (0, 0, 0, 0))
    pipeline.update([("a", make_frame(1))])

    pipeline.fusion_stage.calibration.update_camera_info("a", robots.make_camera_info(lens))
    pipeline.update([("a", make_frame(2))])

    assert lenses[0] is None
    assert lenses[1].focal == pytest.approx(lens.focal)


def write_robot_bag(path, has_calibration, namespace=""):
    camera = DEMO.cameras["camera_1"]
    matrix = robots.FLOOR_IN_MAP @ robots.get_pose_matrix(camera.pose)
    calibration = {
        "/tf_static": robots.make_tf_message("map", "top", matrix),
        "/camera_1/camera_info": robots.make_camera_info(camera.lens),
    }
    with closing(BagWriter(path, "mcap")) as bag:
        for topic, message in calibration.items() if has_calibration else ():
            bag.write(namespace + topic, message.__msgtype__, robots.serialize(message), 0)
        for index in range(8):
            data = serialize_boxes(START_TIME + index / 2, "top", BOXES["camera_1"])
            bag.write(f"{namespace}/room/camera_1/detections", BOX_ARRAY_TYPE, data, 0)
    return path


@pytest.mark.parametrize(
    ("namespace", "camera"),
    [
        ("", {"topic": "/camera_1/image_raw"}),
        ("/east", {"topic": "camera_1/image_raw"}),
        ("/east", {"detections": {"topic": "boxes", "camera_info": "camera_1/camera_info"}}),
    ],
)
def test_bag_is_counted_in_map(tmp_path, namespace, camera):
    corners = robots.to_map([[-20, -20], [20, -20], [20, 20], [-20, 20]]).tolist()
    raw_config = robots.make_robot_config(["camera_1"], zones={"far": {"floor": corners}})
    raw_config["cameras"]["camera_1"] = camera
    bag = write_robot_bag(tmp_path / "bag", has_calibration=True, namespace=namespace)
    *_, row = parse_csv(run_cli("count", save_room(tmp_path, raw_config), "--bag", bag))
    assert next(value for key, value in row.items() if "far" in key) == row["count"] != "0"


def test_bag_without_calibration_names_missing_topics(tmp_path):
    room_path = save_room(tmp_path, robots.make_robot_config(["camera_1"]))
    bag = write_robot_bag(tmp_path / "bag", has_calibration=False)
    error = run_cli("count", room_path, "--bag", bag, fails=True)
    assert "/camera_1/camera_info for the `lens` of camera_1" in error
    assert "/tf_static for the `pose` of camera_1" in error
