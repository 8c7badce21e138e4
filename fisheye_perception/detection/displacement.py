"""Detects that a camera has rotated, by matching keypoints against its earlier views.

Only a consensus on a rotation is evidence: people and lighting merely reduce the number of matches.
"""

import math
from pathlib import Path

import cv2
import numpy as np

from fisheye_perception.detection.change_detector import REFRESH_SECONDS, ImagePyramid
from fisheye_perception.detection.keyframes import Keyframe, load_keyframes, save_keyframes
from fisheye_perception.detection.layout import correlate_edges
from fisheye_perception.detection.mask import GRID_SIDE, compute_grid_radii
from fisheye_perception.geometry.image_circle import Circle
from fisheye_perception.geometry.lens import Lens
from fisheye_perception.types import Array

CHECK_INTERVAL_SECONDS = 5.0
MIN_STATIC_CORRELATION = 0.9  # a rotation of about 1 degree leaves this much
DISPLACED_DEGREES = 3.0
RESTORED_DEGREES = 2.0  # the gap is hysteresis
DISC_SIDE = 384
MAX_RELATIVE_RADIUS = 0.9  # the rim stays fixed in the image when the camera rotates
KEYPOINT_COUNT = 300
MAX_KEYFRAME_COUNT = 4  # one per lighting, such as day, evening and infrared
RANSAC_ITERATION_COUNT = 100
MAX_RESIDUAL_DEGREES = 1.5
MIN_INLIER_COUNT = 25
# A turned table must not outvote the part of the room that stayed.
MAX_STATIC_RATIO = 0.25

_DISC_CENTER = (DISC_SIDE // 2, DISC_SIDE // 2)
_DISC_MASK = cv2.circle(
    np.zeros((DISC_SIDE, DISC_SIDE), np.uint8),
    _DISC_CENTER,
    round(MAX_RELATIVE_RADIUS * DISC_SIDE / 2),
    (255,),
    cv2.FILLED,
)


class DisplacementDetector:
    """Compares a camera's view with its first one. `is_displaced` lasts until it is restored.

    The file `path` keeps the keyframes and `is_displaced` across restarts.
    """

    def __init__(self, path: Path | None = None) -> None:
        self.path = path
        self._keyframes, self.is_displaced = load_keyframes(path) if path else ([], False)
        self._last_check_time = -math.inf
        self._last_match_time = -math.inf
        self._last_match_grid = np.zeros((GRID_SIDE, GRID_SIDE), np.float32)

    def update(
        self, timestamp: float, pyramid: ImagePyramid, circle: Circle, is_clear: bool
    ) -> None:
        """Check the image if a check is due. Only one that `is_clear` can become a keyframe.

        `circle` is in normalized image coordinates.
        """
        if 0 <= timestamp - self._last_check_time < CHECK_INTERVAL_SECONDS:
            return
        self._last_check_time = timestamp
        grid = pyramid.get_grid(GRID_SIDE)
        correlation = correlate_edges(grid, self._last_match_grid, compute_grid_radii(circle))
        is_recent = 0 <= timestamp - self._last_match_time < REFRESH_SECONDS
        if is_recent and correlation > MIN_STATIC_CORRELATION:
            return
        self._last_match_time = timestamp if is_clear else -math.inf
        self._last_match_grid = grid
        current = _extract_keypoints(pyramid, circle)
        if len(current.pixels) < MIN_INLIER_COUNT:
            return
        if self._match_keyframes(current, circle, is_clear) and self.path:
            save_keyframes(self.path, self._keyframes, self.is_displaced)

    def _match_keyframes(self, current: Keyframe, circle: Circle, is_clear: bool) -> bool:
        """Update `is_displaced` or add a keyframe, and return whether either has changed."""
        was_displaced = self.is_displaced
        # Oldest first: a later keyframe may have been taken after an undetected rotation.
        for index, keyframe in enumerate(self._keyframes):
            if (degrees := _estimate_rotation_degrees(keyframe, current, circle)) is not None:
                threshold = RESTORED_DEGREES if self.is_displaced else DISPLACED_DEGREES
                self.is_displaced = degrees >= threshold
                if self.is_displaced:
                    del self._keyframes[index + 1 :]
                return self.is_displaced != was_displaced
        if self.is_displaced or not is_clear:
            return False
        self._keyframes.append(current)
        if len(self._keyframes) > MAX_KEYFRAME_COUNT:
            del self._keyframes[1]
        return True


def _extract_keypoints(pyramid: ImagePyramid, circle: Circle) -> Keyframe:
    """Resample the circle to a disc, in which a stretched image too rotates rigidly."""
    thumbnail, _ = pyramid.get_thumbnail(DISC_SIDE * 2 // 3)
    scale = 2 * np.array(circle.radii) / DISC_SIDE
    to_normalized = np.c_[np.diag(scale), circle.center - scale * _DISC_CENTER]
    to_thumbnail = to_normalized * np.array(thumbnail.shape[::-1])[:, None]
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    disc = cv2.warpAffine(
        thumbnail, to_thumbnail, (DISC_SIDE, DISC_SIDE), None, flags, cv2.BORDER_REPLICATE
    )
    disc = cv2.createCLAHE(4, (4, 4)).apply(disc)
    orb = cv2.ORB.create(KEYPOINT_COUNT, nlevels=1, edgeThreshold=16)
    keypoints, descriptors = orb.detectAndCompute(disc, _DISC_MASK)
    points = np.reshape([keypoint.pt for keypoint in keypoints], (-1, 2))
    return Keyframe(points * scale + to_normalized[:, 2], descriptors)


def _estimate_rotation_degrees(first: Keyframe, second: Keyframe, circle: Circle) -> float | None:
    """Return the angle of the rotation between two views by RANSAC, or None without consensus."""
    matcher = cv2.BFMatcher(cv2.NORM_HAMMING, crossCheck=True)
    matches = matcher.match(first.descriptors, second.descriptors)
    if len(matches) < MIN_INLIER_COUNT:
        return None
    x_focal, y_focal = np.divide(circle.radii, np.pi / 2).tolist()
    lens = Lens((1, 1), circle.center, (x_focal, y_focal))
    before = lens.unproject(first.pixels[[match.queryIdx for match in matches]])
    after = lens.unproject(second.pixels[[match.trainIdx for match in matches]])
    min_cosine = math.cos(math.radians(MAX_RESIDUAL_DEGREES))
    is_static = (before * after).sum(1) > min_cosine
    samples = np.random.default_rng(0).integers(len(matches), size=(RANSAC_ITERATION_COUNT, 2))
    rotations = _compute_triads(after[samples]) @ _compute_triads(before[samples]).swapaxes(1, 2)
    is_inlier = ((rotations @ before.T) * after.T).sum(1) > min_cosine
    is_inlier = is_inlier[is_inlier.sum(1).argmax()]
    if is_inlier.sum() < MIN_INLIER_COUNT:
        return None
    if (is_static & ~is_inlier).sum() > MAX_STATIC_RATIO * is_inlier.sum():
        return 0.0
    # Kabsch's algorithm. SciPy's would add 22 MB to each detector process.
    left, _, right = np.linalg.svd(after[is_inlier].T @ before[is_inlier])
    left[:, 2] *= np.linalg.det(left @ right)
    return math.degrees(math.acos(np.clip((np.trace(left @ right) - 1) / 2, -1, 1)))


def _compute_triads(ray_pairs: Array) -> Array:
    """Return an orthonormal basis (N x 3 x 3) for each pair of unit rays (N x 2 x 3)."""
    first, second = ray_pairs[:, 0], ray_pairs[:, 1]
    axes = np.stack([first + second, first - second, np.cross(first, second)], 2)
    return axes / np.linalg.norm(axes, axis=1, keepdims=True).clip(1e-9)
