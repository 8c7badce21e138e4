"""A frame's faults reach the fusion in every arrangement of the nodes."""

import pytest
from sensor_msgs.msg import CompressedImage
from support.frames import TWO_PEOPLE_MODEL
from support.ros import LATCHED_HISTORY
from support.ros_rooms import save_test_room

from fisheye_perception.detection.detector import Detector
from fisheye_perception.faults import FaultCode
from fisheye_perception.io.frame import CameraFaultError
from fisheye_perception.io.image_codec import encode_jpeg
from fisheye_perception.msg import Activity, RotatedBoxArray
from fisheye_perception.pipeline import detection_stage
from fisheye_perception.ros.conversions import jpeg_to_message, make_header
from fisheye_perception.ros.nodes import detector
from fisheye_perception.ros.nodes.base import BaseNode
from fisheye_perception.ros.nodes.fusion import FusionNode
from fisheye_perception.ros.nodes.pipeline import PipelineNode
from fisheye_perception.ros.nodes.tracker import TrackerNode
from fisheye_perception.types import Boxes, Status

SEPARATE_NODES = [detector.DetectorNode, TrackerNode, FusionNode]
START_TIME = 1000.0


@pytest.fixture(autouse=True)
def _turn_lights_off_after_one_frame(monkeypatch):
    def detect(_detector, timestamp, _content, tag):
        if timestamp > START_TIME:
            raise CameraFaultError(FaultCode.IMAGE_DARK, "the room is dark")
        return [(tag, Boxes.from_arrays([], [], (256, 256)))]

    monkeypatch.setattr(Detector, "update", detect)
    for module in (detector, detection_stage):
        monkeypatch.setattr(module, "load_model", lambda *_: TWO_PEOPLE_MODEL)


@pytest.mark.parametrize(
    ("node_types", "host"),
    [(SEPARATE_NODES, "main"), (SEPARATE_NODES, "edge"), ([PipelineNode], "main")],
    ids=["separate", "remote", "composed"],
)
def test_dark_empty_room_is_zero_and_degraded(
    ros, steady_clock, monkeypatch, tmp_path, demo_image, node_types, host
):
    def is_connected():
        publishers = [publisher for node in nodes for publisher in node.publishers]
        counts = {p.topic: p.get_subscription_count() for p in [camera, *publishers]}
        if len(nodes) == 1:
            return counts["/camera"] and counts["/room/a/tracks"]
        # This test is the second subscriber of `tracks`.
        names = ["detections", "faults", *(["relayed_faults"] if host == "edge" else [])]
        has_subscribers = all(counts[f"/room/a/{name}"] for name in names)
        return counts["/camera"] and has_subscribers and counts["/room/a/tracks"] == 2

    def publish_frame(timestamp):
        steady_clock.now = timestamp
        camera.publish(jpeg_to_message(make_header(timestamp, ""), encode_jpeg(demo_image)))

    monkeypatch.setattr(BaseNode, "get_ros_time", lambda _: steady_clock.now)
    config = save_test_room(tmp_path, {"a": {"topic": "/camera", "host": host}}, host="main")
    activity = ros.subscribe(Activity, "/room/activity", LATCHED_HISTORY)
    tracks = ros.subscribe(RotatedBoxArray, "/room/a/tracks")
    camera = ros.node.create_publisher(CompressedImage, "/camera", 1)
    nodes = [ros.add_node(node_type, "/room", config=config) for node_type in node_types]
    ros.wait_until(is_connected)

    publish_frame(START_TIME)
    ros.wait_until(lambda: tracks and activity and activity[-1].occupancy.status == Status.OK)
    publish_frame(START_TIME + 1)
    ros.wait_for_fault(FaultCode.IMAGE_DARK, "a", nodes[-1].get_name())
    publish_frame(START_TIME + 2)
    ros.wait_until(lambda: activity[-1].occupancy.status != Status.OK)

    assert (activity[-1].occupancy.status, activity[-1].occupancy.count) == (Status.DEGRADED, 0)
    assert len(tracks) == 1
