"""A ROS node for tests, which runs the nodes under test in this process or through a launch."""

import os
import signal
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

rclpy = pytest.importorskip("rclpy", reason="ROS 2 is not sourced: use ./run pytest")

from diagnostic_msgs.msg import DiagnosticArray  # noqa: E402
from rclpy.executors import SingleThreadedExecutor  # noqa: E402
from rclpy.parameter import Parameter  # noqa: E402
from rclpy.qos import DurabilityPolicy, QoSProfile  # noqa: E402

from fisheye_perception.ros import diagnostics  # noqa: E402
from fisheye_perception.ros.qos import get_transport_variables, override_environment  # noqa: E402

TIMEOUT_SECONDS = 120
LATCHED_HISTORY = QoSProfile(depth=500, durability=DurabilityPolicy.TRANSIENT_LOCAL)


class LaunchProcess:
    def __init__(self, directory, command_prefix, file, arguments):
        self._output_path = Path(tempfile.mkdtemp(dir=directory), "output")
        # By default, a launch logs an error if a node needs more than 5 s to exit.
        arguments = {"sigterm_timeout": TIMEOUT_SECONDS, **arguments}
        assignments = [f"{name}:={value}" for name, value in arguments.items()]
        target = [file] if isinstance(file, Path) else ["fisheye_perception", file]
        with self._output_path.open("w") as output:
            self.process = subprocess.Popen(
                [*command_prefix, "ros2", "launch", *target, *assignments],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                # The demo keeps its history in the home directory.
                env=os.environ | {"ROS_LOG_DIR": str(self._output_path.parent), "HOME": directory},
                start_new_session=True,
            )

    def read_output(self):
        return self._output_path.read_text()

    def read_logs(self):
        """Return the output and all log files."""
        paths = self._output_path.parent.rglob("*")
        return "".join(path.read_text() for path in paths if path.is_file())

    def has_exited(self):
        return self.process.poll() is not None

    def get_node_processes(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def find_node_process(self, executable, namespace):
        for process in self.get_node_processes():
            with suppress(psutil.Error):
                arguments = process.cmdline()
                if f"__ns:={namespace}" in arguments and arguments[1].endswith(executable):
                    return process
        return None

    def interrupt(self):
        """Send SIGINT to the process group, as a terminal does, and return the exit status."""
        os.killpg(self.process.pid, signal.SIGINT)
        return self.process.wait(TIMEOUT_SECONDS)


class RosTestHarness:
    """Owns a context and a plain executor, which spins only during the waiting methods."""

    def __enter__(self):
        self.context = rclpy.Context()
        with override_environment(get_transport_variables()):
            rclpy.init(args=[], context=self.context)
            self.node = rclpy.create_node("test", context=self.context)
        self._executor = SingleThreadedExecutor(context=self.context)
        self._executor.add_node(self.node)
        self._directory = tempfile.TemporaryDirectory()
        self._launches = []
        self._nodes = []
        self.statuses = {}
        self.node.create_subscription(DiagnosticArray, diagnostics.TOPIC, self._on_diagnostics, 200)
        return self

    def __exit__(self, *_):
        for launch in self._launches:
            if not launch.has_exited():
                with suppress(subprocess.TimeoutExpired):
                    launch.interrupt()
            with suppress(ProcessLookupError):
                os.killpg(launch.process.pid, signal.SIGKILL)
            print(launch.read_output())
        for node in self._nodes[::-1]:
            self.remove_node(node)
        self._executor.shutdown()
        self.node.destroy_node()
        self.context.shutdown()
        self._directory.cleanup()

    def add_node(self, create_node, namespace="", **parameters):
        """Create a node, or a list of nodes, in this process."""
        overrides = [
            Parameter(name, value=str(value) if isinstance(value, Path) else value)
            for name, value in parameters.items()
        ]
        result = create_node(
            context=self.context, namespace=namespace, parameter_overrides=overrides
        )
        for node in result if isinstance(result, list) else [result]:
            self._executor.add_node(node)
            self._nodes.append(node)
        return result

    def remove_node(self, node):
        self._nodes.remove(node)
        self._executor.remove_node(node)
        node.destroy_node()

    def launch(self, command_prefix=(), file="classroom.launch.py", **arguments):
        self._launches.append(LaunchProcess(self._directory.name, command_prefix, file, arguments))
        return self._launches[-1]

    def subscribe(self, message_type, topic, qos=500):
        """Return a list that receives the topic's messages."""
        messages = []
        self.node.create_subscription(message_type, topic, messages.append, qos)
        return messages

    def call_service(self, service_type, name, **request):
        client = self.node.create_client(service_type, name)
        self.wait_until(client.service_is_ready, f"the service {name}")
        future = client.call_async(service_type.Request(**request))
        self.wait_until(future.done, f"a response from {name}")
        return future.result()

    def wait_until(self, condition, description="", timeout=TIMEOUT_SECONDS):
        """Spin, and return the first true value of `condition`."""
        deadline = time.monotonic() + timeout
        while not (value := condition()):
            if time.monotonic() > deadline:
                messages = {name: status.message for name, status in self.statuses.items()}
                pytest.fail(f"waited {timeout} s for {description or condition}; {messages}")
            self._executor.spin_once(timeout_sec=0.05)
        return value

    def spin_for(self, duration):
        end_time = time.monotonic() + duration
        self.wait_until(lambda: time.monotonic() > end_time, timeout=float("inf"))

    def get_faults(self, node_name=""):
        """Return the faults in the latest status of each node whose name ends in `node_name`."""
        statuses = (status for name, status in self.statuses.items() if name.endswith(node_name))
        return [fault for status in statuses for fault in diagnostics.faults_from_status(status)]

    def wait_for_fault(self, code, camera=None, node_name=""):
        def find_fault():
            faults = self.get_faults(node_name)
            return next((f for f in faults if f.code is code and camera in (None, f.camera)), None)

        return self.wait_until(find_fault, f"the fault {code}")

    def _on_diagnostics(self, message):
        self.statuses.update((status.name, status) for status in message.status)


def get_timestamp(message):
    return message.header.stamp.sec + message.header.stamp.nanosec / 1e9
