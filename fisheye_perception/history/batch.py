"""Rows that are yet to be written, and the file that keeps them if the room stops first."""

import json
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from fisheye_perception.files import PRIVATE_FILE_MODE
from fisheye_perception.history.database import CountRow
from fisheye_perception.history.shapes import RoomShapes, parse_shapes

PENDING_SUFFIX = "-pending"


@dataclass
class Batch:
    """Sums to add to each table, by primary key. Their names are those of `shapes`."""

    shapes: RoomShapes
    counts: dict[tuple[int, str], CountRow] = field(default_factory=dict)
    crossings: dict[tuple[int, str], tuple[int, int]] = field(default_factory=dict)
    heatmap: dict[tuple[int, float, float], float] = field(
        default_factory=lambda: defaultdict(float)
    )


def append_batches(path: Path, batches: Iterable[Batch]) -> None:
    """Append one line of JSON per batch, or raise OSError."""
    path.touch(PRIVATE_FILE_MODE)
    with path.open("a", encoding="utf-8") as file:
        for batch in batches:
            tables = [*batch.counts.values()], [*batch.crossings.items()], [*batch.heatmap.items()]
            # The line feed is first, because a full disk may have truncated the previous line.
            file.write("\n" + json.dumps([batch.shapes, *tables], default=float))
        file.flush()
        os.fsync(file.fileno())


def parse_batches(content: bytes) -> Iterator[Batch]:
    """Yield the batches of `append_batches`, without any whose line is incomplete."""
    for line in content.splitlines():
        with suppress(ValueError, TypeError, AttributeError):
            room_shapes, counts, crossings, heatmap = json.loads(line)
            yield Batch(
                {shape_type: parse_shapes(shapes) for shape_type, shapes in room_shapes.items()},
                {tuple(row[:2]): CountRow(*row) for row in counts},
                {tuple(key): tuple(sums) for key, sums in crossings},
                {tuple(key): person_seconds for key, person_seconds in heatmap},
            )
