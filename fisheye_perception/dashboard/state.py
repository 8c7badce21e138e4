"""The state that the page displays: cached topics, camera health and count series."""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

from fisheye_perception.config.outputs import HistoryConfig
from fisheye_perception.config.room import RoomConfig
from fisheye_perception.faults import DEGRADING_CODES, Fault, FaultCode
from fisheye_perception.history import database
from fisheye_perception.history.database import DAY_SECONDS, HOUR_SECONDS, MINUTE_SECONDS
from fisheye_perception.history.steps import Step, get_written_time, read_room_steps
from fisheye_perception.timing import to_microseconds
from fisheye_perception.types import Occupancy, Status

SUBSCRIPTION_TIMEOUT_SECONDS = 3.0  # after the last request for a topic
DIAGNOSTICS_TIMEOUT_SECONDS = 5.0  # each node reports every second
FIRST_IMAGE_TIMEOUT_SECONDS = 3.0  # in addition to one period
MAX_CACHED_FRAMES = 16  # an image waits for its boxes, while the fusion waits for other cameras
LIVE_RANGE_SECONDS = 300
TIME_RANGES = {  # the duration and the step
    "hour": (HOUR_SECONDS, MINUTE_SECONDS),
    "day": (DAY_SECONDS, 10 * MINUTE_SECONDS),
    "week": (7 * DAY_SECONDS, HOUR_SECONDS),
}
# The faults in a camera's row, by priority: an upstream fault causes the timeouts downstream.
_CAMERA_FAULT_CODES = (
    FaultCode.SOURCE_ERROR,
    FaultCode.IMAGE_EXCLUDED,
    FaultCode.IMAGE_LAYOUT,
    FaultCode.IMAGE_DARK,
    FaultCode.IMAGE_BLANK,
    FaultCode.IMAGE_FROZEN,
    FaultCode.TIMESTAMP_STALLED,
    FaultCode.INPUT_INVALID,
    FaultCode.INPUT_TIMEOUT,
    FaultCode.POSE_DRIFT,
    FaultCode.VIEW_OBSCURED,
    FaultCode.CAMERA_DISAGREES,
)
# The page shows these elsewhere.
_NON_BANNER_CODES = (FaultCode.OVER_CAPACITY, FaultCode.PAUSED, *_CAMERA_FAULT_CODES)
_PIPELINE_NODE_NAMES = ("pipeline", "player")  # each runs all stages
_CAMERA_NODE_NAMES = ("{}/driver", "{}/detector", "detector", "{}/tracker", *_PIPELINE_NODE_NAMES)

# The second item is a camera's name, or empty for the first two types.
type Topic = tuple[Literal["people", "diagnostics", "image", "detections", "counted"], str]


class TopicSnapshot(NamedTuple):
    """A topic's current values by key, and the seconds since it was first requested."""

    values: dict[str, Any]
    subscription_age: float


@dataclass
class _CacheEntry:
    first_request_time: float
    last_request_time: float
    values: dict[str, tuple[float, Any]] = field(default_factory=dict)  # with their receive times


class TopicCache:
    """The latest values of the topics that were recently requested. Thread-safe."""

    def __init__(
        self, on_new_topic: Callable[[], None], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._on_new_topic = on_new_topic
        self._clock = clock
        self._lock = threading.Lock()
        self._entries: dict[Topic, _CacheEntry] = {}

    def request_topic(self, topic: Topic, max_age: float) -> TopicSnapshot:
        """Start or renew the subscription, and return the values of the last `max_age` seconds."""
        with self._lock:
            now = self._clock()
            if topic not in self._entries:
                self._entries[topic] = _CacheEntry(now, now)
                self._on_new_topic()
            entry = self._entries[topic]
            entry.last_request_time = now
            values = {
                key: value
                for key, (receive_time, value) in entry.values.items()
                if now - receive_time <= max_age
            }
            return TopicSnapshot(values, now - entry.first_request_time)

    def store_value(self, topic: Topic, value: object, key: str = "") -> None:
        """Store a received value, unless its topic has expired."""
        with self._lock:
            if entry := self._entries.get(topic):
                entry.values[key] = self._clock(), value

    def store_frame(self, topic: Topic, timestamp: float, value: object) -> None:
        """Store the latest value, and keep it under a key that all topics of its frame share."""
        with self._lock:
            if entry := self._entries.get(topic):
                values = entry.values
                frame_key = str(to_microseconds(timestamp))
                values.pop(frame_key, None)  # a looped recording repeats its timestamps
                values[""] = values[frame_key] = self._clock(), value
                for key in [key for key in values if key][:-MAX_CACHED_FRAMES]:
                    del values[key]

    def is_requested(self, topic: Topic) -> bool:
        """Return whether values of the topic would be stored."""
        with self._lock:
            return topic in self._entries

    def expire_topics(self) -> set[Topic]:
        """Delete the topics that are no longer requested, and return the remaining ones."""
        with self._lock:
            for topic, entry in list(self._entries.items()):
                if self._clock() - entry.last_request_time >= SUBSCRIPTION_TIMEOUT_SECONDS:
                    del self._entries[topic]
            return set(self._entries)


def get_camera_health(
    room: RoomConfig, camera_name: str, occupancy: Occupancy, diagnostics: TopicSnapshot
) -> dict[str, str]:
    """Return a camera's `state` and `reason`. `diagnostics` has faults by relative node name."""
    if occupancy.paused:
        return {"state": "paused", "reason": ""}
    node_names = [name.format(camera_name) for name in _CAMERA_NODE_NAMES]
    faults = [
        fault
        for node_name in (*node_names, "fusion")
        for fault in diagnostics.values.get(node_name, ())
        if fault.camera == camera_name and fault.code in _CAMERA_FAULT_CODES
    ]
    faults.sort(key=lambda fault: _CAMERA_FAULT_CODES.index(fault.code))
    reason = faults[0].message if faults else ""
    if faults and faults[0].code is FaultCode.IMAGE_DARK:
        return {"state": "dark", "reason": reason}
    # These do not cause each other, so one must not hide another.
    messages = [fault.message for fault in faults if fault.code in DEGRADING_CODES]
    reason = "; ".join(dict.fromkeys([reason, *messages]))
    if camera_name in occupancy.live_cameras:
        return {"state": "warning" if reason else "live", "reason": reason}
    if _has_timed_out(diagnostics, node_names):
        host = room.get_camera_host(camera_name)
        reason = f"its nodes{f' on {host}' if host else ''} are not running, or are unreachable"
    if not reason and camera_name in room.unplaced_cameras:
        return {"state": "warning", "reason": "not counted until it has a pose"}
    is_down = reason or occupancy.count is not None
    return {"state": "down" if is_down else "unknown", "reason": reason}


def list_fault_messages(
    occupancy: Occupancy, diagnostics: TopicSnapshot, config_fault: Fault | None
) -> list[str]:
    """Return the page's banners. They never include `Fault.detail`, which can quote a secret."""
    node_names = ["fusion", *_PIPELINE_NODE_NAMES]
    faults = [fault for name in node_names for fault in diagnostics.values.get(name, ())]
    cameras_by_message: dict[str, list[str]] = defaultdict(list)
    if occupancy.count is None and _has_timed_out(diagnostics, node_names):
        cameras_by_message["the room's fusion node is not running, or is unreachable"] = []
    for fault in filter(None, [*faults, config_fault]):
        if fault.code not in _NON_BANNER_CODES:
            cameras_by_message[fault.message] += [fault.camera] if fault.camera else []
    return [
        f"`{', '.join(camera_names)}`: {message}" if camera_names else message
        for message, camera_names in cameras_by_message.items()
    ]


def _has_timed_out(diagnostics: TopicSnapshot, node_names: list[str]) -> bool:
    is_silent = diagnostics.values.keys().isdisjoint(node_names)
    return is_silent and diagnostics.subscription_age > DIAGNOSTICS_TIMEOUT_SECONDS


def get_image_unavailable_reason(
    room: RoomConfig, camera_name: str, occupancy: Occupancy, subscription_age: float
) -> str:
    """Return the likely reason that no image of the camera has been received."""
    if occupancy.paused:
        return "counting is paused"
    if subscription_age < FIRST_IMAGE_TIMEOUT_SECONDS + 1 / room.rate:
        return "waiting for an image"
    if room.is_remote(camera_name):
        host = room.get_camera_host(camera_name)
        return f"no image from {host}: launch the room there with share_pictures:=true"
    if camera_name not in room.image_cameras:
        return "no image, because another detector provides this camera's boxes"
    if camera_name in occupancy.live_cameras:
        return "no image from its detector"
    return "no image, because the camera is not live"


class CountSeries(NamedTuple):
    """A chart's data. A sample is (start, mean, peak), and an unknown step has none.

    A mark is (start, unknown seconds, degraded seconds), for a sample that has either.
    """

    start: int
    end: int
    step: int
    samples: Sequence[tuple[int, float, int]]
    marks: Sequence[tuple[int, int, int]] = ()
    unavailable_reason: str = ""


class RecentCounts:
    """The count in each of the last LIVE_RANGE_SECONDS. It needs no history. Thread-safe."""

    def __init__(self, clock: Callable[[], float] = time.time) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._last_time = int(clock())
        # Each entry is a count, and whether it is degraded.
        self._counts: deque[tuple[int | None, bool]] = deque([(None, False)], LIVE_RANGE_SECONDS)

    def record_count(self, occupancy: Occupancy) -> None:
        """Set the count from now until the next call."""
        with self._lock:
            self._advance_time()
            self._counts[-1] = occupancy.count, occupancy.status is Status.DEGRADED

    def get_series(self) -> CountSeries:
        """Return one sample per second, in a range of at least a minute."""
        with self._lock:
            self._advance_time()
            end = self._last_time + 1
            entries = list(enumerate(self._counts, end - len(self._counts)))
        samples = [(start, count, count) for start, (count, _) in entries if count is not None]
        marks = [(start, 0, 1) for start, (_, is_degraded) in entries if is_degraded]
        return CountSeries(end - max(len(entries), MINUTE_SECONDS), end, 1, samples, marks)

    def _advance_time(self) -> None:
        now = int(self._clock())
        self._counts.extend([self._counts[-1]] * min(now - self._last_time, LIVE_RANGE_SECONDS))
        self._last_time = now


@lru_cache(len(TIME_RANGES))
def read_history_series(
    config: HistoryConfig | None, rate: float, range_name: str, now: int
) -> CountSeries:
    """Return the room's counts over one of TIME_RANGES, up to the Unix timestamp `now`."""
    duration, step = TIME_RANGES[range_name]
    end = (now // step + 1) * step
    start = end - duration
    if not config:
        return CountSeries(start, end, step, [], [], "the room file disables the history")
    try:
        with closing(database.HistoryReader(Path(config.path))) as reader:
            rows = read_room_steps(reader, start, end, step, get_written_time(now, rate))
    except database.HistoryError as error:
        return CountSeries(start, end, step, [], [], error.reason)
    return build_count_series(start, end, step, rows)


def build_count_series(start: int, end: int, step: int, rows: list[Step]) -> CountSeries:
    """Return a chart's data from the history's steps of `step` seconds."""
    samples = [(row.start, round(row.mean, 2), row.peak) for row in rows]
    marks = [(row.start, row.unknown_seconds, row.degraded_seconds) for row in rows]
    return CountSeries(start, end, step, samples, [mark for mark in marks if any(mark[1:])])
