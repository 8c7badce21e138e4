"""A camera whose boxes come from another detector's topic."""

import math
import time

import pytest
from rclpy.qos import qos_profile_sensor_data
from support.common import make_boxes, run_cli
from support.ros import LATCHED_HISTORY
from support.ros_rooms import NODE_TYPES, save_test_room, wait_for_status
from vision_msgs.msg import Detection2DArray

from fisheye_perception.faults import FaultCode
from fisheye_perception.msg import Occupancy, RotatedBoxArray
from fisheye_perception.ros import conversions
from fisheye_perception.ros.launch.plan import plan_room

CAMERA = {
    "detections": {"topic": "/yolo/detections", "image_size": [1024, 1024]},
    "exclude": {"poster": [[0, 0], [0.2, 0], [0.2, 1], [0, 1]]},
}


def make_message(message_type):
    """Return two people, one on the poster, and in a Detection2DArray also a chair."""
    header = conversions.make_header(time.time(), "camera")
    boxes = make_boxes([[x, 512, 120, 70, 0] for x in (100, 300, 700, 900)], 0.35)
    if message_type is RotatedBoxArray:
        return conversions.boxes_to_message(header, boxes[:3])
    message = conversions.tracks_to_detections_2d(conversions.boxes_to_message(header, boxes))
    message.detections[3].results[0].hypothesis.class_id = "chair"
    return message


@pytest.mark.parametrize(
    ("is_composed", "message_type", "executables"),
    [(False, Detection2DArray, ["tracker", "fusion"]), (True, RotatedBoxArray, ["pipeline"])],
)
def test_room_counts_people_and_is_unknown_when_the_topic_is_silent(
    ros, steady_clock, tmp_path, is_composed, message_type, executables
):
    specs = plan_room(save_test_room(tmp_path, {"a": CAMERA}), is_composed=is_composed)
    assert [spec.executable for spec in specs] == executables
    occupancy = ros.subscribe(Occupancy, "/room/occupancy", LATCHED_HISTORY)
    detections = ros.subscribe(RotatedBoxArray, "/room/a/detections")
    for spec in specs:
        ros.add_node(NODE_TYPES[spec.executable], spec.namespace, **spec.parameters)
    publisher = ros.node.create_publisher(message_type, "/yolo/detections", qos_profile_sensor_data)
    timer = ros.node.create_timer(0.1, lambda: publisher.publish(make_message(message_type)))

    ros.wait_until(lambda: detections and occupancy and occupancy[-1].count == 2, "two people")
    assert [box.center_x for box in detections[0].boxes] == [300, 700]
    assert detections[0].header.frame_id == "camera"

    timer.cancel()
    ros.node.create_timer(0.1, lambda: setattr(steady_clock, "now", steady_clock.now + 10))

    wait_for_status(ros, occupancy, Occupancy.UNKNOWN)
    ros.wait_for_fault(FaultCode.INPUT_TIMEOUT, "a")
    assert 0 not in [message.count for message in occupancy]


def test_detection_2d_conversion_inverts_the_published_form():
    boxes = make_boxes([[300, 200, 60, 120, 30]], 0.7)
    tracks = conversions.boxes_to_message(conversions.make_header(1, "camera"), boxes)
    message = conversions.tracks_to_detections_2d(tracks)

    converted, class_ids = conversions.boxes_from_detections_2d(message)

    assert message.detections[0].bbox.center.theta == pytest.approx(-math.pi / 6)
    assert converted.xywha == pytest.approx(boxes.xywha)
    assert (converted.scores.tolist(), class_ids) == ([0.7], ["person"])


@pytest.mark.parametrize("command", ["calibrate", "record", "count"])
def test_command_that_needs_images_names_the_camera(tmp_path, command):
    options = {"record": ["-o", tmp_path / "bag"], "calibrate": ["--height", 3]}.get(command, [])

    error = run_cli(command, save_test_room(tmp_path, {"a": CAMERA}), *options, fails=True)

    assert "cameras.a.detections" in error
