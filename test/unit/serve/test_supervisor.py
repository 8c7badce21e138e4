import logging
import socket
import threading

import pytest
from support.common import read_demo_config, save_room
from support.serving import save_still_room

from fisheye_perception.config.loader import load_room_config
from fisheye_perception.errors import InputError
from fisheye_perception.faults import Fault, FaultCode
from fisheye_perception.serve.health import MIN_FAULT_SECONDS, FaultLog, send_heartbeat
from fisheye_perception.serve.models import ModelPool
from fisheye_perception.serve.supervisor import serve_file

CAMERA = read_demo_config()["cameras"]["camera_1"]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"cameras": {"a": {"topic": "/image"}}}, "cameras.a.topic: is a ROS topic"),
        ({"cameras": {"a": {"detections": {"topic": "/boxes"}}}}, "cameras.a.detections: is a ROS"),
        ({"cameras": {"a": CAMERA}, "frame_id": "map"}, "frame_id: is a TF frame"),
        ({"cameras": {"a": CAMERA}, "host": "elsewhere"}, "host: is elsewhere"),
    ],
)
def test_room_that_needs_ros_is_refused_by_its_key(tmp_path, keys, expected):
    with pytest.raises(InputError, match=f"room.yaml: {expected}.*launch with ROS"):
        serve_file(save_room(tmp_path, keys), threading.Event())


def test_building_without_a_usable_room_names_each_cause(tmp_path):
    save_room(tmp_path, {"cameras": {"a": {"source": "missing.mp4"}}})
    path = save_room(tmp_path, {"rooms": ["room.yaml", "absent.yaml"]}, "building")

    with pytest.raises(InputError, match=r"absent\.yaml.*; .*missing\.mp4"):
        serve_file(path, threading.Event())


def test_rooms_share_a_model_only_if_its_settings_are_equal(tmp_path):
    pool = ModelPool(3)
    settings = {"lab": {}, "hall": {}, "office": {"model": "compact-float"}}

    lab, hall, office = (
        pool.get_model(load_room_config(save_still_room(tmp_path, name, **keys)))
        for name, keys in settings.items()
    )

    assert lab is hall
    assert lab is not office


def test_fault_is_logged_once_and_only_if_it_lasts(caplog):
    caplog.set_level(logging.INFO)
    fault_log = FaultLog("lab")
    brief, lasting = (Fault(FaultCode.INPUT_TIMEOUT, "no frames", name) for name in "ab")

    for step, faults in enumerate([[brief, lasting], [lasting], [lasting], []]):
        fault_log.update(faults, step * MIN_FAULT_SECONDS)

    assert caplog.messages == ["lab: b: no frames", "lab: no faults remain"]


def test_heartbeat_reaches_systemd_and_the_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # a socket's path has at most 107 bytes
    monkeypatch.setenv("NOTIFY_SOCKET", "notify")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind("notify")

        send_heartbeat(tmp_path / "heartbeat")

        assert manager.recv(100, socket.MSG_DONTWAIT) == b"WATCHDOG=1"
    assert (tmp_path / "heartbeat").exists()
