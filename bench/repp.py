"""Times REPP on box files: `./run python bench/repp.py FILE... --fps F`."""

import math
from functools import partial
from pathlib import Path

import cyclopts
from comparison import print_comparison

from fisheye_perception.benchmark.timer import Benchmark
from fisheye_perception.datasets.box_file import BoxFrame, read_box_file
from fisheye_perception.detection.repp import PUBLISHED_CONFIG, Repp, ReppConfig


def link_clips(clips: list[list[BoxFrame]], fps: float, config: ReppConfig) -> None:
    """Run a new REPP over each clip."""
    for clip in clips:
        repp = Repp(math.inf, config)
        for index, frame in enumerate(clip):
            repp.update(index / fps, frame.boxes)
        repp.flush()


def compare_methods(*files: Path, fps: float, rounds: int = 3) -> None:
    """Print the time per frame, without file I/O."""
    clips = [read_box_file(path) for path in files]
    benchmarks = {
        name: Benchmark(partial(link_clips, clips, fps, config), sum(map(len, clips)))
        for name, config in (("paper", PUBLISHED_CONFIG), ("default", ReppConfig()))
    }
    print_comparison(benchmarks, rounds)


if __name__ == "__main__":
    cyclopts.run(compare_methods)
