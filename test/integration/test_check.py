import io
import re
import socket
import subprocess
import sys
import threading
from contextlib import nullcontext, redirect_stdout
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from support import mqtt
from support.checks import assert_single_problem, make_room
from support.common import DEMO_DIRECTORY, ROOT_DIRECTORY, read_demo_config, save_room
from support.servers import (
    PASSWORD,
    find_free_port,
    make_rtsp_url,
    needs_mediamtx,
    serve_rtsp_camera,
)

from fisheye_perception.checks import cameras
from fisheye_perception.checks.results import FAILURE, OK
from fisheye_perception.checks.room import check_outputs
from fisheye_perception.cli.check import check
from fisheye_perception.errors import InputError


def run_check(directory, raw_config, host=None, fails=False):
    """Return the report, which goes to stdout even if the check fails."""
    expected_exit = pytest.raises(SystemExit, match="1") if fails else nullcontext()
    with redirect_stdout(io.StringIO()) as stdout, expected_exit:
        check(str(save_room(directory, raw_config)), host=host, duration=1)
    return stdout.getvalue()


def test_demo_passes_and_stores_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    monkeypatch.chdir(tmp_path)
    demo_files = sorted(DEMO_DIRECTORY.iterdir())
    command = [sys.executable, ROOT_DIRECTORY / "scripts/fisheye", "check", "--seconds=2"]

    process = subprocess.run([*command, DEMO_DIRECTORY / "room.yaml"], capture_output=True)

    output = process.stdout.decode()
    failed_checks = re.findall(r"FAILED +(\w+)", output)
    assert failed_checks in ([], ["speed"])  # its status depends on the machine
    assert process.returncode == len(failed_checks), process.stderr
    for text in ("camera_3: 1024", "calibration: camera_1, camera_2, camera_3 agree", "areas"):
        assert f"ok           {text}" in output
    assert "speed: takes" in output
    assert re.search(
        r"people: camera_1 sees [1-9].*people: [1-9]\d* in the room", output, re.DOTALL
    )
    assert sorted(DEMO_DIRECTORY.iterdir()) == demo_files
    assert list(tmp_path.iterdir()) == []


@needs_mediamtx
def test_each_camera_gets_its_own_result_and_advice(tmp_path, demo_image, monkeypatch):
    port = find_free_port()
    small_image = cv2.resize(demo_image, (256, 256))
    with (
        serve_rtsp_camera(tmp_path, port, lambda _: small_image),
        socket.create_server(("127.0.0.1", 0)) as unresponsive_server,
    ):
        sources = {
            "good": make_rtsp_url(port),
            "unauthorized": make_rtsp_url(port, "wrong"),
            "refused": make_rtsp_url(find_free_port()),
            "unresponsive": make_rtsp_url(unresponsive_server.getsockname()[1]),
            "unset": "rtsp://${NO_USER}:${NO_PASSWORD}@127.0.0.1/main",
            "absent": "absent.mp4",
        }
        raw_cameras = {name: {"source": source} for name, source in sources.items()}
        output = run_check(tmp_path, {"cameras": raw_cameras}, fails=True)

    for text in (
        "good: 256 x 256",
        "good: the image is small",
        "clocks: good: its stream",
        "Check the user name and the password",
        "Check the port",
        "no data for 5 s",
        "NO_USER is not set",
        "NO_PASSWORD is not set",
        "absent.mp4: no such file",
        "no `pose`, so not counted",
        "not checked  calibration: the cameras' agreement",
        "estimated from 1 of 6 cameras",
    ):
        assert text in output
    assert PASSWORD not in output


def test_black_image_gives_no_count(tmp_path):
    cv2.imwrite(str(tmp_path / "black.png"), np.zeros((256, 256, 3), np.uint8))

    output = run_check(tmp_path, {"cameras": {"a": {"source": "black.png"}}}, fails=True)

    assert "not checked  people" in output


def test_annotated_image_never_replaces_an_input(tmp_path):
    room_path = save_room(tmp_path, {"cameras": {"a": {"source": "a.png"}}})

    with pytest.raises(InputError, match="already uses that path"):
        check(str(room_path), annotated=tmp_path / "a.png")


def test_probe_of_a_blocked_source_times_out(monkeypatch):
    monkeypatch.setattr(cameras, "get_first_frame_timeout", lambda _: 0)
    monkeypatch.setattr(cameras, "DISCONNECT_TIMEOUT_SECONDS", 0)
    released = threading.Event()
    source = SimpleNamespace(frame_count=None, read_frames=lambda: iter(released.wait, True))

    result = cameras.probe_sources({"a": source}, 2, 0.05)["a"]

    released.set()
    assert str(result.error) == "no image arrived"


@pytest.fixture
def two_host_config(monkeypatch):
    monkeypatch.setattr("fisheye_perception.checks.room.MAX_CPU_FRACTION", 1000)
    raw_config = read_demo_config() | {"host": "hub"}
    raw_config["cameras"]["camera_1"]["host"] = "edge"
    raw_config["cameras"]["camera_2"]["source"] = "only_on_the_hub.mp4"
    return raw_config


def test_host_checks_only_its_own_cameras(tmp_path, two_host_config):
    output = run_check(tmp_path, two_host_config, host="edge")

    assert "ok           camera_1" in output
    assert "not checked  camera_2" in output
    assert "not checked  outputs" in output
    assert "ros2 launch" in output
    assert "fisheye serve" not in output


def test_unknown_host_fails_and_lists_the_hosts(tmp_path, two_host_config):
    assert "one of edge, hub" in run_check(tmp_path, two_host_config, host="other", fails=True)


def check_broker(port):
    raw_config = {"username": mqtt.USERNAME, "password": "${BROKER_PASSWORD}"}
    raw_config["broker"] = f"mqtt://127.0.0.1:{port}"
    return list(check_outputs(make_room(history=False, dashboard=False, mqtt=raw_config)))


def test_broker_check_uses_the_credentials_and_publishes_nothing(tmp_path, monkeypatch):
    with mqtt.MosquittoBroker(tmp_path, authenticated=["password_file logins"]) as broker:
        port = broker.ports["authenticated"]
        assert_single_problem(check_broker(port), FAILURE, "BROKER_PASSWORD is not set")
        monkeypatch.setenv("BROKER_PASSWORD", "incorrect-secret")
        [rejected] = check_broker(port)
        monkeypatch.setenv("BROKER_PASSWORD", mqtt.PASSWORD)
        [accepted] = check_broker(port)

        assert (rejected.status, accepted.status) == (FAILURE, OK)
        assert "incorrect-secret" not in repr(rejected)
        assert broker.read_retained() == {}


def test_unreachable_broker_fails_and_names_the_port(monkeypatch):
    monkeypatch.setenv("BROKER_PASSWORD", mqtt.PASSWORD)
    port = find_free_port()

    assert_single_problem(check_broker(port), FAILURE, str(port))
