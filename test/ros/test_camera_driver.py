"""The camera driver in this process, with a scripted source."""

import time

import pytest
from support.common import make_still_camera_config, wait_until
from support.ros_rooms import save_test_room

from fisheye_perception.faults import FaultCode
from fisheye_perception.io.frame import CameraFaultError, Frame
from fisheye_perception.ros.nodes import camera_driver


class FrozenCamera:
    frame_count = None
    connection_count = 0

    def read_frames(self):
        def load():
            raise CameraFaultError(FaultCode.IMAGE_FROZEN, "frozen")

        self.connection_count += 1
        try:
            while True:
                yield Frame(time.time(), "1.jpg", load)
                time.sleep(0.02)
        finally:
            self.connection_count -= 1


@pytest.fixture
def camera(monkeypatch):
    camera = FrozenCamera()
    monkeypatch.setattr(camera_driver, "open_camera", lambda *_: camera)
    return camera


@pytest.fixture
def driver(ros, tmp_path, camera):
    config = save_test_room(tmp_path, {"a": make_still_camera_config(tmp_path)})
    return ros.add_node(camera_driver.CameraDriverNode, "/room", config=config)


def test_frozen_source_is_reported_by_the_driver(ros, driver):
    ros.wait_for_fault(FaultCode.IMAGE_FROZEN, "a", "/room/driver")


def test_paused_driver_holds_no_connection(ros, driver, camera):
    for is_paused, expected_count in [(False, 1), (True, 0), (False, 1)]:
        driver._sources._room.set_paused(is_paused)
        wait_until(lambda count=expected_count: camera.connection_count == count)
