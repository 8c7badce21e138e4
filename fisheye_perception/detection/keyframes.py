"""The reference views of `DisplacementDetector`, and the file that keeps them across restarts."""

import hashlib
import logging
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile

import numpy as np

from fisheye_perception.config.room import RoomConfig
from fisheye_perception.config.secrets import is_live, redact_url
from fisheye_perception.config.zones import Point
from fisheye_perception.errors import InputError
from fisheye_perception.files import PRIVATE_FILE_MODE, write_atomically
from fisheye_perception.state_directory import create_state_directory, get_state_directory
from fisheye_perception.types import Array

log = logging.getLogger(__name__)


class Keyframe(NamedTuple):
    """The keypoints of one view. It holds no image."""

    pixels: Array  # N x 2, normalized to 0 to 1
    descriptors: Array  # N x 32 bytes


def get_shape_points(room: RoomConfig, camera_name: str) -> set[tuple[Point, ...]]:
    """Return the points of the shapes on the floor or in this camera, and of its exclusions."""
    shapes = [shape for shape in room.shapes if shape.camera in (None, camera_name)]
    return {shape.points for shape in shapes} | set(room.cameras[camera_name].exclude.values())


def get_keyframe_path(room: RoomConfig, camera_name: str) -> Path | None:
    """Return the file of a fixed camera, unless its source is a recording.

    The name depends on the calibration, or else on the shapes and the mask, so that a new setup
    takes a new reference. Cameras with `measured_poses` need no file, as they check each other.
    """
    camera = room.cameras[camera_name]
    has_peers = camera_name in room.measured_poses and len(room.measured_poses) > 1
    may_move = room.frame_id and not camera.pose
    if has_peers or may_move or not (camera.topic or is_live(camera.source or "")):
        return None
    shape_points = sorted(get_shape_points(room, camera_name))
    setup = (camera.pose, camera.lens) if camera.pose else shape_points
    address = camera.topic or redact_url(camera.source or "")
    digest = hashlib.sha256(repr((room.qualified_name, address, setup)).encode())
    if camera.mask and not camera.pose:
        with suppress(OSError):  # the detector reports it
            digest.update(Path(camera.mask).read_bytes())
    return get_state_directory() / f"{camera_name}.{digest.hexdigest()[:16]}.keyframes.npz"


def load_keyframes(path: Path) -> tuple[list[Keyframe], bool]:
    """Return the keyframes, and whether the camera was displaced. The file may be absent."""
    try:
        with path.open("rb") as file, np.load(file) as arrays:
            keyframes = [
                Keyframe(arrays[f"pixels_{index}"], arrays[f"descriptors_{index}"])
                for index in range(arrays["keyframe_count"])
            ]
            return keyframes, bool(arrays["is_displaced"])
    except (FileNotFoundError, NotADirectoryError):
        pass
    except (OSError, ValueError, KeyError, EOFError, BadZipFile):
        log.warning("%s: is unreadable, so the current view is the reference", path)
    return [], False


def save_keyframes(path: Path, keyframes: list[Keyframe], is_displaced: bool) -> None:
    """Write a file that only its owner can read. A failure is logged, and counting continues."""
    arrays = {"keyframe_count": np.array(len(keyframes)), "is_displaced": np.array(is_displaced)}
    for index, (pixels, descriptors) in enumerate(keyframes):
        arrays |= {f"pixels_{index}": pixels, f"descriptors_{index}": descriptors}
    try:
        create_state_directory()
        with write_atomically(path, PRIVATE_FILE_MODE) as temporary_path:
            np.savez(temporary_path, **arrays)  # type: ignore[arg-type]
    except (OSError, InputError) as error:
        log.warning("a restart will take the current view as the reference: %s", error)


def delete_keyframes(room: RoomConfig, camera_name: str) -> None:
    """Delete the camera's file, so that its next view is the reference."""
    if path := get_keyframe_path(room, camera_name):
        with suppress(OSError):
            path.unlink()
