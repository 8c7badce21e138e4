"""All stages of one room in one process."""

import logging
import math
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from fisheye_perception.config.room import RoomConfig
from fisheye_perception.detection.backends.base import LoadedModel
from fisheye_perception.faults import Fault, FaultCode, FaultReport, remove_duplicate_faults
from fisheye_perception.io.frame import DetectionFrame, Frame
from fisheye_perception.pipeline.detection_stage import NamedObservation, RoomDetector
from fisheye_perception.pipeline.fusion_stage import FusionStage
from fisheye_perception.timing import RecordingClock, Sampler, Watchdog, get_camera_timeout
from fisheye_perception.tracking.tracker import Tracker
from fisheye_perception.types import CameraObservation, RoomResult, Status

# A recording of detections also has the faults that its detector reported.
InputBatch = Sequence[tuple[str, Frame | DetectionFrame | FaultReport]]
ObservationCallback = Callable[[str, CameraObservation], None]

log = logging.getLogger(__name__)


class Pipeline:
    """Detects, tracks, fuses and counts.

    `RoomDetector` and `FusionStage` describe the options that they receive. `on_detections`,
    `on_tracks` and `on_faults` are called with a camera's name and each of its intermediate
    results. The detections of `tracked_cameras` are tracks already.
    """

    def __init__(
        self,
        room: RoomConfig,
        image_cameras: Collection[str] | None = None,
        *,
        is_live: bool = False,
        model: LoadedModel | None = None,
        thread_count: int = 0,
        hold_seconds: float | None = None,
        first_id: int = 1,
        tracked_cameras: Collection[str] = (),
        on_detections: ObservationCallback | None = None,
        on_tracks: ObservationCallback | None = None,
        on_faults: Callable[[str, FaultReport], None] | None = None,
    ) -> None:
        self._rate = room.rate
        self._is_live = is_live
        self._on_detections = on_detections
        self._on_tracks = on_tracks
        self._on_faults = on_faults
        self._detector = RoomDetector(
            room,
            image_cameras,
            model=model,
            thread_count=thread_count,
            hold_seconds=hold_seconds,
            is_live=is_live,
        )
        self._trackers = {
            name: Tracker.from_room(room, first_id)
            for name in room.cameras
            if name not in tracked_cameras
        }
        self.detection_stages = self._detector.stages
        self.fusion_stage = FusionStage(room, is_live=is_live, first_id=first_id)
        self._pending_reports: dict[str, FaultReport] = {}
        for name, stage in self.detection_stages.items():
            stage.on_faults = partial(self._pending_reports.__setitem__, name)
        self._reset_clocks()

    def run(self, frame_batches: Iterable[InputBatch]) -> Iterator[RoomResult]:
        """Yield the results for all batches. A live pipeline reads this machine's clocks.

        The log names each cause of a status other than OK once.
        """
        logged_faults: set[tuple[FaultCode, str | None]] = set()
        for frame_batch in frame_batches:
            if self._is_live:
                results = self.update_live(frame_batch, time.monotonic, time.time())
            else:
                results = self.update(frame_batch)
            if any(result.occupancy.status != Status.OK for result in results):
                self._log_new_faults(logged_faults)
            yield from results
        yield from self.flush()

    def update(
        self,
        frame_batch: InputBatch,
        receive_time: float | None = None,
        wall_time: float | None = None,
    ) -> list[RoomResult]:
        """Return the results that are ready.

        Each period with a usable frame gives a count. A gap of more than the camera timeout gives
        one UNKNOWN result, as does each later period that has only unusable frames, unless the room
        is dark and empty.

        Parameters
        ----------
        receive_time, wall_time
            As for `FusionStage`. Omit both for a recording, whose timestamps then give the time.
        """
        for name, frame in frame_batch:
            self._recording_clock.update(name, frame.timestamp)
        now = self._recording_clock.now if receive_time is None else receive_time
        results = self.check_timeout(now, wall_time)
        handled_count = self._count_handled_frames()
        frames = [(name, item) for name, item in frame_batch if not isinstance(item, FaultReport)]
        for name, _ in frames:
            self.detection_stages[name].set_lens(self.fusion_stage.calibration.find_lens(name))
        detections = self._detector.update(frames, now)
        for name, item in frame_batch:
            report = (
                item if isinstance(item, FaultReport) else self._pending_reports.pop(name, None)
            )
            if report:
                results += self._process_report(name, report, now, wall_time)
        results += self._process(detections, now, wall_time)
        is_first_batch = self._watchdog.last_event_time == -math.inf
        if is_first_batch or self._count_handled_frames() > handled_count:
            self._watchdog.reset(now)
        elif self._watchdog.is_expired(now) and not (
            self.fusion_stage.is_paused or self.fusion_stage.is_dark_and_empty(now)
        ):
            timestamp = frame_batch[0][1].timestamp if frame_batch else wall_time
            if timestamp is not None and self._unknown_sampler.try_accept(timestamp):
                results.append(self.fusion_stage.report_unknown(timestamp))
        return results

    def update_live(
        self, frame_batch: InputBatch, get_steady_time: Callable[[], float], wall_time: float
    ) -> list[RoomResult]:
        """Call `update`, and measure the timeouts from its end: inference is no outage."""
        receive_time = get_steady_time()
        results = self.update(frame_batch, receive_time, wall_time)
        now = get_steady_time()
        for stage in self.detection_stages.values():
            stage.restart_timeouts(receive_time, now)
        self.fusion_stage.restart_timeout(receive_time, now)
        self._watchdog.postpone(receive_time, now)
        return results

    def check_timeout(self, now: float, wall_time: float | None = None) -> list[RoomResult]:
        """Return the results that silent cameras have made due."""
        if self._watchdog.is_expired(now):
            results = self._process(self._detector.flush(), self._watchdog.last_event_time, None)
        else:
            results = self._process(self._detector.check_timeout(now), now, wall_time)
        return results + self._sample_timeout(self.fusion_stage.check_timeout(now, wall_time))

    def flush(self) -> list[RoomResult]:
        """Return the results that still wait for later frames."""
        results = self._process(self._detector.flush(), self._watchdog.last_event_time, None)
        return results + self.fusion_stage.flush()

    def reset(self) -> None:
        """Return to the initial state, as at the start of a recording. Ids are not reused."""
        for stage in self.detection_stages.values():
            stage.reset()
        for tracker in self._trackers.values():
            tracker.reset()
        self.fusion_stage.reset()
        self._reset_clocks()

    def set_paused(self, is_paused: bool, timestamp: float) -> list[RoomResult]:
        """Pause or resume detection and counting. A change returns an UNKNOWN result."""
        for stage in self.detection_stages.values():
            stage.is_paused = is_paused
        return self.fusion_stage.set_paused(is_paused, timestamp)

    def apply_config(self, room: RoomConfig, timestamp: float) -> list[RoomResult]:
        """Apply the room's `min_score`, zones, lines, exclusions and capacity."""
        detections = self._detector.apply_config(room)
        results = self._process(detections, self._watchdog.last_event_time, None)
        return results + self.fusion_stage.apply_config(room, timestamp)

    def get_faults(self, now: float | None = None, wall_time: float | None = None) -> list[Fault]:
        """Return the faults of all stages. Omit the times for a recording."""
        now = self._recording_clock.now if now is None else now
        stages = self.detection_stages.values()
        camera_faults = [fault for stage in stages for fault in stage.get_faults(now)]
        return remove_duplicate_faults(camera_faults + self.fusion_stage.get_faults(now, wall_time))

    def _reset_clocks(self) -> None:
        timeout = get_camera_timeout(self._rate)
        self._recording_clock = RecordingClock(timeout)
        self._watchdog = Watchdog(timeout)  # of usable frames from any camera
        self._unknown_sampler = Sampler(self._rate)
        self._wall_time: float | None = None

    def _count_handled_frames(self) -> int:
        return sum(stage.handled_count for stage in self.detection_stages.values())

    def _log_new_faults(self, logged_faults: set[tuple[FaultCode, str | None]]) -> None:
        times = (time.monotonic(), time.time()) if self._is_live else ()
        faults = self.get_faults(*times)
        now = times[0] if times else self._recording_clock.now
        for stage in self.detection_stages.values():  # they log their own
            logged_faults.update((fault.code, fault.camera) for fault in stage.get_faults(now))
        for fault in faults:
            if (fault.code, fault.camera) not in logged_faults:
                logged_faults.add((fault.code, fault.camera))
                log.warning("%s", fault)

    def _sample_timeout(self, results: list[RoomResult]) -> list[RoomResult]:
        """Return `results`, and prevent a second UNKNOWN in the period of the last one."""
        if results:
            self._unknown_sampler.try_accept(results[-1].occupancy.timestamp)
        return results

    def _process_report(
        self, camera_name: str, report: FaultReport, now: float, wall_time: float | None
    ) -> list[RoomResult]:
        if self._on_faults:
            self._on_faults(camera_name, report)
        # A dark room has had a result in every period, so its end is no gap.
        timestamp = report.timestamp if wall_time is None else wall_time
        results = self.fusion_stage.update_faults(camera_name, report, now, timestamp)
        return self._sample_timeout(results)

    def _process(
        self, detections: list[NamedObservation], receive_time: float, wall_time: float | None
    ) -> list[RoomResult]:
        """Track and fuse. Without a `wall_time`, that of the last frames is used."""
        if wall_time is not None:
            self._wall_time = wall_time
        results = []
        for name, observation in detections:
            if self._on_detections:
                self._on_detections(name, observation)
            # Angles are rounded as between separate nodes, so that both give the same bits.
            boxes = observation.boxes
            boxes = boxes.quantize_angles() if self.detection_stages[name].model else boxes
            tracker = self._trackers.get(name)
            tracked_boxes = tracker.update(observation.timestamp, boxes) if tracker else boxes
            if self._on_tracks:
                self._on_tracks(name, replace(observation, boxes=tracked_boxes))
            tracks = replace(observation, boxes=tracked_boxes.quantize_angles())
            results += self.fusion_stage.update(name, tracks, receive_time, self._wall_time)
        return results
