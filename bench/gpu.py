"""Times the GPU backend from decoded images to boxes: `./run python bench/gpu.py --help`."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import count
from statistics import median

import cv2
import cyclopts
import torch
from detector import make_room_config, read_demo_clips

from fisheye_perception.benchmark.timer import Benchmark, run_benchmarks
from fisheye_perception.config.room import Device
from fisheye_perception.detection.backends import compact_gpu
from fisheye_perception.detection.backends.base import LoadedModel
from fisheye_perception.detection.backends.compact import CompactBackend
from fisheye_perception.detection.models.compact import load_onnx
from fisheye_perception.detection.models.rapid import fuse_batch_norms
from fisheye_perception.detection.registry import COMPACT_FLOAT_PATH, map_cameras
from fisheye_perception.detection.scoring import ScoreCalibration
from fisheye_perception.detection.torch_engine import TorchEngine, select_device
from fisheye_perception.io.frame import Frame
from fisheye_perception.io.image_codec import decode_image
from fisheye_perception.pipeline.detection_stage import DetectionStage
from fisheye_perception.runtime import configure_process

app = cyclopts.App(help=__doc__)


class CameraGroup:
    """The cameras of one process. Each repeats its clip, and keeps its state between rounds."""

    def __init__(
        self, clips: list[list[bytes]], device_name: Device, dewarps_on_device: bool = True
    ) -> None:
        configure_process()
        cv2.setNumThreads(1)
        torch.set_num_threads(1)
        device = select_device(device_name)
        network = fuse_batch_norms(load_onnx(COMPACT_FLOAT_PATH))
        if dewarps_on_device:
            engines = compact_gpu.create_candidate_engines(network, device)
            create_backend = partial(compact_gpu.GpuCompactBackend, engines)
        else:
            create_backend = partial(CompactBackend, TorchEngine(network, device), True)
        self._model = LoadedModel(create_backend, ScoreCalibration.load(), len(clips) > 1)
        room = make_room_config()
        self._stages = [DetectionStage(room, "camera", self._model) for _ in clips]
        self._clips = [list(map(decode_image, clip)) for clip in clips]
        self._timestamps = count(0, 1 / room.rate)

    def run_round(self) -> float:
        """Play the clips, and return the median CPU ms per frame outside the engine's thread."""
        cpu_times = []
        for images, timestamp in zip(zip(*self._clips), self._timestamps):  # noqa: B905
            frames = [Frame(timestamp, "image", image.view) for image in images]
            jobs = zip(self._stages, frames, strict=True)
            cpu_times += map_cameras(self._model, lambda job: time_update(*job), jobs)
        return median(cpu_times)


def time_update(stage: DetectionStage, frame: Frame) -> float:
    """Return the CPU ms that the calling thread spends on `frame`."""
    start_time = time.thread_time()
    if not stage.update(frame, frame.timestamp):
        raise RuntimeError(f"the frame was dropped: {stage.get_faults(frame.timestamp)}")
    return 1000 * (time.thread_time() - start_time)


@app.default
def compare_process_counts(
    *process_counts: int,
    cameras: int = 16,
    frames: int = 10,
    rounds: int = 3,
    device: Device = "cuda",
) -> None:
    """Time simulated cameras that are divided among processes, as among detector nodes."""
    clips = read_demo_clips(cameras, frames)
    benchmarks = {}
    with ExitStack() as stack:
        for process_count in process_counts or (1, 4, 16):
            # CUDA is not initialized in this process, so it can fork.
            create_pool = partial(ProcessPoolExecutor, 1, multiprocessing.get_context("fork"))
            pools = [
                stack.enter_context(create_pool(_start_worker, (clips[i::process_count], device)))
                for i in range(process_count)
            ]
            run_workers(pools)  # the first run of each batch size is slow
            name = f"{cameras} cameras in {process_count} processes"
            benchmarks[name] = Benchmark(partial(run_workers, pools), cameras * frames)
        for name, result in run_benchmarks(benchmarks, rounds).items():
            print(f"{name:48}{1000 / result.wall_ms:9.1f} frames a second")


@app.command(name="host")
def compare_host_times(*, frames: int = 10, rounds: int = 3, device: Device = "cpu") -> None:
    """Print the CPU time per frame that is left to the host. It needs no GPU."""
    clips = read_demo_clips(1, frames)
    groups = {"host": CameraGroup(clips, device, False), "device": CameraGroup(clips, device)}
    results = [[group.run_round() for group in groups.values()] for _ in range(rounds)]
    for name, *cpu_times in zip(groups, *results, strict=True):
        print(f"{f'dewarping on the {name}':48}{median(cpu_times):9.2f} ms CPU")


def run_workers(pools: list[ProcessPoolExecutor]) -> None:
    """Run one round in every worker, concurrently."""
    for future in [pool.submit(_run_worker_round) for pool in pools]:
        future.result()


def _start_worker(clips: list[list[bytes]], device: Device) -> None:
    global worker_group
    worker_group = CameraGroup(clips, device)


def _run_worker_round() -> float:
    return worker_group.run_round()


if __name__ == "__main__":
    app()
