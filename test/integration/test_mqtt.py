import json
import re
import signal
from dataclasses import replace

import pytest
from support.common import wait_until
from support.mqtt import (
    AVAILABILITY_TOPIC,
    LOGIN_SETTINGS,
    PASSWORD,
    STATE_TOPIC,
    USERNAME,
    MosquittoBroker,
    create_certificates,
    create_recipe_certificates,
)
from support.outputs import (
    SPECIAL_NAMES,
    get_fault_codes,
    make_occupancy,
    make_readings,
    run_worker,
)
from support.servers import find_free_port

from fisheye_perception.config.loader import validate_config
from fisheye_perception.config.outputs import MqttConfig
from fisheye_perception.errors import InputError
from fisheye_perception.faults import FaultCode
from fisheye_perception.integrations import mqtt
from fisheye_perception.integrations.mqtt import HEARTBEAT_INTERVAL_SECONDS, RoomTopics
from fisheye_perception.integrations.worker import build_readings
from fisheye_perception.types import Status

# The pattern by which Home Assistant parses a discovery topic.
DISCOVERY_TOPIC = re.compile(r"homeassistant/(binary_)?sensor/[a-zA-Z0-9_-]+/[a-zA-Z0-9_-]+/config")
CA = {"ca_file": "ca.pem"}
LOGIN = {"username": USERNAME, "password": PASSWORD}
CLIENT_CERTIFICATE = {"cert_file": "client.pem", "key_file": "client.key"}


def make_config(port, **fields):
    return MqttConfig(broker=f"127.0.0.1:{port}", **fields)


@pytest.fixture
def broker(tmp_path):
    (tmp_path / "acl").write_text("topic readwrite fisheye/#\n")
    with MosquittoBroker(tmp_path, restricted=["allow_anonymous true", "acl_file acl"]) as broker:
        yield broker


@pytest.fixture(scope="module")
def secure_broker(tmp_path_factory):
    directory = tmp_path_factory.mktemp("secure_broker")
    create_certificates(directory)
    tls = ["cafile ca.pem", "certfile broker.pem", "keyfile broker.key"]
    with MosquittoBroker(
        directory,
        login=LOGIN_SETTINGS,
        tls=[*tls, *LOGIN_SETTINGS],
        mutual=[*tls, "require_certificate true", "allow_anonymous true"],
        misnamed=["certfile client.pem", "keyfile client.key", "allow_anonymous true"],
    ) as broker:

        def make_secure_config(scheme, listener, fields):
            address = f"{scheme}127.0.0.1:{broker.ports.get(listener) or find_free_port()}"
            return validate_config(MqttConfig, {"broker": address, **fields}, directory=directory)

        broker.make_config = make_secure_config
        yield broker


class SessionDriver:
    """An `MqttSession` with a fake clock, whose network loop runs only in `update`."""

    def __init__(self, port, room_name="lab", **fields):
        config = make_config(port, **fields)
        topics = RoomTopics(config, room_name)
        self.now = 0.0
        self.client = mqtt.connect_client(config, topics.device_id, topics.availability)
        self.session = mqtt.MqttSession(self.client, topics, self.now)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.session.close()

    def update(self, readings, elapsed=0.0):
        self.now += elapsed
        for _ in range(2):  # the second update acts on the responses to the first
            self.session.update(readings, self.now)
            self._wait_for_round_trip()

    def _wait_for_round_trip(self):
        acknowledgments = []
        self.client.on_unsubscribe = lambda *_: acknowledgments.append(True)
        self.client.unsubscribe("unused")
        while not acknowledgments:
            assert not self.client.loop()


def read_entities(broker, room_name="lab"):
    retained = broker.read_retained()
    entities = (json.loads(retained[topic]) for topic in retained if topic.endswith("/config"))
    return {entity["name"]: entity for entity in entities if entity["device"]["name"] == room_name}


def read_area_names(broker, room_name="lab"):
    return {name.split()[0] for name in read_entities(broker, room_name) if name[0].islower()}


@pytest.mark.parametrize(
    ("scheme", "listener", "fields"),
    [
        ("mqtt://", "login", LOGIN),
        ("mqtts://", "tls", LOGIN | CA),
        ("", "mutual", CA | CLIENT_CERTIFICATE),
        ("mqtts://", "misnamed", {"verify": False}),
    ],
)
def test_publisher_connects_with_login_or_tls(secure_broker, scheme, listener, fields):
    config = secure_broker.make_config(scheme, listener, fields)
    subscriber = secure_broker.create_subscriber()

    mqtt.probe_broker(config)

    with run_worker(mqtt.MqttPublisher(config, "lab"), make_readings(3)) as publisher:
        wait_until(lambda: subscriber.get_json(STATE_TOPIC).get("count") == 3)
        wait_until(lambda: publisher.get_faults() == [])


@pytest.mark.parametrize(
    ("scheme", "listener", "fields", "message"),
    [
        ("mqtt://", "closed", {}, "refuses the connection"),
        ("mqtt://", "login", {}, "needs a login"),
        ("mqtt://", "login", LOGIN | {"password": "hunter2"}, "refuses the login"),
        ("mqtt://", "tls", LOGIN, "use mqtts://"),
        ("mqtts://", "login", LOGIN, "use mqtt://"),
        ("mqtts://", "tls", LOGIN, "not trusted"),
        ("mqtts://", "tls", LOGIN | {"ca_file": "other_ca.pem"}, "not trusted"),
        ("mqtts://", "misnamed", CA, "not trusted .*mismatch"),
        ("mqtts://", "mutual", CA, "`cert_file` and `key_file` that it may require"),
        ("mqtts://", "mutual", CLIENT_CERTIFICATE | {"key_file": "ca.key"}, "`key_file` must be"),
        ("mqtts://", "mutual", CLIENT_CERTIFICATE | {"key_file": "encrypted.key"}, "passphrase"),
    ],
)
def test_probe_error_names_cause_without_password(secure_broker, scheme, listener, fields, message):
    with pytest.raises(InputError, match=message) as error_info:
        mqtt.probe_broker(secure_broker.make_config(scheme, listener, fields))

    assert PASSWORD not in str(error_info.value)
    assert "hunter2" not in str(error_info.value)


def test_every_discovered_entity_resolves_to_its_value(broker):
    subscriber = broker.create_subscriber()
    zones = {name: count for count, name in enumerate(SPECIAL_NAMES)}
    values = {}
    with SessionDriver(broker.port) as driver:
        driver.update(make_readings(9, zones | {"uncovered": None}, lines=["a/#"], dwell=61.4))
        subscriber.synchronize()
        entities = read_entities(broker)
        for name, entity in entities.items():
            field = re.fullmatch(r"{{ value_json\['(\w+)'\] }}", entity["value_template"])[1]
            values[name] = subscriber.get_json(entity["state_topic"])[field]
            assert subscriber.latest[entity["availability_topic"]] == "online"
            assert entity["expire_after"] > 2 * HEARTBEAT_INTERVAL_SECONDS
        assert all(map(DISCOVERY_TOPIC.fullmatch, broker.read_retained()))

    assert len({entity["unique_id"] for entity in entities.values()}) == 4 + 9 * 5 + 2
    assert {name: values[f"{name} count"] for name in zones} == zones
    expected = {"Count": 9, "Occupied": True, "Status": "OK", "Over capacity": False}
    expected |= {"a/# in": 7, "a/# out": 4, "a/# occupied": False, "café mean dwell": 61}
    assert expected.items() <= values.items()
    assert {value for name, value in values.items() if "uncovered" in name} == {None}


def test_close_publishes_unknown_count_and_offline(broker):
    subscriber = broker.create_subscriber()

    with SessionDriver(broker.port) as driver:
        driver.update(make_readings(9))

    subscriber.synchronize()
    assert subscriber.get_json(STATE_TOPIC)["count"] is None
    assert subscriber.latest[AVAILABILITY_TOPIC] == "offline"


def test_states_are_sent_only_on_change_heartbeat_or_birth(broker):
    subscriber = broker.create_subscriber()
    topics = STATE_TOPIC, "fisheye/lab/zones/desk", "homeassistant/sensor/fisheye--lab/count/config"

    def count_messages(count, elapsed, dwell=0):
        subscriber.messages.clear()
        driver.update(make_readings(count, {"desk": 1}, dwell=dwell), elapsed)
        subscriber.synchronize()
        return [len(subscriber.get_payloads(topic)) for topic in topics]

    with SessionDriver(broker.port) as driver:
        assert count_messages(1, elapsed=0) == [1, 1, 1]
        assert count_messages(1, elapsed=1) == [1, 1, 0]  # Home Assistant has subscribed by now
        assert count_messages(1, elapsed=1, dwell=2) == [0, 0, 0]
        assert count_messages(2, elapsed=1, dwell=3) == [1, 0, 0]
        assert count_messages(2, elapsed=HEARTBEAT_INTERVAL_SECONDS) == [1, 1, 0]
        subscriber.client.publish("homeassistant/status", "online")
        subscriber.synchronize()
        assert count_messages(2, elapsed=0) == [1, 1, 1]


def test_late_last_will_is_cleared(broker):
    subscriber = broker.create_subscriber()
    with SessionDriver(broker.port) as driver:
        driver.update(make_readings(1))
        subscriber.client.publish(AVAILABILITY_TOPIC, "offline", retain=True)
        subscriber.synchronize()

        driver.update(make_readings(1))

        assert AVAILABILITY_TOPIC not in broker.read_retained()


def test_authority_of_mosquittos_recipe_is_accepted_and_still_verified(tmp_path):
    create_recipe_certificates(tmp_path)
    tls = ["cafile ca.crt", "certfile server.crt", "keyfile server.key", "allow_anonymous true"]
    with MosquittoBroker(tmp_path, tls=tls) as broker:
        address = f"mqtts://localhost:{broker.ports['tls']}"
        ca_file = str(tmp_path / "ca.crt")

        mqtt.probe_broker(MqttConfig(broker=address, ca_file=ca_file))

        for config in (
            MqttConfig(broker=address),
            make_config(broker.ports["tls"], ca_file=ca_file),
        ):
            with pytest.raises(InputError, match="not trusted"):
                mqtt.probe_broker(config)


def test_dark_empty_room_is_published_as_unoccupied_and_degraded(broker):
    subscriber = broker.create_subscriber()
    with SessionDriver(broker.port) as driver:
        driver.update(build_readings(replace(make_occupancy(0), status=Status.DEGRADED)))
        subscriber.synchronize()

        state = subscriber.get_json(STATE_TOPIC)

    assert (state["count"], state["occupied"], state["status"]) == (0, False, "DEGRADED")


def test_renamed_zone_keeps_its_entities(broker):
    subscriber = broker.create_subscriber()
    with SessionDriver(broker.port) as driver:
        driver.update(make_readings(1, {"desk": 1}))
        unique_id = read_entities(broker)["desk count"]["unique_id"]
        room, zone = make_readings(1, {"table": 1})

        driver.update([room, replace(zone, shape_id="desk")])

    entity = read_entities(broker)["table count"]
    assert (entity["unique_id"], entity["state_topic"]) == (unique_id, "fisheye/lab/zones/table")
    subscriber.synchronize()
    assert all(item.payload for item in subscriber.messages if item.topic.endswith("/config"))


def test_only_entities_of_removed_zones_and_lines_are_deleted(broker):
    for room_name in ("lab", "lab_2"):
        with SessionDriver(broker.port, room_name) as driver:
            driver.update(make_readings(1, {"a": 1, "b": 0, "c": 0}, lines=["door", "gate"]))

    with SessionDriver(broker.port) as driver:
        driver.update(build_readings(make_occupancy(None, {"a": None, "b": None}), ["door"]))
        assert read_area_names(broker) == {"a", "b", "door"}
        driver.update(make_readings(1, {"b": 1, "d": 0}, lines=["door"]))
        assert read_area_names(broker) == {"b", "d", "door"}
    assert read_area_names(broker, "lab_2") == {"a", "b", "c", "door", "gate"}


@pytest.mark.parametrize(
    ("fields", "discovery_prefixes"),
    [({"discovery": False}, []), ({"discovery_prefix": "ha"}, ["ha"])],
)
def test_topics_use_configured_prefixes(broker, fields, discovery_prefixes):
    subscriber = broker.create_subscriber()

    with SessionDriver(broker.port, topic_prefix="site/2/", **fields) as driver:
        driver.update(make_readings(1))

    subscriber.synchronize()
    assert "site/2/lab/state" in subscriber.latest
    prefixes = {topic.split("/")[0] for topic in subscriber.latest}
    assert prefixes == {"site", "marker", *discovery_prefixes}


def test_topics_denied_by_acl_are_reported(broker):
    for port, expected in [
        (broker.port, []),
        (broker.ports["restricted"], ["homeassistant/+/fisheye--lab/+/config"]),
    ]:
        with SessionDriver(port) as driver:
            driver.update(make_readings(1), elapsed=60)

            assert driver.session.get_denied_topics(driver.now) == expected


def test_publisher_reports_denied_topics_as_fault(broker, monkeypatch):
    monkeypatch.setattr(mqtt, "HEARTBEAT_INTERVAL_SECONDS", 0.1)
    publisher = mqtt.MqttPublisher(make_config(broker.ports["restricted"]), "lab")

    with run_worker(publisher, make_readings(1)):
        wait_until(lambda: get_fault_codes(publisher) == [FaultCode.OUTPUT_DENIED])


def test_send_queue_is_bounded_while_broker_is_stopped(broker):
    driver = SessionDriver(broker.port)
    readings = make_readings(1, {f"{n:060}": 1 for n in range(64)})
    broker.process.send_signal(signal.SIGSTOP)
    while not driver.client.want_write():
        driver.now += HEARTBEAT_INTERVAL_SECONDS
        driver.session.update(readings, driver.now)
    queue_length = len(driver.client._out_packet)

    driver.session.update(readings, driver.now + HEARTBEAT_INTERVAL_SECONDS)

    assert len(driver.client._out_packet) == queue_length
    mqtt.abort_connection(driver.client)


def test_probe_publishes_nothing_and_keeps_room_connected(broker):
    with SessionDriver(broker.port) as driver:
        driver.update(make_readings(1))
        subscriber = broker.create_subscriber()
        subscriber.messages.clear()

        mqtt.probe_broker(make_config(broker.port))

        driver.update(make_readings(1))
        subscriber.synchronize()
        assert driver.client.is_connected()
        assert [message.topic.split("/")[0] for message in subscriber.messages] == ["marker"]


def test_duplicate_room_name_is_reported_as_conflict(broker):
    first, second = (mqtt.MqttPublisher(make_config(broker.port), "lab") for _ in range(2))

    with run_worker(first, make_readings(1)), run_worker(second, make_readings(1)):
        wait_until(
            lambda: FaultCode.OUTPUT_CONFLICT in get_fault_codes(first) + get_fault_codes(second)
        )
