"""Desks in MQTT, on a fake client and clock, and in BACnet."""

import json
from pathlib import Path
from unittest.mock import Mock

import pytest

from fisheye_perception.config.loader import parse_room_config
from fisheye_perception.config.outputs import MqttConfig
from fisheye_perception.integrations.bacnet import build_points
from fisheye_perception.integrations.mqtt import MqttSession, RoomTopics
from fisheye_perception.integrations.worker import ReadingBuilder
from fisheye_perception.types import DeskState, Occupancy, Status

DISCOVERY_TOPIC = "homeassistant/binary_sensor/fisheye--lab/desk--A1--occupied/config"


def build_desk_readings(states, ids=None):
    desks = {name: {"floor": [0, 0], "id": (ids or {}).get(name)} for name in states}
    room = parse_room_config({"cameras": {"a": {"source": "a.mp4"}}, "desks": desks}, Path())
    desk_states = tuple(DeskState(*item) for item in states.items())
    return ReadingBuilder().update(room, Occupancy(0, Status.OK, 1, desks=desk_states))


class FakeConnection:
    def __init__(self):
        self._client = Mock(want_write=lambda: False)
        self._now = 0
        topics = RoomTopics(MqttConfig(broker="broker.example"), "lab")
        self._session = MqttSession(self._client, topics, self._now)

    def serve(self, readings, duration=1):
        """Return the topic and the payload of each message of `duration` seconds."""
        self._client.publish.reset_mock()
        for _ in range(duration):
            self._session.update(readings, self._now)
            self._now += 1
        return [call.args for call in self._client.publish.call_args_list]


@pytest.fixture
def connection():
    return FakeConnection()


def test_desk_is_one_occupancy_entity(connection):
    messages = dict(connection.serve(build_desk_readings({"A1": False})))

    entity = json.loads(messages[DISCOVERY_TOPIC])
    assert [topic for topic in messages if "desk--" in topic] == [DISCOVERY_TOPIC]
    assert (entity["name"], entity["device_class"]) == ("A1", "occupancy")
    assert json.loads(messages[entity["state_topic"]])["occupied"] is False
    assert json.loads(messages["fisheye/lab/state"])["free_desks"] == 1
    assert "homeassistant/sensor/fisheye--lab/free_desks/config" in messages


def test_renamed_desk_keeps_its_entity(connection):
    before = dict(connection.serve(build_desk_readings({"A1": True})))
    after = dict(connection.serve(build_desk_readings({"Window": True}, {"Window": "A1"})))

    old_entity, new_entity = (json.loads(item[DISCOVERY_TOPIC]) for item in (before, after))
    assert (new_entity["name"], new_entity["unique_id"]) == ("Window", old_entity["unique_id"])


def test_deleted_desk_loses_its_entity(connection):
    connection.serve(build_desk_readings({"A1": True, "A2": True}))
    assert (DISCOVERY_TOPIC, b"") in connection.serve(build_desk_readings({"A2": True}))


def test_desk_is_sent_on_change_and_otherwise_once_a_minute(connection):
    def list_desk_topics(states, duration):
        messages = connection.serve(build_desk_readings(states), duration)
        return [topic for topic, _ in messages if topic.startswith("fisheye/lab/desks/")]

    list_desk_topics({"A1": False, "A2": False}, 20)

    assert list_desk_topics({"A1": True, "A2": False}, 20) == ["fisheye/lab/desks/A1"]
    assert len(list_desk_topics({"A1": True, "A2": False}, 120)) == 4


def test_default_desk_names_have_distinct_bacnet_objects():
    states = {f"desk {number}": number > 3 for number in range(1, 501)}

    points, faults = build_points(build_desk_readings(states))

    values = {point.name: point.value for point in points.values()}
    assert faults == []
    assert points["analog-input", 2].value == values["Room free desks"] == 3
    assert [values[f"Desk {name} occupied"] for name in states] == list(states.values())
    assert max(instance for _, instance in points) < 2**22 - 1
