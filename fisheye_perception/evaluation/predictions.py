"""The predictions for the frames of labeled clips, from box files or from a model."""

import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from fisheye_perception.datasets.box_file import read_box_file
from fisheye_perception.datasets.clips import Clip
from fisheye_perception.detection.backends.base import LoadedModel
from fisheye_perception.detection.detector import Detector
from fisheye_perception.detection.mask import Mask
from fisheye_perception.errors import InputError, prefix_errors
from fisheye_perception.evaluation.detection import LabeledFrames, drop_crowd_detections
from fisheye_perception.files import list_visible_files
from fisheye_perception.io.image_codec import IMAGE_SUFFIXES, read_image_bytes
from fisheye_perception.progress import show_progress
from fisheye_perception.timing import DEFAULT_RATE
from fisheye_perception.types import Boxes

EVALUATION_MIN_SCORE = 0.005

log = logging.getLogger(__name__)


def read_predictions(clips: list[Clip], path: Path) -> Iterator[list[Boxes]]:
    """Yield each clip's boxes by frame, from one box file or a directory of CLIP.json."""
    common_boxes = None if path.is_dir() else _read_boxes_by_id(path)
    id_counts = Counter(str(frame.image_id) for clip in clips for frame in clip.frames)
    if common_boxes is not None and max(id_counts.values()) > 1:
        raise InputError(f"{path}: the clips share image ids, so give a directory of CLIP.json")
    for clip in clips:
        file = path / f"{clip.name}.json" if common_boxes is None else path
        boxes_by_id = _read_boxes_by_id(file) if common_boxes is None else common_boxes
        ids = [str(frame.image_id) for frame in clip.frames]
        missing_count = sum(image_id not in boxes_by_id for image_id in ids)
        if boxes_by_id and missing_count == len(ids):
            raise InputError(f"{file}: has none of {clip.name}'s image ids, such as {ids[0]!r}")
        if missing_count:
            log.warning("%s: %d absent frames of %s count as empty", file, missing_count, clip.name)
        size = next(iter(boxes_by_id.values())).image_size if boxes_by_id else (0, 0)
        no_boxes = Boxes.from_arrays(np.zeros((0, 5)), np.zeros(0), size)
        yield [boxes_by_id.get(image_id, no_boxes) for image_id in ids]


def _read_boxes_by_id(file: Path) -> dict[str, Boxes]:
    return {str(frame.image_id): frame.boxes for frame in read_box_file(file)}


def run_detector(clips: list[Clip], model: LoadedModel) -> Iterator[list[Boxes]]:
    """Yield each clip's detections by frame. An unreadable image raises InputError."""
    for paths in [clip.list_image_paths() for clip in clips]:
        detector: Detector[None] = Detector(model, EVALUATION_MIN_SCORE)
        results = []
        for index, path in enumerate(show_progress(paths, "Detecting", len(paths))):
            data = read_image_bytes(path)
            with prefix_errors(str(path)):
                results += detector.update(index / DEFAULT_RATE, data, None)
        yield [boxes for _, boxes in results + detector.flush()]


def load_clip_mask(path: Path, clip: Clip) -> Mask:
    """Load `path`, or the image with the clip's name if `path` is a directory."""
    if not path.is_dir():
        return Mask(path)
    for file in list_visible_files(path.iterdir()):
        if file.stem.casefold() == clip.name.casefold() and file.suffix.lower() in IMAGE_SUFFIXES:
            return Mask(file)
    raise InputError(f"{path}: contains no image named {clip.name}")


def pair_with_labels(clip: Clip, predictions: list[Boxes], mask: Mask | None) -> LabeledFrames:
    """Pair each frame's labels and predictions, without masked boxes and those in crowds."""
    pairs = []
    for frame, boxes in zip(clip.frames, predictions, strict=True):
        sizes = {frame.boxes.image_size, boxes.image_size} - {(0, 0)}
        if len(sizes) > 1 or (mask and not sizes):
            raise InputError(
                f"{clip.name}: {frame.image_id}: the labels and the detections must agree on the "
                f"image size, and give {' and '.join(map(str, sizes)) or 'none'}"
            )
        if mask:
            [size] = sizes
            frame = replace(frame, boxes=frame.boxes[mask.contains(frame.boxes.xywha[:, :2], size)])
            boxes = boxes[mask.contains(boxes.xywha[:, :2], size)]
        pairs.append((frame, drop_crowd_detections(frame, boxes)))
    return pairs
