"""The side of each zone's or line's boundary that each person is on, with hysteresis."""

from collections.abc import Iterable, Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from fisheye_perception.config.zones import ShapeConfig
from fisheye_perception.types import Array, ComplexPoints

FLOOR_MARGIN_METERS = 0.25  # twice the typical position error
IMAGE_MARGIN_FRACTION = 0.015  # about the same, at 3 m from the image center
# Without these, a person who sits down just past a boundary would never cross it.
SETTLING_SECONDS = 5.0
SETTLING_DEPTH_MARGINS = 0.2


class PersonPositions(NamedTuple):
    """The people's ids, and their (N,) points in each frame, by a shape's `camera`.

    None has meters on the floor, and a camera's name has fractions of its image. A point is NaN
    where it is unknown, and a camera that is down has no entry.
    """

    ids: list[int]
    points: dict[str | None, ComplexPoints]


def get_margins(shapes: Iterable[ShapeConfig]) -> Array:
    """Return the (shapes, 1) distances past a boundary, in its units, that cross it at once."""
    margins = [IMAGE_MARGIN_FRACTION if shape.image else FLOOR_MARGIN_METERS for shape in shapes]
    return np.reshape(margins, (-1, 1))


class BoundaryTable:
    """A record for each shape and person, so that all shapes are updated in one batch.

    Parameters
    ----------
    extra_fields
        The names and types of the caller's own fields.

    Attributes
    ----------
    records
        A (shapes, people) structured array. A record is all zero unless it `is_tracked`.
    """

    def __init__(self, extra_fields: Sequence[tuple[str, type]]) -> None:
        times = [("last_seen_time", float), ("last_consistent_time", float)]
        fields = [*times, *extra_fields, ("is_tracked", bool), ("is_inside", bool)]
        self.records = np.zeros((0, 0), np.dtype(fields, align=True))
        self._columns: dict[int, int] = {}  # by person id
        self._frames: list[str | None] = []
        self._frame_indices = np.zeros(0, int)  # by shape

    def apply_config(self, shapes: Iterable[ShapeConfig], previous_rows: list[int | None]) -> None:
        """Give each of `shapes` the records of its previous row, or empty ones for None."""
        records = np.zeros((len(previous_rows), len(self._columns)), self.records.dtype)
        for row, previous_row in enumerate(previous_rows):
            if previous_row is not None:
                records[row] = self.records[previous_row]
        self.records = records
        frames = [shape.camera for shape in shapes]
        self._frames = list(dict.fromkeys(frames))
        self._frame_indices = np.array([self._frames.index(frame) for frame in frames], int)

    def reset(self) -> None:
        """Discard all people."""
        self.records = self.records[:, :0]
        self._columns = {}

    def align_points(self, positions: PersonPositions) -> ComplexPoints:
        """Add columns for new people, and return each record's point; NaN for an absent person."""
        if new_ids := [item for item in positions.ids if item not in self._columns]:
            is_kept = self.records["is_tracked"].any(0)
            is_kept[[self._columns[item] for item in positions.ids if item in self._columns]] = True
            ids = [*compress(self._columns, is_kept), *new_ids]
            records = np.zeros((len(self.records), len(ids)), self.records.dtype)
            records[:, : -len(new_ids)] = self.records.compress(is_kept, 1)
            self.records = records
            self._columns = {item: column for column, item in enumerate(ids)}
        points = np.full((len(self._frames), len(self._columns)), complex(np.nan, np.nan))
        columns = [self._columns[item] for item in positions.ids]
        for row, frame in enumerate(self._frames):
            if frame in positions.points:
                points[row, columns] = positions.points[frame]
        return points[self._frame_indices]

    def update(self, timestamp: float, depths: Array) -> Array:
        """Return which records change sides. `depths` are margins, positive inside; NaN skips."""
        records = self.records
        is_tracked, is_inside = records["is_tracked"], records["is_inside"]
        is_inside |= ~is_tracked & (depths >= 0)
        overshoots = np.where(is_inside, -depths, depths)
        is_settled = timestamp - records["last_consistent_time"] >= SETTLING_SECONDS
        has_crossed = overshoots > np.where(is_settled, SETTLING_DEPTH_MARGINS, 1)
        is_inside ^= has_crossed
        is_consistent = has_crossed | (overshoots <= SETTLING_DEPTH_MARGINS)
        records["last_consistent_time"][is_consistent] = timestamp
        is_seen = ~np.isnan(depths)
        records["last_seen_time"][is_seen] = timestamp
        is_tracked |= is_seen
        return has_crossed

    def clear_records(self, mask: Array) -> None:
        """Discard the records that the (shapes, people) `mask` selects."""
        if mask.any():
            self.records[mask] = 0
