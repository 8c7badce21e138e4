"""Writes batches of rows to a room's history. Every call may wait for the disk."""

import errno
import hashlib
import json
import os
import shutil
import sqlite3
import time
from contextlib import closing, suppress
from pathlib import Path

from fisheye_perception.config.outputs import HistoryConfig
from fisheye_perception.config.room import RoomConfig
from fisheye_perception.files import (
    PRIVATE_FILE_MODE,
    read_file_version,
    restrict_to_owner,
    write_atomically,
)
from fisheye_perception.history import database, hourly_cache
from fisheye_perception.history.batch import PENDING_SUFFIX, Batch, append_batches, parse_batches
from fisheye_perception.history.database import HOUR_SECONDS, JOURNAL_SUFFIXES
from fisheye_perception.history.discovery import OWNER_SETTING, describe_owner, find_history
from fisheye_perception.history.hand_counts import HAND_COUNTS_SUFFIX
from fisheye_perception.history.retention import RETENTION_SETTING, RetentionPolicy
from fisheye_perception.history.shapes import RoomShapes, write_shapes
from fisheye_perception.history.totals import (
    TOTALS_SETTING,
    TOTALS_SUFFIX,
    TotalsSnapshot,
    read_totals,
)
from fisheye_perception.state_directory import register_file

COPY_POLL_SECONDS = 0.5
PENDING_SETTING = "pending_digest"  # of the last file of pending rows that was added

_UPSERT_COUNTS = """
    INSERT INTO counts VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET
    known_seconds = known_seconds + excluded.known_seconds,
    degraded_seconds = degraded_seconds + excluded.degraded_seconds,
    occupied_seconds = occupied_seconds + excluded.occupied_seconds,
    person_seconds = person_seconds + excluded.person_seconds,
    peak = max(peak, excluded.peak),
    stays = stays + excluded.stays,
    stay_seconds = stay_seconds + excluded.stay_seconds"""
_UPSERT_HEATMAP = """
    INSERT INTO heat VALUES (?, ?, ?, ?) ON CONFLICT DO UPDATE SET
    person_seconds = person_seconds + excluded.person_seconds"""
_UPSERT_CROSSINGS = """
    INSERT INTO crossings VALUES (?, ?, ?, ?) ON CONFLICT DO UPDATE SET
    inward = inward + excluded.inward, outward = outward + excluded.outward"""
_SET_SETTING = "INSERT OR REPLACE INTO settings VALUES (?, ?)"
_SELECT_SETTING = "SELECT 1 FROM settings WHERE key = ? AND value = ?"
_SIDECAR_SUFFIXES = (TOTALS_SUFFIX, PENDING_SUFFIX, HAND_COUNTS_SUFFIX)
_TIME_COLUMNS = {"counts": "minute", "crossings": "minute", "heat": "hour"}


class DatabaseWriter:
    """Writes to whichever history is at the configured path. Methods raise HistoryError."""

    def __init__(self, room: RoomConfig, config: HistoryConfig) -> None:
        self._room = room
        self._config = config
        self._path = Path(config.path)
        self._pending_path = Path(f"{config.path}{PENDING_SUFFIX}")
        self._is_located = False
        self._file_version: tuple[int, ...] | None = None  # after the previous write
        self._retention: RetentionPolicy | None = None  # None for a file that is yet to be written
        self._shapes: RoomShapes | None = None
        self._totals: TotalsSnapshot | None = None
        self._cache_end_hour: int | None = None  # None while earlier hours may be missing

    def load_totals(self) -> TotalsSnapshot:
        """Return the line totals of earlier runs."""
        self._locate_history()
        return read_totals(self._path)

    def write(self, batches: list[Batch], totals: TotalsSnapshot | None, now: float) -> float:
        """Add rows and delete expired ones, in one transaction. Return the retention in days."""
        self._locate_history()
        if self._wait_for_external_change():
            self._retention = None
        try:
            with (
                database.convert_storage_errors(self._path),
                closing(database.open_for_writing(self._path)) as connection,
                connection,
            ):
                connection.execute("BEGIN IMMEDIATE")
                retention = self._retention or self._prepare_file(connection, now)
                shapes = self._shapes
                for batch in (*self._read_pending_batches(connection), *batches):
                    if batch.shapes != shapes:
                        write_shapes(connection, shapes := batch.shapes)
                    _write_batch(connection, batch)
                if totals and totals != self._totals:
                    _write_totals(connection, totals)
                expiry_time = retention.update(now)
                for table, column in _TIME_COLUMNS.items():
                    connection.execute(f"DELETE FROM {table} WHERE {column} < ?", [expiry_time])
                hour = int(now // HOUR_SECONDS * HOUR_SECONDS)
                if hour != self._cache_end_hour and not hourly_cache.fill_cache(connection, hour):
                    self._cache_end_hour = hour
        finally:
            self._file_version = read_file_version(self._path)
        self._retention, self._shapes, self._totals = retention, shapes, totals
        with suppress(OSError):
            self._pending_path.unlink()
        return retention.days

    def save_pending_batches(self, batches: list[Batch]) -> None:
        """Keep rows that the database has not accepted for the next run, if there is space."""
        with suppress(OSError):
            append_batches(self._pending_path, batches)

    def _read_pending_batches(self, connection: sqlite3.Connection) -> list[Batch]:
        """Return an earlier run's rows once, even if their file outlasts the transaction."""
        if not self._pending_path.exists():
            return []
        content = self._pending_path.read_bytes()
        setting = [PENDING_SETTING, hashlib.sha256(content).hexdigest()]
        if connection.execute(_SELECT_SETTING, setting).fetchone():
            return []
        connection.execute(_SET_SETTING, setting)
        return list(parse_batches(content))

    def _locate_history(self) -> None:
        """Move the history of a renamed or moved room file to the new default path."""
        if self._is_located:
            return
        with database.convert_storage_errors(self._path):
            if (old_path := find_history(self._path, self._room)) != self._path:
                database.check_writable(self._path)
                database.open_for_writing(old_path).close()  # which merges any journal
                for suffix in (*_SIDECAR_SUFFIXES, *JOURNAL_SUFFIXES, ""):
                    with suppress(FileNotFoundError):
                        _move_file(Path(f"{old_path}{suffix}"), Path(f"{self._path}{suffix}"))
        self._is_located = True

    def _prepare_file(self, connection: sqlite3.Connection, now: float) -> RetentionPolicy:
        for suffix in ("", *JOURNAL_SUFFIXES):
            restrict_to_owner(Path(f"{self._path.resolve()}{suffix}"))
        self._shapes = self._totals = self._cache_end_hour = None
        hourly_cache.create_cache(connection, database.COUNT_COLUMNS)
        retention = RetentionPolicy(connection, self._config, now)
        connection.execute(_SET_SETTING, [RETENTION_SETTING, retention.days])
        if owner := describe_owner(self._path, self._room):
            connection.execute(_SET_SETTING, [OWNER_SETTING, owner])
            register_file(self._path)
        return retention

    def _wait_for_external_change(self) -> bool:
        """Return whether another program changed the file, once it has stopped, as `cp` does."""
        version = self._file_version
        while version is not None and version != (version := read_file_version(self._path)):
            time.sleep(COPY_POLL_SECONDS)
        return version != self._file_version


def _move_file(source: Path, target: Path) -> None:
    """Unlike `shutil.move`, this leaves no partial `target` if it is interrupted."""
    try:
        source.rename(target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        with write_atomically(target, PRIVATE_FILE_MODE) as temporary_path:
            shutil.copyfile(source, temporary_path)
            with temporary_path.open("rb") as file:
                os.fsync(file.fileno())
        source.unlink()


def _write_batch(connection: sqlite3.Connection, batch: Batch) -> None:
    connection.executemany(_UPSERT_COUNTS, batch.counts.values())
    connection.executemany(_UPSERT_CROSSINGS, [key + row for key, row in batch.crossings.items()])
    connection.executemany(_UPSERT_HEATMAP, [(*key, row) for key, row in batch.heatmap.items()])


def _write_totals(connection: sqlite3.Connection, totals: TotalsSnapshot) -> None:
    connection.execute(_SET_SETTING, [TOTALS_SETTING, json.dumps(totals)])
    connection.execute("DELETE FROM totals")
    rows = [(name, *counts) for name, counts in totals.counts.items()]
    connection.executemany("INSERT INTO totals VALUES (?, ?, ?)", rows)
