"""The first stage: sampling, image faults, the detector and its delayed output."""

import heapq
import logging
import math
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from fisheye_perception.config.room import RoomConfig
from fisheye_perception.detection.backends.base import LoadedModel
from fisheye_perception.detection.correction_file import get_corrections_path
from fisheye_perception.detection.correction_requests import (
    NO_IMAGES_MESSAGE,
    CorrectionAction,
    CorrectionList,
    CorrectionRequest,
)
from fisheye_perception.detection.corrections import CorrectionFilter
from fisheye_perception.detection.keyframes import (
    delete_keyframes,
    get_keyframe_path,
    get_shape_points,
)
from fisheye_perception.detection.mask import Mask
from fisheye_perception.detection.registry import create_camera_detector, load_model, map_cameras
from fisheye_perception.errors import InputError, prefix_errors
from fisheye_perception.faults import Fault, FaultCode, FaultReport
from fisheye_perception.geometry.lens import Lens
from fisheye_perception.io.frame import CameraFaultError, DetectionFrame, Frame
from fisheye_perception.timing import RecordingClock, Sampler, Watchdog, get_camera_timeout
from fisheye_perception.types import Boxes, CameraObservation, ImageContent

# At most one frame per camera. An empty batch means that all live cameras are silent.
FrameBatch = Sequence[tuple[str, Frame | DetectionFrame]]
NamedObservation = tuple[str, CameraObservation]

log = logging.getLogger(__name__)


class _FrameTag(NamedTuple):
    receive_time: float
    timestamp: float
    image: ImageContent | None
    header: Any


class DetectionStage:
    """Turns one camera's frames into detections, in the pixels of its images.

    `now` and `receive_time` are seconds on a steady clock.

    Parameters
    ----------
    model
        None for a camera whose frames are all `DetectionFrame`s.
    hold_seconds
        The time without a frame after which delayed results stop waiting for later frames. The
        default is the camera timeout.
    checks_faults
        Whether `ImageFaultDetector` checks the images.
    is_live
        Whether the camera's reference view is kept across restarts, in `get_keyframe_path`.
    applies_corrections
        Whether the camera's stored corrections apply even if not `is_live`.

    Attributes
    ----------
    on_faults
        Called for each sampled frame that has a fault, whether it is dropped or not.
    """

    def __init__(
        self,
        room: RoomConfig,
        camera_name: str,
        model: LoadedModel | None,
        *,
        hold_seconds: float | None = None,
        checks_faults: bool = True,
        is_live: bool = False,
        applies_corrections: bool = False,
    ) -> None:
        self.model = model
        self.is_paused = False
        self.keeps_images = True
        self.on_faults: Callable[[FaultReport], None] | None = None
        self.handled_count = 0
        self.dropped_count = 0
        self._room = room
        self._camera_name = camera_name
        self._is_live = is_live
        self._lens = room.cameras[camera_name].lens
        self._timeout = get_camera_timeout(room.rate)
        self._hold_seconds = self._timeout if hold_seconds is None else hold_seconds
        self._corrections = None
        if model and (is_live or applies_corrections):
            self._corrections = CorrectionFilter(get_corrections_path(room, camera_name))
        self._detector = (
            create_camera_detector(room, camera_name, model, checks_faults, self._corrections)
            if model
            else None
        )
        self._external_mask = None
        if room.cameras[camera_name].detections:
            with prefix_errors(f"cameras.{camera_name}.mask"):
                self._external_mask = Mask.from_config(room.cameras[camera_name])
        self._reset_displacement()
        self.reset()

    def reset(self) -> None:
        """Discard all state from earlier frames."""
        if self._detector:
            self._detector.reset()
        self._sampler = Sampler(self._room.rate)
        self._receive_watchdog = Watchdog(self._timeout)
        self._sample_watchdog = Watchdog(self._timeout)
        self._output_watchdog = Watchdog(self._timeout)
        self._flushed_results: deque[tuple[_FrameTag, Boxes]] = deque()
        self._output_delay = 0.0
        self._frame_faults: list[Fault] = []

    def update(self, frame: Frame | DetectionFrame, receive_time: float) -> list[CameraObservation]:
        """Return the detections that are ready. Only a period's first frame is loaded.

        An unusable frame is dropped, and `get_faults` gives the cause.
        """
        self._receive_watchdog.reset(receive_time)
        if self.is_paused or not self._sampler.try_accept(frame.timestamp):
            return []
        self._sample_watchdog.reset(receive_time)
        try:
            results = self._detect(frame, receive_time)
        except InputError as error:
            self.dropped_count += 1
            self._record_faults(frame, [_convert_to_fault(error)])
            return []
        faults = self._detector.faults if self._detector else []
        self._record_faults(
            frame, faults + (self._corrections.get_faults() if self._corrections else [])
        )
        self.handled_count += 1
        self._output_watchdog.reset(receive_time)
        if results:
            self._output_delay = receive_time - results[-1][0].receive_time
        self._flushed_results.extend(results)
        return self._pop_results(math.inf)

    def restart_timeouts(self, receive_time: float, now: float) -> None:
        """Measure from `now`, the end of the update at `receive_time`: inference is no outage."""
        for watchdog in (self._receive_watchdog, self._sample_watchdog, self._output_watchdog):
            watchdog.postpone(receive_time, now)

    def check_timeout(self, now: float) -> list[CameraObservation]:
        """Return a silent camera's delayed results, at the times when they would have been due.

        All at once, they would put this camera so far ahead that the others seem missing.
        """
        if self._detector and now - self._output_watchdog.last_event_time > self._hold_seconds:
            self._flushed_results.extend(self._detector.flush())
        return self._pop_results(now - self._output_delay)

    def flush(self) -> list[CameraObservation]:
        """Return all results that still wait for later frames."""
        if self._detector:
            self._flushed_results.extend(self._detector.flush())
        return self._pop_results(math.inf)

    def apply_config(self, room: RoomConfig) -> list[CameraObservation]:
        """Apply the room's `min_score` and exclusions, and return the results that this flushes."""
        previous, self._room = self._room, room
        name = self._camera_name
        camera = room.cameras[name]
        # A new pose accepts the current view. So do new shapes, unless an old pose stays wrong.
        has_new_shapes = get_shape_points(room, name) != get_shape_points(previous, name)
        if camera.pose != previous.cameras[name].pose or (has_new_shapes and not camera.pose):
            if self._is_live:
                delete_keyframes(previous, name)
            self._reset_displacement()
        has_same_exclusions = camera.exclude == previous.cameras[name].exclude
        if has_same_exclusions and room.min_score == previous.min_score:
            return []
        observations = self.flush()
        try:
            if camera.detections:
                self._external_mask = Mask.from_config(camera)
            if self._detector:
                self._detector.apply_config(room.min_score, Mask.from_config(camera))
        except InputError as error:  # the mask file was removed after the start
            log.warning("cameras.%s.mask: the change is not applied: %s", name, error)
        return observations

    def edit_corrections(self, request: CorrectionRequest, now: float) -> CorrectionList:
        """Apply `request`, and return the camera's corrections. Any thread may call this.

        Raises InputError, with the cause, if the camera cannot be corrected.
        """
        if not self._corrections:
            raise InputError("a replay cannot be corrected" if self.model else NO_IMAGES_MESSAGE)
        if request.action in (CorrectionAction.ADD_BOX, CorrectionAction.ADD_ALL):
            if self.is_paused:
                raise InputError("the room is paused; resume it first")
            # A second timeout covers a running inference, which precedes `restart_timeouts`.
            if self.is_timed_out(now - self._timeout):
                raise InputError("the camera is not live, and a correction needs its current image")
        return self._corrections.handle_request(request)

    def set_lens(self, lens: Lens | None) -> None:
        """Take the image circle from this lens, if it is new. None keeps the current one."""
        if self._detector and lens and lens != self._lens:
            self._lens = lens
            self._flushed_results.extend(self._detector.flush())
            self._detector.set_lens(lens)

    def is_timed_out(self, now: float) -> bool:
        """Return whether no frame has been usable within the camera timeout."""
        return self._output_watchdog.is_expired(now)

    def get_faults(self, now: float) -> list[Fault]:
        """Return why the camera's frames give no detections, or unreliable ones."""
        make_fault = partial(Fault, camera=self._camera_name)
        if self.is_paused:
            return []
        if self._receive_watchdog.is_expired(now):
            return [make_fault(FaultCode.INPUT_TIMEOUT, "no frames arrive")]
        if self._sample_watchdog.is_expired(now):
            message = "its timestamps do not advance; its driver's clock has stopped"
            return [make_fault(FaultCode.TIMESTAMP_STALLED, message)]
        return list(self._frame_faults)

    def _reset_displacement(self) -> None:
        """A rotation is a fault only if something in the room file relies on the view."""
        if self._detector and self._detector.fault_detector:
            camera = self._room.cameras[self._camera_name]
            follows_tf = self._room.frame_id and not camera.pose  # such a camera may move
            shapes = (
                camera.exclude if follows_tf else get_shape_points(self._room, self._camera_name)
            )
            is_enabled = bool(camera.pose or camera.mask or shapes)
            path = get_keyframe_path(self._room, self._camera_name) if self._is_live else None
            self._detector.fault_detector.reset_displacement(is_enabled, path)

    def _detect(
        self, frame: Frame | DetectionFrame, receive_time: float
    ) -> list[tuple[_FrameTag, Boxes]]:
        tag = _FrameTag(receive_time, frame.timestamp, None, frame.header)
        if isinstance(frame, DetectionFrame):
            boxes = frame.load()  # another detector does not know `mask` and `exclude`
            return [
                (tag, self._external_mask.select_boxes(boxes) if self._external_mask else boxes)
            ]
        assert self._detector, "a camera with images needs a model"
        content = frame.load()
        tag = tag._replace(image=content if self.keeps_images else None)
        return self._detector.update(frame.timestamp, content, tag)

    def _record_faults(self, frame: Frame | DetectionFrame, faults: list[Fault]) -> None:
        faults = [replace(fault, camera=self._camera_name) for fault in faults]
        for fault in faults:
            if fault not in self._frame_faults:
                log.warning("%s: %s", frame.file_name, fault)
        self._frame_faults = faults
        if faults and self.on_faults:
            self.on_faults(FaultReport(frame.timestamp, tuple(faults), frame.header))

    def _pop_results(self, max_receive_time: float) -> list[CameraObservation]:
        observations = []
        results = self._flushed_results
        while results and results[0][0].receive_time <= max_receive_time:
            tag, boxes = results.popleft()
            observations.append(CameraObservation(tag.timestamp, boxes, tag.image, tag.header))
        return observations


def _convert_to_fault(error: InputError) -> Fault:
    if isinstance(error, CameraFaultError):
        return Fault(error.code, str(error))
    return Fault(FaultCode.INPUT_INVALID, "skipped a frame", detail=str(error))


def update_detection_stages(
    jobs: Sequence[tuple[DetectionStage, Frame | DetectionFrame]], receive_time: float
) -> list[list[CameraObservation]]:
    """Update each stage with its frame: concurrently, if their shared model batches images."""

    def update_stage(job: tuple[DetectionStage, Frame | DetectionFrame]) -> list[CameraObservation]:
        return job[0].update(job[1], receive_time)

    model = next((stage.model for stage, _ in jobs if stage.model), None)
    return map_cameras(model, update_stage, jobs) if model else list(map(update_stage, jobs))


class RoomDetector:
    """The detection stages of a room, whose outputs are merged by timestamp.

    It needs no calibration. If `image_cameras` is given, only those cameras get a model.
    """

    def __init__(
        self,
        room: RoomConfig,
        image_cameras: Collection[str] | None = None,
        *,
        model: LoadedModel | None = None,
        thread_count: int = 0,
        hold_seconds: float | None = None,
        is_live: bool = False,
    ) -> None:
        image_cameras = room.image_cameras if image_cameras is None else image_cameras
        if image_cameras and not model:
            model = load_model(room, thread_count)
        self._timeout = get_camera_timeout(room.rate)
        self.stages = {
            name: DetectionStage(
                room,
                name,
                model if name in image_cameras else None,
                hold_seconds=hold_seconds,
                is_live=is_live,
            )
            for name in room.cameras
        }

    def update(self, frame_batch: FrameBatch, receive_time: float) -> list[NamedObservation]:
        """Return the detections that are ready."""
        jobs = [(self.stages[name], frame) for name, frame in frame_batch]
        outputs = update_detection_stages(jobs, receive_time)
        return _merge_outputs(zip((name for name, _ in frame_batch), outputs, strict=True))

    def check_timeout(self, now: float) -> list[NamedObservation]:
        """Return the delayed results of silent cameras that are due."""
        return _merge_outputs((name, s.check_timeout(now)) for name, s in self.stages.items())

    def flush(self) -> list[NamedObservation]:
        """Return all results that still wait for later frames."""
        return _merge_outputs((name, stage.flush()) for name, stage in self.stages.items())

    def apply_config(self, room: RoomConfig) -> list[NamedObservation]:
        """Apply the room's `min_score` and exclusions, and return the results that this flushes."""
        return _merge_outputs((name, s.apply_config(room)) for name, s in self.stages.items())

    def run(self, frame_batches: Iterable[FrameBatch]) -> Iterator[NamedObservation]:
        """Yield the detections of every usable frame."""
        clock = RecordingClock(self._timeout)
        for frame_batch in frame_batches:
            for name, frame in frame_batch:
                clock.update(name, frame.timestamp)
            yield from self.check_timeout(clock.now) if frame_batch else self.flush()
            yield from self.update(frame_batch, clock.now)
        yield from self.flush()


def _merge_outputs(
    outputs: Iterable[tuple[str, list[CameraObservation]]],
) -> list[NamedObservation]:
    streams = [[(name, observation) for observation in output] for name, output in outputs]
    return list(heapq.merge(*streams, key=lambda entry: entry[1].timestamp))
