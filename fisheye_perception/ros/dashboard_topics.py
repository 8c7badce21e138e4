"""The subscriptions that fill the dashboard's live view."""

from contextlib import suppress

from rclpy.node import Node
from rclpy.qos import QoSProfile, ReliabilityPolicy
from rclpy.subscription import Subscription
from sensor_msgs.msg import CompressedImage

from fisheye_perception.bags.messages import boxes_from_message
from fisheye_perception.bags.topics import get_topic_name
from fisheye_perception.config.room import RoomConfig
from fisheye_perception.dashboard.camera_view import store_people
from fisheye_perception.dashboard.state import MAX_CACHED_FRAMES, Topic, TopicCache
from fisheye_perception.errors import InputError
from fisheye_perception.msg import PersonArray, RotatedBoxArray
from fisheye_perception.ros.conversions import stamp_to_seconds
from fisheye_perception.ros.publishers import COUNTED_BOXES_TOPIC, DETECTION_IMAGE_TOPIC


def subscribe_to_view_topic(
    node: Node, room: RoomConfig, cache: TopicCache, topic: Topic
) -> Subscription:
    """Subscribe to any `topic` but the diagnostics, and store its messages in `cache`."""

    def on_people(message: PersonArray) -> None:
        store_people(cache, ((p.id, p.position.x, p.position.y) for p in message.people))

    def on_image(message: CompressedImage) -> None:
        cache.store_frame(topic, stamp_to_seconds(message.header.stamp), bytes(message.data))

    def on_boxes(message: RotatedBoxArray) -> None:
        with suppress(InputError):  # the tracker reports it
            boxes = boxes_from_message(message, allow_invalid=topic_type == "detections")
            cache.store_frame(topic, stamp_to_seconds(message.header.stamp), boxes)

    topic_type, camera_name = topic
    # Best effort never blocks a publisher, but would lose large images.
    qos = QoSProfile(depth=MAX_CACHED_FRAMES, reliability=ReliabilityPolicy.BEST_EFFORT)
    if topic_type == "people":
        return node.create_subscription(PersonArray, get_topic_name(room, "people"), on_people, qos)
    if topic_type == "image":
        name = get_topic_name(room, camera_name, DETECTION_IMAGE_TOPIC)
        return node.create_subscription(CompressedImage, name, on_image, 1)
    suffix = COUNTED_BOXES_TOPIC if topic_type == "counted" else "detections"
    name = get_topic_name(room, camera_name, suffix)
    return node.create_subscription(RotatedBoxArray, name, on_boxes, qos)
