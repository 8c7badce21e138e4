"""Publishes a building's total and its rooms on one MQTT connection, with one last will."""

import time
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

from fisheye_perception.config.building import LoadedBuilding
from fisheye_perception.config.loader import ConfigReloader
from fisheye_perception.config.outputs import MqttConfig
from fisheye_perception.integrations.mqtt import MqttPublisher, RoomTopics, encode_identifier
from fisheye_perception.integrations.worker import Reading, ReadingBuilder, Value
from fisheye_perception.occupancy.building import BuildingState, build_building_state
from fisheye_perception.types import Occupancy

# A Home Assistant state has at most 255 characters, so the names are an attribute.
_MISSING_COUNT_TEMPLATE = (
    "{{ none if value_json.missing_rooms is none else value_json.missing_rooms | length }}"
)
_MISSING_NAMES_TEMPLATE = "{{ {'rooms': value_json.missing_rooms} | tojson }}"


class BuildingTopics(RoomTopics):
    """The total has a room's topics, and each room has the same under `PREFIX/BUILDING/ROOM`.

    All discovery topics are the building's, so that it deletes the entities of a removed room.
    """

    def __init__(self, config: MqttConfig, building_name: str) -> None:
        super().__init__(config, building_name)
        self._get_room_topics = cache(lambda name: RoomTopics(config, f"{building_name}/{name}"))

    def get_state_topic(self, reading: Reading) -> str:
        """Return the topic of a reading's JSON."""
        if reading.room_name:
            return self._get_room_topics(reading.room_name).get_state_topic(reading)
        return super().get_state_topic(reading)

    def describe_entity(self, reading: Reading, field: str) -> tuple[str, str, dict[str, Any]]:
        """Return an entity's component, id and configuration. Each room is its own device."""
        if not reading.room_name:
            component, entity_id, config = super().describe_entity(reading, field)
            config["device"]["model"] = "Building total"
            if field == "missing_rooms":
                config["value_template"] = _MISSING_COUNT_TEMPLATE
                config["json_attributes_topic"] = config["state_topic"]
                config["json_attributes_template"] = _MISSING_NAMES_TEMPLATE
            return component, entity_id, config
        room_topics = self._get_room_topics(reading.room_name)
        component, entity_id, config = room_topics.describe_entity(reading, field)
        config["availability_topic"] = self.availability
        config["device"] |= {"name": reading.room_name, "via_device": self.device_id}
        return component, f"{encode_identifier(reading.room_name)}--{entity_id}", config


def build_total_reading(state: BuildingState) -> Reading:
    """Return the building's own values. An incomplete count of 0 does not mean unoccupied."""
    total = state.total
    is_unknown = total.count is None or (total.count == 0 and state.is_lower_bound)
    values: dict[str, Value] = {
        "count": total.count,
        "occupied": None if is_unknown else bool(total.count),
        "status": total.status.name,
        "lower_bound": None if total.count is None else state.is_lower_bound,
        "missing_rooms": total.missing_rooms,
    }
    if state.desk_count:
        values["free_desks"] = total.free_desk_count
    return Reading("room", "", values)


class BuildingMqttPublisher(MqttPublisher):
    """Publishes the total, and the rooms whose files have no `mqtt` key."""

    def __init__(self, building: LoadedBuilding, config: MqttConfig, qualified_name: str) -> None:
        super().__init__(config, qualified_name, BuildingTopics)
        self._building = building
        self._rooms = {
            room.name: (ConfigReloader(path), ReadingBuilder())
            for path, room in building.rooms.items()
            if "mqtt" not in room.model_fields_set
        }
        self._withheld_rooms = set(building.withheld_rooms)

    def update(self, occupancies: Mapping[str, Occupancy]) -> None:
        """Replace the readings with those of `occupancies`, which are by room name."""
        live = {name: occupancies[name] for name in occupancies.keys() - self._withheld_rooms}
        state = build_building_state(self._building, live, time.time())
        readings = [build_total_reading(state)]
        for name, (reloader, builder) in self._rooms.items():
            reloader.reload()
            room_readings = builder.update(reloader.room, state.rooms[name])
            readings += map(partial(replace, room_name=name), room_readings)
        self.readings = readings
