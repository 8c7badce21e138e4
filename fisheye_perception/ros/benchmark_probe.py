"""The ROS side of the benchmarks: isolated node processes, and probes on their topics."""

import os
import queue
import socket
import subprocess
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ament_index_python import PackageNotFoundError, get_package_prefix
from rclpy.node import Node
from rclpy.serialization import deserialize_message
from sensor_msgs.msg import CameraInfo, CompressedImage
from std_msgs.msg import Header

from fisheye_perception.errors import InputError
from fisheye_perception.msg import Occupancy, RotatedBoxArray
from fisheye_perception.ros import conversions
from fisheye_perception.ros.client import open_client_node
from fisheye_perception.ros.launch.node_spec import NodeSpec
from fisheye_perception.ros.process import EXIT_WITH_PARENT_PREFIX, PACKAGE_NAME
from fisheye_perception.ros.qos import DISCOVERY_RANGE_VARIABLE, override_environment
from fisheye_perception.types import Boxes

NODE_TIMEOUT_SECONDS = 120.0  # to start or to respond, which a large model may need
STOP_TIMEOUT_SECONDS = 10.0
DOMAIN_IDS = range(215, 232)  # sites use 0 to 101; these ports also avoid Linux's ephemeral range
# Any of these variables could connect the nodes to another host.
_NETWORK_PREFIXES = ("FASTDDS_", "FASTRTPS_", "CYCLONEDDS_", "ROS_STATIC_PEERS", "ROS_DISCOVERY_")
_MESSAGE_TYPES = {  # by the last part of a topic's name
    "compressed": CompressedImage,
    "camera_info": CameraInfo,
    "detections": RotatedBoxArray,
    "tracks": RotatedBoxArray,
    "occupancy": Occupancy,
}


class NodeProcesses:
    """Running nodes. `client` is a node of their domain that spins in this process."""

    def __init__(self, client: Node) -> None:
        self.client = client
        self._processes: dict[subprocess.Popen[bytes], NodeSpec] = {}

    def start(self, spec: NodeSpec, log_path: Path) -> None:
        """Start a node in its own session, so that Ctrl-C reaches it only through `stop`."""
        try:
            program = Path(get_package_prefix(PACKAGE_NAME), "lib", PACKAGE_NAME, spec.executable)
        except (PackageNotFoundError, OSError):
            raise InputError(f"ROS lacks {PACKAGE_NAME}: source its workspace") from None
        names = ["-r", f"__ns:={spec.namespace}", "-r", f"__node:={spec.name}"]
        arguments = ["--ros-args", *names, *spec.get_ros_arguments()]
        command = [*EXIT_WITH_PARENT_PREFIX.split(), str(program), *arguments]
        with log_path.open("a") as log:
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
            )
        self._processes[process] = spec

    def stop(self, executables: Collection[str]) -> None:
        """Terminate the processes of these executables, and kill those that do not exit."""
        processes = [key for key, spec in self._processes.items() if spec.executable in executables]
        for process in processes:
            process.terminate()
        for process in processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(STOP_TIMEOUT_SECONDS)
            process.kill()
            process.wait()
            del self._processes[process]

    def get_pids(self) -> dict[str, list[int]]:
        """Return the process ids by executable."""
        pids: dict[str, list[int]] = {}
        for process, spec in self._processes.items():
            pids.setdefault(spec.executable, []).append(process.pid)
        return pids

    def is_discovered(self) -> bool:
        """Return whether `client` has discovered every node."""
        expected = {(spec.name, spec.namespace) for spec in self._processes.values()}
        return expected <= set(self.client.get_node_names_and_namespaces())

    def check_running(self) -> None:
        """Raise InputError if a node has exited."""
        for process, spec in self._processes.items():
            if process.poll() is not None:
                raise InputError(f"the node {spec.name} exited with status {process.returncode}")

    def wait_until(self, condition: Callable[[], bool], description: str) -> None:
        """Poll `condition`. Raise InputError on a timeout, or if a node exits."""
        deadline = time.monotonic() + NODE_TIMEOUT_SECONDS
        while not condition():
            self.check_running()
            if time.monotonic() > deadline:
                raise InputError(f"waited {NODE_TIMEOUT_SECONDS:g} s for {description}")
            time.sleep(0.1)


@contextmanager
def start_isolated_nodes(specs: list[NodeSpec], log_directory: Path) -> Iterator[NodeProcesses]:
    """Run nodes in an unused domain, on loopback only."""
    variables = dict.fromkeys(name for name in os.environ if name.startswith(_NETWORK_PREFIXES))
    variables["ROS_DOMAIN_ID"] = str(_find_unused_domain())
    variables["ROS_LOG_DIR"] = str(log_directory)
    variables[DISCOVERY_RANGE_VARIABLE] = "LOCALHOST"
    with override_environment(variables), open_client_node() as client:
        nodes = NodeProcesses(client)
        try:
            for spec in specs:
                nodes.start(spec, log_directory / "nodes.log")
            yield nodes
        finally:
            nodes.stop(nodes.get_pids())


def _find_unused_domain() -> int:
    offset = os.getpid() % len(DOMAIN_IDS)  # so that two benchmarks that start together differ
    for domain_id in [*DOMAIN_IDS[offset:], *DOMAIN_IDS[:offset]]:
        with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as test_socket:
            test_socket.bind(("127.0.0.1", 7410 + 250 * domain_id))  # its first participant's port
            return domain_id
    raise InputError(f"every ROS domain from {DOMAIN_IDS[0]} to {DOMAIN_IDS[-1]} is in use")


@dataclass(frozen=True)
class MessageRecord:
    """One received message. Both times are seconds since 1970."""

    topic: str
    timestamp: float
    receive_time: float
    byte_count: int


class TopicProbe:
    """Records the messages of some topics, except an occupancy that has no count."""

    def __init__(self, node: Node, topics: Iterable[str]) -> None:
        """`node` must spin in another thread."""
        self.active_topics: set[str] = set()
        self._records: queue.SimpleQueue[MessageRecord] = queue.SimpleQueue()
        for topic in topics:
            callback = partial(self._on_message, topic)
            node.create_subscription(_get_message_type(topic), topic, callback, 10, raw=True)

    def pop_messages(self) -> list[MessageRecord]:
        """Return the records since the last call."""
        return [self._records.get() for _ in range(self._records.qsize())]

    def wait_for_timestamp(self, timestamp: float, timeout: float) -> bool:
        """Discard records until one has `timestamp`. Return False after `timeout` seconds."""
        deadline = time.monotonic() + timeout
        with suppress(queue.Empty):
            while True:
                record = self._records.get(timeout=max(deadline - time.monotonic(), 0))
                if abs(record.timestamp - timestamp) <= 1e-3:
                    return True
        return False

    def _on_message(self, topic: str, data: bytes) -> None:
        receive_time = time.time()
        is_occupancy = _get_message_type(topic) is Occupancy
        if is_occupancy and deserialize_message(data, Occupancy).status == Occupancy.UNKNOWN:
            return
        # Every message starts with its header, and the rest is slow to deserialize.
        timestamp = conversions.stamp_to_seconds(deserialize_message(data, Header).stamp)
        self._records.put(MessageRecord(topic, timestamp, receive_time, len(data)))
        self.active_topics.add(topic)


class ClipPublisher:
    """Publishes boxes or JPEGs, by topic, that are converted to messages beforehand."""

    def __init__(self, node: Node, clips: dict[str, list[Boxes] | list[bytes]]) -> None:
        self.frame_count = min(map(len, clips.values()))
        self._streams = [
            (node.create_publisher(_get_message_type(topic), topic, 10), [*map(_to_message, clip)])
            for topic, clip in clips.items()
        ]

    def publish(self, index: int, timestamp: float) -> None:
        """Publish one frame on every topic."""
        for publisher, messages in self._streams:
            messages[index].header = conversions.make_header(timestamp, "")
            publisher.publish(messages[index])


def _get_message_type(topic: str) -> type:
    return _MESSAGE_TYPES[topic.rpartition("/")[2]]


def _to_message(content: Boxes | bytes) -> CompressedImage | RotatedBoxArray:
    if isinstance(content, bytes):
        return conversions.jpeg_to_message(Header(), content)
    return conversions.boxes_to_message(Header(), content)
