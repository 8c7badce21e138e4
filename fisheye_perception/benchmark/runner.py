"""One run of `fisheye bench`: which measurements are made, and in what order."""

import platform
from collections.abc import Callable, Collection, Iterator
from functools import partial
from pathlib import Path

from fisheye_perception.benchmark import stages, timer
from fisheye_perception.benchmark.results import STAGES, BenchmarkResults
from fisheye_perception.benchmark.workload import Workload
from fisheye_perception.config.room import RoomConfig
from fisheye_perception.errors import make_missing_ros_error
from fisheye_perception.io.image_codec import read_jpeg_size
from fisheye_perception.runtime import get_cpu_count
from fisheye_perception.simulation.synthetic_tracks import compute_mean_box_count

BOX_STAGES = {"track", "fuse", "count"}  # the others process images
MIN_STARTUP_ROUND_COUNT = 3

type Step = Callable[[], None]


class BenchmarkRunner:
    """Fills `results` as the steps from `plan_steps` are called."""

    def __init__(
        self,
        room: RoomConfig,
        directory: Path,
        targets: Collection[str],
        scales: Collection[int],
        duration: float,
        round_count: int,
    ) -> None:
        self._room = room
        self._targets = targets
        self._rounds = round_count
        self._workloads = [Workload(room, directory / f"{s}x", duration, s) for s in scales]
        self._nominal_workload = Workload(room, directory / "nominal", duration)
        machine = {"processor": platform.machine(), "python": platform.python_version()}
        self.results = BenchmarkResults(
            {**machine, "cores": get_cpu_count()},
            {"name": room.name, "cameras": len(room.cameras), "rate": room.rate},
        )

    def plan_steps(self, interfaces: Collection[str]) -> list[Step]:
        """Return steps of some seconds each, and record what is skipped in `results`."""
        steps: list[Step] = []
        for interface in ("library", "command"):
            if interface in interfaces:
                stage_names = self._select_targets(STAGES, interface)
                steps += [partial(self._measure_stage, stage, interface) for stage in stage_names]
        if "command" in interfaces and self._select_targets(["start"], "command"):
            steps.append(self._measure_startup)
        if "ros" in interfaces:
            steps += self._plan_ros_steps()
        return [*steps, self._record_sizes]

    def _select_targets(self, candidates: Collection[str], interface: str) -> list[str]:
        selected = []
        for target in filter(self._targets.__contains__, candidates):
            if reason := _get_skip_reason(self._room, target, interface):
                self.results.skipped[f"{target} through {interface}"] = reason
            else:
                selected.append(target)
        return selected

    def _plan_ros_steps(self) -> Iterator[Step]:
        try:
            from fisheye_perception.benchmark import topics
        except ImportError as error:
            self.results.skipped["ros"] = str(make_missing_ros_error("--through ros", error))
            return
        targets = self._select_targets([*STAGES, "idle"], "ros")
        if {*targets} - {"read", "chain"}:
            workloads = self._nominal_workload, self._workloads
            yield partial(topics.measure_single_nodes, *workloads, targets, self.results)
        for workload in self._workloads if {*targets} & {"read", "chain"} else ():
            yield partial(topics.measure_live_room, workload, targets, self._rounds, self.results)

    def _measure_stage(self, stage: str, interface: str) -> None:
        is_library = interface == "library"
        create = stages.create_library_benchmark if is_library else stages.create_command_benchmark
        benchmarks = {workload.scale: create(stage, workload) for workload in self._workloads}
        for scale, measurement in timer.run_benchmarks(benchmarks, self._rounds).items():
            self.results.add_timing(stage, interface, scale, measurement)

    def _measure_startup(self) -> None:
        benchmarks = {
            command: timer.Benchmark(partial(stages.run_command, *command.split()), 1)
            for command in ("--help", "count --help")
        }
        for stage in ("detect", "track", "fuse"):
            if not _get_skip_reason(self._room, stage, "command"):
                benchmark = stages.create_command_benchmark(stage, self._nominal_workload, 1)
                benchmarks[f"{stage}, one frame"] = benchmark
        round_count = max(self._rounds, MIN_STARTUP_ROUND_COUNT)
        for name, measurement in timer.run_benchmarks(benchmarks, round_count).items():
            self.results.start[name] = {"ms": measurement.wall_ms, "cpu_ms": measurement.cpu_ms}

    def _record_sizes(self) -> None:
        timed_stages = {timing.stage for timing in self.results.timings}
        for workload in self._workloads:
            size = {"scale": workload.scale}
            if timed_stages - BOX_STAGES:
                size["width"], size["height"] = read_jpeg_size(workload.jpegs[0])
            if timed_stages & BOX_STAGES:
                size["people"] = workload.person_count
                size["boxes"] = compute_mean_box_count(workload.frame_sets)
            self.results.sizes.append(size)


def _get_skip_reason(room: RoomConfig, target: str, interface: str) -> str:
    if (target, interface) == ("read", "command"):
        return "it is part of detect and chain"
    if target == "count" and interface != "library":
        return "it is part of fuse"
    needs_images = target not in BOX_STAGES or interface == "ros"
    if needs_images and any(camera.topic for camera in room.cameras.values()):
        return "a camera has a `topic`, and images are read only from a `source`"
    if needs_images and any(camera.detections for camera in room.cameras.values()):
        return "a camera has `detections`, and so no images"
    if target in ("fuse", "count") and room.fusion.appearance_features:
        return "the simulated crowd lacks the appearance features that `fusion.features` needs"
    if (target, interface) == ("detect", "ros") and (room.aggregation or room.repp_delay):
        return "`aggregation` or `repp_delay` delays the detector's output"
    return ""
