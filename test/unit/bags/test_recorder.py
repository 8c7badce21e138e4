import itertools
import math
import threading
from contextlib import closing

import pytest
from support.bags import START_TIME, make_uncalibrated_room, read_bag_messages
from support.common import make_boxes, wait_until

from fisheye_perception.bags import messages
from fisheye_perception.bags import recorder as recorder_module
from fisheye_perception.bags.messages import SerializedMessage
from fisheye_perception.bags.recorder import MAX_QUEUED_PER_CAMERA, Recorder, RecordingWindow
from fisheye_perception.bags.writer import BagWriter
from fisheye_perception.errors import InputError


@pytest.fixture(autouse=True)
def _disable_polling_delay(monkeypatch):
    monkeypatch.setattr(recorder_module, "POLL_INTERVAL_SECONDS", 0)


def filter_events(window, events):
    """Pass (receive time, camera, timestamp) events, and return the accepted ones' last two."""
    accepted = []
    for now, name, timestamp in events:
        accepted += window.update(now, SerializedMessage(name, "", "", timestamp, b""))
    return [(message.camera_name, message.timestamp) for message in accepted]


def make_image_message(name, period):
    timestamp = START_TIME + period / 2
    data = messages.serialize_jpeg(timestamp, "", b"")
    return SerializedMessage(name, f"/{name}", messages.COMPRESSED_IMAGE_TYPE, timestamp, data)


def make_box_message(period):
    timestamp = START_TIME + period / 2
    data = messages.serialize_boxes(timestamp, "", make_boxes([]))
    return SerializedMessage("a", "/a", messages.BOX_ARRAY_TYPE, timestamp, data)


def make_recorder(camera_names, clock_step=0.05):
    return Recorder(make_uncalibrated_room(camera_names), itertools.count(0, clock_step).__next__)


def run_recorder(recorder, path, duration=math.inf, is_stopped=False):
    """Return the number of recorded messages by topic."""
    stop_event = threading.Event()
    if is_stopped:
        stop_event.set()
    with closing(BagWriter(path, "mcap")) as bag:
        recorder.run(bag, duration, stop_event)
    return {topic: len(recorded) for topic, recorded in read_bag_messages(path).items()}


def test_window_passes_only_complete_frame_sets():
    window = RecordingWindow("ab", rate=2, duration=1)
    events = [(t / 2, name, t / 2) for t in range(9) for name in "ab" if name == "a" or t > 2]
    assert filter_events(window, events) == [("a", 1.5), ("b", 1.5), ("a", 2), ("b", 2)]
    assert window.is_finished(2)


def test_window_loses_nothing_to_missing_camera_or_clock_offset():
    window = RecordingWindow("abc", rate=2, duration=10)
    offsets = {"a": 0, "b": 3600}
    events = [(t / 2, name, t / 2 + offsets[name]) for t in range(30) for name in "ab"]
    assert filter_events(window, events) == [event[1:] for event in events[:40]]
    assert (window.is_finished(5), window.is_finished(20)) == (False, True)


def test_recorder_stops_after_duration(tmp_path):
    recorder = make_recorder("a b")
    for period, name in itertools.product(range(10), "ab"):
        recorder.on_message(make_image_message(name, period))
    assert run_recorder(recorder, tmp_path / "bag", duration=2) == {"/a": 4, "/b": 4}


def test_recorder_without_messages_reports_causes_and_leaves_no_bag(tmp_path):
    recorder = make_recorder("a b")
    recorder.timeout_causes["a"] = lambda: "no publisher"
    with pytest.raises(InputError, match="14 s: no publisher; b sends no images; no bag was made"):
        run_recorder(recorder, tmp_path / "bag")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("duration", [1, 20])
def test_recorder_logs_missing_camera_once(tmp_path, caplog, duration):
    recorder = make_recorder("a b")
    recorder.on_message(make_image_message("a", 0))
    assert run_recorder(recorder, tmp_path / "bag", duration) == {"/a": 1}
    assert caplog.text.count("b sends no images") == 1


def test_full_queue_drops_images_with_warning(tmp_path, caplog):
    recorder = make_recorder("a")
    for period in range(MAX_QUEUED_PER_CAMERA + 3):
        recorder.on_message(make_image_message("a", period))
    counts = run_recorder(recorder, tmp_path / "bag", is_stopped=True)
    assert counts == {"/a": MAX_QUEUED_PER_CAMERA}
    assert "3 images were dropped" in caplog.text


def test_full_queue_keeps_detections(tmp_path):
    recorder = make_recorder("a")
    for period in range(MAX_QUEUED_PER_CAMERA + 3):
        recorder.on_message(make_box_message(period))
    counts = run_recorder(recorder, tmp_path / "bag", is_stopped=True)
    assert counts == {"/a": MAX_QUEUED_PER_CAMERA + 3}


def test_stop_records_delayed_detections_but_no_later_subscription_message(tmp_path):
    def read_delayed_messages():
        wait_until(lambda: not recorder.is_running)
        recorder.on_message(make_box_message(1))
        yield make_box_message(0)

    recorder = make_recorder("a")
    recorder.start_reader(read_delayed_messages())
    assert run_recorder(recorder, tmp_path / "bag", is_stopped=True) == {"/a": 1}


def test_reader_error_is_raised_and_preserves_earlier_messages(tmp_path):
    def read_failing_messages():
        yield make_image_message("a", 0)
        raise InputError("the model failed")

    recorder = make_recorder("a", clock_step=0)
    recorder.start_reader(read_failing_messages())
    with pytest.raises(InputError, match="the model failed; the earlier messages are saved"):
        run_recorder(recorder, tmp_path / "bag")
    assert len(read_bag_messages(tmp_path / "bag")["/a"]) == 1
