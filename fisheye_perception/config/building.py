"""The building file: a list of room files."""

import os
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from pydantic import Field

from fisheye_perception.config.base import BaseConfig, Host, Location, Name, Toggle
from fisheye_perception.config.loader import (
    is_building_config,
    load_room_config,
    read_yaml,
    validate_config,
)
from fisheye_perception.config.outputs import DEFAULT_DASHBOARD_PORT, DashboardConfig, MqttConfig
from fisheye_perception.config.room import RoomConfig
from fisheye_perception.config.working_hours import DEFAULT_WORKING_HOURS, WorkingHoursText
from fisheye_perception.errors import InputError, prefix_errors

MAX_ROOMS = 200
DEFAULT_BUILDING_PORT = 8400  # far below the rooms' ports, which count up, as does `port_offset`

# Values that must differ between rooms, unless they are None.
_UNIQUE_VALUE_GETTERS: dict[str, Callable[[RoomConfig], Hashable]] = {
    "`name`": lambda room: room.name,
    "`history.path`": lambda room: room.history and Path(room.history.path).resolve(),
    "`bacnet.address` or `bacnet.port`": lambda room: room.bacnet and room.bacnet.endpoint,
    "`bacnet.device`": lambda room: room.bacnet and room.bacnet.get_device_instance(room.name),
}


class BuildingConfig(BaseConfig):
    """A validated building file. Its paths are absolute."""

    version: int = Field(default=1, ge=1, le=1, description="The file format's version.")
    name: Name = Field(default="building", description="Names the total in every output.")
    rooms: list[Location] = Field(
        min_length=1,
        max_length=MAX_ROOMS,
        description="1 to 200 room files, each with its own `name`, history and BACnet device.",
    )
    host: Host | None = Field(
        default=None,
        description="The machine that sums the counts, and runs the rooms without a `host`.",
    )
    shared_detector: bool = Field(
        default=False, description="Run one detector process per machine."
    )
    dashboard: Toggle[DashboardConfig] = Field(
        default=None,
        validate_default=True,
        description="The page of the total and the rooms, with a room's `dashboard` keys. Its "
        f"default `port` is {DEFAULT_BUILDING_PORT}. On unless `false`.",
    )
    mqtt: Toggle[MqttConfig] = Field(
        default=None,
        description="A room's `mqtt` keys. Publishes the total, and each room that has no `mqtt` "
        "key of its own. Off by default.",
    )
    working_hours: WorkingHoursText | None = Field(
        default=None,
        description="The hours that the building's report covers, as in a room file. Default: "
        "those that all rooms share, or else Mon-Fri 9:00-17:00.",
    )


@dataclass(frozen=True)
class LoadedBuilding:
    """The building file at `path` with its rooms. Each room file is in `rooms` or in `errors`."""

    path: Path
    config: BuildingConfig
    rooms: dict[Path, RoomConfig]
    errors: dict[Path, str]

    @property
    def room_paths(self) -> list[Path]:
        """All room files, in the building file's order."""
        return list(map(Path, self.config.rooms))

    @property
    def hosts(self) -> set[str]:
        """The names of all machines that the building or its rooms name."""
        hosts = {host for room in self.rooms.values() for host in room.hosts}
        return hosts | {self.config.host} if self.config.host else hosts

    @property
    def working_hours(self) -> str:
        """The building's own working hours, or those that all rooms share, or the default."""
        room_hours = {room.working_hours for room in self.rooms.values()}
        shared_hours = room_hours.pop() if len(room_hours) == 1 else DEFAULT_WORKING_HOURS
        return self.config.working_hours or shared_hours

    @property
    def withheld_rooms(self) -> list[str]:
        """The rooms that play a recording, which the building's MQTT output treats as missing."""
        return [
            room.name
            for room in self.rooms.values()
            if "mqtt" in room.model_copy(update={"mqtt": self.config.mqtt}).withheld_outputs
        ]

    @property
    def dashboard_port(self) -> int:
        """The port of the building's own dashboard. The default avoids the rooms' ports."""
        if (dashboard := self.config.dashboard) and "port" in dashboard.model_fields_set:
            return dashboard.port
        room_ports = {room.dashboard.port for room in self.rooms.values() if room.dashboard}
        return next(port for port in count(DEFAULT_BUILDING_PORT) if port not in room_ports)

    def get_dashboard_port(self, room_path: Path) -> int:
        """Return a room's own `dashboard.port`, or else the default plus its index in `rooms`."""
        dashboard = self.rooms[room_path].dashboard
        if dashboard and "port" in dashboard.model_fields_set:
            return dashboard.port
        return DEFAULT_DASHBOARD_PORT + self.config.rooms.index(str(room_path))

    def get_room_label(self, room_path: Path) -> str:
        """Return a room's name, or if its file is invalid, that file's path without the root."""
        if room := self.rooms.get(room_path):
            return room.name
        label = os.path.relpath(room_path, self.path.absolute().parent)
        # With the prefix, it cannot equal a room's name, or be a spreadsheet's formula.
        return label if "." in label and label[0] not in "=+-@" else f"./{label}"


def is_building_file(path: Path) -> bool:
    """Return whether `path` is a building file. One that cannot be parsed counts as a room file."""
    try:
        return is_building_config(read_yaml(path))
    except InputError:
        return False


def read_building(path: Path, *, allow_uncalibrated: bool = False) -> LoadedBuilding:
    """Load a building and its rooms, which may conflict. See `load_building_config`."""
    raw_config = read_yaml(path, from_snapshot=True)
    with prefix_errors(str(path)):
        if isinstance(raw_config, dict) and "cameras" in raw_config:
            raise InputError("is a room file; expected a building file, which lists `rooms`")
        config = validate_config(BuildingConfig, raw_config, directory=path.absolute().parent)
        building = LoadedBuilding(path, config, rooms={}, errors={})
        for room_path in building.room_paths:
            if room_path in building.rooms or room_path in building.errors:
                raise InputError(f"rooms: {room_path} is listed twice")
            try:
                building.rooms[room_path] = load_room_config(
                    room_path, allow_uncalibrated=allow_uncalibrated, from_snapshot=True
                )
            except InputError as error:
                building.errors[room_path] = str(error)
    return building


def load_building_config(path: Path, *, allow_uncalibrated: bool = False) -> LoadedBuilding:
    """Load a building and its rooms. An invalid room file excludes only that room.

    A launched process gets the files as its launch read them.
    Raises InputError if the building file is invalid or two rooms conflict.
    """
    building = read_building(path, allow_uncalibrated=allow_uncalibrated)
    if conflict := next(find_conflicts(building), None):
        raise InputError(f"{path}: {conflict}")
    return building


def find_conflicts(building: LoadedBuilding) -> Iterator[str]:
    """Yield each reason why the rooms cannot run as one building."""
    for key, get_value in _UNIQUE_VALUE_GETTERS.items():
        path_by_value: dict[Hashable, Path] = {}
        for path, room in building.rooms.items():
            value = get_value(room)
            if value is not None and path_by_value.setdefault(value, path) != path:
                yield f"{path_by_value[value]} and {path} must not have the same {key}"
    if any(room.name == building.config.name for room in building.rooms.values()):
        yield f"name: {building.config.name} is also the name of a room"
    if building.hosts and not building.config.host:
        yield "host: is required if a room has one; it names the totals' machine"
