import pytest
from rclpy.qos import DurabilityPolicy, QoSProfile
from sensor_msgs.msg import CompressedImage
from support.common import make_boxes, read_demo_images
from support.ros_rooms import save_test_room

from fisheye_perception.config.loader import load_room_config
from fisheye_perception.io.frame import Frame
from fisheye_perception.msg import RotatedBoxArray
from fisheye_perception.ros import conversions
from fisheye_perception.ros.nodes.base import BaseNode
from fisheye_perception.ros.publishers import ImagePublisher, TrackPublisher
from fisheye_perception.types import CameraObservation

TRACKS = CameraObservation(1.0, make_boxes([[500, 300, 70, 120, 0]], 0.9))


@pytest.fixture
def room(tmp_path):
    return load_room_config(save_test_room(tmp_path))


def add_base_node(ros, **parameters):
    return ros.add_node(lambda **options: BaseNode("publisher", **options), **parameters)


def test_frame_is_encoded_only_while_its_topic_has_a_subscriber(ros, room, monkeypatch):
    encoded_frames = []
    encode_jpeg = Frame.encode_jpeg
    monkeypatch.setattr(Frame, "encode_jpeg", lambda f: encoded_frames.append(f) or encode_jpeg(f))
    publisher = ImagePublisher(add_base_node(ros), room, "a")
    (image,) = read_demo_images("camera_1", 1)
    frame = Frame(1.0, "1.jpg", lambda: image, conversions.make_header(1.0, "a"))

    publisher.publish(frame)
    assert not encoded_frames

    messages = ros.subscribe(CompressedImage, "/room/a/image_raw/compressed")
    ros.wait_until(lambda: publisher.publish(frame) or messages, "an image")
    assert bytes(messages[0].data) == encode_jpeg(frame)[0]


def test_tracks_are_not_converted_without_a_subscriber(ros, room, monkeypatch):
    converted_boxes = []
    monkeypatch.setattr(conversions, "boxes_to_message", lambda _, b: converted_boxes.append(b))

    TrackPublisher(add_base_node(ros), room, "a").publish(TRACKS)

    assert not converted_boxes


def test_topic_that_an_override_latches_reaches_a_later_subscriber(ros, room):
    override = {"qos_overrides./room/a/tracks.publisher.durability": "transient_local"}
    TrackPublisher(add_base_node(ros, **override), room, "a").publish(TRACKS)

    qos = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
    messages = ros.subscribe(RotatedBoxArray, "/room/a/tracks", qos)

    assert len(ros.wait_until(lambda: messages, "the latched tracks")[0].boxes) == 1
