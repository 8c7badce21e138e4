"""What a node's room keeps across a respawn, and across launches."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from rclpy.parameter import Parameter
from support.ros_rooms import save_test_room

from fisheye_perception.errors import InputError
from fisheye_perception.faults import FaultCode
from fisheye_perception.live.pause import PauseMarker, request_pause
from fisheye_perception.ros.nodes.base import BaseNode
from fisheye_perception.ros.nodes.fusion import FusionNode
from fisheye_perception.ros.nodes.outputs import OutputNode
from fisheye_perception.ros.process import STATE_FILE_VARIABLE
from fisheye_perception.ros.room_context import RoomContext


def create_context(ros, path):
    return RoomContext(ros.add_node(lambda **options: BaseNode("node", **options), config=path))


def is_camera_paused(ros, path):
    room = create_context(ros, path)
    room.declare_camera_names()
    return room.is_paused


def test_pause_lasts_across_launches_and_a_renamed_file_until_it_is_lifted(ros, tmp_path):
    path = save_test_room(tmp_path)
    first = create_context(ros, path)
    first.persist_pause()
    first.set_paused(True)
    path = path.rename(tmp_path / "renamed.yaml")

    second = create_context(ros, path)
    second.persist_pause()

    assert (second.is_paused, is_camera_paused(ros, path)) == (True, True)
    second.set_paused(False)
    assert not is_camera_paused(ros, path)


def test_replay_neither_follows_nor_lifts_a_stored_pause(ros, tmp_path):
    path = save_test_room(tmp_path)
    PauseMarker(path, "room").store(True)

    replay = create_context(ros, path)

    assert not replay.is_paused
    replay.set_paused(False)
    assert is_camera_paused(ros, path)


def test_remote_camera_is_paused_until_it_hears_the_fusion(ros, tmp_path):
    path = save_test_room(tmp_path, {"a": {"topic": "/camera", "host": "west"}}, host="east")

    assert is_camera_paused(ros, path)


def test_pause_is_stored_in_the_state_directory_if_the_room_has_no_writable_one(tmp_path):
    (tmp_path / "file").touch()  # unlike a mode, this also stops root
    path = tmp_path / "file" / "room.yaml"

    PauseMarker(path, "room").store(True)

    assert PauseMarker(path, "room").exists()
    assert not PauseMarker(tmp_path / "room.yaml", "room").exists()


def test_marker_that_cannot_be_removed_is_a_fault(ros, tmp_path):
    (tmp_path / ".room.paused").mkdir()
    room = create_context(ros, save_test_room(tmp_path))
    room.persist_pause()

    room.set_paused(False)

    assert "next launch will start paused" in ros.wait_for_fault(FaultCode.OUTPUT_ERROR).message


@pytest.mark.parametrize(("edit", "expected"), [({}, 7), ({"capacity": 4}, 4)])
def test_respawned_node_keeps_a_set_parameter_unless_the_file_replaces_it(
    ros, monkeypatch, tmp_path, edit, expected
):
    monkeypatch.setenv(STATE_FILE_VARIABLE, str(tmp_path / "state.json"))
    node = ros.add_node(FusionNode, config=save_test_room(tmp_path, history=False))
    node.set_parameters([Parameter("capacity", value=7)])
    ros.remove_node(node)

    node = ros.add_node(FusionNode, config=save_test_room(tmp_path, history=False, **edit))

    assert node.get_parameter("capacity").value == expected


@pytest.mark.parametrize(
    ("source", "overrides", "has_history"),
    [
        ("clip.mp4", {}, False),
        ("images", {"loop": False}, False),
        ("clip.mp4", {"recordings_as_live": True}, True),
        ("rtsp://127.0.0.1/main", {}, True),
        ("/dev/ceiling_camera", {}, True),
    ],
)
def test_recording_has_a_history_only_if_the_room_file_asks(
    ros, tmp_path, source, overrides, has_history
):
    path = save_test_room(tmp_path, {"a": {"source": source}}, **overrides)

    assert bool(create_context(ros, path).config.history) == has_history


def test_mqtt_bridge_refuses_a_recording(ros, tmp_path):
    mqtt = {"broker": "mqtt://127.0.0.1:1"}
    path = save_test_room(tmp_path, {"a": {"source": "clip.mp4"}}, mqtt=mqtt)

    with pytest.raises(InputError, match="recordings_as_live: true"):
        ros.add_node(lambda **options: OutputNode("mqtt", **options), config=path)


def test_fusion_follows_the_pause_command(ros, tmp_path):
    path = save_test_room(tmp_path, history=False)
    ros.add_node(FusionNode, config=path)

    with ThreadPoolExecutor() as executor:
        request = executor.submit(request_pause, PauseMarker(path, "room"), True, timeout=60)
        ros.wait_for_fault(FaultCode.PAUSED)

    assert request.result()
