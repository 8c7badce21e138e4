"""Rooms whose nodes run in the test's process, and fake inputs for them."""

import itertools
import time
from functools import cache

import numpy as np
from sensor_msgs.msg import CompressedImage
from support.common import make_boxes, read_demo_config, read_demo_images, save_room
from support.ros import LATCHED_HISTORY

from fisheye_perception.io.image_codec import encode_jpeg
from fisheye_perception.msg import Activity, RotatedBoxArray
from fisheye_perception.ros.conversions import boxes_to_message, jpeg_to_message, make_header
from fisheye_perception.ros.launch.plan import plan_room
from fisheye_perception.ros.nodes.camera_driver import CameraDriverNode
from fisheye_perception.ros.nodes.detector import DetectorNode
from fisheye_perception.ros.nodes.fusion import FusionNode
from fisheye_perception.ros.nodes.pipeline import PipelineNode
from fisheye_perception.ros.nodes.tracker import TrackerNode

NODE_TYPES = {
    "camera_driver": CameraDriverNode,
    "detector": DetectorNode,
    "tracker": TrackerNode,
    "fusion": FusionNode,
    "pipeline": PipelineNode,
}
INITIAL_PERSON_COUNT = 8  # in the demo's first three seconds
DOOR_LINE = {"door": {"picture": [[0.5, 0.1], [0.5, 0.45]]}}


def save_test_room(directory, cameras=None, **overrides):
    """Save /room, without outputs. By default its camera `a` has the topic /camera."""
    cameras = cameras or {"a": {"topic": "/camera"}}
    return save_room(directory, {"cameras": cameras, "dashboard": False, **overrides})


def get_demo_camera(camera_name="camera_1", topic=None):
    """Return the raw config of a demo camera, which plays its video unless it has a `topic`."""
    camera = read_demo_config()["cameras"][camera_name]
    return camera | {"source": None, "topic": topic} if topic else camera


def start_room(ros, config_path, is_composed=False, **parameters):
    """Add the nodes that a launch would start, and return them by their full names."""
    nodes = []
    for spec in plan_room(config_path, is_composed=is_composed):
        values = (
            spec.parameters | {"start_time": float(round(time.time())), "threads": 1} | parameters
        )
        nodes.append(ros.add_node(NODE_TYPES[spec.executable], spec.namespace, **values))
    return {node.get_fully_qualified_name(): node for node in nodes}


def wait_for_status(ros, messages, status):
    """Return the latest Occupancy message, once it has `status`."""
    ros.wait_until(lambda: messages and messages[-1].status == status, f"the status {status}")
    return messages[-1]


@cache
def get_initial_demo_images(camera_name="camera_1"):
    """Return frames with `INITIAL_PERSON_COUNT` people, forward and then backward."""
    images = read_demo_images(camera_name, 8)
    return images + images[-2:0:-1]


class FakeCameraDriver:
    """Publishes `messages` in a cycle while the harness spins. An empty list is an outage."""

    def __init__(self, ros, topic="/camera", images=None, message_type=CompressedImage, qos=1):
        self.messages = []
        self.set_images(get_initial_demo_images() if images is None else images)
        self.publisher = ros.node.create_publisher(message_type, topic, qos)
        self._indices = itertools.count()
        ros.node.create_timer(0.25, self._publish)

    def set_images(self, images):
        self.messages = [jpeg_to_message(make_header(0, ""), encode_jpeg(i)) for i in images]

    def _publish(self):
        if self.messages:
            message = self.messages[next(self._indices) % len(self.messages)]
            message.header = make_header(time.time(), "camera")
            self.publisher.publish(message)


class FakeDetector:
    """Publishes one person on /room/a/detections, who crosses `DOOR_LINE` on request."""

    def __init__(self, ros):
        self._ros = ros
        self._x = self._target_x = 420
        self.activity = ros.subscribe(Activity, "/room/activity", LATCHED_HISTORY)
        self._publisher = ros.node.create_publisher(RotatedBoxArray, "/room/a/detections", 10)
        self.timer = ros.node.create_timer(0.1, self._publish)

    def get_crossing_count(self):
        return sum(line.total_in + line.total_out for line in self.activity[-1].lines)

    def wait_until_counted(self):
        start = len(self.activity)
        self._ros.wait_until(
            lambda: [message.occupancy.count for message in self.activity[start:][-5:]] == [1] * 5,
            "five counts of one person",
        )

    def cross_line(self):
        self.wait_until_counted()
        initial_count = self.get_crossing_count()
        self._target_x = 1024 - self._target_x
        self._ros.wait_until(
            lambda: self._x == self._target_x and self.get_crossing_count() > initial_count,
            "a crossing",
        )

    def _publish(self):
        self._x += np.clip(self._target_x - self._x, -10, 10)
        boxes = make_boxes([[self._x, 300, 70, 120, 0]], 0.9)
        self._publisher.publish(boxes_to_message(make_header(time.time(), "a"), boxes))
