"""Subscriptions to the CameraInfo and TF topics from which a room takes its calibration."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile, qos_profile_sensor_data
from rclpy.serialization import serialize_message
from sensor_msgs.msg import CameraInfo
from tf2_msgs.msg import TFMessage

from fisheye_perception.bags.calibration import CAMERA_INFO_TYPE, TF_TYPE
from fisheye_perception.bags.messages import SerializedMessage
from fisheye_perception.bags.topics import get_image_topic, resolve_topic_name
from fisheye_perception.config.room import RoomConfig
from fisheye_perception.io.robot_calibration import (
    STATIC_TF_TOPIC,
    TF_TOPIC,
    RobotCalibration,
    get_camera_info_topic,
)
from fisheye_perception.ros.qos import LATCHED
from fisheye_perception.ros.subscribers import poll_publishers

TF_QUEUE_DEPTH = 100  # as in tf2_ros
_STATIC_TF_QOS = QoSProfile(depth=TF_QUEUE_DEPTH, durability=DurabilityPolicy.TRANSIENT_LOCAL)


class CameraInfoSubscriber:
    """Receives from a reliable or best-effort publisher, or from one that has latched a message."""

    def __init__(self, node: Node, topic: str, callback: Callable[[Any], None]) -> None:
        self._node = node
        self._subscribe = partial(node.create_subscription, CameraInfo, topic, callback)
        self.resolved_topic: str = self._subscribe(qos_profile_sensor_data).topic_name
        self._is_latched = False

    def match_publishers(self) -> None:
        """Add a latched subscription if it is of use; any other publisher would log a warning."""
        if not self._is_latched:
            publishers = self._node.get_publishers_info_by_topic(self.resolved_topic)
            if any(info.qos_profile.durability == LATCHED.durability for info in publishers):
                self._is_latched = True
                self._subscribe(LATCHED)


def subscribe_to_camera_info(
    node: Node, room: RoomConfig, camera_names: Iterable[str], callback: Callable[[str, Any], None]
) -> dict[str, str]:
    """Call `callback` with a camera's name and each CameraInfo. Return each camera's topic."""
    subscribers = {
        name: CameraInfoSubscriber(node, _get_info_topic(node, room, name), partial(callback, name))
        for name in camera_names
    }
    poll_publishers(node, subscribers.values())
    return {name: subscriber.resolved_topic for name, subscriber in subscribers.items()}


def subscribe_to_lenses(
    node: Node, room: RoomConfig, calibration: RobotCalibration, camera_names: Iterable[str]
) -> None:
    """Feed `calibration` with the CameraInfo of those cameras that take their lens from it."""
    names = [name for name in camera_names if name in calibration.lens_cameras]
    topics = subscribe_to_camera_info(node, room, names, calibration.update_camera_info)
    calibration.camera_info_topics |= topics


def subscribe_to_calibration(
    node: Node, room: RoomConfig, calibration: RobotCalibration, tf_namespace: str = ""
) -> None:
    """Feed `calibration`. A room file that has every lens and pose causes no subscription.

    A command has no remapping rules, so it also reads the TF topics in `tf_namespace`.
    """

    def on_transforms(topic: str, message: TFMessage) -> None:
        calibration.transforms.update(message, is_static=topic.endswith(STATIC_TF_TOPIC))

    subscribe_to_lenses(node, room, calibration, room.cameras)
    if calibration.pose_cameras:
        _subscribe_to_transforms(node, tf_namespace, on_transforms)


def record_calibration(
    node: Node, room: RoomConfig, on_message: Callable[[SerializedMessage], None]
) -> None:
    """Serialize the messages that a replay of the room needs."""

    def on_camera_info(camera_name: str, message: CameraInfo) -> None:
        topic = _get_info_topic(node, room, camera_name)
        on_message(SerializedMessage("", topic, CAMERA_INFO_TYPE, 0, serialize_message(message)))

    def on_transforms(topic: str, message: TFMessage) -> None:
        on_message(SerializedMessage("", topic, TF_TYPE, 0, serialize_message(message)))

    calibration = RobotCalibration(room)
    subscribe_to_camera_info(node, room, calibration.lens_cameras, on_camera_info)
    if calibration.pose_cameras:
        _subscribe_to_transforms(node, room.namespace, on_transforms)


def _get_info_topic(node: Node, room: RoomConfig, camera_name: str) -> str:
    """Return `detections.camera_info`, or else the sibling of the remapped image topic."""
    if (detections := room.cameras[camera_name].detections) and detections.camera_info:
        return resolve_topic_name(room, detections.camera_info)
    return get_camera_info_topic(node.resolve_topic_name(get_image_topic(room, camera_name)))


def _subscribe_to_transforms(
    node: Node, extra_namespace: str, callback: Callable[[str, TFMessage], None]
) -> None:
    for namespace in {"", extra_namespace}:
        for name, qos in ((TF_TOPIC, TF_QUEUE_DEPTH), (STATIC_TF_TOPIC, _STATIC_TF_QOS)):
            topic = namespace + name
            node.create_subscription(TFMessage, topic, partial(callback, topic), qos)
