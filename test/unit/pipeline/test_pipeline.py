from contextlib import closing
from functools import partial
from threading import Event

import numpy as np
import pytest
from support.common import make_boxes
from support.frames import BLACK_IMAGE, TWO_PEOPLE_MODEL, make_frame, make_single_camera_room

from fisheye_perception.bags import messages
from fisheye_perception.bags.reader import BagReader
from fisheye_perception.bags.recorder import Recorder
from fisheye_perception.bags.writer import BagWriter
from fisheye_perception.faults import FaultCode
from fisheye_perception.io.frame import CameraFaultError, DetectionFrame, Frame
from fisheye_perception.pipeline.pipeline import Pipeline
from fisheye_perception.types import Status


def make_pipeline(**overrides):
    return Pipeline(make_single_camera_room(**overrides), model=TWO_PEOPLE_MODEL)


def make_batches(start, end, content=None):
    return [[("a", make_frame(time, content))] for time in np.arange(start, end, 0.5)]


def get_counts(results):
    return [(result.occupancy.timestamp, result.occupancy.count) for result in results]


@pytest.mark.parametrize("repp_delay", [None, 3])
def test_gap_in_a_recording_gives_one_unknown_result(repp_delay):
    results = make_pipeline(repp_delay=repp_delay).run(make_batches(0, 1) + make_batches(9, 10))
    assert get_counts(results) == [(0, 2), (0.5, 2), (2, None), (9, 2), (9.5, 2)]


def test_blank_frames_give_one_unknown_result_per_period():
    batches = make_batches(0, 1) + make_batches(1, 3.5, BLACK_IMAGE) + make_batches(3.5, 4)
    expected = [(0, 2), (0.5, 2), (2, None), (2.5, None), (3, None), (3.5, 2)]
    assert get_counts(make_pipeline().run(batches)) == expected


def test_recording_that_is_blank_from_the_start_is_never_counted_as_empty():
    results = list(make_pipeline().run(make_batches(0, 4, BLACK_IMAGE)))
    assert {result.occupancy.status for result in results} == {Status.UNKNOWN}


def test_gap_clears_the_capacity_alert():
    results = make_pipeline(capacity=1).run(make_batches(0, 3) + make_batches(9, 10))
    alerts = [result.occupancy.over_capacity for result in results]
    assert alerts == [False] * 4 + [True] * 2 + [False] * 3


def test_offset_camera_clock_in_a_recording_is_no_gap(demo_room):
    offsets = {"camera_1": 3600, "camera_2": 3600, "camera_3": 0}
    batches = [
        [(name, DetectionFrame(time + offset, name, lambda: make_boxes([])))]
        for time in np.arange(0, 5, 0.5)
        for name, offset in offsets.items()
    ]
    results = Pipeline(demo_room, image_cameras=[]).run(batches)
    assert {result.occupancy.status for result in results} == {Status.DEGRADED}


def test_live_silence_times_out_at_the_wall_time():
    pipeline = make_pipeline()
    assert get_counts(pipeline.update([("a", make_frame(100))], 0, 100)) == [(100, 2)]
    assert pipeline.check_timeout(1, 101) == []
    assert get_counts(pipeline.check_timeout(2, 102)) == [(102, None)]
    assert get_counts(pipeline.update([], 4, 104)) == [(104, None)]


def test_paused_pipeline_detects_nothing():
    detections = []
    room = make_single_camera_room()
    pipeline = Pipeline(room, model=TWO_PEOPLE_MODEL, on_detections=lambda *a: detections.append(a))
    pipeline.set_paused(True, 0)
    assert list(pipeline.run(make_batches(0, 4))) == detections == []


def test_reset_repeats_the_counts_with_new_ids():
    pipeline = make_pipeline()
    first = list(pipeline.run(make_batches(0, 2)))
    pipeline.reset()
    second = list(pipeline.run(make_batches(0, 2)))
    assert get_counts(second) == get_counts(first)
    assert [person.id for person in second[-1].fusion.people] == [3, 4]


def make_dark_batches():
    """Two seconds of an empty room, three of darkness, and one of a change in the darkness."""

    def raise_fault(code):
        raise CameraFaultError(code, "a fault")

    frames = [DetectionFrame(100 + index / 2, "", lambda: make_boxes([])) for index in range(4)]
    for index, code in enumerate([FaultCode.IMAGE_DARK] * 6 + [FaultCode.IMAGE_BLANK] * 2, 4):
        frames.append(Frame(100 + index / 2, "", partial(raise_fault, code)))
    return [[("a", frame)] for frame in frames]


def test_dark_recording_of_an_empty_room_is_zero_until_the_image_changes():
    expected = [(time, 0) for time in (100, 100.5, 101, 101.5, 103.5, 104, 104.5)]
    results = make_pipeline().run(make_dark_batches())
    assert get_counts(results) == [*expected, (105, None), (105.5, None)]


def test_bag_of_detections_replays_the_status_of_its_images(tmp_path, caplog):
    def record_detections(name, detections):
        data = messages.serialize_boxes(detections.timestamp, "", detections.boxes)
        fields = f"/{room.name}/a/detections", messages.BOX_ARRAY_TYPE, detections.timestamp, data
        recorder.on_message(messages.SerializedMessage(name, *fields))

    room = make_single_camera_room()
    recorder = Recorder(room)
    callbacks = {"on_detections": record_detections, "on_faults": recorder.on_faults}
    expected = list(Pipeline(room, model=TWO_PEOPLE_MODEL, **callbacks).run(make_dark_batches()))
    (stop_event := Event()).set()
    with closing(BagWriter(tmp_path / "bag", "mcap")) as bag:
        recorder.run(bag, np.inf, stop_event)
    caplog.clear()

    results = Pipeline(room, []).run(BagReader(tmp_path / "bag", room).read_frame_batches())

    assert [result.occupancy for result in results] == [result.occupancy for result in expected]
    assert "a: a fault" in caplog.messages


def test_inference_that_outlasts_the_camera_timeout_is_no_outage():
    pipeline = make_pipeline()
    for start_time in (0, 5, 10):
        get_time = iter([start_time, start_time + 5]).__next__
        results = pipeline.update_live([("a", make_frame(start_time))], get_time, start_time)
        results += pipeline.check_timeout(start_time + 5, start_time + 5)
        assert get_counts(results) == [(start_time, 2)]
        assert pipeline.get_faults(start_time + 5, start_time + 5) == []
    assert get_counts(pipeline.check_timeout(17, 17)) == [(17, None)]
