"""Checks of the calibration against the image circles, the detected people and the zones."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fisheye_perception.calibration.capture import CalibrationDataset
from fisheye_perception.checks.cameras import ProbeResult
from fisheye_perception.checks.results import FAILURE, OK, SKIPPED, WARNING, CheckResult
from fisheye_perception.config.fusion import FusionConfig
from fisheye_perception.config.room import RoomConfig
from fisheye_perception.errors import InputError
from fisheye_perception.faults import Fault
from fisheye_perception.fusion.camera_view import CameraView
from fisheye_perception.fusion.fusion import MultiCameraFusion
from fisheye_perception.fusion.pose_monitor import CHECK_INTERVAL_SECONDS, PoseDriftMonitor
from fisheye_perception.geometry.image_circle import Circle
from fisheye_perception.geometry.lens import Lens
from fisheye_perception.occupancy.coverage import find_coverage_gaps, has_known_views
from fisheye_perception.types import CameraObservation, SynchronizedFrameSet

MAX_CENTER_OFFSET_RADII = 0.06
MIN_FIELD_OF_VIEW_DEGREES = 130
MAX_FIELD_OF_VIEW_DEGREES = 235
MIN_VISIBILITY = 0.5
MIN_MEASUREMENT_COUNT = 12
WARNING_AGREEMENT = 0.8  # the demo's cameras reach 0.98
FAILURE_AGREEMENT = 0.5  # a camera that is rotated by 30 degrees reaches 0.4 by chance
_CHECK_NAME = "calibration"
_CALIBRATE_ADVICE = "Run `fisheye calibrate` with --height METERS while people walk around."
_PLACEMENT_ADVICE = (
    "Start the room, and use Place cameras on its dashboard. Or, if the cameras overlap, run "
    "`fisheye calibrate` with --height METERS while people walk around."
)


def check_robot_calibration(
    room: RoomConfig, names: list[str], faults: list[Fault]
) -> list[CheckResult]:
    """Report what CameraInfo and TF have given to the cameras `names` of `room`."""
    advice = "See docs/guides/robot.md."
    results = [CheckResult(FAILURE, _CHECK_NAME, str(fault), advice) for fault in faults]
    for name in names:
        pose = room.cameras[name].pose
        if pose and room.cameras[name].lens:
            position = ", ".join(f"{value:z.2f}" for value in pose.position)
            message = f"{name}: has its lens, and is at {position} in `{room.floor_frame}`"
            results.append(CheckResult(OK, _CHECK_NAME, message))
        elif name in room.uncalibrated_cameras and all(fault.camera != name for fault in faults):
            results.append(CheckResult(SKIPPED, _CHECK_NAME, f"{name}: no further image arrived"))
    return results


def check_lenses(room: RoomConfig, probes: dict[str, ProbeResult]) -> Iterator[CheckResult]:
    """Check that the cameras are calibrated, and that each lens matches its image circle."""
    status = FAILURE if len(room.cameras) > 1 else WARNING  # one camera counts without a lens
    cameras = room.cameras
    uses_tf = bool(room.frame_id)
    if pending_names := room.uncalibrated_cameras:
        # `check_robot_calibration` covers the others.
        names = [n for n in pending_names if not cameras[n].has_calibration_source(uses_tf=uses_tf)]
        if unplaced_names := room.unplaced_cameras:
            message = f"{', '.join(unplaced_names)}: no `pose`, so not counted"
            yield CheckResult(FAILURE, _CHECK_NAME, message, _PLACEMENT_ADVICE)
        if names := [name for name in names if name not in unplaced_names]:
            message = f"{', '.join(names)}: no `lens`, so the room cannot be launched"
            yield CheckResult(FAILURE, _CHECK_NAME, message, _CALIBRATE_ADVICE)
    elif len(cameras) > 1 or room.frame_id:
        if names := [name for name in cameras if name not in room.measured_poses]:
            message = f"{', '.join(names)}: placed by hand or without a `lens`, so approximate"
            yield CheckResult(OK, _CHECK_NAME, message)
    elif not all(camera.is_calibrated or camera.has_manual_pose for camera in cameras.values()):
        if any(shape.floor for shape in room.shapes):
            message = "`floor` zones and lines are approximate for an uncalibrated camera"
            advice = f"{_CALIBRATE_ADVICE} Or use `picture`."
            yield CheckResult(status, _CHECK_NAME, message, advice)
        else:
            yield CheckResult(OK, _CHECK_NAME, "a single camera needs none")
    for name, probe in probes.items():
        if not (lens := room.cameras[name].lens):
            continue
        try:
            if not probe.circle:
                raise InputError("there is no image circle to compare its lens with")
            is_match, message = _compare_lens(lens.resize(probe.image_size), probe.circle)
        except InputError as error:
            yield CheckResult(SKIPPED, _CHECK_NAME, f"{name}: {error}")
            continue
        advice = "" if is_match else f"The `lens` does not match the image. {_CALIBRATE_ADVICE}"
        yield CheckResult(OK if is_match else status, _CHECK_NAME, f"{name}: {message}", advice)


def _compare_lens(lens: Lens, circle: Circle) -> tuple[bool, str]:
    offset = np.linalg.norm(np.subtract(lens.center, circle.center))
    edge_rays = lens.unproject(lens.center + np.diag(circle.radii))
    degrees = np.degrees(np.arccos(edge_rays[:, 2])).sum()
    is_centered = offset <= MAX_CENTER_OFFSET_RADII * max(circle.radii)
    is_match = is_centered and MIN_FIELD_OF_VIEW_DEGREES < degrees < MAX_FIELD_OF_VIEW_DEGREES
    span = f"{degrees:.0f}" if degrees < MAX_FIELD_OF_VIEW_DEGREES else "implausibly many"
    return bool(is_match), f"its lens is {offset:.1f} pixels off center, and spans {span} degrees"


def check_agreement(
    room: RoomConfig, tracks: dict[str, list[CameraObservation]]
) -> Iterator[CheckResult]:
    """Check that cameras with a clear view of a person locate them at the same position."""
    if len(room.cameras) == 1:
        return
    room = room.model_copy(update={"fusion": FusionConfig()})
    try:
        if len(tracks) < 2 or room.uncalibrated_cameras:
            raise InputError("it needs a calibration, and two working cameras on this host")
        dataset = CalibrationDataset(list(tracks), max(room.rate, 1))
        for name, observations in tracks.items():
            for observation in observations:
                dataset.add_observation(name, observation)
        frame_sets = [item for item in dataset.get_frame_sets() if len(item.observations) > 1]
        matches = _collect_matches(room, frame_sets)
        displaced_camera = _find_displaced_camera(room, frame_sets)
    except InputError as error:
        yield CheckResult(SKIPPED, _CHECK_NAME, f"the cameras' agreement: {error}")
        return
    skipped = [name for name in tracks if len(matches[name]) < MIN_MEASUREMENT_COUNT]
    agreements = {name: np.mean(matches[name]) for name in tracks if name not in skipped}
    outliers = [
        f"{key} {value:.0%}" for key, value in agreements.items() if value < WARNING_AGREEMENT
    ]
    if displaced_camera:
        message = f"{displaced_camera} seems to have been rotated since its calibration"
        advice = "Restore its pose, or run `fisheye calibrate` with --keep-lenses."
        yield CheckResult(FAILURE, _CHECK_NAME, message, advice)
    elif outliers:
        yield CheckResult(
            FAILURE if min(agreements.values()) < FAILURE_AGREEMENT else WARNING,
            _CHECK_NAME,
            f"low agreement with the other cameras on people's positions: {', '.join(outliers)}",
            "If a camera was moved or two were swapped, run `fisheye calibrate` or place it again. "
            "If a wall or a screen is the cause, cover it with an `exclude` polygon.",
        )
    elif agreements:
        mean = np.mean(list(agreements.values()))
        yield CheckResult(OK, _CHECK_NAME, f"{', '.join(agreements)} agree on {mean:.0%} of people")
    if skipped:
        message = f"{', '.join(skipped)}: too few people in view of another camera"
        yield CheckResult(SKIPPED, _CHECK_NAME, message, "Have people walk; give --seconds 20.")


def _collect_matches(
    room: RoomConfig, frame_sets: list[SynchronizedFrameSet]
) -> dict[str, list[bool]]:
    """Return by camera, for each box in clear view of another camera, whether it was matched."""
    fusion = MultiCameraFusion(room)
    views = {name: CameraView(camera) for name, camera in room.cameras.items()}
    matches: dict[str, list[bool]] = {name: [] for name in room.cameras}
    for frame_set in frame_sets:
        fusion.reset()  # or the existence filter would learn to suppress the unmatched boxes
        people = fusion.update(frame_set.timestamp, frame_set.observations).people
        positions = np.reshape([person.position for person in people], (-1, 2))
        is_visible = {
            name: views[name].compute_visibility(positions) >= MIN_VISIBILITY
            for name in frame_set.observations
        }
        for index, person in enumerate(people):
            for name in person.track_ids:
                if any(is_visible[other][index] for other in is_visible.keys() - {name}):
                    matches[name].append(len(person.track_ids) > 1)
    return matches


def _find_displaced_camera(room: RoomConfig, frame_sets: list[SynchronizedFrameSet]) -> str | None:
    monitor = PoseDriftMonitor(room.measured_poses, MultiCameraFusion(room).get_lens)
    # The pose monitor tests one camera per interval, so each frame set is repeated for each.
    for index, frame_set in enumerate(item for item in frame_sets for _ in item.observations):
        monitor.update(replace(frame_set, timestamp=index * CHECK_INTERVAL_SECONDS))
    return next((fault.camera for fault in monitor.get_faults()), None)


def check_coverage(room: RoomConfig, probe: ProbeResult | None = None) -> list[CheckResult]:
    """Check that people in each zone, and at each line and desk, are in some camera's view.

    `probe` gives the image circle of a single camera without a lens.
    """
    if not room.shapes:
        return []
    if not has_known_views(room):
        return [CheckResult(SKIPPED, "areas", "coverage is unknown without a calibration")]
    geometry = (probe.image_size, probe.circle) if probe and not probe.error else ()
    advice = "Move it, add a camera, or change the masks. The dashboard shows it."
    results = [
        CheckResult(WARNING if gap.coverage else FAILURE, "areas", gap.message, advice)
        for gap in find_coverage_gaps(room, *geometry)
    ]
    return results or [CheckResult(OK, "areas", "the cameras cover every zone and line")]
