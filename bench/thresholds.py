"""The baseline for counting tracks: `./run python bench/thresholds.py TRUTH DETECTIONS`."""

from pathlib import Path

import cyclopts
import numpy as np

from fisheye_perception.datasets.clips import read_clips
from fisheye_perception.evaluation.detection import SCORE_THRESHOLDS
from fisheye_perception.evaluation.predictions import read_predictions


def find_best_threshold(truth: Path, detections: Path) -> None:
    """Print the lowest count error that one score threshold gives on all clips."""
    clips = read_clips(truth)
    errors = [
        (boxes.scores[:, None] >= SCORE_THRESHOLDS).sum(0) - len(frame.boxes)
        for clip, predictions in zip(clips, read_predictions(clips, detections), strict=True)
        for frame, boxes in zip(clip.frames, predictions, strict=True)
    ]
    means = np.abs(errors).mean(0)
    print(f"mean absolute error {means.min():.3f}, at {SCORE_THRESHOLDS[means.argmin()]}")


if __name__ == "__main__":
    cyclopts.run(find_best_threshold)
