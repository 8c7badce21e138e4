"""The life cycle of a node's process: transport, signals, and state that survives a respawn."""

import json
import logging
import os
import shutil
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from threading import Event

import psutil
import rclpy
from rclpy.clock import Clock, ClockType
from rclpy.executors import SingleThreadedExecutor
from rclpy.node import Node
from rclpy.signals import SignalHandlerOptions

from fisheye_perception.errors import InputError
from fisheye_perception.ros.qos import (
    DISCOVERY_RANGE_VARIABLE,
    get_transport_variables,
    override_environment,
)
from fisheye_perception.ros.transport import (
    LOOPBACK_VARIABLES,
    SHARE_IMAGES_VARIABLE,
    check_loopback_restriction,
)

PACKAGE_NAME = "fisheye_perception"
STATE_FILE_VARIABLE = "FISHEYE_STATE_FILE"  # set by a launch that respawns the node
MIN_UPTIME_SECONDS = 10.0
MAX_RESTART_DELAY_SECONDS = 30.0
NETWORK_POLL_INTERVAL_SECONDS = 2.0
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# A command prefix that ends a node with its parent, so that no camera streams after a kill.
EXIT_WITH_PARENT_PREFIX = "setpriv --pdeathsig TERM" if shutil.which("setpriv") else ""


def read_restart_state() -> dict[str, float]:
    """Return the state from before a respawn, which is empty at the first start."""
    with suppress(KeyError, OSError):
        return json.loads(Path(os.environ[STATE_FILE_VARIABLE]).read_text())
    return {}


def update_restart_state(**values: float) -> None:
    """Save values for the next respawn. A node keeps running if they cannot be saved."""
    with suppress(KeyError, OSError):
        path = Path(os.environ[STATE_FILE_VARIABLE])
        temporary_path = path.with_suffix(".tmp")
        temporary_path.write_text(json.dumps(read_restart_state() | values))
        temporary_path.replace(path)


def register_start(now: float) -> float:
    """Count a start, and return the delay that keeps a crash loop from occupying the CPU."""
    state = read_restart_state()
    is_crash_loop = "start_time" in state and now - state["start_time"] < MIN_UPTIME_SECONDS
    failure_count = state["failure_count"] + 1 if is_crash_loop else 0
    delay = min(max(failure_count - 1, 0) ** 2, MAX_RESTART_DELAY_SECONDS)
    restart_count = state.get("restart_count", -1) + 1
    update_restart_state(
        restart_count=restart_count, failure_count=failure_count, start_time=now + delay
    )
    return delay


@contextmanager
def initialize_ros(
    *, handles_images: bool = False, announces_often: bool = False
) -> Iterator[None]:
    """Initialize the default context, on loopback only if the process `handles_images`.

    rclpy's signal handlers would invalidate the context before a node has published its final
    UNKNOWN, so they are not installed. Raises InputError if loopback cannot be ensured.
    """
    if is_restricted := _is_restricted(handles_images):
        check_loopback_restriction()
    with (
        override_environment(LOOPBACK_VARIABLES if is_restricted else {}),
        override_environment(get_transport_variables(announces_often)),
    ):
        rclpy.init(signal_handler_options=SignalHandlerOptions.NO)
        try:
            yield
        finally:
            rclpy.shutdown()


def spin_nodes(nodes: Sequence[Node], stop: Event) -> None:
    """Spin until `stop` is set or a callback raises, and then destroy the nodes."""
    with ExitStack() as stack:
        executor = stack.enter_context(SingleThreadedExecutor())
        for node in nodes:
            executor.add_node(node)
            stack.callback(node.destroy_node)
        while not stop.is_set():
            executor.spin_once()  # the diagnostics timer limits the wait to 1 s


def run_node(
    create_node: Callable[[], Node | list[Node]],
    *,
    handles_images: bool = False,
    announces_often: bool = False,
) -> None:
    """Run one node, or several, until SIGINT or SIGTERM. An InputError exits with status 1."""
    # A launch process imports this module, and needs no pydantic.
    from fisheye_perception.ros.parameters import check_parameter_overrides

    os.umask(0o077)  # for every file that the node stores, including ROS's log
    time.sleep(register_start(time.monotonic()))
    stop = Event()
    for signal_number in STOP_SIGNALS:
        signal.signal(signal_number, lambda *_: stop.set())
    is_localhost = os.environ.get(DISCOVERY_RANGE_VARIABLE) == "LOCALHOST"
    is_networked = not (is_localhost or _is_restricted(handles_images))
    initial_addresses = _get_network_addresses()
    try:
        with initialize_ros(handles_images=handles_images, announces_often=announces_often):
            nodes = create_node()
            nodes = nodes if isinstance(nodes, list) else [nodes]
            check_parameter_overrides(nodes)
            logging.getLogger(PACKAGE_NAME).addHandler(_RosLogHandler(nodes[0]))
            if is_networked and STATE_FILE_VARIABLE in os.environ:
                _stop_on_network_change(nodes[0], initial_addresses, stop)
            spin_nodes(nodes, stop)
    except InputError as error:
        sys.exit(f"error: {error}")
    finally:
        for signal_number in STOP_SIGNALS:  # launch repeats the terminal's signal
            signal.signal(signal_number, signal.SIG_IGN)


def _is_restricted(handles_images: bool) -> bool:
    return handles_images and os.environ.get(SHARE_IMAGES_VARIABLE) != "true"


def _stop_on_network_change(node: Node, initial_addresses: set[str], stop: Event) -> None:
    """DDS keeps its first addresses, so only a respawn joins a network that comes up late."""

    def check_addresses() -> None:
        if (addresses := _get_network_addresses()) and addresses.isdisjoint(initial_addresses):
            node.get_logger().warning("the network addresses have changed: restarting")
            stop.set()

    clock = Clock(clock_type=ClockType.STEADY_TIME)
    node.create_timer(NETWORK_POLL_INTERVAL_SECONDS, check_addresses, clock=clock)


def _get_network_addresses() -> set[str]:
    interfaces = {name for name, stats in psutil.net_if_stats().items() if stats.isup} - {"lo"}
    return {
        address.address
        for name, addresses in psutil.net_if_addrs().items()
        for address in addresses
        if name in interfaces and address.family == socket.AF_INET
    }


class _RosLogHandler(logging.Handler):
    def __init__(self, node: Node) -> None:
        super().__init__(logging.WARNING)
        self._logger = node.get_logger()

    def emit(self, record: logging.LogRecord) -> None:
        self._logger.warning(record.getMessage())
