"""The occupancy as named values, and the thread that sends them to another system."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

from fisheye_perception.config.room import RoomConfig
from fisheye_perception.config.zones import get_shape_key
from fisheye_perception.errors import InputError
from fisheye_perception.faults import Fault, FaultCode
from fisheye_perception.timing import ExponentialBackoff
from fisheye_perception.types import Occupancy, ZoneState

POLL_INTERVAL_SECONDS = 0.2  # also limits the rate of updates
STOP_TIMEOUT_SECONDS = 3.0

Value = int | bool | str | list[str] | None


@dataclass(frozen=True)
class Reading:
    """The values of the room (whose `name` is empty), a zone, a line or a desk. None is unknown.

    `shape_id` is empty if the shape is identified by its name. `room_name` is set only for a room
    that its building publishes.
    """

    scope: Literal["room", "zone", "line", "desk"]
    name: str
    values: dict[str, Value]
    shape_id: str = ""
    room_name: str = ""

    @property
    def key(self) -> str:
        """What identifies the shape to a receiver, also after a rename."""
        return get_shape_key(self.name, self.shape_id)

    def as_unknown(self) -> "Reading":
        """Return the reading that an output sends when it stops."""
        values: dict[str, Value] = {
            field: "UNKNOWN" if field == "status" else None for field in self.values
        }
        return replace(self, values=values)


def build_readings(occupancy: Occupancy, pending_lines: Iterable[str] = ()) -> list[Reading]:
    """Return the readings. `pending_lines` are configured lines whose totals are not known yet."""
    readings = [Reading("room", "", _get_counts(occupancy) | {"status": occupancy.status.name})]
    if occupancy.desks:
        readings[0].values["free_desks"] = occupancy.free_desk_count
    for zone in occupancy.zones:
        values = _get_counts(zone)
        if zone.capacity is None:
            del values["over_capacity"]
        values["mean_dwell"] = None if zone.count is None else round(zone.mean_dwell)
        values["longest_dwell"] = None if zone.count is None else round(zone.max_dwell)
        readings.append(Reading("zone", zone.name, values))
    for line in occupancy.lines:
        readings.append(Reading("line", line.name, {"in": line.total_in, "out": line.total_out}))
    readings += [Reading("line", name, {"in": None, "out": None}) for name in pending_lines]
    return readings + [Reading("desk", d.name, {"occupied": d.occupied}) for d in occupancy.desks]


class ReadingBuilder:
    """Builds the readings of a room whose shapes can be renamed while it runs."""

    def __init__(self) -> None:
        # Earlier names remain, because an occupancy can be older than the room file.
        self._shape_ids: dict[tuple[str, str], str | None] = {}

    def update(self, room: RoomConfig, occupancy: Occupancy) -> list[Reading]:
        """Return readings with distinct keys. `room` must not be older than `occupancy`."""
        for scope, shapes in (("zone", room.zones), ("line", room.lines), ("desk", room.desks)):
            self._shape_ids |= {(scope, name): shape.id for name, shape in shapes.items()}
        readings = [
            replace(reading, shape_id=self._shape_ids.get((reading.scope, reading.name)) or "")
            for reading in build_readings(occupancy, () if occupancy.lines else room.lines)
        ]
        used_keys = set()
        # A renamed shape keeps its key if a new one takes its former name, or copies its `id`.
        for index in sorted(range(len(readings)), key=lambda index: not readings[index].shape_id):
            reading = readings[index]
            while (reading.scope, reading.key) in used_keys:
                reading = replace(reading, shape_id=f"{reading.key}/{reading.name}")
            used_keys.add((reading.scope, reading.key))
            readings[index] = reading
        return readings


def _get_counts(area: Occupancy | ZoneState) -> dict[str, Value]:
    if area.count is None:
        return dict.fromkeys(("count", "occupied", "over_capacity"))
    return {"count": area.count, "occupied": area.count > 0, "over_capacity": area.over_capacity}


class OutputWorker(threading.Thread, ABC):
    """Serves the latest readings from its own thread, so that the network blocks no caller.

    The owner sets `readings` before `start`, and then replaces the list without mutating it.
    """

    def __init__(self, protocol: str, backoff: ExponentialBackoff) -> None:
        super().__init__(name=protocol, daemon=True)
        self.readings: list[Reading] = []
        self._backoff = backoff
        self._faults = [self._make_connection_fault("starting")]
        self._stop_event = threading.Event()

    def stop(self) -> None:
        """Report all values as unknown, if a receiver is reachable in time, and end the thread."""
        self._stop_event.set()
        self.join(STOP_TIMEOUT_SECONDS)

    def get_faults(self) -> list[Fault]:
        """Return the reasons why readings are not being delivered."""
        if self.is_alive():
            return self._faults
        message = f"the {self.name} output has stopped; see the log, and launch again"
        return [Fault(FaultCode.OUTPUT_STOPPED, message)]

    @abstractmethod
    def _serve(self) -> None:
        """Serve until the connection or the worker ends. Raises InputError if it cannot start."""

    def run(self) -> None:
        """Serve and retry. Only `stop` or an unexpected exception ends the thread."""
        while not self._stop_event.is_set():
            try:
                self._serve()
            except InputError as error:
                self._faults = [self._make_connection_fault(str(error))]
            self._stop_event.wait(self._backoff.next_delay())

    def _make_connection_fault(self, detail: str) -> Fault:
        return Fault(FaultCode.OUTPUT_ERROR, f"the {self.name} output is down", detail=detail)
