"""Prints benchmarks side by side. The timer is that of `fisheye bench`."""

from collections.abc import Mapping

from fisheye_perception.benchmark.timer import Benchmark, run_benchmarks

DEFAULT_SCALES = (1, 10)


def print_comparison(benchmarks: Mapping[str, Benchmark], round_count: int) -> None:
    """Run the benchmarks, and print each one's times per frame and its speedup over the first."""
    results = run_benchmarks(benchmarks, round_count)
    baseline = next(iter(results.values()))
    for name, result in results.items():
        speedup = baseline.wall_ms / result.wall_ms
        print(f"{name:48}{result.wall_ms:9.2f} ms{result.cpu_ms:9.2f} ms CPU{speedup:8.1f} x")
