"""Each node's section of docs/reference/ros.md, against nodes that use every optional feature."""

import re
from functools import partial

import pytest
from rclpy.parameter import Parameter
from rosbags.rosbag2 import StoragePlugin
from sensor_msgs.msg import Image
from support.bags import write_demo_bag
from support.common import ROOT_DIRECTORY, save_room
from support.ros_rooms import NODE_TYPES, get_demo_camera, save_test_room
from support.servers import find_free_port

from fisheye_perception.integrations.worker import OutputWorker
from fisheye_perception.msg import RotatedBoxArray
from fisheye_perception.ros import subscribers
from fisheye_perception.ros.nodes.building import BuildingAggregatorNode
from fisheye_perception.ros.nodes.dashboard import DashboardNode
from fisheye_perception.ros.nodes.detector import create_shared_detectors
from fisheye_perception.ros.nodes.outputs import OutputNode

HEADINGS = ["Subscribed topics", "Published topics", "Services", "Parameters"]
EXECUTABLES = sorted({path.name for path in ROOT_DIRECTORY.glob("scripts/[a-z]*")} - {"fisheye"})
FACTORIES = NODE_TYPES | {
    "bag_player": partial(NODE_TYPES["pipeline"], plays_bag=True),
    "shared_detector": lambda **options: create_shared_detectors(**options)[0],
    "dashboard": DashboardNode,
    "mqtt_bridge": partial(OutputNode, "mqtt"),
    "bacnet_server": partial(OutputNode, "bacnet"),
    "totals": BuildingAggregatorNode,
}
INPUT_TYPES = {"/input/image": Image, "/input/boxes": RotatedBoxArray}
PLACEHOLDERS = {
    r"^/input/(image|boxes)$": "<topic>",
    r"^/input/camera_info$": "<camera_info>",
    r"^/(room|building)/": "",
    r"^camera_\d/": "<camera>/",
}
COMMON_PUBLISHERS = {"/diagnostics", "/parameter_events"}
COMMON_PARAMETERS = re.compile(r"use_sim_time|start_type_description_service|qos_overrides\.")


def split_sections(text, marker):
    parts = re.split(rf"^{marker} (.+)\n", text, flags=re.MULTILINE)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def read_section(executable):
    text = (ROOT_DIRECTORY / "docs/reference/ros.md").read_text()
    return split_sections(split_sections(text, "##")[executable], "###")


def read_entries(executable, heading):
    """Return the documented types by name.

    A list item is "`a`, `b` (type): ..." or "All of [node](#node), except `a`".
    """
    entries = {}
    for item in re.findall(r"^- (.+(?:\n  .+)*)", read_section(executable)[heading], re.MULTILINE):
        if "all of [" in item.lower():
            for other in re.findall(r"\(#(\w+)\)", item):
                entries |= read_entries(other, heading)
            for name in re.findall(r"`(.+?)`", item.partition("except")[2]):
                del entries[name]
            continue
        for names, types in re.findall(
            r"((?:`[^`]+`,? )+)\((.+?)\)", item.partition("):")[0] + ")"
        ):
            entries |= dict.fromkeys(re.findall(r"`(.+?)`", names), re.split(", | or ", types))
    return entries


def to_placeholder(name):
    for pattern, replacement in PLACEHOLDERS.items():
        name = re.sub(pattern, replacement, name)
    return name


def list_interfaces(node):
    """Return the heading, name and type of each interface, except those of every node."""
    rows = [(HEADINGS[0], entry.topic_name, entry.msg_type) for entry in node.subscriptions]
    rows = [row for row in rows if row[1] != "/clock"]
    for publisher in node.publishers:
        if publisher.topic_name not in COMMON_PUBLISHERS:
            rows.append((HEADINGS[1], publisher.topic_name, publisher.msg_type))
    for service in node.services:
        if not service.service_name.startswith(f"{node.get_fully_qualified_name()}/"):
            rows.append((HEADINGS[2], service.service_name, service.srv_type))
    return {(heading, to_placeholder(name), type_.__name__) for heading, name, type_ in rows}


def list_parameters(node):
    parameters = node.get_parameters_by_prefix("").values()
    return {
        (HEADINGS[3], entry.name, Parameter.Type(entry.type_).name.lower().replace("_", " "))
        for entry in parameters
        if not COMMON_PARAMETERS.match(entry.name)
    }


def list_variants(executable, directory):
    """Return sets of parameters that together make the executable create all of its interfaces."""
    calibration = {key: get_demo_camera()[key] for key in ("lens", "pose")}
    cameras = {
        "camera_1": get_demo_camera(),
        "camera_2": {"topic": "/input/image"},
        "camera_3": {"detections": {"topic": "/input/boxes", "camera_info": "/input/camera_info"}},
    }
    keys = {"frame_id": "map", "vision_msgs": True, "history": False}
    if executable in ("mqtt_bridge", "bacnet_server"):
        keys |= {"mqtt": {"broker": "mqtt://127.0.0.1"}, "bacnet": {"address": "127.0.0.1"}}
        keys["recordings_as_live"] = True
    if executable == "bag_player":  # the bag has neither CameraInfo nor TF
        cameras["camera_2"] |= calibration
    if executable in ("camera_driver", "detector", "tracker", "fusion"):
        cameras["camera_4"] = get_demo_camera() | {"host": "remote"}
        keys["host"] = "local"
    config = {"config": save_test_room(directory, cameras, **keys)}
    match executable:
        case "camera_driver":
            return [config | {"camera": name} for name in ("camera_1", "camera_4")]
        case "detector":
            remote = {"camera": "camera_4", "topic": "/input/image"}
            return [config | {"camera": "camera_2"}, config | remote, {}]
        case "tracker":
            return [config | {"camera": name} for name in ("camera_3", "camera_4")] + [{}]
        case "bag_player":
            topics = {
                "camera_1": "/room/camera_1/image_raw/compressed",
                "camera_2": "/room/camera_2/image_raw",
            }
            write_demo_bag(directory / "bag", StoragePlugin.MCAP, topics, 1)
            return [config | {"bag": directory / "bag", "use_sim_time": True}]
        case "shared_detector":
            return [{}]
        case "dashboard":
            return [config | {"port": find_free_port()}]
        case "totals":
            return [{"config": save_room(directory, {"rooms": ["room.yaml"]}, "building")}]
    return [config]


def subscribe_to_inputs(ros, node):
    """Cause the subscriptions that exist only with a publisher, or at a page's request."""
    if isinstance(node, DashboardNode):
        for topic_type in ("people", "counted", "detections", "image", "diagnostics"):
            node._subscribe_to_topic((topic_type, "camera_1"))
    if node.has_parameter("topic"):
        topics = INPUT_TYPES.keys() & node.get_parameter("topic").value
        ros.wait_until(lambda: topics <= {entry.topic_name for entry in node.subscriptions})


@pytest.mark.parametrize("executable", EXECUTABLES)
def test_section_lists_exactly_the_interfaces_of_its_node(ros, tmp_path, monkeypatch, executable):
    monkeypatch.setattr(OutputWorker, "start", lambda _: None)  # so it opens no socket
    monkeypatch.setattr(OutputWorker, "stop", lambda _: None)
    monkeypatch.setattr(subscribers, "POLL_INTERVAL_SECONDS", 0.02)
    for topic, message_type in INPUT_TYPES.items():
        ros.node.create_publisher(message_type, topic, 1)
    actual = set()
    for parameters in list_variants(executable, tmp_path):
        node = ros.add_node(FACTORIES[executable], **parameters)
        subscribe_to_inputs(ros, node)
        actual |= list_parameters(node)
        if parameters or executable == "shared_detector":  # a standalone node has other names
            actual |= list_interfaces(node)
        ros.remove_node(node)

    assert list(read_section(executable)) == HEADINGS
    documented = {
        (heading, name): types
        for heading in HEADINGS
        for name, types in read_entries(executable, heading).items()
    }
    assert {row[:2] for row in actual} == set(documented)
    assert not [row for row in actual if row[2] not in documented[row[:2]]]
