"""The base class of every node."""

import copy
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from diagnostic_msgs.msg import DiagnosticArray
from rcl_interfaces.msg import (
    ParameterDescriptor,
    SetParametersResult,
)
from rclpy.clock import Clock, ClockType
from rclpy.event_handler import PublisherEventCallbacks
from rclpy.node import Node
from rclpy.parameter import Parameter
from rclpy.publisher import Publisher
from rclpy.qos import QoSPolicyKind, QoSProfile
from rclpy.qos_overriding_options import QoSOverridingOptions
from rclpy.timer import Timer

from fisheye_perception.errors import InputError
from fisheye_perception.faults import Fault
from fisheye_perception.ros import diagnostics
from fisheye_perception.ros.parameters import declare_parameter
from fisheye_perception.ros.process import read_restart_state
from fisheye_perception.timing import SimulatedSteadyClock

WATCHDOG_INTERVAL_SECONDS = 0.5
DIAGNOSTICS_INTERVAL_SECONDS = 1.0
WARMUP_SECONDS = 10.0  # faults are not logged while the other nodes start
_QOS_OVERRIDES = QoSOverridingOptions(
    [QoSPolicyKind[name] for name in ("HISTORY", "DEPTH", "RELIABILITY", "DURABILITY")]
)


class BaseNode(Node):
    """Publishes diagnostics each second.

    Helpers add their faults to `fault_sources`, and their cleanup to `exit_stack`.
    """

    def __init__(self, name: str, **node_options: Any) -> None:  # noqa: ANN401
        super().__init__(name, **node_options)
        self.exit_stack = ExitStack()
        self.exit_stack.callback(super().destroy_node)
        self.hardware_id = ""
        self.handled_count = 0
        self.dropped_count = 0
        self.fault_sources: list[Callable[[], list[Fault]]] = [self.get_faults]
        self.uses_sim_time = bool(self.get_parameter("use_sim_time").value)
        self.freeze_parameter("use_sim_time", "the clock is selected at the start")
        self._restart_count = int(read_restart_state().get("restart_count", 0))
        # Ids from before a respawn must not be given to other people. They fit 31 bits.
        self.first_id = 1 + self._restart_count % 200 * 10**7
        self._simulated_clock = SimulatedSteadyClock()
        self._warmup_end_time = time.monotonic() + WARMUP_SECONDS
        self._logged_message = ""
        self._diagnostics = self.create_publisher(DiagnosticArray, diagnostics.TOPIC, 10)
        self.create_steady_timer(DIAGNOSTICS_INTERVAL_SECONDS, self._publish_diagnostics)

    def destroy_node(self) -> None:
        """Run the cleanup callbacks while the node can still publish, and then destroy it."""
        self.exit_stack.close()

    def get_faults(self) -> list[Fault]:
        """Return the current faults, any of which makes the diagnostic level WARN."""
        return []

    def has_failed(self) -> bool:
        """Return whether the node produces no output, which makes the diagnostic level ERROR."""
        return False

    def get_message_counts(self) -> tuple[int, int]:
        """Return the numbers of handled and of dropped input messages."""
        return self.handled_count, self.dropped_count

    def get_ros_time(self) -> float:
        """Return seconds on the clock that stamps messages."""
        return self.get_clock().now().nanoseconds / 1e9

    def get_steady_time(self) -> float:
        """Return seconds on the clock that measures timeouts."""
        if self.uses_sim_time:
            return self._simulated_clock.update(time.monotonic(), self.get_ros_time())
        return time.monotonic()

    def create_steady_timer(self, period: float, callback: Callable[[], object]) -> Timer:
        """Create a timer that also fires while a simulated clock is stopped."""
        return self.create_timer(period, callback, clock=Clock(clock_type=ClockType.STEADY_TIME))

    def create_overridable_publisher(
        self, message_type: type, topic: str, qos: QoSProfile | int
    ) -> Publisher:
        """Create a publisher that has `qos_overrides.*` parameters."""
        return self.create_publisher(
            message_type,
            topic,
            copy.copy(qos),
            qos_overriding_options=_QOS_OVERRIDES,
            # The executor would poll two event handlers per publisher at each wait. They only
            # repeat the warning that an incompatible subscriber logs.
            event_callbacks=PublisherEventCallbacks(use_default_callbacks=False),
        )

    def create_overridable_subscription(
        self, message_type: type, topic: str, callback: Callable[[Any], None], qos: QoSProfile | int
    ) -> None:
        """Create a subscription that has `qos_overrides.*` parameters."""
        self.create_subscription(
            message_type, topic, callback, copy.copy(qos), qos_overriding_options=_QOS_OVERRIDES
        )

    def declare_read_only_parameter[Value: (str, bool, int, float)](
        self, name: str, default: Value, description: str
    ) -> Value:
        """Declare a parameter, and return its value."""
        descriptor = ParameterDescriptor(description=description, read_only=True)
        return declare_parameter(self, name, default, descriptor)

    def declare_list_parameter(self, name: str, default: list[str], description: str) -> list[str]:
        """Declare a read-only string array, and return its non-empty entries."""
        descriptor = ParameterDescriptor(description=description, read_only=True)
        # An empty array has no type.
        return list(filter(None, declare_parameter(self, name, default or [""], descriptor)))

    def freeze_parameter(self, name: str, reason: str) -> None:
        """Refuse run-time changes of a parameter that is declared as dynamic."""
        value = self.get_parameter(name).value

        def validate_parameters(parameters: list[Parameter]) -> SetParametersResult:
            if any(p.name == name and p.value != value for p in parameters):
                return SetParametersResult(successful=False, reason=f"has no effect: {reason}")
            return SetParametersResult(successful=True)

        self.add_on_set_parameters_callback(validate_parameters)

    def declare_config_path(self, file_type: str) -> Path:
        """Declare `config`. It holds a path, because the file's content can include passwords."""
        if not (path := self.declare_read_only_parameter("config", "", f"The {file_type} file.")):
            raise InputError(f"parameter `config` is empty; expected a {file_type} file's path")
        return Path(path)

    def _publish_diagnostics(self) -> None:
        faults = [fault for get_faults in self.fault_sources for fault in get_faults()]
        handled_count, dropped_count = self.get_message_counts()
        counts = {"handled": handled_count, "dropped": dropped_count}
        counts["restarts"] = self._restart_count
        status = diagnostics.make_status(faults, self.has_failed(), counts)
        status.name = self.get_fully_qualified_name()
        status.hardware_id = self.hardware_id
        if time.monotonic() > self._warmup_end_time and status.message != self._logged_message:
            self._logged_message = status.message
            if faults:
                self.get_logger().warning(status.message)
        message = DiagnosticArray(status=[status])
        message.header.stamp = self.get_clock().now().to_msg()
        self._diagnostics.publish(message)
