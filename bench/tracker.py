"""Times the trackers against BoxMOT's, on box files and on the crowds of `fisheye bench`.

BoxMOT is under the AGPL, brings its own PyTorch and OpenCV, and has no release for Python 3.14, so
install it in a separate environment:

    python3.13 -m venv ~/peer && ~/peer/bin/pip install . boxmot==25.0.0
    ~/peer/bin/python bench/tracker.py [FILE... --fps F]

A larger crowd has the same floor, so its boxes overlap more. That slows BoxMOT most.
"""

import logging
from functools import partial
from pathlib import Path

import cyclopts
import numpy as np
from comparison import DEFAULT_SCALES, print_comparison

from fisheye_perception.benchmark.stages import create_tracker_benchmark
from fisheye_perception.benchmark.timer import Benchmark
from fisheye_perception.benchmark.workload import find_demo_config
from fisheye_perception.config.loader import load_room_config
from fisheye_perception.datasets.box_file import read_box_file
from fisheye_perception.simulation import synthetic_tracks
from fisheye_perception.tracking.tracker import AssociationTracker, Tracker
from fisheye_perception.types import Array, Boxes

try:
    import boxmot

    PEERS = {"BoxMOT OC-SORT": boxmot.OcSort, "BoxMOT ByteTrack": boxmot.ByteTrack}
except ModuleNotFoundError:
    PEERS = {}


def convert_to_peer_input(boxes: Boxes) -> Array:
    """Return (N, 7): center, size, angle in radians, score and class."""
    xywha = boxes.xywha
    return np.c_[xywha[:, :4], np.radians(xywha[:, 4]), boxes.scores, np.zeros(len(boxes))]


def run_peer(tracker_type: type, clips: list[list[Array]]) -> None:
    """Run a new tracker over each clip, with its defaults for rotated boxes."""
    for clip in clips:
        tracker = tracker_type(is_obb=True)
        for detections in clip:
            tracker.update(detections)


def create_benchmarks(clips: list[list[Boxes]], fps: float) -> dict[str, Benchmark]:
    """Return the peers first. Their input is converted beforehand."""
    peer_clips = [list(map(convert_to_peer_input, clip)) for clip in clips]
    benchmarks = {
        name: Benchmark(partial(run_peer, tracker_type, peer_clips), sum(map(len, clips)))
        for name, tracker_type in PEERS.items()
    }
    for name, tracker_type in (("default", Tracker), ("association", AssociationTracker)):
        benchmarks[name] = create_tracker_benchmark(tracker_type, clips, fps)
    return benchmarks


def compare_trackers(
    *files: Path,
    fps: float = 10,
    scale: tuple[int, ...] = DEFAULT_SCALES,
    frames: int = 30,
    rounds: int = 3,
) -> None:
    """Print the time per frame, and the speedup over the first row. `scale` multiplies people."""
    logging.disable(logging.INFO)  # BoxMOT logs each new tracker
    if not PEERS:
        print("BoxMOT is not installed, so the peers are skipped: see this script's docstring.")
    if clips := [[frame.boxes for frame in read_box_file(path)] for path in files]:
        print_comparison(create_benchmarks(clips, fps), rounds)
    room = load_room_config(find_demo_config())
    for person_count in (synthetic_tracks.DEFAULT_PERSON_COUNT * factor for factor in scale):
        print(f"\nA simulated crowd of {person_count}")
        frame_sets = synthetic_tracks.generate_tracks(room, person_count, frames, fps)
        clip = synthetic_tracks.generate_detections(frame_sets, next(iter(room.cameras)))
        print_comparison(create_benchmarks([clip], fps), rounds)


if __name__ == "__main__":
    cyclopts.run(compare_trackers)
