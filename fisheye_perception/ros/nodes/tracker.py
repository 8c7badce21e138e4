"""The tracker: publishes one `tracks` message for each `detections` message."""

from dataclasses import replace
from typing import Any

from std_msgs.msg import Bool

from fisheye_perception.bags.messages import boxes_from_message
from fisheye_perception.bags.topics import get_fault_topic, get_topic_name
from fisheye_perception.errors import InputError
from fisheye_perception.faults import Fault, FaultCode
from fisheye_perception.msg import CameraFaults, RotatedBoxArray
from fisheye_perception.ros.conversions import stamp_to_seconds
from fisheye_perception.ros.nodes.base import BaseNode
from fisheye_perception.ros.process import run_node
from fisheye_perception.ros.publishers import RELAYED_FAULTS_TOPIC, TrackPublisher
from fisheye_perception.ros.qos import BOX_QUEUE_DEPTH, LATCHED
from fisheye_perception.ros.room_context import RoomContext
from fisheye_perception.timing import Watchdog, get_camera_timeout
from fisheye_perception.tracking.tracker import Tracker
from fisheye_perception.types import CameraObservation


class TrackerNode(BaseNode):
    """Tracks the people of one camera."""

    def __init__(self, **node_options: Any) -> None:  # noqa: ANN401
        super().__init__("tracker", **node_options)
        room = RoomContext(self, ("rate", "vision_msgs"))
        (self._camera_name,) = room.declare_camera_names()
        room.declare_keys("tracker")
        self._tracker = Tracker.from_room(room.config, self.first_id)
        self._watchdog = Watchdog(get_camera_timeout(room.config.rate))
        self._input_error = ""
        self._publisher = TrackPublisher(self, room.config, self._camera_name)
        self._topic = get_topic_name(room.config, self._camera_name, "detections")
        self._external_detector = None
        if room.config.cameras[self._camera_name].detections:
            # Other trackers need not import the detection stage.
            from fisheye_perception.ros.external_detector import ExternalDetector

            self._external_detector = ExternalDetector(self, room, self._camera_name, self._track)
        else:
            self.create_overridable_subscription(
                RotatedBoxArray, self._topic, self._on_detections, BOX_QUEUE_DEPTH
            )
        relay = None
        if room.config.is_remote(self._camera_name):  # its driver and detector use only loopback
            topic = get_topic_name(room.config, self._camera_name, "paused")
            relay = self.create_publisher(Bool, topic, LATCHED).publish
            topic = get_topic_name(room.config, self._camera_name, RELAYED_FAULTS_TOPIC)
            publisher = self.create_overridable_publisher(CameraFaults, topic, BOX_QUEUE_DEPTH)
            self.create_overridable_subscription(
                CameraFaults, get_fault_topic(self._topic), publisher.publish, BOX_QUEUE_DEPTH
            )
        room.subscribe_to_pause(on_change=relay)

    def get_faults(self) -> list[Fault]:
        """Return whether the last message was invalid, or messages have stopped."""
        if self._external_detector:
            return self._external_detector.get_faults()
        if self._input_error:
            return [Fault(FaultCode.INPUT_INVALID, self._input_error, self._camera_name)]
        message = f"no messages on {self._topic}: see its detector"
        timeout = Fault(FaultCode.INPUT_TIMEOUT, message, self._camera_name)
        return [timeout] if self.has_failed() else []

    def has_failed(self) -> bool:
        """Return whether valid detections have timed out."""
        return self._watchdog.is_expired(self.get_steady_time())

    def get_message_counts(self) -> tuple[int, int]:
        """Return the numbers of tracked and of invalid messages."""
        source = self._external_detector.stage if self._external_detector else self
        return self.handled_count, source.dropped_count

    def _on_detections(self, message: RotatedBoxArray) -> None:
        try:
            detections = boxes_from_message(message, allow_invalid=True)
        except InputError as error:
            self._input_error = f"dropped a message: {error}"
            self.dropped_count += 1
            return
        timestamp = stamp_to_seconds(message.header.stamp)
        self._track(CameraObservation(timestamp, detections, header=message.header))

    def _track(self, detections: CameraObservation) -> None:
        tracks = self._tracker.update(detections.timestamp, detections.boxes)
        self._publisher.publish(replace(detections, boxes=tracks))
        self._input_error = ""
        self.handled_count += 1
        self._watchdog.reset(self.get_steady_time())


def main() -> None:
    """Run the `tracker` executable."""
    run_node(TrackerNode)
