"""Loads the drawing of a floor plan, for the dashboard and the report."""

import base64
import io
import logging
import os
import subprocess
import sys
import threading
import zlib
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

import imagesize
import numpy as np

from fisheye_perception.config.floor_plan import FloorPlanConfig
from fisheye_perception.errors import InputError, prefix_errors
from fisheye_perception.files import read_bytes_limited, read_file_version
from fisheye_perception.geometry.pose import Z_AXIS, make_rotation_matrix
from fisheye_perception.io import drawing_converter
from fisheye_perception.types import Array

MAX_FILE_BYTES = 50 * 2**20
CONVERSION_TIMEOUT_SECONDS = 60
MAX_MARGIN_METERS = 4  # a drawing may show a whole story, on which the room would be tiny

log = logging.getLogger(__name__)
_conversion_lock = threading.RLock()  # a conversion can take hundreds of megabytes


@dataclass(frozen=True)
class Drawing:
    """A WebP image, as `drawing_converter.convert_to_webp` returns it."""

    content: bytes

    @cached_property
    def aspect_ratio(self) -> float:
        """The width divided by the height."""
        width, height = imagesize.get(io.BytesIO(self.content))
        return float(width / height)

    @cached_property
    def checksum(self) -> str:
        """Eight hexadecimal digits that identify the content."""
        return f"{zlib.crc32(self.content):08x}"


@dataclass(frozen=True)
class EmbeddedDrawing:
    """A drawing for a self-contained document. `size` and its center's `position` are meters."""

    data_url: str
    size: Array
    position: tuple[float, float]
    yaw: float

    def clamp_corners(self, points: Array) -> Array:
        """Return the (4, 2) corners, within MAX_MARGIN_METERS of the bounds of (N, 2) `points`."""
        rotation = make_rotation_matrix(Z_AXIS, np.radians(self.yaw))[:2, :2]
        offsets = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) * self.size / 2
        corners = offsets @ rotation.T + self.position
        return corners.clip(points.min(0) - MAX_MARGIN_METERS, points.max(0) + MAX_MARGIN_METERS)


def convert_drawing(content: bytes) -> Drawing:
    """Convert an image file or a PDF, or raise InputError.

    It runs in a child process, so that a decoder's crash, hang or memory use cannot end the count.
    """
    command = [sys.executable, "-P", "-m", drawing_converter.__name__]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    advice = "crop it to the room, and export it as PNG"
    try:
        with _conversion_lock:
            process = subprocess.run(
                command,
                input=content,
                env=environment,
                capture_output=True,
                timeout=CONVERSION_TIMEOUT_SECONDS,
                check=False,
            )
    except subprocess.TimeoutExpired:
        raise InputError(f"was not converted in {CONVERSION_TIMEOUT_SECONDS} s; {advice}") from None
    if process.returncode == drawing_converter.INPUT_ERROR_EXIT_CODE:
        raise InputError(process.stdout.decode())
    if process.returncode:
        raise InputError(f"ended the converter with exit code {process.returncode}; {advice}")
    return Drawing(process.stdout)


def load_drawing(config: FloorPlanConfig) -> Drawing:
    """Return the converted `image`, which is cached until the file changes. Raises InputError."""
    path = Path(config.image)
    with _conversion_lock:  # concurrent requests share one conversion
        result = _load_version(path, read_file_version(path))
    if isinstance(result, str):
        raise InputError(f"floor_plan.image: {result}")
    return result


@lru_cache(32)
def _load_version(path: Path, _file_version: tuple[int, ...]) -> Drawing | str:
    """Return the message of an error, so that it is cached too."""
    if not os.path.isfile(path):  # noqa: PTH113 (`Path.is_file` can raise before Python 3.14)
        return f"{path}: no such file"
    content = read_bytes_limited(path, MAX_FILE_BYTES)
    try:
        with prefix_errors(str(path)):
            return convert_drawing(content)
    except InputError as error:
        return str(error)


def embed_drawing(config: FloorPlanConfig | None) -> EmbeddedDrawing | None:
    """Return the placed drawing, or None without `config`, or with a warning if it is unusable."""
    if not config:
        return None
    try:
        drawing = load_drawing(config)
    except InputError as error:
        log.warning("%s; the floor plan is left out", error)
        return None
    data_url = "data:image/webp;base64," + base64.b64encode(drawing.content).decode()
    size = config.width / np.array([1, drawing.aspect_ratio])
    return EmbeddedDrawing(data_url, size, config.position, config.yaw)
