"""Floor errors of a calibration without identities: `bench/calibration.py [DIRECTORY...]`.

`bench/calibration.py scaling` times `fisheye calibrate` and `fisheye check` in growing halls.
"""

import contextlib
import io
import math
import sys
import tempfile
import time
from pathlib import Path

import cyclopts
import numpy as np

from fisheye_perception.calibration.report import Calibration
from fisheye_perception.calibration.solver import calibrate_cameras
from fisheye_perception.checks.calibration import check_agreement
from fisheye_perception.cli.calibrate import calibrate, capture_room
from fisheye_perception.config.loader import load_room_config
from fisheye_perception.config.room import RoomConfig
from fisheye_perception.datasets.box_file import BoxFrame, write_box_file
from fisheye_perception.simulation import synthetic_tracks
from fisheye_perception.types import SynchronizedFrameSet

sys.path.append(str(Path(__file__).parents[1] / "test"))
from support import synthetic_rig

SYNTHETIC_SEEDS = range(100, 110)
CAPTURE_SECONDS = 180
CHECK_SECONDS = 20
CAMERA_SPACING_METERS = 6
PEOPLE_PER_CAMERA = 3

app = cyclopts.App()


def score_rendered_room(directory: Path) -> float:
    """Return the mean error in meters, for an output directory of `fisheye simulate`."""
    room = load_room_config(directory / "room.yaml")
    cameras = {name: (camera.lens, camera.pose) for name, camera in room.cameras.items()}
    dataset = capture_room(room)
    height = room.poses["camera_1"].position[2]
    result = calibrate_cameras(
        dataset.get_frame_sets(), height, circles=dataset.get_image_circles()
    )
    positions = np.loadtxt(directory / "truth/positions.csv", delimiter=",", skiprows=1)[:, 2:]
    return synthetic_rig.compute_floor_errors(cameras, result, positions).mean()


def score_synthetic_room(seed: int) -> float:
    """Return the mean error in meters, for three cameras with a range of 5.5 m in an 18 m room."""
    rng = np.random.default_rng(seed)
    cameras = synthetic_rig.make_random_cameras(rng, [(3, 3), (9, 3), (15, 3)])
    trajectories = synthetic_tracks.generate_trajectories(rng, 6, (18, 6), CAPTURE_SECONDS)
    frame_sets = synthetic_tracks.observe_trajectories(rng, cameras, trajectories, 5.5)
    result = calibrate_cameras(synthetic_rig.remove_ids(frame_sets), synthetic_rig.CAMERA_HEIGHT)
    return synthetic_rig.compute_floor_errors(cameras, result, trajectories.reshape(-1, 2)).mean()


@app.default
def score_rooms(*directories: Path) -> None:
    """Print the error for each directory, or without any, for ten rooms of synthetic tracks."""
    for directory in directories:
        print(f"{directory}: {score_rendered_room(directory):.2f}")
    if not directories:
        print(*(f"{score_synthetic_room(seed):.2f}" for seed in SYNTHETIC_SEEDS))


def calibrate_box_files(frame_sets: list[SynchronizedFrameSet]) -> tuple[RoomConfig, float]:
    """Return the room that `fisheye calibrate` writes, and the command's CPU seconds."""
    with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stdout(io.StringIO()):
        arguments = []
        for name in frame_sets[0].observations:
            sequence = enumerate(frame_set.observations[name].boxes for frame_set in frame_sets)
            path = Path(directory, f"{name}.json")
            write_box_file(path, (BoxFrame(i, f"{i}.jpg", boxes) for i, boxes in sequence))
            arguments.append(f"{name}={path}")
        output = Path(directory, "room.yaml")
        start = time.process_time()
        height, fps = synthetic_rig.CAMERA_HEIGHT, synthetic_tracks.DEFAULT_FPS
        calibrate(*arguments, height=height, fps=fps, output=output)
        cpu_seconds = time.process_time() - start
        return load_room_config(output), cpu_seconds


def time_hall(camera_count: int, seed: int) -> None:
    """Print the CPU seconds and the mean error for the squarest grid of `camera_count` cameras."""
    row_count = max(n for n in range(1, math.isqrt(camera_count) + 1) if camera_count % n == 0)
    grid_shape = np.array([camera_count // row_count, row_count])
    rng = np.random.default_rng(seed)
    positions = (np.array(list(np.ndindex(*grid_shape))) + 0.5) * CAMERA_SPACING_METERS
    cameras = synthetic_rig.make_random_cameras(rng, positions)
    trajectories = synthetic_tracks.generate_trajectories(
        rng, PEOPLE_PER_CAMERA * camera_count, grid_shape * CAMERA_SPACING_METERS, CAPTURE_SECONDS
    )
    frame_sets = synthetic_tracks.observe_trajectories(rng, cameras, trajectories)

    room, calibrate_seconds = calibrate_box_files(synthetic_rig.remove_ids(frame_sets))
    lenses = {name: camera.lens for name, camera in room.cameras.items()}
    result = Calibration(lenses, room.poses, {}, np.empty(0, complex))
    error = synthetic_rig.compute_floor_errors(cameras, result, trajectories.reshape(-1, 2)).mean()
    print(f"{camera_count} cameras: calibrate {calibrate_seconds:.1f} s, error {error:.2f} m")

    checked_sets = frame_sets[: CHECK_SECONDS * synthetic_tracks.DEFAULT_FPS]
    tracks = {name: [item.observations[name] for item in checked_sets] for name in cameras}
    start = time.process_time()
    messages = [result.message for result in check_agreement(room, tracks)]
    print(f"  check {time.process_time() - start:.1f} s: {'; '.join(messages)}")


@app.command(name="scaling")
def time_halls(*, cameras: tuple[int, ...] = (3, 10, 30), seed: int = 1) -> None:
    """Print CPU seconds of calibrating from box files, and of checking the result, by hall."""
    for camera_count in cameras:
        time_hall(camera_count, seed)


if __name__ == "__main__":
    app()
