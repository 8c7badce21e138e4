"""The publishers of each stage, shared by the separate nodes and the pipeline node.

Messages that are costly to build are built only if a subscriber can receive them.
"""

import array
from dataclasses import replace
from functools import partial

from geometry_msgs.msg import PoseArray
from rclpy.duration import Duration
from rclpy.publisher import Publisher
from sensor_msgs.msg import CameraInfo, CompressedImage, Image, PointCloud2
from std_msgs.msg import Header, UInt32
from tf2_msgs.msg import TFMessage
from vision_msgs.msg import Detection2DArray, Detection3DArray
from visualization_msgs.msg import MarkerArray

from fisheye_perception.bags.topics import get_optical_frame, get_topic_name
from fisheye_perception.config.room import RoomConfig
from fisheye_perception.faults import FaultReport
from fisheye_perception.geometry.lens import convert_to_kannala_brandt
from fisheye_perception.io.frame import Frame
from fisheye_perception.io.image_codec import encode_jpeg, to_image
from fisheye_perception.msg import (
    Activity,
    CameraFaults,
    DeskOccupancy,
    Occupancy,
    PersonArray,
    RotatedBoxArray,
)
from fisheye_perception.ros import conversions, point_clouds
from fisheye_perception.ros.nodes.base import BaseNode
from fisheye_perception.ros.qos import BOX_QUEUE_DEPTH, LATCHED
from fisheye_perception.types import CameraObservation, RoomResult
from fisheye_perception.visualization import draw_boxes, label_boxes, to_jpeg

DELIVERY_TIMEOUT = Duration(seconds=0.5)
# Relative to /<room>/<camera>/.
COMPRESSED_IMAGE_TOPIC = "image_raw/compressed"
RAW_IMAGE_TOPIC = "image_raw"
DEBUG_IMAGE_TOPIC = "debug/compressed"
DETECTION_IMAGE_TOPIC = "detection_image/compressed"
COUNTED_BOXES_TOPIC = "counted_boxes"
RELAYED_FAULTS_TOPIC = "relayed_faults"


class ImagePublisher:
    """A camera's JPEG, raw image and `camera_info`."""

    def __init__(self, node: BaseNode, room: RoomConfig, camera_name: str) -> None:
        lens = room.cameras[camera_name].lens
        self._lens = convert_to_kannala_brandt(lens) if lens else None  # ROS's only fisheye model
        topic = partial(get_topic_name, room, camera_name)
        create = node.create_overridable_publisher
        self._compressed = create(CompressedImage, topic(COMPRESSED_IMAGE_TOPIC), 1)
        self._raw = create(Image, topic(RAW_IMAGE_TOPIC), 1)
        self._info = create(CameraInfo, topic("camera_info"), 1)

    def publish(self, frame: Frame) -> None:
        """Publish a frame that has a header. Raise InputError if it cannot be decoded."""
        width, height = frame.read_size()
        header = frame.header
        if _is_needed(self._compressed):
            self._compressed.publish(conversions.jpeg_to_message(header, frame.encode_jpeg()[0]))
        if _is_needed(self._info):
            self._info.publish(conversions.lens_to_camera_info(header, self._lens, (width, height)))
        if self._raw.get_subscription_count():
            raw = Image(header=header, width=width, height=height, step=3 * width, encoding="bgr8")
            raw.data = array.array("B", frame.decode_image().tobytes())
            self._raw.publish(raw)


class DetectionPublisher:
    """A camera's `detections` and `faults`, and its images while they have a subscriber."""

    def __init__(self, node: BaseNode, room: RoomConfig, camera_name: str) -> None:
        self._frame_id = get_optical_frame(room, camera_name)
        topic = partial(get_topic_name, room, camera_name)
        create = node.create_overridable_publisher
        self._detections = create(RotatedBoxArray, topic("detections"), BOX_QUEUE_DEPTH)
        self._faults = create(CameraFaults, topic("faults"), BOX_QUEUE_DEPTH)
        self._debug = create(CompressedImage, topic(DEBUG_IMAGE_TOPIC), 1)
        self._image = create(CompressedImage, topic(DETECTION_IMAGE_TOPIC), 1)

    def needs_images(self) -> bool:
        """Return whether the detection stage has to retain its images."""
        return any(item.get_subscription_count() for item in (self._debug, self._image))

    def publish(self, *observations: CameraObservation) -> None:
        """Publish one message for each observation."""
        for observation in observations:
            header = _get_header(observation, self._frame_id)
            if _is_needed(self._detections):
                self._detections.publish(conversions.boxes_to_message(header, observation.boxes))
            if observation.image is None:
                continue
            if self._image.get_subscription_count():
                self._image.publish(conversions.jpeg_to_message(header, to_jpeg(observation.image)))
            if self._debug.get_subscription_count():
                jpeg = encode_jpeg(draw_boxes(to_image(observation.image), observation.boxes))
                self._debug.publish(conversions.jpeg_to_message(header, jpeg))

    def publish_faults(self, report: FaultReport) -> None:
        """Publish one frame's faults."""
        header = _get_header(report, self._frame_id)
        self._faults.publish(conversions.fault_report_to_message(header, report))


class TrackPublisher:
    """A camera's `tracks`, and with the key `vision_msgs` its `detections_2d`."""

    def __init__(self, node: BaseNode, room: RoomConfig, camera_name: str) -> None:
        self._frame_id = get_optical_frame(room, camera_name)
        topic = partial(get_topic_name, room, camera_name)
        create = node.create_overridable_publisher
        self._tracks = create(RotatedBoxArray, topic("tracks"), BOX_QUEUE_DEPTH)
        self._vision = None
        if room.vision_msgs:
            self._vision = create(Detection2DArray, topic("detections_2d"), 10)

    def publish(self, tracks: CameraObservation) -> None:
        """Publish one frame's tracks."""
        if not (_is_needed(self._tracks) or (self._vision and _is_needed(self._vision))):
            return
        message = conversions.boxes_to_message(_get_header(tracks, self._frame_id), tracks.boxes)
        self._tracks.publish(message)
        if self._vision and _is_needed(self._vision):
            self._vision.publish(conversions.tracks_to_detections_2d(message))


class RoomPublisher:
    """A room's results. Topics that have no status are silent while it is UNKNOWN."""

    def __init__(self, node: BaseNode, room: RoomConfig) -> None:
        topic = partial(get_topic_name, room)
        create = node.create_overridable_publisher
        self._occupancy = create(Occupancy, topic("occupancy"), LATCHED)
        self._activity = create(Activity, topic("activity"), LATCHED)
        self._desks = create(DeskOccupancy, topic("desks"), LATCHED)
        self._had_desks = True  # subscribers may hold the desks of an earlier process
        self._people = create(PersonArray, topic("people"), 10)
        self._count = create(UInt32, topic("count"), 10)
        self._poses = create(PoseArray, topic("poses"), 10)
        self._people_cloud = create(PointCloud2, topic("people_cloud"), 1)
        self._clearing_cloud = create(PointCloud2, topic("clearing_cloud"), 1)
        self._markers = create(MarkerArray, topic("markers"), 1)
        self._counted_boxes = {
            name: create(RotatedBoxArray, topic(name, COUNTED_BOXES_TOPIC), BOX_QUEUE_DEPTH)
            for name in room.cameras
        }
        self._vision = None
        if room.vision_msgs:
            self._vision = create(Detection3DArray, topic("detections_3d"), 10)
        self._node = node
        self._tf: Publisher | None = None
        self._publish_camera_poses(room)

    def publish(self, result: RoomResult, room: RoomConfig) -> None:
        """Publish one result, with markers for the current zones and lines of `room`."""
        if room.poses != self._camera_poses:
            self._publish_camera_poses(room)
        people = result.fusion.people
        header = conversions.make_header(result.occupancy.timestamp, room.floor_frame)
        activity = conversions.occupancy_to_message(header, result.occupancy)
        if result.occupancy.desks or self._had_desks:
            self._desks.publish(conversions.desks_to_message(activity, result.occupancy))
        self._had_desks = bool(result.occupancy.desks)
        self._occupancy.publish(activity.occupancy)
        self._activity.publish(activity)
        if result.occupancy.count is not None:
            if _is_needed(self._people):
                entries = list(map(conversions.person_to_message, people))
                self._people.publish(PersonArray(header=header, people=entries))
            self._count.publish(UInt32(data=result.occupancy.count))
            if _is_needed(self._poses):
                poses = list(map(conversions.person_to_pose, people))
                self._poses.publish(PoseArray(header=header, poses=poses))
            if _is_needed(self._people_cloud):
                self._people_cloud.publish(point_clouds.people_to_cloud(header, people))
            if _is_needed(self._clearing_cloud):
                self._clearing_cloud.publish(point_clouds.make_clearing_cloud(header))
            if self._vision and _is_needed(self._vision):
                self._vision.publish(conversions.people_to_detections_3d(header, people))
            self._publish_counted_boxes(result, room)
        if _is_needed(self._markers):
            self._markers.publish(conversions.make_markers(header, people, room))

    def wait_for_delivery(self) -> None:
        """Block until subscribers have acknowledged the last status."""
        self._desks.wait_for_all_acked(DELIVERY_TIMEOUT)
        self._occupancy.wait_for_all_acked(DELIVERY_TIMEOUT)
        self._activity.wait_for_all_acked(DELIVERY_TIMEOUT)

    def _publish_camera_poses(self, room: RoomConfig) -> None:
        self._camera_poses = room.poses
        header = conversions.make_header(self._node.get_ros_time(), room.floor_frame)
        message = conversions.camera_poses_to_message(header, room)
        if message.transforms:
            self._tf = self._tf or self._node.create_publisher(TFMessage, "/tf_static", LATCHED)
            self._tf.publish(message)

    def _publish_counted_boxes(self, result: RoomResult, room: RoomConfig) -> None:
        names = [name for name in result.observations if _is_needed(self._counted_boxes[name])]
        labeled_boxes = label_boxes(result) if names else {}
        for name in names:
            header = _get_header(result.observations[name], get_optical_frame(room, name))
            boxes = replace(labeled_boxes[name], features={})  # kilobytes for each box
            self._counted_boxes[name].publish(conversions.boxes_to_message(header, boxes))


def _is_needed(publisher: Publisher) -> bool:
    """Return whether it has a subscriber, or a QoS override makes it serve later ones."""
    is_latched = publisher.qos_profile.durability == LATCHED.durability
    return is_latched or publisher.get_subscription_count() > 0


def _get_header(item: CameraObservation | FaultReport, frame_id: str) -> Header:
    return item.header or conversions.make_header(item.timestamp, frame_id)
