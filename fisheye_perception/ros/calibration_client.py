"""Reads a room's CameraInfo and TF once, for `fisheye check` and `fisheye calibrate`."""

import threading
import time
from functools import partial

from sensor_msgs.msg import CameraInfo, CompressedImage, Image

from fisheye_perception.bags.topics import get_image_topic
from fisheye_perception.config.room import RoomConfig
from fisheye_perception.errors import prefix_errors
from fisheye_perception.faults import Fault
from fisheye_perception.geometry.lens import Lens
from fisheye_perception.io.lens_import import lens_from_camera_info
from fisheye_perception.io.robot_calibration import RobotCalibration
from fisheye_perception.ros.calibration import subscribe_to_calibration, subscribe_to_camera_info
from fisheye_perception.ros.client import DISCOVERY_TIMEOUT_SECONDS, open_client_node
from fisheye_perception.ros.conversions import stamp_to_seconds
from fisheye_perception.ros.subscribers import ImageSubscriber, poll_publishers


def receive_calibration(room: RoomConfig, names: list[str]) -> tuple[RoomConfig, list[Fault]]:
    """Return `room` with these cameras completed as the fusion would, and the remaining faults."""
    calibration = RobotCalibration(room)
    faults: dict[str, list[Fault]] = {}
    pending_names = set(names)
    completed = threading.Event()

    def on_image(name: str, message: Image | CompressedImage) -> None:
        nonlocal room
        calibration.optical_frames[name] = message.header.frame_id
        timestamp = stamp_to_seconds(message.header.stamp) or time.time()
        room, faults[name] = calibration.complete_camera(room, name, timestamp)
        if room.cameras[name].is_calibrated:
            pending_names.discard(name)
        if not pending_names:
            completed.set()

    with open_client_node() as node:
        subscribe_to_calibration(node, room, calibration, room.namespace)
        subscribers = [
            ImageSubscriber(node, get_image_topic(room, name), partial(on_image, name))
            for name in names
        ]
        poll_publishers(node, subscribers)
        completed.wait(DISCOVERY_TIMEOUT_SECONDS)
    return room, [fault for name in names for fault in faults.get(name, [])]


def receive_lenses(room: RoomConfig, names: list[str]) -> dict[str, Lens]:
    """Return the lenses of those cameras that publish a CameraInfo. An invalid one is an error."""
    messages: dict[str, CameraInfo] = {}
    completed = threading.Event()

    def on_camera_info(name: str, message: CameraInfo) -> None:
        messages[name] = message
        if len(messages) == len(names):
            completed.set()

    with open_client_node() as node:
        topics = subscribe_to_camera_info(node, room, names, on_camera_info)
        completed.wait(DISCOVERY_TIMEOUT_SECONDS)
    lenses = {}
    for name, message in messages.items():
        with prefix_errors(topics[name]):
            lenses[name] = lens_from_camera_info(message)
    return lenses
