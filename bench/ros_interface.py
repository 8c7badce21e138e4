"""Times the ROS interface of a composed room: `./run python bench/ros_interface.py`.

The people are simulated, and the times exclude the stages, whose results are computed beforehand.
"""

import time
from functools import partial

import cyclopts
from fusion import make_hall
from rclpy.executors import SingleThreadedExecutor
from rclpy.node import Node

from fisheye_perception.benchmark.timer import Benchmark
from fisheye_perception.benchmark.workload import find_demo_config
from fisheye_perception.config.loader import load_room_config
from fisheye_perception.config.room import RoomConfig
from fisheye_perception.pipeline.fusion_stage import FusionStage
from fisheye_perception.ros import publishers
from fisheye_perception.ros.nodes.base import BaseNode
from fisheye_perception.ros.nodes.detector import CameraTopics
from fisheye_perception.ros.process import initialize_ros
from fisheye_perception.simulation.synthetic_tracks import DEFAULT_PERSON_COUNT, generate_tracks

IDLE_SECONDS = 3.0
# The factors by which the demo's cameras, people and zones are multiplied.
SCALES = [(1, 1, 1), (10, 1, 1), (1, 10, 1), (1, 1, 10), (10, 10, 10)]


def measure_interface(*, frames: int = 10) -> None:
    """Print CPU milliseconds per period: of the executor, and of publishing the results."""
    demo = load_room_config(find_demo_config())
    print("cameras people zones  executor  unsubscribed  subscribed")
    with initialize_ros(handles_images=True):
        for camera_factor, person_factor, zone_factor in SCALES:
            zones = {
                f"{name}_{index}": zone
                for name, zone in demo.zones.items()
                for index in range(zone_factor)
            }
            room = make_hall(demo, len(demo.cameras), camera_factor)
            room = room.model_copy(update={"zones": zones, "vision_msgs": True})
            person_count = DEFAULT_PERSON_COUNT * person_factor
            times = measure_room(room, person_count, frames)
            row = (len(room.cameras), person_count, len(zones), *times)
            print("{:7}{:7}{:6}{:10.1f}{:14.1f}{:12.1f}".format(*row), flush=True)


def measure_room(room: RoomConfig, person_count: int, frame_count: int) -> list[float]:
    """Return the three times of one row."""
    frame_sets = generate_tracks(room, person_count, frame_count, room.rate)
    results = list(map(FusionStage(room).fuse, frame_sets))
    node = BaseNode("pipeline")
    CameraTopics(node, room, list(room.cameras), lambda *_: None)
    room_publisher = publishers.RoomPublisher(node, room)
    camera_publishers = [
        (name, publishers.TrackPublisher(node, room, name)) for name in room.cameras
    ]
    camera_publishers += [
        (name, publishers.DetectionPublisher(node, room, name)) for name in room.cameras
    ]
    for name in room.cameras:
        publishers.ImagePublisher(node, room, name)

    def publish_results() -> None:
        for frame_set, result in zip(frame_sets, results, strict=True):
            for name, publisher in camera_publishers:
                publisher.publish(frame_set.observations[name])
            room_publisher.publish(result, room)

    benchmarks = [
        Benchmark(partial(spin_node, node, room), round(IDLE_SECONDS * room.rate)),
        Benchmark(publish_results, frame_count),
        Benchmark(publish_results, frame_count, partial(subscribe_to_all_topics, node)),
    ]
    times = [benchmark.run(time.thread_time).cpu_ms for benchmark in benchmarks]
    node.destroy_node()
    return times


def spin_node(node: Node, room: RoomConfig) -> None:
    """Spin for `IDLE_SECONDS`, with one wakeup for each frame of each camera."""
    timer = node.create_timer(1 / room.rate / len(room.cameras), lambda: None)
    deadline = time.monotonic() + IDLE_SECONDS
    with SingleThreadedExecutor() as executor:
        executor.add_node(node)
        while time.monotonic() < deadline:
            executor.spin_once()
    node.destroy_timer(timer)


def subscribe_to_all_topics(node: Node) -> None:
    """Subscribe to every topic that `node` publishes."""
    for publisher in list(node.publishers):
        node.create_subscription(publisher.msg_type, publisher.topic_name, lambda _: None, 1)


if __name__ == "__main__":
    cyclopts.run(measure_interface)
