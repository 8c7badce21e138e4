"""Measures recall by a person's size in pixels: `./run python bench/person_size.py LABELS.json...`.

Each label file has its images in the directory of the same name. Every image is detected alone, at
several resolutions. A person's size is the square root of the area of their labeled box.
"""

import json
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import cv2
import cyclopts
import numpy as np

from fisheye_perception.config.room import ModelConfig
from fisheye_perception.detection.backends.base import LoadedModel
from fisheye_perception.detection.detector import Detector
from fisheye_perception.detection.registry import load_model
from fisheye_perception.detection.scoring import GATE_OPEN_SCORE
from fisheye_perception.geometry.assignment import solve_assignment
from fisheye_perception.geometry.boxes import compute_iou

IMAGE_WIDTHS = (768, 512, 384, 256, 160)  # in addition to the original
SIZE_EDGES = (0, 8, 12, 16, 20, 24, 28, 32, 40, 48, 64, 96, 1000)
MIN_IOU = 0.3  # some labels are axis-aligned


def measure_scene(model: LoadedModel, path: Path, image_count: int) -> Iterator[tuple[float, ...]]:
    """Yield each label's size, and whether it is detected: at this resolution, and the original."""
    labels = json.loads(path.read_text())
    entries = labels["images"]
    for entry in entries[:: -(-len(entries) // image_count)]:
        original = cv2.imread(str(path.with_suffix("") / entry["file_name"]))
        rows = [item["bbox"] for item in labels["annotations"] if item["image_id"] == entry["id"]]
        original_width = original.shape[1]
        for width in (original_width, *(w for w in IMAGE_WIDTHS if w < original_width)):
            scale = width / original_width
            image = cv2.resize(original, None, None, scale, scale, cv2.INTER_AREA)
            expected = np.reshape(rows, (-1, 5)) * [scale, scale, scale, scale, 1]
            [(_, boxes)] = Detector(model, GATE_OPEN_SCORE).update(0, image, None)
            matches, _ = solve_assignment(compute_iou(expected, boxes.xywha) - MIN_IOU)
            is_detected = np.isin(np.arange(len(expected)), matches)
            if width == original_width:
                is_detectable = is_detected
            sizes = np.sqrt(expected[:, 2] * expected[:, 3])
            yield from zip(sizes, is_detected, is_detectable, strict=True)


def main(*label_paths: Path, image_count: int = 8) -> None:
    """Print the recall of all people, and of those who are detected at the original resolution."""
    cv2.setNumThreads(1)
    model = load_model(ModelConfig(), thread_count=1)
    rows = [row for path in label_paths for row in measure_scene(model, path, image_count)]
    sizes, is_detected, is_detectable = np.transpose(rows)
    print("| Size in pixels | Boxes | Recall | Of those found at full size |\n|---|---|---|---|")
    for low, high in pairwise(SIZE_EDGES):
        if (in_bin := (sizes >= low) & (sizes < high)).any():
            recall = is_detected[in_bin].mean()
            relative_recall = is_detected[in_bin & (is_detectable > 0)].mean()
            print(f"| {low}-{high} | {in_bin.sum()} | {recall:.0%} | {relative_recall:.0%} |")


if __name__ == "__main__":
    cyclopts.run(main)
