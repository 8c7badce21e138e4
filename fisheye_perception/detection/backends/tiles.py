"""Runs a detector of upright people on overlapping tiles of a projection."""

import math
from collections.abc import Callable, Iterable

import numpy as np

from fisheye_perception.detection.backends.compact import DetectionRegion
from fisheye_perception.geometry.dewarp import Projection, warp_boxes
from fisheye_perception.types import Array, BgrImage

MIN_OVERLAP_FRACTION = 0.25  # of a tile's width
BORDER_TOLERANCE_PIXELS = 16  # two tiles' boxes of one person differ, and one must be reported

type TileNetwork = Callable[[list[BgrImage]], Iterable[Array]]  # each tile's rows of box and score


def detect_in_tiles(
    network: TileNetwork,
    image: BgrImage,
    projection: Projection,
    region: DetectionRegion,
    tile_width: int,
) -> Array:
    """Return the unmerged rows of box and score (N x 6) in `region`, in the pixels of `image`."""
    max_left = max(projection.size[0] - tile_width, 0)
    step_count = math.ceil(max_left / ((1 - MIN_OVERLAP_FRACTION) * tile_width))
    lefts = np.linspace(0, max_left, step_count + 1, dtype=int)
    tiles = [projection.render(image, slice(left, left + tile_width)) for left in lefts]
    # Where tiles overlap, a box is left to the one that has it nearer its center.
    borders = np.r_[-np.inf, (lefts[:-1] + lefts[1:] + tile_width) / 2, np.inf]
    parts = []
    for index, tile_detections in enumerate(network(tiles)):
        part = tile_detections + np.array([lefts[index], 0, 0, 0, 0, 0], float)
        min_x = borders[index] - BORDER_TOLERANCE_PIXELS
        max_x = borders[index + 1] + BORDER_TOLERANCE_PIXELS
        parts.append(part[(part[:, 0] >= min_x) & (part[:, 0] < max_x)])
    detections = np.concatenate(parts)
    detections = detections[region.contains(projection, detections[:, :5])]
    return np.c_[warp_boxes(detections[:, :5], projection.to_image), detections[:, 5]]
