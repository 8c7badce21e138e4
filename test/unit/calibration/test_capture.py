import math
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.common import make_boxes

from fisheye_perception.calibration import capture
from fisheye_perception.calibration.capture import CalibrationDataset, capture_dataset
from fisheye_perception.config.loader import parse_room_config
from fisheye_perception.errors import InputError
from fisheye_perception.io.frame import DetectionFrame
from fisheye_perception.types import CameraObservation

BOXES = make_boxes([[5, 5, 5, 5, 0]])
RAW_CONFIG = {"cameras": {"a": {"topic": "/a"}, "b": {"topic": "/b"}}}
ROOM = parse_room_config(RAW_CONFIG, Path(), allow_uncalibrated=True)


def make_dataset(*frames):
    dataset = CalibrationDataset(["a", "b"], rate=2)
    for name, timestamp in frames:
        dataset.add_observation(name, CameraObservation(timestamp, BOXES))
    return dataset


def make_batch(timestamp, names="ab"):
    return [(name, DetectionFrame(timestamp, "frame", lambda: BOXES)) for name in names]


def test_frame_sets_are_sorted_and_start_with_first_camera():
    dataset = make_dataset(("b", 0), ("b", 0.6), ("b", 9), ("a", 3600), ("a", 0.5))

    names = [list(frame_set.observations) for frame_set in dataset.get_frame_sets()]

    assert names == [["a", "b"], ["b"], ["a"]]


def test_cameras_without_common_period_are_rejected():
    with pytest.raises(InputError, match="clocks synchronized"):
        make_dataset(("b", 0), ("b", 0.6), ("a", 3600)).get_frame_sets()


@pytest.mark.parametrize(
    ("size", "message"),
    [((64, 64), "a: its images change from 1024 x 1024 to 64 x 64"), ((0, 0), "a: .*`width`")],
)
def test_changed_or_unknown_image_size_is_rejected(size, message):
    observation = CameraObservation(2, make_boxes([[5, 5, 5, 5, 0]], size=size))

    with pytest.raises(InputError, match=message):
        make_dataset(("a", 0)).add_observation("a", observation)


@pytest.mark.parametrize("error", [KeyboardInterrupt(), InputError("truncated")])
def test_interrupt_or_read_error_keeps_captured_frames(error):
    def read_batches():
        yield make_batch(0)
        yield make_batch(0.5)
        raise error

    assert len(capture_dataset(ROOM, read_batches(), 60).get_frame_sets()) == 2


@pytest.fixture
def capture_live(monkeypatch):
    """A function that captures 3 s of endless input, in which `b` starts at the given time."""
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(capture, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def read_batches(start_time):
        for clock.now in count(0, 0.5):
            yield make_batch(clock.now, "ab" if clock.now >= start_time else "a")

    return lambda start_time: capture_dataset(ROOM, read_batches(start_time), math.inf, 3)


def test_live_duration_starts_when_every_camera_has_sent_a_frame(capture_live):
    assert capture_live(start_time=5).get_frame_sets()[-1].timestamp == 8


def test_live_capture_ends_when_a_camera_sends_nothing(capture_live):
    with pytest.raises(InputError, match="b: sent no frame"):
        capture_live(start_time=math.inf).get_frame_sets()
