"""Runs the compact model on projections of the image circle, and merges their detections."""

import math
from collections import deque
from dataclasses import dataclass

import cv2
import numpy as np

from fisheye_perception.detection import change_detector
from fisheye_perception.detection.backends.base import DetectorBackend, Network
from fisheye_perception.detection.change_detector import BlockRange, ImagePyramid
from fisheye_perception.detection.circle_estimator import CircleEstimator
from fisheye_perception.detection.nms import merge_detections, select_candidates
from fisheye_perception.detection.scoring import expit
from fisheye_perception.geometry import dewarp
from fisheye_perception.geometry.image_circle import Circle
from fisheye_perception.geometry.lens import Lens
from fisheye_perception.io.image_codec import normalize_brightness
from fisheye_perception.types import Array, BgrImage

# In projection pixels. A finer projection tells smaller people from clutter far better.
MIN_COARSE_BOX_SIDE = 60
# People further out are small in any room, so they say little about the ceiling's height.
MAX_SIZE_SAMPLE_DEGREES = 65
MIN_SIZE_SAMPLE_SCORE = 0.4
SIZE_SAMPLE_COUNT = 200
MIN_SIZE_SAMPLE_COUNT = 3
# The median square root of a box's area, over the circle's radius. The gap is hysteresis.
HIGH_DETAIL_ON_SIZE = 0.085
HIGH_DETAIL_OFF_SIZE = 0.1

STRIDE = 8  # projection pixels per output cell
CELLS_PER_BLOCK = dewarp.BLOCK_PIXELS // STRIDE

TARGET_CIRCLE_DIAMETER = 1000  # pixels. The projections resolve little more; in high detail, twice.
MIN_VOTING_SCORE = 0.1  # boxes below `min_score` still help to locate the others
MIN_PEAK_RATIO = (
    0.8  # cells close to a peak's score stay in: in a crowd they may be the next person
)
# The fine strip runs where the coarse one has a small box of this score. People who are too small
# for the coarse strip still reach it; most of a room's walls do not.
MIN_PROPOSAL_SCORE = 0.05
# The network draws tight boxes. The people who labeled the public data sets left a margin.
BOX_MARGIN = np.array([1, 1, 1.1, 1.06, 1])


@dataclass(frozen=True)
class DetectionRegion:
    """The boxes that one projection reports. The angles are of a box's center, off the axis."""

    min_degrees: float = 0
    max_degrees: float = 180
    max_small_box_degrees: float = 180  # beyond it, small boxes are left to a finer projection
    includes_truncated: bool = True  # boxes that extend past the projection's inner edge
    needs_proposals: bool = False  # run only where the previous projection may see someone

    def contains(self, projection: dewarp.Projection, xywha: Array) -> Array:
        """Return a mask of the boxes (N x 5, in the projection's pixels) to report."""
        degrees = projection.get_off_axis_degrees(xywha[:, :2])
        is_large = xywha[:, 2:4].max(1) >= MIN_COARSE_BOX_SIDE
        is_complete = xywha[:, 1] + 0.53 * xywha[:, 3] <= projection.size[1]
        return (
            projection.is_primary(xywha[:, :2])
            & (degrees >= self.min_degrees)
            & (degrees < self.max_degrees)
            & (is_large | (degrees < self.max_small_box_degrees))
            & (is_complete | self.includes_truncated)
        )


def create_projections(
    circle: Circle, high_detail: bool = False
) -> list[tuple[dewarp.Projection, DetectionRegion]]:
    """Return projections whose regions overlap, so that nobody falls between them.

    `high_detail` adds projections of twice the resolution, at about five times the cost.
    """
    coarse_strip, coarse_patch = dewarp.Strip(circle, 1280, 93, 16), dewarp.CenterPatch(circle, 256)
    if not high_detail:
        fine_region = DetectionRegion(55, includes_truncated=False, needs_proposals=True)
        return [
            (coarse_strip, DetectionRegion(21, max_small_box_degrees=60)),
            (dewarp.Strip(circle, 2560, 93, 53), fine_region),
            (coarse_patch, DetectionRegion(0, 26)),
        ]
    return [
        (dewarp.Strip(circle, 4608, 90, 53), DetectionRegion(55, includes_truncated=False)),
        (dewarp.Strip(circle, 2560, 70, 20), DetectionRegion(24, 60, includes_truncated=False)),
        (dewarp.CenterPatch(circle, 576), DetectionRegion(0, 28)),
        (coarse_strip, DetectionRegion(21, max_small_box_degrees=0)),
        (coarse_patch, DetectionRegion(0, 26, max_small_box_degrees=0)),
    ]


class DetailSelector:
    """Selects the high-detail projections for a camera whose people are small."""

    def __init__(self) -> None:
        self.high_detail = False
        self._sizes: deque[float] = deque(maxlen=SIZE_SAMPLE_COUNT)

    def update(self, detections: Array, circle: Circle) -> None:
        """Add the sizes of `detections` (N x 6), which are in the pixels of `circle`."""
        degrees = 90 * circle.get_relative_radii(detections[:, :2])
        is_sample = degrees < MAX_SIZE_SAMPLE_DEGREES
        is_sample &= detections[:, 5] >= MIN_SIZE_SAMPLE_SCORE
        areas = detections[is_sample, 2:4].prod(1) / math.prod(circle.radii)
        self._sizes.extend(np.sqrt(areas).tolist())
        if len(self._sizes) >= MIN_SIZE_SAMPLE_COUNT:
            max_size = HIGH_DETAIL_OFF_SIZE if self.high_detail else HIGH_DETAIL_ON_SIZE
            self.high_detail = bool(np.median(self._sizes) < max_size)


def decode_cells(cells: Array, projection: dewarp.Projection, region: DetectionRegion) -> Array:
    """Return rows of box and score in the image's pixels, from the network's `cells` (N x 7)."""
    cells = cells.astype(float)
    xywha = np.c_[cells[:, :4], np.degrees(np.arctan2(cells[:, 5], cells[:, 4])) / 2]
    is_reported = region.contains(projection, xywha)
    xywha = dewarp.warp_boxes(xywha[is_reported], projection.to_image)
    return select_candidates(np.c_[xywha, expit(cells[is_reported, 6])])


class ProjectionCache:
    """The network's output for one projection, reused where the image has not changed.

    `downscale_factor` is the size of the image over that of its thumbnail.

    Attributes
    ----------
    detections
        The projection's rows of box and score, in the image's pixels.
    proposals
        The image's pixels (N x 2) under the cells with a small box of `MIN_PROPOSAL_SCORE`.
    """

    def __init__(
        self, projection: dewarp.Projection, region: DetectionRegion, downscale_factor: float
    ) -> None:
        self.projection = projection
        self.region = region
        width, height = projection.size
        self._cells = np.zeros((height // STRIDE, width // STRIDE, 7), np.float32)
        self._cells[..., 6] = -np.inf
        self._is_stale = np.zeros(width // dewarp.BLOCK_PIXELS, bool)
        self.change_detector = change_detector.ChangeDetector(projection, downscale_factor)
        self.detections = np.zeros((0, 6))
        self.proposals = np.zeros((0, 2))

    def select_ranges(
        self, due_ranges: list[BlockRange], proposals: Array, min_score: float
    ) -> list[BlockRange]:
        """Return the ranges to run now. Other due blocks wait until one of `proposals` is in them.

        A block with a score of `min_score` never waits, so no box outlasts its pixels.
        """
        for start, stop in due_ranges:
            self._is_stale[start:stop] = True
        max_logits = self._cells[..., 6].max(0).reshape(-1, CELLS_PER_BLOCK).max(1)
        is_candidate = expit(max_logits) >= min_score
        points = self.projection.from_image(proposals)
        is_inside = ((points >= 0) & (points < self.projection.size)).all(1)
        is_inside &= self.projection.get_off_axis_degrees(points) >= self.region.min_degrees
        is_candidate[points[is_inside, 0].astype(int) // dewarp.BLOCK_PIXELS] = True
        return change_detector.find_ranges(self._is_stale & is_candidate)

    def update(
        self, network: Network, image: BgrImage, ranges: list[BlockRange], min_score: float
    ) -> None:
        """Run `network` on `ranges` of the projection of `image`, and update the attributes."""
        for start_block, stop_block in ranges:
            left = max(start_block - change_detector.CONTEXT_BLOCK_COUNT, 0) * dewarp.BLOCK_PIXELS
            right = (stop_block + change_detector.CONTEXT_BLOCK_COUNT) * dewarp.BLOCK_PIXELS
            cells = network(self.projection.render(image, slice(left, right)))
            cells[..., 0] += left
            start, stop = start_block * CELLS_PER_BLOCK, stop_block * CELLS_PER_BLOCK
            self._cells[:, start:stop] = cells[:, start - left // STRIDE : stop - left // STRIDE]
            self._is_stale[start_block:stop_block] = False
        if ranges:
            scores = expit(self._cells[..., 6])
            is_near_peak = scores >= MIN_PEAK_RATIO * cv2.dilate(scores, np.ones((3, 3), np.uint8))
            cells = self._cells[is_near_peak & (scores >= min_score)]
            self.detections = decode_cells(cells, self.projection, self.region)
            is_small = np.maximum(self._cells[..., 2], self._cells[..., 3]) < MIN_COARSE_BOX_SIDE
            cell_indices = np.argwhere(is_small & (scores >= MIN_PROPOSAL_SCORE))[:, ::-1]
            self.proposals = self.projection.to_image((cell_indices + 0.5) * STRIDE)


def get_downscale_factor(circle: Circle, diameter: int = TARGET_CIRCLE_DIAMETER) -> int:
    """Return the integer that brings `circle` near `diameter`: INTER_AREA's fast path."""
    return max(round(2 * min(circle.radii) / diameter - 0.25), 1)


class CompactBackend(DetectorBackend):
    """`image` is the last input that changed, `downscale_factor` times smaller; `circle` is in it.

    `full_projections` runs a changed projection in full, so that a GPU sees few input shapes.
    """

    def __init__(self, network: Network, full_projections: bool = False) -> None:
        self._network = network
        self._full_projections = full_projections
        self._circle_estimator = CircleEstimator()
        self._detail_selector = DetailSelector()
        self._detections = np.zeros((0, 6))

    def configure(self, min_score: float, lens: Lens | None = None) -> None:
        """Also invalidate the cached detections. The image circle and the detail level remain."""
        super().configure(min_score, lens)
        self._cache_key: tuple[object, ...] = ()

    @property
    def min_image_side(self) -> int:
        """The pixels that the image's shorter side should keep when it is downscaled."""
        return TARGET_CIRCLE_DIAMETER * (2 if self._detail_selector.high_detail else 1)

    def update(self, timestamp: float, pyramid: ImagePyramid) -> list[Array]:
        """Return the result for this image."""
        image, gain = normalize_brightness(pyramid.image)
        if gain != 1:
            pyramid = ImagePyramid(image)
        circle = self._circle_estimator.update(timestamp, pyramid, gain, self._lens)
        was_high_detail = self._detail_selector.high_detail
        if self._run_network(timestamp, pyramid, circle):
            self._detail_selector.update(self._detections, circle)
        if self._detail_selector.high_detail != was_high_detail:
            self._run_network(timestamp, pyramid, circle)
        return [self._detections]

    def _run_network(self, timestamp: float, pyramid: ImagePyramid, circle: Circle) -> bool:
        """Update `_detections`, and return whether the network was run."""
        image = pyramid.image
        thumbnail, thumbnail_factor = pyramid.get_thumbnail()
        high_detail = self._detail_selector.high_detail
        if (key := (image.shape, circle, high_detail)) != self._cache_key:
            self._cache_key = key
            self.downscale_factor = get_downscale_factor(circle, self.min_image_side)
            self.circle = circle.scale(1 / self.downscale_factor, 1 / self.downscale_factor)
            factor = thumbnail_factor / self.downscale_factor
            self._caches = [
                ProjectionCache(projection, region, factor)
                for projection, region in create_projections(self.circle, high_detail)
            ]
        due_ranges = [
            cache.change_detector.update(timestamp, thumbnail, self._full_projections)
            for cache in self._caches
        ]
        if not any(due_ranges):
            return False
        self.image = image
        if self.downscale_factor > 1:
            scale = 1 / self.downscale_factor
            self.image = cv2.resize(image, None, None, scale, scale, cv2.INTER_AREA)
        min_score = min(self._min_score, MIN_VOTING_SCORE)
        detections = merge_detections(self._detect_candidates(due_ranges, min_score))
        detections = detections[detections[:, 5] >= self._min_score]
        xywha = dewarp.warp_boxes(detections[:, :5], lambda points: points * self.downscale_factor)
        self._detections = np.c_[xywha * BOX_MARGIN, detections[:, 5]]
        return True

    def _detect_candidates(self, due_ranges: list[list[BlockRange]], min_score: float) -> Array:
        """Return the unmerged rows of box and score of all projections, in `image`'s pixels."""
        proposals = np.zeros((0, 2))
        for cache, ranges in zip(self._caches, due_ranges, strict=True):
            if cache.region.needs_proposals and not self._full_projections:
                ranges = cache.select_ranges(ranges, proposals, min_score)
            cache.update(self._network, self.image, ranges, min_score)
            proposals = cache.proposals
        return np.concatenate([cache.detections for cache in self._caches])
