"""The reader's thread runs on a simulated clock, so no test waits."""

import itertools
import math
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest
from support.common import wait_until

from fisheye_perception.errors import InputError
from fisheye_perception.io import frame_reader
from fisheye_perception.io.frame import Frame
from fisheye_perception.io.frame_reader import FrameReader, PlaybackSchedule

START_TIME = 1_700_000_000


@pytest.fixture(autouse=True)
def _replace_time_module(monkeypatch):
    """`Simulation.start` replaces its two functions."""
    clocks = SimpleNamespace(time=time.time, monotonic=time.monotonic)
    monkeypatch.setattr(frame_reader, "time", clocks)


class Simulation:
    """Runs a reader until `end_time`. Time advances only in waits and in the test's code."""

    def __init__(self, end_time=math.inf):
        self.now = 0.0
        self.wall_offset = START_TIME
        self.frames = []
        self.ages = []
        self.on_frame = self.consume_frame
        self._end_time = end_time
        self._started = threading.Event()
        self._finished = threading.Event()

    def get_wall_time(self):
        return self.now + self.wall_offset

    def start(self, source, rate, loop=True):
        wait_for_event = self._wait_for_event

        class SimulatedReader(FrameReader):
            def _wait_until(self, deadline):
                return not wait_for_event(self._stop_event, deadline - self._get_time())

        frame_reader.time.time = self.get_wall_time
        frame_reader.time.monotonic = lambda: self.now
        schedule = PlaybackSchedule.from_sources([source], START_TIME, rate, loop)
        self.reader = SimulatedReader(source, rate, schedule, self._handle_frame)
        self._started.set()

    def run(self, source, rate):
        self.start(source, rate)
        assert self._finished.wait(20)

    def consume_frame(self):
        self.frames.append(frame := self.reader.pop_frame())
        self.ages.append(self.get_wall_time() - frame.timestamp)

    def _handle_frame(self):
        self._started.wait()
        self.on_frame()
        self._wait_for_event(threading.Event(), 0)

    def _wait_for_event(self, event, timeout):
        self._started.wait()
        self.now += max(timeout, 0)
        if self.now > self._end_time:
            self.reader.stop()
            self._finished.set()
        return event.is_set()


def make_recording(frame_count, fps):
    frames = [Frame(index / fps, f"{index}.jpg", bytes) for index in range(frame_count)]
    return SimpleNamespace(
        frame_count=frame_count, duration=frame_count / fps, read_frames=lambda: iter(frames)
    )


class FakeStream:
    """A 10 fps camera that buffers the unread frames of a connection without limit."""

    frame_count = None

    def __init__(self, simulation, get_frame_limit=lambda connection_index: None, error=None):
        self.connect_times = []
        self._simulation = simulation
        self._get_frame_limit = get_frame_limit
        self._error = error

    def read_frames(self):
        simulation = self._simulation
        frame_limit = self._get_frame_limit(len(self.connect_times))
        self.connect_times.append(simulation.now)
        for capture_time in itertools.islice(itertools.count(simulation.now, 0.1), frame_limit):
            simulation.now = max(simulation.now, capture_time)
            yield Frame(capture_time + simulation.wall_offset, "", bytes)
            simulation.now += 0.1  # the link is no faster than the camera
        if self._error:
            raise self._error


def test_recording_loops_on_clock_grid():
    simulation = Simulation(end_time=1.6)
    simulation.run(make_recording(8, fps=8), rate=4)
    assert [frame.image_id for frame in simulation.frames] == list("0246024")
    assert [frame.timestamp - START_TIME for frame in simulation.frames] == list(np.arange(7) / 4)
    assert set(simulation.ages) == {0}


def test_schedule_restarts_recordings_after_longest():
    sources = [make_recording(3, fps=4), make_recording(9, fps=4), FakeStream(None)]
    assert PlaybackSchedule.from_sources(sources, 10.1, 2, True) == PlaybackSchedule(10.5, 2.5)


def test_reader_keeps_only_newest_frame():
    simulation = Simulation()
    simulation.on_frame = lambda: None
    simulation.start(make_recording(4, fps=4), rate=4, loop=False)
    wait_until(lambda: simulation.reader.error_message == "the recording ended")
    assert simulation.reader.pop_frame().image_id == "3"
    assert simulation.reader.pop_frame() is None


@pytest.mark.parametrize("step", [-3600, 86400])
def test_recording_continues_after_system_clock_step(step):
    def step_clock():
        simulation.consume_frame()
        simulation.wall_offset = START_TIME + step

    simulation = Simulation(end_time=1.6)
    simulation.on_frame = step_clock
    simulation.run(make_recording(4, fps=4), rate=4)
    assert simulation.ages == [0] * 7


def test_slow_consumer_never_receives_stale_frame():
    def consume_slowly():
        simulation.consume_frame()
        simulation.now += 0.5

    simulation = Simulation(end_time=30)
    simulation.on_frame = consume_slowly
    simulation.run(FakeStream(simulation), rate=10)
    assert max(simulation.ages) < frame_reader.MAX_FRAME_AGE_SECONDS
    assert simulation.frames[-1].timestamp > START_TIME + 20  # it recovers by reconnecting


def test_persistent_backlog_causes_reconnection(caplog):
    def stall_once():
        simulation.consume_frame()
        simulation.now += 3 if len(simulation.frames) == 1 else 0

    simulation = Simulation(end_time=8)
    simulation.on_frame = stall_once
    simulation.run(stream := FakeStream(simulation), rate=5)
    assert stream.connect_times == pytest.approx([0, 5.1], abs=0.11)
    assert max(simulation.ages) < 0.01
    assert "falls behind" in caplog.text


def test_retry_delay_doubles_up_to_maximum():
    simulation = Simulation(end_time=24)
    simulation.run(stream := FakeStream(simulation, lambda _: 0), rate=5)
    assert np.diff(stream.connect_times).tolist() == [0.5, 1, 2, 4, 8, 8]


def test_retry_delay_resets_after_stable_connection():
    simulation = Simulation(end_time=16.5)
    simulation.run(stream := FakeStream(simulation, lambda index: 120 if index == 3 else 0), rate=5)
    assert np.diff(stream.connect_times) == pytest.approx([0.5, 1, 2, 12 + 0.5], abs=0.01)


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (InputError("camera: no data"), "camera: no data"),
        (OSError("rtsp://admin:hunter2@camera"), "the source cannot be read: OSError"),
    ],
)
def test_error_is_logged_once_without_foreign_exception_text(caplog, error, expected):
    simulation = Simulation(end_time=5)
    simulation.run(FakeStream(simulation, lambda _: 0, error), rate=5)
    assert caplog.messages == [simulation.reader.error_message] == [expected]


def test_error_message_is_cleared_by_next_frame():
    simulation = Simulation(end_time=2)
    simulation.run(FakeStream(simulation, lambda index: None if index else 0), rate=5)
    assert simulation.reader.error_message == ""
