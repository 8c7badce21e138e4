"""`fisheye init`."""

import os
import re
import shlex
import stat
from collections.abc import Collection, Iterable
from contextlib import suppress
from itertools import count, product
from pathlib import Path

from jinja2 import Environment, PackageLoader

from fisheye_perception.checks.cameras import check_camera, find_image_faults
from fisheye_perception.checks.results import print_results
from fisheye_perception.cli.check import probe_cameras
from fisheye_perception.cli.options import Output
from fisheye_perception.config.base import RawConfig, find_data_file
from fisheye_perception.config.camera import TOPIC_PATTERN
from fisheye_perception.config.editor import (
    ConfigEditor,
    RawCameraConfigs,
    format_scalar,
    update_room_file,
)
from fisheye_perception.config.loader import (
    is_room_file,
    load_room_config,
    parse_room_config,
    read_yaml,
)
from fisheye_perception.config.room import SHAPE_KEYS, RoomConfig
from fisheye_perception.config.schema import SCHEMA_PATH
from fisheye_perception.config.secrets import has_password, is_device, is_url, redact_url
from fisheye_perception.errors import InputError
from fisheye_perception.faults import FaultCode
from fisheye_perception.files import check_output_paths, is_stream, write_atomically

PROBE_SECONDS = 2.0
_PRIVATE_NOTE = " Only you can read it, as it may contain a password."


def init(
    *sources: str,
    output: Output = Path("room.yaml"),
    name: str = "room",
    mqtt: str | None = None,
    add: bool = False,
    force: bool = False,
    no_probe: bool = False,
) -> None:
    """Probe cameras, and write a commented room file for them, or add them to an existing one.

    Parameters
    ----------
    sources
        For each camera, SOURCE or NAME=SOURCE: a URL, a device, a video, an image directory or a
        ROS topic. In single quotes, a URL may contain a variable instead of its password.
    output
        The room file to write.
    name
        The room's name, in topics and in Home Assistant.
    mqtt
        The MQTT broker, such as Home Assistant's.
    add
        Add the cameras to the existing file, and keep all that it has.
    force
        Replace the file if it exists.
    no_probe
        Do not open the cameras, for example because they are unreachable from here.
    """
    if add:
        if force or mqtt or name != "room":
            raise InputError("--add: only adds cameras, so omit --force, --mqtt and --name")
        _add_cameras(sources, output, no_probe)
        return
    cameras = _parse_cameras(sources, output.parent)
    raw_config = {"name": name, "cameras": cameras, "mqtt": {"broker": mqtt} if mqtt else False}
    room = parse_room_config(raw_config, output.absolute().parent, allow_uncalibrated=True)
    check_output_paths([camera.source for camera in room.cameras.values()], [output])
    _check_overwrite(output, force)
    is_secret = _has_secret(
        [*(camera.get("source", "") for camera in cameras.values()), mqtt or ""]
    )
    templates = Environment(loader=PackageLoader("fisheye_perception", "config"), trim_blocks=True)
    templates.filters["scalar"] = format_scalar
    with write_atomically(output) as temporary_path:
        if is_secret and temporary_path.is_file():
            with suppress(OSError):  # not every file system has permissions
                temporary_path.chmod(0o600)
        summaries = {} if no_probe else _summarize_cameras(room, list(cameras))
        text = templates.get_template("room.yaml.jinja").render(
            room=room, cameras=cameras, summaries=summaries, schema_path=find_data_file(SCHEMA_PATH)
        )
        temporary_path.write_text(text + "\n", encoding="utf-8")
        _check_overwrite(output, force)
    note = _PRIVATE_NOTE if is_secret else ""
    print(f"\nWrote {output}.{note}")
    if room.mqtt:
        print("If the broker needs credentials, add them at the end of the file.")
    _print_next_steps(room, shlex.quote(str(output)))


def _add_cameras(sources: tuple[str, ...], path: Path, no_probe: bool) -> None:
    old_room = load_room_config(path, allow_uncalibrated=True)
    cameras = _parse_cameras(sources, path.parent, old_room.cameras)

    def build_revision(raw_config: RawConfig, room: RoomConfig) -> list[RawConfig]:
        raw_config = raw_config | {"cameras": raw_config["cameras"] | cameras}
        # Shapes name their camera, so that reordering the cameras does not move them.
        for key in SHAPE_KEYS:
            for name, shape in getattr(room, key).items():
                if shape.camera:
                    entry = raw_config[key][name] | {"camera": shape.camera}
                    raw_config[key] = raw_config[key] | {name: entry}
        return [raw_config]

    (raw_config,) = build_revision(read_yaml(path), old_room)
    room = parse_room_config(raw_config, path.absolute().parent, allow_uncalibrated=True)
    inputs = {name: camera.source or camera.topic for name, camera in room.cameras.items()}
    for name, other in product(cameras, old_room.cameras):
        if inputs[name] == inputs[other]:
            raise InputError(f"{path}: already has this camera, as {other}")
    if not no_probe:
        _summarize_cameras(room, list(cameras))
    note = ""
    mode = stat.S_IMODE(path.stat().st_mode)
    if _has_secret(camera.get("source", "") for camera in cameras.values()) and mode & stat.S_IROTH:
        with suppress(OSError):  # not every file system has permissions
            path.chmod(mode & stat.S_IRWXU)
            note = _PRIVATE_NOTE
    update_room_file(path, build_revision, allow_uncalibrated=True)
    print(f"\nAdded {', '.join(cameras)} to {path}.{note} If the room is running, restart it.")
    _print_next_steps(room, shlex.quote(str(path)))


def _has_secret(urls: Iterable[str]) -> bool:
    return any(has_password(url) or (redact_url(url) != url and "${" not in url) for url in urls)


def _parse_cameras(
    arguments: tuple[str, ...], directory: Path, used_names: Collection[str] = ()
) -> RawCameraConfigs:
    if not arguments:
        raise InputError("give each camera's source, as in `fisheye init rtsp://camera/main`")
    cameras = {}
    default_names = (f"camera_{number}" for number in count(len(used_names) + 1))
    for source in arguments:
        name = next(name for name in default_names if name not in used_names)
        if not os.path.lexists(source):
            source = source.strip()
            if match := re.fullmatch(r"([^/:=$@]+)=(.+)", source, re.DOTALL):
                name, source = match.groups()
        if name in cameras or name in used_names:
            raise InputError(f"two cameras are named {name}")
        if not source or is_room_file(source):
            raise InputError(f"{redact_url(source)!r} is not a camera; name the output with -o")
        source = source if is_url(source) else os.path.expanduser(source)  # noqa: PTH111
        if not (is_url(source) or os.path.lexists(source)) and "@" in source:
            raise InputError(f"{name}: start its URL with rtsp:// or http://")
        # An absolute name is a topic unless its first part exists on this machine.
        is_topic = source[0] == "/" and TOPIC_PATTERN.fullmatch(source) and not is_device(source)
        if is_topic and not os.path.lexists("/" + source.split("/")[1]):
            cameras[name] = {"topic": source}
        else:
            cameras[name] = {"source": ConfigEditor(None, directory).format_location(source)}
    return cameras


def _check_overwrite(output: Path, force: bool) -> None:
    if output.exists() and not is_stream(output) and not force:
        raise InputError(
            f"{output}: exists; add the cameras to it with --add, name another with -o, or "
            "replace it with --force"
        )


def _summarize_cameras(room: RoomConfig, names: list[str]) -> dict[str, str]:
    probes = probe_cameras(room, names, PROBE_SECONDS)
    for name, probe in probes.items():
        print_results(check_camera(room, name, probe))
    if any(probe.error for probe in probes.values()):
        raise InputError("nothing was written; fix the camera, or give --no-probe to skip it")
    for name, probe in probes.items():
        for fault in find_image_faults(room.cameras[name], probe):
            if fault.code is FaultCode.IMAGE_LAYOUT:
                raise InputError(f"nothing was written: {name}: {fault.message}")
    return {name: probe.format_summary() for name, probe in probes.items()}


def _print_next_steps(room: RoomConfig, path: str) -> None:
    prefix = "  ./run " if "FISHEYE_ROS" in os.environ else "  "
    if room.unplaced_cameras:
        print(f"Not counted until they have a pose: {', '.join(room.unplaced_cameras)}.")
        print("Start the room, and use Place cameras on its dashboard. Or, if the cameras overlap,")
        print("have people walk for three minutes, and run")
        first_camera = next(iter(room.cameras))
        print(f"{prefix}fisheye calibrate {path} --height METERS    # of {first_camera}")
    if all(camera.topic for camera in room.cameras.values()):
        print("To take the calibration from CameraInfo and TF, set `frame_id` in the file.")
    print("Test it, and start counting:")
    print(f"{prefix}fisheye check {path}")
    if all(camera.source for camera in room.cameras.values()):
        print(f"{prefix}fisheye serve {path}")
        print("Or, with ROS:")
    print(f"{prefix}ros2 launch fisheye_perception classroom.launch.py config:={path}")
