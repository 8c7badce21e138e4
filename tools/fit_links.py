"""Fits REPP's link coefficients: `./run python tools/fit_links.py CEPDOF`."""

import sys
from itertools import pairwise
from pathlib import Path

import numpy as np

from fisheye_perception.datasets.clips import read_clips
from fisheye_perception.detection.repp import compute_link_features
from fisheye_perception.types import Array

RIDGE = 1e-3
NEWTON_STEP_COUNT = 30


def fit_links(directory: Path) -> Array:
    """Fit a logistic regression to the nearby pairs of labels in consecutive frames."""
    features = []
    is_same_person = []
    for clip in read_clips(directory):
        for earlier, later in pairwise(frame.boxes for frame in clip.frames):
            rows, columns, values = compute_link_features(
                earlier.xywha, later.xywha, later.image_size
            )
            features.append(values)
            is_same_person.append(earlier.ids[rows] == later.ids[columns])
    x, y = np.concatenate(features), np.concatenate(is_same_person)
    coefficients = np.zeros(x.shape[1])
    for _ in range(NEWTON_STEP_COUNT):
        probabilities = 1 / (1 + np.exp(-x @ coefficients))
        hessian = (x.T * (probabilities * (1 - probabilities))) @ x + RIDGE * np.eye(x.shape[1])
        coefficients += np.linalg.solve(hessian, x.T @ (y - probabilities) - RIDGE * coefficients)
    return coefficients


if __name__ == "__main__":
    print(fit_links(Path(sys.argv[1])).round(2).tolist())
