"""Reads a room's recordings or live cameras as the batches that the pipeline takes."""

import heapq
import math
import threading
import time
from collections.abc import Generator, Iterator, Mapping
from itertools import groupby, repeat
from pathlib import Path
from typing import cast

from fisheye_perception.config.room import RoomConfig
from fisheye_perception.errors import InputError
from fisheye_perception.io.frame import Frame, sample_frames
from fisheye_perception.io.frame_reader import FrameReader, PlaybackSchedule
from fisheye_perception.io.sources import Source
from fisheye_perception.pipeline.detection_stage import FrameBatch
from fisheye_perception.timing import get_camera_timeout


def read_bag_batches(path: Path, room: RoomConfig) -> tuple[Iterator[FrameBatch], float]:
    """Return the batches of a bag with images from every camera, and its duration in seconds."""
    from fisheye_perception.bags.reader import BagReader  # rosbags is slow to import

    reader = BagReader(path, room)
    if missing_cameras := [name for name in room.cameras if name not in reader.image_cameras]:
        raise InputError(f"{path}: has no images for {', '.join(missing_cameras)}")
    # Only a camera that is read as boxes has fault reports.
    return cast("Iterator[FrameBatch]", reader.read_frame_batches()), reader.duration


def read_source_batches(
    sources: Mapping[str, Source], room: RoomConfig
) -> tuple[Iterator[FrameBatch], float]:
    """Return the batches, and their duration in seconds, which is infinite for a live source."""
    duration = max(source.duration for source in sources.values())
    if math.isinf(duration):
        return read_live_batches(sources, room), duration
    return read_recorded_batches(sources, room.rate), duration


def read_recorded_batches(sources: Mapping[str, Source], rate: float) -> Iterator[FrameBatch]:
    """Return the sampled frames of recordings that started together, in timestamp order."""

    def get_timestamp(entry: tuple[str, Frame]) -> float:
        return entry[1].timestamp

    streams = [
        zip(repeat(name), sample_frames(source.read_frames(), rate))
        for name, source in sources.items()
    ]
    entries = heapq.merge(*streams, key=get_timestamp)
    return (list(batch) for _, batch in groupby(entries, get_timestamp))


def read_live_batches(
    sources: Mapping[str, Source], room: RoomConfig
) -> Generator[list[tuple[str, Frame]], None, None]:
    """Yield each camera's newest frame without end, and an empty batch after each timeout."""
    schedule = PlaybackSchedule.from_sources(sources.values(), time.time(), room.rate, room.loop)
    frame_ready = threading.Event()
    readers = {
        name: FrameReader(source, room.rate, schedule, frame_ready.set)
        for name, source in sources.items()
    }
    try:
        while True:
            if not frame_ready.wait(get_camera_timeout(room.rate)):
                yield []
            frame_ready.clear()
            frames = {name: reader.pop_frame() for name, reader in readers.items()}
            if batch := [(name, frame) for name, frame in frames.items() if frame]:
                yield batch
    finally:
        for reader in readers.values():
            reader.stop()
