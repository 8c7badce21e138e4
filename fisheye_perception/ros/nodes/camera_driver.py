"""The camera driver: publishes the newest frame of each period."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import cv2

from fisheye_perception.bags.topics import get_optical_frame
from fisheye_perception.errors import InputError
from fisheye_perception.faults import Fault, FaultCode
from fisheye_perception.io.frame import CameraFaultError, Frame
from fisheye_perception.io.frame_reader import PlaybackSchedule
from fisheye_perception.io.sources import open_camera
from fisheye_perception.live.cameras import NO_FRAMES_MESSAGE, CameraReaders
from fisheye_perception.ros.conversions import make_header
from fisheye_perception.ros.nodes.base import BaseNode
from fisheye_perception.ros.process import run_node
from fisheye_perception.ros.publishers import ImagePublisher
from fisheye_perception.ros.room_context import RoomContext
from fisheye_perception.timing import Watchdog, get_camera_timeout


class CameraSources:
    """Reads cameras in threads, publishes their frames, and passes them to `on_frame`."""

    def __init__(
        self,
        node: BaseNode,
        room: RoomContext,
        camera_names: list[str],
        on_frame: Callable[[str, Frame], None],
    ) -> None:
        self._node = node
        self._room = room
        self._on_frame = on_frame
        config = room.config
        sources = {name: open_camera(config, name) for name in camera_names}
        default = PlaybackSchedule.from_sources(
            sources.values(), time.time(), config.rate, config.loop
        )
        declare = node.declare_read_only_parameter
        schedule = PlaybackSchedule(
            declare("start_time", default.start_time, "A recording's start, seconds since 1970."),
            declare("loop_period", default.loop_period, "Seconds per loop; 0 plays once."),
        )
        self._publishers = {name: ImagePublisher(node, config, name) for name in sources}
        self._frame_faults: dict[str, Fault] = {}
        trigger = node.create_guard_condition(self._publish_frames).trigger
        self._readers = CameraReaders(config, sources, schedule, trigger)
        node.exit_stack.callback(self._readers.stop)  # they must not outlive the guard condition
        room.add_pause_callback(self._apply_pause)
        self._apply_pause()

    def get_faults(self) -> list[Fault]:
        """Return why sources give no frames, with addresses and paths only in `detail`."""
        source_faults = {fault.camera: fault for fault in self._readers.get_faults()}
        return list((self._frame_faults | source_faults).values())

    def _apply_pause(self) -> None:
        self._frame_faults.clear()
        self._readers.set_paused(self._room.is_paused)

    def _publish_frames(self) -> None:
        for name, frame in self._readers.pop_frames():
            if self._node.uses_sim_time:
                frame = replace(frame, timestamp=self._node.get_ros_time())
            header = make_header(frame.timestamp, get_optical_frame(self._room.config, name))
            frame = replace(frame, header=header)
            try:
                self._publishers[name].publish(frame)
            except InputError as error:
                self._frame_faults[name] = _make_frame_fault(name, frame, error)
                self._node.dropped_count += 1
            else:
                self._frame_faults.pop(name, None)
                self._on_frame(name, frame)


def _make_frame_fault(camera_name: str, frame: Frame, error: InputError) -> Fault:
    if isinstance(error, CameraFaultError):
        return Fault(error.code, str(error), camera_name)
    detail = f"{frame.file_name}: {error}"
    return Fault(FaultCode.SOURCE_ERROR, NO_FRAMES_MESSAGE, camera_name, detail)


class CameraDriverNode(BaseNode):
    """Publishes one camera's images and `camera_info`."""

    def __init__(self, **node_options: Any) -> None:  # noqa: ANN401
        super().__init__("driver", **node_options)
        room = RoomContext(self)
        (self._camera_name,) = room.declare_camera_names()
        room.subscribe_to_pause(self._camera_name)
        self._watchdog = Watchdog(get_camera_timeout(room.config.rate))
        self._sources = CameraSources(self, room, [self._camera_name], self._on_frame)

    def get_faults(self) -> list[Fault]:
        """Return why there are no frames."""
        timeout = Fault(FaultCode.INPUT_TIMEOUT, "the source sends no frames", self._camera_name)
        return self._sources.get_faults() or ([timeout] if self.has_failed() else [])

    def has_failed(self) -> bool:
        """Return whether the source has timed out."""
        return self._watchdog.is_expired(self.get_steady_time())

    def _on_frame(self, *_: object) -> None:
        self.handled_count += 1
        self._watchdog.reset(self.get_steady_time())


def main() -> None:
    """Run the `camera_driver` executable."""
    cv2.setNumThreads(1)  # the room's processes already occupy the cores
    run_node(CameraDriverNode, handles_images=True)
