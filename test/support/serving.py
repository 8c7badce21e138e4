"""Rooms for `fisheye serve`, and a model whose speed and failures a test controls."""

import threading

import numpy as np
from support.common import make_still_camera_config, save_room

from fisheye_perception.detection.backends.base import DetectorBackend


class ScriptedBackend(DetectorBackend):
    """Detects one person. It blocks while `may_run` is clear, and raises `error` if that is set."""

    def __init__(self):
        self.may_run = threading.Event()
        self.may_run.set()
        self.is_blocked = False
        self.error = None

    def update(self, timestamp, pyramid):
        self.is_blocked = not self.may_run.is_set()
        self.may_run.wait()
        if self.error:
            raise self.error
        return [np.array([[512.0, 300.0, 60.0, 120.0, 0.0, 0.95]])]


def save_still_room(directory, name="lab", **keys):
    """Save a room whose one camera repeats an image, and whose outputs take that as live."""
    cameras = {"door": {"source": make_still_camera_config(directory)["source"]}}
    raw_config = {"name": name, "rate": 4, "recordings_as_live": True, "dashboard": False}
    return save_room(directory, raw_config | {"cameras": cameras} | keys, name)
