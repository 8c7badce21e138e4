"""The SQLite database that stores a room's history: schema, connections and queries.

Times are Unix timestamps. A range includes `start` and excludes `end`.

The database has a rollback journal, and is open for writing during one transaction at a time. It
is therefore one complete file, which users may move or replace. A write-ahead log would stay
behind, with rows that the moved file lacks and that would corrupt its replacement.
"""

import math
import operator
import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from fisheye_perception.errors import InputError
from fisheye_perception.files import PRIVATE_FILE_MODE
from fisheye_perception.history import hourly_cache

SCHEMA_VERSION = 2
APPLICATION_ID = 0x46495348  # "FISH"
ROOM_ZONE_NAME = ""  # the `zone` of rows that cover the entire room
DESKS_ZONE_NAME = "\tdesks"  # its count is the occupied desks; no zone's name can have a tab
RESERVED_ZONE_NAMES = frozenset({ROOM_ZONE_NAME, DESKS_ZONE_NAME})
HEATMAP_CELL_METERS = 0.5
MINUTE_SECONDS = 60
HOUR_SECONDS = 3600
DAY_SECONDS = 86400
LOCK_TIMEOUT_SECONDS = 2.0
JOURNAL_SUFFIXES = ("-journal", "-wal", "-shm")
COUNT_COLUMNS = """
    minute INTEGER, zone TEXT, known_seconds REAL, degraded_seconds REAL, occupied_seconds REAL,
    person_seconds REAL, peak INTEGER, stays INTEGER, stay_seconds REAL,
    PRIMARY KEY (minute, zone)"""

_IN_RANGE = "minute >= :start AND minute < :end"
# Each version only adds tables, so this script is also the migration.
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS counts ({COUNT_COLUMNS}) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS crossings (
    minute INTEGER, line TEXT, inward INTEGER, outward INTEGER,
    PRIMARY KEY (minute, line)) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS heat (
    hour INTEGER, x REAL, y REAL, person_seconds REAL, PRIMARY KEY (hour, x, y)) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS totals (
    line TEXT PRIMARY KEY, inward INTEGER, outward INTEGER) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS shapes (
    type TEXT, name TEXT, identity TEXT, PRIMARY KEY (type, name)) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS settings (key TEXT PRIMARY KEY, value) WITHOUT ROWID;
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {SCHEMA_VERSION};
COMMIT;
"""


class HistoryError(InputError):
    """The history database at `path` cannot be used. `reason` contains no path."""

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"{path}: {reason}")
        self.path = path
        self.reason = reason

    @property
    def is_transient(self) -> bool:
        """Whether access failed, as under a lock, so that the content may still be valid."""
        return isinstance(self.__cause__, sqlite3.OperationalError | OSError)


@contextmanager
def convert_storage_errors(path: Path) -> Iterator[None]:
    """Re-raise SQLite and file system errors as a HistoryError for `path`."""
    try:
        yield
    except (sqlite3.Error, OSError) as error:
        raise HistoryError(path, getattr(error, "strerror", None) or str(error)) from error


def open_for_writing(path: Path) -> sqlite3.Connection:
    """Open, create or migrate a history. Any other file raises HistoryError and is not modified."""
    with convert_storage_errors(path):
        is_new = is_uninitialized(path, LOCK_TIMEOUT_SECONDS)
        check_writable(path)  # otherwise SQLite leaves a read-only WAL index that blocks recovery
        if is_new:
            path.parent.mkdir(parents=True, exist_ok=True)
            os.close(os.open(path, os.O_CREAT, PRIVATE_FILE_MODE))  # journals inherit the mode
        connection = _connect(path, "mode=rw", LOCK_TIMEOUT_SECONDS)
        try:
            # Version 1 has a write-ahead log, which stays while another program has it open.
            with suppress(sqlite3.OperationalError):
                connection.execute("PRAGMA journal_mode=DELETE")
            connection.execute("PRAGMA secure_delete=ON")
            if connection.execute("PRAGMA user_version").fetchone() != (SCHEMA_VERSION,):
                connection.executescript(_SCHEMA)
        except sqlite3.Error:
            connection.close()
            raise
    return connection


def check_writable(path: Path) -> None:
    """Raise HistoryError unless the database and its journal files can be written or created."""
    with convert_storage_errors(path):
        directory = next(parent for parent in path.resolve().parents if parent.exists())
        if not directory.is_dir():
            raise HistoryError(directory, "is not a directory")
        for required_path in (directory, path):
            if required_path.exists() and not os.access(required_path, os.W_OK):
                raise HistoryError(required_path, "is read-only for this user")


def is_uninitialized(path: Path, timeout: float = LOCK_TIMEOUT_SECONDS) -> bool:
    """Return whether `path` is missing or empty. Raise HistoryError if it is not a history."""
    with convert_storage_errors(path):
        if not path.exists():
            return True
        if not path.is_file():
            raise HistoryError(path, "is not a regular file")
        try:
            application_id, version, table_count = _read_header(path, timeout)
        except sqlite3.OperationalError as error:
            is_busy = error.sqlite_errorcode == sqlite3.SQLITE_BUSY
            if not is_busy and _has_journal(path) and not os.access(path.resolve().parent, os.W_OK):
                reason = "has a journal to recover; copy its files to a writable directory"
                raise HistoryError(path, reason) from error
            if error.sqlite_errorcode != sqlite3.SQLITE_READONLY_ROLLBACK:
                raise
            # A killed writer's journal must be rolled back. That of a writer whose file has just
            # been replaced must not, and is gone after this wait.
            time.sleep(timeout)
            application_id, version, table_count = _read_header(path, timeout, "mode=rw")
    if not (application_id or version or table_count):
        return True
    if application_id != APPLICATION_ID:
        raise HistoryError(path, "is another program's database, not an occupancy history")
    if not 1 <= version <= SCHEMA_VERSION:
        raise HistoryError(path, f"has schema version {version}; expected 1 to {SCHEMA_VERSION}")
    return False


def _read_header(path: Path, timeout: float, options: str = "") -> tuple[int, int, int]:
    with closing(_connect(path, options or _get_read_options(path), timeout)) as connection:
        return connection.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) "
            "FROM pragma_application_id, pragma_user_version"
        ).fetchone()


def _connect(path: Path, options: str, timeout: float) -> sqlite3.Connection:
    return sqlite3.connect(f"{path.absolute().as_uri()}?{options}", uri=True, timeout=timeout)


def _get_read_options(path: Path) -> str:
    """Without `immutable`, SQLite creates two files beside an idle file in WAL mode, or fails."""
    with path.open("rb") as file:
        is_wal = file.read(20)[18:] == b"\2\2"  # the header's write and read versions
    return "mode=ro&immutable=1" if is_wal and not _has_journal(path) else "mode=ro"


def _has_journal(path: Path) -> bool:
    return any(Path(f"{path.resolve()}{suffix}").exists() for suffix in JOURNAL_SUFFIXES[:2])


class CountRow(NamedTuple):
    """The sums of one zone, or of the room, over one step. The fields are the table's columns."""

    start: int = 0
    zone: str = ROOM_ZONE_NAME
    known_seconds: float = 0.0
    degraded_seconds: float = 0.0
    occupied_seconds: float = 0.0
    person_seconds: float = 0.0
    peak: int = 0
    stays: int = 0  # completed visits
    stay_seconds: float = 0.0

    @property
    def mean(self) -> float:
        """The mean count over the known time; NaN if there is none."""
        return self.person_seconds / (self.known_seconds or math.nan)

    @property
    def occupied_fraction(self) -> float:
        """The fraction of the known time with a count above zero; NaN if there is none."""
        return self.occupied_seconds / (self.known_seconds or math.nan)

    def add_row(self, other: "CountRow") -> "CountRow":
        """Return the sums of both rows and the higher peak, with this row's `start` and `zone`."""
        sums = map(operator.add, self[2:], other[2:])
        return CountRow(self.start, self.zone, *sums)._replace(peak=max(self.peak, other.peak))


class HistoryReader:
    """Reads a history, also during writes, and creates no file. Raises HistoryError.

    `timeout` is the seconds to wait for a lock. The queries apply `zone_renames` and
    `line_renames`, which map stored names to new ones. `select_counts` is a subquery with the
    meaning of `hourly_cache.SELECT_COUNTS`, also for a file without that cache.
    """

    def __init__(self, path: Path, timeout: float = LOCK_TIMEOUT_SECONDS) -> None:
        self.path = path
        self.zone_renames: dict[str, str] = {}
        self.line_renames: dict[str, str] = {}
        self._timeout = timeout
        self._open_connection()
        has_cache = self.has_table(hourly_cache.TABLE_NAME)
        select_minutes = f"SELECT * FROM counts WHERE {_IN_RANGE}"
        self.select_counts = hourly_cache.SELECT_COUNTS if has_cache else select_minutes

    def close(self) -> None:
        """Close the database connection."""
        self._connection.close()

    def get_time_range(self, before: float = math.inf) -> tuple[int, int] | None:
        """Return the range of the counted minutes that start before that time, if there are any."""
        query = """
            SELECT (SELECT min(minute) FROM counts),
                (SELECT max(minute) FROM counts WHERE minute < :before)"""
        [(first_minute, last_minute)] = self.fetch_rows(query, before=before)
        return None if last_minute is None else (first_minute, last_minute + MINUTE_SECONDS)

    def read_names(self, start: int, end: int) -> tuple[list[str], list[str]]:
        """Return the sorted names of the zones that were counted and of the lines crossed."""
        query = f"SELECT DISTINCT zone FROM ({self.select_counts})"
        zone_names = {
            self.zone_renames.get(name, name)
            for (name,) in self.fetch_rows(query, start=start, end=end, step=end - start)
        }
        return sorted(zone_names - RESERVED_ZONE_NAMES), sorted(self.read_crossings(start, end))

    def has_zone(self, name: str, start: int, end: int) -> bool:
        """Return whether the range has a row whose stored `zone` is `name`."""
        query = f"SELECT 1 FROM ({self.select_counts}) WHERE +zone = :name LIMIT 1"
        return bool(self.fetch_rows(query, name=name, start=start, end=end, step=end - start))

    def read_counts(
        self, start: int, end: int, step: int, *, includes_zones: bool = True
    ) -> list[CountRow]:
        """Return rows in time order, with the room's row before those of its zones.

        `step` is a multiple of 60 seconds, aligned to `start`. A step without data has no row.
        """
        grouping = "zone" if step >= end - start else "step_start, zone"  # sorting dominates
        # Without the plus, SQLite builds a temporary index of the whole table.
        condition = "" if includes_zones else f"WHERE +zone = '{ROOM_ZONE_NAME}'"
        query = f"""
            SELECT minute - (minute - :start) % :step AS step_start, zone,
                {hourly_cache.SUM_COLUMNS}
            FROM ({self.select_counts}) {condition} GROUP BY {grouping} ORDER BY {grouping}"""
        return [
            CountRow(step_start, self.zone_renames.get(zone, zone), *sums)
            for step_start, zone, *sums in self.fetch_rows(query, start=start, end=end, step=step)
        ]

    def read_crossings(self, start: int, end: int) -> dict[str, tuple[int, int]]:
        """Return the numbers of inward and of outward crossings, by the name of a crossed line."""
        query = f"""
            SELECT line, sum(inward), sum(outward) FROM crossings WHERE {_IN_RANGE} GROUP BY line"""
        rows = self.fetch_rows(query, start=start, end=end)
        return {self.line_renames.get(row[0], row[0]): row[1:] for row in rows}

    def read_heatmap(self, start: int, end: int) -> list[tuple[float, float, float]]:
        """Return each cell's minimum x and y in meters, and person seconds in overlapping hours."""
        query = """
            SELECT x, y, sum(person_seconds) FROM heat WHERE hour > :after AND hour < :end
            GROUP BY x, y"""
        return self.fetch_rows(query, after=start - HOUR_SECONDS, end=end)

    def read_setting(self, key: str) -> Any:  # noqa: ANN401
        """Return a value of the `settings` table, or None."""
        query = "SELECT value FROM settings WHERE key = :key"
        rows = self.fetch_rows(query, key=key) if self.has_table("settings") else []
        return rows[0][0] if rows else None

    def has_table(self, name: str) -> bool:
        """Return whether the table exists. Version 1 lacks `shapes` and `settings`."""
        return bool(self.fetch_rows("SELECT 1 FROM sqlite_master WHERE name = :name", name=name))

    def fetch_rows(self, query: str, **parameters: float | str) -> list[Any]:
        """Return the rows of an SQL query with named parameters."""
        with convert_storage_errors(self.path):
            # A file is no longer immutable once a writer has started.
            if self._options != "mode=ro" and self._options != _get_read_options(self.path):
                self._connection.close()
                self._open_connection()
            return self._connection.execute(query, parameters).fetchall()

    def _open_connection(self) -> None:
        if is_uninitialized(self.path, self._timeout):
            raise HistoryError(self.path, "no history yet; it is written while the room is running")
        with convert_storage_errors(self.path):
            self._options = _get_read_options(self.path)
            self._connection = _connect(self.path, self._options, self._timeout)
