"""Serves a room's readings as a read-only BACnet/IP device."""

import asyncio
import errno
import socket
import sys
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace
from ipaddress import IPv4Address, IPv4Interface
from pathlib import Path
from types import new_class
from typing import Any

from bacpypes3.apdu import APDU, SubscribeCOVRequest, WritePropertyRequest
from bacpypes3.app import Application
from bacpypes3.basetypes import COVSubscription, DeviceAddress, ListOfCOVSubscription, StatusFlags
from bacpypes3.errors import PropertyError
from bacpypes3.local.analog import AnalogInputObject
from bacpypes3.local.binary import BinaryInputObject
from bacpypes3.local.cov import GenericCriteria
from bacpypes3.local.device import DeviceObject
from bacpypes3.local.multistate import MultiStateInputObject
from bacpypes3.local.networkport import NetworkPortObject
from bacpypes3.local.object import Object
from bacpypes3.primitivedata import ObjectIdentifier, PropertyIdentifier
from bacpypes3.service.cov import Subscription

from fisheye_perception.config.outputs import NAME_HASH_MODULUS, BacnetConfig, hash_name
from fisheye_perception.errors import InputError
from fisheye_perception.faults import Fault, FaultCode
from fisheye_perception.integrations.worker import (
    POLL_INTERVAL_SECONDS,
    OutputWorker,
    Reading,
    Value,
)
from fisheye_perception.timing import ExponentialBackoff
from fisheye_perception.types import Status

ROUTING_TABLE_PATH = Path("/proc/net/route")
RETRY_DELAY_SECONDS = 1.0
BIND_TIMEOUT_SECONDS = 5.0
ObjectId = tuple[str, int]  # object type and instance number

# A shape adds the hash of its key, so its instances do not depend on the others.
_BASE_OBJECT_IDS = {
    ("room", "count"): ("analog-input", 1),
    ("room", "occupied"): ("binary-input", 1),
    ("room", "over_capacity"): ("binary-input", 2),
    ("room", "status"): ("multi-state-input", 1),
    ("room", "free_desks"): ("analog-input", 2),
    ("zone", "count"): ("analog-input", NAME_HASH_MODULUS),
    ("zone", "occupied"): ("binary-input", NAME_HASH_MODULUS),
    ("zone", "over_capacity"): ("binary-input", 2 * NAME_HASH_MODULUS),
    ("line", "in"): ("analog-input", 2 * NAME_HASH_MODULUS),
    ("line", "out"): ("analog-input", 3 * NAME_HASH_MODULUS),
    ("desk", "occupied"): ("binary-input", 3 * NAME_HASH_MODULUS),
}
# The library would let anyone on the network silence or reconfigure the device.
_DISABLED_HANDLERS = (
    "do_AtomicReadFileRequest",
    "do_AtomicWriteFileRequest",
    "do_DeviceCommunicationControlRequest",
    "do_ReinitializeDeviceRequest",
    "do_WritePropertyMultipleRequest",
)
# ANSI/ASHRAE 135 omits from Property_List these properties, which every object has.
_UNLISTED_PROPERTIES = {
    PropertyIdentifier.objectIdentifier,
    PropertyIdentifier.objectName,
    PropertyIdentifier.objectType,
    PropertyIdentifier.propertyList,
}


def _correct_property_list[T](object_type: type[T]) -> type[T]:
    """Return a subclass whose Property_List lacks the entries that the library wrongly adds."""

    def get_property_list(bacnet_object: Object) -> Any:  # noqa: ANN401
        entries = Object.propertyList.fget(bacnet_object)
        return type(entries)([entry for entry in entries if entry not in _UNLISTED_PROPERTIES])

    attributes = {"propertyList": Object.propertyList.getter(get_property_list)}
    return new_class(object_type.__name__, (object_type,), {}, lambda body: body.update(attributes))


_AnalogInput = _correct_property_list(AnalogInputObject)
_BinaryInput = _correct_property_list(BinaryInputObject)
_MultiStateInput = _correct_property_list(MultiStateInputObject)
_Device = _correct_property_list(DeviceObject)
_NetworkPort = _correct_property_list(NetworkPortObject)


def get_local_interface(config: BacnetConfig) -> IPv4Interface:
    """Return the address with its subnet. Raises InputError unless this machine has both now."""
    ip, _ = config.endpoint
    if _try_bind(ip, 0):
        raise InputError(f"bacnet: this machine has no address {ip}; see `ip address`")
    interface = config.interface or _find_routed_interface(IPv4Address(ip))
    if _try_bind(str(interface.network.broadcast_address), 0):
        raise InputError(f"bacnet: {interface} has the wrong prefix length; see `ip address`")
    return interface


def _check_port_available(interface: IPv4Interface, ip: str, port: int) -> None:
    broadcast_ip = str(interface.network.broadcast_address)  # shared by the subnet's devices
    if error := _try_bind(ip, port) or _try_bind(broadcast_ip, port, reuse_port=True):
        is_in_use = error.errno == errno.EADDRINUSE
        cause = "is in use by another room or program" if is_in_use else f"fails: {error.strerror}"
        raise InputError(f"bacnet: UDP port {port} of {ip} {cause}; use another `port` or address")


def _try_bind(ip: str, port: int, *, reuse_port: bool = False) -> OSError | None:
    with socket.socket(type=socket.SOCK_DGRAM) as udp_socket:
        udp_socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, reuse_port)
        try:
            udp_socket.bind((ip, port))
        except OSError as error:
            return error
    return None


def _find_routed_interface(ip: IPv4Address) -> IPv4Interface:
    """Return `ip` in the narrowest directly routed subnet, whose broadcasts carry Who-Is."""
    prefix_lengths = [8] if ip.is_loopback else []
    with suppress(OSError):
        for route in ROUTING_TABLE_PATH.read_text().splitlines()[1:]:
            network, gateway, mask = (
                int.from_bytes(bytes.fromhex(route.split()[column]), sys.byteorder)
                for column in (1, 2, 7)
            )
            if mask and not gateway and int(ip) & mask == network:
                prefix_lengths.append(mask.bit_count())
    return IPv4Interface((ip, max(prefix_lengths, default=32)))


@dataclass(frozen=True)
class Point:
    """One object's name, with the field and the value of its reading."""

    name: str
    field: str
    value: Value


def build_points(readings: list[Reading]) -> tuple[dict[ObjectId, Point], list[Fault]]:
    """Return the points, and a fault for each hash collision. Colliding names get no points."""
    readings_by_hash = defaultdict(list)
    for reading in readings:
        name_hash = hash_name(reading.key) if reading.name else 0
        readings_by_hash[reading.scope, name_hash].append(reading)
    points = {}
    faults = []
    for (scope, name_hash), (reading, *collisions) in readings_by_hash.items():
        if collisions:
            message = (
                f"the {scope}s {reading.name!r} and {collisions[0].name!r} have the same BACnet "
                "instance number, so neither is served; give the newer one another `id`"
            )
            faults.append(Fault(FaultCode.OUTPUT_CONFLICT, message))
            continue
        prefix = f"{scope.capitalize()} {reading.name}" if reading.name else "Room"
        for field, value in reading.values.items():
            if (scope, field) in _BASE_OBJECT_IDS:
                object_type, base_instance = _BASE_OBJECT_IDS[scope, field]
                name = f"{prefix} {field.replace('_', ' ')}"
                points[object_type, base_instance + name_hash] = Point(name, field, value)
    return points, faults


class RoomDevice(Application):
    """Created by `from_object_list`, and used only in its event loop's thread."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:  # noqa: ANN401
        super().__init__(*args, **kwargs)
        self._points: dict[ObjectId, Point] = {}
        # Subscriptions with a notification in flight, and the next notification, if any.
        self._pending_notifications: dict[Subscription, APDU | None] = {}

    def __getattribute__(self, name: str) -> Any:  # noqa: ANN401
        # The library dispatches and advertises its services by the names of these methods.
        if name in _DISABLED_HANDLERS:
            raise AttributeError(name)
        return super().__getattribute__(name)

    def set_readings(self, readings: list[Reading]) -> list[Fault]:
        """Add, update and remove objects, and return the faults of `build_points`."""
        points, faults = build_points(readings)
        old_names = {(object_id, point.name) for object_id, point in self._points.items()}
        new_names = {(object_id, point.name) for object_id, point in points.items()}
        for object_id, _ in old_names - new_names:
            if object_id in points:  # renamed, and another object may take this name
                self.get_object_id(ObjectIdentifier(object_id)).objectName = str(object_id)
            else:
                self._remove_point(object_id)
        for object_id, point in points.items():
            if object_id not in self._points:
                self.add_object(_create_object(object_id, point.name))
            if point != self._points.get(object_id):
                _write_point(self.get_object_id(ObjectIdentifier(object_id)), point)
        self._points = points
        if old_names != new_names:
            self.device_object.databaseRevision += 1
        return faults

    def get_object_id(self, identifier: ObjectIdentifier) -> Object:
        """Also match the standard's wildcard device instance, which the library does not."""
        if identifier == ObjectIdentifier("device,4194303"):
            return self.device_object
        return super().get_object_id(identifier)

    async def do_WritePropertyRequest(self, apdu: WritePropertyRequest) -> None:  # noqa: N802
        """Reject every write."""
        raise PropertyError("writeAccessDenied")

    async def do_SubscribeCOVRequest(self, apdu: SubscribeCOVRequest) -> None:  # noqa: N802
        """Treat a missing lifetime as unlimited, which the library accepts only as 0."""
        if apdu.lifetime is None and apdu.issueConfirmedNotifications is not None:
            apdu.lifetime = 0
        await super().do_SubscribeCOVRequest(apdu)

    def cov_notification(self, cov: Subscription, apdu: APDU) -> None:
        """Send one at a time, so that the retry of an old count cannot overtake a newer one."""
        if cov in self._pending_notifications:
            self._pending_notifications[cov] = apdu
            return

        def on_done(response: asyncio.Future[Any]) -> None:
            next_apdu = self._pending_notifications.pop(cov)
            if not response.cancelled():
                response.exception()  # marks it as handled: a subscriber may disappear
                if next_apdu is not None:
                    self.cov_notification(cov, next_apdu)

        self._pending_notifications[cov] = None
        self.request(apdu).add_done_callback(on_done)

    def get_active_cov_subscriptions(self) -> ListOfCOVSubscription:
        """Return the device property of that name, which the library leaves empty."""
        subscriptions = ListOfCOVSubscription()
        for detection in self._cov_detections.values():
            subscriptions.extend(map(_describe_subscription, detection.cov_subscriptions))
        return subscriptions

    def _remove_point(self, object_id: ObjectId) -> None:
        """Delete an object, after notifying its subscribers of a fault."""
        bacnet_object = self.get_object_id(ObjectIdentifier(object_id))
        _write_point(bacnet_object, replace(self._points.pop(object_id), value=None))
        if detection := self._cov_detections.get(bacnet_object.objectIdentifier):
            detection.send_cov_notifications()
            for subscription in list(detection.cov_subscriptions):
                self.cancel_subscription(subscription)
        self.delete_object(bacnet_object)


def _describe_subscription(cov: Subscription) -> COVSubscription:
    now = asyncio.get_running_loop().time()
    address = DeviceAddress(cov.client_addr)
    reference = {"objectIdentifier": cov.obj_id, "propertyIdentifier": "present-value"}
    return COVSubscription(
        recipient={"recipient": {"address": address}, "processIdentifier": cov.proc_id},
        monitoredPropertyReference=reference,
        issueConfirmedNotifications=cov.confirmed,
        timeRemaining=max(int(cov.cancel_handle.when() - now), 1) if cov.cancel_handle else 0,
    )


def _create_object(object_id: ObjectId, name: str) -> Object:
    common = {
        "objectIdentifier": object_id,
        "objectName": name,
        "eventState": "normal",
        "outOfService": False,
        "reliability": "no-fault-detected",
    }
    if object_id[0] == "analog-input":
        return _AnalogInput(**common, presentValue=-1.0, units="no-units", covIncrement=1.0)
    if object_id[0] == "binary-input":
        return _BinaryInput(**common, presentValue="inactive", polarity="normal")
    states = [status.name for status in Status]
    status_object = _MultiStateInput(
        **common, presentValue=len(states), numberOfStates=len(states), stateText=states
    )
    status_object._cov_criteria = GenericCriteria  # the default needs an analog increment
    return status_object


def _write_point(bacnet_object: Object, point: Point) -> None:
    if bacnet_object.objectName != point.name:
        bacnet_object.objectName = point.name
    is_unknown = point.value is None
    # The flags derive from the reliability, but subscribers are notified only if they are set.
    bacnet_object.statusFlags = StatusFlags([0, int(is_unknown), 0, 0])
    bacnet_object.reliability = "unreliable-other" if is_unknown else "no-fault-detected"
    # To a controller that ignores the fault flag, an unknown room must not appear empty.
    if isinstance(bacnet_object, AnalogInputObject):
        bacnet_object.presentValue = float(point.value) if isinstance(point.value, int) else -1.0
    elif isinstance(bacnet_object, BinaryInputObject):
        is_active = point.field == "occupied" if is_unknown else point.value
        bacnet_object.presentValue = "active" if is_active else "inactive"
    else:
        bacnet_object.presentValue = Status[str(point.value)] + 1


class BacnetServer(OutputWorker):
    """Keeps a room's device on the network. It retries while the address is absent or in use."""

    def __init__(self, config: BacnetConfig, room_name: str) -> None:
        # Binding sends no traffic, so the delay need not grow.
        super().__init__("BACnet", ExponentialBackoff(RETRY_DELAY_SECONDS, RETRY_DELAY_SECONDS))
        self._config = config
        self._room_name = room_name

    def _serve(self) -> None:
        interface = get_local_interface(self._config)
        _check_port_available(interface, *self._config.endpoint)
        asyncio.run(self._run_device(interface))

    async def _run_device(self, interface: IPv4Interface) -> None:
        device_object = _Device(
            objectIdentifier=("device", self._config.get_device_instance(self._room_name)),
            objectName=self._config.name or self._room_name,
            modelName="fisheye_perception",
            description=f"The people in {self._room_name}",
        )
        address = f"{interface}:{self._config.endpoint[1]}"
        port_object = _NetworkPort(
            address, objectIdentifier=("network-port", 1), objectName="Network port"
        )
        device = RoomDevice.from_object_list([device_object, port_object])
        try:
            device.set_readings(self.readings)
            # If another room has just bound the port, the next attempt reports that.
            with suppress(OSError):
                await asyncio.wait_for(device.ready(), BIND_TIMEOUT_SECONDS)
                if interface.ip != interface.network.broadcast_address:
                    device.i_am()
                await self._poll_readings(device)
        finally:
            device.close()
            await asyncio.sleep(0)  # lets the sockets close

    async def _poll_readings(self, device: RoomDevice) -> None:
        served_readings = None
        next_check_time = 0.0
        while not self._stop_event.is_set():
            if served_readings is not self.readings:
                served_readings = self.readings
                point_faults = device.set_readings(served_readings)
            if time.monotonic() > next_check_time:
                next_check_time = time.monotonic() + RETRY_DELAY_SECONDS
                address_faults = []
                try:  # the sockets and subscriptions outlast an address that is briefly absent
                    get_local_interface(self._config)
                except InputError as error:
                    address_faults.append(self._make_connection_fault(str(error)))
            self._faults = address_faults + point_faults
            await asyncio.sleep(POLL_INTERVAL_SECONDS)
        device.set_readings([reading.as_unknown() for reading in self.readings])
        await asyncio.sleep(POLL_INTERVAL_SECONDS)  # lets the notifications be sent
