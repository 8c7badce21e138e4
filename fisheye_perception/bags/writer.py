"""Writes a rosbag2 recording that stays readable after a crash or a full disk."""

import os
import shutil
import sqlite3
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from rosbags import interfaces
from rosbags.interfaces import Connection
from rosbags.rosbag2 import StoragePlugin, Writer, WriterError
from rosbags.rosbag2.storage_mcap import McapWriter
from rosbags.rosbag2.storage_sqlite3 import Sqlite3Writer

from fisheye_perception.bags.messages import load_typestore
from fisheye_perception.errors import InputError
from fisheye_perception.io.robot_calibration import STATIC_TF_TOPIC

Storage = Literal["mcap", "sqlite3"]
FORMAT_VERSION: Literal[8] = 8  # Humble cannot read the QoS of version 9
URI_CHARACTERS = set("?#%")  # rosbags passes the path to SQLite as an unquoted URI
FLUSH_INTERVAL_SECONDS = 2.0  # the most that a crash can lose
RESERVED_BYTES = 2 * 2**20  # for closing the bag if another program fills the disk
MAX_FREE_SPACE_MARGIN_BYTES = 256 * 2**20  # caps the 1% of the disk that is left free
# `ros2 bag play` offers this QoS, without which no TF listener would match its /tf_static.
_LATCHED_QOS = interfaces.Qos(
    history=interfaces.QosHistory.KEEP_LAST,
    depth=100,
    reliability=interfaces.QosReliability.RELIABLE,
    durability=interfaces.QosDurability.TRANSIENT_LOCAL,
    deadline=interfaces.QosTime(0, 0),
    lifespan=interfaces.QosTime(0, 0),
    liveliness=interfaces.QosLiveliness.AUTOMATIC,
    liveliness_lease_duration=interfaces.QosTime(0, 0),
    avoid_ros_namespace_conventions=False,
)


class BagWriter:
    """Creates a bag that only its owner can read.

    Write failures raise InputError, and an empty bag is removed on `close`.
    """

    def __init__(self, path: Path, storage: Storage) -> None:
        if storage == "sqlite3" and not URI_CHARACTERS.isdisjoint(str(path)):
            raise InputError(f"{path}: the path of a SQLite bag cannot contain ?, # or %")
        if os.path.lexists(path):
            raise InputError(f"{path}: exists already, and a bag is never overwritten")
        self.message_count = 0
        self._path = path
        self._connections: dict[tuple[str, str], Connection] = {}
        self._last_receive_time_ns = 0
        self._last_flush_time = 0.0
        self._has_failed = False
        with self._translate_errors():
            plugin = StoragePlugin[storage.upper()]
            self._writer = Writer(path, version=FORMAT_VERSION, storage_plugin=plugin)
            path.parent.mkdir(parents=True, exist_ok=True)
            with _create_files_privately():
                self._writer.open()
            self._reserve_file = tempfile.TemporaryFile(dir=path)  # noqa: SIM115
        with suppress(OSError):  # the first `write` reports the full disk
            os.posix_fallocate(self._reserve_file.fileno(), 0, RESERVED_BYTES)

    def write(self, topic: str, message_type: str, data: bytes, receive_time_ns: int) -> None:
        """Append a CDR message. The order is preserved even if the clock steps back."""
        disk = shutil.disk_usage(self._path)
        margin = min(disk.total // 100, MAX_FREE_SPACE_MARGIN_BYTES)
        if disk.free < margin + RESERVED_BYTES + len(data):
            raise InputError(f"{self._path}: the disk is full")
        self._last_receive_time_ns = max(receive_time_ns, self._last_receive_time_ns + 1)
        key = (topic, message_type)
        with self._translate_errors():
            if key not in self._connections:
                store = load_typestore()
                profiles = [_LATCHED_QOS] if topic == STATIC_TF_TOPIC else []
                self._connections[key] = self._writer.add_connection(
                    *key, typestore=store, offered_qos_profiles=profiles
                )
            self._writer.write(self._connections[key], self._last_receive_time_ns, data)
        self.message_count += 1
        self.flush_if_due()

    def flush_if_due(self) -> None:
        """Flush periodically: rosbags buffers a megabyte of MCAP, and never commits SQLite."""
        if time.monotonic() < self._last_flush_time + FLUSH_INTERVAL_SECONDS:
            return
        self._last_flush_time = time.monotonic()
        storage = self._writer.storage
        with self._translate_errors():
            if isinstance(storage, Sqlite3Writer):
                storage.conn.commit()
            elif isinstance(storage, McapWriter):
                if storage.chunk.msgs:
                    storage.close_chunk()
                storage.bio.flush()

    def close(self) -> None:
        """Write the index. After a failed write there is none, and the bag reads as truncated."""
        self._reserve_file.close()
        if self.message_count and not self._has_failed:
            with self._translate_errors(), _create_files_privately():
                self._writer.close()
            return
        with suppress(OSError, sqlite3.Error):
            self._writer.abort()
        if not self.message_count:
            shutil.rmtree(self._path)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error, WriterError) as error:
            self._has_failed = True
            cause = getattr(error, "strerror", None) or error
            raise InputError(f"{self._path}: cannot be written: {cause}") from error


@contextmanager
def _create_files_privately() -> Iterator[None]:
    """Set the umask: rosbags takes no mode, and a file opened before a chmod stays readable."""
    previous_umask = os.umask(0o077)
    try:
        yield
    finally:
        os.umask(previous_umask)
