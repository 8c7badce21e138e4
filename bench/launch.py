"""Measures a running launch: `./run python bench/launch.py [ROOM.yaml]`, by default the demo's.

Unlike `fisheye bench`, it includes the launch process, the dashboard and the other outputs.
"""

import math
import os
import signal
import subprocess
import tempfile
import time
from collections import defaultdict
from itertools import chain
from pathlib import Path

import cyclopts
import psutil

from fisheye_perception.bags.topics import get_topic_name
from fisheye_perception.benchmark.topics import MeasurementWindow
from fisheye_perception.benchmark.workload import find_demo_config
from fisheye_perception.config.editor import room_to_raw_config, write_room_config
from fisheye_perception.config.loader import load_room_config
from fisheye_perception.config.room import RoomConfig
from fisheye_perception.ros.benchmark_probe import TopicProbe
from fisheye_perception.ros.client import open_client_node
from fisheye_perception.ros.process import PACKAGE_NAME
from fisheye_perception.ros.publishers import COMPRESSED_IMAGE_TOPIC

WARMUP_SECONDS_PER_CAMERA = 5  # discovery is slow on a busy machine


def measure_launch(
    config: Path | None = None,
    *,
    duration: float = 60,
    windows: int = 1,
    rooms: int = 0,
    shared: bool = False,
    composed: bool = False,
    images: bool = False,
    offline: bool = False,
) -> None:
    """Print each topic's rate, latency and bandwidth, and the processes' CPU and memory.

    Parameters
    ----------
    duration
        The seconds of each window.
    windows
        The number of consecutive windows, to see whether memory grows.
    rooms
        Launch a building of this many copies of the room.
    shared
        Give the building one detector process.
    composed
        Launch with `composed:=true`.
    images
        Also subscribe to the images, which costs the drivers some CPU time.
    offline
        Also print the cores that `fisheye count` needs for the room's recordings in real time.
        For a comparison, `duration` must be a multiple of their length, and no frame dropped.
    """
    config = config or find_demo_config()
    room = load_room_config(config)
    copies = [room.with_name(f"room_{index}") for index in range(rooms)] or [room]
    topics = {"occupancy": [get_topic_name(copy, "occupancy") for copy in copies]}
    for suffix in ["tracks", COMPRESSED_IMAGE_TOPIC] if images else ["tracks"]:
        topics[suffix] = [get_topic_name(c, name, suffix) for c in copies for name in room.cameras]
    with tempfile.TemporaryDirectory() as directory, open_client_node() as node:
        probe = TopicProbe(node, chain(*topics.values()))
        path = write_building(copies, shared, Path(directory)) if rooms else config
        launch_file = "building.launch.py" if rooms else "classroom.launch.py"
        arguments = [f"config:={path}", f"composed:={str(composed).lower()}"]
        command = ["ros2", "launch", PACKAGE_NAME, launch_file, *arguments]
        launch = psutil.Popen(command, stdout=subprocess.DEVNULL, start_new_session=True)
        try:
            time.sleep(WARMUP_SECONDS_PER_CAMERA * max(len(topics["tracks"]), 3))
            for _ in range(windows):
                print_window(probe, topics, [launch, *launch.children(recursive=True)], duration)
        finally:
            os.killpg(launch.pid, signal.SIGINT)
            launch.wait()
    if offline:
        print(f"fisheye count: {measure_offline_cores(config, room):.3f} cores")


def measure_offline_cores(config: Path, room: RoomConfig) -> float:
    """Return the CPU time of `fisheye count` per second of the recordings, without its start."""

    def run_count(*options: str) -> tuple[float, int]:
        start_time = sum(psutil.Process().cpu_times()[2:4])  # that of terminated children
        table = subprocess.check_output(["fisheye", "count", config, *options], text=True)
        return sum(psutil.Process().cpu_times()[2:4]) - start_time, len(table.splitlines())

    start_seconds, start_row_count = run_count("--seconds", str(1 / room.rate))
    total_seconds, row_count = run_count()
    return (total_seconds - start_seconds) / (row_count - start_row_count) * room.rate


def print_window(
    probe: TopicProbe,
    topics: dict[str, list[str]],
    processes: list[psutil.Process],
    duration: float,
) -> None:
    """Measure for `duration` seconds, and print the results."""
    pids = defaultdict(list)
    for process in processes:
        pids[Path(process.cmdline()[1]).name].append(process.pid)
    window = MeasurementWindow.from_processes(probe, pids, duration)
    for suffix, names in topics.items():
        messages = window.select_messages(suffix)
        rate = len(messages) / len(names) / duration
        bandwidth = sum(message.byte_count for message in messages) / len(names) / duration / 1e3
        latency = window.get_latency_ms(suffix) or math.nan
        print(f"{suffix:24}{rate:5.2f} Hz{latency:6.0f} ms{bandwidth:8.1f} kB/s")
    cores = {name: sum(values) for name, values in window.cores.items()}
    print("cores:", ", ".join(f"{name} {value:.3f}" for name, value in cores.items()))
    memory = [process.memory_full_info() for process in processes]
    pss = {process.pid: info.pss / 1e6 for process, info in zip(processes, memory, strict=True)}
    print("PSS, MB:", ", ".join(f"{name} {sum(map(pss.get, pids[name])):.0f}" for name in pids))
    print(
        f"{len(processes)} processes: {sum(cores.values()):.2f} cores, "
        f"PSS {sum(info.pss for info in memory) / 1e6:.0f} MB, "
        f"RSS {sum(info.rss for info in memory) / 1e6:.0f} MB\n",
        flush=True,
    )


def write_building(rooms: list[RoomConfig], has_shared_detector: bool, directory: Path) -> Path:
    """Write the rooms, each with a history in `directory`, and return the building's file."""
    for room in rooms:
        raw_config = room_to_raw_config(room)
        raw_config.pop("history", None)
        write_room_config(directory / f"{room.name}.yaml", raw_config, "A copy.")
    file_names = [f"{room.name}.yaml" for room in rooms]
    building = {"rooms": file_names, "shared_detector": has_shared_detector}
    write_room_config(directory / "building.yaml", building, "The copies.")
    return directory / "building.yaml"


if __name__ == "__main__":
    cyclopts.run(measure_launch)
