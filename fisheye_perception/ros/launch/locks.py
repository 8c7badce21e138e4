"""Locks on what two launches must not share: topic names, ports and histories."""

import json
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from fisheye_perception.errors import InputError
from fisheye_perception.live.locks import (
    is_locked,
    lock_history,
    lock_room,
    make_topic_lock_name,
    try_lock_name,
)
from fisheye_perception.ros.launch.node_spec import NodeSpec

MAX_PORT = 65535


@contextmanager
def lock_nodes(nodes: Iterable[NodeSpec]) -> Iterator[None]:
    """Lock what `nodes` publish and write. Raise InputError if another launch has any of it."""
    nodes = list(nodes)
    with ExitStack() as stack:
        for namespace in sorted({name for node in nodes for name in node.output_namespaces}):
            lock_room(stack, namespace)
        for node in nodes:
            if node.history_path:
                lock_history(stack, node.namespace, Path(node.history_path))
        yield


@contextmanager
def lock_ports(
    nodes: Iterable[NodeSpec], is_namespaced: bool, port_offset: int = 0
) -> Iterator[list[NodeSpec]]:
    """Add `port_offset` to the ports of `nodes`, lock them, and yield the nodes that use them.

    Under a namespace, a dashboard skips the ports of other launches. A BACnet server cannot, since
    controllers address it by port, and waiting for the port would give them another room's counts:
    it raises InputError. Outside a namespace, a node reports a port that is in use, and retries.
    A building's `totals` comes after its rooms, and gets their ports for its links.
    """
    room_ports: dict[str, int] = {}

    def lock_port(node: NodeSpec, address: str, port: int) -> NodeSpec:
        if not 0 < port <= MAX_PORT:
            raise InputError(
                f"{node.namespace}/{node.name}: with port_offset:={port_offset}, the port is "
                f"{port}; expected 1 to {MAX_PORT}"
            )
        if node.executable in ("dashboard", "totals"):
            # By port alone, since 0.0.0.0 overlaps any address.
            while not try_lock_name(stack, f"tcp/{port}") and is_namespaced:
                port += 1
            if node.executable == "totals":
                ports = json.dumps(room_ports)
                return node.with_parameters(port=port, port_offset=port_offset, room_ports=ports)
            room_ports[node.namespace.rpartition("/")[2]] = port
            return node.with_parameters(port=port)
        if not try_lock_name(stack, f"udp/{address}:{port}") and is_namespaced:
            raise InputError(
                f"{node.namespace}: another launch serves BACnet on {address}:{port}; give this "
                "one another port_offset, such as port_offset:=10"
            )
        return node.with_parameters(port_offset=port_offset)

    with ExitStack() as stack:
        yield [
            lock_port(node, node.endpoint[0], node.endpoint[1] + port_offset)
            if node.endpoint
            else node
            for node in nodes
        ]


@contextmanager
def lock_replay_topics(config_path: Path, namespace: str = "") -> Iterator[set[str]]:
    """Lock a replay's usual topics, and yield those that another replay or a launch has locked.

    Discovery alone would miss a process that has not yet published. A replay blocks no launch.
    """
    # A live launch process needs neither NumPy nor pydantic, which these import.
    from fisheye_perception.bags.topics import get_topic_name
    from fisheye_perception.config.loader import load_room_config

    room = load_room_config(config_path).with_namespace(namespace)
    with ExitStack() as stack:
        topics = ("/clock", get_topic_name(room, "activity"))
        locked_topics = {topic for topic in topics if not _try_lock_topics(stack, "replay", topic)}
        namespaces = [get_topic_name(room), *(get_topic_name(room, name) for name in room.cameras)]
        yield locked_topics | set(filter(_is_launched, namespaces))


def _try_lock_topics(stack: ExitStack, owner_type: str, name: str) -> bool:
    return try_lock_name(stack, make_topic_lock_name(owner_type, name))


def _is_launched(namespace: str) -> bool:
    return is_locked(make_topic_lock_name("live", namespace))
