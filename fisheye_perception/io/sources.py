"""Frame sources: the interface, image sequences, and opening a source by its path or URL."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Protocol

from fisheye_perception.config import secrets
from fisheye_perception.config.camera import CameraConfig
from fisheye_perception.config.room import RoomConfig
from fisheye_perception.errors import InputError, prefix_errors
from fisheye_perception.files import get_natural_sort_key, list_visible_files
from fisheye_perception.io.frame import Frame
from fisheye_perception.io.image_codec import IMAGE_SUFFIXES, read_image_bytes

STARTUP_TIMEOUT_SECONDS = 12.0  # for a live camera's first frame, allowing one retry


class Source(Protocol):
    """A recording or a live camera."""

    fps: float
    duration: float  # seconds; infinite if live

    @property
    def frame_count(self) -> int | None:
        """The approximate number of frames; None if live."""

    def read_frames(self) -> Iterator[Frame]:
        """Read from the start, or connect."""


class ImageSequence:
    """One image file, or the images of a directory in natural order."""

    def __init__(self, path: Path, fps: float) -> None:
        self._paths = _list_images(path) if path.is_dir() else [path]
        self.fps = fps
        self.frame_count = len(self._paths)
        self.duration = self.frame_count / fps

    def read_frames(self) -> Iterator[Frame]:
        """Yield a frame for each file."""
        for index, path in enumerate(self._paths):
            yield Frame(index / self.fps, path.name, partial(read_image_bytes, path))


def _list_images(directory: Path) -> list[Path]:
    entries = list_visible_files(directory.iterdir())
    paths = [path for path in entries if path.suffix.lower() in IMAGE_SUFFIXES and path.is_file()]
    if not paths:
        raise InputError(f"{directory}: contains no images ({', '.join(IMAGE_SUFFIXES)})")
    stem, count = Counter(path.stem for path in paths).most_common(1)[0]
    if count > 1:
        raise InputError(f"{directory}: {count} images are named {stem}; image ids must be unique")
    return sorted(paths, key=lambda path: (get_natural_sort_key(path.stem), path.name))


def is_video(address: str) -> bool:
    """Return whether `address` is a stream, a device or a video file, as opposed to images."""
    path = Path(address)
    return secrets.is_live(address) or (
        path.is_file() and path.suffix.lower() not in IMAGE_SUFFIXES
    )


def get_first_frame_timeout(source: Source) -> float:
    """Return the seconds within which a working source gives its first frame."""
    return getattr(source, "first_frame_timeout", STARTUP_TIMEOUT_SECONDS)


def open_source(address: str, fps: float, camera: CameraConfig | None = None) -> Source:
    """Open an image, directory, video, device or URL. `fps` applies if it has no frame rate.

    With `camera`, its TLS settings apply, and a frozen video's frames raise CameraFaultError.
    """
    path = Path(address)
    name = secrets.redact_url(address)
    if secrets.is_url(address):
        if secrets.get_url_scheme(secrets.expand_url(address)) not in secrets.STREAM_SCHEMES:
            raise InputError(f"{name}: a stream must be {', '.join(secrets.STREAM_SCHEMES)}")
    elif not path.exists():
        raise InputError(f"{name}: no such file, directory or device")
    if secrets.is_live(address):
        from fisheye_perception.io.stream import VideoStream  # PyAV is slow to import

        return VideoStream(address, fps, camera)
    if path.is_dir() or path.suffix.lower() in IMAGE_SUFFIXES:
        return ImageSequence(path, fps)
    from fisheye_perception.io.video import VideoFile

    return VideoFile(path, fps, camera)


def open_camera(room: RoomConfig, camera_name: str) -> Source:
    """Open the `source` of a camera. Errors name its configuration key."""
    camera = room.cameras[camera_name]
    if camera.detections:
        raise InputError(f"cameras.{camera_name}.detections: has no images; launch the room")
    if camera.source is None:
        raise InputError(
            f"cameras.{camera_name}.topic: needs ROS to be read live; launch it, or give a bag"
        )
    with prefix_errors(f"cameras.{camera_name}.source"):
        return open_source(camera.source, camera.fps or room.rate, camera)
