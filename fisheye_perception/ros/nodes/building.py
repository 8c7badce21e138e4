"""The node that sums a building's rooms, and serves the building file's outputs."""

import json
from typing import Any

from std_msgs.msg import UInt32

from fisheye_perception.config.building import LoadedBuilding, load_building_config
from fisheye_perception.config.namespaces import get_parent_namespace
from fisheye_perception.errors import InputError
from fisheye_perception.live.building import UPDATE_INTERVAL_SECONDS, BuildingService
from fisheye_perception.msg import BuildingOccupancy
from fisheye_perception.occupancy.counter import compute_building_total
from fisheye_perception.ros.conversions import building_total_to_message, make_header
from fisheye_perception.ros.nodes.base import BaseNode
from fisheye_perception.ros.process import run_node
from fisheye_perception.ros.publishers import DELIVERY_TIMEOUT
from fisheye_perception.ros.qos import LATCHED
from fisheye_perception.ros.subscribers import OccupancySubscriber
from fisheye_perception.types import Occupancy


class BuildingAggregatorNode(BaseNode):
    """Publishes the total. A room whose file is invalid is missing under the file's path."""

    def __init__(self, **node_options: Any) -> None:  # noqa: ANN401
        super().__init__("totals", **node_options)
        self._building = building = load_building_config(self.declare_config_path("building"))
        namespace = get_parent_namespace(self.get_namespace(), [building.config.name])
        self._subscribers = {
            room.name: OccupancySubscriber(self, room.with_namespace(namespace))
            for room in building.rooms.values()
        }
        port = self.declare_read_only_parameter("port", building.dashboard_port, "The HTTP port.")
        if not 0 < port < 2**16:
            raise InputError(f"parameter `port` is {port}; expected 1 to 65535")
        self._service = BuildingService(
            building,
            self._get_occupancies,
            self._declare_room_ports(building),
            self.get_logger().info,
            self.get_logger().warning,
            namespace=namespace,
            is_live=not self.uses_sim_time,
            port=port,
        )
        self.exit_stack.callback(self._service.close)
        self.fault_sources.append(self._service.get_faults)
        self.hardware_id = self._service.qualified_name
        create = self.create_overridable_publisher
        self._occupancy = create(BuildingOccupancy, f"/{self.hardware_id}/occupancy", LATCHED)
        self._count = create(UInt32, f"/{self.hardware_id}/count", 10)
        self._update_total()
        self.create_steady_timer(UPDATE_INTERVAL_SECONDS, self._update_total)
        self.exit_stack.callback(self._occupancy.wait_for_all_acked, DELIVERY_TIMEOUT)
        self.exit_stack.callback(self._publish_total, {})  # no count outlives the node

    def has_failed(self) -> bool:
        """Return whether every room is missing."""
        return self._service.state.total.count is None

    def _declare_room_ports(self, building: LoadedBuilding) -> dict[str, int]:
        offset = self.declare_read_only_parameter(
            "port_offset", 0, "Added to the rooms' dashboard ports in the page's links."
        )
        text = self.declare_read_only_parameter(
            "room_ports", "{}", "A JSON object of dashboard ports by room, which override those."
        )
        ports = {
            room.name: building.get_dashboard_port(path) + offset
            for path, room in building.rooms.items()
            if room.dashboard
        }
        try:
            return ports | {name: int(port) for name, port in json.loads(text).items()}
        except (ValueError, TypeError, AttributeError):
            expected = '{"lab": 8484}'
            raise InputError(f"parameter `room_ports` is {text}; expected {expected}") from None

    def _get_occupancies(self) -> dict[str, Occupancy]:
        return {name: subscriber.occupancy for name, subscriber in self._subscribers.items()}

    def _update_total(self) -> None:
        self._service.update()
        self._publish_total(self._get_occupancies())

    def _publish_total(self, occupancies: dict[str, Occupancy]) -> None:
        unknown = Occupancy(self.get_ros_time())
        names = [*self._subscribers, *map(str, self._building.errors)]
        total = compute_building_total({name: occupancies.get(name, unknown) for name in names})
        header = make_header(unknown.timestamp, self._building.config.name)
        self._occupancy.publish(building_total_to_message(header, total))
        if total.count is not None:
            self._count.publish(UInt32(data=total.count))


def main() -> None:
    """Run the `totals` executable."""
    run_node(BuildingAggregatorNode, announces_often=True)
