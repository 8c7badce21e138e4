"""The commands' subscriptions, and `fisheye record` beside a running room."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest
from support.bags import read_bag_messages
from support.common import ROOT_DIRECTORY, wait_until
from support.ros_rooms import (
    INITIAL_PERSON_COUNT,
    FakeCameraDriver,
    get_initial_demo_images,
    save_test_room,
    start_room,
)
from support.servers import PASSWORD, serve_mjpeg_camera

from fisheye_perception.errors import InputError
from fisheye_perception.io.image_codec import encode_jpeg
from fisheye_perception.msg import RotatedBoxArray
from fisheye_perception.ros import client

RECORD_COMMAND = [sys.executable, ROOT_DIRECTORY / "scripts/fisheye", "record"]


def record_while_spinning(ros, config, output, *options):
    command = [*RECORD_COMMAND, config, "-o", output, "--seconds", "2", *options]
    with subprocess.Popen(command) as process:
        try:
            ros.wait_until(lambda: process.poll() is not None, "the end of the recording")
        finally:
            process.kill()
    assert process.returncode == 0
    return read_bag_messages(output)


def test_topic_source_yields_the_published_frames(ros):
    FakeCameraDriver(ros)

    with client.open_topic_sources({"a": "/camera"}, 2) as sources, ThreadPoolExecutor() as pool:
        future = pool.submit(list, islice(sources["a"].read_frames(), 2))
        ros.wait_until(future.done, "two frames")

    first, second = future.result()
    assert first.timestamp < second.timestamp
    assert first.decode_image().shape == get_initial_demo_images()[0].shape


def test_topic_source_names_a_topic_without_a_publisher(ros, monkeypatch):
    monkeypatch.setattr(client, "DISCOVERY_SECONDS", -1)

    with (
        client.open_topic_sources({"a": "/none"}, 2) as sources,
        pytest.raises(InputError, match="/none has no publisher"),
    ):
        next(sources["a"].read_frames())


def test_record_takes_images_from_a_running_driver(ros, tmp_path):
    driver = FakeCameraDriver(ros, "/room/a/image_raw/compressed")
    config = save_test_room(tmp_path, {"a": {"source": "absent.mp4"}})  # must not be opened

    messages = record_while_spinning(ros, config, tmp_path / "bag")

    recorded = {message.data.tobytes() for message in messages["/room/a/image_raw/compressed"]}
    assert set() < recorded <= {message.data.tobytes() for message in driver.messages}


def test_record_takes_detections_from_a_running_detector(ros, tmp_path):
    def get_scores(box_messages):
        return {tuple(box.score for box in message.boxes) for message in box_messages}

    config = save_test_room(tmp_path)
    start_room(ros, config)
    FakeCameraDriver(ros)
    published = ros.subscribe(RotatedBoxArray, "/room/a/detections")

    messages = record_while_spinning(ros, config, tmp_path / "bag", "--detections-only")

    assert list(messages) == ["/room/a/detections"]
    recorded = get_scores(messages["/room/a/detections"])
    assert any(recorded)
    assert ros.wait_until(lambda: recorded <= get_scores(published), "the recorded messages")


def test_record_without_a_launch_saves_no_secret_or_image_and_ends_on_sigterm(demo_image, tmp_path):
    bag = tmp_path / "bag"
    with serve_mjpeg_camera(encode_jpeg(demo_image)) as url:
        source = url.replace("://", f"://admin:{PASSWORD}@")
        config = save_test_room(tmp_path, {"a": {"source": source}})
        command = [*RECORD_COMMAND, config, "-o", bag, "--detections-only"]
        with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
            try:
                wait_until(lambda: sum(f.stat().st_size for f in bag.glob("*.mcap")) > 1000, 90)
            finally:
                process.terminate()
            error_output = process.communicate(timeout=60)[1]

    content = b"".join(path.read_bytes() for path in bag.iterdir())
    assert (process.returncode, b"JFIF" in content) == (0, False)
    assert PASSWORD.encode() not in error_output + content
    (messages,) = read_bag_messages(bag).values()
    box_count = sum(box.score > 0.4 for box in messages[0].boxes)
    assert box_count == pytest.approx(INITIAL_PERSON_COUNT, abs=1)
