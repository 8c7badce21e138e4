from types import SimpleNamespace

import pytest

from fisheye_perception.benchmark import timer
from fisheye_perception.benchmark.timer import Benchmark, Measurement


@pytest.fixture
def advance_clock(monkeypatch):
    """Replace the timer's clocks. CPU time passes at half the rate of wall time."""
    durations = []
    clocks = SimpleNamespace(
        perf_counter=lambda: sum(durations), process_time=lambda: sum(durations) / 2
    )
    monkeypatch.setattr(timer, "time", clocks)
    return durations.append


def test_benchmark_reports_milliseconds_per_frame_without_its_setup(advance_clock):
    benchmark = Benchmark(lambda: advance_clock(2), 4, setup=lambda: advance_clock(100))

    assert benchmark.run() == Measurement(4, pytest.approx(500), pytest.approx(250))


def test_rounds_are_interleaved_and_reduced_to_their_median(advance_clock):
    durations = iter([9, 20, 1, 30, 2, 10])
    benchmark = Benchmark(lambda: advance_clock(next(durations)), 1000)

    results = timer.run_benchmarks({"a": benchmark, "b": benchmark}, round_count=3)

    assert (results["a"].wall_ms, results["b"].wall_ms) == pytest.approx((2, 20))
