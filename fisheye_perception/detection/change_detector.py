"""Selects the columns of a projection to run the network on: the changed ones, and the oldest."""

import cv2
import numpy as np

from fisheye_perception.geometry.dewarp import BLOCK_PIXELS, Projection
from fisheye_perception.types import Array, BgrImage

REFRESH_SECONDS = 30.0  # every block is run this often, changed or not
REFRESH_BLOCK_COUNT = 12  # refreshed together
MIN_THUMBNAIL_SIDE = 150
SAMPLE_STRIDE = 8  # projection pixels per sample of the thumbnail
CHANGE_THRESHOLD = 12  # gray levels, in a thumbnail that has averaged the noise away
CONTEXT_BLOCK_COUNT = 2  # that the network needs on each side of those that it reports on

type BlockRange = tuple[int, int]  # the first block, and the one past the last


class ImagePyramid:
    """A BGR `image`, and its gray versions at successively halved sizes, each computed once."""

    def __init__(self, image: BgrImage) -> None:
        self.image = image
        self._levels: list[Array] = []

    def get_thumbnail(self, min_side: int = MIN_THUMBNAIL_SIDE) -> tuple[Array, int]:
        """Return the smallest level whose sides keep `min_side`, and its downscale factor."""
        levels = self._levels = self._levels or [cv2.cvtColor(self.image, cv2.COLOR_BGR2GRAY)]
        index = 0
        while min(levels[index].shape) >= 2 * min_side:
            index += 1
            if index == len(levels):  # halving is INTER_AREA's fast path
                levels.append(cv2.resize(levels[-1], None, None, 0.5, 0.5, cv2.INTER_AREA))
        return levels[index], 2**index

    def get_grid(self, side: int) -> Array:
        """Return the gray levels of `side` x `side` cells over the image, as float32."""
        thumbnail, _ = self.get_thumbnail()
        # Halving is INTER_AREA's fast path.
        samples = cv2.resize(thumbnail, (2 * side, 2 * side)).astype(np.float32)
        return cv2.resize(samples, (side, side), interpolation=cv2.INTER_AREA)


class ChangeDetector:
    """Compares each block of a projection's columns with its state when it was last run.

    `downscale_factor` is the size of the projection's source image over that of the thumbnails.
    """

    def __init__(self, projection: Projection, downscale_factor: float) -> None:
        columns, rows = (np.arange(0, side, SAMPLE_STRIDE) for side in projection.size)
        maps = projection.compute_maps(columns + SAMPLE_STRIDE / 2, rows + SAMPLE_STRIDE / 2)
        self._maps = [(coordinates + 0.5) / downscale_factor - 0.5 for coordinates in maps]
        self._block_count = projection.size[0] // BLOCK_PIXELS
        shape = (len(rows), self._block_count, BLOCK_PIXELS // SAMPLE_STRIDE)
        self._reference_samples = np.zeros(shape, np.uint8)
        self._last_run_times = np.full(self._block_count, -np.inf)
        self._timestamp = -np.inf
        self._refresh_budget = 0.0  # blocks

    def update(self, timestamp: float, thumbnail: Array, all_or_none: bool) -> list[BlockRange]:
        """Return the ranges of blocks to run now, and record them as run."""
        samples = cv2.remap(thumbnail, self._maps[0], self._maps[1], cv2.INTER_LINEAR)
        samples = samples.reshape(self._reference_samples.shape)
        differences = np.abs(samples.astype(np.int16) - self._reference_samples).max(0).max(1)
        # A person's box belongs to their center, which may lie beside the limb that moved.
        is_due = np.convolve(differences > CHANGE_THRESHOLD, [1, 1, 1], "same") > 0
        ages = timestamp - self._last_run_times
        is_due |= (ages < 0) | (ages > REFRESH_SECONDS)
        is_due |= self._select_refresh_blocks(timestamp, is_due)
        ranges = find_ranges(is_due | (all_or_none and is_due.any()))
        for start, stop in ranges:
            self._reference_samples[:, start:stop] = samples[:, start:stop]
            self._last_run_times[start:stop] = timestamp
        return ranges

    def _select_refresh_blocks(self, timestamp: float, is_due: Array) -> Array:
        """Refresh the oldest blocks early, so that the cost does not fall on one frame."""
        fraction = np.clip((timestamp - self._timestamp) / REFRESH_SECONDS, 0, 1)
        self._timestamp = timestamp
        self._refresh_budget += fraction * self._block_count
        if is_due.all():
            self._refresh_budget = 0
        refresh_mask = np.zeros(self._block_count, bool)
        if self._refresh_budget >= (count := min(REFRESH_BLOCK_COUNT, self._block_count)):
            start = np.where(is_due, np.inf, self._last_run_times).argmin()
            refresh_mask[start : start + count] = True
            self._refresh_budget %= count
        return refresh_mask


def find_ranges(is_due: Array) -> list[BlockRange]:
    """Return the ranges of due blocks, joined across gaps that cost no more than their context."""
    ranges: list[BlockRange] = []
    edges = np.flatnonzero(np.convolve(is_due, [1, -1]))
    for start, stop in edges.reshape(-1, 2).tolist():
        if ranges and start - ranges[-1][1] <= 2 * CONTEXT_BLOCK_COUNT:
            start = ranges.pop()[0]
        ranges.append((start, stop))
    return ranges
