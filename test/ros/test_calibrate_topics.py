import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from sensor_msgs.msg import CompressedImage
from support.common import ROOT_DIRECTORY

from fisheye_perception.calibration import capture
from fisheye_perception.cli.calibrate import capture_room
from fisheye_perception.config.loader import parse_room_config
from fisheye_perception.errors import InputError
from fisheye_perception.io.image_codec import encode_jpeg
from fisheye_perception.ros.conversions import jpeg_to_message, make_header


def test_launched_capture_reads_external_and_driver_topics(ros, demo_image, tmp_path, monkeypatch):
    jpeg = encode_jpeg(demo_image)
    topics = ["/usb_cam/compressed", "/east/room/b/image_raw/compressed"]
    publishers = [ros.node.create_publisher(CompressedImage, topic, 1) for topic in topics]

    def publish():
        message = jpeg_to_message(make_header(time.time(), "camera"), jpeg)
        for publisher in publishers:
            publisher.publish(message)

    add_observation = capture.CalibrationDataset.add_observation

    def interrupt_after_common_period(dataset, name, observation):
        add_observation(dataset, name, observation)
        with suppress(InputError):
            dataset.get_frame_sets()
            raise KeyboardInterrupt

    monkeypatch.setattr(
        capture.CalibrationDataset, "add_observation", interrupt_after_common_period
    )
    monkeypatch.setattr(capture, "STARTUP_TIMEOUT_SECONDS", 40)
    ros.node.create_timer(0.1, publish)
    cameras = {
        "a": {"topic": "/usb_cam/compressed", "frozen_after": 0},
        "b": {"source": "/dev/video9", "frozen_after": 0},
    }
    room = parse_room_config({"cameras": cameras}, tmp_path, allow_uncalibrated=True)
    room = room.with_namespace("east")

    with ThreadPoolExecutor() as pool:
        future = pool.submit(capture_room, room, max_duration=40, is_launched=True)
        ros.wait_until(future.done, timeout=100)

    dataset = future.result()
    observations = next(
        s.observations for s in dataset.get_frame_sets() if len(s.observations) == 2
    )
    assert min(len(observation.boxes) for observation in observations.values()) >= 6
    assert list(dataset.get_image_circles()) == ["a", "b"]


def test_topic_without_publisher_is_named_and_ctrl_c_ends_capture(tmp_path):
    (path := tmp_path / "room.yaml").write_text("cameras: {a: {topic: /nothing}}")
    command = [
        sys.executable,
        ROOT_DIRECTORY / "scripts/fisheye",
        "calibrate",
        path,
        "--height",
        "3",
    ]

    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert "/nothing has no publisher" in process.stderr.readline()
        process.send_signal(signal.SIGINT)
        assert process.stderr.read() == "error: a: sent no frame\n"

    assert list(tmp_path.iterdir()) == [path]
