"""Demo data, command runners and polling that tests of every tier share."""

import csv
import io
import logging
import subprocess
import sys
import time
from contextlib import redirect_stderr, redirect_stdout
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import yaml

from fisheye_perception.cli.main import run_command
from fisheye_perception.datasets.box_file import read_box_file, write_box_file
from fisheye_perception.detection.detector import Detector
from fisheye_perception.geometry.assignment import solve_assignment
from fisheye_perception.geometry.boxes import compute_iou
from fisheye_perception.io.image_codec import encode_jpeg
from fisheye_perception.io.video import VideoFile, open_video_writer
from fisheye_perception.types import Boxes

ROOT_DIRECTORY = Path(__file__).resolve().parents[2]
DEMO_DIRECTORY = ROOT_DIRECTORY / "demo"
SHARED_DIRECTORY = ROOT_DIRECTORY.parent / "shared"
DEMO_FPS = 4
DEMO_DURATION_SECONDS = 60

needs_real_data = pytest.mark.skipif(
    not (SHARED_DIRECTORY / "data").is_dir(),
    reason="../shared/data is absent: its real images and labels may not be redistributed",
)


def run_cli(*arguments, fails=False):
    """Run `fisheye` in this process, and return its output or its one-line error."""
    stdout = io.TextIOWrapper(io.BytesIO(), encoding="utf-8")
    stderr = io.StringIO()
    handler = logging.StreamHandler(stderr)
    handler.setFormatter(logging.Formatter("warning: %(message)s"))
    logging.root.addHandler(handler)
    exit_code = 0
    try:
        with redirect_stdout(stdout), redirect_stderr(stderr):
            run_command([str(argument) for argument in arguments])
    except SystemExit as error:
        exit_code = error.code
    finally:
        logging.root.removeHandler(handler)
    if isinstance(exit_code, str):
        print(exit_code, file=stderr)
    stdout.seek(0)
    return _select_output(exit_code, stdout.read(), stderr.getvalue(), fails)


def run_cli_process(*arguments, fails=False):
    """Run `fisheye` as a process, and return its output or its one-line error."""
    command = [sys.executable, ROOT_DIRECTORY / "scripts/fisheye", *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True, timeout=300)
    return _select_output(process.returncode, process.stdout, process.stderr, fails)


def _select_output(exit_code, stdout, stderr, fails):
    assert bool(exit_code) == fails, stderr
    if fails:
        assert stderr.count("\n") == 1, stderr
    return stderr if fails else stdout


def wait_until(condition, timeout=20, description=""):
    """Poll `condition`, and return its first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {timeout} s for {description or condition}"
        time.sleep(0.02)
    return value


def detect_people(model, image, min_score=None, mask=None):
    [(_, boxes)] = Detector(model, min_score, mask).update(0, image, None)
    return boxes


def save_random_rapid(path, aggregating=False):
    torch = pytest.importorskip("torch", reason="RAPiD needs the `torch` extra")
    from fisheye_perception.detection.models.rapid import Rapid

    torch.manual_seed(0)
    network = Rapid(aggregating=aggregating).train()
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1  # or the activations vanish, and every image gives the same boxes
    with torch.no_grad():
        network(torch.rand(4, 3, 96, 96))
    torch.save({"model": network.state_dict(), "iter": 4000}, path)
    return path


def save_frames(directory, camera, count, start=0, step=1):
    """Write demo images into `directory`, and return the path of their labels beside it."""
    directory.mkdir(parents=True)
    labels = read_demo_labels(camera)[start::step][:count]
    for frame, image in zip(labels, read_demo_images(camera, count, start, step), strict=True):
        (directory / frame.file_name).write_bytes(encode_jpeg(image))
    write_box_file(directory.with_suffix(".json"), labels)
    return directory.with_suffix(".json")


def read_demo_images(camera, count, start=0, step=1):
    frames = VideoFile(DEMO_DIRECTORY / f"{camera}.mp4").read_frames()
    return [frame.decode_image() for frame in islice(frames, start, start + count * step, step)]


def read_demo_labels(camera):
    return read_box_file(DEMO_DIRECTORY / "truth" / f"{camera}.json")


def read_demo_config():
    """Return the demo's raw config, with absolute sources and without its history."""
    raw_config = yaml.safe_load((DEMO_DIRECTORY / "room.yaml").read_text())
    del raw_config["history"]
    for camera in raw_config["cameras"].values():
        camera["source"] = str(DEMO_DIRECTORY / camera["source"])
    return raw_config


def make_still_camera_config(directory, camera="camera_1"):
    """Return the raw config of a demo camera that repeats its first image."""
    path = directory / f"{camera}.jpg"
    path.write_bytes(encode_jpeg(read_demo_images(camera, 1)[0]))
    return read_demo_config()["cameras"][camera] | {"source": str(path)}


def get_true_count(timestamp):
    rows = parse_csv((DEMO_DIRECTORY / "truth/counts.csv").read_text())
    return int(rows[round(timestamp * DEMO_FPS) % len(rows)]["count"])


def parse_csv(text):
    return list(csv.DictReader(text.splitlines()))


def save_room(directory, raw_config, name="room"):
    path = directory / f"{name}.yaml"
    path.write_text(yaml.safe_dump(raw_config))
    return path


def save_video(path, images, fps):
    with open_video_writer(path, fps) as write_image:
        for image in images:
            write_image(image)
    return path


def make_boxes(xywha, score=0.8, size=(1024, 1024)):
    return Boxes.from_arrays(np.array(xywha, float), np.full(len(xywha), score), size)


def make_random_xywha(rng, count, extent=200):
    return rng.uniform([0, 0, 5, 5, -360], [extent, extent, 120, 120, 360], (count, 5))


def compute_recall(expected, actual):
    """Return the fraction of the `expected` boxes that have a one-to-one match at IoU 0.5."""
    return len(solve_assignment(compute_iou(expected, actual) - 0.5)[0]) / len(expected)
