"""RAPiD's preprocessing and postprocessing."""

import cv2
import numpy as np

from fisheye_perception.detection.backends.base import DetectorBackend, Network
from fisheye_perception.detection.change_detector import ImagePyramid
from fisheye_perception.detection.nms import select_candidates, suppress_duplicates
from fisheye_perception.types import Array, BgrImage

RAPID_CONFIG_KEYS = frozenset({"rapid_size"})


def convert_to_input(image: BgrImage) -> Array:
    """Return `image` in the network's layout: RGB x height x width, from 0 to 1."""
    return cv2.dnn.blobFromImage(image, 1 / 255, swapRB=True)[0]


class Letterbox:
    """`square` is black, with `image` at its center, resized to a longer side of `side` pixels."""

    def __init__(self, image: BgrImage, side: int) -> None:
        size = np.array(image.shape[1::-1])
        width, height = np.maximum(size * side // size.max(), 1).tolist()
        left, top = (side - width) // 2, (side - height) // 2
        interpolation = cv2.INTER_AREA if size.max() > side else cv2.INTER_LINEAR
        self.square = np.zeros((side, side, 3), np.uint8)
        resized = cv2.resize(image, (width, height), interpolation=interpolation)
        self.square[top : top + height, left : left + width] = resized
        scale = side / size.max()
        self._scale = np.array([width / size[0], height / size[1], scale, scale, 1])
        self._shift = np.array([left, top, 0, 0, 0])

    def to_square(self, xywha: Array) -> Array:
        """Return the image's boxes (N x 5) in the pixels of `square`."""
        return xywha * self._scale + self._shift

    def decode_detections(self, output: Array, min_score: float) -> Array:
        """Return the network's `output` (N x 6), filtered as published, in the image's pixels."""
        output = select_candidates(output[np.isfinite(output).all(1)], min_score).astype(float)
        output = suppress_duplicates(output)
        return np.c_[(output[:, :5] - self._shift) / self._scale, output[:, 5]]


class RapidBackend(DetectorBackend):
    """Runs RAPiD on single images, in either engine."""

    def __init__(self, network: Network, side: int) -> None:
        self._network = network
        self._side = side

    def update(self, timestamp: float, pyramid: ImagePyramid) -> list[Array]:
        """Return the result for this image."""
        letterbox = Letterbox(pyramid.image, self._side)
        output = self._network(convert_to_input(letterbox.square))
        return [letterbox.decode_detections(output, self._min_score)]
