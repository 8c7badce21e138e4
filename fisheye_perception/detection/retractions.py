"""Retractions: boxes among a camera's detections that delete the tracks of corrected objects.

A retraction has a score of 0 and a uniform `appearance`. Both are valid in a RotatedBox, and no
measured box has both, whereas another detector's box may well have a score of 0.
"""

from dataclasses import replace

import numpy as np

from fisheye_perception.types import APPEARANCE_BINS, Array, Boxes, ImageSize

_UNIFORM_FRACTION = 1 / APPEARANCE_BINS


def make_retractions(xywha: Array, image_size: ImageSize) -> Boxes:
    """Return a retraction for each of N x 5 boxes."""
    boxes = Boxes.from_arrays(xywha, np.zeros(len(xywha)), image_size)
    return replace(boxes, appearance=np.full_like(boxes.appearance, _UNIFORM_FRACTION))


def find_retractions(boxes: Boxes) -> Array:
    """Return which boxes are retractions, as (N,) booleans."""
    return (boxes.scores == 0) & (boxes.appearance == _UNIFORM_FRACTION).all(1)
