"""Benchmarks of each stage, as a class in this process and as a `fisheye` command."""

import subprocess
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import dropwhile, islice, takewhile
from pathlib import Path

from fisheye_perception.benchmark.timer import Benchmark
from fisheye_perception.benchmark.workload import Workload
from fisheye_perception.config.room import ModelConfig, RoomConfig
from fisheye_perception.datasets.box_file import BoxFrame, write_box_file
from fisheye_perception.detection.backends.base import LoadedModel
from fisheye_perception.detection.registry import load_model
from fisheye_perception.errors import InputError
from fisheye_perception.io.frame import Frame
from fisheye_perception.occupancy.counter import OccupancyCounter
from fisheye_perception.pipeline.detection_stage import DetectionStage, update_detection_stages
from fisheye_perception.pipeline.fusion_stage import FusionStage
from fisheye_perception.pipeline.pipeline import Pipeline
from fisheye_perception.timing import get_period_index
from fisheye_perception.tracking.tracker import OnlineTracker, Tracker
from fisheye_perception.types import Boxes, SynchronizedFrameSet

WARMUP_PERIOD_COUNT = 3  # that the pipeline processes before it is timed


def create_detection_benchmark(
    room: RoomConfig, model: LoadedModel, clips: Sequence[Sequence[bytes]], fps: float
) -> Benchmark:
    """From JPEG bytes to boxes. Each clip has a stage of its own, as the room's first camera."""
    room = room.model_copy(update={"rate": fps})
    stages = [DetectionStage(room, next(iter(room.cameras)), model) for _ in clips]

    def detect_frames(frame_count: int) -> None:
        for stage in stages:
            stage.reset()
        for index in range(frame_count):
            frames = [Frame(index / fps, f"{index}.jpg", partial(bytes, c[index])) for c in clips]
            update_detection_stages(list(zip(stages, frames, strict=True)), index / fps)
            if faults := [fault for stage in stages for fault in stage.get_faults(index / fps)]:
                raise InputError(f"detection cannot be timed: {faults[0]}")
        for stage in stages:
            stage.flush()

    detect_frames(1)  # a model's first run is slow
    return Benchmark(partial(detect_frames, len(clips[0])), sum(map(len, clips)))


def create_tracker_benchmark(
    create_tracker: Callable[[], OnlineTracker], clips: Sequence[Sequence[Boxes]], fps: float
) -> Benchmark:
    """Each clip has a new tracker."""

    def track_clips() -> None:
        for clip in clips:
            tracker = create_tracker()
            for index, boxes in enumerate(clip):
                tracker.update(index / fps, boxes)

    return Benchmark(track_clips, sum(map(len, clips)))


def create_fusion_benchmark(room: RoomConfig, frame_sets: list[SynchronizedFrameSet]) -> Benchmark:
    """From synchronized tracks to the count, in a new `FusionStage`."""
    return Benchmark(lambda: list(map(FusionStage(room).fuse, frame_sets)), len(frame_sets))


def create_pipeline_benchmark(workload: Workload, first_period: int) -> Benchmark:
    """From the sources to the count, starting at the index `first_period` with a warm model."""
    get_period = partial(get_period_index, rate=workload.rate)
    periods: Iterator[int] = iter(())

    def run_until(last_period: int) -> None:
        deque(takewhile(lambda period: period < last_period, periods), 0)

    def warm_up() -> None:
        nonlocal periods
        start_period = first_period - WARMUP_PERIOD_COUNT
        batches = workload.read_looped_batches(workload.sources)
        batches = dropwhile(lambda batch: get_period(batch[0][1].timestamp) < start_period, batches)
        results = Pipeline(workload.video_room).run(batches)
        periods = (get_period(result.occupancy.timestamp) for result in results)
        run_until(first_period - 1)

    last_period = first_period + workload.frame_count - 1
    return Benchmark(partial(run_until, last_period), workload.frame_count, warm_up)


def create_library_benchmark(stage: str, workload: Workload) -> Benchmark:
    """Return the benchmark of one of `STAGES` in this process."""
    room = workload.room

    def decode_frames() -> None:
        batches = workload.read_looped_batches([workload.camera_name])
        for [(_, frame)] in islice(batches, workload.frame_count):
            assert isinstance(frame, Frame)
            frame.decode_image()

    def count_people() -> None:
        counter = OccupancyCounter(room)
        for result in results:
            counter.update(result.occupancy.timestamp, result.fusion)

    match stage:
        case "read":
            # The setup generates the recordings, which must not be timed.
            return Benchmark(decode_frames, workload.frame_count, lambda: workload.loop_period)
        case "detect":
            return create_detection_benchmark(room, load_model(room), [workload.jpegs], room.rate)
        case "track":
            return create_tracker_benchmark(Tracker, [workload.detections], room.rate)
        case "fuse":
            return create_fusion_benchmark(room, workload.frame_sets)
        case "count":
            results = list(map(FusionStage(room).fuse, workload.frame_sets))
            return Benchmark(count_people, len(results))
    return create_pipeline_benchmark(workload, WARMUP_PERIOD_COUNT)


def run_command(*arguments: object) -> None:
    """Run this installation's `fisheye`, whatever the PATH and the working directory hold."""
    command = [sys.executable, "-P", "-m", "fisheye_perception.cli", *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True)
    if process.returncode:
        raise InputError(f"`fisheye {arguments[0]}` failed: {process.stderr.strip()}")


def create_detect_command_benchmark(
    config: ModelConfig, jpegs: Sequence[bytes], fps: float, directory: Path
) -> Benchmark:
    """`fisheye detect`, on images that are written to the new `directory`."""
    directory.mkdir()
    for index, jpeg in enumerate(jpegs):
        (directory / f"{index}.jpg").write_bytes(jpeg)
    values = {name.replace("_", "-"): getattr(config, name) for name in ModelConfig.model_fields}
    options = [f"--{name}={value}" for name, value in values.items() if value]
    options += [f"--fps={fps}", f"--output={directory}.json"]
    return Benchmark(partial(run_command, "detect", directory, *options), len(jpegs))


def create_command_benchmark(
    stage: str, workload: Workload, max_frame_count: int | None = None
) -> Benchmark:
    """Return the benchmark of detect, track, fuse or chain, with start-up and file I/O."""
    prefix = workload.directory / f"{stage}_{max_frame_count or 'all'}"
    if stage == "detect":
        jpegs = workload.jpegs[:max_frame_count]
        return create_detect_command_benchmark(workload.room, jpegs, workload.rate, prefix)
    if stage == "chain":  # the command does not loop a recording
        frame_count = min(workload.frame_count, round(workload.loop_period * workload.rate))
        options = [workload.video_config_path, "--seconds", frame_count / workload.rate]
        return Benchmark(partial(run_command, "count", *options), frame_count)
    clips = {workload.camera_name: workload.detections} if stage == "track" else workload.tracks
    arguments: list[object] = [stage] if stage == "track" else [stage, workload.config_path]
    for name, clip in clips.items():
        frames = [BoxFrame(i, f"{i}.jpg", boxes) for i, boxes in enumerate(clip[:max_frame_count])]
        write_box_file(path := Path(f"{prefix}_{name}.json"), frames)
        arguments.append(path if stage == "track" else f"{name}={path}")
    arguments += ["--fps", workload.rate, "-o", f"{prefix}.json" if stage == "track" else prefix]
    return Benchmark(partial(run_command, *arguments), len(frames))
