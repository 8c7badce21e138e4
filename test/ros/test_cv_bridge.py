"""Images that cv_bridge encodes or decodes. Its build is the sourced ROS's, or else Debian's."""

import time

import cv2
import numpy as np
import pytest
from sensor_msgs.msg import CompressedImage, Image
from support.common import make_boxes, read_demo_images
from support.cv_bridge_peer import start_cv_bridge
from support.images import convert_from_bgr
from support.ros_rooms import save_test_room

from fisheye_perception.config.loader import load_room_config
from fisheye_perception.errors import InputError
from fisheye_perception.io.frame import Frame
from fisheye_perception.msg import RotatedBoxArray
from fisheye_perception.ros.conversions import frame_from_message, make_header
from fisheye_perception.ros.nodes.base import BaseNode
from fisheye_perception.ros.nodes.detector import DetectorNode
from fisheye_perception.ros.publishers import DetectionPublisher, ImagePublisher
from fisheye_perception.types import CameraObservation

SIDE = 64
RAMP = np.linspace(0, 60, SIDE).astype(np.uint8)
# Each channel has other levels, so a swap, a flip or a shear exceeds the tolerance.
IMAGE = np.dstack(np.broadcast_arrays(20 + RAMP, 100 + RAMP[:, None], 240 - RAMP))
GRAY_IMAGE = cv2.cvtColor(cv2.cvtColor(IMAGE, cv2.COLOR_BGR2GRAY), cv2.COLOR_GRAY2BGR)


@pytest.fixture(scope="module")
def call_bridge():
    with start_cv_bridge() as call:
        if not call:
            pytest.skip("cv_bridge is not installed: apt-get install python3-cv-bridge")
        yield call


def get_pixels(encoding):
    return convert_from_bgr(IMAGE, encoding).reshape(SIDE, SIDE, -1).squeeze()


def assert_similar(actual, expected):
    assert actual.shape == expected.shape
    assert np.abs(actual.astype(int) - expected).mean() < 2.5


def assert_decodes(message, encoding):
    expected = GRAY_IMAGE if encoding.startswith("mono") else IMAGE
    assert_similar(frame_from_message(message, 1.0).decode_image(), expected)


@pytest.mark.parametrize(
    "encoding",
    [
        name + bits
        for name in ("bgr", "rgb", "bgra", "rgba", "mono", "bayer_rggb", "bayer_gbrg")
        for bits in ("8", "16")
    ],
)
def test_raw_encoding_is_decoded(call_bridge, encoding):
    assert_decodes(call_bridge("cv2_to_imgmsg", get_pixels(encoding), encoding), encoding)


def test_yuv422_is_decoded_as_cv_bridge_does(call_bridge):
    message = call_bridge("cv2_to_imgmsg", get_pixels("uyvy"), "yuv422")
    expected = call_bridge("imgmsg_to_cv2", message, "bgr8")
    assert_similar(frame_from_message(message, 1.0).decode_image(), expected)


@pytest.mark.parametrize("encoding", ["mono8", "bgr8", "bgra8", "bgr16", "bgra16"])
def test_default_passthrough_encoding_is_decoded(call_bridge, encoding):
    assert_decodes(call_bridge("cv2_to_imgmsg", get_pixels(encoding), "passthrough"), encoding)


@pytest.mark.parametrize(("dtype", "encoding"), [(np.uint16, "16UC1"), (np.float32, "32FC1")])
def test_depth_image_is_rejected_by_its_encoding(call_bridge, dtype, encoding):
    message = call_bridge("cv2_to_imgmsg", np.ones((SIDE, SIDE), dtype), "passthrough")
    with pytest.raises(InputError, match=encoding):
        frame_from_message(message, 1.0).decode_image()


@pytest.mark.parametrize(
    ("file_format", "encoding"),
    [
        *((name, "bgr8") for name in ("jpg", "jpeg", "png", "bmp", "tif", "jp2", "ppm")),
        *(("jpg", "mono8"), ("pgm", "mono8"), ("png", "bgra8"), ("png", "mono16")),
    ],
)
def test_compressed_format_is_decoded(call_bridge, file_format, encoding):
    message = call_bridge("cv2_to_compressed_imgmsg", get_pixels(encoding), file_format)
    assert_decodes(message, encoding)


@pytest.mark.parametrize(
    ("format_field", "stored_encoding"),
    [
        ("rgb8; jpeg compressed bgr8", "bgr8"),
        ("bgra8; png compressed bgr8", "bgr8"),
        ("mono8; jpeg compressed mono8", "mono8"),
        ("rgb16; png compressed bgr16", "bgr16"),
        ("bayer_grbg8; png compressed ", "bayer_grbg8"),
        ("bgr8; tiff compressed ", "bgr8"),
        ("rgb8; tiff compressed ", "rgb8"),
        ("rgba8; tiff compressed ", "rgba8"),
    ],
)
def test_image_transport_format_is_decoded(call_bridge, format_field, stored_encoding):
    file_format = format_field.split()[1]
    message = call_bridge("cv2_to_compressed_imgmsg", get_pixels(stored_encoding), file_format)
    message.format = format_field
    assert_decodes(message, stored_encoding)


def test_detector_finds_people_in_an_image_from_cv_bridge(ros, tmp_path, call_bridge):
    (image,) = read_demo_images("camera_1", 1)
    message = call_bridge("cv2_to_imgmsg", image, "passthrough")
    ros.add_node(DetectorNode, config=save_test_room(tmp_path), threads=1)
    publisher = ros.node.create_publisher(Image, "/camera", 1)
    detections = ros.subscribe(RotatedBoxArray, "/room/a/detections")

    def publish_image():
        message.header = make_header(time.time(), "camera")
        publisher.publish(message)

    ros.node.create_timer(0.25, publish_image)

    ros.wait_until(lambda: any(entry.boxes for entry in detections), "a detection")


@pytest.mark.parametrize(
    ("topic", "message_type", "method_name"),
    [
        ("image_raw", Image, "imgmsg_to_cv2"),
        ("image_raw/compressed", CompressedImage, "compressed_imgmsg_to_cv2"),
        ("debug/compressed", CompressedImage, "compressed_imgmsg_to_cv2"),
    ],
)
def test_published_image_is_decoded(ros, tmp_path, call_bridge, topic, message_type, method_name):
    room = load_room_config(save_test_room(tmp_path))
    node = ros.add_node(lambda **options: BaseNode("publisher", **options))
    image_publisher = ImagePublisher(node, room, "a")
    detection_publisher = DetectionPublisher(node, room, "a")
    image = IMAGE[:, :50]  # not square, and its rows are not a multiple of four bytes
    messages = ros.subscribe(message_type, f"/room/a/{topic}")

    def publish_images():
        image_publisher.publish(Frame(1.0, "1.jpg", lambda: image, make_header(1.0, "a")))
        detection_publisher.publish(CameraObservation(1.0, make_boxes([], 0.9), image=image))
        return messages

    message = ros.wait_until(publish_images, "an image")[0]

    assert_similar(call_bridge(method_name, message, "passthrough"), image)
    assert_similar(call_bridge(method_name, message, "rgb8"), image[..., ::-1])
