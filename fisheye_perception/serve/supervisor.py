"""The main loop of `fisheye serve`."""

import logging
import operator
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from fisheye_perception.config.building import (
    LoadedBuilding,
    is_building_file,
    load_building_config,
)
from fisheye_perception.errors import InputError, prefix_errors
from fisheye_perception.live.building import UPDATE_INTERVAL_SECONDS, BuildingService
from fisheye_perception.live.locks import lock_room
from fisheye_perception.serve.health import FaultLog, notify_systemd, send_heartbeat
from fisheye_perception.serve.models import ModelPool
from fisheye_perception.serve.room import ServedRoom, check_host

log = logging.getLogger(__name__)


def serve_file(path: Path, stop_event: threading.Event, heartbeat_path: Path | None = None) -> None:
    """Run a room file or a building file until `stop_event` is set.

    Raises InputError if no room can start, or a building's own outputs cannot.
    """
    with ExitStack() as stack:
        building = None
        if is_building_file(path):
            config = load_building_config(path)
            with prefix_errors(str(path)):
                check_host("host", config.config.host)
                lock_room(stack, f"/{config.config.name}")
            rooms = _create_rooms(config, stack)
            with prefix_errors(str(path)):
                building = BuildingService(
                    config,
                    lambda: {room.name: room.get_occupancy() for room in rooms},
                    {room.name: room.port for room in rooms if room.port},
                    partial(log.info, "%s: %s", config.config.name),
                    partial(log.warning, "%s: %s", config.config.name),
                )
        else:
            rooms = [ServedRoom(path, ModelPool(1), stack)]
        _supervise(rooms, building, stop_event, heartbeat_path)


def _create_rooms(building: LoadedBuilding, locks: ExitStack) -> list[ServedRoom]:
    """A room that cannot start is logged and left out."""
    models = ModelPool(len(building.rooms))
    error_messages = list(building.errors.values())
    rooms = []
    for path in building.rooms:
        try:
            with ExitStack() as stack:
                rooms.append(ServedRoom(path, models, stack, building.get_dashboard_port(path)))
                locks.push(stack.pop_all())
        except InputError as error:
            error_messages.append(str(error))
    if not rooms:
        raise InputError("; ".join(error_messages))
    for message in error_messages:
        log.error("a room is left out: %s", message)
    return rooms


def _supervise(
    rooms: Sequence[ServedRoom],
    building: BuildingService | None,
    stop_event: threading.Event,
    heartbeat_path: Path | None,
) -> None:
    fault_logs = [FaultLog(room.name) for room in rooms]
    building_fault_log = FaultLog("total")
    stop_functions = [building.close] if building else []
    try:
        for room in rooms:
            room.start()
            stop_functions.append(room.stop)
        notify_systemd("READY=1")
        while not stop_event.is_set():
            for room, fault_log in zip(rooms, fault_logs, strict=True):
                room.poll()
                fault_log.update(room.get_faults(), time.monotonic())
            if building:
                building.update()
                building_fault_log.update(building.get_faults(), time.monotonic())
            # A restart of the process would interrupt the rooms that still work.
            if any(room.is_running() for room in rooms):
                send_heartbeat(heartbeat_path)
            # Not `stop_event.wait`: a signal handler that sets the event could deadlock on it.
            time.sleep(UPDATE_INTERVAL_SECONDS)
    finally:
        notify_systemd("STOPPING=1")
        with ThreadPoolExecutor(len(rooms) + 1) as executor:  # their timeouts must not add up
            list(executor.map(operator.call, stop_functions))
