"""The dashboard node in a plain executor, with the test's publishers."""

import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from unittest.mock import Mock

import pytest
from diagnostic_msgs.msg import DiagnosticArray
from geometry_msgs.msg import Point
from sensor_msgs.msg import CompressedImage
from support.common import ROOT_DIRECTORY, save_room, wait_until
from support.dashboards import SESSION_TOKEN, SINGLE_CAMERA_YAML, send_request
from support.ros import LATCHED_HISTORY
from support.servers import PASSWORD, find_free_port

from fisheye_perception import msg
from fisheye_perception.dashboard import state
from fisheye_perception.dashboard.session_token import TOKEN_VARIABLE
from fisheye_perception.errors import InputError
from fisheye_perception.faults import Fault, FaultCode
from fisheye_perception.ros import diagnostics
from fisheye_perception.ros.nodes.camera_driver import CameraDriverNode
from fisheye_perception.ros.nodes.dashboard import DashboardNode

ACTIVITY = msg.Activity(
    occupancy=msg.Occupancy(status=msg.Occupancy.OK, count=1, live_cameras=["door"])
)


@pytest.fixture
def room_path(tmp_path):
    (tmp_path / "room.yaml").write_text(SINGLE_CAMERA_YAML)
    return tmp_path / "room.yaml"


@pytest.fixture
def get_content(ros, room_path, steady_clock, monkeypatch):
    """Start the node for a room renamed to `lab`, and wait until it has a count."""
    monkeypatch.setenv(TOKEN_VARIABLE, SESSION_TOKEN)
    port = find_free_port()
    ros.add_node(DashboardNode, "/lab", config=room_path, room="lab", port=port)
    ros.node.create_publisher(msg.Activity, "/lab/activity", LATCHED_HISTORY).publish(ACTIVITY)

    def get_content(path):
        return send_request(port, path, Authorization=f"Bearer {SESSION_TOKEN}")[1]

    ros.wait_until(lambda: get_content("/api/occupancy")["count"] == 1, "the count")
    return get_content


def publish_repeatedly(ros, topic, message):
    publisher = ros.node.create_publisher(type(message), topic, 1)
    ros.node.create_timer(0.05, lambda: publisher.publish(message))
    return publisher


def test_count_times_out_to_unknown(ros, get_content, steady_clock):
    assert {mean for _, mean, _ in get_content("/api/history?range=live")["samples"]} == {1}

    steady_clock.now += 60

    ros.wait_until(lambda: get_content("/api/occupancy")["count"] is None, "the timeout")
    assert get_content("/api/occupancy")["status"] == "UNKNOWN"


def test_state_has_the_finite_floor_positions(ros, get_content):
    people = [
        msg.Person(id=7, position=Point(x=1.5, y=-2.0)),
        msg.Person(id=8, position=Point(x=float("nan"))),
    ]
    publish_repeatedly(ros, "/lab/people", msg.PersonArray(people=people))

    positions = ros.wait_until(lambda: get_content("/api/state")["positions"], "positions")

    assert positions == {"people": [[7, 1.5, -2.0]]}


def test_camera_state_has_normalized_positions(ros, get_content):
    box = msg.RotatedBox(track_id=3, center_x=20.0, center_y=30.0, width=4.0, height=4.0)
    boxes = msg.RotatedBoxArray(image_width=80, image_height=60, boxes=[box])
    publish_repeatedly(ros, "/lab/door/counted_boxes", boxes)

    positions = ros.wait_until(lambda: get_content("/api/state?camera=door")["positions"])

    assert positions == {"people": [[3, 0.25, 0.5]], "image_size": [80, 60]}


def test_state_has_the_fault_messages_of_this_room_only(ros, get_content):
    statuses = []
    for room_name in ("lab", "lab2"):
        fault = Fault(FaultCode.INPUT_INVALID, f"in {room_name}", "door", detail="hunter2")
        statuses.append(diagnostics.make_status([fault], has_failed=False, counts={}))
        statuses[-1].name = f"/{room_name}/door/tracker"
    publish_repeatedly(ros, diagnostics.TOPIC, DiagnosticArray(status=statuses))

    reason = ros.wait_until(lambda: get_content("/api/state")["cameras"]["door"]["reason"])

    assert reason == "in lab"


@pytest.mark.parametrize(
    "source",
    [
        f"rtsp://admin:{PASSWORD}@127.0.0.1:PORT/stream1",
        f"http://127.0.0.1:PORT/stream1?user=admin&pwd={PASSWORD}",
        "rtsp://admin:${CAMERA_PASSWORD}@127.0.0.1:PORT/stream1",
        "${CAMERA_URL}",
    ],
    ids=["credentials", "query", "password variable", "url variable"],
)
def test_state_has_a_source_errors_cause_but_no_address(
    ros, get_content, monkeypatch, tmp_path, source
):
    with socket.socket() as camera_socket:  # bound but not listening, so it refuses connections
        camera_socket.bind(("127.0.0.1", 0))
        port = str(camera_socket.getsockname()[1])
        monkeypatch.setenv("CAMERA_PASSWORD", PASSWORD)
        monkeypatch.setenv("CAMERA_URL", f"rtsp://admin:{PASSWORD}@127.0.0.1:{port}/stream1")
        cameras = {"door": {"source": source.replace("PORT", port)}}
        config = save_room(tmp_path, {"name": "lab", "cameras": cameras}, "lab")
        driver = ros.add_node(CameraDriverNode, "/lab/door", config=config)

        def get_reason():
            return get_content("/api/state")["cameras"]["door"]["reason"]

        ros.wait_until(lambda: "refused" in get_reason(), "the cause")
        reason = get_reason()
        ros.remove_node(driver)

    assert reason == "the source gives no frames: cannot be read as video: Connection refused"
    assert PASSWORD not in str(ros.statuses)


def test_image_is_subscribed_only_while_requested(ros, get_content, monkeypatch):
    image = CompressedImage(data=b"jpeg")
    publisher = publish_repeatedly(ros, "/lab/door/detection_image/compressed", image)
    box_publisher = publish_repeatedly(ros, "/lab/door/counted_boxes", msg.RotatedBoxArray())
    monkeypatch.setattr(state, "SUBSCRIPTION_TIMEOUT_SECONDS", 3600)
    get_content("/api/state?camera=door")
    ros.wait_until(box_publisher.get_subscription_count, "the subscription to the boxes")
    assert publisher.get_subscription_count() == 0

    ros.wait_until(lambda: get_content("/api/image?camera=door") == b"jpeg", "the image")

    monkeypatch.setattr(state, "SUBSCRIPTION_TIMEOUT_SECONDS", 0)
    ros.wait_until(lambda: publisher.get_subscription_count() == 0, "the end of the subscription")


def test_node_reports_a_port_in_use_and_retries(ros, room_path):
    with socket.create_server(("127.0.0.1", port := find_free_port())):
        ros.add_node(DashboardNode, config=room_path, port=port)
        fault = ros.wait_for_fault(FaultCode.OUTPUT_ERROR, node_name="/dashboard")
    assert f"port {port}" in fault.detail

    ros.wait_until(lambda: not ros.get_faults("/dashboard"), "the retry")

    assert send_request(port, "/metrics")[0] == 200


def test_node_prints_a_generated_token_but_does_not_log_it(ros, room_path, capsys, monkeypatch):
    logger = Mock()
    monkeypatch.setattr(DashboardNode, "get_logger", lambda _: logger)
    ros.add_node(DashboardNode, config=room_path, port=(port := find_free_port()))

    [token] = re.findall(rf"http://127.0.0.1:{port}/#token=(\w+)", capsys.readouterr().err)

    body = {"changes": []}
    assert send_request(port, "/api/layout", body)[0] == 401
    assert send_request(port, "/api/layout", body, Authorization=f"Bearer {token}")[0] == 200
    assert token not in str(logger.mock_calls)


def test_node_rejects_a_port_out_of_range(ros, room_path):
    with pytest.raises(InputError, match="`port` is 70000; expected 1 to 65535"):
        ros.add_node(DashboardNode, config=room_path, port=70000)


def test_process_logs_its_url_but_not_its_token_and_exits_cleanly(room_path, tmp_path):
    room_path.write_text(SINGLE_CAMERA_YAML + "dashboard:\n  token: ${TOKEN}")
    port = find_free_port()
    arguments = ["--ros-args", "-p", f"config:={room_path}", "-p", f"port:={port}"]

    def get_status(**headers):
        with suppress(ConnectionError):
            return send_request(port, "/api/state", **headers)[0]
        return None

    process = subprocess.Popen(
        [sys.executable, ROOT_DIRECTORY / "scripts/dashboard", *arguments],
        env=os.environ | {"TOKEN": "correct-horse", "ROS_LOG_DIR": str(tmp_path)},
        stderr=subprocess.PIPE,
        text=True,
    )
    try:
        assert wait_until(get_status, 60, "the server") == 401
        assert get_status(Authorization="Bearer correct-horse") == 200
    finally:
        process.send_signal(signal.SIGINT)
        log = process.communicate(timeout=30)[1]

    assert process.returncode == 0, log
    assert f"http://127.0.0.1:{port}" in log
    assert "correct-horse" not in log
    assert "Traceback" not in log
