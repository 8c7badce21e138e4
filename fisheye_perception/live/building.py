"""A running building: its total, its faults, its dashboard and its MQTT output."""

import logging
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from fisheye_perception.config.building import LoadedBuilding
from fisheye_perception.config.room import describe_withheld_outputs
from fisheye_perception.faults import Fault, FaultCode
from fisheye_perception.occupancy.building import build_building_state
from fisheye_perception.occupancy.counter import BuildingTotal
from fisheye_perception.types import Occupancy

if TYPE_CHECKING:
    from fisheye_perception.integrations.building_mqtt import BuildingMqttPublisher
    from fisheye_perception.live.dashboard import DashboardListener

UPDATE_INTERVAL_SECONDS = 0.5  # an update for each input would be quadratic in the room count
_MISSING_CAUSES = "it is paused, has lost its cameras, did not start, or its host is unreachable"

log = logging.getLogger(__name__)


class BuildingService:
    """Sums the rooms, and serves the building file's outputs, whose libraries it imports on use.

    Parameters
    ----------
    get_occupancies
        Returns each running room's occupancy, by name. Any other room is missing.
    room_ports
        The port of each room's dashboard, by name, to which the page links.
    is_live
        Whether the counts are of the present, and may go to MQTT.
    port
        Overrides the port of the building's dashboard.

    Raises
    ------
    InputError
        If a variable in `dashboard` or `mqtt` is unset.
    """

    def __init__(
        self,
        building: LoadedBuilding,
        get_occupancies: Callable[[], Mapping[str, Occupancy]],
        room_ports: Mapping[str, int],
        log_info: Callable[[str], object],
        log_warning: Callable[[str], object] = log.warning,
        *,
        namespace: str = "",
        is_live: bool = True,
        port: int | None = None,
    ) -> None:
        self._building = building
        self._get_occupancies = get_occupancies
        self.qualified_name = f"{namespace}/{building.config.name}".removeprefix("/")
        self.state = build_building_state(building, {}, time.time())
        self._listener: DashboardListener | None = None
        self._publisher: BuildingMqttPublisher | None = None
        if dashboard := building.config.dashboard:
            from fisheye_perception.dashboard.building import BuildingApp
            from fisheye_perception.live import dashboard as live_dashboard

            self._app = BuildingApp(
                building, lambda: self.state, self._get_output_faults, room_ports, namespace
            )
            self._listener = live_dashboard.DashboardListener(
                self._app, dashboard, port or building.dashboard_port, None, log_info, log_warning
            )
        if is_live and (mqtt := building.config.mqtt):
            from fisheye_perception.integrations import building_mqtt

            self._publisher = building_mqtt.BuildingMqttPublisher(
                building, mqtt, self.qualified_name
            )
            if names := ", ".join(building.withheld_rooms):
                log_warning(f"{names}: {describe_withheld_outputs(['mqtt'])}")
            self._publisher.update({})
            self._publisher.start()

    def update(self) -> BuildingTotal:
        """Sum the rooms, and pass them to the outputs. Call this every UPDATE_INTERVAL_SECONDS."""
        occupancies = self._get_occupancies()
        self.state = build_building_state(self._building, occupancies, time.time())
        if self._listener:
            self._app.record_state(self.state)
            self._listener.ensure_listening()
        if self._publisher:
            self._publisher.update(occupancies)
        return self.state.total

    def get_faults(self) -> list[Fault]:
        """Return the rooms that the total lacks or that are degraded, and the outputs' faults."""
        faults = [
            Fault(FaultCode.CONFIG_INVALID, "a room file is invalid", detail=error_message)
            for error_message in self._building.errors.values()
        ]
        valid_names = {room.name for room in self._building.rooms.values()}
        if names := ", ".join(filter(valid_names.__contains__, self.state.total.missing_rooms)):
            message = f"no count from {names}: {_MISSING_CAUSES}"
            faults.append(Fault(FaultCode.ROOM_MISSING, message))
        if names := ", ".join(self.state.total.degraded_rooms):
            faults.append(Fault(FaultCode.ROOM_DEGRADED, f"the status is DEGRADED in {names}"))
        return faults + self._get_output_faults()

    def close(self) -> None:
        """Release the port, and tell the broker that the building is offline."""
        if self._listener:
            self._listener.close()
        if self._publisher:
            self._publisher.stop()

    def _get_output_faults(self) -> list[Fault]:
        faults = self._listener.get_faults() if self._listener else []
        return faults + (self._publisher.get_faults() if self._publisher else [])
