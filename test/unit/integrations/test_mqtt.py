import json

from support.outputs import make_readings

from fisheye_perception.config.outputs import MqttConfig
from fisheye_perception.integrations.mqtt import RoomTopics, encode_identifier


def test_encode_identifier_is_injective(rng):
    def make_name():
        return "".join(rng.choice(list("-2d_ é"), rng.integers(1, 4)))

    pairs = {(make_name(), make_name()) for _ in range(3000)}

    assert len({encode_identifier(*pair) for pair in pairs}) == len(pairs)


def test_zone_discovery_message_has_documented_topic_and_ids():
    topics = RoomTopics(MqttConfig(broker="broker.example"), "lab")
    _, zone = make_readings(1, {"A café": 1})

    topic, payload = topics.build_discovery_message(zone, "count")

    assert topic == "homeassistant/sensor/fisheye--lab/zone--A-20caf-c3-a9--count/config"
    assert json.loads(payload)["unique_id"] == "fisheye--lab--zone--A-20caf-c3-a9--count"
    assert json.loads(payload)["state_topic"] == "fisheye/lab/zones/A-20caf-c3-a9"
