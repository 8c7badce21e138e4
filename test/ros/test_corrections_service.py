"""Corrections from the dashboard node, through the service, to a detector or a pipeline node."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from sensor_msgs.msg import CompressedImage
from std_msgs.msg import Header
from support.common import save_room
from support.dashboards import SESSION_TOKEN, send_request
from support.frames import TWO_PEOPLE_MODEL, make_textured_image
from support.servers import find_free_port

from fisheye_perception.dashboard.session_token import TOKEN_VARIABLE
from fisheye_perception.io.image_codec import encode_jpeg
from fisheye_perception.msg import RotatedBoxArray
from fisheye_perception.pipeline import detection_stage
from fisheye_perception.ros import corrections
from fisheye_perception.ros.conversions import jpeg_to_message
from fisheye_perception.ros.nodes import detector
from fisheye_perception.ros.nodes.dashboard import DashboardNode
from fisheye_perception.ros.nodes.pipeline import PipelineNode
from fisheye_perception.srv import EditCorrections

pytestmark = pytest.mark.usefixtures("steady_clock")


@pytest.fixture
def room_path(tmp_path, monkeypatch):
    for module in (detector, detection_stage):
        monkeypatch.setattr(module, "load_model", lambda *_: TWO_PEOPLE_MODEL)
    cameras = {"door": {"topic": "/door/compressed", "frozen_after": 0}}
    return save_room(tmp_path, {"name": "lab", "cameras": cameras, "rate": 20})


@pytest.fixture
def request_corrections(ros, room_path, monkeypatch):
    """Return a function that sends an HTTP request while the nodes spin, and returns the camera."""
    monkeypatch.setenv(TOKEN_VARIABLE, SESSION_TOKEN)
    monkeypatch.setattr(corrections, "TIMEOUT_SECONDS", 25)
    port = find_free_port()
    ros.add_node(DashboardNode, "/lab", config=room_path, port=port)

    def request_corrections(body=None):
        with ThreadPoolExecutor() as executor:
            token = f"Bearer {SESSION_TOKEN}"
            future = executor.submit(
                send_request, port, "/api/corrections", body, Authorization=token
            )
            ros.wait_until(future.done, "the response")
        return future.result()[1]["cameras"][0]

    return request_corrections


@pytest.mark.parametrize("node_type", [detector.DetectorNode, PipelineNode])
def test_dashboard_corrects_the_detections(ros, room_path, request_corrections, node_type):
    assert "detector is not running" in request_corrections()["error"]
    ros.add_node(node_type, "/lab", config=room_path)
    ros.wait_until(lambda: request_corrections()["corrections"] == [], "the service")
    assert "not live" in request_corrections({"action": "add_all"})["error"]

    messages = ros.subscribe(RotatedBoxArray, "/lab/door/detections")
    publisher = ros.node.create_publisher(CompressedImage, "/door/compressed", 1)
    jpeg = encode_jpeg(make_textured_image(0))
    ros.node.create_timer(0.05, lambda: publisher.publish(jpeg_to_message(Header(), jpeg)))
    ros.wait_until(lambda: messages, "detections")
    box = [70 / 256, 0.5, 20 / 256, 40 / 256, 90]
    [correction] = request_corrections({"action": "add_box", "camera": "door", "box": box})[
        "corrections"
    ]
    assert (correction["xywha"], correction["is_active"]) == (box, True)
    ros.wait_until(lambda: [box.center_x for box in messages[-1].boxes] == [190], "one box")

    assert request_corrections({"action": "remove", "ids": [correction["id"]]})["corrections"] == []
    ros.wait_until(lambda: len(messages[-1].boxes) == 2, "both boxes")


def test_undefined_action_is_refused(ros, room_path):
    ros.add_node(detector.DetectorNode, "/lab", config=room_path)
    response = ros.call_service(EditCorrections, "/lab/door/edit_corrections", action=9)
    assert (response.success, response.message) == (False, "`action` is 9; expected 0 to 4")
