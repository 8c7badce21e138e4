"""The storage files of a rosbag2 recording: MCAP or SQLite, whole, truncated or compressed.

rosbags' own readers reject a whole bag for one topic's definition, or for its metadata. These need
neither, so they read whatever a recorder has left.
"""

import shutil
import sqlite3
import struct
import sys
from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple, Protocol

from rosbags.interfaces import ConnectionExtRosbag2
from rosbags.rosbag2.storage_mcap import McapReader, Schema

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

STORAGE_SUFFIXES = (".mcap", ".db3", ".mcap.zstd", ".db3.zstd")
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"  # a CDR message starts with a zero byte
_MCAP_MAGIC = b"\x89MCAP0\r\n"
_MCAP_RECORD_HEADER = struct.Struct("<BQ")  # opcode and length
_MCAP_DATA_END_OPCODE = 0x0F
_SQLITE_SIZE_FIELDS = struct.Struct(">16xH10xI")  # page size and page count


class Topic(NamedTuple):
    """A topic of CDR messages."""

    name: str
    message_type: str


Record = tuple[Topic, int, bytes]  # with the receive time in nanoseconds, and the stored message


class StorageFile(Protocol):
    """One file of a bag. `topics` are those that have messages, by their id in the file."""

    topics: dict[int, Topic]
    time_range_ns: tuple[int, int]
    is_truncated: bool

    def read_records(self, topics: Collection[Topic]) -> Iterator[Record]:
        """Yield the messages of `topics` in the order of recording."""


def open_storage_file(path: Path, stack: ExitStack) -> StorageFile:
    """Open a file whose name ends in one of STORAGE_SUFFIXES, without ever modifying it."""
    if path.suffix == ".zstd":
        path = _decompress_file(path, Path(stack.enter_context(TemporaryDirectory())))
    return _McapFile(path, stack) if path.suffix == ".mcap" else _SqliteFile(path, stack)


def decompress_message(data: bytes) -> bytes:
    """Undo rosbag2's compression of single messages, which only metadata.yaml declares."""
    return zstd.decompress(data) if data.startswith(_ZSTD_MAGIC) else data


def _decompress_file(path: Path, directory: Path) -> Path:
    output_path = directory / path.stem
    with zstd.open(path, "rb") as source, output_path.open("wb") as output, suppress(EOFError):
        while block := source.read1():  # `read` would discard the last blocks of a truncated file
            output.write(block)
    return output_path


class _SchemaNames(dict[int, Schema]):
    """Drops definitions: rosbags rejects the encoding `unknown`, which rosbag2 writes for none."""

    def __setitem__(self, key: int, schema: Schema) -> None:
        super().__setitem__(key, schema._replace(encoding="", data=""))


class _McapFile:
    """Uses the index if there is one, and otherwise scans up to the last intact record."""

    def __init__(self, path: Path, stack: ExitStack) -> None:
        self._reader = reader = McapReader(path)
        reader.schemas = _SchemaNames()
        record_ends = _scan_truncated_mcap(path)
        self.is_truncated = bool(record_ends)
        if record_ends:
            reader.bio = stack.enter_context(path.open("rb"))
            reader.data_start, reader.data_end = record_ends[0], record_ends[-1]
            try:
                reader.meta_scan()
            except Exception:  # after a power loss, the last record can end in zeros
                reader.data_end = record_ends[-2]
                reader.meta_scan()
        else:
            reader.open()
            stack.callback(reader.close)
        statistics = reader.statistics
        assert statistics
        self.time_range_ns = statistics.start_time, statistics.end_time
        self.topics = {
            connection.id: Topic(connection.topic, connection.msgtype)
            for connection in reader.connections
            if statistics.channel_message_counts.get(connection.id)
            and isinstance(connection.ext, ConnectionExtRosbag2)
            and connection.ext.serialization_format == "cdr"
        }

    def read_records(self, topics: Collection[Topic]) -> Iterator[Record]:
        reader = self._reader
        connections = [item for item in reader.connections if self.topics.get(item.id) in topics]
        # `messages` skips the chunks that have no message index.
        has_index = any(chunk.channel_count for chunk in reader.chunks)
        read_messages = reader.messages if has_index else reader.messages_scan
        for connection, receive_time_ns, data in read_messages(connections):
            yield self.topics[connection.id], receive_time_ns, data


def _scan_truncated_mcap(path: Path) -> list[int]:
    """Return where the magic and each complete record end, or nothing if it is not truncated."""
    size = path.stat().st_size
    ends = [len(_MCAP_MAGIC)]
    with path.open("rb") as file:
        has_magic = _MCAP_MAGIC.startswith(file.read(len(_MCAP_MAGIC)))
        file.seek(max(size - len(_MCAP_MAGIC), 1))
        if not has_magic or file.read() == _MCAP_MAGIC:
            return []
        while file.seek(ends[-1]) + _MCAP_RECORD_HEADER.size <= size:
            opcode, length = _MCAP_RECORD_HEADER.unpack(file.read(_MCAP_RECORD_HEADER.size))
            if not 0 < opcode < _MCAP_DATA_END_OPCODE or file.tell() + length > size:
                break
            ends.append(file.tell() + length)
    return ends


class _SqliteFile:
    """Reads a truncated database in the order of insertion, up to its first missing page."""

    def __init__(self, path: Path, stack: ExitStack) -> None:
        journals = [suffix for suffix in ("-wal", "-journal") if Path(f"{path}{suffix}").exists()]
        if journals:
            path = _recover_sqlite(path, journals, Path(stack.enter_context(TemporaryDirectory())))
        self.is_truncated = _is_truncated_sqlite(path)
        uri = f"{path.absolute().as_uri()}?mode=ro&immutable=1"
        self._database = sqlite3.connect(uri, uri=True, check_same_thread=False)
        stack.callback(self._database.close)
        self._database.execute("PRAGMA writable_schema=ON")  # tolerates a truncated file
        query = "SELECT id, name, type FROM topics WHERE serialization_format = 'cdr'"
        topics = {row[0]: Topic(*row[1:]) for row in self._database.execute(query)}
        self.topics = {}
        start_ns, end_ns = sys.maxsize, 0
        try:
            for topic_id, time_ns in self._database.execute(
                "SELECT topic_id, timestamp FROM messages ORDER BY id"
            ):
                if topic_id in topics and isinstance(time_ns, int):
                    self.topics[topic_id] = topics[topic_id]
                    start_ns, end_ns = min(start_ns, time_ns), max(end_ns, time_ns)
        except sqlite3.DatabaseError:  # by default rosbag2 has no journal to survive a kill
            self.is_truncated = True
        self.time_range_ns = start_ns, end_ns

    def read_records(self, topics: Collection[Topic]) -> Iterator[Record]:
        ids = ", ".join(str(key) for key, topic in self.topics.items() if topic in topics)
        order = "id" if self.is_truncated else "timestamp, id"
        query = f"SELECT topic_id, timestamp, data FROM messages WHERE topic_id IN ({ids})"
        try:
            for topic_id, time_ns, data in self._database.execute(f"{query} ORDER BY {order}"):
                yield self.topics[topic_id], time_ns, data
        except sqlite3.DatabaseError:
            if not self.is_truncated:
                raise


def _is_truncated_sqlite(path: Path) -> bool:
    with path.open("rb") as file:
        header = file.read(_SQLITE_SIZE_FIELDS.size).ljust(_SQLITE_SIZE_FIELDS.size, b"\0")
    page_size, page_count = _SQLITE_SIZE_FIELDS.unpack(header)
    return bool(path.stat().st_size < page_count * (2**16 if page_size == 1 else page_size))


def _recover_sqlite(path: Path, journal_suffixes: list[str], directory: Path) -> Path:
    """Apply the journals to a copy, since recovery writes to the database."""
    copy_path = directory / "recovered.db3"
    for suffix in ("", *journal_suffixes):
        with suppress(FileNotFoundError):  # a running recorder can delete its journal
            shutil.copyfile(f"{path}{suffix}", f"{copy_path}{suffix}")
    with closing(sqlite3.connect(copy_path)) as database:
        database.execute("PRAGMA writable_schema=ON")
        database.execute("PRAGMA journal_mode=DELETE")
    return copy_path
