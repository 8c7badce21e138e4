"""The wheel of the working tree, in an environment without ROS or PyTorch."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import cv2
import pytest
from support.bacnet import ROOM_COUNT, BacnetClient
from support.common import ROOT_DIRECTORY, detect_people, save_room, wait_until
from support.dashboards import send_request
from support.mqtt import AVAILABILITY_TOPIC, STATE_TOPIC, MosquittoBroker
from support.servers import find_free_port
from support.serving import save_still_room

from fisheye_perception import __version__
from fisheye_perception.history.database import HistoryReader

pytestmark = pytest.mark.timeout(300)


def get_environment_without_ros():
    hidden = ("PYTHON", "ROS", "AMENT", "LD_LIBRARY", "VIRTUAL_ENV")
    return {name: value for name, value in os.environ.items() if not name.startswith(hidden)}


def run_without_ros(directory, *command):
    environment = get_environment_without_ros()
    return subprocess.check_output(command, cwd=directory, env=environment, text=True)


@pytest.fixture(scope="module")
def directory(tmp_path_factory, demo_image):
    """Holds `venv`, with the package installed, and `room.png`."""
    directory = tmp_path_factory.mktemp("wheel")
    # A copy, as setuptools leaves build products beside the source.
    ignore = shutil.ignore_patterns(".*", "build", "install", "log", "__pycache__")
    shutil.copytree(ROOT_DIRECTORY, directory / "source", ignore=ignore)
    run_without_ros(directory, sys.executable, "-m", "venv", "--without-pip", "venv")
    pip = [sys.executable, "-m", "pip", "--python", "venv"]
    run_without_ros(directory, *pip, "install", "--no-compile", "./source")
    cv2.imwrite(str(directory / "room.png"), demo_image)
    return directory


def list_files(package_directory):
    paths = (path.relative_to(package_directory) for path in package_directory.rglob("*.*"))
    return {path for path in paths if path.suffix != ".pyc"}


def test_wheel_has_every_file_of_the_package(directory):
    (installed,) = directory.glob("venv/lib/*/site-packages/fisheye_perception")
    assert list_files(installed) == list_files(ROOT_DIRECTORY / "fisheye_perception")
    shared_files = list_files(directory / "venv/share/fisheye_perception")
    assert {Path("demo/camera_1.mp4"), Path("msg/RotatedBox.msg")} <= shared_files


def test_default_installation_has_no_pytorch(directory):
    assert list(directory.glob("venv/lib/*/site-packages/torch")) == []


def test_installed_command_detects_as_the_library_does(directory, model, demo_image):
    run_without_ros(directory, "venv/bin/fisheye", "detect", "room.png", "-o", "boxes.json")
    annotations = json.loads((directory / "boxes.json").read_text())["annotations"]
    expected_scores = detect_people(model, demo_image, 0.4).scores.tolist()
    scores = [annotation["score"] for annotation in annotations if annotation["score"] >= 0.4]
    assert scores == pytest.approx(expected_scores, abs=0.02)
    assert len(scores) > 5


def test_installed_init_refers_to_the_installed_schema(directory):
    run_without_ros(directory, "venv/bin/fisheye", "init", "room.png")
    assert "venv/share/fisheye_perception/config/" in (directory / "room.yaml").read_text()


def test_installed_command_serves_a_building_until_sigterm(directory, tmp_path):
    with ExitStack() as stack:
        broker = stack.enter_context(MosquittoBroker(tmp_path))
        subscriber = broker.create_subscriber()
        controller = stack.enter_context(BacnetClient())
        mqtt = {"broker": f"mqtt://127.0.0.1:{broker.port}"}
        bacnet = {"address": f"127.0.0.1/8:{controller.server_port}"}
        port = find_free_port()
        # At this rate, a loaded machine causes no timeout.
        save_still_room(tmp_path, rate=1, mqtt=mqtt, bacnet=bacnet, dashboard={"port": port})
        save_room(tmp_path, {"name": "robot", "cameras": {"a": {"topic": "/image"}}}, "robot")
        building = {"rooms": ["lab.yaml", "robot.yaml"], "mqtt": mqtt, "dashboard": False}
        path = save_room(tmp_path, building, "building")
        command = [directory / "venv/bin/fisheye", "serve", path]
        # The domain keeps the room's lock apart from those of other test runs.
        environment = get_environment_without_ros() | {"ROS_DOMAIN_ID": os.environ["ROS_DOMAIN_ID"]}
        process = subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True)
        stack.callback(process.kill)

        wait_until(lambda: subscriber.get_json(STATE_TOPIC).get("count"), 90)
        wait_until(lambda: subscriber.get_json("fisheye/building/state").get("count"))
        wait_until(lambda: send_request(port, "/api/occupancy")[1]["count"])
        wait_until(lambda: not controller.read_state(ROOM_COUNT)[1])
        process.terminate()
        _, log = process.communicate(timeout=60)

        assert process.returncode == 0, log
        assert f"a room is left out: {tmp_path}/robot.yaml: cameras.a.topic" in log
        assert f"http://127.0.0.1:{port}/#token=" in log
        wait_until(lambda: subscriber.latest[AVAILABILITY_TOPIC] == "offline")
    with closing(HistoryReader(tmp_path / "lab.history.sqlite")) as reader:
        assert any(row.peak for row in reader.read_counts(0, 2**32, 60))


def test_wheel_version_equals_the_ros_package_version(directory):
    version = run_without_ros(directory, "venv/bin/fisheye", "--version").strip()
    assert f"<version>{version}</version>" in (ROOT_DIRECTORY / "package.xml").read_text()


def test_wheel_has_the_typed_api_and_its_version(directory):
    program = "from fisheye_perception import *; print(len(Detector().detect('room.png')))"
    (installed,) = directory.glob("venv/lib/*/site-packages/fisheye_perception")

    assert int(run_without_ros(directory, "venv/bin/python", "-c", program)) > 5
    assert (installed / "py.typed").is_file()
    assert installed.with_name(f"fisheye_perception-{__version__}.dist-info").is_dir()
