import math
from dataclasses import replace

import cv2
import numpy as np
import pytest
from diagnostic_msgs.msg import DiagnosticStatus, KeyValue
from std_msgs.msg import Header
from support.common import make_boxes

from fisheye_perception.bags.messages import boxes_from_message
from fisheye_perception.faults import Fault, FaultCode
from fisheye_perception.ros import conversions
from fisheye_perception.ros.diagnostics import faults_from_status, make_status
from fisheye_perception.types import FEATURE_LENGTHS, LineTotals, Occupancy, Status, ZoneState

HEADER = conversions.make_header(12.5, "frame")
FAULTS = [
    Fault(FaultCode.IMAGE_BLANK, "blank", "door"),
    Fault(FaultCode.CONFIG_INVALID, "not applied", detail="line 3"),
]


@pytest.mark.parametrize("names", [(), ("ch",), ("dl",), ("dl", "ch")])
def test_box_features_follow_the_histogram_and_round_trip(rng, names):
    features = {name: rng.random((2, FEATURE_LENGTHS[name]), np.float32) for name in names}
    histograms = rng.random((2, 16), np.float32)
    boxes = replace(make_boxes([[9, 9, 5, 5, 0]] * 2), appearance=histograms, features=features)

    message = conversions.boxes_to_message(HEADER, boxes)

    assert list(message.boxes[1].appearance[:16]) == histograms[1].tolist()
    restored = boxes_from_message(message)
    np.testing.assert_equal(restored.appearance, histograms)
    np.testing.assert_equal(dict(restored.features), features)


def test_clockwise_box_has_negative_theta():
    message = conversions.boxes_to_message(HEADER, make_boxes([[50, 50, 10, 40, 30]]))

    (detection,) = conversions.tracks_to_detections_2d(message).detections

    corners = cv2.boxPoints(((50, 50), (10, 40), 30))  # OpenCV rotates clockwise
    assert corners[corners[:, 1].argsort()[:2], 0].mean() > 50  # the top is to the right
    assert (detection.bbox.center.theta, detection.bbox.size_y) == pytest.approx((-math.pi / 6, 40))


@pytest.mark.parametrize("is_known", [True, False])
def test_occupancy_round_trips(is_known):
    zones = (ZoneState("desk", 3, 2, True, 1.5, 4.0), ZoneState("uncovered"))
    occupancy = Occupancy(12.5, Status.DEGRADED, 0, ("a",), zones, (LineTotals("door", 7, 4),), 9)
    occupancy = occupancy if is_known else occupancy.as_unknown(12.5)

    message = conversions.occupancy_to_message(HEADER, occupancy)

    assert message.occupancy.count == (0 if is_known else -1)
    assert conversions.occupancy_from_message(message) == occupancy


@pytest.mark.parametrize(("header", "expected"), [(HEADER, 12.5), (Header(frame_id="frame"), 99)])
def test_frame_uses_receive_time_only_for_a_zero_stamp(header, expected):
    frame = conversions.frame_from_message(conversions.jpeg_to_message(header, b""), 99.0)

    assert frame.timestamp == expected
    assert frame.header == conversions.make_header(expected, "frame")


def test_camera_info_has_zero_k_for_another_aspect_ratio(demo_room):
    lens = demo_room.cameras["camera_1"].lens

    assert conversions.lens_to_camera_info(HEADER, lens, (512, 512)).k[0] == lens.focal[0] / 2
    assert not conversions.lens_to_camera_info(HEADER, lens, (512, 300)).k.any()


def test_faults_round_trip_through_a_status():
    status = make_status(FAULTS, False, {"handled": 3})

    assert status.level == DiagnosticStatus.WARN
    assert KeyValue(key="fault.0.code", value="image_blank") in status.values
    assert faults_from_status(status) == FAULTS


def test_unknown_fault_code_is_ignored():
    status = make_status(FAULTS, False, {})
    status.values[0].value = "from_a_later_release"

    assert faults_from_status(status) == FAULTS[1:]


def test_pause_hides_other_faults_and_the_error_level():
    paused = Fault(FaultCode.PAUSED, "paused")

    status = make_status([*FAULTS, paused], True, {})

    assert (status.level, faults_from_status(status)) == (DiagnosticStatus.WARN, [paused])
