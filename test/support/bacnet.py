"""A BACnet client on loopback."""

import asyncio
import socket

from bacpypes3 import apdu
from bacpypes3.basetypes import StatusFlags
from bacpypes3.ipv4.app import NormalApplication
from bacpypes3.local.device import DeviceObject
from bacpypes3.pdu import Address, IPv4Address
from bacpypes3.primitivedata import ObjectIdentifier
from support.servers import find_free_port

ANY_DEVICE = "device,4194303"
ROOM_COUNT = "analog-input,1"
ROOM_OCCUPIED = "binary-input,1"
ROOM_STATUS = "multi-state-input,1"
DESK_COUNT = "analog-input,1877367"  # of the zone `desk`, as in the manual


def bind_udp_socket(port=0):
    udp_socket = socket.socket(type=socket.SOCK_DGRAM)
    udp_socket.bind(("127.0.0.1", port))
    return udp_socket


class _Controller(NormalApplication):
    """Records each notification as its value and its fault flag."""

    def __init__(self):
        device = DeviceObject(objectIdentifier=("device", 9), objectName="controller")
        super().__init__(device, IPv4Address("127.0.0.1:0"))
        self.notifications = {}
        self.may_acknowledge = asyncio.Event()
        self.may_acknowledge.set()

    async def do_UnconfirmedCOVNotificationRequest(self, request):  # noqa: N802
        value, flags = (entry.propertyValue for entry in request.listOfValues)
        state = (
            next(tag for tag in value.tagList if tag.tag_class == 0).app_to_object(),
            bool(flags.cast_out(StatusFlags)[1]),
        )
        self.notifications.setdefault(str(request.monitoredObjectIdentifier), []).append(state)

    async def do_ConfirmedCOVNotificationRequest(self, request):  # noqa: N802
        await self.do_UnconfirmedCOVNotificationRequest(request)
        await self.may_acknowledge.wait()
        await self.response(apdu.SimpleAckPDU(context=request))


class BacnetClient:
    """A synchronous client for a server that the test starts on `server_port`."""

    def __enter__(self):
        async def create_controller():
            return _Controller()

        self.server_port = find_free_port()
        self._server = f"127.0.0.1:{self.server_port}"
        self._loop = asyncio.new_event_loop()
        self._run = self._loop.run_until_complete
        self.controller = self._run(create_controller())
        return self

    def __exit__(self, *_):
        self.controller.close()
        self._run(asyncio.sleep(0))
        self._loop.close()

    def read_property(self, object_id, name):
        return self._run(self.controller.read_property(self._server, object_id, name))

    def read_properties(self, object_id):
        request = self.controller.read_property_multiple(
            Address(self._server), [object_id, ["all"]]
        )
        return {str(name): value for _, name, _, value in self._run(request)}

    def read_state(self, object_id):
        """Return the value and the fault flag, which must agree with the reliability."""
        properties = self.read_properties(object_id)
        has_fault = bool(properties["status-flags"][1])
        expected = "unreliable-other" if has_fault else "no-fault-detected"
        assert str(properties["reliability"]) == expected
        return properties["present-value"], has_fault

    def list_objects(self):
        object_ids = map(str, self.read_property(ANY_DEVICE, "object-list"))
        return {self.read_property(object_id, "object-name"): object_id for object_id in object_ids}

    def write_property(self, object_id, name, value):
        self._run(self.controller.write_property(self._server, object_id, name, value))

    def send_request(self, request_type, **fields):
        async def send():
            request = request_type(destination=Address(self._server), **fields)
            return await self.controller.request(request)

        return self._run(send())

    def subscribe(self, object_id, is_confirmed=False, **fields):
        self.send_request(
            apdu.SubscribeCOVRequest,
            subscriberProcessIdentifier=1,
            monitoredObjectIdentifier=ObjectIdentifier(object_id),
            issueConfirmedNotifications=is_confirmed,
            **fields,
        )

    def poll_notification(self, object_id):
        """Receive pending datagrams, and return the object's latest notification."""
        self._run(asyncio.sleep(0.01))
        return self.controller.notifications.get(object_id, [None])[-1]
