import numpy as np
import pytest
from support.common import make_boxes

from fisheye_perception.fusion.synchronizer import BacklogFilter, ClockOffsetMonitor, Synchronizer
from fisheye_perception.timing import get_camera_timeout
from fisheye_perception.types import CameraObservation

RATE = 2
TIMESTAMPS = np.arange(100, 120, 1 / RATE).tolist()


def synchronize(messages, camera_names="ab"):
    """Return each frame set's timestamp, with its cameras' own timestamps."""
    synchronizer = Synchronizer(list(camera_names), RATE)
    return [
        (frame_set.timestamp, {name: o.timestamp for name, o in frame_set.observations.items()})
        for name, timestamp in messages
        for frame_set in synchronizer.update(name, CameraObservation(timestamp, make_boxes([])))
    ]


def make_messages(camera_names, start, end):
    return [(name, time) for time in np.arange(start, end, 1 / RATE) for name in camera_names]


def delay_messages(messages, delays):
    return sorted(messages, key=lambda message: message[1] + delays[message[0]])


def find_rejected_timestamps(get_receive_time):
    backlog_filter = BacklogFilter(1.5)
    return [t for t in TIMESTAMPS if not backlog_filter.try_accept(get_receive_time(t), t)]


def test_frame_sets_do_not_depend_on_the_receive_order(rng):
    delays = dict(zip("abc", [0, *rng.uniform(0, 0.9, 2)], strict=True))
    messages = delay_messages(make_messages("abc", 100, 120), delays)
    assert synchronize(messages, "abc") == [(t, dict.fromkeys("abc", t)) for t in TIMESTAMPS]


def test_dropped_frame_is_replaced_by_the_previous_one():
    messages = make_messages("ab", 100, 103)
    messages.remove(("b", 101))
    assert dict(synchronize(messages))[101] == {"a": 101, "b": 100.5}


def test_missing_camera_is_omitted_until_it_returns():
    messages = make_messages("ab", 100, 102) + make_messages("a", 102, 110)
    frame_sets = dict(synchronize(messages + make_messages("ab", 110, 112)))
    assert list(frame_sets) == list(np.arange(100, 112, 0.5))
    assert list(frame_sets[105]) == ["a"]
    assert list(frame_sets[111]) == ["a", "b"]


def test_frame_sets_resume_once_a_camera_has_timed_out():
    messages = make_messages("ab", 100, 102.5) + make_messages("a", 102.5, 104.5)
    assert synchronize(messages)[-4:] == [(t, {"a": t}) for t in (102.5, 103, 103.5, 104)]


@pytest.mark.parametrize("latency", [0, 0.2, 0.45])
@pytest.mark.parametrize("phase", [0, 0.25, 0.48])
def test_camera_that_slows_to_one_frame_per_second_is_in_every_frame_set(phase, latency):
    jitter = np.resize([0.03, -0.03, 0], 40)
    idle_messages = [("b", time) for time in np.arange(105, 145) + 0.5 + phase + jitter]
    messages = make_messages("ab", 100, 105) + make_messages("a", 105, 145) + idle_messages
    frame_sets = synchronize(delay_messages(messages, {"a": 0, "b": latency}))
    assert len(frame_sets) > 85
    assert all(len(timestamps) == 2 for _, timestamps in frame_sets)


def test_idle_camera_is_omitted_one_timeout_after_its_next_frame_was_due():
    messages = make_messages("a", 100, 120) + [("b", time) for time in range(100, 111)]
    frame_sets = synchronize(delay_messages(messages, {"a": 0, "b": 0}))
    assert max(time for time, timestamps in frame_sets if "b" in timestamps) == 112.5


def test_camera_that_lags_two_periods_is_always_awaited():
    frame_sets = synchronize(delay_messages(make_messages("ab", 100, 120), {"a": 0, "b": 1.1}))
    assert frame_sets == [(t, {"a": t, "b": t}) for t in TIMESTAMPS]


def test_backward_time_jump_restarts_the_sequence():
    frame_sets = synchronize(make_messages("ab", 100, 110) + make_messages("ab", 50, 52))
    assert frame_sets[-4:] == [(t, {"a": t, "b": t}) for t in (50, 50.5, 51, 51.5)]


def test_camera_with_an_offset_clock_is_never_grouped_with_the_others():
    messages = [(name, t - 5 if name == "b" else t) for name, t in make_messages("ab", 100, 120)]
    frame_sets = synchronize(messages)
    assert frame_sets[-1][0] == 119.5
    assert all(time - min(timestamps.values()) <= 1.5 for time, timestamps in frame_sets)


def test_backlog_filter_accepts_a_constant_latency():
    assert find_rejected_timestamps(lambda t: t + 50) == []


def test_backlog_filter_rejects_messages_that_queued_in_an_outage():
    assert find_rejected_timestamps(lambda t: 110 if 105 < t < 110 else t) == TIMESTAMPS[11:17]


def test_backlog_filter_adopts_a_lasting_latency_change():
    assert find_rejected_timestamps(lambda t: t + 5 if t > 105 else t) == TIMESTAMPS[11:14]


@pytest.mark.parametrize("offset", [-5, 5])
@pytest.mark.parametrize("rate", [0.25, 2])
def test_clock_monitor_reports_a_five_second_offset_at_any_rate(rate, offset):
    monitor = ClockOffsetMonitor(get_camera_timeout(rate))
    for name, timestamp in {"correct": 99.8, "slow": 99, "offset": 99.8 + offset}.items():
        monitor.update(name, 100, timestamp)
    assert monitor.get_offsets(100) == {"offset": pytest.approx(offset)}
