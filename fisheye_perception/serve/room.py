"""One room under `fisheye serve`: its runner, and the outputs that outlive a failure of that."""

import logging
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import get_args

from fisheye_perception.config.loader import ConfigReloader
from fisheye_perception.config.outputs import DashboardConfig
from fisheye_perception.config.room import RoomConfig, describe_withheld_outputs
from fisheye_perception.dashboard.app import DashboardApp
from fisheye_perception.dashboard.state import TopicCache
from fisheye_perception.errors import InputError, prefix_errors
from fisheye_perception.faults import Fault
from fisheye_perception.integrations.worker import ReadingBuilder
from fisheye_perception.live.dashboard import DashboardListener, get_session_token
from fisheye_perception.live.locks import lock_history, lock_room
from fisheye_perception.live.occupancy import OccupancyMonitor
from fisheye_perception.live.outputs import Protocol, create_output_worker
from fisheye_perception.serve.models import ModelPool
from fisheye_perception.serve.runner import RoomRunner
from fisheye_perception.types import Occupancy

log = logging.getLogger(__name__)


def check_host(key: str, host: str | None) -> None:
    """Raise InputError if `host`, the value of `key`, names another machine."""
    if host not in (None, own_host := socket.gethostname().lower()):
        raise _make_ros_error(key, f"is {host}, but this machine is {own_host}; remove it")


def check_needs_no_ros(room: RoomConfig) -> None:
    """Raise InputError, which names the key, if the room can only be launched."""
    check_host("host", room.host)
    for name, camera in room.cameras.items():
        check_host(f"cameras.{name}.host", camera.host)
        if not camera.source:
            key = f"cameras.{name}.{'detections' if camera.detections else 'topic'}"
            raise _make_ros_error(key, "is a ROS topic; give the camera a `source`")
    if room.frame_id:
        raise _make_ros_error("frame_id", "is a TF frame; remove it")


def _make_ros_error(key: str, reason: str) -> InputError:
    return InputError(f"{key}: {reason}, or launch with ROS instead of `fisheye serve`")


class ServedRoom:
    """A room with its dashboard, MQTT and BACnet. Its locks are held until `locks` closes.

    The constructor raises InputError if the room cannot run. `port` is the dashboard's: by default
    the room file's, and None without a dashboard.
    """

    def __init__(
        self,
        path: Path,
        models: ModelPool,
        locks: ExitStack,
        port: int | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        reloader = ConfigReloader(path)
        room = reloader.room.without_withheld_outputs()
        self.name = room.name
        self._clock = clock
        self._cache = TopicCache(lambda: None)
        self._monitor = OccupancyMonitor(room, time.time(), self._on_occupancy)
        with prefix_errors(str(path)):
            check_needs_no_ros(room)
            lock_room(locks, f"/{room.name}")
            if room.history:
                lock_history(locks, f"/{room.name}", Path(room.history.path))
            if room.mqtt:
                room.mqtt.check_environment()
            self._runner = RoomRunner(path, reloader, models, self._monitor, self._cache, clock)
            self.port: int | None = None
            self.app: DashboardApp | None = None
            self._listener: DashboardListener | None = None
            if room.dashboard:
                self._create_dashboard(path, room.dashboard, port or room.dashboard.port)
        if names := reloader.room.withheld_outputs:
            log.warning("%s: %s", path, describe_withheld_outputs(names))
        workers = (create_output_worker(room, protocol) for protocol in get_args(Protocol))
        self._workers = [worker for worker in workers if worker]
        self._reading_builder = ReadingBuilder()

    def start(self) -> None:
        """Start the outputs, with the status UNKNOWN, and then the count."""
        self._on_occupancy(self.get_occupancy())
        for worker in self._workers:
            worker.start()
        self._runner.start()

    def poll(self) -> None:
        """Apply the timeouts, from another thread than the runner's, which may have stalled."""
        self._monitor.check_timeout(self._clock(), time.time())
        if self._listener:
            self._listener.ensure_listening()
        self._cache.expire_topics()
        self._cache.store_value(("diagnostics", ""), self.get_faults(), "pipeline")

    def get_occupancy(self) -> Occupancy:
        """Return the latest counts. Any thread may call this."""
        return self._monitor.occupancy

    def get_faults(self) -> list[Fault]:
        """Return the faults of the count, and of MQTT and BACnet."""
        output_faults = [fault for worker in self._workers for fault in worker.get_faults()]
        return self._runner.get_faults() + output_faults

    def is_running(self) -> bool:
        """Return whether the pipeline runs, even if it is paused or has lost its cameras."""
        return self._runner.is_running()

    def stop(self) -> None:
        """End the count, mark the outputs as unavailable, and write the history."""
        with ExitStack() as stack:
            stack.callback(self._runner.close_history)  # last, since a disk can block
            if self._listener:
                stack.callback(self._listener.close)
            for worker in self._workers:
                stack.callback(worker.stop)
            self._runner.stop()

    def _create_dashboard(self, path: Path, config: DashboardConfig, port: int) -> None:
        token = get_session_token(config)
        self.port = port
        self.app = DashboardApp(
            path,
            self.get_occupancy,
            self._cache,
            session_token=token,
            correction_client=self._runner.edit_corrections,
        )
        log_info = partial(log.info, "%s: %s", self.name)
        log_warning = partial(log.warning, "%s: %s", self.name)
        self._listener = DashboardListener(self.app, config, port, token, log_info, log_warning)

    def _on_occupancy(self, occupancy: Occupancy) -> None:
        if self.app:
            self.app.recent_counts.record_count(occupancy)
        if self._workers:
            readings = self._reading_builder.update(self._runner.config, occupancy)
            for worker in self._workers:
                worker.readings = readings
