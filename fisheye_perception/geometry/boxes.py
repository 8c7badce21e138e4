"""Rotated boxes. `xywha` is N x 5: center x and y, width, height, degrees clockwise on screen."""

import math

import numpy as np

from fisheye_perception.geometry.assignment import MAX_PAIR_COUNT, find_pairs_within
from fisheye_perception.types import Array

_IOU_BATCH_SIZE = 10_000  # pairs; each takes 600 bytes
# Points as x + iy need few NumPy calls, whose overhead is most of the time for a frame's boxes.
_UNIT_CORNERS = np.array([-1 - 1j, 1 - 1j, 1 + 1j, -1 + 1j]) / 2


def get_centers(xywha: Array) -> Array:
    """Return the centers as x + iy. They share memory with `xywha`, so writing moves the boxes."""
    return xywha[:, :2].view(complex)[:, 0]


def _compute_rotations(xywha: Array) -> Array:
    """Return each box's angle as a complex number of length 1 (N x 1)."""
    return np.exp(1j * np.radians(xywha[:, 4:5], dtype=float))


def compute_axes(xywha: Array) -> tuple[Array, Array]:
    """Return unit vectors (N x 2) along each box's width, and along its height."""
    rotations = _compute_rotations(xywha)
    return rotations.view(float), (rotations * 1j).view(float)


def compute_half_axes(xywha: Array) -> tuple[Array, Array]:
    """Return vectors (N x 2) from each center to the midpoints of the right and bottom edges."""
    width_axes, height_axes = compute_axes(xywha)
    return width_axes * xywha[:, 2:3] / 2, height_axes * xywha[:, 3:4] / 2


def compute_half_extents(xywha: Array) -> Array:
    """Return half the width and height (N x 2) of each box's axis-aligned bounding box."""
    u, v = compute_half_axes(xywha)
    return np.abs(u) + np.abs(v)


def compute_corners(xywha: Array) -> Array:
    """Return the corners (N x 4 x 2), clockwise on screen."""
    return _compute_complex_corners(xywha)[..., None].view(float)


def _compute_complex_corners(xywha: Array) -> Array:
    """Return the corners (N x 4) as x + iy."""
    offsets = xywha[:, 2:3] * _UNIT_CORNERS.real + 1j * xywha[:, 3:4] * _UNIT_CORNERS.imag
    return xywha[:, 0:1] + 1j * xywha[:, 1:2] + offsets * _compute_rotations(xywha)


def align_boxes(xywha: Array, degrees: Array) -> Array:
    """Return the same rectangles, each written with the angle that is nearest to `degrees`."""
    right_angle_counts = np.rint((xywha[:, 4] - degrees) / 90)
    aligned = xywha.astype(float)
    aligned[:, 2:4] = np.where(right_angle_counts[:, None] % 2, xywha[:, 3:1:-1], xywha[:, 2:4])
    aligned[:, 4] -= 90 * right_angle_counts
    return aligned


def average_boxes(xywha: Array, indices: Array, votes: Array, weights: Array) -> Array:
    """Return, for box i, the weighted mean of the `votes` (M x 5) whose `indices` equal i."""
    votes = align_boxes(votes, xywha[indices, 4])
    sums = [np.bincount(indices, weights * column, len(xywha)) for column in votes.T]
    return np.stack(sums, 1) / np.bincount(indices, weights, len(xywha))[:, None]


def _integrate_clipped_outline(first: Array, second: Array) -> Array:
    """Apply Green's theorem to the part of the outline of first[i] that lies inside second[i]."""
    starts = _compute_complex_corners(first)
    edges = starts[:, [1, 2, 3, 0]] - starts
    inverse_rotations = _compute_rotations(second).conj()
    origins = (starts - second[:, 0:1] - 1j * second[:, 1:2]) * inverse_rotations
    directions = edges * inverse_rotations
    entries, exits = np.zeros(starts.shape), np.ones(starts.shape)
    for get_part, half_sides in ((np.real, second[:, 2:3] / 2), (np.imag, second[:, 3:4] / 2)):
        origin, direction = get_part(origins), get_part(directions)
        direction[direction == 0] = 1e-30
        low, high = (-half_sides - origin) / direction, (half_sides - origin) / direction
        entries = np.maximum(entries, np.minimum(low, high))
        exits = np.minimum(exits, np.maximum(low, high))
    return (np.maximum(exits - entries, 0) * (starts.conj() * edges).imag).sum(1) / 2


def compute_paired_iou(first: Array, second: Array) -> Array:
    """Return the intersection over union of first[i] and second[i]."""
    if len(first) > _IOU_BATCH_SIZE:
        splits = range(_IOU_BATCH_SIZE, len(first), _IOU_BATCH_SIZE)
        batches = map(compute_paired_iou, np.split(first, splits), np.split(second, splits))
        return np.concatenate(list(batches))
    origin = first * [1, 1, 0, 0, 0]
    first = first - origin
    # With one box slightly smaller, a common edge is not counted twice.
    second = (second - origin) * [1, 1, 1 - 1e-8, 1 - 1e-8, 1]
    outlines = np.concatenate([first, second]), np.concatenate([second, first])
    overlap = _integrate_clipped_outline(*outlines).reshape(2, -1).sum(0)
    union = first[:, 2] * first[:, 3] + second[:, 2] * second[:, 3] - overlap
    return (overlap / np.maximum(union, 1e-12)).clip(0, 1)


def find_nearby_pairs(
    first: Array, second: Array, max_pair_count: float = MAX_PAIR_COUNT
) -> tuple[Array, Array]:
    """Return the indices of the pairs that may overlap; beyond `max_pair_count`, a sample."""
    first_radii, second_radii = (np.hypot(box[:, 2], box[:, 3]) / 2 for box in (first, second))
    centers, points = (box[:, 0] + 1j * box[:, 1] for box in (first, second))
    gate_radii = first_radii + second_radii.max(initial=0)
    rows, columns = find_pairs_within(centers, gate_radii, points, max_pair_count)
    is_near = np.abs(centers[rows] - points[columns]) < first_radii[rows] + second_radii[columns]
    return rows[is_near], columns[is_near]


def compute_iou(first: Array, second: Array) -> Array:
    """Return the intersection over union of every pair: len(first) x len(second)."""
    rows, columns = find_nearby_pairs(first, second, math.inf)
    ious = np.zeros((len(first), len(second)))
    ious[rows, columns] = compute_paired_iou(first[rows], second[columns])
    return ious


def compute_self_iou(xywha: Array, min_iou: float) -> Array:
    """Return `compute_iou(xywha, xywha)` faster, with 0 for pairs that cannot exceed `min_iou`."""
    half_extents = compute_half_extents(xywha)
    low, high = xywha[:, :2] - half_extents, xywha[:, :2] + half_extents
    rows, columns = find_nearby_pairs(xywha, xywha, math.inf)
    rows, columns = rows[rows < columns], columns[rows < columns]
    spans = np.minimum(high[rows], high[columns]) - np.maximum(low[rows], low[columns])
    areas = (xywha[:, 2] * xywha[:, 3])[np.stack([rows, columns])]
    max_overlaps = np.minimum(spans.clip(0).prod(1), areas.min(0))
    is_possible = max_overlaps > min_iou * (areas.sum(0) - max_overlaps)
    rows, columns = rows[is_possible], columns[is_possible]
    ious = np.eye(len(xywha))
    ious[rows, columns] = ious[columns, rows] = compute_paired_iou(xywha[rows], xywha[columns])
    return ious
