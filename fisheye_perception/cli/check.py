"""`fisheye check`."""

import shlex
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from fisheye_perception.bags.topics import get_image_topic
from fisheye_perception.checks.building import check_building
from fisheye_perception.checks.calibration import check_robot_calibration
from fisheye_perception.checks.cameras import ProbeResult, get_probe_rate, probe_sources
from fisheye_perception.checks.results import FAILURE, SKIPPED, WARNING, CheckResult, print_results
from fisheye_perception.checks.room import ModelLoader, check_room, check_room_file
from fisheye_perception.cli.options import make_range_validator
from fisheye_perception.config.building import is_building_file
from fisheye_perception.config.loader import load_room_config
from fisheye_perception.config.room import RoomConfig
from fisheye_perception.config.secrets import is_url
from fisheye_perception.detection.registry import load_model
from fisheye_perception.errors import InputError, make_missing_ros_error
from fisheye_perception.files import check_output_paths
from fisheye_perception.io.image_codec import IMAGE_SUFFIXES
from fisheye_perception.io.robot_calibration import RobotCalibration
from fisheye_perception.io.sources import Source, open_source


def check(
    room_file: str = "room.yaml",
    /,
    *,
    host: str | None = None,
    namespace: str = "",
    duration: Annotated[
        float, Parameter(name="--seconds", validator=make_range_validator(1, 60))
    ] = 4,
    annotated: Path | None = None,
) -> None:
    """Test a room or building file, its cameras and this machine, and count the people.

    Parameters
    ----------
    room_file
        The room or building file.
    host
        This machine's name among the room's hosts. By default its host name.
    namespace
        The ROS namespace that the room is launched under.
    duration
        Seconds to sample the cameras, 1 to 60.
    annotated
        Save the cameras' last images to this .jpg or .png, which only you can read: with the people
        who are counted, and shaded where people would be too small to detect. A building gives
        one file per room, such as NAME-ROOM.jpg.
    """
    if is_url(room_file):  # it may contain a password, which an error would repeat
        raise InputError("give a room file; `fisheye init` writes one for a camera's URL")
    if annotated and annotated.suffix.lower() not in IMAGE_SUFFIXES:
        raise InputError(f"--annotated is {annotated}; expected a file that ends in .jpg or .png")
    path = Path(room_file).expanduser()
    host = host or socket.gethostname()
    generate_results = partial(
        generate_room_results, host=host, namespace=namespace, duration=duration
    )
    if is_building_file(path):
        statuses = print_results(check_building(path, host, generate_results, annotated))
    else:
        statuses = print_results(generate_results(path, image_path=annotated))
    counts = map(statuses.count, (FAILURE, WARNING, SKIPPED))
    print("\nFailed: {}. Warnings: {}. Not checked: {}.".format(*counts))
    if FAILURE in statuses:
        sys.exit(1)
    print(_describe_start(path))


def generate_room_results(
    path: Path,
    get_model: ModelLoader = load_model,
    *,
    host: str,
    namespace: str,
    duration: float,
    image_path: Path | None = None,
) -> Iterator[CheckResult]:
    """Yield the results of all checks of one room file."""
    room, results = check_room_file(path)
    yield from results
    if not room:
        yield CheckResult(SKIPPED, "all else", "it needs a valid file")
        return
    check_output_paths([path, *room.input_paths], [image_path])
    room = room.with_namespace(namespace)
    names = [name for name in room.image_cameras if room.get_camera_host(name) in (None, host)]
    probes = probe_cameras(room, names, duration)
    room, results = _complete_calibration(room, probes)
    yield from results
    yield from check_room(room, host, probes, duration, get_model, image_path)


def _describe_start(path: Path) -> str:
    from fisheye_perception.serve.room import check_needs_no_ros  # a slow import

    argument = shlex.quote(str(path))
    is_building = is_building_file(path)
    launch_file = "building.launch.py" if is_building else "classroom.launch.py"
    launch_command = f"ros2 launch fisheye_perception {launch_file} config:={argument}"
    text = "This check starts nothing. To count, and to serve the outputs, run"
    try:
        if not is_building:
            check_needs_no_ros(load_room_config(path, allow_uncalibrated=True))
    except InputError:
        return f"{text}\n  {launch_command}"
    return f"{text}\n  fisheye serve {argument}\nor with ROS 2,\n  {launch_command}"


def _complete_calibration(
    room: RoomConfig, probes: dict[str, ProbeResult]
) -> tuple[RoomConfig, list[CheckResult]]:
    """Return the room with what CameraInfo and TF give to its working cameras."""
    calibration = RobotCalibration(room)
    names = [
        name
        for name, probe in probes.items()
        if not probe.error
        and name in calibration.lens_cameras + calibration.pose_cameras
        and room.cameras[name].has_calibration_source(uses_tf=bool(room.frame_id))
    ]
    if not names:
        return room, []
    from fisheye_perception.ros.calibration_client import receive_calibration

    room, faults = receive_calibration(room, names)
    return room, check_robot_calibration(room, names, faults)


def probe_cameras(room: RoomConfig, names: list[str], duration: float) -> dict[str, ProbeResult]:
    """Probe sources and topics. A camera that cannot be opened has a result with an `error`."""
    sources: dict[str, Source] = {}
    results = {}
    for name in names:
        camera = room.cameras[name]
        try:
            if camera.source:
                sources[name] = open_source(camera.source, camera.fps or room.rate, camera)
        except (InputError, OSError) as error:
            results[name] = ProbeResult(error)
    rate = get_probe_rate(room.rate)
    with ExitStack() as stack:
        if topics := {
            name: get_image_topic(room, name) for name in names if room.cameras[name].topic
        }:
            try:
                from fisheye_perception.ros.client import open_topic_sources
            except ImportError as error:
                failure = ProbeResult(make_missing_ros_error("a `topic`", error))
                results |= dict.fromkeys(topics, failure)
            else:
                sources.update(stack.enter_context(open_topic_sources(topics, rate)))
        results |= probe_sources(sources, rate, duration)
    return {name: results[name] for name in names}
