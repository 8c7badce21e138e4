"""Judges whether a camera's images show its room. Otherwise, they would give a wrong count."""

import math
from functools import cache
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from fisheye_perception.config.camera import CameraConfig
from fisheye_perception.detection.change_detector import (
    CHANGE_THRESHOLD,
    REFRESH_SECONDS,
    ImagePyramid,
)
from fisheye_perception.detection.circle_estimator import CircleEstimator
from fisheye_perception.detection.displacement import DisplacementDetector
from fisheye_perception.detection.layout import LayoutDetector
from fisheye_perception.detection.mask import GRID_SIDE, Mask, compute_grid_radii
from fisheye_perception.detection.visibility import (
    MAX_COVERED_FRACTION,
    DarkImageMonitor,
    OcclusionDetector,
)
from fisheye_perception.faults import Fault, FaultCode
from fisheye_perception.geometry.image_circle import Circle, find_circle
from fisheye_perception.geometry.lens import Lens
from fisheye_perception.io.frame import CameraFaultError
from fisheye_perception.io.freeze import FreezeDetector
from fisheye_perception.io.image_codec import IMAGE_SUFFIXES
from fisheye_perception.io.sources import is_video
from fisheye_perception.types import Array, BgrImage

THUMBNAIL_SIDE = 64
CENTER_RADIUS_FRACTION = 0.75
INSIDE_RIM_RADIUS_FRACTION = 0.85
MIN_EDGE_GRAY_LEVELS = 1.0
MIN_EDGE_CONTRAST = 0.03  # of the image's brightness
MIN_EDGE_FRACTION = 0.02
CONCLUSIVE_EDGE_FRACTION = 0.15  # more than a rim alone gives
CAPTION_ROW_COUNT = 12  # a camera prints its name and time even over a covered lens
# A clear view is checked again after this time, or as soon as this fraction of it has changed.
RECHECK_INTERVAL_SECONDS = 2.0
RECHECK_FRACTION = 0.8 * MAX_COVERED_FRACTION

_MESSAGES = {
    FaultCode.IMAGE_BLANK: "the image is blank: the lens is covered, or the room is dark",
    FaultCode.IMAGE_DARK: "the room is too dark to see, and unchanged since its lights went off",
    FaultCode.VIEW_OBSCURED: "a large part of the image is too dark or covered, so people may be "
    "missed",
    FaultCode.POSE_DRIFT: "the image shows that the camera has rotated; restore it, or renew its "
    "calibration, zones, lines and exclusions",
}


class _ClearView(NamedTuple):
    timestamp: float
    grid: Array
    region: Array
    mask: Mask | None


class ImageFaultDetector:
    """Checks one camera's images.

    Parameters
    ----------
    freeze_timeout
        Seconds of exact repeats after which the camera is frozen; 0 allows endless repeats.
    lens
        The camera's calibration, whose image circle the images must have.
    """

    def __init__(self, freeze_timeout: float, lens: Lens | None = None) -> None:
        self._freeze_detector = FreezeDetector(freeze_timeout)
        self.lens = lens
        self._displacement_detector: DisplacementDetector | None = None
        self.reset()

    @classmethod
    def from_config(cls, camera: CameraConfig) -> "ImageFaultDetector":
        """Return the camera's detector. A single image may repeat; a video's reader tests it."""
        source = camera.source or ""
        may_repeat = is_video(source) or Path(source).suffix.lower() in IMAGE_SUFFIXES
        return cls(0 if may_repeat else camera.freeze_timeout, camera.lens)

    def reset(self) -> None:
        """Discard all earlier images."""
        self._freeze_detector.reset()
        self._circle_estimator = CircleEstimator()
        self._circle_time = -math.inf
        self._shape: tuple[int, ...] = ()
        self._layout_detector = LayoutDetector(is_calibrated=self.lens is not None)
        self._occlusion_detector = OcclusionDetector()
        self._dark_image_monitor = DarkImageMonitor()
        self._clear_view: _ClearView | None = None
        if self._displacement_detector:
            self._displacement_detector = DisplacementDetector(self._displacement_detector.path)

    def reset_displacement(self, is_enabled: bool, keyframe_path: Path | None = None) -> None:
        """Take the stored or else the next view as the reference. POSE_DRIFT is off by default."""
        if self._displacement_detector and self._displacement_detector.is_displaced:
            self._occlusion_detector = OcclusionDetector()  # its texture is of the old view
        self._displacement_detector = DisplacementDetector(keyframe_path) if is_enabled else None

    def update(
        self, timestamp: float, pyramid: ImagePyramid, mask: Mask | None = None
    ) -> list[Fault]:
        """Return the faults of a usable image, and raise CameraFaultError for an unusable one."""
        grid = pyramid.get_grid(GRID_SIDE)
        if not self._is_still_clear(timestamp, pyramid, grid, mask):
            self._check_view(timestamp, pyramid, grid, mask)
        is_clear = self._clear_view is not None
        self._freeze_detector.update(timestamp, pyramid.image)
        codes = [] if is_clear else [FaultCode.VIEW_OBSCURED]
        if self._displacement_detector:
            self._displacement_detector.update(timestamp, pyramid, self._circle, is_clear)
            if self._displacement_detector.is_displaced:
                codes.append(FaultCode.POSE_DRIFT)
        return [Fault(code, _MESSAGES[code]) for code in codes]

    def _is_still_clear(
        self, timestamp: float, pyramid: ImagePyramid, grid: Array, mask: Mask | None
    ) -> bool:
        view = self._clear_view
        if not view or view.mask is not mask or pyramid.image.shape != self._shape:
            return False
        is_changed = cv2.absdiff(grid, view.grid)[view.region] > CHANGE_THRESHOLD
        is_recent = 0 <= timestamp - view.timestamp < RECHECK_INTERVAL_SECONDS
        return is_recent and bool(np.count_nonzero(is_changed) < RECHECK_FRACTION * len(is_changed))

    def _check_view(
        self, timestamp: float, pyramid: ImagePyramid, grid: Array, mask: Mask | None
    ) -> None:
        """Raise CameraFaultError if the image is unusable. Set `_clear_view` unless obscured."""
        self._clear_view = None
        if is_blank(pyramid.image):
            is_dark = self._dark_image_monitor.update(timestamp, pyramid, is_blank=True)
            raise _make_error(FaultCode.IMAGE_DARK if is_dark else FaultCode.IMAGE_BLANK)
        circle = self._update_circle(timestamp, pyramid)
        if mask:
            mask.require_region(circle)
        region = compute_grid_radii(circle) < INSIDE_RIM_RADIUS_FRACTION
        region &= mask.grid if mask else True
        is_obscured = self._occlusion_detector.update(timestamp, pyramid, region)
        if not is_obscured:
            self._dark_image_monitor.record_clear_view()
        elif self._dark_image_monitor.update(timestamp, pyramid, is_blank=False):
            raise _make_error(FaultCode.IMAGE_DARK)
        if layout := self._layout_detector.update(pyramid, circle, is_clear=not is_obscured):
            self._occlusion_detector = OcclusionDetector()  # it has learned the wrong layout
            self._circle_time = -math.inf
            message = f"the image is {layout}; select the camera's circular fisheye view"
            raise CameraFaultError(FaultCode.IMAGE_LAYOUT, message)
        if not is_obscured:
            self._clear_view = _ClearView(timestamp, grid, region, mask)

    def _update_circle(self, timestamp: float, pyramid: ImagePyramid) -> Circle:
        """Return the normalized circle. A moving crowd must not cause a search per image."""
        is_recent = 0 <= timestamp - self._circle_time < REFRESH_SECONDS
        if (
            not is_recent
            or self._occlusion_detector.is_obscured
            or pyramid.image.shape != self._shape
        ):
            self._circle_time = timestamp
            self._shape = height, width, _ = pyramid.image.shape
            circle = self._circle_estimator.update(timestamp, pyramid, 1, self.lens)
            self._circle = circle.scale(1 / width, 1 / height)
        return self._circle


def _make_error(code: FaultCode) -> CameraFaultError:
    return CameraFaultError(code, _MESSAGES[code])


def is_blank(image: BgrImage) -> bool:
    """Return whether `image` has no edges. A cover may be of any color, and translucent."""
    height, width = image.shape[:2]
    inscribed = Circle((width / 2, height / 2), (min(width, height) / 2,) * 2)
    if _compute_edge_fraction(image, inscribed, CENTER_RADIUS_FRACTION) > CONCLUSIVE_EDGE_FRACTION:
        return False  # the common case, without the cost of finding the circle
    circle = find_circle(image) or inscribed
    return _compute_edge_fraction(image, circle, INSIDE_RIM_RADIUS_FRACTION) < MIN_EDGE_FRACTION


def _compute_edge_fraction(image: BgrImage, circle: Circle, radius_fraction: float) -> float:
    """Return the fraction of edge pixels within `radius_fraction` of the circle's radius."""
    radii = np.multiply(circle.radii, radius_fraction)
    corners = np.round(circle.center + np.outer([-1, 1], radii))
    (left, top), (right, bottom) = corners.clip(0).astype(int)
    crop = cv2.resize(image[top:bottom, left:right], (4 * THUMBNAIL_SIDE, 4 * THUMBNAIL_SIDE))
    gray = cv2.cvtColor(crop, cv2.COLOR_BGR2GRAY).astype(np.float32)
    thumbnail = cv2.resize(gray, (THUMBNAIL_SIDE, THUMBNAIL_SIDE), interpolation=cv2.INTER_AREA)
    disc = _make_disc_mask(THUMBNAIL_SIDE)
    # The high-pass filter removes smooth gradients, and the threshold removes noise.
    high_pass = np.abs(thumbnail - cv2.GaussianBlur(thumbnail, (0, 0), 1.5)) * disc
    noise = np.median(np.abs(gray[::4, ::4] - gray[2::4, 2::4]))
    threshold = max(MIN_EDGE_GRAY_LEVELS, MIN_EDGE_CONTRAST * thumbnail[disc].mean(), noise)
    return float(np.sort((high_pass > threshold).sum(1))[:-CAPTION_ROW_COUNT].sum() / disc.sum())


@cache
def _make_disc_mask(side: int) -> Array:
    x, y = np.ogrid[:side, :side]
    return np.hypot(x + 0.5 - side / 2, y + 0.5 - side / 2) < 0.47 * side
