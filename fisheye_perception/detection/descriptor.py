"""RootSIFT descriptors of boxes (Arandjelović and Zisserman, 2012), which ignore gain and color."""

import cv2
import numpy as np

from fisheye_perception.geometry.boxes import compute_half_axes
from fisheye_perception.types import Array, BgrImage

CELL_COUNT = 4  # along each side of a box
ORIENTATION_COUNT = 8
DESCRIPTOR_LENGTH = CELL_COUNT**2 * ORIENTATION_COUNT
PATCH_SIDE = 32
SUPERSAMPLING = 4  # `warpAffine` alone would alias, and keep the noise

_PIXEL_CELLS = np.arange(PATCH_SIDE) * CELL_COUNT // PATCH_SIDE
_CELL_OFFSETS = (_PIXEL_CELLS[:, None] * CELL_COUNT + _PIXEL_CELLS).ravel() * ORIENTATION_COUNT


def compute_descriptors(image: BgrImage, xywha: Array) -> Array:
    """Return N x `DESCRIPTOR_LENGTH` bytes: the gradient orientations in each cell of each box."""
    descriptors = np.zeros((len(xywha), DESCRIPTOR_LENGTH), np.uint8)
    axes = zip(xywha[:, :2], *compute_half_axes(xywha), strict=True)
    for index, (center, right, down) in enumerate(axes):
        roots = np.sqrt(_compute_histogram(_extract_patch(image, center, right, down)))
        descriptors[index] = np.rint(255 * roots / (roots.max() or 1))
    return descriptors


def compute_similarities(first: Array, second: Array) -> Array:
    """Return the cosine of paired descriptors, from 0 to 1; 0 if one has no gradient."""
    first, second = first.astype(float), second.astype(float)
    norms = np.linalg.norm(first, axis=1) * np.linalg.norm(second, axis=1)
    return (first * second).sum(1) / np.maximum(norms, 1)


def _extract_patch(image: BgrImage, center: Array, right: Array, down: Array) -> Array:
    side = SUPERSAMPLING * PATCH_SIDE
    matrix = np.column_stack([right * 2 / side, down * 2 / side, center - right - down])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    patch = cv2.warpAffine(image, matrix, (side, side), None, flags, cv2.BORDER_REPLICATE)
    gray = cv2.cvtColor(patch, cv2.COLOR_BGR2GRAY).astype(np.float32)
    downscaled = cv2.resize(gray, (PATCH_SIDE, PATCH_SIDE), interpolation=cv2.INTER_AREA)
    return cv2.GaussianBlur(downscaled, (0, 0), 1)


def _compute_histogram(patch: Array) -> Array:
    """Divide each gradient's magnitude between the two nearest orientations of its cell."""
    dy, dx = (gradient.ravel() for gradient in np.gradient(patch))
    magnitudes = np.hypot(dx, dy)
    lower_bins, fractions = np.divmod(np.arctan2(dy, dx) * (ORIENTATION_COUNT / 2 / np.pi), 1)
    bins = _CELL_OFFSETS + np.add(lower_bins.astype(int), [[0], [1]]) % ORIENTATION_COUNT
    weights = magnitudes * [1 - fractions, fractions]
    return np.bincount(bins.ravel(), weights.ravel(), DESCRIPTOR_LENGTH)
