"""The lenses and poses that a room file leaves to CameraInfo and TF."""

from typing import Any

import numpy as np

from fisheye_perception.config.camera import MAX_CAMERA_HEIGHT_METERS, MIN_CAMERA_HEIGHT_METERS
from fisheye_perception.config.room import RoomConfig
from fisheye_perception.errors import InputError
from fisheye_perception.faults import Fault, FaultCode
from fisheye_perception.geometry.lens import Lens
from fisheye_perception.geometry.pose import Pose
from fisheye_perception.io.lens_import import lens_from_camera_info
from fisheye_perception.io.transform_tree import TransformTree

TF_TOPIC = "/tf"
STATIC_TF_TOPIC = "/tf_static"
MAX_TILT_DEGREES = 80  # a body frame in place of an optical one is 90 degrees off


def get_camera_info_topic(image_topic: str) -> str:
    """Return the sibling of an image's base topic, as image_transport does."""
    namespace, separator, _ = image_topic.removesuffix("/compressed").rpartition("/")
    return f"{namespace}{separator}camera_info"


class RobotCalibration:
    """Collects CameraInfo and TF messages, from rclpy or rosbags, to complete a room's cameras.

    Attributes
    ----------
    lens_cameras, pose_cameras
        The cameras that take their lens from CameraInfo, and their pose from TF. A single camera
        without a `pose` and a `frame_id` takes neither, as its shapes rely on the nominal lens,
        unless it has `detections.camera_info`.
    camera_info_topics
        The topic that feeds each of `lens_cameras`, which its fault names.
    optical_frames
        The frame id of each camera's latest image.
    """

    def __init__(self, room: RoomConfig) -> None:
        cameras = {name: camera for name, camera in room.cameras.items() if not camera.source}
        self._required_cameras = room.uncalibrated_cameras
        self._floor_frame = room.floor_frame
        self.lens_cameras = [
            name
            for name, camera in cameras.items()
            if camera.has_camera_info
            and not camera.lens
            and (camera.pose or camera.detections or name in self._required_cameras)
        ]
        self.pose_cameras = [name for name in cameras if room.frame_id and not cameras[name].pose]
        self.camera_info_topics: dict[str, str] = {}
        self.optical_frames: dict[str, str] = {}
        self.transforms = TransformTree()
        self._camera_infos: dict[str, Any] = {}
        self._lens_results: dict[str, tuple[object, Lens | Fault]] = {}

    def update_camera_info(self, camera_name: str, message: Any) -> None:  # noqa: ANN401
        """Store a CameraInfo. It is converted on demand, since drivers send one with each image."""
        self._camera_infos[camera_name] = message

    def get_lens(self, camera_name: str) -> Lens | Fault:
        """Return the lens of the camera's latest CameraInfo, or why there is none."""
        if (info := self._camera_infos.get(camera_name)) is None:
            topic = self.camera_info_topics.get(camera_name, "its topic")
            message = f"no CameraInfo on {topic}; publish one, or give the camera a `lens`"
            return Fault(FaultCode.CAMERA_INFO_MISSING, message, camera_name)
        key = repr([*info.k, *info.d, info.distortion_model, info.width, info.height, info.roi])
        key += repr([info.binning_x, info.binning_y])
        if self._lens_results.get(camera_name, [None])[0] != key:
            try:
                self._lens_results[camera_name] = key, lens_from_camera_info(info)
            except InputError as error:
                fault = Fault(FaultCode.CAMERA_INFO_INVALID, str(error), camera_name)
                self._lens_results[camera_name] = key, fault
        return self._lens_results[camera_name][1]

    def find_lens(self, camera_name: str) -> Lens | None:
        """Return the lens of the camera's latest CameraInfo, if it has a valid one."""
        return lens if isinstance(lens := self.get_lens(camera_name), Lens) else None

    def get_pose(self, camera_name: str, timestamp: float) -> Pose | Fault:
        """Return the pose of the camera's optical frame at `timestamp`, or why there is none."""
        if not (frame := self.optical_frames.get(camera_name)):
            message = "its images have an empty `header.frame_id`; set it in the driver"
            return Fault(FaultCode.TRANSFORM_MISSING, message, camera_name)
        try:
            matrix = self.transforms.lookup_transform(self._floor_frame, frame, timestamp)
        except InputError as error:
            message = f"TF has no transform from `{self._floor_frame}` to `{frame}`: {error}"
            return Fault(FaultCode.TRANSFORM_MISSING, message, camera_name)
        if not MIN_CAMERA_HEIGHT_METERS <= matrix[2, 3] <= MAX_CAMERA_HEIGHT_METERS:
            message = (
                f"`{frame}` is {matrix[2, 3]:.1f} m above `{self._floor_frame}`; expected "
                f"{MIN_CAMERA_HEIGHT_METERS:g} to {MAX_CAMERA_HEIGHT_METERS:g}, from the floor"
            )
        elif -matrix[2, 2] < np.cos(np.radians(MAX_TILT_DEGREES)):
            message = (
                f"the z axis of `{frame}` is more than {MAX_TILT_DEGREES} degrees from straight "
                "down; expected an optical frame, with z out of the lens"
            )
        else:
            return Pose.from_matrix(matrix)
        return Fault(FaultCode.TRANSFORM_INVALID, message, camera_name)

    def complete_camera(
        self, room: RoomConfig, camera_name: str, timestamp: float
    ) -> tuple[RoomConfig, list[Fault]]:
        """Return `room` with the camera's calibration at `timestamp`, and the faults.

        With any fault, or without a change, the result is `room` itself.
        """
        lens = self.get_lens(camera_name) if camera_name in self.lens_cameras else None
        pose = self.get_pose(camera_name, timestamp) if camera_name in self.pose_cameras else None
        if isinstance(lens, Fault) or isinstance(pose, Fault):
            faults = [item for item in (lens, pose) if isinstance(item, Fault)]
            return room, faults if camera_name in self._required_cameras else []
        previous = room.cameras[camera_name]
        if not (lens or pose) or (camera := previous.with_calibration(lens, pose)) == previous:
            return room, []
        return room.model_copy(update={"cameras": room.cameras | {camera_name: camera}}), []
