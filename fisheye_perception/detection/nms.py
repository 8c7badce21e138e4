"""Non-maximum suppression with box voting, across projections and neighboring cells."""

import numpy as np

from fisheye_perception.geometry.boxes import average_boxes, compute_self_iou
from fisheye_perception.types import Array

MAX_CANDIDATES = 1000
NMS_BATCH_SIZE = 250  # candidates; their IoU matrix grows with the square
MAX_IOU = 0.45
VOTING_IOU = 0.55
CONTAINMENT_PENALTY = 0.5  # of its score, for a box that lies entirely in or around a better one


def select_candidates(detections: Array, min_score: float = 0) -> Array:
    """Return the best `MAX_CANDIDATES` rows of box and score from `min_score` up, best first."""
    detections = detections[detections[:, 5] >= min_score]
    return detections[np.argsort(-detections[:, 5], kind="stable")[:MAX_CANDIDATES]]


def select_nms_indices(ious: Array) -> Array:
    """Return the boxes that no earlier selected one overlaps by over `MAX_IOU`, from N x N IoUs."""
    keep_mask = np.ones(len(ious), bool)
    for rank in range(len(ious)):
        if keep_mask[rank]:
            keep_mask[rank + 1 :] &= ious[rank, rank + 1 :] <= MAX_IOU
    return np.flatnonzero(keep_mask)


def suppress_duplicates(detections: Array) -> Array:
    """Return the rows of box and score (N x 6) that greedy NMS selects, unchanged and best first.

    `MAX_CANDIDATES` limits the result and not the input, which may have many rows per person.
    """
    detections = detections[np.argsort(-detections[:, 5], kind="stable")]
    selected = detections[:0]
    for start in range(0, len(detections), NMS_BATCH_SIZE):
        candidates = np.r_[selected, detections[start : start + NMS_BATCH_SIZE]]
        selected = candidates[select_nms_indices(compute_self_iou(candidates[:, :5], MAX_IOU))]
        if len(selected) >= MAX_CANDIDATES:
            break
    return selected[:MAX_CANDIDATES]


def merge_detections(detections: Array) -> Array:
    """Return one row of box and score (N x 6) per person, best first.

    Each selected box becomes the weighted mean of those that overlap it by `VOTING_IOU`.
    """
    detections = select_candidates(detections)
    xywha, scores = detections[:, :5], detections[:, 5]
    ious = compute_self_iou(xywha, MAX_IOU)
    indices = select_nms_indices(ious)
    groups, voters = np.nonzero(ious[indices] > VOTING_IOU)
    means = average_boxes(xywha[indices], groups, xywha[voters], scores[voters] ** 2 + 1e-9)
    scores = scores[indices] * (1 - CONTAINMENT_PENALTY * _compute_containment(means) ** 2)
    return select_candidates(np.c_[means, scores])


def _compute_containment(xywha: Array) -> Array:
    """Return each box's greatest intersection with an earlier one, over the smaller area."""
    ious = compute_self_iou(xywha, 0.05)
    areas = xywha[:, 2] * xywha[:, 3]
    intersections = ious * np.add.outer(areas, areas) / (1 + ious)
    fractions = intersections / np.minimum.outer(areas, areas)
    return np.tril(fractions, -1).max(1, initial=0).clip(0, 1)
