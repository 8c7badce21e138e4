"""Creates a room's MQTT and BACnet workers. Each imports its library only when it is used."""

from typing import Literal

from fisheye_perception.config.room import RoomConfig
from fisheye_perception.integrations.worker import OutputWorker

Protocol = Literal["mqtt", "bacnet"]


def create_output_worker(room: RoomConfig, protocol: Protocol) -> OutputWorker | None:
    """Return a worker that has not been started, or None if the room has no such output."""
    if protocol == "mqtt" and room.mqtt:
        from fisheye_perception.integrations.mqtt import MqttPublisher

        return MqttPublisher(room.mqtt, room.qualified_name)
    if protocol == "bacnet" and room.bacnet:
        from fisheye_perception.integrations.bacnet import BacnetServer

        return BacnetServer(room.bacnet, room.qualified_name)
    return None
