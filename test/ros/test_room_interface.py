"""A room's topics, services and parameters, from separate nodes and from the pipeline node."""

import itertools
import math
import re
import time

import cv2
import numpy as np
import pytest
import yaml
from geometry_msgs.msg import PoseArray
from rcl_interfaces.srv import SetParameters
from rclpy.parameter import Parameter
from rclpy.qos import ReliabilityPolicy
from rosgraph_msgs.msg import Clock
from sensor_msgs.msg import CameraInfo, CompressedImage, Image
from std_msgs.msg import UInt32
from std_srvs.srv import SetBool, Trigger
from support.common import ROOT_DIRECTORY, make_still_camera_config, read_demo_config
from support.ros import LATCHED_HISTORY, get_timestamp
from support.ros_rooms import (
    FakeCameraDriver,
    get_demo_camera,
    get_initial_demo_images,
    save_test_room,
    start_room,
    wait_for_status,
)
from tf2_msgs.msg import TFMessage
from vision_msgs.msg import Detection2DArray, Detection3DArray
from visualization_msgs.msg import MarkerArray

from fisheye_perception.bags.messages import boxes_from_message
from fisheye_perception.faults import FaultCode
from fisheye_perception.io.image_codec import decode_image_message, to_image
from fisheye_perception.msg import Activity, Occupancy, PersonArray, RotatedBoxArray
from fisheye_perception.ros.conversions import make_header

ENTIRE_FLOOR = [[-20, -20], [30, -20], [30, 30], [-20, 30]]
STANDARD_PARAMETERS = re.compile("use_sim_time|start_type_description_service|qos_overrides")
INTERNAL_SUBSCRIPTION = re.compile(r"qos_overrides\./room/.*\.subscription\.")


class Room:
    def __init__(self, ros, directory, is_composed):
        self._ros = ros
        self._directory = directory
        self._is_composed = is_composed
        # It repeats one image exactly, so the results do not depend on which frames are dropped.
        self._default_camera = make_still_camera_config(directory)
        self.occupancy = ros.subscribe(Occupancy, "/room/occupancy", LATCHED_HISTORY)
        self.activity = ros.subscribe(Activity, "/room/activity", LATCHED_HISTORY)

    def save(self, cameras=None, **overrides):
        return save_test_room(self._directory, cameras or {"a": self._default_camera}, **overrides)

    def start(self, parameters=None, **overrides):
        config = self.save(**overrides)
        self.nodes = start_room(self._ros, config, self._is_composed, **parameters or {})

    def receive(self, message_types, count=2):
        """Return `count` or more messages of each topic."""
        lists = [self._ros.subscribe(t, f"/room/{topic}") for topic, t in message_types.items()]
        self._ros.wait_until(lambda: min(map(len, lists)) >= count, f"{list(message_types)}")
        return lists

    def set_parameter(self, separate_node, name, value):
        node = "pipeline" if self._is_composed else separate_node
        parameters = [Parameter(name, value=value).to_parameter_msg()]
        service = f"/room/{node}/set_parameters"
        response = self._ros.call_service(SetParameters, service, parameters=parameters)
        return response.results[0].successful


@pytest.fixture(params=[False, True], ids=["separate", "composed"])
def room(request, ros, steady_clock, tmp_path):
    return Room(ros, tmp_path, request.param)


def list_interface(nodes):
    """Return the names of the topics, services and parameters."""
    topics = {publisher.topic_name for node in nodes for publisher in node.publishers}
    services = {service.srv_name for node in nodes for service in node.services}
    parameters = {name for node in nodes for name in node.get_parameters_by_prefix("")}
    return (
        topics - {"/parameter_events"},
        {name for name in services if name.startswith("/")},
        {name for name in parameters if not INTERNAL_SUBSCRIPTION.match(name)},
    )


def project_to_image(point, transform, info):
    """Project with the published transform and lens, using only OpenCV."""
    rotation, origin = transform.rotation, transform.translation
    axis = np.array([rotation.x, rotation.y, rotation.z])
    matrix = cv2.Rodrigues(axis / np.linalg.norm(axis) * 2 * math.acos(rotation.w))[0]
    local = matrix.T @ [point.x - origin.x, point.y - origin.y, point.z - origin.z]
    lens = np.reshape(info.k, (3, 3)), np.array(info.d)
    return cv2.fisheye.projectPoints(local[None, None], np.zeros(3), np.zeros(3), *lens)[0].ravel()


def test_pipeline_node_has_the_interface_of_the_separate_nodes(ros, tmp_path):
    cameras = {"a": get_demo_camera(), "b": get_demo_camera("camera_2", "/camera")}
    config = save_test_room(tmp_path, cameras, vision_msgs=True, history=False)

    separate, composed = (list_interface(start_room(ros, config, c).values()) for c in (0, 1))

    assert composed == (separate[0], separate[1], separate[2] - {"camera"})
    correction_services = {"/room/a/edit_corrections", "/room/b/edit_corrections"}
    assert separate[1] == {"/room/pause", "/room/reset", *correction_services}


def test_rviz_config_shows_topics_of_the_demo(ros, tmp_path):
    name = read_demo_config()["name"]
    topics, *_ = list_interface(start_room(ros, save_test_room(tmp_path, name=name)).values())
    rviz = yaml.safe_load((ROOT_DIRECTORY / "config/classroom.rviz").read_text())
    manager = rviz["Visualization Manager"]

    displayed = {display["Topic"]["Value"] for display in manager["Displays"] if "Topic" in display}

    assert manager["Global Options"]["Fixed Frame"] == name
    assert set() < displayed <= topics


def test_camera_topics_carry_images_lens_and_boxes(ros, room):
    room.start()
    message_types = {
        "a/image_raw/compressed": CompressedImage,
        "a/image_raw": Image,
        "a/debug/compressed": CompressedImage,
        "a/camera_info": CameraInfo,
        "a/detections": RotatedBoxArray,
        "a/tracks": RotatedBoxArray,
    }

    *images, info, detections, tracks = (messages[-1] for messages in room.receive(message_types))

    assert {to_image(decode_image_message(image)).shape for image in images} == {(1024, 1024, 3)}
    lens = get_demo_camera()["lens"]
    assert (info.k[0], info.k[2] + 0.5) == (lens["focal"][0], lens["centre"][0])
    assert {m.header.frame_id for m in (*images, info, detections, tracks)} == {"room_a_optical"}
    assert get_timestamp(detections) % 0.5 == 0
    assert {box.track_id for box in detections.boxes} == {-1}
    assert min(box.track_id for box in tracks.boxes) > 0
    assert ros.wait_until(lambda: set(ros.statuses) == set(room.nodes) and not ros.get_faults())


def test_standard_messages_agree_with_people_and_the_camera_frame(ros, room):
    transforms = ros.subscribe(TFMessage, "/tf_static", LATCHED_HISTORY)
    room.start(vision_msgs=True)
    message_types = {
        "a/detections_2d": Detection2DArray,
        "detections_3d": Detection3DArray,
        "poses": PoseArray,
        "people": PersonArray,
        "a/camera_info": CameraInfo,
    }
    markers = ros.subscribe(MarkerArray, "/room/markers")

    lists = room.receive(message_types, 3)

    def get_common_timestamps():
        return set.intersection(*({*map(get_timestamp, messages)} for messages in lists))

    timestamp = max(ros.wait_until(lambda: transforms and markers and get_common_timestamps()))
    tracks, detections, poses, people, info = (
        next(m for m in messages if get_timestamp(m) == timestamp) for messages in lists
    )
    (camera,) = transforms[0].transforms
    assert (camera.header.frame_id, camera.child_frame_id) == ("room", tracks.header.frame_id)
    assert len(poses.poses) == len(people.people) > 5
    assert [d.id for d in detections.detections] == [str(person.id) for person in people.people]
    centers = [(d.bbox.center.position.x, d.bbox.center.position.y) for d in tracks.detections]
    for detection in detections.detections:
        pixel = project_to_image(detection.bbox.center.position, camera.transform, info)
        assert np.linalg.norm(centers - pixel, axis=1).min() < 40
    assert ros.wait_until(lambda: {"people", "ids"} <= {m.ns for m in markers[-1].markers})


def test_parameters_are_described_and_reject_invalid_values(room):
    room.start()

    for node in room.nodes.values():
        names = itertools.filterfalse(STANDARD_PARAMETERS.match, node.get_parameters_by_prefix(""))
        assert all(node.describe_parameter(name).description for name in names)
    assert not room.set_parameter("fusion", "capacity", -1)
    assert not room.set_parameter("fusion", "config", "other.yaml")
    for value in (1.5, "high", math.nan):
        assert not room.set_parameter("a/detector", "min_score", value)


def test_min_score_parameter_filters_detections(ros, room):
    room.start()
    (detections,) = room.receive({"a/detections": RotatedBoxArray}, 1)
    assert detections[0].boxes

    assert room.set_parameter("a/detector", "min_score", 0.999)

    assert ros.wait_until(lambda: not detections[-1].boxes, "no detections")


def test_capacity_parameter_survives_an_edit_until_the_file_sets_one(ros, room):
    room.start()
    zones = {"<b>": {"floor": ENTIRE_FLOOR}}

    assert room.set_parameter("fusion", "capacity", 2)
    room.save(zones=zones)

    ros.wait_until(lambda: room.activity and room.activity[-1].zones, "the new zone")
    ros.wait_for_fault(FaultCode.OVER_CAPACITY)
    ros.wait_until(lambda: room.activity[-1].zones[0].count == room.activity[-1].occupancy.count)
    assert room.activity[-1].capacity == 2
    room.save(zones=zones, capacity=50)
    assert ros.wait_until(lambda: room.activity[-1].capacity == 50, "the file's capacity")


def test_invalid_edit_is_reported_and_counting_continues(ros, room):
    room.start()

    room.save(capacity=-1)

    ros.wait_for_fault(FaultCode.CONFIG_INVALID)
    room.occupancy.clear()
    assert wait_for_status(ros, room.occupancy, Occupancy.OK).count > 0


def test_pause_stops_images_and_counts_until_resumed(ros, room):
    room.start()
    outputs = room.receive({"a/image_raw/compressed": CompressedImage, "count": UInt32}, 1)

    assert ros.call_service(SetBool, "/room/pause", data=True).success

    for name in room.nodes:
        ros.wait_for_fault(FaultCode.PAUSED, node_name=name)
    ros.spin_for(0.1)
    paused_counts = list(map(len, outputs))
    ros.spin_for(1.1)  # two periods
    assert list(map(len, outputs)) == paused_counts
    assert (room.activity[-1].paused, room.activity[-1].occupancy.count) == (True, -1)
    ros.call_service(SetBool, "/room/pause", data=False)
    assert wait_for_status(ros, room.occupancy, Occupancy.OK).count > 0


def test_reset_gives_people_new_ids(ros, room):
    room.start()
    (people,) = room.receive({"people": PersonArray})
    max_id = max(person.id for person in people[-1].people)

    assert ros.call_service(Trigger, "/room/reset").success

    assert ros.wait_until(lambda: min((p.id for p in people[-1].people), default=0) > max_id)


def test_qos_override_changes_a_publisher(ros, room):
    room.start({"qos_overrides./room/count.publisher.reliability": "best_effort"})

    (info,) = ros.wait_until(lambda: ros.node.get_publishers_info_by_topic("/room/count"))

    assert info.qos_profile.reliability == ReliabilityPolicy.BEST_EFFORT


def test_outages_give_degraded_then_unknown_but_never_zero(ros, room, steady_clock):
    demo_names = {"a": "camera_1", "b": "camera_2"}
    room.start(cameras={name: get_demo_camera(demo_names[name], f"/{name}") for name in "ab"})
    a, b = (FakeCameraDriver(ros, f"/{n}", get_initial_demo_images(demo_names[n])) for n in "ab")
    counts = ros.subscribe(UInt32, "/room/count")
    wait_for_status(ros, room.occupancy, Occupancy.OK)

    b.set_images([np.zeros((1024, 1024, 3), np.uint8)])
    ros.wait_until(lambda: room.occupancy[-1].live_cameras == ["a"], "the loss of camera b")
    assert room.occupancy[-1].status == Occupancy.DEGRADED
    ros.wait_for_fault(FaultCode.IMAGE_DARK, "b")
    a.messages = []
    ros.node.create_timer(0.2, lambda: setattr(steady_clock, "now", steady_clock.now + 1))

    assert wait_for_status(ros, room.occupancy, Occupancy.UNKNOWN).count == -1
    assert "/a" in ros.wait_for_fault(FaultCode.INPUT_TIMEOUT, "a").message
    assert min(message.data for message in counts) > 0


def test_paper_fusion_receives_hue_histograms(ros, room, tmp_path):
    demo_names = {"a": "camera_1", "b": "camera_2"}
    cameras = {name: make_still_camera_config(tmp_path, demo_names[name]) for name in "ab"}
    room.start(cameras=cameras, fusion={"method": "paper", "features": "CH+CBD"})

    tracks, people = room.receive({"b/tracks": RotatedBoxArray, "people": PersonArray}, 3)

    assert boxes_from_message(tracks[-1]).features["ch"].sum(1) == pytest.approx(1)
    assert ros.wait_until(lambda: sum(len(p.cameras) == 2 for p in people[-1].people) >= 6)


def test_simulated_time_stamps_results_and_keeps_no_history(ros, room, tmp_path):
    publisher = ros.node.create_publisher(Clock, "/clock", 10)
    offset = time.monotonic() - 1000
    ros.node.create_timer(
        0.1,
        lambda: publisher.publish(Clock(clock=make_header(time.monotonic() - offset, "").stamp)),
    )

    room.start({"use_sim_time": True, "live": False}, recordings_as_live=True)

    ros.wait_until(lambda: sum(m.status == Occupancy.OK for m in room.occupancy) > 2, "counts")
    assert 1000 <= get_timestamp(room.occupancy[-1]) < 1200
    assert not list(tmp_path.glob("*.sqlite*"))
