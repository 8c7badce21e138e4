"""Decodes only the key frames of a live H.264 or H.265 stream while its scene is static.

The packets since the last key frame are kept, and are decoded as soon as their sizes grow. Sizes
can hide motion, so they are trusted only if they are small, only after two key frames have shown
the same scene, and only until a key frame that is at most MAX_DEFERRAL_SECONDS away.

If decoding falls behind, packets are deferred within that same limit, whatever the scene.
"""

import itertools
import math
from collections import deque
from functools import cache
from statistics import median
from typing import NamedTuple

import av
import cv2

from fisheye_perception.io.decoder import DecodedFrame, VideoDecoder, get_packet_time
from fisheye_perception.io.freeze import make_thumbnail
from fisheye_perception.io.image_codec import normalize_brightness
from fisheye_perception.types import BgrImage

MAX_DEFERRAL_SECONDS = 2.1  # just over the usual key frame interval
MAX_DECODING_BACKLOG_SECONDS = 0.6  # well below the age at which a frame is dropped
MAX_DEFERRED_PACKET_COUNT = 256  # bounds the memory if the timestamps stall
CATCH_UP_PACKET_COUNT = 4  # decoded per packet received, so that catching up causes no timeout
CATCH_UP_RATE = 40  # packets per second at least, for a camera that lowers its frame rate
# Of the key frame's size. In larger packets, noise or a constant bit rate would hide a person.
MAX_STATIC_SIZE_FRACTION = 0.02
MIN_BURST_SIZE_FRACTION = 0.01  # a single smaller packet is no sign of motion
MAX_SIZE_GROWTH = 1.25  # over the static scene's usual peaks
MEDIAN_WINDOW = 5  # packets, or key frame intervals; it ignores the ticks of an on-screen clock
MAX_STATIC_DIFFERENCE = 12  # gray levels of a thumbnail


class StaticSceneDecoder:
    """Wraps `decoder`, and repeats the newest frame for each deferred packet."""

    def __init__(self, decoder: VideoDecoder, codec_name: str) -> None:
        self._decoder = decoder
        self._codec_name = codec_name
        self._monitor = StaticSceneMonitor()
        self._pending_packets: deque[av.Packet] = deque()
        self._newest_frame: DecodedFrame | None = None
        self._is_restarting = False  # with B-frames, a key frame is output some packets later
        self._indices = itertools.count()

    def decode(self, packet: av.Packet, backlog_seconds: float = 0.0) -> list[DecodedFrame]:
        """Return the intact frames for `packet`, which holds one frame in Annex B format."""
        is_key, size = measure_slices(bytes(packet), self._codec_name)
        if is_key and self._pending_packets:
            self._pending_packets.clear()
            self._decoder.discard_references()
            self._is_restarting = True
        is_late = backlog_seconds > MAX_DECODING_BACKLOG_SECONDS
        is_deferred = self._monitor.update(get_packet_time(packet), is_key, size, is_late)
        self._pending_packets.append(packet)
        frames = []
        if not is_deferred or self._decoder.is_corrupt:
            frames = self._decode_pending_packets()
        if (is_deferred or self._is_restarting) and not (frames or self._decoder.is_corrupt):
            frames = [self._newest_frame._replace(is_key_frame=False)] if self._newest_frame else []
        return [frame._replace(frame_index=next(self._indices)) for frame in frames]

    def _decode_pending_packets(self) -> list[DecodedFrame]:
        times = [get_packet_time(packet) or 0 for packet in list(self._pending_packets)[-2:]]
        limit = max(CATCH_UP_PACKET_COUNT, round(CATCH_UP_RATE * (times[-1] - times[0])))
        frames = []
        for _ in range(min(len(self._pending_packets), limit)):
            frames = [
                frame._replace(load=cache(frame.load))  # its repeats share one conversion
                for frame in self._decoder.decode(self._pending_packets.popleft())
            ]
            for frame in frames:
                self._newest_frame = frame
                self._is_restarting = False
                if frame.is_key_frame:
                    self._monitor.compare_key_frame(frame)
        return frames


class _Peaks(NamedTuple):
    """The highest packet size and running median of sizes in a key frame interval, in bytes."""

    size: float = math.inf
    median_size: float = math.inf


class StaticSceneMonitor:
    """Decides from key frames and packet sizes whether a packet's decoding can be deferred."""

    def __init__(self) -> None:
        self._sizes: deque[int] = deque(maxlen=MEDIAN_WINDOW)
        self._static_peaks: deque[_Peaks] = deque(maxlen=MEDIAN_WINDOW)
        self._peaks = _Peaks()
        self._previous_peaks = _Peaks()
        self._limits = _Peaks()
        self._thumbnail: BgrImage | None = None
        self._key_time = -math.inf
        self._key_interval = math.inf
        self._key_size = 0
        self._deferred_count = 0
        self._has_key_image = False  # reordering delays it by some packets
        self._is_static = False
        self._is_late = False

    def update(
        self, packet_time: float | None, is_key: bool, size: int, is_late: bool = False
    ) -> bool:
        """Record a packet with `size` bytes of slices, and return whether it can be deferred."""
        if packet_time is None or is_key:
            self._has_key_image = self._is_static = self._is_late = False
            if packet_time is not None:
                self._key_interval, self._key_time = packet_time - self._key_time, packet_time
                self._previous_peaks, self._peaks = self._peaks, _Peaks(0, 0)
                self._key_size = size
                self._deferred_count = 0
            return False
        self._sizes.append(size)
        median_size = median(self._sizes)
        self._peaks = _Peaks(*map(max, self._peaks, (size, median_size)))
        # Deferring ends at the next key frame, which should come after the same interval.
        start_time = self._key_time + max(self._key_interval - MAX_DEFERRAL_SECONDS, 0)
        has_started = self._deferred_count > 0 or packet_time >= start_time
        self._is_static &= size <= self._limits.size and median_size <= self._limits.median_size
        self._is_late |= is_late and has_started and self._has_key_image
        if (
            packet_time > start_time + MAX_DEFERRAL_SECONDS
            or self._deferred_count >= MAX_DEFERRED_PACKET_COUNT
        ):
            self._has_key_image = self._is_static = self._is_late = False
        is_deferred = has_started and (self._is_static or self._is_late)
        self._deferred_count += is_deferred
        return is_deferred

    def compare_key_frame(self, frame: DecodedFrame) -> None:
        """Record the decoded image of the last key packet."""
        peaks, self._previous_peaks = self._previous_peaks, _Peaks()
        self._has_key_image = True
        previous = self._thumbnail
        self._thumbnail, _ = normalize_brightness(make_thumbnail(frame.load()))
        self._is_static = bool(
            previous is not None
            and 0 < peaks.median_size <= MAX_STATIC_SIZE_FRACTION * self._key_size
            and cv2.absdiff(self._thumbnail, previous).max() <= MAX_STATIC_DIFFERENCE
        )
        if self._is_static:
            self._static_peaks.append(peaks)
            size, median_size = (
                MAX_SIZE_GROWTH * median(values) for values in zip(*self._static_peaks, strict=True)
            )
            self._limits = _Peaks(max(size, MIN_BURST_SIZE_FRACTION * self._key_size), median_size)


def measure_slices(access_unit: bytes, codec_name: str) -> tuple[bool, int]:
    """Return whether decoding can restart at `access_unit`, and its bytes without any padding."""
    is_key = False
    size = 0
    for unit in filter(None, access_unit.split(b"\0\0\1")[1:]):
        if codec_name == "h264":  # table 7-1 of either standard
            is_slice, is_key_slice = 1 <= unit[0] & 0x1F <= 5, unit[0] & 0x1F == 5
        else:
            is_slice, is_key_slice = unit[0] >> 1 < 32, 16 <= unit[0] >> 1 <= 21
        is_key |= is_key_slice
        size += len(unit.rstrip(b"\0\3")) if is_slice else 0  # without cabac_zero_words
    return is_key, size
