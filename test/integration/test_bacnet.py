"""Every address here is on loopback, so every broadcast is too."""

import re
import socket
from contextlib import ExitStack
from dataclasses import replace

import pytest
from bacpypes3 import apdu
from support.bacnet import (
    ANY_DEVICE,
    DESK_COUNT,
    ROOM_COUNT,
    ROOM_OCCUPIED,
    ROOM_STATUS,
    BacnetClient,
    bind_udp_socket,
)
from support.common import wait_until
from support.outputs import SPECIAL_NAMES, make_occupancy, make_readings, run_worker
from support.servers import find_free_port

from fisheye_perception.config.outputs import BacnetConfig
from fisheye_perception.integrations.bacnet import BacnetServer
from fisheye_perception.integrations.worker import build_readings
from fisheye_perception.types import Status


def start_server(stack, readings, **fields):
    server = stack.enter_context(run_worker(BacnetServer(BacnetConfig(**fields), "lab"), readings))
    wait_until(lambda: not server.get_faults(), description="the server to bind")
    return server


@pytest.fixture
def client():
    with BacnetClient() as client:
        yield client


@pytest.fixture
def server(client, caplog):
    with ExitStack() as stack:
        readings = make_readings(3, {"desk": 2}, ["door"])
        yield start_server(stack, readings, address="127.0.0.1/8", port=client.server_port)
    assert not [record for record in caplog.get_records("call") if record.levelname == "ERROR"]


def test_client_reads_room_zones_and_lines(client, server):
    server.readings = make_readings(3, dict.fromkeys(SPECIAL_NAMES, 0) | {"desk": None}, ["door"])
    wait_until(lambda: client.read_state(DESK_COUNT) == (-1, True))

    objects = client.list_objects()

    expected = {"Room count": 3, "Room occupied": 1, "Room over capacity": 0, "Room status": 1}
    expected |= {"Line door in": 7, "Line door out": 4, "Zone café occupied": 0}
    expected |= {f"Zone {name} count": 0 for name in SPECIAL_NAMES}
    for name, value in expected.items():
        assert client.read_state(objects[name]) == (value, False)
    assert objects["lab"] == "device,1363831"


def test_unknown_room_has_fault_flag_and_reads_as_occupied(client, server):
    server.readings = make_readings(None)

    wait_until(lambda: client.read_state(ROOM_COUNT) == (-1, True))

    assert client.read_state(ROOM_OCCUPIED) == (1, True)
    assert client.read_state(ROOM_STATUS) == (3, False)


def test_dark_empty_room_reads_as_unoccupied_and_degraded(client, server):
    server.readings = build_readings(replace(make_occupancy(0), status=Status.DEGRADED))

    wait_until(lambda: client.read_state(ROOM_COUNT) == (0, False))

    assert client.read_state(ROOM_OCCUPIED) == (0, False)
    assert client.read_state(ROOM_STATUS) == (2, False)


def test_property_list_has_all_properties_except_the_four_universal_ones(client, server):
    for object_id in client.list_objects().values():
        expected = set(client.read_properties(object_id))
        expected -= {"object-identifier", "object-name", "object-type", "property-list"}

        assert set(map(str, client.read_property(object_id, "property-list"))) == expected


def test_renamed_zone_keeps_its_instance_and_subscribers_when_its_name_is_reused(client, server):
    client.subscribe(DESK_COUNT)
    room, new_zone, renamed_zone = make_readings(5, {"desk": 1, "table": 4})

    server.readings = [
        room,
        replace(new_zone, shape_id="2"),
        replace(renamed_zone, shape_id="desk"),
    ]

    wait_until(lambda: client.poll_notification(DESK_COUNT) == (4, False))
    assert client.list_objects()["Zone table count"] == DESK_COUNT
    assert (-1, True) not in client.controller.notifications[DESK_COUNT]


def test_removing_zones_and_lines_deletes_objects_and_increments_revision(client, server):
    revision = client.read_property(ANY_DEVICE, "database-revision")
    server.readings = make_readings(1)

    wait_until(lambda: client.read_state(ROOM_COUNT) == (1, False))

    assert len(client.list_objects()) == 6
    assert client.read_property(ANY_DEVICE, "database-revision") == revision + 1


def test_writes_are_denied(client, server):
    for name, value in [("present-value", 9.0), ("out-of-service", True)]:
        with pytest.raises(apdu.ErrorRejectAbortNack, match="write-access-denied"):
            client.write_property(ROOM_COUNT, name, value)

    assert client.read_state(ROOM_COUNT) == (3, False)


def test_device_management_services_are_rejected_and_not_advertised(client, server):
    with pytest.raises(apdu.ErrorRejectAbortNack, match="unrecognized-service"):
        client.send_request(apdu.DeviceCommunicationControlRequest, enableDisable="disable")

    services = str(client.read_property(ANY_DEVICE, "protocol-services-supported"))
    assert "subscribe-cov" in services
    assert not re.search("write-property-mul|reinit|file", services)


def test_subscribers_are_notified_of_changes_faults_and_removals(client, server):
    object_ids = ROOM_COUNT, ROOM_OCCUPIED, ROOM_STATUS, DESK_COUNT

    def wait_for_notifications(*expected):
        wait_until(lambda: tuple(map(client.poll_notification, object_ids)) == expected)

    client.subscribe(ROOM_COUNT, is_confirmed=True, lifetime=300)
    for object_id in object_ids[1:]:
        client.subscribe(object_id)
    wait_for_notifications((3, False), (1, False), (1, False), (2, False))
    assert len(client.read_properties(ANY_DEVICE)["active-cov-subscriptions"]) == 4
    server.readings = make_readings(None, {"desk": None})
    wait_for_notifications((-1, True), (1, True), (3, False), (-1, True))
    server.readings = make_readings(0, {"desk": 0})
    wait_for_notifications((0, False), (0, False), (1, False), (0, False))
    server.readings = make_readings(1)
    wait_for_notifications((1, False), (1, False), (1, False), (-1, True))

    expected = [(3, False), (-1, True), (0, False), (1, False)]
    assert client.controller.notifications[ROOM_COUNT] == expected


def test_slow_subscriber_receives_latest_count_without_backlog(client, server):
    client.controller.may_acknowledge.clear()
    client.subscribe(ROOM_COUNT, is_confirmed=True, lifetime=300)
    for count in (4, 5):
        server.readings = make_readings(count)
        wait_until(lambda count=count: client.read_state(ROOM_COUNT) == (count, False))

    client.controller.may_acknowledge.set()

    wait_until(lambda: client.poll_notification(ROOM_COUNT) == (5, False))
    assert (4, False) not in client.controller.notifications[ROOM_COUNT]


def test_rooms_that_share_a_port_all_respond_to_who_is():
    port = find_free_port()
    with ExitStack() as stack:
        for address, device in [("127.0.0.2/8", 2), ("127.0.0.3", 3)]:
            start_server(stack, make_readings(1), address=address, port=port, device=device)
        udp_socket = stack.enter_context(bind_udp_socket())
        udp_socket.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
        udp_socket.settimeout(30)

        # The standard's raw bytes, so that the check is independent of the library.
        udp_socket.sendto(bytes.fromhex("810b000c 0120ffff00ff 1008"), ("127.255.255.255", port))

        datagrams = [udp_socket.recvfrom(100) for _ in range(2)]
    responses = {(ip, i_am[6:13].hex()) for i_am, (ip, _) in datagrams}
    assert responses == {("127.0.0.2", "1000c402000002"), ("127.0.0.3", "1000c402000003")}
