"""Benchmarks of each stage as a node in its own process, as the launch runs it. Needs ROS."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from statistics import median
from typing import cast

from fisheye_perception.bags.topics import get_topic_name
from fisheye_perception.benchmark import timer
from fisheye_perception.benchmark.results import BenchmarkResults, LiveComparison
from fisheye_perception.benchmark.stages import create_pipeline_benchmark
from fisheye_perception.benchmark.timer import Benchmark, Measurement, get_process_cpu_time
from fisheye_perception.benchmark.workload import DAY_SECONDS, Workload
from fisheye_perception.errors import InputError
from fisheye_perception.ros import benchmark_probe
from fisheye_perception.ros.benchmark_probe import MessageRecord, NodeProcesses, TopicProbe
from fisheye_perception.ros.launch.plan import plan_room
from fisheye_perception.ros.publishers import COMPRESSED_IMAGE_TOPIC
from fisheye_perception.timing import get_period_index, round_up_to_period

EXECUTABLES = {"fuse": "fusion", "track": "tracker", "detect": "detector"}  # downstream first
MIN_TRACKED_FRACTION = 0.95  # a frame at either end of a window may fall outside it
IDLE_DURATION_FRACTION = 0.5
WARMUP_SECONDS = 2.0  # after the nodes are up, their start still costs CPU time


@dataclass(frozen=True)
class MeasurementWindow:
    """What running nodes did in an interval."""

    cores: dict[str, list[float]]  # each process's mean CPU use, by executable
    messages: list[MessageRecord]

    @classmethod
    def from_processes(
        cls, probe: TopicProbe, pids: Mapping[str, Sequence[int]], duration: float
    ) -> "MeasurementWindow":
        """Measure for the next `duration` seconds."""
        probe.pop_messages()
        start_times = {pid: get_process_cpu_time(pid) for group in pids.values() for pid in group}
        time.sleep(duration)
        cores = {
            name: [(get_process_cpu_time(pid) - start_times[pid]) / duration for pid in group]
            for name, group in pids.items()
        }
        return cls(cores, probe.pop_messages())

    def select_messages(self, suffix: str) -> list[MessageRecord]:
        """Return the messages on the topics that end in `suffix`."""
        return [message for message in self.messages if message.topic.endswith(f"/{suffix}")]

    def get_latency_ms(self, suffix: str) -> float | None:
        """Return the median time of those messages since capture, or None if there are none."""
        messages = self.select_messages(suffix)
        return 1000 * median(m.receive_time - m.timestamp for m in messages) if messages else None


def measure_live_room(
    workload: Workload, targets: list[str], round_count: int, results: BenchmarkResults
) -> None:
    """Add `read` and `chain` to `results`, from all nodes running together at the room's rate."""
    get_topic = partial(get_topic_name, workload.room)
    rate = workload.rate
    frame_count = workload.frame_count
    specs = plan_room(workload.video_config_path)
    track_topics = {get_topic(name, "tracks") for name in workload.room.cameras}
    # A driver sends camera_info after each image, and an image subscriber would cost it time.
    topics = {*track_topics, get_topic(workload.camera_name, "camera_info"), get_topic("occupancy")}
    with benchmark_probe.start_isolated_nodes(specs, workload.directory) as nodes:
        probe = TopicProbe(nodes.client, topics)
        nodes.wait_until(lambda: probe.active_topics == topics, "a message on every topic")
        start_time = round_up_to_period(time.time() + WARMUP_SECONDS, rate)
        time.sleep(max(start_time - time.time(), 0))
        window = MeasurementWindow.from_processes(probe, nodes.get_pids(), frame_count / rate)
        nodes.check_running()
    cores = sum(map(sum, window.cores.values()))
    driver_cores = window.cores["camera_driver"][0]
    read = Measurement(frame_count, window.get_latency_ms("camera_info"), 1e3 * driver_cores / rate)
    chain = Measurement(frame_count, window.get_latency_ms("occupancy"), 1e3 * cores / rate)
    if "read" in targets:
        results.add_timing("read", "ros", workload.scale, read)
    if "chain" in targets:
        results.add_timing("chain", "ros", workload.scale, chain)
        offset = start_time - cast("float", specs[0].parameters["start_time"])
        offline_cores = _measure_offline_cores(workload, offset, round_count)
        fraction = min(len(window.select_messages("tracks")) / len(track_topics) / frame_count, 1)
        ratio = cores / offline_cores if fraction >= MIN_TRACKED_FRACTION else None
        run = LiveComparison(workload.scale, chain.wall_ms, fraction, cores, offline_cores, ratio)
        results.live.append(run)


def _measure_offline_cores(workload: Workload, offset: float, round_count: int) -> float:
    """Return the pipeline's CPU use on the frames from `offset` seconds into the playback."""
    if offset >= workload.loop_period:  # all loops are alike, and the second has frames before it
        offset = workload.loop_period + offset % workload.loop_period
    benchmark = create_pipeline_benchmark(workload, get_period_index(offset, workload.rate))
    with timer.pin_to_one_core():  # where the pipeline takes the least CPU time
        measurement = timer.run_benchmarks({"chain": benchmark}, round_count)["chain"]
    return measurement.cpu_ms * workload.rate / 1000


def measure_single_nodes(
    nominal: Workload, workloads: list[Workload], targets: list[str], results: BenchmarkResults
) -> None:
    """Add `idle`, `fuse`, `track` and `detect` to `results`, from a room whose drivers wait."""
    start_time = time.time() + DAY_SECONDS
    specs = [
        spec.with_parameters(start_time=start_time) if spec.executable == "camera_driver" else spec
        # A live fusion would drop input that is faster than real time, as a backlog.
        for spec in plan_room(nominal.video_config_path, is_live=False)
    ]
    rate = nominal.rate
    timestamps = count(round_up_to_period(time.time() - DAY_SECONDS, rate), 1 / rate)
    with benchmark_probe.start_isolated_nodes(specs, nominal.directory) as nodes:
        nodes.wait_until(nodes.is_discovered, "the nodes to start")
        if "idle" in targets:
            time.sleep(WARMUP_SECONDS)
            duration = IDLE_DURATION_FRACTION * nominal.frame_count / rate
            probe = TopicProbe(nodes.client, [])
            window = MeasurementWindow.from_processes(probe, nodes.get_pids(), duration)
            nodes.check_running()
            results.idle_cores = {name: max(cores) for name, cores in window.cores.items()}
        for stage, executable in EXECUTABLES.items():
            for workload in workloads if stage in targets else ():
                measurement = _measure_node(nodes, stage, workload, timestamps)
                results.add_timing(stage, "ros", workload.scale, measurement)
            nodes.stop([executable])  # or it would process the output of the stage before it


def _measure_node(
    nodes: NodeProcesses, stage: str, workload: Workload, timestamps: Iterator[float]
) -> Measurement:
    """Publish each frame once the stage's output for the previous one has arrived."""
    clips, output_topic = _get_stage_topics(stage, workload)
    publisher = benchmark_probe.ClipPublisher(nodes.client, clips)
    probe = TopicProbe(nodes.client, [output_topic])

    def send_frame(index: int, timeout: float) -> bool:
        publisher.publish(index, timestamp := next(timestamps))
        return probe.wait_for_timestamp(timestamp, timeout)

    def send_all_frames() -> None:
        for index in range(publisher.frame_count):
            if not send_frame(index, benchmark_probe.NODE_TIMEOUT_SECONDS):
                raise InputError(f"{output_topic}: frame {index} produced no message")

    # Messages are lost until discovery is complete. A slow model needs a growing timeout.
    timeouts = count(0.25, 0.25)
    nodes.wait_until(lambda: send_frame(0, next(timeouts)), f"output on {output_topic}")
    get_cpu_time = partial(get_process_cpu_time, nodes.get_pids()[EXECUTABLES[stage]][0])
    return Benchmark(send_all_frames, publisher.frame_count).run(get_cpu_time)


def _get_stage_topics(stage: str, workload: Workload) -> tuple[dict[str, list], str]:
    """Return the stage's input by topic, and its output topic."""
    get_topic = partial(get_topic_name, workload.room)
    get_camera_topic = partial(get_topic, workload.camera_name)
    detection_topic = get_camera_topic("detections")
    if stage == "detect":
        return {get_camera_topic(COMPRESSED_IMAGE_TOPIC): workload.jpegs}, detection_topic
    if stage == "track":
        return {detection_topic: workload.detections}, get_camera_topic("tracks")
    clips = {get_topic(name, "tracks"): clip for name, clip in workload.tracks.items()}
    return clips, get_topic("occupancy")
