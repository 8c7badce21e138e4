"""Counts the people who pass between each line's ends, and not those who walk around it."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from fisheye_perception.config.zones import LineConfig, match_shapes
from fisheye_perception.fusion.fusion import TRACK_TIMEOUT_SECONDS
from fisheye_perception.occupancy.hysteresis import BoundaryTable, PersonPositions, get_margins
from fisheye_perception.types import Array, ComplexPoints, LineTotals

EXIT_TIMEOUT_SECONDS = 2.0

_CROSSING_FIELDS = [
    ("point", complex),  # margins along the line, plus i times margins to its left
    ("was_between_ends", bool),  # at the last intersection with the line
    ("was_outside_margin", bool),  # since the last crossing
]


class LineCounter:
    """All lines of a room. `totals` has the order of their configs."""

    def __init__(self) -> None:
        self.totals: list[LineTotals] = []
        self._configs: Mapping[str, LineConfig] = {}
        self._table = BoundaryTable(_CROSSING_FIELDS)

    def apply_config(self, configs: Mapping[str, LineConfig]) -> None:
        """Apply an edit, and keep the totals of the lines that remain. A move is not a crossing."""
        previous_totals = {totals.name: totals for totals in self.totals}
        previous_names = match_shapes(self._configs, configs)
        previous_rows: list[int | None] = []
        self.totals = []
        for name, config in configs.items():
            previous_name = previous_names.get(name)
            if previous_name is None:
                self.totals.append(LineTotals(name))
                previous_rows.append(None)
                continue
            self.totals.append(replace(previous_totals[previous_name], name=name))
            previous = self._configs[previous_name]
            has_moved = (config.points, config.camera) != (previous.points, previous.camera)
            previous_rows.append(None if has_moved else list(self._configs).index(previous_name))
        self._table.apply_config(configs.values(), previous_rows)
        self._configs = configs
        points = np.reshape([config.points for config in configs.values()], (-1, 2, 2)) @ [1, 1j]
        self._starts, directions = points[:, :1], points[:, 1:] - points[:, :1]
        self._lengths = np.abs(directions) / get_margins(configs.values())
        self._rotations = self._lengths / directions
        # An image's y axis points down, which would swap left and right.
        self._left_signs = np.reshape([-1 if c.image else 1 for c in configs.values()], (-1, 1))

    def reset(self) -> None:
        """Discard all people, and keep the totals."""
        self._table.reset()

    def update(self, timestamp: float, positions: PersonPositions) -> None:
        """Add the new crossings to `totals`."""
        if not self.totals:
            return
        points = (self._table.align_points(positions) - self._starts) * self._rotations
        points.imag *= self._left_signs
        self._record_intersections(points)
        has_crossed = self._table.update(timestamp, points.imag)
        records = self._table.records
        records["was_outside_margin"] &= ~has_crossed
        records["was_outside_margin"] |= np.abs(points.imag) > 1
        absent_seconds = (timestamp - records["last_seen_time"]) * records["is_tracked"]
        if (is_absent := absent_seconds >= EXIT_TIMEOUT_SECONDS).any():
            has_crossed |= self._complete_crossings(is_absent)
        for row, column in zip(*(has_crossed & records["was_between_ends"]).nonzero(), strict=True):
            self._add_crossing(row, bool(records["is_inside"][row, column]))
        self._table.clear_records(absent_seconds > TRACK_TIMEOUT_SECONDS)

    def _record_intersections(self, points: ComplexPoints) -> None:
        records = self._table.records
        is_seen = ~np.isnan(points.imag)
        has_changed_side = (records["point"].imag >= 0) != (points.imag >= 0)
        rows, columns = (is_seen & records["is_tracked"] & has_changed_side).nonzero()
        if len(rows):
            previous, current = records["point"][rows, columns], points[rows, columns]
            fractions = previous.imag / (previous.imag - current.imag)
            distances = (previous + (current - previous) * fractions).real
            is_between = (distances >= 0) & (distances <= self._lengths[rows, 0])
            records["was_between_ends"][rows, columns] = is_between
        np.copyto(records["point"], points, where=is_seen)

    def _complete_crossings(self, is_absent: Array) -> Array:
        """At a door, people leave the image before they are a margin past the line."""
        records = self._table.records
        is_past = records["is_inside"] != (records["point"].imag >= 0)
        has_crossed = is_absent & is_past & records["was_outside_margin"]
        records["is_inside"] ^= has_crossed
        records["was_outside_margin"] &= ~has_crossed
        return has_crossed

    def _add_crossing(self, row: int, is_inward: bool) -> None:
        totals = self.totals[row]
        total_in = totals.total_in + is_inward
        total_out = totals.total_out + (not is_inward)
        self.totals[row] = LineTotals(totals.name, total_in, total_out)
