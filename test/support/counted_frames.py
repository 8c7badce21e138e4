"""A frame of the camera `door`: a counted person, a rejected track and a rejected detection."""

from dataclasses import replace

import numpy as np

from fisheye_perception.dashboard import camera_view
from fisheye_perception.io.image_codec import encode_jpeg
from fisheye_perception.types import (
    Boxes,
    CameraObservation,
    FusionResult,
    Occupancy,
    Person,
    RoomResult,
    Status,
)

JPEG = encode_jpeg(np.full((600, 800, 3), 128, np.uint8))


def make_detections(offset=0):
    rows = [[x + offset, 300, 60, 90, 0] for x in (100, 300, 500)]
    return Boxes.from_arrays(rows, [0.9, 0.5, 0.2], (800, 600))


def make_result(timestamp, offset=0):
    tracks = replace(make_detections(offset)[:2], ids=np.array([7, 8]))
    person = Person(7, np.zeros(2), np.eye(2), np.zeros(2), {"door": 7})
    return RoomResult(
        Occupancy(timestamp, Status.OK, 1, ("door",)),
        FusionResult([person], {"door": tracks}),
        observations={"door": CameraObservation(timestamp, tracks)},
    )


def store_frame(cache, timestamp, offset=0):
    """Store the frame as a running room does, with its boxes `offset` pixels to the right."""
    for topic_type in ("image", "detections", "counted"):
        cache.request_topic((topic_type, "door"), 0)
    detections = CameraObservation(timestamp, make_detections(offset), JPEG)
    camera_view.store_detections(cache, "door", detections)
    camera_view.store_result(cache, make_result(timestamp, offset))
