"""The thread that counts one room."""

import logging
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from fisheye_perception.config.loader import ConfigReloader
from fisheye_perception.dashboard.camera_view import store_detections, store_result
from fisheye_perception.dashboard.state import TopicCache
from fisheye_perception.detection.correction_requests import CorrectionList, CorrectionRequest
from fisheye_perception.errors import redact_text
from fisheye_perception.faults import Fault, FaultCode
from fisheye_perception.io.frame_reader import PlaybackSchedule
from fisheye_perception.io.sources import open_camera
from fisheye_perception.live.cameras import CameraReaders
from fisheye_perception.live.occupancy import OccupancyMonitor
from fisheye_perception.live.pause import PauseMarker, PauseStore
from fisheye_perception.live.room_service import RoomService
from fisheye_perception.pipeline.pipeline import Pipeline
from fisheye_perception.serve.models import ModelPool
from fisheye_perception.timing import ExponentialBackoff, Watchdog
from fisheye_perception.types import RoomResult

POLL_INTERVAL_SECONDS = 0.5
MIN_RESTART_DELAY_SECONDS = 0.5
MAX_RESTART_DELAY_SECONDS = 30.0
STOP_TIMEOUT_SECONDS = 3.0

log = logging.getLogger(__name__)


class RoomRunner(threading.Thread):
    """Runs a room's cameras, pipeline and history, and restarts them after an exception.

    The constructor raises InputError if a source, a mask or the model is unusable.

    Attributes
    ----------
    config
        The configuration in effect, which is never older than the latest result.
    """

    def __init__(
        self,
        path: Path,
        reloader: ConfigReloader,
        models: ModelPool,
        monitor: OccupancyMonitor,
        cache: TopicCache,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.config = room = reloader.room.without_withheld_outputs()
        super().__init__(name=room.name, daemon=True)
        self._reloader = reloader
        self._models = models
        self._monitor = monitor
        self._cache = cache
        self._clock = clock
        self._model = models.get_model(room)
        self._sources = {name: open_camera(room, name) for name in room.cameras}
        self._pipeline = self._create_pipeline()
        self._service: RoomService[Pipeline] | None = None
        self._pause_marker = PauseMarker(path, room.name)
        self._pause_store = PauseStore(self._pause_marker)
        self._is_paused = False
        self._faults: list[Fault] = []
        self._has_failed = False
        self._watchdog = Watchdog(monitor.timeout)
        self._wake_event = threading.Event()
        self._stop_event = threading.Event()

    def start(self) -> None:
        """Start the cameras and the count."""
        self._watchdog.reset(self._clock())
        super().start()

    def is_running(self) -> bool:
        """Return whether the pipeline has neither failed nor stalled."""
        return not (self._has_failed or self._watchdog.is_expired(self._clock()))

    def get_faults(self) -> list[Fault]:
        """Return the current faults. Any thread may call this."""
        if self.is_running():
            return self._faults
        message = "counting has stalled: this machine is overloaded, or a disk does not respond"
        if self._has_failed:
            message = "counting has failed, and will restart; the log has the cause"
        return [Fault(FaultCode.PIPELINE_STOPPED, message)]

    def edit_corrections(self, camera_name: str, request: CorrectionRequest) -> CorrectionList:
        """Pass a request to a camera's detection stage. Any thread may call this."""
        stage = self._pipeline.detection_stages[camera_name]
        return stage.edit_corrections(request, self._clock())

    def stop(self) -> None:
        """End the thread, or give up after STOP_TIMEOUT_SECONDS if it has stalled."""
        self._stop_event.set()
        self._wake_event.set()
        self.join(STOP_TIMEOUT_SECONDS)
        self._pause_store.close()

    def close_history(self) -> None:
        """Write the history that a stalled thread could not."""
        if self._service:
            self._service.close_history()

    def run(self) -> None:
        """Count until `stop`."""
        backoff = ExponentialBackoff(MIN_RESTART_DELAY_SECONDS, MAX_RESTART_DELAY_SECONDS)
        while not self._stop_event.is_set():
            start_time = self._clock()
            try:
                self._run_pipeline()
            except Exception:  # as a launch respawns a node, whatever has ended it
                self._has_failed = True
                self._monitor.discard_count(time.time())
                log.error("%s: counting failed\n%s", self.name, redact_text(traceback.format_exc()))
                if self._clock() - start_time > MAX_RESTART_DELAY_SECONDS:
                    backoff.reset()
                self._stop_event.wait(backoff.next_delay())

    def _create_pipeline(self) -> Pipeline:
        on_detections = partial(store_detections, self._cache)
        return Pipeline(self.config, is_live=True, model=self._model, on_detections=on_detections)

    def _run_pipeline(self) -> None:
        if self._has_failed:
            self._pipeline = self._create_pipeline()
        room = self.config
        with ExitStack() as stack:
            self._service = service = RoomService(room, self._pipeline, self._on_result)
            stack.callback(service.close_history)
            sources = self._sources
            schedule = PlaybackSchedule.from_sources(
                sources.values(), time.time(), room.rate, room.loop
            )
            readers = CameraReaders(room, sources, schedule, self._wake_event.set)
            stack.callback(readers.stop)
            self._is_paused = self._is_paused or self._pause_marker.exists()
            self._pause_store.store(self._is_paused)  # at once, or it could undo a new request
            service.start(self._is_paused, time.time())
            readers.set_paused(self._is_paused)
            self._watchdog.reset(self._clock())
            self._has_failed = False
            poll_watchdog = Watchdog(POLL_INTERVAL_SECONDS)
            while not self._stop_event.is_set():
                if self._wake_event.wait(POLL_INTERVAL_SECONDS):
                    self._count_frames(service, readers)
                if poll_watchdog.is_expired(time.monotonic()):
                    poll_watchdog.reset(time.monotonic())
                    self._poll(service, readers)
                self._watchdog.reset(self._clock())
            service.close(time.time())

    def _count_frames(self, service: RoomService[Pipeline], readers: CameraReaders) -> None:
        with self._models.limit_concurrency(1 / self.config.rate):
            self._wake_event.clear()
            frames = readers.pop_frames()
            results = service.stage.update_live(frames, self._clock, time.time()) if frames else []
        service.publish(results)

    def _poll(self, service: RoomService[Pipeline], readers: CameraReaders) -> None:
        if self._reloader.reload():
            self.config = self._reloader.room.without_withheld_outputs()
            service.apply_config(self.config, time.time())
        if (is_paused := self._pause_store.read_request()) is not None:
            self._is_paused = is_paused
            readers.set_paused(is_paused)
            service.set_paused(is_paused, time.time())
            self._pause_store.store(is_paused)
        service.check_timeout(self._clock(), time.time())
        for name, stage in service.stage.detection_stages.items():
            stage.keeps_images = self._cache.is_requested(("image", name))
        faults = readers.get_faults() + service.stage.get_faults(self._clock(), time.time())
        faults += filter(None, [self._reloader.fault, self._pause_store.fault])
        self._faults = faults + service.get_history_faults()

    def _on_result(self, result: RoomResult) -> None:
        store_result(self._cache, result)
        self._monitor.update(result.occupancy, self._clock())
