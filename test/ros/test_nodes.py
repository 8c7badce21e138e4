"""Single nodes, in a plain executor in this process."""

import array
import json
import math
import socket
import time
from dataclasses import replace

import cv2
import pytest
from diagnostic_msgs.msg import DiagnosticStatus
from rcl_interfaces.srv import ListParameters
from rclpy.qos import QoSProfile, ReliabilityPolicy
from sensor_msgs.msg import CompressedImage, Image
from std_msgs.msg import Bool, Empty, String, UInt32
from std_srvs.srv import SetBool
from support.common import make_still_camera_config, save_room
from support.ros import LATCHED_HISTORY, get_timestamp
from support.ros_rooms import (
    INITIAL_PERSON_COUNT,
    NODE_TYPES,
    FakeCameraDriver,
    FakeDetector,
    get_demo_camera,
    get_initial_demo_images,
    save_test_room,
    start_room,
    wait_for_status,
)

from fisheye_perception import msg
from fisheye_perception.errors import InputError
from fisheye_perception.faults import FaultCode
from fisheye_perception.ros.conversions import make_header, occupancy_to_message
from fisheye_perception.ros.nodes import detector
from fisheye_perception.ros.nodes.base import BaseNode
from fisheye_perception.ros.nodes.building import BuildingAggregatorNode
from fisheye_perception.ros.nodes.camera_driver import CameraDriverNode
from fisheye_perception.ros.nodes.detector import DetectorNode, create_shared_detectors
from fisheye_perception.ros.nodes.fusion import FusionNode
from fisheye_perception.ros.nodes.tracker import TrackerNode
from fisheye_perception.types import Occupancy, Status


def get_max_receive_buffer():
    with socket.socket(type=socket.SOCK_DGRAM) as udp:
        udp.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**30)
        return udp.getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF)


@pytest.mark.parametrize(
    ("executable", "name", "code"),
    [
        ("camera_driver", "driver", FaultCode.SOURCE_ERROR),
        ("detector", "detector", FaultCode.INPUT_TIMEOUT),
        ("tracker", "tracker", FaultCode.INPUT_TIMEOUT),
        ("fusion", "fusion", FaultCode.CAMERA_MISSING),
        ("pipeline", "pipeline", FaultCode.CAMERA_MISSING),
    ],
)
def test_node_without_input_publishes_an_error_status(ros, tmp_path, executable, name, code):
    config = save_test_room(tmp_path, {"a": make_still_camera_config(tmp_path)})

    ros.add_node(NODE_TYPES[executable], "/room", config=config, start_time=time.time() + 1000)

    ros.wait_for_fault(code, "a", f"/room/{name}")
    status = ros.statuses[f"/room/{name}"]
    assert (status.level, status.hardware_id) == (DiagnosticStatus.ERROR, "room")
    assert [value.key for value in status.values[:3]] == ["handled", "dropped", "restarts"]


@pytest.mark.parametrize(
    ("node_type", "parameters", "expected"),
    [
        (FusionNode, {"config": ""}, "parameter `config` is empty"),
        (TrackerNode, {"camera": "b"}, r"parameter `camera` is 'b'; the room has \['a'\]"),
        (DetectorNode, {"topic": "/x,/y"}, r"parameter `topic` is \['/x', '/y'\]"),
        (DetectorNode, {"qos_overrides./camera.subscription.reliability": "no"}, "is 'no'"),
    ],
)
def test_invalid_parameter_is_rejected(ros, tmp_path, node_type, parameters, expected):
    with pytest.raises(InputError, match=expected):
        ros.add_node(node_type, **{"config": save_test_room(tmp_path)} | parameters)


def test_fusion_times_out_to_unknown_on_the_real_clock(ros, tmp_path):
    config = save_test_room(tmp_path, rate=10)
    ros.add_node(TrackerNode, config=config)
    ros.add_node(FusionNode, config=config)
    source = FakeDetector(ros)
    source.wait_until_counted()

    source.timer.cancel()

    ros.wait_until(lambda: source.activity[-1].occupancy.status == Status.UNKNOWN, "UNKNOWN")
    assert source.activity[-1].occupancy.count == -1


def test_busy_topic_does_not_starve_services_or_timers(ros):
    node = ros.add_node(lambda **options: BaseNode("busy", **options))
    messages = ros.subscribe(Empty, "/work")
    publisher = node.create_publisher(Empty, "/work", 10)
    node.create_subscription(Empty, "/work", publisher.publish, 10)
    node.create_steady_timer(0.1, lambda: publisher.publish(Empty()))
    ros.wait_until(lambda: len(messages) > 100, "a busy topic")

    response = ros.call_service(ListParameters, "/busy/list_parameters")

    assert "use_sim_time" in response.result.names
    assert ros.wait_until(lambda: ros.statuses.get("/busy")).level == DiagnosticStatus.OK


@pytest.mark.parametrize("reliability", [ReliabilityPolicy.RELIABLE, ReliabilityPolicy.BEST_EFFORT])
@pytest.mark.parametrize("message_type", [Image, CompressedImage])
def test_other_drivers_topic_is_counted(ros, steady_clock, tmp_path, message_type, reliability):
    side = 2048 if reliability == ReliabilityPolicy.RELIABLE else 1024
    if message_type is Image and side == 1024 and get_max_receive_buffer() < 6 * side**2:
        pytest.skip("net.core.rmem_max is too small for raw best-effort images")
    occupancy = ros.subscribe(msg.Occupancy, "/room/occupancy", LATCHED_HISTORY)
    start_room(ros, save_test_room(tmp_path, {"no": {"topic": "/camera"}}))
    qos = QoSProfile(depth=1, reliability=reliability)
    driver = FakeCameraDriver(ros, message_type=message_type, qos=qos)
    if message_type is Image:
        fields = {"width": side, "height": side, "step": 3 * side, "encoding": "rgb8"}
        images = (cv2.resize(image, (side, side))[..., ::-1] for image in get_initial_demo_images())
        driver.messages = [Image(data=array.array("B", i.tobytes()), **fields) for i in images]

    ros.wait_until(
        lambda: sum(abs(message.count - INITIAL_PERSON_COUNT) <= 1 for message in occupancy) >= 3,
        f"three counts within 1 of {INITIAL_PERSON_COUNT}",
    )


def test_detector_names_the_cause_of_a_silent_topic(ros, tmp_path):
    def wait_for_cause(text):
        ros.wait_until(lambda: text in ros.wait_for_fault(FaultCode.INPUT_TIMEOUT).message, text)

    ros.add_node(DetectorNode, config=save_test_room(tmp_path))
    wait_for_cause("/camera has no publisher")
    publisher = ros.node.create_publisher(String, "/camera", 1)
    wait_for_cause("/camera has the type std_msgs/msg/String")
    ros.node.destroy_publisher(publisher)
    ros.node.create_publisher(Image, "/camera", 1)
    wait_for_cause("no messages on /camera")


def test_detector_reports_a_truncated_jpeg_and_recovers(ros, steady_clock, tmp_path):
    detections = ros.subscribe(msg.RotatedBoxArray, "/room/a/detections")
    node = ros.add_node(DetectorNode, config=save_test_room(tmp_path))
    driver = FakeCameraDriver(ros)
    valid_messages = driver.messages
    driver.messages = [CompressedImage(data=valid_messages[0].data[:100])]

    ros.wait_for_fault(FaultCode.INPUT_INVALID, "a")
    assert (detections, node.get_message_counts()[0]) == ([], 0)
    driver.messages = valid_messages

    ros.wait_until(lambda: detections and not ros.get_faults(), "detections")
    assert detections[0].header.frame_id == "camera"


def test_slow_detector_takes_only_the_newest_image(ros, tmp_path):
    detections = ros.subscribe(msg.RotatedBoxArray, "/room/a/detections")
    ros.add_node(DetectorNode, config=save_test_room(tmp_path))
    driver = FakeCameraDriver(ros, qos=100)
    messages, driver.messages = driver.messages[:10], []
    ros.wait_until(driver.publisher.get_subscription_count, "the subscription")

    for second, message in enumerate(messages, 1):  # while the executor is busy with this test
        message.header = make_header(second, "camera")
        driver.publisher.publish(message)
    assert driver.publisher.wait_for_all_acked()

    ros.wait_until(lambda: detections, "detections")
    assert get_timestamp(detections[0]) == 10


def test_detector_sends_delayed_detections_after_hold(ros, steady_clock, tmp_path):
    detections = ros.subscribe(msg.RotatedBoxArray, "/room/a/detections")
    node = ros.add_node(DetectorNode, config=save_test_room(tmp_path, repp_delay=15), hold=3.0)
    driver = FakeCameraDriver(ros)
    ros.wait_until(lambda: node.get_message_counts()[0] >= 2, "two frames")
    driver.messages = []
    assert not detections

    steady_clock.now += 4

    assert ros.wait_until(lambda: len(detections) >= 2, "the delayed detections")


def test_slow_inference_is_not_an_input_timeout(ros, monkeypatch, steady_clock, tmp_path):
    update_stages = detector.update_detection_stages

    def update_stages_slowly(jobs, receive_time):
        steady_clock.now += 10
        return update_stages(jobs, receive_time)

    monkeypatch.setattr(detector, "update_detection_stages", update_stages_slowly)
    node = ros.add_node(DetectorNode, config=save_test_room(tmp_path))
    FakeCameraDriver(ros)

    ros.wait_until(lambda: node.get_message_counts()[0], "a frame")

    assert (node.get_faults(), node.has_failed()) == ([], False)


def test_shared_detector_loads_one_model_and_batches_rooms(ros, monkeypatch, model, tmp_path):
    loaded_rooms = []
    batch_sizes = []
    update_stages = detector.update_detection_stages

    def load_model(room, _):
        loaded_rooms.append(room.name)
        return replace(model, supports_batching=True)

    def record_batch(jobs, receive_time):
        batch_sizes.append(len(jobs))
        return update_stages(jobs, receive_time)

    monkeypatch.setattr(detector, "load_model", load_model)
    monkeypatch.setattr(detector, "update_detection_stages", record_batch)
    parameters = {}
    for name in ("lab", "hall"):
        path = save_room(tmp_path, {"name": name, "cameras": {"a": {"topic": "/camera"}}}, name)
        parameters[f"/{name}/a"] = {"config": str(path)}
    outputs = [ros.subscribe(msg.RotatedBoxArray, f"{name}/detections") for name in parameters]

    ros.add_node(create_shared_detectors, detectors=json.dumps(parameters))
    FakeCameraDriver(ros)

    ros.wait_until(lambda: all(outputs) and 2 in batch_sizes, "a batch of both rooms")
    expected_names = {"/shared_detector", "/lab/a/detector", "/hall/a/detector"}
    ros.wait_until(lambda: set(ros.statuses) == expected_names, "every node's diagnostics")
    assert loaded_rooms == ["lab"]


def test_tracker_drops_invalid_boxes_but_never_reports_an_empty_room(ros, tmp_path):
    valid, invalid = (
        msg.RotatedBox(center_x=x, width=9.0, height=9.0, score=0.9) for x in (5.0, math.nan)
    )
    tracks = ros.subscribe(msg.RotatedBoxArray, "/room/a/tracks")
    publisher = ros.node.create_publisher(msg.RotatedBoxArray, "/room/a/detections", 10)
    ros.add_node(TrackerNode, config=save_test_room(tmp_path))
    message = msg.RotatedBoxArray(boxes=[invalid])
    ros.node.create_timer(0.1, lambda: publisher.publish(message))

    ros.wait_for_fault(FaultCode.INPUT_INVALID, "a")
    message.boxes = [invalid, valid]

    ros.wait_until(lambda: tracks, "tracks")
    assert [(box.track_id, round(box.center_x)) for box in tracks[0].boxes] == [(1, 5)]


def test_fusion_drops_tracks_with_an_invalid_box(ros, tmp_path):
    occupancy = ros.subscribe(msg.Occupancy, "/room/occupancy", LATCHED_HISTORY)
    publisher = ros.node.create_publisher(msg.RotatedBoxArray, "/room/a/tracks", 10)
    ros.add_node(FusionNode, config=save_test_room(tmp_path))

    ros.node.create_timer(
        0.1, lambda: publisher.publish(msg.RotatedBoxArray(boxes=[msg.RotatedBox()]))
    )

    ros.wait_for_fault(FaultCode.INPUT_INVALID, "a")
    assert {message.status for message in occupancy} == {Status.UNKNOWN}


def test_tracker_relays_the_pause_to_a_remote_cameras_driver(ros, tmp_path):
    camera = get_demo_camera() | {"host": "west"}
    config = save_test_room(tmp_path, {"a": camera}, host="east")
    relayed = ros.subscribe(Bool, "/room/a/paused", LATCHED_HISTORY)
    for node_type in (CameraDriverNode, TrackerNode, FusionNode):
        ros.add_node(node_type, config=config)

    ros.call_service(SetBool, "/room/pause", data=True)

    ros.wait_for_fault(FaultCode.PAUSED, node_name="/driver")
    assert ros.wait_until(lambda: relayed and relayed[-1].data, "the relayed pause")


def test_building_total_omits_a_room_that_times_out(ros, steady_clock, tmp_path):
    def publish_counts():
        for publisher, count in inputs.values():
            occupancy = Occupancy(1.0, Status.OK, count)
            publisher.publish(occupancy_to_message(make_header(1, ""), occupancy))

    inputs = {}
    for name, count in (("lab", 3), ("hall", 5)):
        save_room(tmp_path, {"name": name, "cameras": {"a": {"topic": "/camera"}}}, name)
        publisher = ros.node.create_publisher(msg.Activity, f"/{name}/activity", LATCHED_HISTORY)
        inputs[name] = publisher, count
    ros.node.create_timer(0.1, publish_counts)
    totals = ros.subscribe(msg.BuildingOccupancy, "/building/occupancy", LATCHED_HISTORY)
    counts = ros.subscribe(UInt32, "/building/count")
    config = save_room(
        tmp_path, {"rooms": ["lab.yaml", "hall.yaml"], "dashboard": False}, "building"
    )
    node = ros.add_node(BuildingAggregatorNode, config=config)
    assert wait_for_status(ros, totals, Status.OK).count == 8

    del inputs["hall"]
    ros.node.create_timer(0.2, lambda: setattr(steady_clock, "now", steady_clock.now + 1))

    ros.wait_until(lambda: totals[-1].missing_rooms == ["hall"], "a missing room")
    assert (totals[-1].status, totals[-1].count) == (Status.DEGRADED, 3)
    ros.wait_for_fault(FaultCode.ROOM_MISSING, node_name="/totals")
    ros.remove_node(node)
    assert wait_for_status(ros, totals, Status.UNKNOWN).count == -1
    assert min(message.data for message in counts) > 0
