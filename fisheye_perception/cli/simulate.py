"""`fisheye simulate`."""

import math
import tempfile
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from fisheye_perception.cli.options import Fps, Output, make_range_validator
from fisheye_perception.config.loader import parse_room_config
from fisheye_perception.config.room import MAX_CAMERAS
from fisheye_perception.errors import InputError, require_extra
from fisheye_perception.progress import show_progress

_DURATION = Parameter(name="--seconds", validator=make_range_validator(0.1, 3600))


def simulate(
    *,
    output: Output,
    cameras: Annotated[int, Parameter(validator=make_range_validator(1, MAX_CAMERAS))] = 3,
    people: Annotated[int, Parameter(validator=make_range_validator(0, 500))] = 16,
    duration: Annotated[float, _DURATION] = 60,
    fps: Fps = 4,
    size: Annotated[int, Parameter(validator=make_range_validator(128, 4096))] = 1024,
    seed: Annotated[int, Parameter(validator=make_range_validator(0, 2**31))] = 0,
    name: str = "simulated",
) -> None:
    """Render videos of a simulated classroom, with ground truth.

    Parameters
    ----------
    output
        A new or empty directory, for the videos, `room.yaml` and `truth/`.
    cameras
        The number of ceiling cameras.
    people
        Half stay seated; the others enter, sit and leave. The room is sized to seat them.
    duration
        The duration of the videos.
    fps
        The frame rate.
    size
        The width and height of the images, in pixels.
    seed
        The same seed gives the same room and people.
    name
        The room's name, which is its ROS namespace.
    """
    parse_room_config({"name": name, "cameras": {"camera": {"source": "-"}}}, output)
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise InputError(f"{output}: is not an empty directory")
    with require_extra("simulate"):
        from fisheye_perception.simulation.scene import ClassroomScene

        scene = ClassroomScene(cameras, people, duration, size // 2 * 2, seed)
    output.mkdir(parents=True, exist_ok=True)
    frame_count = math.ceil(duration * fps)
    with tempfile.TemporaryDirectory(dir=output) as temporary_directory:
        frame_indices = show_progress(range(frame_count), "Rendering", frame_count)
        scene.write_recording(Path(temporary_directory), fps, frame_indices)
        scene.write_config(Path(temporary_directory, "room.yaml"), name, fps)
        for path in Path(temporary_directory).iterdir():
            path.rename(output / path.name)
