"""`fisheye record` while no node runs."""

import threading

import pytest
from support.bags import read_bag_messages, write_single_camera_room
from support.common import make_still_camera_config, run_cli

from fisheye_perception.bags import recorder
from fisheye_perception.cli import record
from fisheye_perception.errors import InputError

pytestmark = pytest.mark.usefixtures("ros")


@pytest.fixture(autouse=True)
def _keep_signal_handlers(monkeypatch):
    monkeypatch.setattr(record, "install_stop_handlers", threading.Event)


def test_record_writes_original_jpegs_of_source(tmp_path):
    cameras = {"camera_1": make_still_camera_config(tmp_path)}
    room_path = write_single_camera_room(tmp_path, cameras=cameras)
    run_cli("record", room_path, "-o", tmp_path / "bag", "--seconds", 1, "--storage", "sqlite3")
    messages = read_bag_messages(tmp_path / "bag")["/classroom/camera_1/image_raw/compressed"]
    contents = {(message.header.frame_id, message.data.tobytes()) for message in messages}
    assert contents == {("classroom_camera_1_optical", (tmp_path / "camera_1.jpg").read_bytes())}


def test_record_names_topic_without_publisher_and_leaves_no_bag(tmp_path, monkeypatch):
    monkeypatch.setattr(recorder, "STARTUP_TIMEOUT_SECONDS", -1)
    room_path = write_single_camera_room(tmp_path, cameras={"camera_1": {"topic": "/absent/image"}})
    with pytest.raises(InputError, match=r"/absent/image has no publisher.*no bag was made"):
        record.record(room_path, output=tmp_path / "bag")
    assert not (tmp_path / "bag").exists()


def test_record_refuses_a_camera_that_has_only_a_topic_of_boxes(tmp_path):
    cameras = {"camera_1": {"detections": {"topic": "/boxes"}}}
    with pytest.raises(InputError, match="has no images; launch the room"):
        record.record(write_single_camera_room(tmp_path, cameras=cameras), output=tmp_path / "bag")
