"""The last stage: timestamp filters, synchronization, fusion, counting, timeouts and the pause."""

import logging
from dataclasses import replace
from itertools import chain

from fisheye_perception.config.room import RoomConfig
from fisheye_perception.errors import InputError
from fisheye_perception.faults import (
    DEGRADING_CODES,
    Fault,
    FaultCode,
    FaultReport,
    remove_duplicate_faults,
)
from fisheye_perception.fusion.fusion import MultiCameraFusion
from fisheye_perception.fusion.pose_monitor import PoseDriftMonitor
from fisheye_perception.fusion.synchronizer import BacklogFilter, ClockOffsetMonitor, Synchronizer
from fisheye_perception.io.robot_calibration import RobotCalibration
from fisheye_perception.occupancy.counter import OccupancyCounter
from fisheye_perception.pipeline.camera_faults import DarkRoomMonitor, FaultReportBuffer
from fisheye_perception.timing import Watchdog, get_camera_timeout
from fisheye_perception.types import (
    CameraObservation,
    RoomResult,
    Status,
    SynchronizedFrameSet,
)

log = logging.getLogger(__name__)


class FusionStage:
    """Turns the tracks of a room's cameras into results. `occupancy` is the latest one's.

    `now` and `receive_time` are seconds on a steady clock. `wall_time` and `timestamp` are seconds
    on the clock that the cameras should have.

    Parameters
    ----------
    is_live
        Whether to drop backlogs, and the tracks of a camera whose clock is ahead. Both filters
        depend on receive times, which a recording does not reproduce.
    first_id
        The id of the first person.

    Attributes
    ----------
    calibration
        The caller feeds or replaces it. A camera that it cannot complete is left out, with a fault.
    """

    def __init__(self, room: RoomConfig, *, is_live: bool = False, first_id: int = 1) -> None:
        self.is_paused = False
        self.handled_count = 0
        self.dropped_count = 0
        self.calibration = RobotCalibration(room)
        self._calibration_faults: dict[str, list[Fault]] = {}
        self._room = room
        self._is_live = is_live
        self._timeout = get_camera_timeout(room.rate)
        self._watchdog = Watchdog(self._timeout)
        self._backlog_filters = {name: BacklogFilter(self._timeout) for name in room.cameras}
        self._clock_monitor = ClockOffsetMonitor(self._timeout)
        self._clock_offsets: dict[str, float] = {}
        self._input_faults: dict[str, Fault] = {}
        self._reports = {name: FaultReportBuffer(self._timeout) for name in room.cameras}
        self._frame_faults: list[Fault] = []  # of the frames in the last result
        self._dark_monitor = DarkRoomMonitor(room.cameras, self._timeout)
        self._synchronizer = Synchronizer(list(room.cameras), room.rate)
        self._fusion = MultiCameraFusion(room, first_id)
        self._pose_monitor = PoseDriftMonitor(room.measured_poses, self._fusion.get_lens)
        self._counter = OccupancyCounter(room)
        self.occupancy = self._counter.update_unknown(0.0)

    def update(
        self,
        camera_name: str,
        tracks: CameraObservation,
        receive_time: float,
        wall_time: float | None = None,
    ) -> list[RoomResult]:
        """Return a result for each period that `tracks` completes.

        Unusable tracks are dropped, and `get_faults` gives the cause.
        """
        wall_time = receive_time if wall_time is None else wall_time
        if self.is_paused:
            return []
        if self._is_live and not self._try_accept(camera_name, tracks, receive_time, wall_time):
            return []
        if tracks.header:
            self.calibration.optical_frames[camera_name] = tracks.header.frame_id
        faults = self._update_calibration(camera_name, tracks.timestamp)
        for fault in faults:
            if fault not in self._calibration_faults.get(camera_name, []):
                log.warning("%s", fault)
        self._calibration_faults[camera_name] = faults
        if faults:
            self.dropped_count += 1
            return []
        code = FaultCode.LENS_MISMATCH
        try:
            self._fusion.get_lens(camera_name, tracks.boxes.image_size)
            code = FaultCode.INPUT_INVALID
            self._fusion.validate_boxes(camera_name, tracks.boxes)
        except InputError as error:
            self.record_invalid_input(camera_name, error, code)
            return []
        self._input_faults.pop(camera_name, None)
        self.handled_count += 1
        self._watchdog.reset(receive_time)
        return list(map(self.fuse, self._synchronizer.update(camera_name, tracks)))

    def update_faults(
        self,
        camera_name: str,
        report: FaultReport,
        receive_time: float,
        wall_time: float | None = None,
    ) -> list[RoomResult]:
        """Record a frame's faults. While the room `is_dark_and_empty`, each period gives a 0."""
        if self.is_paused:
            return []
        self._reports[camera_name].update(report, receive_time)
        self._dark_monitor.update_faults(camera_name, report, receive_time)
        results = self.check_timeout(receive_time, wall_time)
        # One camera sets the pace, so that the timestamps are of one clock.
        is_due = camera_name == next(iter(self._reports)) and self.is_timed_out(receive_time)
        if is_due and self.is_dark_and_empty(receive_time):
            unknown = self._counter.update_unknown(report.timestamp)
            desks = self._counter.update_empty_desks(report.timestamp, self._find_displaced())
            self.occupancy = replace(self._dark_monitor.make_empty_occupancy(unknown), desks=desks)
            results.append(RoomResult(self.occupancy))
        return results

    def fuse(self, frame_set: SynchronizedFrameSet) -> RoomResult:
        """Return the result for synchronized tracks. Raises InputError if they are unusable."""
        camera_names = list(frame_set.observations)
        for name, observation in frame_set.observations.items():
            self._update_calibration(name, observation.timestamp)  # a later frame may have moved it
        self._frame_faults = [
            fault
            for name, observation in frame_set.observations.items()
            for fault in self._reports[name].select_faults(observation.timestamp)
            if fault.code in DEGRADING_CODES
        ]
        obscured_cameras = self._find_cameras(FaultCode.VIEW_OBSCURED)
        if self._pose_monitor.update(frame_set):
            self._fusion.reset_disagreements()
        frame_set = self._remove_displaced(frame_set)
        timestamp = frame_set.timestamp
        fusion_result = self._fusion.update(timestamp, frame_set.observations, obscured_cameras)
        unreliable_cameras = obscured_cameras + self._find_displaced()
        self.occupancy = self._counter.update(timestamp, fusion_result, unreliable_cameras)
        self._dark_monitor.update_count(self.occupancy, camera_names, obscured_cameras)
        faults = self._frame_faults + self._pose_monitor.get_faults() + self._fusion.get_faults()
        if faults or self._clock_offsets:
            self.occupancy = replace(self.occupancy, status=Status.DEGRADED)
        images = {
            name: observation.image
            for name, observation in frame_set.observations.items()
            if observation.image is not None
        }
        return RoomResult(self.occupancy, fusion_result, images, frame_set.observations)

    def record_invalid_input(
        self, camera_name: str, error: InputError, code: FaultCode = FaultCode.INPUT_INVALID
    ) -> None:
        """Count a dropped message, and report `error` until that camera sends a valid one."""
        self.dropped_count += 1
        fault = Fault(code, str(error), camera_name)
        if fault != self._input_faults.get(camera_name):
            log.warning("%s", fault)
        self._input_faults[camera_name] = fault

    def check_timeout(self, now: float, wall_time: float | None = None) -> list[RoomResult]:
        """If all cameras have timed out, return the pending results and then one UNKNOWN.

        Its timestamp is `wall_time`, or by default one camera timeout after the last result. A room
        that `is_dark_and_empty` gets no UNKNOWN.
        """
        if not self.is_timed_out(now):
            return []
        results = self.flush()
        # After the outage, the first frame set waits for all cameras, whichever arrives first.
        self._synchronizer.reset()
        if self.occupancy.status != Status.UNKNOWN and not self.is_dark_and_empty(now):
            timestamp = self.occupancy.timestamp + self._timeout if wall_time is None else wall_time
            results.append(self.report_unknown(timestamp))
        return results

    def report_unknown(self, timestamp: float) -> RoomResult:
        """Clear the alerts, and return an UNKNOWN result."""
        self._dark_monitor.reset()
        self._frame_faults = []
        self.occupancy = replace(self._counter.update_unknown(timestamp), paused=self.is_paused)
        return RoomResult(self.occupancy)

    def flush(self) -> list[RoomResult]:
        """Return the results that still wait for a camera."""
        return list(map(self.fuse, self._synchronizer.flush()))

    def reset(self) -> None:
        """Return to the initial state with zero line totals, as at the start of a recording."""
        self._synchronizer.reset()
        self._pose_monitor.reset()
        self._reports = {name: FaultReportBuffer(self._timeout) for name in self._reports}
        self._dark_monitor = DarkRoomMonitor(self._reports, self._timeout)
        self._watchdog = Watchdog(self._timeout)
        self.reset_counts(0.0)
        self.report_unknown(0.0)

    def reset_counts(self, timestamp: float) -> list[RoomResult]:
        """Discard all people, and set the line totals to zero."""
        self._fusion.reset()
        self._counter.reset()
        return self._refresh_unknown(timestamp)

    def set_paused(self, is_paused: bool, timestamp: float) -> list[RoomResult]:
        """Pause or resume counting. A change returns an UNKNOWN result."""
        if is_paused == self.is_paused:
            return []
        self.is_paused = is_paused
        self._synchronizer.reset()
        return [self.report_unknown(timestamp)]

    def apply_config(self, room: RoomConfig, timestamp: float) -> list[RoomResult]:
        """Apply the room's shapes, exclusions, capacity and poses."""
        previous_poses = self._room.poses, self._room.measured_poses
        cameras = {}
        for name, camera in self._room.cameras.items():
            # A running room's lenses, and its poses from TF, change only through `calibration`.
            update: dict[str, object] = {"exclude": room.cameras[name].exclude}
            if name not in self.calibration.pose_cameras:
                update["pose_config"] = room.cameras[name].pose_config
            cameras[name] = camera.model_copy(update=update)
        self._room = room = room.model_copy(update={"cameras": cameras})
        if (room.poses, room.measured_poses) != previous_poses:
            self._fusion.reset()  # or people would jump across lines to their new positions
            self._synchronizer.reset()
            self._pose_monitor = PoseDriftMonitor(room.measured_poses, self._fusion.get_lens)
        self._fusion.apply_config(room)
        self._counter.apply_config(room)
        return self._refresh_unknown(timestamp)

    def restart_timeout(self, receive_time: float, now: float) -> None:
        """Measure from `now`, if the last tracks have `receive_time`: inference is no outage."""
        self._watchdog.postpone(receive_time, now)

    def is_dark_and_empty(self, now: float) -> bool:
        """Return whether the room was empty when its lights went off, and no image has changed."""
        return self._dark_monitor.is_dark_and_empty(now)

    def is_timed_out(self, now: float) -> bool:
        """Return whether no camera has sent usable tracks within the camera timeout."""
        return self._watchdog.is_expired(now)

    def get_faults(self, now: float, wall_time: float | None = None) -> list[Fault]:
        """Return the current faults, with causes before their consequences."""
        if self.is_paused:
            return [Fault(FaultCode.PAUSED, "counting is paused")]
        reported = [fault for buffer in self._reports.values() for fault in buffer.get_faults(now)]
        faults = [*reported, *self._frame_faults, *self._input_faults.values()]
        faults += chain.from_iterable(self._calibration_faults.values())
        offsets = self._clock_monitor.get_offsets(now if wall_time is None else wall_time)
        for name, offset in offsets.items():
            direction = "ahead of the others'" if offset > 0 else "behind, or its tracks are late"
            message = f"its clock is {abs(offset):.0f} s {direction}; set its host's clock by NTP"
            faults.append(Fault(FaultCode.CLOCK_OFFSET, message, name))
        faults += self._pose_monitor.get_faults() + self._fusion.get_faults()
        faults += self._get_missing_camera_faults(faults, {fault.camera for fault in reported})
        full_areas = [self._room.name] if self.occupancy.over_capacity else []
        full_areas += [zone.name for zone in self.occupancy.zones if zone.over_capacity]
        if full_areas:
            faults.append(Fault(FaultCode.OVER_CAPACITY, f"over capacity: {', '.join(full_areas)}"))
        return remove_duplicate_faults(faults)

    def _get_missing_camera_faults(
        self, causes: list[Fault], reporting_cameras: set[str | None]
    ) -> list[Fault]:
        displaced_cameras = [fault.camera for fault in causes if fault.code is FaultCode.POSE_DRIFT]
        present_cameras = {*self.occupancy.live_cameras, *displaced_cameras}
        present_cameras.update(self._room.unplaced_cameras)  # they have their own fault
        reporting_cameras |= {name for name, items in self._calibration_faults.items() if items}
        names = [name for name in self._room.cameras if name not in present_cameras]
        message = "no current tracks; it is down, covered or frozen, or `rate` is too high"
        faults = [Fault(FaultCode.CAMERA_MISSING, message, name) for name in names]
        # A host that reports a fault is reachable.
        if any(self._room.is_remote(name) and name not in reporting_cameras for name in names):
            message = (
                "a camera's host may be unreachable; every host needs the same ROS_DOMAIN_ID, and "
                "ROS_AUTOMATIC_DISCOVERY_RANGE=SUBNET"
            )
            faults.append(Fault(FaultCode.HOST_UNREACHABLE, message))
        return faults

    def _update_calibration(self, camera_name: str, timestamp: float) -> list[Fault]:
        """Apply the camera's lens and pose at `timestamp`, or return why they are unknown."""
        if camera_name in self._room.unplaced_cameras:
            message = (
                "has no pose, so it is not counted; use Place cameras on the dashboard, or run "
                "`fisheye calibrate`"
            )
            return [Fault(FaultCode.TRANSFORM_MISSING, message, camera_name)]
        room, faults = self.calibration.complete_camera(self._room, camera_name, timestamp)
        if room is not self._room:
            self._room = room
            self._fusion.apply_config(room)
            self._counter.apply_cameras(room)
            self._pose_monitor = PoseDriftMonitor(room.measured_poses, self._fusion.get_lens)
        # A camera that is placed by hand has the nominal lens until its CameraInfo arrives.
        return [] if room.cameras[camera_name].has_manual_pose else faults

    def _find_cameras(self, code: FaultCode) -> list[str]:
        return [fault.camera for fault in self._frame_faults if fault.camera and fault.code is code]

    def _find_displaced(self) -> list[str]:
        names = [fault.camera for fault in self._pose_monitor.get_faults() if fault.camera]
        return names + self._find_cameras(FaultCode.POSE_DRIFT)

    def _remove_displaced(self, frame_set: SynchronizedFrameSet) -> SynchronizedFrameSet:
        """Leave out each camera that the others or its own image show displaced, but not all."""
        frame_set = self._pose_monitor.remove_displaced(frame_set)
        displaced_cameras = self._find_cameras(FaultCode.POSE_DRIFT)
        observations = frame_set.observations
        remaining = {n: o for n, o in observations.items() if n not in displaced_cameras}
        return replace(frame_set, observations=remaining or observations)

    def _try_accept(
        self, camera_name: str, tracks: CameraObservation, receive_time: float, wall_time: float
    ) -> bool:
        if not self._backlog_filters[camera_name].try_accept(receive_time, tracks.timestamp):
            return False
        self._clock_monitor.update(camera_name, wall_time, tracks.timestamp)
        self._clock_offsets = self._clock_monitor.get_offsets(wall_time)
        # A camera that is ahead would make the correct ones seem late.
        return self._clock_offsets.get(camera_name, 0) <= self._timeout

    def _refresh_unknown(self, timestamp: float) -> list[RoomResult]:
        """While the status is UNKNOWN, no frame set is coming that would carry a change."""
        return [self.report_unknown(timestamp)] if self.occupancy.status == Status.UNKNOWN else []
