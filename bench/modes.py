"""Compares a room as separate nodes, composed and served: `./run python bench/modes.py`."""

import json
import os
import signal
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from urllib.request import urlopen

import cyclopts
import psutil

from fisheye_perception.benchmark.workload import find_demo_config
from fisheye_perception.config.editor import room_to_raw_config, write_room_config
from fisheye_perception.config.loader import load_room_config

LAUNCH_COMMAND = "ros2 launch fisheye_perception classroom.launch.py config:={}"
COMMANDS = {
    "separate": LAUNCH_COMMAND,
    "composed": LAUNCH_COMMAND + " composed:=true",
    "serve": "fisheye serve {}",
}
START_TIMEOUT_SECONDS = 120
WARMUP_SECONDS = 5
POLL_INTERVAL_SECONDS = 0.2


def compare_modes(*modes: str, duration: float = 60, port: int = 18400) -> None:
    """Print each mode's time to the first count, rate, CPU and memory, on the demo.

    Parameters
    ----------
    modes
        Any of `separate`, `composed` and `serve`; by default all.
    duration
        The seconds of each measurement.
    port
        The port of the dashboard, which is polled for counts.
    """
    raw_config = room_to_raw_config(load_room_config(find_demo_config()).with_name("bench_modes"))
    raw_config |= {"history": True, "dashboard": {"port": port}}
    for mode in modes or COMMANDS:
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "room.yaml")
            write_room_config(path, raw_config, "A copy of the demo.")
            command = [argument.format(path) for argument in COMMANDS[mode].split()]
            output = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            process = psutil.Popen(command, start_new_session=True, **output)
            try:
                print(f"{mode}: {measure_process(process, port, duration)}", flush=True)
            finally:
                os.killpg(process.pid, signal.SIGINT)
                process.wait()


def measure_process(process: psutil.Process, port: int, duration: float) -> str:
    """Return the measurements of a process that has just started, with its children."""
    start_time = time.monotonic()
    while poll_count_timestamp(port) is None:
        if time.monotonic() - start_time > START_TIMEOUT_SECONDS:
            return f"no count within {START_TIMEOUT_SECONDS} s"
    start_seconds = time.monotonic() - start_time
    time.sleep(WARMUP_SECONDS)
    processes = [process, *process.children(recursive=True)]
    start_cpu_seconds = sum(sum(item.cpu_times()[:2]) for item in processes)
    end_time = time.monotonic() + duration
    timestamps = set()
    while time.monotonic() < end_time:
        timestamps.add(poll_count_timestamp(port))
    cpu_seconds = sum(sum(item.cpu_times()[:2]) for item in processes) - start_cpu_seconds
    return (
        f"first count after {start_seconds:.1f} s, {len(timestamps - {None}) / duration:.2f} Hz, "
        f"{len(processes)} processes, {cpu_seconds / duration:.2f} cores, "
        f"PSS {sum(item.memory_full_info().pss for item in processes) / 1e6:.0f} MB, "
        f"load {os.getloadavg()[0]:.1f}"
    )


def poll_count_timestamp(port: int) -> float | None:
    """Wait one interval, and return the timestamp of the dashboard's count if it has one."""
    time.sleep(POLL_INTERVAL_SECONDS)
    with suppress(OSError), urlopen(f"http://127.0.0.1:{port}/api/occupancy", timeout=5) as reply:
        occupancy = json.load(reply)
        return None if occupancy["count"] is None else occupancy["stamp"]
    return None


if __name__ == "__main__":
    cyclopts.run(compare_modes)
