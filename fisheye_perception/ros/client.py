"""Subscriptions for the commands that run beside a launch, or beside another camera driver."""

import math
import os
import queue
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress

import rclpy
from rclpy.executors import SingleThreadedExecutor
from rclpy.node import Node
from rclpy.qos import QoSProfile, ReliabilityPolicy
from rclpy.serialization import serialize_message
from sensor_msgs.msg import CompressedImage, Image

from fisheye_perception.bags.messages import BOX_ARRAY_TYPE, FAULTS_TYPE, SerializedMessage
from fisheye_perception.bags.topics import get_fault_topic
from fisheye_perception.errors import InputError
from fisheye_perception.io.frame import Frame
from fisheye_perception.msg import CameraFaults, RotatedBoxArray
from fisheye_perception.ros.conversions import frame_from_message, stamp_to_seconds
from fisheye_perception.ros.qos import (
    BOX_QUEUE_DEPTH,
    get_transport_variables,
    override_environment,
)
from fisheye_perception.ros.subscribers import IMAGE_TYPES, ImageSubscriber, poll_publishers
from fisheye_perception.timing import Sampler, get_camera_timeout

DISCOVERY_SECONDS = 4.0
DISCOVERY_IDLE_SECONDS = 1.5  # discovery is complete after this long without a new topic
DISCOVERY_TIMEOUT_SECONDS = 10.0
RECORDING_QUEUE_DEPTH = 10  # images
_TYPE_NAMES = {type_: name for name, type_ in IMAGE_TYPES.items()}


@contextmanager
def open_client_node() -> Iterator[Node]:
    """Yield a node that spins in a thread, in a context that installs no signal handlers."""
    context = rclpy.Context()
    with override_environment(get_transport_variables()):
        rclpy.init(args=[], context=context)
        node = Node(f"fisheye_{os.getpid()}", context=context, start_parameter_services=False)
    executor = SingleThreadedExecutor(context=context)
    executor.add_node(node)
    stop = threading.Event()

    def spin() -> None:
        while not stop.is_set():
            executor.spin_once(timeout_sec=0.1)

    thread = threading.Thread(target=spin, daemon=True)
    thread.start()
    try:
        yield node
    finally:
        stop.set()
        thread.join()
        executor.shutdown()
        node.destroy_node()
        context.shutdown()


def find_published_topics(node: Node, topics: Collection[str]) -> set[str]:
    """Return the topics that have a publisher, once all have one or discovery is complete."""
    start_time = change_time = time.monotonic()
    topic_count = None
    while True:
        now = time.monotonic()
        published = {topic for topic in topics if node.count_publishers(topic)}
        deadline = min(change_time + DISCOVERY_IDLE_SECONDS, start_time + DISCOVERY_TIMEOUT_SECONDS)
        if published == set(topics) or now > deadline:
            return published
        if topic_count != (topic_count := len(node.get_topic_names_and_types())):
            change_time = now
        time.sleep(0.05)


class TopicSource:
    """An image topic as a live `Source`."""

    frame_count = None
    duration = math.inf

    def __init__(self, node: Node, topic: str, fps: float) -> None:
        self.fps = fps
        self._is_closed = False
        self._frames: queue.Queue[Frame] = queue.Queue(2)
        self._subscriber = ImageSubscriber(node, topic, self._on_image)
        poll_publishers(node, [self._subscriber])

    def read_frames(self) -> Iterator[Frame]:
        """Yield frames. Raise InputError when the topic times out before `close`."""
        with suppress(queue.Empty):
            while True:
                yield self._frames.get(timeout=DISCOVERY_SECONDS + get_camera_timeout(self.fps))
        if not self._is_closed:
            raise InputError(self._subscriber.diagnose_timeout())

    def close(self) -> None:
        """Call this before the node is destroyed."""
        self._is_closed = True

    def _on_image(self, message: Image | CompressedImage) -> None:
        with suppress(queue.Full):
            self._frames.put_nowait(frame_from_message(message, time.time()))


@contextmanager
def open_topic_sources(topics: dict[str, str], fps: float) -> Iterator[dict[str, TopicSource]]:
    """Yield a source for each entry of `topics`, which maps camera names to image topics."""
    with open_client_node() as node, ExitStack() as stack:
        yield {
            camera_name: stack.enter_context(closing(TopicSource(node, topic, fps)))
            for camera_name, topic in topics.items()
        }


class TopicRecorder:
    """Serializes the first message of each period, which is the one that is counted."""

    def __init__(
        self,
        camera_name: str,
        topic: str,
        rate: float,
        on_message: Callable[[SerializedMessage], None],
    ) -> None:
        self._camera_name = camera_name
        self._topic = topic
        self._on_message = on_message
        self._sampler = Sampler(rate)

    def subscribe_to_images(self, node: Node) -> Callable[[], str]:
        """Subscribe, and return a function that gives the likely reason for a timeout."""
        subscriber = ImageSubscriber(node, self._topic, self._record, depth=RECORDING_QUEUE_DEPTH)
        poll_publishers(node, [subscriber])
        return subscriber.diagnose_timeout

    def subscribe_to_boxes(self, node: Node) -> Callable[[], str]:
        """Subscribe, also to the faults. Return a function that gives the reason for a timeout."""
        publishers = node.get_publishers_info_by_topic(self._topic)
        policies = [info.qos_profile.reliability for info in publishers]
        # Best effort, the higher value, matches either policy.
        reliability = max(policies, default=ReliabilityPolicy.RELIABLE)
        qos = QoSProfile(depth=BOX_QUEUE_DEPTH, reliability=reliability)
        node.create_subscription(
            CameraFaults, get_fault_topic(self._topic), self._record_faults, qos
        )
        node.create_subscription(RotatedBoxArray, self._topic, self._record, qos)
        return lambda: f"no messages on {self._topic}: the room is paused, or its camera is down"

    def _record_faults(self, message: CameraFaults) -> None:
        topic = get_fault_topic(self._topic)
        timestamp = stamp_to_seconds(message.header.stamp)
        data = serialize_message(message)
        self._on_message(SerializedMessage(self._camera_name, topic, FAULTS_TYPE, timestamp, data))

    def _record(self, message: Image | CompressedImage | RotatedBoxArray) -> None:
        timestamp = stamp_to_seconds(message.header.stamp) or time.time()
        if self._sampler.try_accept(timestamp):
            type_name = _TYPE_NAMES.get(type(message), BOX_ARRAY_TYPE)
            data = serialize_message(message)
            self._on_message(
                SerializedMessage(self._camera_name, self._topic, type_name, timestamp, data)
            )
