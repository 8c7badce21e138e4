"""Checks of the room file, this machine's speed and the outputs, and the order of all checks."""

import socket
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from statistics import fmean

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from fisheye_perception.checks import cameras
from fisheye_perception.checks.calibration import check_agreement, check_coverage, check_lenses
from fisheye_perception.checks.cameras import ProbeResult
from fisheye_perception.checks.detection_range import (
    check_detection_range,
    check_shape_ranges,
    find_lenses,
)
from fisheye_perception.checks.people import (
    RoomSnapshot,
    check_people,
    save_snapshot,
    take_snapshot,
)
from fisheye_perception.checks.results import FAILURE, OK, SKIPPED, WARNING, CheckResult
from fisheye_perception.config.base import RawConfig
from fisheye_perception.config.building import BuildingConfig
from fisheye_perception.config.loader import read_yaml
from fisheye_perception.config.outputs import (
    BacnetConfig,
    DashboardConfig,
    HistoryConfig,
    MqttConfig,
)
from fisheye_perception.config.room import RoomConfig
from fisheye_perception.config.schema import REFERENCE_PATH, get_schema_at
from fisheye_perception.config.secrets import has_password, redact_text
from fisheye_perception.detection.backends.base import LoadedModel
from fisheye_perception.detection.change_detector import REFRESH_SECONDS
from fisheye_perception.detection.registry import load_model, needs_pytorch
from fisheye_perception.errors import InputError, format_error_details
from fisheye_perception.history.database import HistoryReader, check_writable, is_uninitialized
from fisheye_perception.integrations.bacnet import get_local_interface
from fisheye_perception.integrations.mqtt import probe_broker
from fisheye_perception.io.drawing import load_drawing
from fisheye_perception.io.frame import Frame
from fisheye_perception.pipeline.detection_stage import DetectionStage
from fisheye_perception.runtime import get_cpu_count
from fisheye_perception.tracking.tracker import Tracker
from fisheye_perception.types import CameraObservation

MAX_ERROR_COUNT = 40
MAX_CPU_FRACTION = 0.8  # the remainder is for the fusion, the messages and the outputs
MAX_SLOWDOWN = 3.0  # seconds of inference per second of probed images
_CPU_QUOTA_PATH = Path("/sys/fs/cgroup/cpu.max")
_REMOTE_ADVICE = "Run `fisheye check` there too."
_OUTPUT_ADVICE = {
    "history": "Change its `path` or permissions, or move that file.",
    "dashboard": "Check its `token`, and `address` against `ip address`.",
    "mqtt": f"Check that the broker runs, and the keys in {REFERENCE_PATH}.",
    "bacnet": "Give an `address` that `ip address` shows on this machine.",
}

type ModelLoader = Callable[..., LoadedModel]  # as `load_model`


def check_room_file(path: Path) -> tuple[RoomConfig | None, list[CheckResult]]:
    """Report every invalid key. Also return the room, calibrated or not, if the file is valid."""
    context = {"directory": path.absolute().parent, "stem": path.stem, "allow_uncalibrated": True}
    try:
        raw_config = read_yaml(path)
        room = RoomConfig.model_validate(raw_config, context=context)
    except InputError as error:
        advice = "Indent with spaces, and quote any value that contains `: ` or ` #`."
        advice = advice if path.is_file() else "Check the path; `fisheye init` writes a room file."
        return None, [CheckResult(FAILURE, "file", str(error), advice)]
    except ValidationError as error:
        results = [
            CheckResult(FAILURE, "file", redact_text(format_error_details(item)), _get_advice(item))
            for item in error.errors()[:MAX_ERROR_COUNT]
        ]
        if remaining := error.error_count() - len(results):
            results.append(CheckResult(FAILURE, "file", f"{remaining} more errors", "Fix these."))
        return None, results
    counts = f"cameras: {len(room.cameras)}, zones: {len(room.zones)}, lines: {len(room.lines)}"
    counts += f", desks: {len(room.desks)}" if room.desks else ""
    summary = CheckResult(OK, "file", f"{room.name} ({counts})")
    return room, [summary, *check_file_mode(path, raw_config)]


def check_file_mode(path: Path, raw_config: RawConfig) -> list[CheckResult]:
    """Warn if every user can read a password in this room or building file."""
    if not (_has_literal_secret(raw_config) and path.stat().st_mode & stat.S_IROTH):
        return []
    advice = f"Run `chmod 600 {path}`, or write ${{NAME}} and set that variable."
    return [CheckResult(WARNING, "file", "its passwords are world-readable", advice)]


def check_floor_plan(room: RoomConfig) -> list[CheckResult]:
    """Warn if the drawing cannot be shown. It has no effect on the count."""
    try:
        if room.floor_plan:
            load_drawing(room.floor_plan)
    except InputError as error:
        advice = "Upload it again on the dashboard, or remove `floor_plan`."
        return [CheckResult(WARNING, "floor plan", str(error), advice)]
    return []


def _get_advice(details: ErrorDetails) -> str:
    key_path = details["loc"]
    for depth in reversed(range(len(key_path))):
        key = str(key_path[depth])
        fields = get_schema_at(key_path[:depth]).get("properties", {})
        if details["type"] == "extra_forbidden":
            if candidates := get_close_matches(key, fields, 1, 0.7):
                return f"Did you mean `{candidates[0]}`?"
            return f"Remove it, or check its indentation. The keys here are: {', '.join(fields)}."
        if key in fields:
            return f"`{key}`: {fields[key]['description']}"
    return f"{REFERENCE_PATH} describes each key."


def _has_literal_secret(raw_config: RawConfig) -> bool:
    return any(
        has_password(value if key in ("source", "broker") else f"{key}={value}")
        for section in [*raw_config.get("cameras", {}).values(), *raw_config.values()]
        if isinstance(section, dict)
        for key, value in section.items()
        if isinstance(value, str) and key in ("source", "broker", "password", "token")
    )


def check_room(
    room: RoomConfig,
    host: str,
    probes: dict[str, ProbeResult],
    duration: float,
    get_model: ModelLoader = load_model,
    image_path: Path | None = None,
) -> Iterator[CheckResult]:
    """Check the part of the room on `host`, whose cameras were probed for `duration` seconds.

    `image_path`, if given, receives the annotated images.
    """
    if room.hosts and host not in room.hosts:
        advice = f"Give --host one of {', '.join(sorted(room.hosts))}, as for the launch's host:=."
        yield CheckResult(FAILURE, "host", f"no part of the room runs on {host}", advice)
        return
    lenses = find_lenses(room, probes)
    working_names = []
    for name in room.cameras:
        if name in probes:
            yield from (results := list(cameras.check_camera(room, name, probes[name])))
            if all(result.status is not FAILURE for result in results):
                working_names.append(name)
                yield check_detection_range(room, name, lenses.get(name))
        elif room.cameras[name].detections:
            message = "its `detections` topic has no images to check"
            yield CheckResult(SKIPPED, name, message, "Launch the room, and read /diagnostics.")
        else:
            yield CheckResult(SKIPPED, name, f"on {room.get_camera_host(name)}", _REMOTE_ADVICE)
    yield from cameras.check_clocks(room, probes)
    yield from check_lenses(room, probes)
    snapshot = RoomSnapshot()
    if probes:
        try:
            runs = run_detectors(room, probes, duration, get_model)
        except InputError as error:
            yield CheckResult(FAILURE, "model", str(error), f"See `model` in {REFERENCE_PATH}.")
            yield CheckResult(
                SKIPPED, "speed", "it needs the model, as do the agreement and the count"
            )
        else:
            yield from check_agreement(room, {name: run.tracks for name, run in runs.items()})
            yield check_speed(room, probes, runs)
            # An unusable image would count as an empty room.
            runs = {name: run for name, run in runs.items() if name in working_names}
            detections = {name: run.detections for name, run in runs.items()}
            snapshot = take_snapshot(room, detections, {n: run.tracks for n, run in runs.items()})
            yield from check_people(room, snapshot)
    if image_path:
        yield save_snapshot(image_path, room, snapshot, lenses)
    areas = [
        *check_coverage(room, next(iter(probes.values()), None)),
        *check_shape_ranges(room, lenses),
    ]
    yield from [result for result in areas if result.status is not OK] or areas
    if room.host in (None, host):
        yield from check_floor_plan(room)
        yield from check_outputs(room)
    else:
        yield CheckResult(SKIPPED, "outputs", f"on {room.host}", _REMOTE_ADVICE)


@dataclass(frozen=True)
class DetectorRun:
    """One camera's tracks in the probed images, and the CPU seconds per image."""

    tracks: list[CameraObservation]
    mean_seconds: float
    full_frame_seconds: float  # when every part of the image has changed
    detections: list[CameraObservation] = field(default_factory=list)  # with their images


def get_available_cores() -> float:
    """Return the CPU count, limited by a container's quota."""
    with suppress(OSError, ValueError):
        quota, period = map(int, _CPU_QUOTA_PATH.read_text().split())
        return min(quota / period, get_cpu_count())
    return get_cpu_count()


def run_detectors(
    room: RoomConfig, probes: dict[str, ProbeResult], duration: float, get_model: ModelLoader
) -> dict[str, DetectorRun]:
    """Time the detection stage of each working camera. Raises InputError for a bad model."""
    room = room.model_copy(update={"rate": cameras.get_probe_rate(room.rate)})
    cores = get_available_cores()
    model = get_model(room, thread_count=0 if needs_pytorch(room) else 1)
    # CPU time is independent of other load, but omits a PyTorch model's wait for the GPU.
    clock = (lambda: time.perf_counter() * cores) if needs_pytorch(room) else time.process_time
    runs = {}
    for name, probe in probes.items():
        with suppress(InputError):  # an invalid mask, which check_camera reports
            if probe.images:
                stage = DetectionStage(
                    room, name, model, checks_faults=False, applies_corrections=True
                )
                time_limit = MAX_SLOWDOWN * duration * cores / len(probes)
                runs[name] = _time_stage(stage, Tracker.from_room(room), probe, clock, time_limit)
    return runs


def _time_stage(
    stage: DetectionStage,
    tracker: Tracker,
    probe: ProbeResult,
    clock: Callable[[], float],
    time_limit: float,
) -> DetectorRun:
    observations: list[CameraObservation] = []
    durations: list[float] = []
    for timestamp, jpeg in probe.images:
        frame = Frame(timestamp, "probe.jpg", partial(bytes, jpeg))
        start = clock()
        observations += stage.update(frame, timestamp)
        durations.append(clock() - start)
        if sum(durations) > time_limit:
            break
    observations += stage.flush()
    timestamp += 2 * REFRESH_SECONDS  # so late that the change detector skips no region
    start = clock()
    stage.update(replace(frame, timestamp=timestamp), timestamp)
    stage.flush()
    full_frame_seconds = clock() - start
    mean_seconds = fmean(durations[1:] or [full_frame_seconds])  # the first includes the setup
    tracks = [
        CameraObservation(item.timestamp, tracker.update(item.timestamp, item.boxes))
        for item in observations
    ]
    return DetectorRun(tracks, mean_seconds, max(full_frame_seconds, mean_seconds), observations)


def check_speed(
    room: RoomConfig, probes: dict[str, ProbeResult], runs: dict[str, DetectorRun]
) -> CheckResult:
    """Estimate the load in cores. A camera without a run is assumed to cost the average."""
    if not runs:
        return CheckResult(SKIPPED, "speed", "no camera gave usable images")
    timed_probes = [probes[name] for name in runs]
    cores = get_available_cores()
    max_load = MAX_CPU_FRACTION * cores
    decode_load = len(probes) * fmean(probe.decode_seconds * probe.fps for probe in timed_probes)
    rate = fmean(min(probe.fps or room.rate, room.rate) for probe in timed_probes)
    image_rate = rate * len(probes)
    base_load = decode_load + image_rate * fmean(probe.encode_seconds for probe in timed_probes)
    mean_load = base_load + image_rate * fmean(run.mean_seconds for run in runs.values())
    peak_load = base_load + image_rate * fmean(run.full_frame_seconds for run in runs.values())
    message = f"takes {mean_load:.2f} of {cores:g} cores now, and {peak_load:.2f} at peak load"
    if len(runs) < len(probes):
        message += f", estimated from {len(runs)} of {len(probes)} cameras"
    values = {"mean_load": mean_load, "peak_load": peak_load}
    if peak_load <= max_load:
        return CheckResult(OK, "speed", message, values=values)
    max_rate = rate * (max_load - decode_load) / (peak_load - decode_load)
    advice = f"Lower `rate` to {0.95 * max_rate:.2g}, or give some cameras another `host`."
    if decode_load > max_load / 2:
        advice = f"Lower the cameras' frame rate or size: decoding takes {decode_load:.1f} cores."
    if needs_pytorch(room):
        advice += " The model `compact` is much faster."
    status = FAILURE if mean_load > max_load else WARNING
    return CheckResult(status, "speed", message, advice, values)


def check_outputs(room: RoomConfig | BuildingConfig) -> Iterator[CheckResult]:
    """Check the enabled outputs, without writing or publishing anything."""
    for name, advice in _OUTPUT_ADVICE.items():
        if config := getattr(room, name, None):
            failures = cameras.check_variables(name, *vars(config).values())
            try:
                yield from failures or [CheckResult(OK, name, _probe_output(config))]
            except InputError as error:
                yield CheckResult(FAILURE, name, str(error), advice)


def _probe_output(config: HistoryConfig | DashboardConfig | MqttConfig | BacnetConfig) -> str:
    match config:
        case HistoryConfig():
            if not is_uninitialized(path := Path(config.path)):
                with closing(HistoryReader(path)) as reader:
                    reader.get_time_range()
            check_writable(path)
            return f"{path} is writable"
        case DashboardConfig():
            config.resolve_token()
            family = socket.AF_INET6 if ":" in config.address else socket.AF_INET
            try:
                with socket.socket(family, socket.SOCK_DGRAM) as listener:
                    listener.bind((config.address, 0))  # a running room occupies its own port
            except OSError:
                raise InputError(f"{config.address} is not an address of this machine") from None
            return f"will listen on {config.address} once it is started"
        case MqttConfig():
            config.check_environment()
            probe_broker(config)
            return "the broker accepts the connection and the credentials"
        case BacnetConfig():
            return f"will listen on {get_local_interface(config)} once it is started"
