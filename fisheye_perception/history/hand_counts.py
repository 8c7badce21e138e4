"""Counts that a person made, each with the system's count at that moment, and the error of these.

They are in a file beside the history, which only the dashboard writes. The database has one writer,
which may be another process, and a room need not have a database at all.
"""

import os
import secrets
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from fisheye_perception.errors import InputError
from fisheye_perception.history.database import HistoryError, convert_storage_errors
from fisheye_perception.history.sidecar import get_sidecar_paths, write_sidecar
from fisheye_perception.types import Occupancy

HAND_COUNTS_SUFFIX = "-hand-counts"
MAX_HAND_COUNT = 9999
MAX_ENTRIES = 1000

_write_lock = threading.Lock()


class HandCount(BaseModel, frozen=True, defer_build=True):
    """One comparison at the Unix timestamp `time`. `system_count` is None if it was UNKNOWN."""

    id: str
    time: float = Field(ge=0, le=2**33)
    hand_count: int
    system_count: int | None
    status: Literal["OK", "DEGRADED", "UNKNOWN"]


class Accuracy(NamedTuple):
    """The error of the system's counts, in people, over the `sample_count` that were known.

    Attributes
    ----------
    bias
        The mean of the system's count minus the hand count.
    relative_error
        The sum of the absolute errors over the sum of the hand counts; None if that is 0.
    """

    sample_count: int
    mean_absolute_error: float
    bias: float
    relative_error: float | None


def compute_accuracy(entries: Sequence[HandCount]) -> Accuracy | None:
    """Return the error over the entries that have a system count, or None if there are none."""
    pairs = [(e.system_count, e.hand_count) for e in entries if e.system_count is not None]
    if not pairs:
        return None
    errors = [system_count - hand_count for system_count, hand_count in pairs]
    absolute_sum = sum(map(abs, errors))
    person_count = sum(hand_count for _, hand_count in pairs)
    relative_error = absolute_sum / person_count if person_count else None
    return Accuracy(len(pairs), absolute_sum / len(pairs), sum(errors) / len(pairs), relative_error)


def read_hand_counts(history_path: Path) -> list[HandCount]:
    """Return the entries in the order of entry. Raise HistoryError if their file is unusable."""
    path, fallback_path = get_sidecar_paths(history_path, HAND_COUNTS_SUFFIX)
    if os.access(fallback_path, os.F_OK):  # it exists only if it was written last
        path = fallback_path
    with convert_storage_errors(path), suppress(FileNotFoundError):
        try:
            return TypeAdapter(list[HandCount]).validate_json(path.read_bytes())
        except ValidationError:
            reason = f"`{path.name}` is damaged; repair it or move it away"
            raise HistoryError(path, reason) from None
    return []


def add_hand_count(
    history_path: Path, hand_count: object, occupancy: Occupancy, now: float
) -> None:
    """Store `hand_count` with the count and status of `occupancy`, or raise InputError."""
    if type(hand_count) is not int or not 0 <= hand_count <= MAX_HAND_COUNT:
        raise InputError(f"`count` must be a whole number from 0 to {MAX_HAND_COUNT}")
    entry = HandCount.model_validate(
        {
            "id": secrets.token_hex(8),
            "time": now,
            "hand_count": hand_count,
            "system_count": occupancy.count,
            "status": occupancy.status.name,
        }
    )
    with _write_lock:
        entries = read_hand_counts(history_path)
        if len(entries) >= MAX_ENTRIES:
            raise InputError(f"the room has {MAX_ENTRIES} hand counts, the limit; delete some")
        _write_hand_counts(history_path, [*entries, entry])


def delete_hand_count(history_path: Path, entry_id: str) -> None:
    """Delete the entry with that id, if it still exists. Raises HistoryError."""
    with _write_lock:
        entries = read_hand_counts(history_path)
        _write_hand_counts(history_path, [entry for entry in entries if entry.id != entry_id])


def _write_hand_counts(history_path: Path, entries: list[HandCount]) -> None:
    content = TypeAdapter(list[HandCount]).dump_json(entries)
    write_sidecar(history_path, HAND_COUNTS_SUFFIX, content)
