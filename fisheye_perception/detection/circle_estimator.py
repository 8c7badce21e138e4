"""Follows a camera's image circle through changes of lighting and resolution."""

import math
from contextlib import suppress

import cv2
import numpy as np

from fisheye_perception.detection import change_detector
from fisheye_perception.detection.change_detector import ImagePyramid
from fisheye_perception.errors import InputError
from fisheye_perception.geometry.image_circle import Circle, find_circle, has_scene_outside
from fisheye_perception.geometry.lens import Lens
from fisheye_perception.types import Array

MIN_CIRCLE_CHANGE = 0.02  # of the radius. Smaller changes are noise, and would move every box.
SCENE_CHANGE_FRACTION = 0.1  # of the thumbnail's pixels
MIN_BRIGHTNESS_RATIO = 0.5  # against the brightest image so far; a darker one hides the rim


class CircleEstimator:
    """Takes the circle from the calibrated lens, or else from the images."""

    def __init__(self) -> None:
        self._circle = Circle.from_image_size((0, 0))
        self._size = (0, 0)
        self._max_brightness = 0.0
        self._last_search_time = -math.inf
        self._last_search_thumbnail = np.zeros((0, 0), np.uint8)

    def update(
        self, timestamp: float, pyramid: ImagePyramid, gain: float, lens: Lens | None
    ) -> Circle:
        """Return the circle, in the pixels of the image, which has been brightened by `gain`."""
        image = pyramid.image
        thumbnail, _ = pyramid.get_thumbnail()
        size = (image.shape[1], image.shape[0])
        if size != self._size:
            self._size = size
            self._circle = Circle.from_image_size(size)
            self._max_brightness = 0
        elif not self._is_search_due(timestamp, thumbnail):
            return self._circle
        self._last_search_time = timestamp
        self._last_search_thumbnail = thumbnail
        if lens:
            with suppress(InputError):  # another aspect ratio, which the fusion reports
                self._circle = Circle.from_lens(lens.resize(size))
                return self._circle
        brightness = float(thumbnail.mean()) / gain
        default = Circle.from_image_size(size)
        is_default = self._circle == default
        is_contradicted = not is_default and has_scene_outside(image, self._circle)
        if is_contradicted or brightness >= MIN_BRIGHTNESS_RATIO * self._max_brightness:
            circle = find_circle(image) or (default if is_contradicted else self._circle)
            if is_default or circle.get_distance(self._circle) >= MIN_CIRCLE_CHANGE:
                self._circle = circle
        self._max_brightness = max(brightness, self._max_brightness)
        return self._circle

    def _is_search_due(self, timestamp: float, thumbnail: Array) -> bool:
        if not 0 <= timestamp - self._last_search_time < change_detector.REFRESH_SECONDS:
            return True
        differences = cv2.absdiff(thumbnail, self._last_search_thumbnail)
        is_changed = differences > change_detector.CHANGE_THRESHOLD
        return bool(is_changed.mean() >= SCENE_CHANGE_FRACTION)
