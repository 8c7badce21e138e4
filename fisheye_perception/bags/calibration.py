"""The CameraInfo and TF messages of a bag."""

from pathlib import PurePosixPath
from typing import Any

from fisheye_perception.config.room import RoomConfig
from fisheye_perception.errors import InputError
from fisheye_perception.io.robot_calibration import (
    STATIC_TF_TOPIC,
    TF_TOPIC,
    RobotCalibration,
    get_camera_info_topic,
)

CAMERA_INFO_TYPE = "sensor_msgs/msg/CameraInfo"
TF_TYPE = "tf2_msgs/msg/TFMessage"


class BagCalibration(RobotCalibration):
    """Finds the calibration `topics` that a room needs among a bag's `message_types`.

    `camera_topics` are the bag's topics of images or boxes, by camera name.
    """

    def __init__(
        self, room: RoomConfig, message_types: dict[str, str], camera_topics: dict[str, str]
    ) -> None:
        super().__init__(room)
        self._errors = []
        for name in filter(camera_topics.__contains__, self.lens_cameras):
            candidates = _list_camera_info_topics(room, name, camera_topics[name])
            if found := [t for t in candidates if message_types.get(t) == CAMERA_INFO_TYPE]:
                self.camera_info_topics[name] = found[0]
            elif name in room.uncalibrated_cameras:
                self._errors.append(f"no {' or '.join(candidates)} for the `lens` of {name}")
        self.topics = list(self.camera_info_topics.values())
        if names := [name for name in self.pose_cameras if name in camera_topics]:
            # A robot with its own tree has remapped both topics into its namespace.
            for namespace in _list_namespaces(room, camera_topics):
                candidates = [namespace + TF_TOPIC, namespace + STATIC_TF_TOPIC]
                if tf_topics := [t for t in candidates if message_types.get(t) == TF_TYPE]:
                    self.topics += tf_topics
                    break
            else:
                self._errors.append(
                    f"no {TF_TOPIC} or {STATIC_TF_TOPIC} for the `pose` of {', '.join(names)}"
                )

    def check_topics(self) -> None:
        """Raise InputError if the bag lacks a topic without which a camera cannot count."""
        if self._errors:
            remedy = "record these topics too, or add these keys to the room file"
            raise InputError(f"has {', and '.join(self._errors)}; {remedy}")

    def update(self, topic: str, message: Any) -> None:  # noqa: ANN401
        """Take a message of one of `topics`."""
        names = [name for name, value in self.camera_info_topics.items() if value == topic]
        for name in names:
            self.update_camera_info(name, message)
        if not names:
            self.transforms.update(message, is_static=topic.endswith(STATIC_TF_TOPIC))


def _list_namespaces(room: RoomConfig, camera_topics: dict[str, str]) -> list[str]:
    """Return the root, the room's namespace, and those that contain a camera's topic."""
    paths = [path for topic in camera_topics.values() for path in PurePosixPath(topic).parents]
    return ["", room.namespace, *(str(path).removesuffix("/") for path in paths)]


def _list_camera_info_topics(room: RoomConfig, camera_name: str, bag_topic: str) -> list[str]:
    """Return the candidates, best first. A bag of boxes has the CameraInfo of their images."""
    camera = room.cameras[camera_name]
    topic = camera.detections.camera_info if camera.detections else None
    topic = topic or get_camera_info_topic(camera.topic or "")
    if not topic.startswith("/"):
        # The room's own topics show the namespace that it was recorded under.
        namespace, separator, _ = bag_topic.rpartition(f"/{room.name}/{camera_name}/")
        topic = f"{namespace if separator else room.namespace}/{topic}"
    return list(dict.fromkeys([get_camera_info_topic(bag_topic), topic]))
