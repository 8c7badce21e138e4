"""A live pipeline whose detector reports the boxes that a test sets, in images that it draws."""

from functools import partial

import cv2
import numpy as np
from support.dashboards import DashboardHarness
from support.frames import make_frame, make_single_camera_room, make_textured_image

from fisheye_perception.dashboard.camera_view import store_detections, store_result
from fisheye_perception.detection.backends.base import DetectorBackend, LoadedModel
from fisheye_perception.detection.correction_requests import CorrectionAction, CorrectionRequest
from fisheye_perception.pipeline.pipeline import Pipeline

IMAGE_SIDE = 256
ROOM_IMAGE = make_textured_image(0)
CHAIR = (100, 128, 40, 50, 0, 0.9)
COAT = (190, 128, 30, 50, 20, 0.9)


def make_box_request(row):
    xywha = (*(value / IMAGE_SIDE for value in row[:4]), row[4])
    return CorrectionRequest(CorrectionAction.ADD_BOX, xywha)


def draw_person(image, row):
    """Return a copy of the image with a dark body and a light head in the box."""
    x, y, width, height = map(int, row[:4])
    image = cv2.ellipse(image.copy(), ((x, y), (0.7 * width, 0.8 * height), 0), (60, 40, 30), -1)
    return cv2.circle(image, (x, y - height // 4), width // 6, (150, 170, 210), -1)


class CorrectionHarness:
    """Each period gives every camera `image` with new noise, in which `rows` are detected."""

    def __init__(self, room=None, is_live=True, **pipeline_options):
        self.room = room or make_single_camera_room(rate=5)
        self.image = ROOM_IMAGE
        self.rows = [CHAIR, COAT]
        self.now = 1000.0
        self.on_result = lambda _: None
        self._rng = np.random.default_rng(0)
        harness = self

        class Backend(DetectorBackend):
            def update(self, timestamp, pyramid):
                return [np.reshape(harness.rows, (-1, 6)).astype(float)]

        model = LoadedModel(Backend)
        self.pipeline = Pipeline(self.room, is_live=is_live, model=model, **pipeline_options)

    def run_for(self, seconds):
        """Return the last occupancy."""
        for _ in range(round(seconds * self.room.rate)):
            self.now += 1 / self.room.rate
            noise = self._rng.integers(-4, 5, self.image.shape, np.int16)
            image = (self.image + noise * (self.image > 0)).clip(0, 255).astype(np.uint8)
            frames = [(name, make_frame(self.now, image)) for name in self.room.image_cameras]
            for result in self.pipeline.update(frames, self.now, self.now):
                self.on_result(result)
        return self.pipeline.fusion_stage.occupancy

    def send_request(self, request, camera_name="a"):
        return self.pipeline.detection_stages[camera_name].edit_corrections(request, self.now)


def create_dashboard(directory, room_yaml="rate: 5\ncameras: {a: {topic: /a}}\n"):
    """Return a `DashboardHarness`, and the `CorrectionHarness` that it shows and corrects."""
    dashboard = DashboardHarness(
        directory,
        room_yaml,
        correction_client=lambda name, request: harness.send_request(request, name),
    )
    cache = dashboard.topic_cache
    harness = CorrectionHarness(
        dashboard.load_room(), on_detections=partial(store_detections, cache)
    )

    def publish_result(result):
        store_result(cache, result)
        dashboard.occupancy = result.occupancy

    harness.on_result = publish_result
    harness.run_for(1)
    return dashboard, harness
