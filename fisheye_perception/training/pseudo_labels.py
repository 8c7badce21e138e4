"""Pseudo-labels for a site's video, from the accurate model and tubelet linking."""

import math
from dataclasses import replace
from itertools import islice
from pathlib import Path

from fisheye_perception.config.room import Device, ModelConfig
from fisheye_perception.datasets.box_file import BoxFrame, read_box_file, write_box_file
from fisheye_perception.detection.detector import Detector
from fisheye_perception.detection.registry import load_model
from fisheye_perception.detection.repp import MIN_INPUT_SCORE, Repp
from fisheye_perception.detection.scoring import GATE_OPEN_SCORE
from fisheye_perception.errors import InputError
from fisheye_perception.files import write_atomically
from fisheye_perception.io.frame import Frame, skip_unreadable
from fisheye_perception.io.sources import Source
from fisheye_perception.progress import show_progress
from fisheye_perception.types import Boxes

BURST_FRAME_COUNT = 8
BURST_FPS = 2.0  # high enough to link boxes

type EncodedFrame = tuple[Frame, bytes]  # the frame without its pixels, and its JPEG


def select_training_frames(source: Source, frame_count: int) -> list[EncodedFrame]:
    """Return up to `frame_count` frames, in bursts at even intervals over the recording."""
    total_count = source.frame_count or frame_count
    stride = max(min(round(source.fps / BURST_FPS), total_count // frame_count), 1)
    burst = range(0, BURST_FRAME_COUNT * stride, stride)
    period = max(total_count // math.ceil(frame_count / BURST_FRAME_COUNT), burst.stop)
    frames = (frame for index, frame in enumerate(source.read_frames()) if index % period in burst)
    encoded_frames = []
    for frame in islice(frames, frame_count):
        with skip_unreadable(frame):
            encoded_frames.append((replace(frame, load=bytes), frame.encode_jpeg()[0]))
    return encoded_frames


def generate_pseudo_labels(
    frames: list[EncodedFrame], cache_path: Path, device: Device | None
) -> list[tuple[bytes, Boxes]]:
    """Return each JPEG with its boxes. They are read from `cache_path`, which is written first."""
    if not cache_path.exists():
        model = load_model(ModelConfig(model="accurate", device=device))
        detector: Detector[None] = Detector(model, MIN_INPUT_SCORE)
        repp = Repp(math.inf)
        linked = []
        for frame, jpeg in show_progress(frames, "Labeling", len(frames)):
            [(_, boxes)] = detector.update(frame.timestamp, jpeg, None)
            linked += repp.update(frame.timestamp, boxes)
        labels = [
            BoxFrame(frame.image_id, frame.file_name, boxes[boxes.scores >= GATE_OPEN_SCORE])
            for (frame, _), boxes in zip(frames, linked + repp.flush(), strict=True)
        ]
        if not any(len(label.boxes) for label in labels):
            raise InputError(f"no person was detected in {len(frames)} frames; use another video")
        with write_atomically(cache_path) as temporary_path:
            write_box_file(temporary_path, labels)
    labels = read_box_file(cache_path)
    if [label.image_id for label in labels] != [frame.image_id for frame, _ in frames]:
        raise InputError(f"{cache_path}: labels other frames than these; choose another --output")
    return [(jpeg, label.boxes) for (_, jpeg), label in zip(frames, labels, strict=True)]
