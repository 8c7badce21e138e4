"""Sampling, image faults and delayed output, on a fake clock."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
from support.frames import (
    BLACK_IMAGE,
    TWO_PEOPLE_MODEL,
    make_frame,
    make_single_camera_room,
    make_textured_image,
)

from fisheye_perception.faults import FaultCode
from fisheye_perception.io.frame import Frame
from fisheye_perception.pipeline.detection_stage import DetectionStage

LEFT_HALF = [[0, 0], [0.5, 0], [0.5, 1], [0, 1]]


def make_stage(camera=None, **overrides):
    return DetectionStage(make_single_camera_room(camera, **overrides), "a", TWO_PEOPLE_MODEL)


def send_frames(stage, timestamps, content=None):
    """Return the timestamps of the output. A frame is received at its timestamp."""
    return [o.timestamp for t in timestamps for o in stage.update(make_frame(t, content), t)]


def get_fault_codes(stage, now):
    return [fault.code for fault in stage.get_faults(now)]


def test_only_the_first_frame_of_a_period_is_loaded():
    stage = make_stage()
    assert send_frames(stage, [0, 0.2, 0.4, 0.6]) == [0, 0.6]
    assert stage.update(Frame(0.8, "skipped.jpg", lambda: pytest.fail("loaded")), 0.8) == []


def test_slightly_late_frame_is_dropped():
    assert send_frames(make_stage(), [10, 11, 10.5, 11.5]) == [10, 11, 11.5]


def test_backward_time_jump_restarts_sampling():
    assert send_frames(make_stage(), [10, 10.5, 2, 2.5]) == [10, 10.5, 2, 2.5]


def test_observation_carries_its_frames_header():
    frame = replace(make_frame(0), header="header")
    assert [o.header for o in make_stage().update(frame, 0)] == ["header"]


def test_silence_is_a_timeout_fault():
    stage = make_stage()
    send_frames(stage, [0])
    assert get_fault_codes(stage, 1.5) == []
    assert get_fault_codes(stage, 1.6) == [FaultCode.INPUT_TIMEOUT]


def test_constant_timestamps_are_a_fault():
    stage = make_stage()
    observations = [o for now in range(4) for o in stage.update(make_frame(7), now)]
    assert len(observations) == 1
    assert get_fault_codes(stage, 3) == [FaultCode.TIMESTAMP_STALLED]


@pytest.mark.parametrize(
    ("content", "code"),
    [(BLACK_IMAGE, FaultCode.IMAGE_BLANK), (b"\xff\xd8 truncated", FaultCode.INPUT_INVALID)],
    ids=["blank", "corrupt"],
)
def test_unusable_image_is_a_fault_until_a_usable_one_arrives(content, code):
    stage = make_stage()
    assert send_frames(stage, [0, 0.5], content) == []
    assert get_fault_codes(stage, 0.5) == [code]
    assert stage.dropped_count == 2
    assert send_frames(stage, [1]) == [1]
    assert get_fault_codes(stage, 1) == []


def test_repeated_image_is_a_fault_after_the_freeze_timeout():
    stage = make_stage({"frozen_after": 2})
    assert send_frames(stage, np.arange(0, 4, 0.5), make_textured_image(0)) == [0, 0.5, 1, 1.5]
    assert get_fault_codes(stage, 3.5) == [FaultCode.IMAGE_FROZEN]


def make_zone(points, **keys):
    return {"zones": {"desk": {"picture": points, **keys}}}


def bump_camera(stage, image):
    """Return the timestamps of the output, around a quarter turn of the camera at 10 s."""
    rotated = cv2.rotate(image, cv2.ROTATE_90_CLOCKWISE)
    return send_frames(stage, [0], image) + send_frames(stage, [10], rotated)


def test_bumped_camera_still_counts_and_reports_its_fault(demo_image):
    stage = make_stage(**make_zone(LEFT_HALF))
    reports = []
    stage.on_faults = reports.append
    assert bump_camera(stage, demo_image) == [0, 10]
    assert get_fault_codes(stage, 10) == [FaultCode.POSE_DRIFT]
    assert [(report.timestamp, report.faults[0].camera) for report in reports] == [(10, "a")]


def test_bump_is_no_fault_if_nothing_relies_on_the_view(demo_image):
    stage = make_stage()
    bump_camera(stage, demo_image)
    assert get_fault_codes(stage, 10) == []


@pytest.mark.parametrize(
    ("changes", "expected"),
    [(make_zone(LEFT_HALF[:3]), []), (make_zone(LEFT_HALF, capacity=3), [FaultCode.POSE_DRIFT])],
    ids=["redrawn", "new_capacity"],
)
def test_only_a_redrawn_shape_accepts_the_bumped_view(demo_image, changes, expected):
    stage = make_stage(**make_zone(LEFT_HALF))
    bump_camera(stage, demo_image)
    stage.apply_config(make_single_camera_room(**changes))
    send_frames(stage, [20], cv2.rotate(demo_image, cv2.ROTATE_90_CLOCKWISE))
    assert get_fault_codes(stage, 20) == expected


def test_exclusion_of_the_whole_image_gives_no_observation():
    stage = make_stage()
    send_frames(stage, [0])
    whole_image = [[0, 0], [1, 0], [1, 1], [0, 1]]
    stage.apply_config(make_single_camera_room({"exclude": {"all": whole_image}}))
    assert send_frames(stage, [1]) == []
    assert get_fault_codes(stage, 1) == [FaultCode.IMAGE_EXCLUDED]


def test_paused_stage_loads_no_image():
    stage = make_stage()
    stage.is_paused = True
    assert stage.update(Frame(0, "private.jpg", lambda: pytest.fail("loaded")), 0) == []
    assert get_fault_codes(stage, 9) == []


def test_delayed_results_of_a_silent_camera_keep_their_delay():
    stage = make_stage(repp_delay=3)
    assert send_frames(stage, np.arange(0, 5, 0.5)) == [0, 0.5, 1, 1.5]
    outputs = {now: [o.timestamp for o in stage.check_timeout(now)] for now in (6, 6.5, 7, 9)}
    assert outputs == {6: [], 6.5: [2, 2.5, 3, 3.5], 7: [4], 9: [4.5]}


def test_flush_returns_all_delayed_results():
    stage = make_stage(repp_delay=3)
    assert send_frames(stage, [0, 0.5]) == []
    assert [observation.timestamp for observation in stage.flush()] == [0, 0.5]


@pytest.mark.parametrize(
    ("changes", "expected_scores"),
    [({"min_score": 0.7}, [0.9]), ({"camera": {"exclude": {"window": LEFT_HALF}}}, [0.6])],
    ids=["min_score", "exclusion"],
)
def test_new_config_applies_to_the_next_frame(changes, expected_scores):
    stage = make_stage()
    assert stage.update(make_frame(0), 0)[0].boxes.scores.tolist() == [0.9, 0.6]
    stage.apply_config(make_single_camera_room(**changes))
    assert stage.update(make_frame(1), 1)[0].boxes.scores.tolist() == expected_scores
