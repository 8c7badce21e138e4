"""Bags made from the demo or from numbered payloads, and their readers."""

from contextlib import closing

import numpy as np
from rosbags.highlevel import AnyReader
from rosbags.rosbag2 import Writer
from rosbags.typesys import Stores, get_typestore
from support.common import (
    ROOT_DIRECTORY,
    make_boxes,
    read_demo_config,
    read_demo_images,
    read_demo_labels,
    save_room,
)

from fisheye_perception.bags.messages import (
    BOX_ARRAY_TYPE,
    COMPRESSED_IMAGE_TYPE,
    serialize_boxes,
    serialize_jpeg,
)
from fisheye_perception.bags.reader import BagReader
from fisheye_perception.bags.writer import BagWriter
from fisheye_perception.config.loader import parse_room_config
from fisheye_perception.io.image_codec import encode_jpeg

START_TIME = 1_700_000_000
FIRST_FRAME_INDEX = 32  # people enter the demo room from here on
IMAGE_TOPIC = "/room/a/image_raw/compressed"
TYPESTORE = get_typestore(Stores.LATEST)


def write_demo_bag(path, storage, topics, frame_count, corrupt_message=lambda index, message: None):
    """Write demo images at 4 fps. A topic is raw unless its name ends in `compressed`."""
    clips = {
        topic: read_demo_images(camera, frame_count, FIRST_FRAME_INDEX)
        for camera, topic in topics.items()
    }
    connections = {}
    with Writer(path, version=8, storage_plugin=storage) as writer:
        for index in range(frame_count):
            time_ns = START_TIME * 10**9 + index * 250_000_000
            for topic, images in clips.items():
                message = _make_image_message(topic, images[index], time_ns)
                corrupt_message(index, message)
                type_name = message.__msgtype__
                if topic not in connections:
                    connections[topic] = writer.add_connection(
                        topic, type_name, typestore=TYPESTORE
                    )
                data = TYPESTORE.serialize_cdr(message, type_name)
                writer.write(connections[topic], time_ns + 10**7, data)
    return path


def _make_image_message(topic, image, time_ns):
    types = TYPESTORE.types
    stamp = types["builtin_interfaces/msg/Time"](*divmod(time_ns, 10**9))
    header = types["std_msgs/msg/Header"](stamp, "camera")
    if topic.endswith("compressed"):
        jpeg = np.frombuffer(encode_jpeg(image), np.uint8)
        return types["sensor_msgs/msg/CompressedImage"](header, "jpeg", jpeg)
    return types["sensor_msgs/msg/Image"](header, 1024, 1024, "bgr8", 0, 3072, image.ravel())


def write_box_bag(path, camera_names, duration, start_time=START_TIME, gap=()):
    """Write the demo's labels as detections at 2 fps, except for the seconds in `gap`."""
    labels = {name: read_demo_labels(name)[FIRST_FRAME_INDEX::2] for name in camera_names}
    with closing(BagWriter(path, "mcap")) as bag:
        for index in range(duration * 2):
            for name in camera_names if index // 2 not in gap else ():
                boxes = make_boxes(labels[name][index].boxes.xywha)
                data = serialize_boxes(start_time + index / 2, name, boxes)
                topic = f"/classroom/{name}/detections"
                bag.write(topic, BOX_ARRAY_TYPE, data, round(start_time * 1e9))
    return path


def read_bag_messages(path):
    """Return each topic's messages, deserialized with the definitions stored in the bag."""
    messages = {}
    with AnyReader([path]) as reader:
        for connection, _, data in reader.messages():
            message = reader.deserialize(data, connection.msgtype)
            messages.setdefault(connection.topic, []).append(message)
    return messages


def write_single_camera_room(directory, **overrides):
    """Write the demo's room file with only its first camera."""
    raw_config = read_demo_config() | {"dashboard": False, "history": False}
    raw_config["cameras"] = {"camera_1": raw_config["cameras"]["camera_1"]}
    return save_room(directory, raw_config | overrides)


def make_uncalibrated_room(camera_names="a"):
    """Return a room named `room`. `camera_names` are separated by spaces."""
    cameras = {name: {"source": f"{name}.mp4"} for name in camera_names.split()}
    return parse_room_config({"cameras": cameras}, ROOT_DIRECTORY, allow_uncalibrated=True)


def write_periods(bag, periods, size=3000):
    """Write a message for each period at 2 fps, whose payload is the period's index."""
    for period in periods:
        data = serialize_jpeg(START_TIME + period / 2, "", bytes([period]) * size)
        time_ns = START_TIME * 10**9 + period * 500_000_000
        bag.write(IMAGE_TOPIC, COMPRESSED_IMAGE_TYPE, data, time_ns)


def read_periods(path):
    """Return the indices that `write_periods` wrote."""
    messages = BagReader(path, make_uncalibrated_room()).read_messages()
    return [message.frame.load()[0] for message in messages]
