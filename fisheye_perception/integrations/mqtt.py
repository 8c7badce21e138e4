"""Publishes a room's readings to an MQTT broker, with Home Assistant discovery.

States and `online` are sent at QoS 0 and never retained, so that no broker can deliver a stale
count after a crash. Heartbeats serve late subscribers.
"""

import json
import re
import secrets
import socket
import ssl
import time
from collections.abc import Callable
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

from paho.mqtt.client import Client, MQTTMessage
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.reasoncodes import ReasonCode

from fisheye_perception.config.outputs import Broker, MqttConfig
from fisheye_perception.errors import InputError
from fisheye_perception.faults import Fault, FaultCode
from fisheye_perception.integrations.worker import POLL_INTERVAL_SECONDS, OutputWorker, Reading
from fisheye_perception.timing import ExponentialBackoff
from fisheye_perception.types import Status

ONLINE = b"online"  # Home Assistant's default, for its birth message too
OFFLINE = b"offline"
KEEPALIVE_SECONDS = 5  # the broker sends the last will after 1.5 times this
CONNECT_TIMEOUT_SECONDS = 5.0
DISCONNECT_TIMEOUT_SECONDS = 1.0
SUBSCRIBE_DELAY_SECONDS = 1.0  # Home Assistant takes up to 0.5 s to subscribe to a new entity
MIN_UPDATE_INTERVAL_SECONDS = 0.1  # `loop` returns for each packet; an update visits every entity
MIN_RETRY_DELAY_SECONDS = 0.5
MAX_RETRY_DELAY_SECONDS = 15.0
STABLE_SESSION_SECONDS = 2 * MAX_RETRY_DELAY_SECONDS  # outlasts the backoff of a duplicate client
_DWELL_FIELDS = ("mean_dwell", "longest_dwell")  # change in every frame, so trigger no message
_AUTHENTICATION_FAILURES = (134, 135)  # reason codes: bad user name or password; not authorized
HEARTBEAT_INTERVAL_SECONDS = 5
EXPIRY_SECONDS = 3 * HEARTBEAT_INTERVAL_SECONDS  # for when no last will is sent
DESK_HEARTBEAT_INTERVAL_SECONDS = 60  # a room has hundreds, and they rarely change

_COUNT = {"unit_of_measurement": "people", "state_class": "measurement"}
_DWELL = {"device_class": "duration", "unit_of_measurement": "s", "state_class": "measurement"}
_TOTAL = {"unit_of_measurement": "people", "state_class": "total_increasing"}
# A template renders JSON's true, false and null as Python does, and None means unknown.
_BINARY = {"payload_on": "True", "payload_off": "False"}
_ENTITIES: dict[str, tuple[str, dict[str, Any]]] = {
    "count": ("sensor", {**_COUNT, "icon": "mdi:account-group"}),
    "occupied": ("binary_sensor", {**_BINARY, "device_class": "occupancy"}),
    "over_capacity": ("binary_sensor", {**_BINARY, "device_class": "problem"}),
    "status": ("sensor", {"device_class": "enum", "options": [status.name for status in Status]}),
    "mean_dwell": ("sensor", _DWELL),
    "longest_dwell": ("sensor", _DWELL),
    "in": ("sensor", {**_TOTAL, "icon": "mdi:login"}),
    "out": ("sensor", {**_TOTAL, "icon": "mdi:logout"}),
    "lower_bound": ("binary_sensor", {**_BINARY, "device_class": "problem"}),
    "missing_rooms": ("sensor", {"state_class": "measurement", "icon": "mdi:door-closed"}),
    "free_desks": ("sensor", {**_COUNT, "unit_of_measurement": "desks", "icon": "mdi:desk"}),
}


@lru_cache(4096)  # each update needs the topic of every desk
def encode_identifier(*names: str) -> str:
    """Encode `names` injectively, in the characters that Home Assistant allows in an id."""
    return "--".join(
        re.sub(r"[^A-Za-z0-9_]", lambda match: "-" + match[0].encode().hex("-"), name)
        for name in names
    )


class RoomTopics:
    """The topics and ids of one room on a broker."""

    def __init__(self, config: MqttConfig, room_name: str) -> None:
        self._room_name = room_name
        self._room_prefix = f"{config.topic_prefix}/{room_name}"
        self._discovery_prefix = config.discovery_prefix
        self.has_discovery = config.discovery
        self.device_id = encode_identifier(config.topic_prefix, room_name)
        self.availability = f"{self._room_prefix}/availability"
        self.birth = f"{config.discovery_prefix}/status"
        self.discovery_filter = self._get_discovery_topic("+", "+")

    def get_state_topic(self, reading: Reading) -> str:
        """Return the topic of a reading's JSON."""
        if reading.scope == "room":
            return f"{self._room_prefix}/state"
        return f"{self._room_prefix}/{reading.scope}s/{encode_identifier(reading.name)}"

    def build_discovery_message(self, reading: Reading, field: str) -> tuple[str, str]:
        """Return the topic and the payload that announce one of a reading's values."""
        component, entity_id, payload = self.describe_entity(reading, field)
        return self._get_discovery_topic(component, entity_id), json.dumps(payload)

    def describe_entity(self, reading: Reading, field: str) -> tuple[str, str, dict[str, Any]]:
        """Return the component, the id and the discovery payload of one of a reading's values."""
        component, options = _ENTITIES[field]
        label = field.replace("_", " ")
        is_room = reading.scope == "room"
        entity_id = field if is_room else encode_identifier(reading.scope, reading.key, field)
        device = {"identifiers": [self.device_id], "name": self._room_name}
        payload = {
            "name": label.capitalize() if is_room else f"{reading.name} {label}",
            "unique_id": f"{self.device_id}--{entity_id}",
            "state_topic": self.get_state_topic(reading),
            "value_template": f"{{{{ value_json['{field}'] }}}}",
            "availability_topic": self.availability,
            "expire_after": EXPIRY_SECONDS,
            "device": device | {"model": "Fisheye counter"},
            "origin": {"name": "fisheye_perception"},
        }
        if reading.scope == "desk":
            payload |= {"name": reading.name, "expire_after": 3 * DESK_HEARTBEAT_INTERVAL_SECONDS}
        return component, entity_id, payload | options

    def _get_discovery_topic(self, component: str, entity_id: str) -> str:
        return f"{self._discovery_prefix}/{component}/{self.device_id}/{entity_id}/config"


def connect_client(config: MqttConfig, client_id: str, will_topic: str | None = None) -> Client:
    """Return a client with a clean session, whose `loop` the caller runs. Raises InputError."""
    broker = config.resolve_broker()
    client = Client(CallbackAPIVersion.VERSION2, client_id, reconnect_on_failure=False)
    client.connect_timeout = CONNECT_TIMEOUT_SECONDS
    if broker.tls:
        client.tls_set_context(config.create_tls_context())
    if will_topic:
        client.will_set(will_topic, OFFLINE, qos=1, retain=True)
    reasons: list[ReasonCode] = []
    client.on_connect = lambda _client, _data, _flags, reason, _properties: reasons.append(reason)
    try:
        client.username_pw_set(broker.username, broker.password)
        client.connect(broker.host, broker.port, KEEPALIVE_SECONDS)
        _loop_until(client, lambda: bool(reasons), CONNECT_TIMEOUT_SECONDS)
    except (OSError, UnicodeError) as error:
        cause = _describe_failure(broker, error)
    else:
        if reasons and not reasons[0].is_failure:
            return client
        cause = _describe_failure(broker, reasons[0] if reasons else ConnectionError())
    abort_connection(client)
    raise InputError(f"mqtt: the broker {broker} {cause}")


def abort_connection(client: Client) -> None:
    """Close the socket without DISCONNECT, so that the broker sends the last will."""
    if connection := client.socket():
        connection.close()


def probe_broker(config: MqttConfig) -> None:
    """Connect and disconnect without publishing. Raises InputError with the cause."""
    # With the room's own client id, the broker would disconnect a running bridge.
    connect_client(config, f"fisheyecheck{secrets.token_hex(5)}").disconnect()


def _loop_until(client: Client, condition: Callable[[], bool], timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while not condition() and time.monotonic() < deadline:
        if client.loop(POLL_INTERVAL_SECONDS):
            return


def _describe_failure(broker: Broker, failure: OSError | UnicodeError | ReasonCode) -> str:
    match failure:
        case ReasonCode() if failure.value not in _AUTHENTICATION_FAILURES:
            return f"refuses this client ({failure}); see its log"
        case ReasonCode() if broker.username:
            return "refuses the login; check `username` and `password`"
        case ReasonCode():
            return "needs a login; set `username` and `password`"
        case UnicodeError():
            return "cannot be used: its host name or the login is not valid Unicode; retype them"
        case ssl.SSLCertVerificationError():
            return (
                f"has a certificate that is not trusted ({failure.verify_message.rstrip('.')}); "
                "set `ca_file` to its authority's, and use the host name that it was issued for"
            )
        case socket.gaierror():
            return "has a host name that cannot be resolved; check it, or use the IP address"
        case ConnectionRefusedError():
            return "refuses the connection; check that it runs, and listens on that port"
        case ssl.SSLError() | ConnectionError() if broker.tls:
            return (
                "does not respond to MQTT over TLS; check the port, use mqtt:// if it has no TLS, "
                "or set the `cert_file` and `key_file` that it may require"
            )
        case ConnectionError():
            return "does not respond to plain MQTT; check the port, or use mqtts:// if it has TLS"
    return f"is unreachable ({failure.strerror or 'timed out'}); check the address and firewalls"


class MqttSession:
    """The messages of one connection. It assumes nothing about the broker's retained messages."""

    def __init__(self, client: Client, topics: RoomTopics, now: float) -> None:
        """Subscribe. `now` is seconds on a steady clock, here and in the other methods."""
        self._client = client
        self._topics = topics
        self._start_time = now
        self._next_heartbeat_time = now
        self._next_desk_heartbeat_time = now
        self._last_discovery_time = now
        self._readings: list[Reading] = []
        self._published_states: dict[str, dict] = {}
        self._discovery_topics: dict[tuple[str, ...], str] = {}  # by room, scope, key, name, field
        self._retained_topics: set[str] = set()  # this room's discovery topics on the broker
        self._is_offline_retained = True
        self._unconfirmed_topics = {topics.availability}
        client.message_callback_add(topics.availability, self._on_availability)
        if topics.has_discovery:
            self._unconfirmed_topics.add(topics.discovery_filter)
            client.message_callback_add(topics.discovery_filter, self._on_discovery)
            client.message_callback_add(topics.birth, self._on_birth)
            client.subscribe(topics.birth)
        for topic in self._unconfirmed_topics:
            client.subscribe(topic)

    def get_denied_topics(self, now: float) -> list[str]:
        """Return the topics whose messages were never echoed: MQTT 3.1.1 reports no denial."""
        is_overdue = now - self._start_time > 2 * HEARTBEAT_INTERVAL_SECONDS
        return sorted(self._unconfirmed_topics) if is_overdue else []

    def update(self, readings: list[Reading], now: float) -> None:
        """Publish what has changed or is due, unless earlier messages are still queued."""
        if self._client.want_write():
            return
        if is_heartbeat := now >= self._next_heartbeat_time:
            self._next_heartbeat_time = now + HEARTBEAT_INTERVAL_SECONDS
        if is_heartbeat or readings is not self._readings:
            self._readings = readings
            if self._topics.has_discovery:
                self._publish_discovery(now)
            # Home Assistant can take seconds to subscribe to hundreds of new entities.
            is_settling = now - self._last_discovery_time < EXPIRY_SECONDS
            force_desks = is_heartbeat and (is_settling or now >= self._next_desk_heartbeat_time)
            if force_desks:
                self._next_desk_heartbeat_time = now + DESK_HEARTBEAT_INTERVAL_SECONDS
            self._publish_states(readings, force=is_heartbeat, force_desks=force_desks)
        for topic in self._retained_topics.difference(self._discovery_topics.values()):
            self._retained_topics.remove(topic)
            self._client.publish(topic, b"", retain=True)
        if is_heartbeat:
            # Behind thousands of retained messages, the broker drops the first echoes.
            is_unconfirmed = self._topics.discovery_filter in self._unconfirmed_topics
            if is_unconfirmed and readings and now - self._start_time >= HEARTBEAT_INTERVAL_SECONDS:
                topic, payload = self._topics.build_discovery_message(readings[0], "count")
                self._client.publish(topic, payload, retain=True)
            if self._is_offline_retained:
                self._is_offline_retained = False
                self._client.publish(self._topics.availability, b"", retain=True)
            # After the states, or the values from before an outage would show as current.
            self._client.publish(self._topics.availability, ONLINE)

    def close(self) -> None:
        """Publish all values as unknown and the room as offline, and disconnect."""
        readings = [reading.as_unknown() for reading in self._readings]
        self._publish_states(readings, force=True, force_desks=True)
        message = self._client.publish(self._topics.availability, OFFLINE, qos=1, retain=True)
        if not message.rc:
            _loop_until(self._client, message.is_published, DISCONNECT_TIMEOUT_SECONDS)
        if not message.rc and message.is_published():
            self._client.disconnect()

    def _publish_discovery(self, now: float) -> None:
        previous_topics = self._discovery_topics
        self._discovery_topics = {}
        for reading in self._readings:
            for field in reading.values:
                entity = reading.room_name, reading.scope, reading.key, reading.name, field
                if not (topic := previous_topics.pop(entity, None)):
                    topic, payload = self._topics.build_discovery_message(reading, field)
                    self._client.publish(topic, payload, retain=True)
                    self._last_discovery_time = now
                    repeat_time = now + SUBSCRIBE_DELAY_SECONDS
                    self._next_heartbeat_time = min(self._next_heartbeat_time, repeat_time)
                self._discovery_topics[entity] = topic
        self._retained_topics.update(previous_topics.values())

    def _publish_states(self, readings: list[Reading], *, force: bool, force_desks: bool) -> None:
        send_time = datetime.now(UTC).isoformat(timespec="seconds")
        previous_states = self._published_states
        self._published_states = {}
        for reading in readings:
            topic = self._topics.get_state_topic(reading)
            self._published_states[topic] = reading.values | dict.fromkeys(_DWELL_FIELDS)
            is_forced = force_desks if reading.scope == "desk" else force
            if is_forced or self._published_states[topic] != previous_states.get(topic):
                name_field = {"name": reading.name} if reading.name else {}
                state = {**name_field, **reading.values, "time": send_time}
                self._client.publish(topic, json.dumps(state, ensure_ascii=False))

    def _on_availability(self, _client: Client, _data: object, message: MQTTMessage) -> None:
        if message.payload == ONLINE:
            self._unconfirmed_topics.discard(self._topics.availability)
        # The last will of an earlier connection may be sent after this one was made.
        if message.payload == OFFLINE and not message.retain:
            self._is_offline_retained = True
            self._next_heartbeat_time = self._start_time

    def _on_discovery(self, _client: Client, _data: object, message: MQTTMessage) -> None:
        if not message.retain:
            self._unconfirmed_topics.discard(self._topics.discovery_filter)
        elif message.payload:
            self._retained_topics.add(message.topic)

    def _on_birth(self, _client: Client, _data: object, message: MQTTMessage) -> None:
        if message.payload == ONLINE and not message.retain:
            self._retained_topics.update(self._discovery_topics.values())
            self._discovery_topics = {}
            self._next_heartbeat_time = self._start_time


class MqttPublisher(OutputWorker):
    """Keeps a room connected. Every connection has a new client, so nothing stale is resent."""

    def __init__(
        self, config: MqttConfig, room_name: str, topics_type: type[RoomTopics] = RoomTopics
    ) -> None:
        backoff = ExponentialBackoff(MIN_RETRY_DELAY_SECONDS, MAX_RETRY_DELAY_SECONDS)
        super().__init__("MQTT", backoff)
        self._config = config
        self._broker = config.resolve_broker()
        self._topics = topics_type(config, room_name)
        self._short_session_count = 0

    def _serve(self) -> None:
        try:
            client = connect_client(self._config, self._topics.device_id, self._topics.availability)
        except InputError:
            self._short_session_count = 0
            raise
        try:
            self._run_session(client)
        finally:
            abort_connection(client)

    def _run_session(self, client: Client) -> None:
        start_time = time.monotonic()
        session = MqttSession(client, self._topics, start_time)
        next_update_time = start_time
        while not self._stop_event.is_set():
            now = time.monotonic()
            if is_stable := now - start_time > STABLE_SESSION_SECONDS:
                self._backoff.reset()
                self._short_session_count = 0
            if now >= next_update_time:
                session.update(self.readings, now)
                next_update_time = time.monotonic() + MIN_UPDATE_INTERVAL_SECONDS
            self._faults = self._diagnose_session(session.get_denied_topics(now))
            if client.loop(POLL_INTERVAL_SECONDS):
                self._short_session_count += 0 if is_stable else 1
                fault = self._make_connection_fault(f"lost the broker {self._broker}; reconnecting")
                self._faults = self._diagnose_session([]) or [fault]
                return
        session.close()

    def _diagnose_session(self, denied_topics: list[str]) -> list[Fault]:
        if self._short_session_count >= 2:
            message = "the MQTT broker repeatedly closes the connection"
            advice = f"if another room with this name uses {self._broker}, change one's `name`"
            return [Fault(FaultCode.OUTPUT_CONFLICT, message, detail=advice)]
        if denied_topics:
            advice = f"let this login read and write {' and '.join(denied_topics)}"
            return [Fault(FaultCode.OUTPUT_DENIED, "the MQTT broker drops messages", detail=advice)]
        return []
