"""Launches in two network namespaces."""

import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager

from support.common import ROOT_DIRECTORY, make_still_camera_config, save_room, wait_until
from support.hosts import FIRST_HOST_ADDRESS, set_link_state
from support.ros import TIMEOUT_SECONDS

from fisheye_perception.msg import Occupancy

# Prints each message as JSON, without image data.
SUBSCRIBER = """
import json, sys, rclpy
from rosidl_runtime_py import message_to_ordereddict
from rosidl_runtime_py.utilities import get_message

rclpy.init(args=[])
node = rclpy.create_node("subscriber")
for topic, type_name in json.loads(sys.argv[1]).items():
    def print_message(message, topic=topic):
        fields = {} if "Image" in type(message).__name__ else message_to_ordereddict(message)
        print(json.dumps([topic, fields]), flush=True)
    node.create_subscription(get_message(type_name), topic, print_message, 100)
rclpy.spin(node)
"""
IMAGE_TOPICS = ("a/image_raw/compressed", "a/debug/compressed")
ROOM_TOPICS = dict.fromkeys(IMAGE_TOPICS, "sensor_msgs/msg/CompressedImage")
ROOM_TOPICS["count"] = "std_msgs/msg/UInt32"
LAUNCH_ARGUMENTS = {
    "separate": {},
    "composed": {"composed": "true"},
    "shared": {"composed": "true", "share_pictures": "true"},
}
STATIC_PEER = f"ROS_STATIC_PEERS={FIRST_HOST_ADDRESS}"


@contextmanager
def subscribe_on_host(host, topics):
    """Yield a list of messages for each topic."""

    def read_messages():
        for topic, fields in map(json.loads, process.stdout):
            messages[topic].append(fields)

    messages = {topic: [] for topic in topics}
    # Shared memory would connect the two namespaces without the network.
    python = [*host, "FASTDDS_BUILTIN_TRANSPORTS=UDPv4", sys.executable]
    command = [*python, "-c", SUBSCRIBER, json.dumps(topics)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        reader = threading.Thread(target=read_messages)
        reader.start()
        try:
            yield messages
        finally:
            process.kill()
            reader.join()


def wait_for_messages(messages, topics, count=8):
    def has_messages():
        return all(len(messages[topic]) >= count for topic in topics)

    wait_until(has_messages, TIMEOUT_SECONDS, str(topics))


def test_other_host_receives_images_only_if_shared(hosts, ros, tmp_path):
    """The rooms run at once, so the shared one shows that the others could have been reached."""

    def save_named_room(name):
        raw_config = {"name": name, "cameras": {"a": camera}, "dashboard": False}
        return save_room(tmp_path, raw_config, name)

    local_host, remote_host = hosts
    camera = make_still_camera_config(tmp_path)
    topics = {
        f"/{room_name}/{topic}": type_name
        for room_name in LAUNCH_ARGUMENTS
        for topic, type_name in ROOM_TOPICS.items()
    }
    topics["/unlaunched/a/image_raw/compressed"] = "sensor_msgs/msg/CompressedImage"
    expected_topics = {"/separate/count", *(f"/shared/{topic}" for topic in ROOM_TOPICS)}
    script = [sys.executable, ROOT_DIRECTORY / "scripts/camera_driver"]
    arguments = ["--ros-args", "-p", f"config:={save_named_room('unlaunched')}"]
    command = [*local_host, "ROS_STATIC_PEERS=10.77.0.2", *script, *arguments]
    with (
        subscribe_on_host(local_host, topics) as local_messages,
        subscribe_on_host([*remote_host, STATIC_PEER], topics) as remote_messages,
        subprocess.Popen(command, env=os.environ | {"ROS_LOG_DIR": str(tmp_path)}) as driver,
    ):
        try:
            for name, launch_arguments in LAUNCH_ARGUMENTS.items():
                ros.launch(local_host, config=save_named_room(name), **launch_arguments)
            wait_for_messages(remote_messages, expected_topics)
            wait_for_messages(local_messages, topics)
        finally:
            driver.send_signal(signal.SIGINT)

    assert {topic for topic, messages in remote_messages.items() if messages} == expected_topics
    assert driver.returncode == 0


def test_two_hosts_count_together_though_the_link_is_late_and_is_cut(hosts, ros, tmp_path):
    def get_state():
        return totals[-1]["missing_rooms"], hall[-1]["live_cameras"], hall[-1]["status"]

    def wait_for_state(*expected):
        wait_until(lambda: totals and hall and get_state() == expected, 90, f"the state {expected}")

    cameras = {
        "a": make_still_camera_config(tmp_path),
        "b": make_still_camera_config(tmp_path, "camera_2") | {"host": "west"},
    }
    rooms = {
        "hall": {"host": "east", "cameras": cameras},
        "lab": {"host": "west", "cameras": {"a": make_still_camera_config(tmp_path)}},
    }
    for name, room in rooms.items():
        save_room(tmp_path, room | {"name": name, "dashboard": False, "rate": 1}, name)
    building = save_room(tmp_path, {"rooms": ["hall.yaml", "lab.yaml"], "host": "east"}, "building")
    topics = {
        "/building/occupancy": "fisheye_perception/msg/BuildingOccupancy",
        "/hall/occupancy": "fisheye_perception/msg/Occupancy",
    }
    east, west = hosts
    set_link_state(west, "down")
    ros.launch(east, "building.launch.py", config=building, host="east")
    ros.launch(west, "building.launch.py", config=building, host="west")

    with (
        subscribe_on_host(east, topics) as messages,
        subscribe_on_host(west, {"/lab/count": "std_msgs/msg/UInt32"}) as west_messages,
    ):
        totals, hall = messages.values()
        wait_for_messages(west_messages, ["/lab/count"], 1)  # its nodes started without a network
        for _ in range(2):
            wait_for_state(["lab"], ["a"], Occupancy.DEGRADED)
            set_link_state(west, "up")
            wait_for_state([], ["a", "b"], Occupancy.OK)
            set_link_state(west, "down")

    stamps = [tuple(m["header"]["stamp"].values()) for m in hall if m["live_cameras"]]
    assert stamps == sorted(stamps)
