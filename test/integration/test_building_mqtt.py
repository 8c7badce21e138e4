import json
import re
import socket
from contextlib import closing

import pytest
from jinja2 import Template
from support.buildings import make_room_occupancy, save_building
from support.common import wait_until
from support.mqtt import MosquittoBroker

from fisheye_perception.config.building import load_building_config
from fisheye_perception.integrations import mqtt
from fisheye_perception.live.building import BuildingService
from fisheye_perception.types import DeskState, ZoneState

STATE_TOPIC = "fisheye/building/state"
AVAILABILITY_TOPIC = "fisheye/building/availability"
# The pattern by which Home Assistant parses a discovery topic.
DISCOVERY_TOPIC = re.compile(r"homeassistant/(binary_)?sensor/[a-zA-Z0-9_-]+/[a-zA-Z0-9_-]+/config")


@pytest.fixture
def broker(tmp_path):
    with MosquittoBroker(tmp_path) as broker:
        yield broker


def start_building(directory, broker, rooms, occupancies):
    outputs = {"mqtt": {"broker": f"127.0.0.1:{broker.port}"}, "dashboard": False}
    building = load_building_config(save_building(directory, rooms, **outputs))
    service = BuildingService(building, lambda: occupancies, {}, print)
    service.update()
    return closing(service)


def wait_for_count(subscriber, topic, expected):
    wait_until(lambda: subscriber.get_json(topic).get("count") == expected, description=topic)


def read_entities(broker):
    retained = broker.read_retained().items()
    return {topic: json.loads(text) for topic, text in retained if topic.endswith("/config")}


def test_total_names_the_missing_rooms_and_each_room_has_its_own_topics(broker, tmp_path):
    subscriber = broker.create_subscriber()
    rooms = {"lab": {}, "hall": {}, "attic": None, "office": {"mqtt": False}}
    lab = make_room_occupancy(3, zones=(ZoneState("door", 1),), desks=(DeskState("d1", False),))
    occupancies = {"lab": lab, "office": make_room_occupancy(2)}

    with start_building(tmp_path, broker, rooms, occupancies):
        wait_for_count(subscriber, "fisheye/building/lab/zones/door", 1)
        wait_until(lambda: subscriber.latest.get(AVAILABILITY_TOPIC) == "online")
        total = subscriber.get_json(STATE_TOPIC)
        room_counts = [
            subscriber.get_json(f"fisheye/building/{name}/state").get("count", "absent")
            for name in ("lab", "hall", "office")
        ]
        entities = read_entities(broker)

    assert (total["count"], total["status"], total["lower_bound"]) == (5, "DEGRADED", True)
    assert (total["missing_rooms"], total["free_desks"]) == (["hall", "attic.yaml"], 1)
    assert room_counts == [3, None, "absent"]
    assert all(map(DISCOVERY_TOPIC.fullmatch, entities))
    configs = entities.values()
    assert len({config["unique_id"] for config in configs}) == len(entities)
    assert {config["device"]["name"] for config in configs} == {"building", "lab", "hall"}
    assert {config["availability_topic"] for config in configs} == {AVAILABILITY_TOPIC}
    missing = entities["homeassistant/sensor/fisheye--building/missing_rooms/config"]
    assert Template(missing["value_template"]).render(value_json=total) == "2"
    attributes = Template(missing["json_attributes_template"]).render(value_json=total)
    assert json.loads(attributes) == {"rooms": ["hall", "attic.yaml"]}


def test_restart_deletes_the_entities_of_a_removed_room(broker, tmp_path):
    subscriber = broker.create_subscriber()
    occupancies = {"lab": make_room_occupancy(3), "hall": make_room_occupancy(4)}
    with start_building(tmp_path, broker, {"lab": {}, "hall": {}}, occupancies):
        wait_for_count(subscriber, "fisheye/building/hall/state", 4)
    wait_until(lambda: subscriber.latest.get(AVAILABILITY_TOPIC) == "offline")
    assert subscriber.get_json(STATE_TOPIC)["count"] is None

    def get_device_names():
        return {config["device"]["name"] for config in read_entities(broker).values()}

    with start_building(tmp_path, broker, {"lab": {}}, occupancies):
        wait_until(lambda: get_device_names() == {"building", "lab"})


def test_broker_sends_the_last_will_when_the_connection_is_lost(broker, tmp_path, monkeypatch):
    clients = []
    connect_client = mqtt.connect_client

    def record_client(*arguments):
        clients.append(connect_client(*arguments))
        return clients[-1]

    monkeypatch.setattr(mqtt, "connect_client", record_client)
    subscriber = broker.create_subscriber()

    with start_building(tmp_path, broker, {"lab": {}}, {"lab": make_room_occupancy(3)}):
        wait_for_count(subscriber, STATE_TOPIC, 3)
        clients[0].socket().shutdown(socket.SHUT_RDWR)

        wait_until(lambda: "offline" in subscriber.get_payloads(AVAILABILITY_TOPIC))


def test_room_that_plays_a_recording_is_missing_and_not_empty(broker, tmp_path):
    subscriber = broker.create_subscriber()
    rooms = {"lab": {}, "demo": {"cameras": {"a": {"source": "demo.mp4"}}}}
    occupancies = {"lab": make_room_occupancy(0), "demo": make_room_occupancy(9)}

    with start_building(tmp_path, broker, rooms, occupancies):
        wait_for_count(subscriber, STATE_TOPIC, 0)
        total = subscriber.get_json(STATE_TOPIC)

    assert (total["missing_rooms"], total["occupied"]) == (["demo"], None)
