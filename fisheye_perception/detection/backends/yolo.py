"""Runs an Ultralytics export: an oriented model on the image, and a plain one on projections."""

from functools import partial

import cv2
import numpy as np

from fisheye_perception.detection.backends.base import DetectorBackend
from fisheye_perception.detection.backends.compact import (
    BOX_MARGIN,
    DetectionRegion,
    get_downscale_factor,
)
from fisheye_perception.detection.backends.tiles import detect_in_tiles
from fisheye_perception.detection.change_detector import ImagePyramid
from fisheye_perception.detection.circle_estimator import CircleEstimator
from fisheye_perception.detection.nms import merge_detections
from fisheye_perception.detection.yolo_network import YoloNetwork
from fisheye_perception.geometry.boxes import align_boxes
from fisheye_perception.geometry.dewarp import CenterPatch, Projection, Strip
from fisheye_perception.geometry.image_circle import Circle
from fisheye_perception.io.image_codec import normalize_brightness
from fisheye_perception.types import Array

# In input heights, so that the export's size sets the resolution, and the tile count is constant.
RING_WIDTH = 3.2  # makes the strip one input high
WRAP_MARGIN = 0.2  # half the width of someone close to the camera
CIRCLE_DIAMETER = 1.5  # the projections resolve little more


class OrientedYoloBackend(DetectorBackend):
    """Runs an `obb` model on the whole fisheye image, as it was trained."""

    def __init__(self, network: YoloNetwork) -> None:
        self._network = network

    def update(self, timestamp: float, pyramid: ImagePyramid) -> list[Array]:
        """Return the result for this image."""
        [detections] = self._network.detect_people([pyramid.image], self._min_score)
        # The model may call either side the width. Color histograms need the height along the body.
        offsets = detections[:, :2] - np.divide(pyramid.image.shape[1::-1], 2)
        radial_degrees = np.degrees(np.arctan2(offsets[:, 0], -offsets[:, 1]))
        return [np.c_[align_boxes(detections[:, :5], radial_degrees), detections[:, 5]]]


class UprightYoloBackend(DetectorBackend):
    """Runs a `detect` model on tiles of the strip and on the center patch."""

    def __init__(self, network: YoloNetwork) -> None:
        self._network = network
        self._circle_estimator = CircleEstimator()
        self._projections: dict[Circle, list[tuple[Projection, DetectionRegion]]] = {}

    @property
    def min_image_side(self) -> int:
        """The pixels that the image's shorter side should keep when it is downscaled."""
        return round(CIRCLE_DIAMETER * self._network.input_size[1])

    def update(self, timestamp: float, pyramid: ImagePyramid) -> list[Array]:
        """Return the result for this image."""
        image, gain = normalize_brightness(pyramid.image)
        if gain != 1:
            pyramid = ImagePyramid(image)
        circle = self._circle_estimator.update(timestamp, pyramid, gain, self._lens)
        scale = 1 / get_downscale_factor(circle, self.min_image_side)
        image = cv2.resize(image, None, None, scale, scale, cv2.INTER_AREA)
        if (circle := circle.scale(scale, scale)) not in self._projections:
            self._projections = {circle: self._create_projections(circle)}
        network = partial(self._network.detect_people, min_score=self._min_score)
        parts = [
            detect_in_tiles(network, image, projection, region, self._network.input_size[0])
            for projection, region in self._projections[circle]
        ]
        detections = merge_detections(np.concatenate(parts))
        detections[:, :4] *= BOX_MARGIN[:4] / scale
        return [detections[detections[:, 5] >= self._min_score]]

    def _create_projections(self, circle: Circle) -> list[tuple[Projection, DetectionRegion]]:
        width, height = self._network.input_size
        strip = Strip(circle, round(RING_WIDTH * height), 93, 17, round(WRAP_MARGIN * height))
        patch = CenterPatch(circle, min(width, height))
        return [(strip, DetectionRegion(21)), (patch, DetectionRegion(0, 26))]
