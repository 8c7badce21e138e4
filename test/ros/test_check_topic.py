import array
import threading
import time

from support.checks import make_room
from support.common import wait_until

from fisheye_perception.checks.cameras import check_clocks
from fisheye_perception.checks.results import WARNING
from fisheye_perception.cli.check import probe_cameras
from fisheye_perception.io.image_codec import encode_jpeg


def test_check_warns_of_a_topic_with_a_clock_offset(ros, demo_image):
    from sensor_msgs.msg import CompressedImage

    publisher = ros.node.create_publisher(CompressedImage, "/offset/images", 1)
    message = CompressedImage(format="jpeg", data=array.array("B", encode_jpeg(demo_image)))
    room = make_room(camera={"source": None, "topic": "images"}).with_namespace("offset")
    stopped = threading.Event()

    def publish_images():
        while not stopped.wait(0.1):
            stamp = message.header.stamp
            stamp.sec, stamp.nanosec = divmod(time.time_ns() - 1000 * 10**9, 10**9)
            publisher.publish(message)

    def probe_topic():
        probes = probe_cameras(room, ["a"], 1)
        return len(probes["a"].frame_times) > 1 and probes

    (thread := threading.Thread(target=publish_images)).start()
    try:
        probes = wait_until(probe_topic, 60, "two frames")
    finally:
        stopped.set()
        thread.join()

    *_, result = check_clocks(room, probes)
    assert result.status is WARNING
    assert "a: its timestamps are 100" in result.message
