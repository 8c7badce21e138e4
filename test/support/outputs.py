"""Occupancies, workers and a fake fusion for the tests of the MQTT and BACnet outputs."""

import subprocess
import sys
import time
from contextlib import contextmanager

from support.common import ROOT_DIRECTORY, save_room

from fisheye_perception.integrations.worker import build_readings
from fisheye_perception.types import LineTotals, Occupancy, Status, ZoneState

SPECIAL_NAMES = ["a/#", "a+b", "café", "A b", "a_b", "a-20b", '"{{ 1 }}"', "教室"]


def make_occupancy(count, zones=None, lines=(), dwell=0.0):
    return Occupancy(
        1.0,
        Status.UNKNOWN if count is None else Status.OK,
        count,
        zones=tuple(ZoneState(*zone, 2, False, dwell, dwell) for zone in (zones or {}).items()),
        lines=tuple(LineTotals(name, 7, 4) for name in lines),
    )


def make_readings(*args, **kwargs):
    return build_readings(make_occupancy(*args, **kwargs))


def get_fault_codes(worker):
    return [fault.code for fault in worker.get_faults()]


@contextmanager
def run_worker(worker, readings):
    worker.readings = readings
    worker.start()
    try:
        yield worker
        assert worker.is_alive()
    finally:
        worker.stop()


def save_output_room(directory, **sections):
    return save_room(directory, {"name": "lab", "cameras": {"a": {"topic": "/images"}}} | sections)


@contextmanager
def run_node_process(executable, config_path):
    """Yield the process. Its output is in `node.log`, next to the room file."""
    script = ROOT_DIRECTORY / "scripts" / executable
    command = [sys.executable, script, "--ros-args", "-p", f"config:={config_path}"]
    with (
        config_path.with_name("node.log").open("w") as log,
        subprocess.Popen(command, stdout=log, stderr=log) as process,
    ):
        try:
            yield process
        finally:
            process.kill()


class FakeFusion:
    """Publishes `occupancy` for the room `lab`, unless it is None."""

    def __init__(self, node, namespace=""):
        from fisheye_perception.msg import Activity
        from fisheye_perception.ros.qos import LATCHED

        self.occupancy = None
        self._publisher = node.create_publisher(Activity, f"{namespace}/lab/activity", LATCHED)
        self._clock = None
        node.create_timer(0.1, self._publish)

    def stop(self, steady_clock):
        """Publish nothing, and advance the nodes' fake clock until `occupancy` is set again."""
        self.occupancy = None
        self._clock = steady_clock

    def _publish(self):
        from fisheye_perception.ros.conversions import make_header, occupancy_to_message

        if self.occupancy:
            header = make_header(time.time(), "lab")
            self._publisher.publish(occupancy_to_message(header, self.occupancy))
        elif self._clock:
            self._clock.now += 10
