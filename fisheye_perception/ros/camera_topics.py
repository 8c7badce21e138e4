"""The subscriptions that give a node its cameras' frames: images, or another detector's boxes."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

from rclpy.exceptions import InvalidTopicNameException
from rclpy.validate_topic_name import validate_topic_name
from vision_msgs.msg import Detection2DArray

from fisheye_perception.bags.messages import BOX_ARRAY_TYPE, boxes_from_message
from fisheye_perception.bags.topics import get_image_topic, resolve_topic_name
from fisheye_perception.config.room import RoomConfig
from fisheye_perception.errors import InputError
from fisheye_perception.faults import Fault, FaultCode
from fisheye_perception.io.frame import CameraFaultError, DetectionFrame, Frame
from fisheye_perception.io.robot_calibration import RobotCalibration
from fisheye_perception.msg import RotatedBoxArray
from fisheye_perception.pipeline.external_detections import ExternalDetectionFilter
from fisheye_perception.ros.calibration import subscribe_to_lenses
from fisheye_perception.ros.conversions import boxes_from_detections_2d, frame_from_message
from fisheye_perception.ros.nodes.base import BaseNode
from fisheye_perception.ros.subscribers import IMAGE_TYPES, ImageSubscriber, poll_publishers
from fisheye_perception.types import Boxes

BOX_TYPES = {BOX_ARRAY_TYPE: RotatedBoxArray, "vision_msgs/msg/Detection2DArray": Detection2DArray}


class CameraTopics:
    """Subscribes to the input topics of cameras, and passes each frame to `on_frame`.

    Without a `calibration` that its node already feeds, it also subscribes to their CameraInfo.
    """

    def __init__(
        self,
        node: BaseNode,
        room: RoomConfig,
        camera_names: list[str],
        on_frame: Callable[[str, Frame | DetectionFrame], None],
        calibration: RobotCalibration | None = None,
    ) -> None:
        self._node = node
        self._room = room
        self._on_frame = on_frame
        self._get_filter = cache(ExternalDetectionFilter)  # it logs each ignored class once
        self.calibration = calibration or RobotCalibration(room)
        if not calibration:
            subscribe_to_lenses(node, room, self.calibration, camera_names)
        default_topics = [_get_input_topic(room, name) for name in camera_names]
        topics = node.declare_list_parameter("topic", default_topics, "Each camera's input topic.")
        if len(topics) != len(camera_names):
            raise InputError(f"parameter `topic` is {topics}; expected one each for {camera_names}")
        self._subscribers: dict[str | None, ImageSubscriber] = {
            name: self._subscribe(name, topic)
            for name, topic in zip(camera_names, topics, strict=True)
        }
        poll_publishers(node, self._subscribers.values())

    def diagnose_timeouts(self, faults: list[Fault]) -> list[Fault]:
        """Return the faults, with the state of the topic as the message of each timeout."""
        return [
            replace(fault, message=self._subscribers[fault.camera].diagnose_timeout())
            if fault.code is FaultCode.INPUT_TIMEOUT and fault.camera in self._subscribers
            else fault
            for fault in faults
        ]

    def _subscribe(self, camera_name: str, topic: str) -> ImageSubscriber:
        node = self._node
        try:
            validate_topic_name(topic)
        except InvalidTopicNameException:
            raise InputError(f"parameter `topic` has {topic!r}; expected a ROS topic") from None
        # rclpy's own overrides would fix the first publisher's reliability for later ones.
        prefix = f"qos_overrides.{node.resolve_topic_name(topic)}.subscription."
        if not node.has_parameter(prefix + "depth"):  # two cameras can share a topic
            declare = node.declare_read_only_parameter
            declare(prefix + "reliability", "auto", "auto, reliable or best_effort.")
            declare(prefix + "depth", 1, "The length of the queue.")
        qos = (node.get_parameter(prefix + policy).value for policy in ("reliability", "depth"))
        types = BOX_TYPES if self._room.cameras[camera_name].detections else IMAGE_TYPES
        callback = partial(self._on_message, camera_name)
        return ImageSubscriber(node, topic, callback, *qos, message_types=types)

    def _on_message(self, camera_name: str, message: Any) -> None:  # noqa: ANN401
        frame: Frame | DetectionFrame = frame_from_message(message, self._node.get_ros_time())
        if self._room.cameras[camera_name].detections:
            load_boxes = partial(self._load_boxes, camera_name, message)
            frame = DetectionFrame(frame.timestamp, camera_name, load_boxes, frame.header)
        self._on_frame(camera_name, frame)

    def _load_boxes(self, camera_name: str, message: RotatedBoxArray | Detection2DArray) -> Boxes:
        camera = self._room.cameras[camera_name]
        has_camera_info = camera_name in self.calibration.lens_cameras
        lens = self.calibration.get_lens(camera_name) if has_camera_info else camera.lens
        if isinstance(lens, Fault):
            raise CameraFaultError(lens.code, lens.message)
        box_filter = self._get_filter(camera.detections, lens.size if lens else None)
        if isinstance(message, Detection2DArray):
            return box_filter.select_people(*boxes_from_detections_2d(message))
        return box_filter.select_people(boxes_from_message(message, allow_invalid=True))


def _get_input_topic(room: RoomConfig, camera_name: str) -> str:
    if detections := room.cameras[camera_name].detections:
        return resolve_topic_name(room, detections.topic)
    return get_image_topic(room, camera_name)
