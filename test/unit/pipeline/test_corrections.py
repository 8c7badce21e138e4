"""Corrections through a live pipeline, with a fake clock."""

import json
import stat

import cv2
import numpy as np
import pytest
from support.common import make_boxes
from support.corrections import (
    CHAIR,
    COAT,
    ROOM_IMAGE,
    CorrectionHarness,
    draw_person,
    make_box_request,
)
from support.frames import make_single_camera_room

from fisheye_perception.detection import correction_file
from fisheye_perception.detection.correction_file import get_corrections_path
from fisheye_perception.detection.correction_requests import CorrectionAction, CorrectionRequest
from fisheye_perception.errors import InputError
from fisheye_perception.faults import FaultCode
from fisheye_perception.timing import get_camera_timeout
from fisheye_perception.tracking.tracker import Tracker
from fisheye_perception.types import Status

LIST = CorrectionRequest()
ADD_ALL = CorrectionRequest(CorrectionAction.ADD_ALL)
REMOVE_ALL = CorrectionRequest(CorrectionAction.REMOVE_ALL)


@pytest.fixture(autouse=True)
def _use_own_state_directory(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))


@pytest.fixture
def harness():
    harness = CorrectionHarness()
    assert harness.run_for(2).count == 2
    return harness


@pytest.fixture
def corrected(harness):
    harness.send_request(make_box_request(CHAIR))
    return harness


@pytest.fixture
def path(harness):
    return get_corrections_path(harness.room, "a")


def test_corrected_box_leaves_the_count_in_the_next_frame(corrected):
    assert corrected.run_for(0.2).count == 1


def test_delayed_detections_are_corrected_after_their_delay():
    harness = CorrectionHarness(make_single_camera_room(rate=5, repp_delay=1))
    assert harness.run_for(3).count == 2
    harness.send_request(make_box_request(CHAIR))
    assert harness.run_for(2).count == 1


def test_person_at_the_corrected_position_is_counted_until_they_leave(corrected):
    corrected.run_for(1)
    corrected.image = draw_person(ROOM_IMAGE, CHAIR)
    assert corrected.run_for(1).count == 2
    assert not corrected.send_request(LIST).corrections[0].is_active
    corrected.image = ROOM_IMAGE
    assert corrected.run_for(2).count == 1


def test_neighbor_of_an_unchanged_object_is_counted(corrected):
    corrected.rows = [CHAIR, (135, 128, 40, 50, 0, 0.9)]
    assert corrected.run_for(3).count == 1
    assert corrected.send_request(LIST).corrections[0].is_active


@pytest.mark.parametrize("gain", [0.5, np.linspace(0.6, 1, 256)[:, None], (0.7, 0.85, 1)])
def test_correction_tolerates_lighting_and_compression(corrected, gain):
    image = (ROOM_IMAGE * gain).astype(np.uint8)
    corrected.image = cv2.imdecode(
        cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, 40])[1], 1
    )
    assert corrected.run_for(2).count == 1


def test_correction_applies_at_another_resolution(corrected):
    corrected.image = cv2.resize(ROOM_IMAGE, None, fx=2, fy=2)
    corrected.rows = np.multiply([CHAIR, COAT], [2, 2, 2, 2, 1, 1])
    assert corrected.run_for(2).count == 1


def test_empty_room_covers_boxes_that_flicker(harness):
    harness.rows = [(*CHAIR[:5], 0.15)]
    harness.run_for(3)
    harness.send_request(ADD_ALL)
    harness.rows = [CHAIR, COAT]
    assert harness.run_for(2).count == 0


def test_empty_room_omits_boxes_from_long_ago(harness):
    harness.rows = [CHAIR]
    harness.run_for(11)
    assert len(harness.send_request(ADD_ALL).corrections) == 1


def test_repeated_request_adds_nothing(harness):
    assert harness.send_request(ADD_ALL) == harness.send_request(ADD_ALL)


@pytest.mark.parametrize(("is_corrected", "expected_total"), [(False, 1), (True, 0)])
def test_corrected_track_gives_no_line_crossing(is_corrected, expected_total):
    """A track that is merely lost passes its id to a similar person across the line."""
    lines = {"door": {"picture": [[0.5, 0.1], [0.5, 0.9]]}}
    harness = CorrectionHarness(make_single_camera_room(rate=5, lines=lines))
    harness.image = cv2.cvtColor(ROOM_IMAGE[..., 0] // 4 + 128, cv2.COLOR_GRAY2BGR) * (
        ROOM_IMAGE > 0
    )
    harness.rows = [CHAIR]
    harness.run_for(2)
    if is_corrected:
        harness.send_request(make_box_request(CHAIR))
    else:
        harness.rows = []
    assert harness.run_for(5).count == 0
    harness.rows = [(160, *CHAIR[1:])]
    occupancy = harness.run_for(3)
    assert occupancy.count == 1
    assert occupancy.lines[0].total_in + occupancy.lines[0].total_out == expected_total


def test_measured_box_with_a_score_of_zero_deletes_no_track():
    tracker = Tracker()
    for index in range(10):
        tracker.update(index / 5, make_boxes([CHAIR[:5]], score=0.9))
    assert len(tracker.update(2, make_boxes([CHAIR[:5]], score=0))) == 1


def test_removed_correction_restores_the_count(corrected):
    first, second = corrected.send_request(make_box_request(COAT)).corrections
    result = corrected.send_request(CorrectionRequest(CorrectionAction.REMOVE, ids=(first.id,)))
    assert result.corrections == [second]
    assert corrected.run_for(2).count == 1


@pytest.mark.usefixtures("corrected")
@pytest.mark.parametrize(("is_live", "expected_count"), [(True, 1), (False, 2)])
def test_stored_corrections_apply_only_to_a_live_pipeline(is_live, expected_count):
    assert CorrectionHarness(is_live=is_live).run_for(1).count == expected_count


@pytest.mark.usefixtures("corrected")
def test_file_is_private_and_holds_only_a_descriptor(path):
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    [entry] = json.loads(path.read_text())["corrections"]
    assert entry.keys() == {"id", "timestamp", "xywha", "descriptor"}
    assert len(bytes.fromhex(entry["descriptor"])) == 128


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "Invalid JSON"),
        (b"\xff\x00", "Invalid JSON"),
        (b'{"version": 2, "objects": []}', "version"),
        (b'{"version": 1, "corrections": [{"id": "a"}]}', "corrections.0.timestamp"),
    ],
)
def test_invalid_file_degrades_the_count_and_is_not_overwritten(corrected, path, content, cause):
    path.write_bytes(content)
    occupancy = corrected.run_for(1)
    assert (occupancy.count, occupancy.status) == (2, Status.DEGRADED)
    [fault] = corrected.pipeline.get_faults(corrected.now, corrected.now)
    assert fault.code == FaultCode.CORRECTIONS_INVALID
    assert f"{path}: {cause}" in fault.detail
    with pytest.raises(InputError, match="file is invalid"):
        corrected.send_request(ADD_ALL)
    assert path.read_bytes() == content


def test_restored_file_applies_without_a_restart(corrected, path):
    content = path.read_bytes()
    path.write_bytes(content[:-9])
    corrected.run_for(1)
    path.write_bytes(content)
    occupancy = corrected.run_for(4)
    assert (occupancy.count, occupancy.status) == (1, Status.OK)


def test_remove_all_keeps_an_invalid_file_under_another_name(corrected, path):
    path.write_text("{")
    assert corrected.send_request(REMOVE_ALL) == ([], "")
    assert [copy.read_text() for copy in path.parent.glob("*.invalid")] == ["{"]


def test_request_above_the_limit_changes_nothing(harness, monkeypatch):
    monkeypatch.setattr(correction_file, "MAX_CORRECTIONS", 1)
    with pytest.raises(InputError, match="2 corrections, more than the limit of 1"):
        harness.send_request(ADD_ALL)
    assert harness.run_for(1).count == 2


def test_unwritable_state_directory_is_reported(harness, path):
    path.parent.touch()
    with pytest.raises(InputError, match="cannot be written"):
        harness.send_request(ADD_ALL)


@pytest.mark.parametrize("row", [(300, 9, 9, 9, 0), (9, 9, 0, 9, 0), (9, 9, 9, 9, np.nan)])
def test_invalid_box_is_refused(harness, row):
    with pytest.raises(InputError, match="`box` is"):
        harness.send_request(make_box_request(row))


def test_silent_camera_can_be_listed_but_not_corrected(corrected):
    corrected.now += 60
    with pytest.raises(InputError, match="not live"):
        corrected.send_request(ADD_ALL)
    assert len(corrected.send_request(LIST).corrections) == 1


def test_camera_can_be_corrected_during_a_slow_inference(harness):
    harness.now += 1.5 * get_camera_timeout(harness.room.rate)
    assert len(harness.send_request(ADD_ALL).corrections) == 2


def test_paused_room_cannot_be_corrected(harness):
    harness.pipeline.set_paused(True, harness.now)
    with pytest.raises(InputError, match="paused"):
        harness.send_request(ADD_ALL)
