"""Faults, clocks, timeouts and the pause, on a fake clock."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support.common import make_boxes, read_demo_config, read_demo_labels

from fisheye_perception.config.loader import parse_room_config
from fisheye_perception.faults import Fault, FaultCode, FaultReport
from fisheye_perception.pipeline.fusion_stage import FusionStage
from fisheye_perception.types import CameraObservation, LineTotals, Status

CAMERAS = ("camera_1", "camera_2", "camera_3")
LABELS = {name: read_demo_labels(name) for name in CAMERAS}
PERSON_COUNT = len(set().union(*(LABELS[name][0].boxes.ids for name in CAMERAS)))
PERIOD_SECONDS = 0.5
EPOCH = 1.8e9


def make_room(**overrides):
    raw_config = read_demo_config() | {"capacity": None, "zones": {}, "lines": {}} | overrides
    return parse_room_config(raw_config, Path())


class LiveRoom:
    """A live stage whose cameras repeat the labels of the demo's first frame."""

    def __init__(self, **overrides):
        self.stage = FusionStage(make_room(**overrides), is_live=True)
        self.now = 0.0
        self.boxes = {name: LABELS[name][0].boxes for name in CAMERAS}
        self.clock_offsets = dict.fromkeys(CAMERAS, 0)
        self.fault_codes = {}  # by camera

    def set_empty(self):
        self.boxes = dict.fromkeys(CAMERAS, make_boxes([]))

    def send_tracks(self, camera_names=CAMERAS, duration=4):
        occupancies = []
        for _ in range(round(duration / PERIOD_SECONDS)):
            self.now += PERIOD_SECONDS
            results = []
            for name, code in self.fault_codes.items():
                report = FaultReport(EPOCH + self.now, (Fault(code, "a fault", name),))
                results += self.stage.update_faults(name, report, self.now, EPOCH + self.now)
            for name in camera_names:
                timestamp = EPOCH + self.now + self.clock_offsets[name]
                tracks = CameraObservation(timestamp, self.boxes[name])
                results += self.stage.update(name, tracks, self.now, EPOCH + self.now)
            results += self.stage.check_timeout(self.now, EPOCH + self.now)
            occupancies += [result.occupancy for result in results]
        return occupancies

    def get_faults(self):
        return {(f.code, f.camera) for f in self.stage.get_faults(self.now, EPOCH + self.now)}


@pytest.fixture
def room():
    room = LiveRoom()
    room.send_tracks()
    return room


def test_status_is_unknown_before_the_first_tracks():
    room = LiveRoom()
    assert room.send_tracks([]) == []
    assert (room.stage.occupancy.status, room.stage.occupancy.count) == (Status.UNKNOWN, None)
    assert room.get_faults() == {(FaultCode.CAMERA_MISSING, name) for name in CAMERAS}


def test_all_cameras_give_one_ok_result_per_period(room):
    assert [(o.status, o.count) for o in room.send_tracks()] == [(Status.OK, PERSON_COUNT)] * 8
    assert room.get_faults() == set()


def test_status_is_degraded_when_one_camera_times_out(room):
    occupancy = room.send_tracks(CAMERAS[:2])[-1]
    assert (occupancy.status, occupancy.live_cameras) == (Status.DEGRADED, CAMERAS[:2])
    assert room.get_faults() == {(FaultCode.CAMERA_MISSING, "camera_3")}


def test_count_is_none_once_when_all_cameras_time_out(room):
    start_time = EPOCH + room.now
    (occupancy,) = room.send_tracks([])
    assert (occupancy.status, occupancy.count) == (Status.UNKNOWN, None)
    assert occupancy.timestamp - start_time == 2


def test_timeout_releases_pending_results_before_unknown(room):
    assert room.send_tracks(CAMERAS[:1], duration=0.5) == []
    assert [o.count for o in room.send_tracks([])] == [PERSON_COUNT, None]


@pytest.mark.parametrize("order", [CAMERAS, CAMERAS[::-1]])
def test_first_result_after_an_outage_has_all_cameras(room, order):
    room.send_tracks([])
    assert room.send_tracks(order)[0].status == Status.OK


def test_backlog_after_an_outage_is_dropped(room):
    room.send_tracks([], duration=10)
    for name in CAMERAS:
        old_tracks = CameraObservation(EPOCH + room.now - 9, room.boxes[name])
        assert room.stage.update(name, old_tracks, room.now, EPOCH + room.now) == []
    assert room.send_tracks()[0].timestamp == EPOCH + room.now - 3.5


def test_outage_clears_the_capacity_alert():
    room = LiveRoom(capacity=1)
    assert room.send_tracks()[-1].over_capacity
    assert room.get_faults() == {(FaultCode.OVER_CAPACITY, None)}
    room.send_tracks([])
    assert [o.over_capacity for o in room.send_tracks()] == [False] * 4 + [True] * 4


@pytest.mark.parametrize("offset", [5, -5])
def test_camera_with_an_offset_clock_is_left_out(room, offset):
    room.clock_offsets["camera_2"] = offset
    occupancy = room.send_tracks(duration=8)[-1]
    assert (occupancy.status, occupancy.timestamp) == (Status.DEGRADED, EPOCH + room.now)
    assert occupancy.live_cameras == ("camera_1", "camera_3")
    assert (FaultCode.CLOCK_OFFSET, "camera_2") in room.get_faults()


def test_clock_offset_within_the_camera_timeout_degrades_the_status():
    room = LiveRoom(rate=0.25)
    room.clock_offsets["camera_2"] = 5
    occupancy = room.send_tracks(duration=30)[-1]
    assert (occupancy.status, occupancy.live_cameras) == (Status.DEGRADED, CAMERAS)


@pytest.mark.parametrize("jump", [-60, 86400])
def test_counting_continues_when_every_clock_jumps(room, jump):
    room.clock_offsets = dict.fromkeys(CAMERAS, jump)
    occupancy = room.send_tracks(duration=8)[-1]
    assert (occupancy.status, occupancy.count) == (Status.OK, PERSON_COUNT)
    assert occupancy.timestamp == EPOCH + room.now + jump


def test_other_resolution_is_rescaled(room):
    boxes = room.boxes["camera_2"]
    xywha = boxes.xywha * [2, 2, 2, 2, 1]
    room.boxes["camera_2"] = replace(boxes, xywha=xywha, image_size=(2048, 2048))
    assert {(o.status, o.count) for o in room.send_tracks()} == {(Status.OK, PERSON_COUNT)}


def test_camera_with_another_aspect_ratio_is_left_out_until_it_matches(room):
    room.boxes["camera_2"] = make_boxes([], size=(1024, 720))
    assert room.send_tracks()[-1].live_cameras == ("camera_1", "camera_3")
    assert (FaultCode.LENS_MISMATCH, "camera_2") in room.get_faults()
    assert room.stage.dropped_count == 8
    room.boxes["camera_2"] = LABELS["camera_2"][0].boxes
    assert room.send_tracks()[-1].status == Status.OK
    assert room.get_faults() == set()


def test_displaced_camera_is_left_out():
    cameras = read_demo_config()["cameras"]
    cameras["camera_3"]["pose"]["yaw"] += 25
    room = LiveRoom(cameras=cameras)
    for index in range(0, 160, 2):
        room.boxes = {name: LABELS[name][index].boxes for name in CAMERAS}
        (occupancy,) = room.send_tracks(duration=PERIOD_SECONDS)
    assert (occupancy.status, occupancy.live_cameras) == (Status.DEGRADED, CAMERAS[:2])
    assert room.get_faults() == {(FaultCode.POSE_DRIFT, "camera_3")}


def test_missing_remote_camera_names_its_host_as_a_cause():
    cameras = read_demo_config()["cameras"]
    cameras["camera_3"]["host"] = "edge"
    room = LiveRoom(cameras=cameras, host="main")
    room.send_tracks(CAMERAS[:2])
    assert (FaultCode.HOST_UNREACHABLE, None) in room.get_faults()


def test_pause_gives_no_count_until_it_is_lifted(room):
    (result,) = room.stage.set_paused(True, EPOCH + room.now)
    assert (result.occupancy.paused, result.occupancy.count) == (True, None)
    assert room.send_tracks() == []
    assert room.get_faults() == {(FaultCode.PAUSED, None)}
    (result,) = room.stage.set_paused(False, EPOCH + room.now)
    assert not result.occupancy.paused
    assert room.send_tracks()[0].count == PERSON_COUNT


def test_reset_while_unknown_publishes_zero_totals():
    room = LiveRoom(lines={"door": {"floor": [[0, 0], [2, 0]]}})
    (result,) = room.stage.reset_counts(EPOCH)
    assert result.occupancy.lines == (LineTotals("door"),)


def test_new_config_applies_to_the_next_result(room):
    square = np.multiply([[-1, -1], [1, -1], [1, 1], [-1, 1]], 50).tolist()
    new_room = make_room(capacity=3, zones={"all": {"floor": square}})
    assert room.stage.apply_config(new_room, EPOCH + room.now) == []
    occupancy = room.send_tracks()[0]
    assert (occupancy.capacity, occupancy.zones[0].count) == (3, PERSON_COUNT)


def get_states(occupancies):
    return {(occupancy.status, occupancy.count) for occupancy in occupancies}


def make_dark_room(**overrides):
    """Return a room that was seen empty, and whose cameras report darkness from here on."""
    room = LiveRoom(**overrides)
    room.set_empty()
    room.send_tracks()
    room.fault_codes = dict.fromkeys(CAMERAS, FaultCode.IMAGE_DARK)
    return room


def test_obscured_view_degrades_the_status_while_it_lasts(room):
    room.fault_codes = {"camera_2": FaultCode.VIEW_OBSCURED}
    assert get_states(room.send_tracks()) == {(Status.DEGRADED, PERSON_COUNT)}
    assert room.get_faults() == {(FaultCode.VIEW_OBSCURED, "camera_2")}
    room.fault_codes = {}
    assert room.send_tracks()[-1].status == Status.OK
    assert room.get_faults() == set()


def test_report_of_a_later_frame_does_not_degrade_delayed_tracks(room):
    fault = Fault(FaultCode.VIEW_OBSCURED, "a fault", "camera_2")
    room.stage.update_faults("camera_2", FaultReport(EPOCH + room.now + 2, (fault,)), room.now)
    statuses = [occupancy.status for occupancy in room.send_tracks(duration=2)]
    assert statuses == [Status.OK] * 3 + [Status.DEGRADED]


@pytest.mark.parametrize(
    ("displaced", "expected"), [(CAMERAS[2:], CAMERAS[:2]), (CAMERAS, CAMERAS)]
)
def test_camera_that_reports_its_displacement_is_left_out_unless_all_do(room, displaced, expected):
    room.fault_codes = dict.fromkeys(displaced, FaultCode.POSE_DRIFT)
    occupancy = room.send_tracks()[-1]
    assert (occupancy.status, occupancy.live_cameras) == (Status.DEGRADED, expected)
    assert room.get_faults() == {(FaultCode.POSE_DRIFT, name) for name in displaced}


def test_cause_of_a_missing_remote_camera_is_named_instead_of_its_host():
    cameras = read_demo_config()["cameras"]
    cameras["camera_3"]["host"] = "edge"
    room = LiveRoom(cameras=cameras, host="main")
    room.fault_codes = {"camera_3": FaultCode.IMAGE_LAYOUT}
    assert room.send_tracks(CAMERAS[:2])[-1].status == Status.DEGRADED
    assert {code for code, _ in room.get_faults()} == {"image_layout", "camera_missing"}


def test_empty_room_stays_zero_in_the_dark():
    room = make_dark_room(zones=read_demo_config()["zones"])
    occupancies = room.send_tracks([], duration=60)
    assert get_states(occupancies) == {(Status.DEGRADED, 0)}
    assert np.diff([o.timestamp for o in occupancies]).tolist() == [PERIOD_SECONDS] * 116
    assert {zone.count for zone in occupancies[-1].zones} == {0}
    assert (FaultCode.IMAGE_DARK, "camera_1") in room.get_faults()


def test_desk_of_an_empty_room_stays_free_in_the_dark():
    room = make_dark_room(desks={"desk": {"floor": [0, 0]}}, desk_hold="10 s")
    assert room.send_tracks([], duration=15)[-1].free_desk_count == 1
    room.fault_codes = {}
    assert {o.free_desk_count for o in room.send_tracks()} == {1}


def test_desk_of_displaced_cameras_is_unknown_by_day_and_in_the_dark():
    room = LiveRoom(desks={"desk": {"floor": [0, 0]}}, desk_hold="10 s")
    room.set_empty()
    assert room.send_tracks(duration=12)[-1].free_desk_count == 1
    room.fault_codes = dict.fromkeys(CAMERAS, FaultCode.POSE_DRIFT)
    assert room.send_tracks()[-1].free_desk_count is None
    room.fault_codes = dict.fromkeys(CAMERAS, FaultCode.IMAGE_DARK)
    occupancy = room.send_tracks([], duration=15)[-1]
    assert (occupancy.count, occupancy.free_desk_count) == (0, None)


def test_occupied_room_is_unknown_in_the_dark(room):
    room.fault_codes = dict.fromkeys(CAMERAS, FaultCode.IMAGE_DARK)
    assert get_states(room.send_tracks([])) == {(Status.UNKNOWN, None)}


def test_people_who_fade_with_the_light_are_not_an_empty_room(room):
    room.fault_codes = dict.fromkeys(CAMERAS, FaultCode.VIEW_OBSCURED)
    room.set_empty()
    assert room.send_tracks(duration=30)[-1].count == 0
    room.fault_codes = dict.fromkeys(CAMERAS, FaultCode.IMAGE_DARK)
    assert get_states(room.send_tracks([])) == {(Status.UNKNOWN, None)}


def test_empty_room_stays_zero_through_dusk():
    room = make_dark_room()
    room.fault_codes = dict.fromkeys(CAMERAS, FaultCode.VIEW_OBSCURED)
    room.send_tracks()
    room.fault_codes = dict.fromkeys(CAMERAS, FaultCode.IMAGE_DARK)
    assert get_states(room.send_tracks([])) == {(Status.DEGRADED, 0)}


@pytest.mark.parametrize("code", [FaultCode.IMAGE_BLANK, None], ids=["change", "outage"])
def test_dark_room_is_unknown_for_good_after_an_interruption(code):
    room = make_dark_room()
    room.send_tracks([])
    del room.fault_codes["camera_2"]
    room.fault_codes |= {"camera_2": code} if code else {}
    assert room.send_tracks([])[-1].status == Status.UNKNOWN
    room.fault_codes["camera_2"] = FaultCode.IMAGE_DARK
    assert room.send_tracks([]) == []


def test_corrupt_frame_does_not_end_a_dark_rooms_zero():
    room = make_dark_room()
    room.send_tracks([])
    room.fault_codes["camera_2"] = FaultCode.INPUT_INVALID
    assert get_states(room.send_tracks([], PERIOD_SECONDS)) == {(Status.DEGRADED, 0)}


def test_pause_ends_a_dark_rooms_zero():
    room = make_dark_room()
    room.send_tracks([])
    for is_paused in (True, False):
        room.stage.set_paused(is_paused, EPOCH + room.now)
    assert room.send_tracks([]) == []
