"""Offline, separate, composed and replayed runs of one bag must give the same results."""

import hashlib
from contextlib import closing
from dataclasses import replace
from functools import partial

import pytest
from rclpy.serialization import deserialize_message
from sensor_msgs.msg import CompressedImage
from support.bags import START_TIME
from support.common import parse_csv, read_demo_config, read_demo_images, run_cli, save_room
from support.ros import LATCHED_HISTORY, TIMEOUT_SECONDS
from support.ros_rooms import get_demo_camera, start_room

from fisheye_perception.bags.messages import COMPRESSED_IMAGE_TYPE, serialize_jpeg
from fisheye_perception.bags.reader import BagReader
from fisheye_perception.bags.writer import BagWriter
from fisheye_perception.config.loader import load_room_config
from fisheye_perception.detection.onnx_engine import OnnxEngine
from fisheye_perception.io.image_codec import encode_jpeg
from fisheye_perception.msg import Activity
from fisheye_perception.pipeline.pipeline import Pipeline
from fisheye_perception.ros.conversions import occupancy_from_message
from fisheye_perception.ros.nodes.base import BaseNode
from fisheye_perception.ros.nodes.pipeline import PipelineNode
from fisheye_perception.timing import get_camera_timeout
from fisheye_perception.types import Status

PERIOD_COUNT = 28
# Periods without frames: first of one camera, and later of both.
OUTAGES = {"a": range(15, 20), "b": [*range(5, 10), *range(15, 20)]}
DEMO_CAMERAS = {"a": "camera_1", "b": "camera_2"}
DEEP_QUEUE = {"qos_overrides./classroom/activity.publisher.depth": 200}


@pytest.fixture(scope="module", autouse=True)
def _cache_network_outputs():
    """Every run sends the same inputs to the network, unless the runs differ."""

    def run_cached(engine, image):
        key = image.shape, hashlib.sha1(image.tobytes()).digest()
        if key not in outputs:
            outputs[key] = run_network(engine, image)
        return outputs[key].copy()

    outputs = {}
    run_network = OnnxEngine.__call__
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(OnnxEngine, "__call__", run_cached)
        yield


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    cameras = {name: get_demo_camera(demo, f"/{name}") for name, demo in DEMO_CAMERAS.items()}
    overrides = {"cameras": cameras, "capacity": 9, "dashboard": False, "history": False}
    return save_room(tmp_path_factory.mktemp("room"), read_demo_config() | overrides)


@pytest.fixture(scope="module")
def bag(config):
    clips = {
        name: read_demo_images(demo, PERIOD_COUNT, 12, 2) for name, demo in DEMO_CAMERAS.items()
    }
    with closing(BagWriter(config.with_name("bag"), "mcap")) as writer:
        for index in range(PERIOD_COUNT):
            timestamp = START_TIME + index / 2
            for name in (name for name in clips if index not in OUTAGES[name]):
                data = serialize_jpeg(timestamp, name, encode_jpeg(clips[name][index]))
                writer.write(f"/{name}", COMPRESSED_IMAGE_TYPE, data, round(timestamp * 1e9))
    return config.with_name("bag")


@pytest.fixture(scope="module")
def offline_results(config, bag):
    room = load_room_config(config)
    results = Pipeline(room, thread_count=1).run(BagReader(bag, room).read_frame_batches())
    return [normalize(result.occupancy) for result in results]


def normalize(occupancy):
    """Remove what no message carries, and the time at which an outage was noticed."""
    zones = tuple(replace(zone, completed_dwells=()) for zone in occupancy.zones)
    timestamp = 0 if occupancy.status == Status.UNKNOWN else occupancy.timestamp
    return replace(occupancy, zones=zones, timestamp=timestamp)


def read_results(messages):
    """Omit the UNKNOWN that a node publishes at its start."""
    return [normalize(occupancy_from_message(message)) for message in messages[1:]]


def test_bag_covers_every_status_and_an_alert_that_the_outage_clears(offline_results):
    statuses = [occupancy.status for occupancy in offline_results]
    outage_index = statuses.index(Status.UNKNOWN)

    assert set(statuses) == set(Status)
    assert offline_results[outage_index - 1].over_capacity
    assert not offline_results[outage_index].over_capacity
    assert offline_results[-1].over_capacity


def test_count_command_equals_the_pipeline(config, bag, offline_results):
    rows = parse_csv(run_cli("count", config, "--bag", bag))

    expected = [(str(o.count or ""), o.status.name) for o in offline_results]
    assert [(row["count"], row["status"]) for row in rows] == expected


@pytest.mark.parametrize("is_composed", [False, True], ids=["separate", "composed"])
def test_live_nodes_equal_offline(
    ros, monkeypatch, steady_clock, config, bag, offline_results, is_composed
):
    monkeypatch.setattr(BaseNode, "get_ros_time", lambda _: steady_clock.now)
    steady_clock.now = START_TIME
    activity = ros.subscribe(Activity, "/classroom/activity", LATCHED_HISTORY)
    publishers = {name: ros.node.create_publisher(CompressedImage, f"/{name}", 1) for name in "ab"}
    nodes = start_room(ros, config, is_composed, **DEEP_QUEUE)
    last_node = nodes["/classroom/pipeline" if is_composed else "/classroom/fusion"]
    outputs = [p for node in nodes.values() for p in node.publishers if p.topic.endswith("tracks")]
    connected = [*publishers.values(), *([] if is_composed else outputs)]
    ros.wait_until(lambda: activity and all(p.get_subscription_count() for p in connected))

    messages = BagReader(bag, load_room_config(config)).read_messages()
    for count, message in enumerate(messages, 1):
        is_outage = message.frame.timestamp - steady_clock.now > get_camera_timeout(2)
        steady_clock.now = message.frame.timestamp
        if is_outage:
            ros.wait_until(lambda: activity[-1].occupancy.status == Status.UNKNOWN, "UNKNOWN")
        publishers[message.camera_name].publish(deserialize_message(message.data, CompressedImage))
        ros.wait_until(lambda n=count: last_node.get_message_counts()[0] == n, f"frame {count}")

    ros.wait_until(lambda: len(activity) > len(offline_results), "the last result")
    assert read_results(activity) == offline_results


def test_replay_equals_offline(ros, config, bag, offline_results):
    activity = ros.subscribe(Activity, "/classroom/activity", LATCHED_HISTORY)
    create_player = partial(PipelineNode, plays_bag=True)
    ros.add_node(create_player, config=config, bag=bag, rate=0.0, threads=1, **DEEP_QUEUE)

    with pytest.raises(SystemExit, match="0"):
        ros.spin_for(TIMEOUT_SECONDS)

    ros.wait_until(lambda: len(activity) > len(offline_results), "the last result")
    assert read_results(activity) == offline_results
