"""The timing harness of `fisheye bench` and of the scripts in bench/."""

import os
import resource
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import median


@dataclass(frozen=True)
class Measurement:
    """Wall time and CPU time per frame. `wall_ms` is None if there was no output."""

    frame_count: int
    wall_ms: float | None
    cpu_ms: float


def _get_own_cpu_time() -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


@dataclass(frozen=True)
class Benchmark:
    """A repeatable job that processes `frame_count` frames, after an untimed `setup`."""

    job: Callable[[], object]
    frame_count: int
    setup: Callable[[], object] | None = None

    def run(self, get_cpu_time: Callable[[], float] = _get_own_cpu_time) -> Measurement:
        """Time the job. By default, CPU time includes all threads and awaited child processes."""
        if self.setup:
            self.setup()
        start_time, start_cpu_time = time.perf_counter(), get_cpu_time()
        self.job()
        wall_ms = 1000 * (time.perf_counter() - start_time)
        cpu_ms = 1000 * (get_cpu_time() - start_cpu_time)
        return Measurement(self.frame_count, wall_ms / self.frame_count, cpu_ms / self.frame_count)


def run_benchmarks[Key](
    benchmarks: Mapping[Key, Benchmark], round_count: int
) -> dict[Key, Measurement]:
    """Return the medians of interleaved runs, so that all benchmarks see the same system noise."""
    rounds = [[benchmark.run() for benchmark in benchmarks.values()] for _ in range(round_count)]
    return {
        key: Measurement(
            runs[0].frame_count,
            median(run.wall_ms for run in runs),
            median(run.cpu_ms for run in runs),
        )
        for key, *runs in zip(benchmarks, *rounds, strict=True)
    }


@contextmanager
def pin_to_one_core() -> Iterator[None]:
    """Restrict this thread to one core (Linux). A model that loads meanwhile uses one thread."""
    import cv2  # at the top, it would slow down `fisheye bench --help`

    cores = os.sched_getaffinity(0)
    thread_count = cv2.getNumThreads()
    os.sched_setaffinity(0, [min(cores)])
    cv2.setNumThreads(1)
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)
        cv2.setNumThreads(thread_count)


def get_process_cpu_time(pid: int) -> float:
    """Return a running process's CPU seconds (Linux). /proc is too coarse for an idle node."""
    return time.clock_gettime(~pid << 3 | 2)  # clock_getcpuclockid, which Python lacks
