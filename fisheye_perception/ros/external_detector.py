"""The tracker's input for a camera with another detector's boxes, which has no detector node."""

from collections.abc import Callable

from fisheye_perception.faults import Fault
from fisheye_perception.io.frame import DetectionFrame, Frame
from fisheye_perception.pipeline.detection_stage import DetectionStage
from fisheye_perception.ros.camera_topics import CameraTopics
from fisheye_perception.ros.nodes.base import BaseNode
from fisheye_perception.ros.publishers import DetectionPublisher
from fisheye_perception.ros.room_context import RoomContext
from fisheye_perception.types import CameraObservation


class ExternalDetector:
    """Publishes the camera's `detections` and `faults`, and passes the former to a callback."""

    def __init__(
        self,
        node: BaseNode,
        room: RoomContext,
        camera_name: str,
        on_detections: Callable[[CameraObservation], None],
    ) -> None:
        self._node = node
        self._room = room
        self._on_detections = on_detections
        self._publisher = DetectionPublisher(node, room.config, camera_name)
        self.stage = DetectionStage(room.config, camera_name, None)
        self.stage.on_faults = self._publisher.publish_faults
        self._topics = CameraTopics(node, room.config, [camera_name], self._on_frame)
        self._apply_pause()
        room.add_pause_callback(self._apply_pause)
        room.monitor_config(self._apply_config)

    def get_faults(self) -> list[Fault]:
        """Return why the camera has no detections."""
        return self._topics.diagnose_timeouts(self.stage.get_faults(self._node.get_steady_time()))

    def _on_frame(self, _: str, frame: Frame | DetectionFrame) -> None:
        for observation in self.stage.update(frame, self._node.get_steady_time()):
            self._publisher.publish(observation)
            self._on_detections(observation)

    def _apply_pause(self) -> None:
        self.stage.is_paused = self._room.is_paused

    def _apply_config(self) -> None:
        self.stage.apply_config(self._room.config)
