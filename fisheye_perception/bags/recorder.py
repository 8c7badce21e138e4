"""Records the messages of a room's cameras, from subscriptions and a reader thread, to a bag."""

import logging
import math
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator

from fisheye_perception.bags.messages import (
    FAULTS_TYPE,
    IMAGE_TYPES,
    SerializedMessage,
    serialize_fault_report,
)
from fisheye_perception.bags.topics import get_optical_frame, get_topic_name
from fisheye_perception.bags.writer import BagWriter
from fisheye_perception.config.room import RoomConfig
from fisheye_perception.errors import InputError
from fisheye_perception.faults import FaultReport
from fisheye_perception.io.sources import STARTUP_TIMEOUT_SECONDS
from fisheye_perception.timing import get_camera_timeout, get_period_index, round_up_to_period

CAMERA_WAIT_SECONDS = 5.0  # from the first message, for the other cameras to start
POLL_INTERVAL_SECONDS = 0.1
JOIN_TIMEOUT_SECONDS = 10.0  # for the detections of the last image
MAX_QUEUED_PER_CAMERA = 64
MAX_QUEUED_PER_CALIBRATION_TOPIC = 1000

log = logging.getLogger(__name__)


class RecordingWindow:
    """Selects messages so that a recording consists of complete frame sets.

    It opens when all cameras have started, and passes `duration` seconds of each camera by that
    camera's own timestamps. `now` is steady time.
    """

    def __init__(self, camera_names: Collection[str], rate: float, duration: float) -> None:
        self._camera_names = set(camera_names)
        self._rate = rate
        self._period_count = math.inf
        if math.isfinite(duration):
            self._period_count = max(round(round_up_to_period(duration, rate) * rate), 1)
        self._pending: list[SerializedMessage] | None = []  # None once the window is open
        self._first_receive_time = self._open_time = math.inf
        self._first_periods: dict[str, int] = {}
        self._started_cameras: set[str] = set()
        self._finished_cameras: set[str] = set()

    def update(self, now: float, message: SerializedMessage | None) -> list[SerializedMessage]:
        """Return the messages to write. Call it with None while no message arrives."""
        if self._pending is None:
            return [message] if message and self._try_accept(message) else []
        if message:
            self._pending.append(message)
            self._first_receive_time = min(self._first_receive_time, now)
        is_complete = {pending.camera_name for pending in self._pending} == self._camera_names
        if is_complete or now > self._first_receive_time + CAMERA_WAIT_SECONDS:
            return self.open(now)
        return []

    def open(self, now: float) -> list[SerializedMessage]:
        """Stop waiting for cameras, and return the messages since the last one started."""
        pending, self._pending = self._pending or [], None
        self._open_time = min(self._open_time, now)
        first_periods = {
            message.camera_name: get_period_index(message.timestamp, self._rate)
            for message in reversed(pending)
        }
        latest_period = max(first_periods.values(), default=0)
        for name, period in first_periods.items():
            # A camera that is further behind has a different clock.
            if latest_period - period <= math.ceil(CAMERA_WAIT_SECONDS * self._rate):
                self._first_periods[name] = latest_period
        return list(filter(self._try_accept, pending))

    def is_finished(self, now: float) -> bool:
        """Return whether all cameras have finished, or the remaining ones have timed out."""
        end_time = self._open_time + self._period_count / self._rate
        timed_out = now > end_time + get_camera_timeout(self._rate)
        return timed_out or self._finished_cameras == self._camera_names

    def _try_accept(self, message: SerializedMessage) -> bool:
        period = get_period_index(message.timestamp, self._rate)
        period -= self._first_periods.setdefault(message.camera_name, period)
        # A frame's faults precede its boxes.
        if period >= self._period_count - 1 and message.message_type != FAULTS_TYPE:
            self._finished_cameras.add(message.camera_name)
        if period >= 0:  # after this, an earlier timestamp is a clock jump, and is accepted
            self._started_cameras.add(message.camera_name)
        return message.camera_name in self._started_cameras and period < self._period_count


class Recorder:
    """Queues messages from any thread, and writes them on the thread that calls `run`.

    `timeout_causes` can hold, for each camera, a function that explains why it sends nothing.
    `first_frame_timeout` is the seconds that the slowest source may take to start.
    """

    def __init__(self, room: RoomConfig, clock: Callable[[], float] = time.monotonic) -> None:
        self.timeout_causes: dict[str, Callable[[], str]] = {}
        self.is_running = True
        self.first_frame_timeout = STARTUP_TIMEOUT_SECONDS
        self._room = room
        self._clock = clock
        self._queue: queue.Queue[SerializedMessage | Exception] = queue.Queue()
        self._thread: threading.Thread | None = None
        self._dropped_count = 0
        self._calibration_queues: dict[str, deque[SerializedMessage]] = {}

    def on_message(self, message: SerializedMessage) -> None:
        """Queue a message from a subscription, unless the recorder has stopped."""
        if self.is_running:
            self._enqueue(message)

    def on_calibration(self, message: SerializedMessage) -> None:
        """Queue a CameraInfo or TF message, which is written before the next camera message."""
        empty_queue: deque[SerializedMessage] = deque(maxlen=MAX_QUEUED_PER_CALIBRATION_TOPIC)
        self._calibration_queues.setdefault(message.topic, empty_queue).append(message)

    def on_faults(self, camera_name: str, report: FaultReport) -> None:
        """Queue the faults that the reader's detector has found in a frame."""
        topic = get_topic_name(self._room, camera_name, "faults")
        data = serialize_fault_report(get_optical_frame(self._room, camera_name), report)
        self._enqueue(SerializedMessage(camera_name, topic, FAULTS_TYPE, report.timestamp, data))

    def start_reader(self, messages: Iterable[SerializedMessage]) -> None:
        """Queue `messages` from a new thread. They must end once `is_running` is False."""

        def read_messages() -> None:
            try:
                for message in messages:
                    self._enqueue(message)
            except Exception as error:  # `run` raises it again
                self._queue.put(error)

        self._thread = threading.Thread(target=read_messages, daemon=True)
        self._thread.start()

    def run(self, bag: BagWriter, duration: float, stop_event: threading.Event) -> None:
        """Write `duration` seconds, or until `stop_event`. Raise InputError if nothing arrives."""
        window = RecordingWindow(self._room.cameras, self._room.rate, duration)
        try:
            for batch in self._receive_batches(window, stop_event):
                for item in batch:
                    self._write_calibration(bag, item.receive_time_ns)
                    bag.write(item.topic, item.message_type, item.data, item.receive_time_ns)
                bag.flush_if_due()
            if not bag.message_count:
                raise InputError("stopped before any message arrived")
        except InputError as error:
            outcome = "the earlier messages are saved" if bag.message_count else "no bag was made"
            raise InputError(f"{error}; {outcome}") from error
        if self._dropped_count:
            log.warning("%d images were dropped, as the disk was too slow", self._dropped_count)

    def stop(self) -> None:
        """Ignore further subscription messages, and wait for the reader's delayed detections."""
        self.is_running = False
        thread, self._thread = self._thread, None
        if thread:
            thread.join(JOIN_TIMEOUT_SECONDS)

    def _receive_batches(
        self, window: RecordingWindow, stop_event: threading.Event
    ) -> Iterator[list[SerializedMessage]]:
        """Yield at every poll, and log each camera that times out."""
        room = self._room
        timeout = self.first_frame_timeout + get_camera_timeout(room.rate) + (room.repp_delay or 0)
        deadlines = dict.fromkeys(room.cameras, self._clock() + timeout)
        started_cameras: set[str] = set()
        logged_cameras: set[str] = set()
        while not (stop_event.is_set() or window.is_finished(self._clock())):
            message = self._dequeue(POLL_INTERVAL_SECONDS)
            now = self._clock()
            if message:
                started_cameras.add(message.camera_name)
                deadlines[message.camera_name] = now + timeout
            yield window.update(now, message)
            timed_out_cameras = {name for name in deadlines if now > deadlines[name]}
            if timed_out_cameras and not started_cameras:
                causes = "; ".join(map(self._explain_timeout, room.cameras))
                raise InputError(f"nothing has arrived in {timeout:.0f} s: {causes}")
            for name in sorted(timed_out_cameras - logged_cameras):
                log.warning("%s", self._explain_timeout(name))
            logged_cameras = timed_out_cameras
        if started_cameras:
            for name in sorted(room.cameras.keys() - started_cameras - logged_cameras):
                log.warning("the bag has nothing from %s: %s", name, self._explain_timeout(name))
        self.stop()
        yield window.open(self._clock())
        while message := self._dequeue(0):
            yield window.update(self._clock(), message)

    def _write_calibration(self, bag: BagWriter, max_time_ns: int) -> None:
        for messages in list(self._calibration_queues.values()):
            while messages:
                item = messages.popleft()
                time_ns = min(item.receive_time_ns, max_time_ns)
                bag.write(item.topic, item.message_type, item.data, time_ns)

    def _explain_timeout(self, camera_name: str) -> str:
        explain = self.timeout_causes.get(camera_name)
        return explain() if explain else f"{camera_name} sends no images"

    def _enqueue(self, message: SerializedMessage) -> None:
        is_full = self._queue.qsize() >= MAX_QUEUED_PER_CAMERA * len(self._room.cameras)
        if is_full and message.message_type in IMAGE_TYPES:  # boxes are small, and bursty
            self._dropped_count += 1
        else:
            self._queue.put(message)

    def _dequeue(self, timeout: float) -> SerializedMessage | None:
        try:
            item = self._queue.get(timeout=timeout)
        except queue.Empty:
            return None
        if isinstance(item, Exception):
            raise item
        return item
