import pytest

from fisheye_perception.timing import ExponentialBackoff, RecordingClock, SimulatedSteadyClock


def test_backoff_doubles_up_to_its_maximum_until_reset():
    backoff = ExponentialBackoff(0.5, 3)
    assert [backoff.next_delay() for _ in range(5)] == [0.5, 1, 2, 3, 3]
    backoff.reset()
    assert backoff.next_delay() == 0.5


def test_recording_clock_never_steps_back():
    clock = RecordingClock(1.5)
    assert [clock.update("a", time) for time in (100, 101, 100.5, 5, 6)] == [0, 1, 1, 1, 2]


def test_recording_clock_ignores_offsets_between_cameras():
    clock = RecordingClock(1.5)
    frames = [("a", 0), ("b", 3600), ("a", 1), ("b", 3601)]
    assert [clock.update(*frame) for frame in frames] == [0, 0, 1, 1]


@pytest.mark.parametrize(("speed", "expected"), [(100, 10), (0.5, 5), (0, 1)])
def test_simulated_clock_follows_the_slower_clock_above_a_minimum_speed(speed, expected):
    clock = SimulatedSteadyClock()
    clock.update(0, 0)
    assert clock.update(10, 10 * speed) == expected
