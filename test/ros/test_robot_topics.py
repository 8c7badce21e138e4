"""A room whose camera has only a topic, beside a driver that publishes CameraInfo and TF."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import numpy as np
import pytest
from rclpy.qos import qos_profile_sensor_data
from sensor_msgs.msg import CameraInfo, PointCloud2
from support import robots
from support.bags import read_bag_messages
from support.common import make_boxes, parse_csv, run_cli, save_room, wait_until
from support.ros import LATCHED_HISTORY, TIMEOUT_SECONDS
from support.ros_rooms import (
    NODE_TYPES,
    FakeCameraDriver,
    save_test_room,
    start_room,
    wait_for_status,
)
from tf2_msgs.msg import TFMessage
from vision_msgs.msg import Detection2DArray

from fisheye_perception.cli import record
from fisheye_perception.config.loader import load_room_config
from fisheye_perception.detection.detector import Detector
from fisheye_perception.faults import FaultCode
from fisheye_perception.geometry.pose import Pose
from fisheye_perception.msg import Occupancy, PersonArray
from fisheye_perception.ros import calibration_client, conversions
from fisheye_perception.ros.launch.plan import plan_room
from fisheye_perception.ros.qos import LATCHED


class Robot:
    """The demo's first camera. Its images are in the frame `camera`."""

    def __init__(self, ros, directory, demo_room):
        self._ros = ros
        self.camera = demo_room.cameras["camera_1"]
        raw_config = robots.make_robot_config(["top"], dashboard=False, history=False)
        self.room_path = save_room(directory, raw_config)
        FakeCameraDriver(ros, "/top/image_raw")
        self._get_publisher = cache(
            partial(ros.node.create_publisher, TFMessage, qos_profile=LATCHED)
        )

    def publish_camera_info(self, is_latched=True):
        qos = LATCHED if is_latched else qos_profile_sensor_data
        publisher = self._ros.node.create_publisher(CameraInfo, "/top/camera_info", qos)
        data = robots.serialize(robots.make_camera_info(self.camera.lens))
        publisher.publish(data)
        if not is_latched:
            self._ros.node.create_timer(0.25, lambda: publisher.publish(data))

    def publish_transform(self, x_offset=0, topic="/tf_static"):
        matrix = robots.FLOOR_IN_MAP @ robots.get_pose_matrix(self.camera.pose)
        matrix[0, 3] += x_offset
        data = robots.serialize(robots.make_tf_message("map", "camera", matrix))
        self._get_publisher(topic).publish(data)

    def run_beside(self, function, *arguments, **keywords):
        """Call a blocking function while the driver publishes."""
        with ThreadPoolExecutor() as executor:
            future = executor.submit(function, *arguments, **keywords)
            self._ros.wait_until(future.done)
        return future.result()


@pytest.fixture
def robot(ros, tmp_path, demo_room, monkeypatch):
    monkeypatch.setattr(calibration_client, "DISCOVERY_TIMEOUT_SECONDS", TIMEOUT_SECONDS)
    return Robot(ros, tmp_path, demo_room)


def wait_for_people_near(ros, messages, center):
    def is_near():
        people = messages[-1].people if messages else []
        points = [(person.position.x, person.position.y) for person in people]
        return points and np.linalg.norm(points - center, axis=1).max() < 20

    ros.wait_until(is_near, f"people near {center}")


@pytest.mark.parametrize("is_composed", [False, True])
def test_room_follows_camera_info_and_tf(ros, steady_clock, monkeypatch, robot, is_composed):
    detector_lenses = []
    monkeypatch.setattr(Detector, "set_lens", lambda _, lens: detector_lenses.append(lens))
    occupancies = ros.subscribe(Occupancy, "/room/occupancy", LATCHED_HISTORY)
    people = ros.subscribe(PersonArray, "/room/people")
    transforms = ros.subscribe(TFMessage, "/tf_static", LATCHED_HISTORY)
    start_room(ros, robot.room_path, is_composed)
    assert "/top/camera_info" in ros.wait_for_fault(FaultCode.CAMERA_INFO_MISSING, "top").message
    ros.wait_for_fault(FaultCode.TRANSFORM_MISSING, "top")
    assert {message.count for message in occupancies} <= {-1}

    robot.publish_camera_info(is_latched=is_composed)
    robot.publish_transform()
    assert wait_for_status(ros, occupancies, Occupancy.OK).header.frame_id == "map"
    wait_for_people_near(ros, people, robots.FLOOR_IN_MAP[:2, 3])
    robot.publish_transform(x_offset=100)
    wait_for_people_near(ros, people, robots.FLOOR_IN_MAP[:2, 3] + [100, 0])

    assert people[-1].header.frame_id == "map"
    frames = {item.child_frame_id for message in transforms for item in message.transforms}
    assert frames == {"camera"}
    (lens,) = ros.wait_until(lambda: detector_lenses, "the detector's lens")
    assert lens.focal == pytest.approx(robot.camera.lens.focal)


@pytest.mark.parametrize("is_composed", [False, True])
def test_boxes_under_a_namespace_give_a_cloud_in_map(
    ros, steady_clock, tmp_path, demo_room, is_composed
):
    def publish_boxes():
        header = conversions.make_header(time.time(), "camera")
        boxes = conversions.boxes_to_message(header, make_boxes([[512, 540, 70, 90, 0]], 0.9))
        publisher.publish(conversions.tracks_to_detections_2d(boxes))  # it has no image size

    camera = {"detections": {"topic": "yolo/boxes", "camera_info": "top/camera_info"}}
    config = save_test_room(tmp_path, {"top": camera}, frame_id="map", history=False)
    arguments = ["--ros-args", "-r", "/tf_static:=/east/tf_static"]
    for spec in plan_room(config, is_composed=is_composed, namespace="/east"):
        create_node = partial(NODE_TYPES[spec.executable], cli_args=arguments)
        ros.add_node(create_node, spec.namespace, **spec.parameters)
    clouds = ros.subscribe(PointCloud2, "/east/room/people_cloud")
    publisher = ros.node.create_publisher(Detection2DArray, "/east/yolo/boxes", 10)
    ros.node.create_timer(0.1, publish_boxes)
    fault = ros.wait_for_fault(FaultCode.CAMERA_INFO_MISSING, "top")
    assert ("/east/top/camera_info" in fault.message, clouds) == (True, [])

    info = robots.make_camera_info(demo_room.cameras["camera_1"].lens)
    transform = robots.make_tf_message("map", "camera", robots.get_pose_matrix(Pose((40, -7, 3))))
    for message_type, topic, message in [
        (CameraInfo, "/east/top/camera_info", info),
        (TFMessage, "/east/tf_static", transform),
    ]:
        ros.node.create_publisher(message_type, topic, LATCHED).publish(robots.serialize(message))

    ros.wait_until(lambda: clouds and clouds[-1].width > 1, "a person")
    center = np.frombuffer(clouds[-1].data, "<f4").reshape(-1, 3).mean(0)
    assert clouds[-1].header.frame_id == "map"
    assert center[:2] == pytest.approx([40, -7], abs=0.5)


def test_recording_replays_with_latched_calibration(robot, tmp_path, monkeypatch):
    monkeypatch.setattr(record, "install_stop_handlers", threading.Event)
    robot.publish_camera_info()
    robot.publish_transform()

    def record_bag():
        path = tmp_path / f"bag_{next(numbers)}"
        robot.run_beside(record.record, robot.room_path, output=path, duration=1)
        topics = list(read_bag_messages(path))
        return sorted(topics[:2]) == ["/tf_static", "/top/camera_info"] and path

    numbers = itertools.count()
    path = wait_until(record_bag, TIMEOUT_SECONDS, "a bag that starts with its calibration")
    rows = parse_csv(run_cli("count", robot.room_path, "--bag", path))
    assert "ok" in {row["status"].lower() for row in rows}


@pytest.mark.parametrize("topic", ["/tf_static", "/east/tf_static"])
def test_check_receives_calibration(robot, topic):
    robot.publish_camera_info()
    robot.publish_transform(topic=topic)
    room = load_room_config(robot.room_path).with_namespace("east")
    room, faults = robot.run_beside(calibration_client.receive_calibration, room, ["top"])
    assert faults == []
    expected = robots.to_map(robot.camera.pose.position[:2])[0]
    assert room.poses["top"].position[:2] == pytest.approx(expected, abs=0.001)


def test_calibrate_takes_lens_from_camera_info(robot, tmp_path):
    robot.publish_camera_info()
    path = save_room(tmp_path, {"cameras": {"top": {"topic": "/top/image_raw"}}})
    robot.run_beside(run_cli, "calibrate", path, "--height", 3.2, "--keep-lenses")
    camera = load_room_config(path).cameras["top"]
    assert (camera.lens.focal, camera.pose.position) == (robot.camera.lens.focal, (0, 0, 3.2))
