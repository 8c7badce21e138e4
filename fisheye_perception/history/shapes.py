"""Keeps the rows of a zone or line under its current name, across renames and deletions."""

import json
import sqlite3
from collections.abc import Callable, Mapping, Sequence
from itertools import chain, count
from typing import Any

from fisheye_perception.config.room import RoomConfig
from fisheye_perception.config.zones import ShapeIdentity, get_identities, match_identities
from fisheye_perception.history import hourly_cache
from fisheye_perception.history.database import RESERVED_ZONE_NAMES, HistoryReader

type Shapes = dict[str, ShapeIdentity]  # by the name that their rows have
type RoomShapes = dict[str, Shapes]  # by type, which is also the name of the table's column

_TABLES = {"zone": "counts", "line": "crossings"}


def get_room_shapes(room: RoomConfig) -> RoomShapes:
    """Return the identities of the room's zones and lines."""
    return {"zone": get_identities(room.zones), "line": get_identities(room.lines)}


def parse_shapes(fields_by_name: Mapping[str, Sequence[Any]]) -> Shapes:
    """Return the identities that JSON has converted to lists."""
    identities = {name: ShapeIdentity(*fields) for name, fields in fields_by_name.items()}
    return {
        name: identity._replace(points=tuple((x, y) for x, y in identity.points))
        for name, identity in identities.items()
    }


def reconcile_shapes(stored: Shapes, current: Shapes) -> tuple[Shapes, dict[str, str]]:
    """Return the `current` and the deleted shapes, and the new name of every `stored` one.

    A deleted shape gets a name such as `door (deleted)`, so that no new shape inherits its rows.
    """
    shapes = dict(current)
    renames = {old: new for new, old in match_identities(stored, current).items()}
    for old_name in sorted(stored.keys() - renames.keys()):
        identity = stored[old_name]
        new_name = old_name
        if not identity.is_deleted or old_name in shapes:
            suffixes = chain([""], (f" {number}" for number in count(2)))
            names = (f"{identity.name} (deleted{suffix})" for suffix in suffixes)
            new_name = next(name for name in names if name not in shapes and name not in stored)
        renames[old_name] = new_name
        shapes[new_name] = identity._replace(is_deleted=True)
    return shapes, renames


def write_shapes(connection: sqlite3.Connection, room_shapes: RoomShapes) -> None:
    """Rename the rows of the shapes that were renamed or deleted, and store the identities."""

    def fetch_rows(query: str, **parameters: int) -> list[Any]:
        return connection.execute(query, parameters).fetchall()

    for shape_type in _TABLES:
        stored = _read_shapes(fetch_rows, shape_type, hourly_cache.SELECT_COUNTS)
        shapes, renames = reconcile_shapes(stored, room_shapes[shape_type])
        changes = [(old, new) for old, new in renames.items() if old != new]
        # No name has a line feed, so these intermediate names let two shapes swap names.
        _rename_rows(connection, shape_type, {old: f"\n{new}" for old, new in changes})
        _rename_rows(connection, shape_type, {f"\n{new}": new for _, new in changes})
        connection.execute("DELETE FROM shapes WHERE type = ?", [shape_type])
        rows = [(shape_type, name, json.dumps(identity)) for name, identity in shapes.items()]
        connection.executemany("INSERT INTO shapes VALUES (?, ?, ?)", rows)


def _rename_rows(connection: sqlite3.Connection, shape_type: str, renames: dict[str, str]) -> None:
    """Use one statement for all names, because each statement scans the whole table."""
    if renames:
        statement = f"""
            UPDATE {_TABLES[shape_type]}
            SET {shape_type} = CASE {shape_type} {"WHEN ? THEN ? " * len(renames)} END
            WHERE {shape_type} IN ({", ".join("?" * len(renames))})"""
        connection.execute(statement, [*chain.from_iterable(renames.items()), *renames])


def apply_current_names(reader: HistoryReader, room: RoomConfig) -> None:
    """Make `reader` follow the edits of the room file since the history was last written."""
    has_identities = reader.has_table("shapes")
    renames = {
        shape_type: reconcile_shapes(
            _read_shapes(reader.fetch_rows, shape_type, reader.select_counts, has_identities),
            current,
        )[1]
        for shape_type, current in get_room_shapes(room).items()
    }
    reader.zone_renames = renames["zone"]
    reader.line_renames = renames["line"]


def _read_shapes(
    fetch_rows: Callable[..., list[Any]],
    shape_type: str,
    select_counts: str,
    has_identities: bool = True,
) -> Shapes:
    """Return the shapes that have rows. Of one from version 1, only the name is known."""
    query = f"SELECT name, identity FROM shapes WHERE type = '{shape_type}'"
    identities: Mapping[str, str] = dict(fetch_rows(query)) if has_identities else {}
    source = f"({select_counts})" if shape_type == "zone" else _TABLES[shape_type]
    query = f"SELECT DISTINCT {shape_type} FROM {source}"
    names = [name for (name,) in fetch_rows(query, **hourly_cache.WHOLE_RANGE)]
    return parse_shapes(
        {
            name: json.loads(identities[name]) if name in identities else [name]
            for name in names
            if name not in RESERVED_ZONE_NAMES
        }
    )
