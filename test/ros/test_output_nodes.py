import json
import signal
from dataclasses import replace
from functools import partial

import pytest
from diagnostic_msgs.msg import DiagnosticStatus
from support.bacnet import DESK_COUNT, ROOM_COUNT, BacnetClient, bind_udp_socket
from support.mqtt import (
    AVAILABILITY_TOPIC,
    LOGIN_SETTINGS,
    PASSWORD,
    STATE_TOPIC,
    USERNAME,
    MosquittoBroker,
)
from support.outputs import FakeFusion, make_occupancy, run_node_process, save_output_room

from fisheye_perception.errors import InputError
from fisheye_perception.faults import FaultCode
from fisheye_perception.integrations.bacnet import BacnetServer
from fisheye_perception.msg import Activity, DeskOccupancy
from fisheye_perception.ros.conversions import desks_to_message, make_header, occupancy_to_message
from fisheye_perception.ros.nodes.outputs import OutputNode
from fisheye_perception.ros.qos import LATCHED
from fisheye_perception.types import DeskState

create_mqtt_bridge = partial(OutputNode, "mqtt")
create_bacnet_server = partial(OutputNode, "bacnet")


@pytest.fixture
def fusion(ros):
    return FakeFusion(ros.node)


@pytest.fixture
def broker(tmp_path):
    with MosquittoBroker(tmp_path, login=LOGIN_SETTINGS) as broker:
        yield broker


@pytest.fixture
def mqtt_room(broker, tmp_path, monkeypatch):
    monkeypatch.setenv("MQTT_PASSWORD", PASSWORD)
    login = {"username": USERNAME, "password": "${MQTT_PASSWORD}"}
    mqtt = {"broker": f"mqtt://127.0.0.1:{broker.ports['login']}", **login}
    return save_output_room(tmp_path, mqtt=mqtt, lines={"door": {"floor": [[0, 0], [1, 0]]}})


@pytest.fixture
def client():
    with BacnetClient() as client:
        yield client


@pytest.fixture
def bacnet_room(client, tmp_path):
    return save_output_room(tmp_path, bacnet={"address": f"127.0.0.1:{client.server_port}"})


def wait_for_level(ros, node_name, level):
    ros.wait_until(lambda: node_name in ros.statuses and ros.statuses[node_name].level == level)


def wait_for_mqtt_count(ros, subscriber, count):
    ros.wait_until(lambda: subscriber.get_json(STATE_TOPIC).get("count", "absent") == count)


def read_retained_states(broker):
    retained = broker.read_retained()
    return {topic: retained[topic] for topic in retained if not topic.endswith("/config")}


@pytest.mark.parametrize("protocol", ["mqtt", "bacnet"])
def test_room_without_section_is_rejected(ros, tmp_path, protocol):
    with pytest.raises(InputError, match=f"has no `{protocol}`"):
        ros.add_node(partial(OutputNode, protocol), config=save_output_room(tmp_path))


def test_mqtt_bridge_times_out_to_unknown_in_plain_executor(
    ros, fusion, broker, mqtt_room, steady_clock
):
    subscriber = broker.create_subscriber()
    ros.add_node(create_mqtt_bridge, config=mqtt_room)
    wait_for_mqtt_count(ros, subscriber, None)
    ros.wait_until(lambda: subscriber.get_json("fisheye/lab/lines/door").get("in", 0) is None)
    fusion.occupancy = make_occupancy(3, lines=["door"])
    wait_for_mqtt_count(ros, subscriber, 3)
    wait_for_level(ros, "/mqtt_bridge", DiagnosticStatus.OK)

    fusion.stop(steady_clock)

    wait_for_mqtt_count(ros, subscriber, None)
    assert subscriber.get_json(STATE_TOPIC)["status"] == "UNKNOWN"
    fusion.occupancy = make_occupancy(6)
    wait_for_mqtt_count(ros, subscriber, 6)


def test_mqtt_bridge_takes_desks_and_count_from_one_message(ros, broker, tmp_path, steady_clock):
    def publish(publisher, count, *desks):
        occupancy = replace(make_occupancy(count), desks=desks)
        message = occupancy_to_message(make_header(count, "lab"), occupancy)
        is_activity = publisher is activity_publisher
        publisher.publish(message if is_activity else desks_to_message(message, occupancy))

    activity_publisher = ros.node.create_publisher(Activity, "/lab/activity", LATCHED)
    desk_publisher = ros.node.create_publisher(DeskOccupancy, "/lab/desks", LATCHED)
    subscriber = broker.create_subscriber()
    mqtt = {"broker": f"mqtt://127.0.0.1:{broker.port}"}
    room_path = save_output_room(tmp_path, mqtt=mqtt, desks={"A1": {"floor": [0, 0]}})
    ros.add_node(create_mqtt_bridge, config=room_path)
    publish(activity_publisher, 1)  # as from a bag without the topic `desks`
    wait_for_mqtt_count(ros, subscriber, 1)
    assert subscriber.get_json(STATE_TOPIC)["free_desks"] is None

    publish(desk_publisher, 2, DeskState("A1", False))
    wait_for_mqtt_count(ros, subscriber, 2)
    assert subscriber.get_json(STATE_TOPIC)["free_desks"] == 1
    ros.wait_until(lambda: subscriber.get_json("fisheye/lab/desks/A1").get("occupied") is False)

    publish(desk_publisher, 3)
    discovery_topic = "homeassistant/binary_sensor/fisheye--lab/desk--A1--occupied/config"
    ros.wait_until(lambda: subscriber.latest[discovery_topic] == "")
    publish(activity_publisher, 4)
    wait_for_mqtt_count(ros, subscriber, 4)


def test_no_count_outlives_broker_crash_or_bridge_crash(ros, fusion, broker, mqtt_room):
    fusion.occupancy = make_occupancy(3)
    with run_node_process("mqtt_bridge", mqtt_room) as process:
        wait_for_mqtt_count(ros, broker.create_subscriber(), 3)
        # A power failure: the broker restarts from its database, and sends no last will.
        broker.save_database()
        broker.kill()
        fusion.occupancy = make_occupancy(5)
        fault = ros.wait_for_fault(FaultCode.OUTPUT_ERROR)
        process.send_signal(signal.SIGSTOP)
        broker.start()
        assert broker.read_retained()
        assert read_retained_states(broker) == {}
        subscriber = broker.create_subscriber()
        process.send_signal(signal.SIGCONT)
        wait_for_mqtt_count(ros, subscriber, 5)
        assert 3 not in [json.loads(s)["count"] for s in subscriber.get_payloads(STATE_TOPIC)]
        wait_for_level(ros, "/mqtt_bridge", DiagnosticStatus.OK)

        process.kill()

        ros.wait_until(lambda: subscriber.latest[AVAILABILITY_TOPIC] == "offline")
        assert read_retained_states(broker) == {AVAILABILITY_TOPIC: "offline"}
    log = mqtt_room.with_name("node.log").read_text()
    assert PASSWORD not in log + str(fault)
    assert "127.0.0.1" not in fault.message
    assert "Traceback" not in log


def test_bacnet_server_times_out_to_unknown_in_plain_executor(
    ros, fusion, client, bacnet_room, steady_clock
):
    ros.add_node(create_bacnet_server, config=bacnet_room)
    wait_for_level(ros, "/bacnet_server", DiagnosticStatus.OK)
    assert client.read_state(ROOM_COUNT) == (-1, True)
    fusion.occupancy = make_occupancy(4, {"desk": 1})
    ros.wait_until(lambda: client.read_state(ROOM_COUNT) == (4, False))
    assert client.read_state(DESK_COUNT) == (1, False)

    fusion.stop(steady_clock)

    ros.wait_until(lambda: client.read_state(ROOM_COUNT) == (-1, True))


def test_bacnet_server_retries_its_port_and_notifies_a_fault_at_exit(
    ros, fusion, client, bacnet_room
):
    fusion.occupancy = make_occupancy(4)
    with (
        bind_udp_socket(client.server_port) as other_socket,
        run_node_process("bacnet_server", bacnet_room) as process,
    ):
        # The first detail is "starting", and any other node's fault can have the same code.
        ros.wait_until(
            lambda: any("is in use" in f.detail for f in ros.get_faults("/bacnet_server"))
        )
        other_socket.close()
        wait_for_level(ros, "/bacnet_server", DiagnosticStatus.OK)
        client.subscribe(ROOM_COUNT)
        ros.wait_until(lambda: client.poll_notification(ROOM_COUNT) == (4, False))

        process.terminate()

        ros.wait_until(lambda: client.poll_notification(ROOM_COUNT) == (-1, True))
        assert process.wait(30) == 0
    assert "Traceback" not in bacnet_room.with_name("node.log").read_text()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_crashed_worker_is_reported_as_error(ros, bacnet_room, monkeypatch):
    def crash(_):
        raise RuntimeError

    monkeypatch.setattr(BacnetServer, "_serve", crash)

    ros.add_node(create_bacnet_server, config=bacnet_room)

    ros.wait_for_fault(FaultCode.OUTPUT_STOPPED)
    assert ros.statuses["/bacnet_server"].level == DiagnosticStatus.ERROR
