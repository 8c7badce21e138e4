"""Runs DETR on tiles of the upright projections, and combines it with the compact model."""

import numpy as np

from fisheye_perception.detection.backends.base import DetectorBackend, Network
from fisheye_perception.detection.backends.compact import (
    BOX_MARGIN,
    CompactBackend,
    DetectionRegion,
)
from fisheye_perception.detection.backends.tiles import detect_in_tiles
from fisheye_perception.detection.change_detector import ImagePyramid
from fisheye_perception.detection.nms import merge_detections
from fisheye_perception.geometry.assignment import solve_assignment
from fisheye_perception.geometry.boxes import average_boxes, compute_iou
from fisheye_perception.geometry.dewarp import CenterPatch, Projection, Strip
from fisheye_perception.geometry.image_circle import Circle
from fisheye_perception.geometry.lens import Lens
from fisheye_perception.types import Array, BgrImage

TILE_WIDTH = 896  # DETR was trained on images of about this shape
MIN_CANDIDATE_SCORE = 0.03
AGREEMENT_IOU = 0.4
NEARBY_IOU = 0.3
DETR_WEIGHT = 0.25  # the fraction of the way to 1 by which DETR can raise a score
MISS_PENALTY = 0.5  # the fraction of its score that a box loses where DETR detects nobody
FULL_PENALTY_SIZE = 0.2  # of the circle's radius; DETR misses smaller people, so they lose less


class AccurateBackend(DetectorBackend):
    """A box that both models detect scores higher than either gives it alone."""

    def __init__(self, compact: CompactBackend, detr: Network) -> None:
        self._compact = compact
        self._detr = detr
        self._detr_projections: dict[Circle, list[tuple[Projection, DetectionRegion]]] = {}

    def configure(self, min_score: float, lens: Lens | None = None) -> None:
        """Apply `min_score` to the combined detections."""
        super().configure(min_score, lens)
        self._compact.configure(MIN_CANDIDATE_SCORE, lens)

    @property
    def min_image_side(self) -> int:
        """The pixels that the image's shorter side should keep when it is downscaled."""
        return self._compact.min_image_side

    def update(self, timestamp: float, pyramid: ImagePyramid) -> list[Array]:
        """Return the result for this image."""
        [compact_detections] = self._compact.update(timestamp, pyramid)
        if (circle := self._compact.circle) not in self._detr_projections:
            strip = (Strip(circle, 2048, 93, 17), DetectionRegion(21))
            patch = (CenterPatch(circle, 448), DetectionRegion(0, 26))
            self._detr_projections = {circle: [strip, patch]}
        parts = [
            detect_in_tiles(self._run_detr, self._compact.image, projection, region, TILE_WIDTH)
            for projection, region in self._detr_projections[circle]
        ]
        detr_detections = merge_detections(np.concatenate(parts))
        detr_detections[:, :4] *= self._compact.downscale_factor * BOX_MARGIN[:4]
        radius = self._compact.downscale_factor * min(circle.radii)
        detections = combine_detections(compact_detections, detr_detections, radius)
        return [detections[detections[:, 5] >= self._min_score]]

    def _run_detr(self, tiles: list[BgrImage]) -> list[Array]:
        outputs = map(self._detr, tiles)
        return [np.insert(boxes[boxes[:, 4] >= MIN_CANDIDATE_SCORE], 4, 0, 1) for boxes in outputs]


def combine_detections(compact: Array, detr: Array, circle_radius: float) -> Array:
    """Return one set of rows of box and score (N x 6) from those of the two models."""
    ious = compute_iou(compact[:, :5], detr[:, :5])
    detr_scores = ((ious > NEARBY_IOU) * detr[:, 5]).max(1, initial=0)
    areas = compact[:, 2] * compact[:, 3] / (FULL_PENALTY_SIZE * circle_radius) ** 2
    penalties = MISS_PENALTY * areas.clip(0, 1) * (1 - detr_scores)
    compact = np.c_[compact[:, :5], compact[:, 5] * (1 - penalties)]
    detr = np.c_[detr[:, :5], DETR_WEIGHT * detr[:, 5] ** 2]  # most of DETR's scores are near 1
    gains = (ious > AGREEMENT_IOU) * ious * np.add.outer(compact[:, 5], detr[:, 5])
    rows, columns = solve_assignment(gains)
    votes = np.r_[compact[rows], detr[columns]]
    groups = np.tile(np.arange(len(rows)), 2)
    compact[rows, :5] = average_boxes(compact[rows, :5], groups, votes[:, :5], votes[:, 5])
    compact[rows, 5] += detr[columns, 5] * (1 - compact[rows, 5])
    return merge_detections(np.r_[compact, np.delete(detr, columns, 0)])
