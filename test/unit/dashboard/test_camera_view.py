from dataclasses import replace

import numpy as np
import pytest
from support.counted_frames import JPEG, make_result, store_frame
from support.dashboards import DashboardHarness

from fisheye_perception.dashboard import camera_view
from fisheye_perception.dashboard.state import MAX_CACHED_FRAMES
from fisheye_perception.detection.retractions import make_retractions
from fisheye_perception.types import CameraObservation

STATE_PATH = "/api/state?camera=door&image=1"


@pytest.fixture
def dashboard(tmp_path):
    dashboard = DashboardHarness(tmp_path)
    dashboard.occupancy = make_result(1.0).occupancy
    dashboard.client.get(STATE_PATH)
    return dashboard


def store_image(dashboard, timestamp, jpeg):
    dashboard.topic_cache.store_frame(("image", "door"), timestamp, jpeg)


def test_boxes_separate_counted_people_from_rejected_tracks_and_detections(dashboard):
    store_frame(dashboard.topic_cache, 1.0)

    state = dashboard.client.get(STATE_PATH).json

    boxes = [(box["xywha"][0], box["person_id"]) for box in state["image"]["boxes"]]
    assert boxes == [(100, 7), (300, None), (500, None)]
    assert state["positions"]["people"] == [[7, 0.125, 0.5]]


def test_retraction_is_not_a_rejected_box(dashboard):
    store_frame(dashboard.topic_cache, 1.0)
    retraction = make_retractions([[500, 300, 60, 90, 0]], (800, 600))
    camera_view.store_detections(dashboard.topic_cache, "door", CameraObservation(1.0, retraction))

    assert len(dashboard.client.get(STATE_PATH).json["image"]["boxes"]) == 2


def test_image_waits_for_the_boxes_of_its_frame(dashboard):
    store_frame(dashboard.topic_cache, 1.0)
    store_image(dashboard, 1.5, b"newer")

    image = dashboard.client.get(STATE_PATH).json["image"]

    assert image["timestamp"] == 1.0
    assert dashboard.client.get(f"/api/image?camera=door&frame={image['frame']}").data == JPEG
    assert dashboard.client.get("/api/image?camera=door").data == b"newer"


def test_latest_image_has_no_boxes_when_the_counted_frame_has_expired(dashboard):
    store_frame(dashboard.topic_cache, 1.0)
    expired_frame = dashboard.client.get(STATE_PATH).json["image"]["frame"]
    for index in range(MAX_CACHED_FRAMES):
        store_image(dashboard, 2.0 + index, b"newer")

    image = dashboard.client.get(STATE_PATH).json["image"]

    assert (image["frame"], image["boxes"]) == ("", None)
    assert dashboard.client.get(f"/api/image?camera=door&frame={expired_frame}").status_code == 404


def test_repeated_timestamp_is_the_newest_frame(dashboard):
    for timestamp in (1.0, 2.0, 1.0):
        store_frame(dashboard.topic_cache, timestamp)

    assert dashboard.client.get(STATE_PATH).json["image"]["timestamp"] == 1.0


def test_image_has_no_boxes_when_count_is_unknown(dashboard):
    store_frame(dashboard.topic_cache, 1.0)
    dashboard.occupancy = dashboard.occupancy.as_unknown(2.0)

    assert dashboard.client.get(STATE_PATH).json["image"]["boxes"] is None


def test_boxes_need_the_token(dashboard):
    store_frame(dashboard.topic_cache, 1.0)

    image = dashboard.app.test_client().get(STATE_PATH).json["image"]

    assert list(image) == ["unavailable_reason"]


def test_image_is_not_encoded_unless_requested(tmp_path):
    detections = replace(make_result(1.0).observations["door"], image=np.zeros(0))  # not encodable
    cache = DashboardHarness(tmp_path).topic_cache

    camera_view.store_detections(cache, "door", detections)

    assert cache.request_topic(("image", "door"), 10).values == {}
