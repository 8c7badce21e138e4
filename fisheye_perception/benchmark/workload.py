"""The input of every stage at one scale. Each part is generated on first use."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import chain, count, islice, takewhile
from pathlib import Path

import cv2

from fisheye_perception.config.base import find_data_file
from fisheye_perception.config.editor import room_to_raw_config, write_room_config
from fisheye_perception.config.loader import RawConfig, load_room_config
from fisheye_perception.config.room import OUTPUT_NAMES, RoomConfig
from fisheye_perception.errors import InputError, prefix_errors
from fisheye_perception.io.frame import Frame, sample_frames
from fisheye_perception.io.frame_reader import PlaybackSchedule
from fisheye_perception.io.image_codec import encode_jpeg
from fisheye_perception.io.sources import Source, open_camera
from fisheye_perception.io.video import open_video_writer
from fisheye_perception.pipeline.detection_stage import FrameBatch
from fisheye_perception.pipeline.inputs import read_recorded_batches
from fisheye_perception.simulation import synthetic_tracks
from fisheye_perception.types import BgrImage, Boxes, SynchronizedFrameSet

BOX_FRAMES_PER_IMAGE = 5  # boxes cost far less than images
SCALED_CLIP_FRACTION = 0.25  # large images are slow to encode, so a short clip of them is looped
MIN_CLIP_FRAME_COUNT = 4
DAY_SECONDS = 86400


def find_demo_config() -> Path:
    """Return the room file of the bundled, simulated classroom."""
    if not (path := find_data_file("demo/room.yaml")):
        raise InputError("demo/room.yaml is not installed; give a room file")
    return path


def encode_scaled_jpeg(frame: Frame, scale: int) -> bytes:
    """Return the frame as a driver would publish it, with `scale` times the pixels."""
    return frame.encode_jpeg()[0] if scale == 1 else encode_jpeg(_scale_image(frame, scale))


class Workload:
    """`scale` multiplies the pixels of an image, and the people of a simulated crowd.

    Stages that serve one camera get the room's first. Files are written to `directory`.
    """

    def __init__(self, room: RoomConfig, directory: Path, duration: float, scale: int = 1) -> None:
        self.directory = directory
        self.scale = scale
        self.camera_name = next(iter(room.cameras))
        self.rate = room.rate
        self.frame_count = max(round(duration * room.rate), 2)
        self.person_count = synthetic_tracks.DEFAULT_PERSON_COUNT * scale
        self._original_room = room
        directory.mkdir(parents=True, exist_ok=True)
        self.config_path = self._write_config("room.yaml", {})
        self.room = load_room_config(self.config_path)

    @cached_property
    def video_config_path(self) -> Path:
        """The room file in which every camera's source is a recording at this scale."""
        overrides = {}
        for name in self.room.cameras:
            source = open_camera(self._original_room, name)
            if self.scale > 1 or source.frame_count is None:
                path = self.directory / f"{name}.mp4"
                with prefix_errors(f"cameras.{name}.source"):
                    self._record_clip(source, path)
                overrides[name] = {"source": str(path), "frozen_after": DAY_SECONDS}
        return self._write_config("videos.yaml", overrides)

    @cached_property
    def video_room(self) -> RoomConfig:
        """The room of `video_config_path`."""
        return load_room_config(self.video_config_path)

    @cached_property
    def sources(self) -> dict[str, Source]:
        """The recordings of `video_room`."""
        return {name: open_camera(self.video_room, name) for name in self.room.cameras}

    @cached_property
    def loop_period(self) -> float:
        """The seconds after which the drivers restart the recordings."""
        sources = self.sources.values()
        return PlaybackSchedule.from_sources(sources, 0, self.rate, loop=True).loop_period

    @cached_property
    def jpegs(self) -> list[bytes]:
        """The first camera's images, with the same content at every scale."""
        source = open_camera(self._original_room, self.camera_name)
        frames = islice(sample_frames(source.read_frames(), self.rate), self.frame_count)
        return [encode_scaled_jpeg(frame, self.scale) for frame in frames]

    @cached_property
    def frame_sets(self) -> list[SynchronizedFrameSet]:
        """Every camera's tracks of the crowd."""
        box_frames = BOX_FRAMES_PER_IMAGE * self.frame_count
        return synthetic_tracks.generate_tracks(self.room, self.person_count, box_frames, self.rate)

    @cached_property
    def tracks(self) -> dict[str, list[Boxes]]:
        """The same tracks, by camera."""
        return {
            name: [frame_set.observations[name].boxes for frame_set in self.frame_sets]
            for name in self.room.cameras
        }

    @cached_property
    def detections(self) -> list[Boxes]:
        """The first camera's detections of the crowd."""
        return synthetic_tracks.generate_detections(self.frame_sets, self.camera_name)

    def read_looped_batches(self, camera_names: Iterable[str]) -> Iterator[FrameBatch]:
        """Yield the sampled frames without end. Raise InputError if the recordings have none."""
        sources = {name: self.sources[name] for name in camera_names}
        for offset in count(0, self.loop_period):
            batch = None
            for batch in read_recorded_batches(sources, self.rate):
                yield [(name, replace(f, timestamp=f.timestamp + offset)) for name, f in batch]
            if not batch:
                raise InputError("no frame could be read")

    def _record_clip(self, source: Source, path: Path) -> None:
        short_count = max(round(SCALED_CLIP_FRACTION * self.frame_count), MIN_CLIP_FRAME_COUNT)
        frame_count = self.frame_count if self.scale == 1 else min(short_count, self.frame_count)
        frames = source.read_frames()
        if (first_frame := next(frames, None)) is None:
            raise InputError("no frame could be read")
        end_time = first_frame.timestamp + frame_count / self.rate
        frames = takewhile(lambda frame: frame.timestamp < end_time, chain([first_frame], frames))
        # A stream's actual rate is unknown beforehand, so it is sampled to its nominal rate.
        with open_video_writer(path, source.fps) as write_image:
            for frame in sample_frames(frames, source.fps):
                write_image(_scale_image(frame, self.scale))

    def _write_config(self, file_name: str, camera_overrides: RawConfig) -> Path:
        """Write the room under a name of its own, on this host, with every output disabled."""
        raw_config = room_to_raw_config(self._original_room)
        raw_config.update(name=f"bench_{os.getpid()}", loop=True, host=None)
        raw_config.update(dict.fromkeys(OUTPUT_NAMES, False))
        for name, camera in raw_config["cameras"].items():
            camera |= {"host": None, **camera_overrides.get(name, {})}
        write_room_config(self.directory / file_name, raw_config, "For a benchmark.")
        return self.directory / file_name


def _scale_image(frame: Frame, scale: int) -> BgrImage:
    image = frame.decode_image()
    return image if scale == 1 else cv2.resize(image, None, fx=scale**0.5, fy=scale**0.5)
