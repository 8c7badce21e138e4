"""The nodes that consume occupancy: the MQTT bridge and the BACnet server."""

from functools import partial
from typing import Any

from fisheye_perception.config.loader import validate_config
from fisheye_perception.config.outputs import BacnetConfig
from fisheye_perception.config.room import describe_withheld_outputs
from fisheye_perception.errors import InputError, prefix_errors
from fisheye_perception.integrations.worker import ReadingBuilder
from fisheye_perception.live.outputs import Protocol, create_output_worker
from fisheye_perception.ros.nodes.base import BaseNode
from fisheye_perception.ros.process import run_node
from fisheye_perception.ros.room_context import RoomContext
from fisheye_perception.ros.subscribers import OccupancySubscriber
from fisheye_perception.types import Occupancy

_NODE_NAMES = {"mqtt": "mqtt_bridge", "bacnet": "bacnet_server"}


class OutputNode(BaseNode):
    """Passes a room's occupancy to the worker of `protocol`, and imports only its library."""

    def __init__(self, protocol: Protocol, **node_options: Any) -> None:  # noqa: ANN401
        super().__init__(_NODE_NAMES[protocol], **node_options)
        self._room = context = RoomContext(self)
        room = context.config
        if protocol in context.withheld_outputs:
            raise InputError(f"{context.path}: {describe_withheld_outputs([protocol])}")
        if protocol == "bacnet" and room.bacnet:
            config = self._declare_bacnet_config(room.bacnet, room.namespace)
            room = room.model_copy(update={"bacnet": config})
        if not (worker := create_output_worker(room, protocol)):
            raise InputError(f"{context.path}: has no `{protocol}`")
        self._worker = worker
        self._reading_builder = ReadingBuilder()
        self._on_occupancy(OccupancySubscriber(self, room, self._on_occupancy).occupancy)
        self.fault_sources.append(self._worker.get_faults)
        self._worker.start()
        self.exit_stack.callback(self._worker.stop)

    def has_failed(self) -> bool:
        """Return whether the worker's thread has ended."""
        return not self._worker.is_alive()

    def _declare_bacnet_config(self, config: BacnetConfig, namespace: str) -> BacnetConfig:
        """Return the device of this instance of the room, whose identifiers must be unique."""
        offset = self.declare_read_only_parameter(
            "port_offset", 0, "Added to the UDP port, and to `bacnet.device` if that is set."
        )
        raw_config = {
            "address": config.address.partition(":")[0],
            "port": config.endpoint[1] + offset,
            "device": None if config.device is None else config.device + offset,
        }
        with prefix_errors(f"bacnet, with the parameter `port_offset` of {offset}"):
            shifted_config = validate_config(BacnetConfig, raw_config)
        name = config.name and f"{namespace}/{config.name}".removeprefix("/")
        return shifted_config.model_copy(update={"name": name})

    def _on_occupancy(self, occupancy: Occupancy) -> None:
        self._room.reload_config()  # a timer could see a rename later than the fusion does
        self._worker.readings = self._reading_builder.update(self._room.config, occupancy)


def main_mqtt_bridge() -> None:
    """Run the `mqtt_bridge` executable."""
    run_node(partial(OutputNode, "mqtt"))


def main_bacnet_server() -> None:
    """Run the `bacnet_server` executable."""
    run_node(partial(OutputNode, "bacnet"))
