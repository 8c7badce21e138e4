"""Finds the default history of a room file that was renamed, or moved to another directory."""

import hashlib
import json
import re
from contextlib import closing
from pathlib import Path

from fisheye_perception.config.namespaces import qualify_path
from fisheye_perception.config.outputs import HISTORY_SUFFIX
from fisheye_perception.config.room import RoomConfig
from fisheye_perception.history.database import MINUTE_SECONDS, HistoryError, HistoryReader
from fisheye_perception.state_directory import list_registered_files

OWNER_SETTING = "owner"
_ROOM_FILE_SUFFIXES = (".yaml", ".yml")


def describe_owner(path: Path, room: RoomConfig) -> str | None:
    """Return the OWNER_SETTING of the history at `path`, or None unless that is a default path."""
    if not _has_room_file(path, room):
        return None
    return json.dumps({"file": path.name, "keys": sorted(_get_room_keys(room))})


def find_history(path: Path, room: RoomConfig) -> Path:
    """Return `path`, or if it is missing, the history that `room` had under its old path.

    Raises HistoryError if a candidate is locked.
    """
    if path.exists() or not _has_room_file(path, room):
        return path
    suffix = qualify_path(HISTORY_SUFFIX, room.namespace)
    candidates = [
        candidate
        for candidate in (*path.parent.glob(f"*{suffix}"), *list_registered_files())
        if candidate.name.endswith(suffix)
        and not _has_room_file(candidate, room)
        and _is_owned_by(candidate, room, is_sibling=candidate.parent == path.parent)
    ]
    return max(candidates, key=lambda candidate: candidate.stat().st_mtime, default=path)


def _has_room_file(path: Path, room: RoomConfig) -> bool:
    stem = path.name.removesuffix(qualify_path(HISTORY_SUFFIX, room.namespace))
    room_paths = (path.with_name(stem + suffix) for suffix in _ROOM_FILE_SUFFIXES)
    return stem != path.name and any(room_path.exists() for room_path in room_paths)


def _get_room_keys(room: RoomConfig) -> set[str]:
    """Return hashes of the room's name, unless it is the default, and of its cameras' inputs."""
    inputs = (
        camera.detections.topic if camera.detections else camera.source or camera.topic or ""
        for camera in room.cameras.values()
    )
    keys = {re.sub(r"//.*@", "//", text) for text in inputs}  # without the password
    keys |= {room.name} - {RoomConfig.model_fields["name"].default}
    return {hashlib.sha256(key.encode(errors="replace")).hexdigest()[:16] for key in keys}


def _is_owned_by(path: Path, room: RoomConfig, *, is_sibling: bool) -> bool:
    """Beside the room file, one common key suffices. In another directory, all must be equal."""
    try:
        with closing(HistoryReader(path)) as reader:
            if not reader.has_table("settings"):
                return is_sibling and _is_only_candidate(reader, room)
            owner = json.loads(reader.read_setting(OWNER_SETTING) or "{}")
    except HistoryError as error:
        if "locked" in error.reason:
            raise
        return False
    # A history with another file name was moved on purpose, as a backup is.
    if owner.get("file") != path.name:
        return False
    keys = _get_room_keys(room)
    return not keys.isdisjoint(owner["keys"]) if is_sibling else keys == set(owner["keys"])


def _is_only_candidate(reader: HistoryReader, room: RoomConfig) -> bool:
    """Version 1 names no owner, so it must be alone with one room file that has its zones."""
    suffixes = (HISTORY_SUFFIX, *_ROOM_FILE_SUFFIXES)
    file_count = sum(path.name.endswith(suffixes) for path in reader.path.parent.iterdir())
    _, end = reader.get_time_range() or (0, 0)
    zone_names, _ = reader.read_names(end - MINUTE_SECONDS, end)
    return file_count == 2 and set(zone_names) <= room.zones.keys()
