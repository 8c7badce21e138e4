"""Receives uploaded drawings, and saves the room file's `floor_plan`."""

import os
import re
import threading
from contextlib import suppress
from pathlib import Path

from fisheye_perception.config.base import RawConfig
from fisheye_perception.config.editor import FileConflictError, update_room_file
from fisheye_perception.config.floor_plan import DrawingPlacement
from fisheye_perception.config.room import RoomConfig
from fisheye_perception.errors import InputError
from fisheye_perception.files import PRIVATE_FILE_MODE, copy_permissions, write_atomically
from fisheye_perception.io.drawing import MAX_FILE_BYTES, Drawing, convert_drawing


class DrawingUpload:
    """The latest upload, which stays in memory until it is saved. Thread-safe.

    A file arrives in chunks, so that neither the server nor a proxy needs a higher body limit.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._upload_id = ""
        self._content = bytearray()
        self._drawing: Drawing | None = None

    def append_chunk(self, upload_id: str, offset: int, file_size: int, chunk: bytes) -> None:
        """Add a chunk, and convert the file after its last one. An `offset` of 0 starts anew."""
        if file_size > MAX_FILE_BYTES:
            raise InputError(
                f"the file has {file_size / 2**20:.1f} MB; the limit is {MAX_FILE_BYTES >> 20} MB: "
                "export only the room's page, or scan it at a lower resolution"
            )
        if offset + len(chunk) > file_size:
            raise InputError(f"the chunk ends at byte {offset + len(chunk)}; `size` is {file_size}")
        with self._lock:
            if offset == 0:
                self._upload_id = upload_id
                self._content.clear()
                self._drawing = None
            if (upload_id, offset) != (self._upload_id, len(self._content)):
                raise FileConflictError("another upload has replaced this one: upload it again")
            self._content += chunk
            if len(self._content) == file_size:
                try:
                    self._drawing = convert_drawing(bytes(self._content))
                except InputError as error:
                    raise InputError(f"the file {error}") from None
                finally:
                    self._content.clear()

    def get_drawing(self, upload_id: str) -> Drawing:
        """Return the converted file. Raises FileConflictError if it is not the latest upload."""
        with self._lock:
            if upload_id != self._upload_id or not self._drawing:
                raise FileConflictError("the uploaded drawing has expired: upload it again")
            return self._drawing


def save_floor_plan(
    room_path: Path, placement: DrawingPlacement | None, drawing: Drawing | None = None
) -> None:
    """Write `floor_plan`, or without `placement` remove it. Raise InputError and change nothing.

    A new `drawing` is stored beside the room file, and replaces the one that was uploaded before.
    """
    directory = room_path.absolute().parent
    new_path = (
        directory / f"{room_path.stem}.floor-plan-{drawing.checksum}.webp" if drawing else None
    )
    unused_paths = set()

    def get_revisions(raw_config: RawConfig, room: RoomConfig) -> list[RawConfig]:
        if room.floor_plan and (new_path or not placement):
            unused_paths.update({Path(room.floor_plan.image)} - {new_path})
        if not placement:
            return [{key: value for key, value in raw_config.items() if key != "floor_plan"}]
        if not (new_path or room.floor_plan):
            raise FileConflictError("someone else has removed the drawing: upload it again")
        image = new_path.name if new_path else raw_config["floor_plan"]["image"]
        return [raw_config | {"floor_plan": {"image": image, **placement.model_dump()}}]

    is_new_file = new_path and not new_path.exists()
    try:
        if drawing and new_path:
            _write_drawing(new_path, drawing, room_path)
        update_room_file(room_path, get_revisions)
    except InputError:
        if is_new_file and new_path:
            with suppress(OSError):
                new_path.unlink()
        raise
    upload_pattern = re.escape(str(directory / room_path.stem)) + r"\.floor-plan-[0-9a-f]{8}\.webp"
    for path in unused_paths:
        if re.fullmatch(upload_pattern, str(path)):  # never a file that a user has named
            with suppress(OSError):
                path.unlink()


def _write_drawing(path: Path, drawing: Drawing, room_path: Path) -> None:
    try:
        with write_atomically(path, PRIVATE_FILE_MODE) as temporary, temporary.open("wb") as file:
            copy_permissions(room_path, temporary)
            file.write(drawing.content)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise InputError(f"{path}: cannot be written: {error.strerror}") from error
