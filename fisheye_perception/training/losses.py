"""The detection loss, with task-aligned label assignment, and the distillation loss."""

import torch
from torch import Tensor
from torch.nn import functional

from fisheye_perception.detection.models.compact import compute_cell_centers
from fisheye_perception.training.samples import IGNORED, PERSON

POSITIVE_CELLS_PER_PERSON = 9
IGNORED_MARGIN_PIXELS = 4


def compute_detection_loss(cells: Tensor, labels: Tensor) -> Tensor:
    """Return the quality focal loss plus the box loss.

    `cells` is a network's (batch, rows, columns, 7) output. `labels` is (batch, N, 6), with angles
    in radians.
    """
    _, row_count, column_count, _ = cells.shape
    centers = compute_cell_centers(row_count, column_count, cells.device).flatten(0, 1)
    cells = cells.flatten(1, 2)
    quality, targets, is_ignored = _assign_cells(cells.detach(), labels, centers)

    logits = cells[..., 6]
    score_loss = functional.binary_cross_entropy_with_logits(logits, quality, reduction="none")
    is_positive = quality > 0
    score_loss = score_loss * (logits.sigmoid() - quality).abs() * (is_positive | ~is_ignored)

    predicted, targets = cells[is_positive], targets[is_positive]
    angle_targets = torch.stack([(2 * targets[:, 4]).cos(), (2 * targets[:, 4]).sin()], 1)
    box_loss = (
        2 * (1 - _compute_aligned_iou(predicted, targets))
        + (_compute_offsets(predicted, targets).abs() / targets[:, 2:4]).sum(1)
        + 0.3 * (predicted[:, 2:4] / targets[:, 2:4]).log().abs().sum(1)
        + 0.5 * (predicted[:, 4:6] - angle_targets).abs().sum(1)
    )
    return (score_loss.sum() + (box_loss * quality[is_positive]).sum()) / quality.sum().clamp_min(1)


def compute_distillation_loss(cells: Tensor, teacher_cells: Tensor) -> Tensor:
    """Return the divergence from the teacher's scores, and from its boxes where they score high."""
    scores = teacher_cells[..., 6].sigmoid()
    cross_entropy, entropy = (
        functional.binary_cross_entropy_with_logits(output[..., 6], scores, reduction="sum")
        for output in (cells, teacher_cells)
    )
    errors = (cells - teacher_cells).abs()
    box_loss = (errors[..., :4] / teacher_cells[..., [2, 3, 2, 3]]).sum(3)
    box_loss = box_loss + 0.3 * errors[..., 4:6].sum(3)
    weights = scores**3
    return 3 * (cross_entropy - entropy) / scores.sum() + (box_loss * weights).sum() / weights.sum()


def compute_feature_loss(features: Tensor, teacher_features: Tensor) -> Tensor:
    """Return the cosine distance from the teacher's centered (batch, channels, ...) features."""
    teacher_features = teacher_features.float()
    teacher_features = teacher_features - teacher_features.mean((0, 2, 3), keepdim=True)
    return 1 - functional.cosine_similarity(features.float(), teacher_features).mean()


def _assign_cells(cells: Tensor, labels: Tensor, centers: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return each cell's target score, its target label, and whether it is in an ignored box."""
    paired = labels[:, :, None]  # so that results are batch x labels x cells
    sizes, label_types = paired[..., 2:4], paired[..., 5]
    iou = _compute_aligned_iou(cells[:, None], paired)
    offsets = _compute_offsets(centers, paired)
    distances = (offsets / (sizes * 0.35).clamp_min(7)).square().sum(3)
    alignment = (iou + 0.02) ** 4 * cells[:, None, :, 6].sigmoid().sqrt()
    alignment *= (-distances.clamp_max(1)).exp() * ((distances < 1) & (label_types == PERSON))
    min_alignment = alignment.topk(POSITIVE_CELLS_PER_PERSON, 2).values[..., -1:]
    is_positive = (alignment >= min_alignment) & (alignment > 0)
    label_indices = (is_positive * (iou + 1e-3)).argmax(1)
    weights = (alignment / alignment.amax(2, keepdim=True).clamp_min(1e-20)).sqrt()
    quality = is_positive * weights * (iou * is_positive).amax(2, keepdim=True).clamp_min(0.1)
    is_inside = (offsets.abs() < sizes / 2 + IGNORED_MARGIN_PIXELS).all(3)
    return (
        quality.take_along_dim(label_indices[:, None], 1)[:, 0],
        labels.take_along_dim(label_indices[..., None], 1),
        (is_inside & (label_types == IGNORED)).any(1),
    )


def _compute_offsets(points: Tensor, labels: Tensor) -> Tensor:
    """Return the offsets from the labels' centers, along the labels' axes."""
    x, y = points[..., 0] - labels[..., 0], points[..., 1] - labels[..., 1]
    cos, sin = labels[..., 4].cos(), labels[..., 4].sin()
    return torch.stack([x * cos + y * sin, y * cos - x * sin], -1)


def _compute_aligned_iou(boxes: Tensor, labels: Tensor) -> Tensor:
    """Return the IoU as if both boxes had the label's angle."""
    offsets = _compute_offsets(boxes, labels)
    high = torch.minimum(offsets + boxes[..., 2:4] / 2, labels[..., 2:4] / 2)
    low = torch.maximum(offsets - boxes[..., 2:4] / 2, -labels[..., 2:4] / 2)
    sides = (high - low).relu()
    intersection = sides[..., 0] * sides[..., 1]
    areas = boxes[..., 2] * boxes[..., 3] + labels[..., 2] * labels[..., 3]
    return intersection / (areas - intersection + 1e-6)
