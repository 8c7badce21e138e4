"""Times the default fusion against the baseline, and the occupancy counter.

    ./run python bench/fusion.py [--frida DIRECTORY --frida-room ROOM.yaml]

The crowds are those of `fisheye bench`: under the demo's cameras, and then in large halls. Both
methods run in a `FusionStage`, so both times include person tracks, pose monitor and counter.
"""

from itertools import product
from pathlib import Path

import cyclopts
from comparison import DEFAULT_SCALES, print_comparison
from degraded import FPS as FRIDA_FPS
from degraded import track_boxes

from fisheye_perception.benchmark.stages import create_fusion_benchmark
from fisheye_perception.benchmark.timer import Benchmark
from fisheye_perception.benchmark.workload import find_demo_config
from fisheye_perception.config.camera import PoseConfig
from fisheye_perception.config.fusion import FusionConfig
from fisheye_perception.config.loader import load_room_config
from fisheye_perception.config.room import RoomConfig
from fisheye_perception.config.zones import LineConfig, ZoneConfig
from fisheye_perception.datasets.clips import read_clips
from fisheye_perception.evaluation.matching import build_recordings, to_frame_sets
from fisheye_perception.occupancy.counter import OccupancyCounter
from fisheye_perception.pipeline.fusion_stage import FusionStage
from fisheye_perception.simulation import synthetic_tracks
from fisheye_perception.types import SynchronizedFrameSet

CAMERA_SPACING_METERS = 6.0
CAMERA_HEIGHT_METERS = 3.0
HALLS = [(4, 2, 200), (4, 4, 400)]  # camera columns, camera rows, people
MIN_FRAME_COUNT = 10
SHAPE_GRID_SIZE = 8  # zones and lines per side


def make_hall(room: RoomConfig, column_count: int, row_count: int) -> RoomConfig:
    """Return a room with a grid of copies of the first camera."""
    camera = next(iter(room.cameras.values()))
    cameras = {}
    for x, y in product(range(column_count), range(row_count)):
        position = (CAMERA_SPACING_METERS * x, CAMERA_SPACING_METERS * y, CAMERA_HEIGHT_METERS)
        pose = PoseConfig(position=position)
        cameras[f"camera_{x}_{y}"] = camera.model_copy(update={"pose_config": pose})
    return room.model_copy(update={"cameras": cameras})


def read_frida_tracks(directory: Path, frame_count: int) -> list[list[SynchronizedFrameSet]]:
    """Return the tracker's output for the labeled boxes in the middle of each segment."""
    segments = []
    for recording in build_recordings(read_clips(directory)):
        frames = recording[len(recording) // 2 :][:frame_count]
        tracks = {name: track_boxes([frame[name] for frame in frames]) for name in frames[0]}
        tracked = [{name: tracks[name][index] for name in tracks} for index in range(len(frames))]
        segments.append(list(to_frame_sets(tracked, FRIDA_FPS)))
    return segments


def create_counter_benchmark(room: RoomConfig, frame_sets: list[SynchronizedFrameSet]) -> Benchmark:
    """From the fused people to the counts of a grid of 1 m zones, with a line across each."""
    results = list(map(FusionStage(room).fuse, frame_sets))
    zones, lines = {}, {}
    for x, y in product(range(SHAPE_GRID_SIZE), repeat=2):
        zones[f"zone_{x}_{y}"] = ZoneConfig(floor=((x, y), (x + 1, y), (x + 1, y + 1), (x, y + 1)))
        lines[f"line_{x}_{y}"] = LineConfig(floor=((x, y), (x + 1, y + 1)))
    counter = OccupancyCounter(room.model_copy(update={"zones": zones, "lines": lines}))

    def count_people() -> None:
        for result in results:
            counter.update(result.occupancy.timestamp, result.fusion)

    return Benchmark(count_people, len(results), counter.reset)


def print_methods(
    title: str, room: RoomConfig, frame_sets: list[SynchronizedFrameSet], rounds: int
) -> None:
    """Print both methods' time per frame set."""
    box_count = synthetic_tracks.compute_mean_box_count(frame_sets)
    print(f"\n{title}, {len(room.cameras)} cameras, {box_count} boxes")
    baseline_room = room.model_copy(update={"fusion": FusionConfig(method="paper")})
    benchmarks = {
        "paper, with CBD": create_fusion_benchmark(baseline_room, frame_sets),
        "default": create_fusion_benchmark(room, frame_sets),
    }
    print_comparison(benchmarks, rounds)


def compare_methods(
    *,
    scale: tuple[int, ...] = DEFAULT_SCALES,
    frames: int = 120,
    rounds: int = 3,
    halls: bool = True,
    frida: Path | None = None,
    frida_room: Path | None = None,
) -> None:
    """Print the time per frame set. `scale` multiplies the demo's people, and divides `frames`."""
    if frida:
        if not frida_room:
            raise SystemExit("--frida requires --frida-room, the calibration of its cameras")
        for frame_sets in read_frida_tracks(frida, frames):
            print_methods("A FRIDA segment", load_room_config(frida_room), frame_sets, rounds)
    demo = load_room_config(find_demo_config())
    for factor in scale:
        person_count = synthetic_tracks.DEFAULT_PERSON_COUNT * factor
        frame_count = max(frames // factor, MIN_FRAME_COUNT)
        frame_sets = synthetic_tracks.generate_tracks(demo, person_count, frame_count, demo.rate)
        print_methods(f"{person_count} people", demo, frame_sets, rounds)
        title = f"the counter alone, {SHAPE_GRID_SIZE**2} zones and as many lines"
        print_comparison({title: create_counter_benchmark(demo, frame_sets)}, rounds)
    for *grid, person_count in HALLS if halls else []:
        hall = make_hall(demo, *grid)
        frame_sets = synthetic_tracks.generate_tracks(
            hall, person_count, MIN_FRAME_COUNT, hall.rate
        )
        print_methods(f"{person_count} people", hall, frame_sets, rounds)


if __name__ == "__main__":
    cyclopts.run(compare_methods)
