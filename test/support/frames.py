"""A model that needs no network, and frames for it."""

from pathlib import Path

import cv2
import numpy as np

from fisheye_perception.config.loader import parse_room_config
from fisheye_perception.detection.backends.base import DetectorBackend, LoadedModel
from fisheye_perception.io.frame import Frame

BLACK_IMAGE = np.zeros((256, 256, 3), np.uint8)


class TwoPeopleBackend(DetectorBackend):
    """Detects one person in each half of the image, with scores of 0.9 and 0.6."""

    def update(self, timestamp, pyramid):
        return [np.array([[70, 128, 20, 40, 90, 0.9], [190, 128, 20, 40, 90, 0.6]], float)]


TWO_PEOPLE_MODEL = LoadedModel(TwoPeopleBackend)


def make_single_camera_room(camera=None, **overrides):
    raw_config = {"cameras": {"a": {"topic": "/a"} | (camera or {})}} | overrides
    return parse_room_config(raw_config, Path())


def make_textured_image(seed):
    tiles = np.random.default_rng(seed).integers(256, size=(16, 16, 3), dtype=np.uint8)
    disc = cv2.circle(np.zeros_like(BLACK_IMAGE), (128, 128), 126, (1, 1, 1), cv2.FILLED)
    return cv2.resize(tiles, (256, 256), interpolation=cv2.INTER_CUBIC) * disc


def make_frame(timestamp, content=None):
    """By default, the image is different for each timestamp."""
    content = make_textured_image(round(timestamp * 1000)) if content is None else content
    return Frame(timestamp, f"{timestamp}.jpg", lambda: content)
