"""Measures `fisheye count` on one large camera, which MediaMTX serves over RTSP.

`./run python bench/stream.py EMPTY_IMAGE OCCUPIED_IMAGE BUSY_VIDEO CLIP_DIRECTORY`

The busy room is an enlarged video. The still room is an enlarged image with simulated noise, and
its arrival is a moving cutout from the occupied image of the same room. The stream runs in real
time, so a result is valid only if it has about 2 counts per second.
"""

import csv
import itertools
import math
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Literal

import av
import cv2
import cyclopts
import numpy as np
import psutil
import yaml

from fisheye_perception.config.room import ModelConfig
from fisheye_perception.detection.detector import Detector
from fisheye_perception.detection.registry import load_model
from fisheye_perception.io.sources import open_source
from fisheye_perception.types import BgrImage

SIDE = 2992
FPS = 25
KEY_FRAME_INTERVAL = 50  # frames
ENTRY_FRAME_INDEX = 5  # just after a key frame, so the next one is of no help
WALK_SPEED = 0.05  # image sides per second
NOISE_STDDEV = 2.0
WARMUP_SECONDS = 8.0
COUNT_PROGRAM = "from fisheye_perception.cli.main import main; main()"


def measure_stream(
    empty_image: Path,
    occupied_image: Path,
    busy_video: Path,
    clip_directory: Path,
    *,
    codec: Literal["h264", "hevc"] = "h264",
    scenes: tuple[Literal["still", "busy"], ...] = ("still", "busy"),
    baseline: Path | None = None,
    cameras: int = 1,
    duration: float = 30,
) -> None:
    """Print the cores that each scene takes, and the seconds until an arrival is counted.

    Parameters
    ----------
    clip_directory
        Keeps the encoded clips for later runs.
    baseline
        Another checkout of this project, which is measured first.
    cameras
        The number of simultaneous `fisheye count` processes.
    duration
        The seconds to measure each scene.
    """
    renderers = {
        "still": partial(render_room, empty_image, None, KEY_FRAME_INTERVAL),
        "arrival": partial(render_room, empty_image, occupied_image, 2 * KEY_FRAME_INTERVAL),
        "busy": partial(render_video, busy_video, KEY_FRAME_INTERVAL),
    }
    clips = {name: clip_directory / f"{name}.{codec}" for name in renderers}
    for name, path in clips.items():
        if not path.exists():
            encode_clip(renderers[name], path, codec)
    for scene, checkout in itertools.product(scenes, filter(None, [baseline, Path.cwd()])):
        with serve_camera(clips[scene]) as camera, ExitStack() as stack:
            counters = [
                stack.enter_context(run_counter(camera.url, checkout)) for _ in range(cameras)
            ]
            cores, rate = measure_load(counters, duration)
            text = f"{codec} {scene}, {checkout}: {cores:.3f} cores, {rate:.2f} counts/s"
            if scene == "still":
                latency = measure_latency(camera, counters[0], clips["arrival"])
                text += f", arrival counted after {latency:.1f} s"
            print(text, flush=True)


def render_video(path: Path, frame_count: int) -> Iterator[BgrImage]:
    """Yield the first frames of a video, enlarged."""
    for frame in itertools.islice(open_source(str(path), FPS).read_frames(), frame_count):
        yield cv2.resize(frame.decode_image(), (SIDE, SIDE), interpolation=cv2.INTER_CUBIC)


def render_room(empty: Path, occupied: Path | None, frame_count: int) -> Iterator[BgrImage]:
    """Yield noisy images of `empty`, in which the clearest person of `occupied` starts to walk."""
    background = next(render_video(empty, 1))
    rng = np.random.default_rng(0)
    noise = (NOISE_STDDEV * rng.standard_normal((2 * SIDE, SIDE, 1), np.float32)).round()
    noise = noise.astype(np.int8).repeat(3, 2)
    if occupied:
        source = next(render_video(occupied, 1))
        [(_, boxes)] = Detector[None](load_model(ModelConfig())).update(0, source, None)
        x, y, width, height, degrees = boxes.xywha[0]
        mask = np.zeros((SIDE, SIDE), np.uint8)
        cv2.ellipse(mask, ((x, y), (1.2 * width, 1.2 * height), degrees), (1,), cv2.FILLED)
        rows, columns = mask.nonzero()
    for index in range(frame_count):
        image = background.copy()
        if occupied and index >= ENTRY_FRAME_INDEX:
            shift = round(math.copysign(WALK_SPEED * SIDE * index / FPS, SIDE / 2 - x))
            image[rows, columns + shift] = source[rows, columns]
        yield cv2.add(image, noise[rng.integers(SIDE) :][:SIDE], dtype=cv2.CV_8U)


def encode_clip(render: Callable[[], Iterator[BgrImage]], path: Path, codec: str) -> None:
    """Encode as a surveillance camera does: with a variable bit rate, and without B-frames."""
    options = {"preset": "superfast", "tune": "zerolatency", "crf": "26"}
    if codec == "hevc":
        options |= {"preset": "ultrafast", "x265-params": "log-level=none:pools=1:open-gop=0"}
    encoder = av.CodecContext.create(codec, "w")
    encoder.width = encoder.height = SIDE
    encoder.pix_fmt = "yuv420p"
    encoder.framerate = FPS
    encoder.time_base = Fraction(1, FPS)
    encoder.thread_count = 1
    encoder.options = options | {"g": str(KEY_FRAME_INTERVAL)}
    frames = (av.VideoFrame.from_ndarray(image, "bgr24") for image in render())
    data = b"".join(bytes(packet) for frame in frames for packet in encoder.encode(frame))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)


class Camera(threading.Thread):
    """Publishes `clip` in a loop. `start_times` has the steady time of each clip's first start."""

    def __init__(self, url: str, clip: Path) -> None:
        super().__init__(daemon=True)
        self.url = url
        self.clip = clip
        self.start_times: dict[Path, float] = {}
        self.stopped = threading.Event()

    def run(self) -> None:
        """Publish until `stopped` is set."""
        with av.open(self.url, "w", "rtsp", {"rtsp_transport": "tcp"}) as output:
            with av.open(self.clip) as container:
                stream = output.add_stream_from_template(container.streams.video[0])
            start_time = time.monotonic()
            for index, packet in enumerate(self._read_packets()):
                if self.stopped.wait(start_time + index / FPS - time.monotonic()):
                    return
                packet.stream = stream
                packet.time_base = Fraction(1, FPS)
                packet.pts = packet.dts = index
                output.mux(packet)

    def _read_packets(self) -> Iterator[av.Packet]:
        while True:
            self.start_times.setdefault(clip := self.clip, time.monotonic() + 1 / FPS)
            with av.open(clip, options={"probesize": "32"}) as container:
                yield from (packet for packet in container.demux() if packet.size)


@contextmanager
def serve_camera(clip: Path) -> Iterator[Camera]:
    """Run MediaMTX on loopback, and publish `clip` to it."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
    settings = {"rtspAddress": address, "rtspTransports": ["tcp"], "paths": {"main": {}}}
    settings |= dict.fromkeys(["rtmp", "hls", "webrtc", "srt"], False) | {"writeQueueSize": 8192}
    camera = Camera(f"rtsp://{address}/main", clip)
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "mediamtx.yml").write_text(yaml.safe_dump(settings))
        with psutil.Popen(["mediamtx"], cwd=directory, stdout=subprocess.PIPE, text=True) as server:
            try:
                next(line for line in server.stdout if "[RTSP]" in line)
                camera.start()
                next(line for line in server.stdout if "is publishing" in line)
                yield camera
            finally:
                camera.stopped.set()
                if camera.is_alive():
                    camera.join()
                server.kill()


class Counter(threading.Thread):
    """Collects the counts of a `fisheye count` process, each with the steady time of arrival."""

    def __init__(self, process: psutil.Popen) -> None:
        super().__init__(daemon=True)
        self.process = process
        self.counts: list[tuple[float, int]] = []

    def run(self) -> None:
        """Read until the process ends."""
        for row in csv.DictReader(self.process.stdout):
            if row["count"]:
                self.counts.append((time.monotonic(), int(row["count"])))


@contextmanager
def run_counter(url: str, checkout: Path) -> Iterator[Counter]:
    """Run `fisheye count` from `checkout`."""
    room = {"cameras": {"camera": {"source": url, "frozen_after": 0}}}  # a loop repeats exactly
    with tempfile.TemporaryDirectory() as directory:
        (path := Path(directory, "room.yaml")).write_text(yaml.safe_dump(room))
        command = [sys.executable, "-u", "-c", COUNT_PROGRAM, "count", path]
        counter = Counter(psutil.Popen(command, cwd=checkout, stdout=subprocess.PIPE, text=True))
        counter.start()
        try:
            yield counter
        finally:
            counter.process.kill()
            counter.process.wait()


def measure_load(counters: list[Counter], duration: float) -> tuple[float, float]:
    """Return the total cores, and the counts per second of the slowest counter."""
    while not all(counter.counts for counter in counters):
        if not all(counter.is_alive() for counter in counters):
            raise SystemExit("`fisheye count` has failed")
        time.sleep(0.1)

    def read_totals() -> np.ndarray:
        return np.array([(sum(c.process.cpu_times()[:2]), len(c.counts)) for c in counters])

    time.sleep(WARMUP_SECONDS)
    start_totals = read_totals()
    time.sleep(duration)
    cores, rates = (read_totals() - start_totals).T / duration
    return cores.sum(), rates.min()


def measure_latency(camera: Camera, counter: Counter, clip: Path) -> float:
    """Play `clip`, and return the seconds from the person's entry until the count rises."""
    previous_count = counter.counts[-1][1]
    camera.clip = clip
    time.sleep(4 * KEY_FRAME_INTERVAL / FPS)
    entry_time = camera.start_times[clip] + ENTRY_FRAME_INDEX / FPS
    rise_times = (t for t, count in counter.counts if t > entry_time and count > previous_count)
    return next(rise_times, math.inf) - entry_time


if __name__ == "__main__":
    cyclopts.run(measure_stream)
