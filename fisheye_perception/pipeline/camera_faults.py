"""What the fusion knows from the detectors' fault reports."""

from collections import deque
from collections.abc import Collection, Iterable
from dataclasses import replace

from fisheye_perception.faults import Fault, FaultCode, FaultReport
from fisheye_perception.timing import Watchdog
from fisheye_perception.types import Occupancy, Status

MAX_PENDING_REPORTS = 10_000  # of one camera, whose delayed detections have yet to arrive


class FaultReportBuffer:
    """One camera's reports, which precede their frames' tracks if detection is delayed.

    A report also applies to the frames of the next `timeout` seconds, so that one which arrives
    after its tracks, or is lost, does not interrupt a lasting fault.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._reports: deque[FaultReport] = deque(maxlen=MAX_PENDING_REPORTS)
        self._watchdog = Watchdog(timeout)

    def update(self, report: FaultReport, receive_time: float) -> None:
        """Add a report."""
        if self._reports and report.timestamp < self._reports[-1].timestamp:
            self._reports.clear()
        self._reports.append(report)
        self._watchdog.reset(receive_time)

    def get_faults(self, now: float) -> tuple[Fault, ...]:
        """Return the faults of the latest report, until it times out."""
        return () if self._watchdog.is_expired(now) else self._reports[-1].faults

    def select_faults(self, timestamp: float) -> tuple[Fault, ...]:
        """Return the faults that apply to the frame at `timestamp`, and drop earlier reports."""
        reports = self._reports
        while len(reports) > 1 and reports[1].timestamp <= timestamp:
            reports.popleft()
        applies = reports and 0 <= timestamp - reports[0].timestamp < self._timeout
        return reports[0].faults if applies else ()


class DarkRoomMonitor:
    """Decides whether every camera is dark, and last saw the room empty."""

    def __init__(self, camera_names: Iterable[str], timeout: float) -> None:
        self._dark_watchdogs = {name: Watchdog(timeout) for name in camera_names}
        self._empty_cameras: set[str] = set()
        self._empty_zones: set[str] = set()

    def reset(self) -> None:
        """Discard what the cameras last saw, since the room was not observed continuously."""
        self._empty_cameras.clear()

    def update_count(
        self, occupancy: Occupancy, camera_names: Collection[str], obscured_cameras: Collection[str]
    ) -> None:
        """Record a count from `camera_names`. People who fade with the light have not left."""
        if occupancy.count:
            self._empty_cameras.difference_update(camera_names)
        else:
            self._empty_cameras.update(set(camera_names).difference(obscured_cameras))
        self._empty_zones = {zone.name for zone in occupancy.zones if zone.count == 0}

    def update_faults(self, camera_name: str, report: FaultReport, receive_time: float) -> None:
        """Record a report. A corrupt frame says nothing about the light."""
        codes = {fault.code for fault in report.faults}
        watchdog = self._dark_watchdogs[camera_name]
        if FaultCode.IMAGE_DARK in codes:
            watchdog.reset(receive_time)
        elif codes != {FaultCode.INPUT_INVALID}:
            self._dark_watchdogs[camera_name] = Watchdog(watchdog.timeout)

    def is_dark_and_empty(self, now: float) -> bool:
        """Return whether the count remains 0."""
        return all(
            name in self._empty_cameras and not watchdog.is_expired(now)
            for name, watchdog in self._dark_watchdogs.items()
        )

    def make_empty_occupancy(self, unknown: Occupancy) -> Occupancy:
        """Return `unknown` as DEGRADED, with 0 for the room and for each zone that had a count."""
        zones = tuple(
            replace(zone, count=0) if zone.name in self._empty_zones else zone
            for zone in unknown.zones
        )
        return replace(unknown, status=Status.DEGRADED, count=0, zones=zones)
