"""Times detectors from JPEG bytes to boxes: `./run python bench/detector.py --help`.

The peers are RAPiD and, with `--yolo`, an Ultralytics model. Their weights may be random, which
does not change the time of the convolutions.
"""

import tempfile
from dataclasses import replace
from functools import partial
from itertools import islice, product
from pathlib import Path

import cyclopts
import numpy as np
from comparison import DEFAULT_SCALES, print_comparison

from fisheye_perception.benchmark import stages
from fisheye_perception.benchmark.timer import Benchmark
from fisheye_perception.benchmark.workload import encode_scaled_jpeg, find_demo_config
from fisheye_perception.cli.model_options import DEFAULT_MODEL_OPTIONS, ModelArguments
from fisheye_perception.config.loader import parse_room_config
from fisheye_perception.config.room import Device, RoomConfig
from fisheye_perception.detection.change_detector import REFRESH_SECONDS
from fisheye_perception.detection.onnx_engine import import_onnxruntime
from fisheye_perception.detection.registry import load_model
from fisheye_perception.io.frame import sample_frames
from fisheye_perception.io.sources import open_source
from fisheye_perception.runtime import get_cpu_count
from fisheye_perception.timing import DEFAULT_RATE

FULL_FRAME_FPS = 1 / (2 * REFRESH_SECONDS)  # at this rate, the change detector skips nothing

app = cyclopts.App(help=__doc__)


@app.default
def compare_sources(
    *sources: str,
    scale: tuple[int, ...] = DEFAULT_SCALES,
    frames: int | None = None,
    rounds: int = 3,
    device: Device = "cpu",
    rate: float | None = None,
    yolo: Path | None = None,
) -> None:
    """Time the default model on full frames, and as video with static regions skipped.

    Parameters
    ----------
    sources
        Videos or image directories. By default, the simulated demo's first camera.
    scale
        Multiply the pixels. The peers' times exclude decoding and resizing, so are constant.
    frames
        The maximum number of frames from each source.
    rate
        Sample the sources at this many frames per second. By default, every frame is used.
    yolo
        An exported Ultralytics model to time too. In another environment, make it with
        `yolo export model=yolo26n-obb.yaml format=onnx imgsz=1024`.
    """
    room = make_room_config(device=device)
    create_benchmark = partial(stages.create_detection_benchmark, room, load_model(room))
    benchmarks = create_peer_benchmarks()
    if yolo:
        benchmarks[f"{yolo.name} in ONNX Runtime, network only"] = create_onnx_benchmark(yolo)
    with tempfile.TemporaryDirectory() as directory:
        for address, factor in product(sources or list_demo_videos()[:1], scale):
            source = open_source(address, DEFAULT_RATE)
            name = f"{Path(address).name} at {factor}x"
            fps = min(rate or source.fps, source.fps)
            source_frames = sample_frames(source.read_frames(), fps)
            jpegs = [encode_scaled_jpeg(frame, factor) for frame in islice(source_frames, frames)]
            benchmarks[f"{name}: library, full frames"] = create_benchmark([jpegs], FULL_FRAME_FPS)
            benchmarks[f"{name}: library, as video"] = create_benchmark([jpegs], fps)
            benchmarks[f"{name}: command, full frames"] = stages.create_detect_command_benchmark(
                room, jpegs, FULL_FRAME_FPS, Path(directory, str(len(benchmarks)))
            )
        print_comparison(benchmarks, rounds)


@app.command(name="models")
def compare_models(image: Path, *, rounds: int = 5) -> None:
    """Time a RAPiD checkpoint, its ONNX export and `accurate` on one image."""
    from fisheye_perception.detection.models.rapid import Rapid, save_rapid

    benchmarks = create_peer_benchmarks()
    with tempfile.TemporaryDirectory() as directory:
        checkpoint_path, onnx_path = Path(directory, "rapid.ckpt"), Path(directory, "rapid.onnx")
        save_rapid(Rapid(), checkpoint_path)
        stages.run_command("export", checkpoint_path, "-o", onnx_path)
        for model in (checkpoint_path, onnx_path, "accurate"):
            room = make_room_config(model=str(model), device="cpu", min_score=0.9)
            benchmarks[f"--model {Path(model).name}"] = stages.create_detection_benchmark(
                room, load_model(room), [[image.read_bytes()]], DEFAULT_RATE
            )
    print_comparison(benchmarks, rounds)


@app.command(name="cameras")
def compare_camera_counts(
    *camera_counts: int,
    model_options: ModelArguments = DEFAULT_MODEL_OPTIONS,
    frames: int = 20,
    rounds: int = 3,
    full_frames: bool = False,
) -> None:
    """Time several cameras in one process: sequentially, and batched if the model can batch.

    Each camera plays a different part of the simulated demo.
    """
    camera_counts = camera_counts or (1, 3, 16)
    room = make_room_config().model_copy(update=dict(model_options.to_config()))
    model = load_model(room)
    models = {"sequential": replace(model, supports_batching=False)}
    if model.supports_batching:
        models["batched"] = model
    clips = read_demo_clips(max(camera_counts), frames)
    fps = FULL_FRAME_FPS if full_frames else DEFAULT_RATE
    benchmarks = {
        f"{count} {mode}": stages.create_detection_benchmark(room, models[mode], clips[:count], fps)
        for count, mode in product(camera_counts, models)
    }
    print_comparison(benchmarks, rounds)


def make_room_config(**model_options: object) -> RoomConfig:
    """Return a room with one uncalibrated camera, whose image may stay constant."""
    camera = {"source": "unused.mp4", "frozen_after": 86400}
    return parse_room_config({"cameras": {"camera": camera}, **model_options}, Path())


def create_peer_benchmarks() -> dict[str, Benchmark]:
    """Return RAPiD's network alone, at 1024 pixels, with PyTorch's default settings."""
    import torch

    from fisheye_perception.detection.models.rapid import Rapid

    job = partial(torch.inference_mode()(Rapid().eval()), torch.rand(1, 3, 1024, 1024))
    return {"RAPiD in plain PyTorch, network only": Benchmark(job, 1)}


def create_onnx_benchmark(path: Path) -> Benchmark:
    """Return a network with one float input of a fixed shape, alone, on all usable cores."""
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = get_cpu_count()
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    [tensor] = session.get_inputs()
    inputs = {tensor.name: np.random.default_rng(0).random(tensor.shape, np.float32)}
    job = partial(session.run, None, inputs)
    return Benchmark(job, 1, setup=job)  # the setup warms the processor's caches


def list_demo_videos() -> list[str]:
    """Return the paths of the demo's videos."""
    return sorted(map(str, find_demo_config().parent.glob("*.mp4")))


def read_demo_clips(clip_count: int, frame_count: int) -> list[list[bytes]]:
    """Return JPEG clips that cycle through the demo's videos, each from a later start."""
    videos = []
    for path in list_demo_videos()[:clip_count]:
        frames = sample_frames(open_source(path, DEFAULT_RATE).read_frames(), DEFAULT_RATE)
        videos.append([frame.encode_jpeg()[0] for frame in frames])
    max_start = len(videos[0]) - frame_count
    return [
        videos[index % len(videos)][index * max_start // clip_count :][:frame_count]
        for index in range(clip_count)
    ]


if __name__ == "__main__":
    app()
