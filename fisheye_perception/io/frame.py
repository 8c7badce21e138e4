"""Lazily decoded frames, and operations on sequences of them."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from fisheye_perception.errors import InputError
from fisheye_perception.faults import FaultCode
from fisheye_perception.io import image_codec
from fisheye_perception.timing import Sampler
from fisheye_perception.types import BgrImage, Boxes, ImageContent, ImageSize, LazyImage

log = logging.getLogger(__name__)


class CameraFaultError(InputError):
    """The image is readable, but does not show the room's current state."""

    def __init__(self, code: FaultCode, message: str) -> None:
        super().__init__(message)
        self.code = code


@dataclass(frozen=True)
class Frame:
    """One image of a source. `load` and the methods raise InputError if it is unreadable.

    `timestamp` is in seconds: from the start of a file, or Unix time for a live source.
    """

    timestamp: float
    file_name: str
    load: Callable[[], ImageContent]
    header: Any = None  # the ROS header, if the frame came from a topic
    is_key_frame: bool = True  # False if a video codec predicted it from other frames

    @property
    def image_id(self) -> str:
        """The frame's id in a box file."""
        return self.file_name.rpartition(".")[0]

    def decode_image(self) -> BgrImage:
        """Return the pixels."""
        return image_codec.to_image(self.load())

    def read_size(self) -> ImageSize:
        """Return (width, height), without converting the pixels if possible."""
        return image_codec.read_image_size(self.load())

    def encode_jpeg(self) -> tuple[bytes, ImageSize]:
        """Return the frame as a JPEG, and its size. An upright JPEG is not encoded again."""
        content = self.load()
        if isinstance(content, LazyImage):
            content = content.to_jpeg()
        elif not (isinstance(content, bytes) and image_codec.is_upright_jpeg(content)):
            content = image_codec.encode_jpeg(image_codec.to_image(content))
        return content, image_codec.read_jpeg_size(content)


@dataclass(frozen=True)
class DetectionFrame:
    """A frame of which only the detections were recorded. `load` can raise InputError."""

    timestamp: float
    file_name: str
    load: Callable[[], Boxes]
    header: Any = None


@contextmanager
def skip_unreadable(frame: Frame | DetectionFrame) -> Iterator[None]:
    """Log an InputError as a warning, so that one bad frame does not end a long job."""
    try:
        yield
    except InputError as error:
        log.warning("%s: skipped: %s", frame.file_name, error)


def sample_frames(frames: Iterable[Frame], rate: float) -> Iterator[Frame]:
    """Yield the first frame of each period of 1 / `rate` seconds."""
    sampler = Sampler(rate)
    return (frame for frame in frames if sampler.try_accept(frame.timestamp))


def limit_duration[Item](
    items: Iterable[Item], duration: float | None, get_timestamp: Callable[[Item], float]
) -> Iterator[Item]:
    """Yield the first `duration` seconds of frames or batches; None is unlimited.

    After the first item, a read error only ends the sequence, so that no result is lost.
    """
    start_time = None
    try:
        for item in items:
            start_time = get_timestamp(item) if start_time is None else start_time
            if duration and get_timestamp(item) - start_time >= duration:
                return
            yield item
    except InputError as error:
        if start_time is None:
            raise
        log.warning("stopped early: %s", error)


def seek_frame(image_id: str, frames: Iterator[Frame]) -> Frame:
    """Consume `frames` up to the one with `image_id`, and return it."""
    for frame in frames:
        if frame.image_id == image_id:
            return frame
    raise InputError(f"the recording has no frame {image_id!r}, or has it out of order")


def select_frames(frames: Iterator[Frame], image_ids: Iterable[str | int]) -> Iterator[Frame]:
    """Yield the frame of each of `image_ids`, which must be in the order of `frames`."""
    return (seek_frame(str(image_id), frames) for image_id in image_ids)
