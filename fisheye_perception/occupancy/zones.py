"""Counts the people in each zone, with their dwell times, and raises capacity alerts."""

from collections.abc import Mapping, Sequence
from statistics import fmean

import numpy as np
import shapely

from fisheye_perception.config.zones import ZoneConfig, match_shapes
from fisheye_perception.fusion.fusion import TRACK_TIMEOUT_SECONDS
from fisheye_perception.occupancy.hysteresis import BoundaryTable, PersonPositions, get_margins
from fisheye_perception.types import Array, ComplexPoints, ZoneState

ALERT_RAISE_SECONDS = 2.0
ALERT_CLEAR_SECONDS = 5.0


class CapacityAlert:
    """Debounced, so that one false or missed detection neither raises nor clears it."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Clear the alert."""
        self._is_raised = False
        self._mismatch_start_time: float | None = None

    def update(self, timestamp: float, count: int, capacity: int | None) -> bool:
        """Return whether the alert is raised."""
        delay = ALERT_CLEAR_SECONDS if self._is_raised else ALERT_RAISE_SECONDS
        if capacity is None:
            self.reset()
        elif (count > capacity) == self._is_raised:
            self._mismatch_start_time = None
        elif self._mismatch_start_time is None or timestamp < self._mismatch_start_time:
            self._mismatch_start_time = timestamp
        elif timestamp - self._mismatch_start_time >= delay:
            self._is_raised = not self._is_raised
            self._mismatch_start_time = None
        return self._is_raised


class ZoneCounter:
    """All zones of a room. A dwell outlasts missed detections for as long as a person's id can."""

    def __init__(self) -> None:
        self._configs: Mapping[str, ZoneConfig] = {}
        self._alerts: list[CapacityAlert] = []
        self._table = BoundaryTable([("entry_time", float)])

    def apply_config(self, configs: Mapping[str, ZoneConfig]) -> None:
        """Apply an edit. People who remain inside a zone keep their dwell."""
        rows = {name: row for row, name in enumerate(self._configs)}
        matches = match_shapes(self._configs, configs)
        previous_rows = [rows[matches[name]] if name in matches else None for name in configs]
        self._table.apply_config(configs.values(), previous_rows)
        self._alerts = [CapacityAlert() if i is None else self._alerts[i] for i in previous_rows]
        self._configs = configs
        self._polygons = np.array([shapely.Polygon(c.points) for c in configs.values()], object)
        shapely.prepare(self._polygons)
        self._outlines = shapely.get_exterior_ring(self._polygons)
        self._margins = get_margins(configs.values())
        self._bounds = (shapely.bounds(self._polygons) + self._margins * [-1, -1, 1, 1]).T[
            ..., None
        ]

    def reset(self) -> None:
        """Discard all people, and clear the alerts."""
        self._table.reset()
        for alert in self._alerts:
            alert.reset()

    def update(
        self, timestamp: float, positions: PersonPositions, is_covered: Sequence[bool]
    ) -> tuple[ZoneState, ...]:
        """Return each zone's state, which is unknown unless it `is_covered` by live cameras."""
        if not any(is_covered):
            return self.update_unknown()
        is_active = np.array(is_covered)[:, None]
        points = self._table.align_points(positions)
        records = self._table.records
        is_inside, entry_times = records["is_inside"], records["entry_time"]
        previous_dwells = records["last_seen_time"] - entry_times
        is_expired = timestamp - records["last_seen_time"] > TRACK_TIMEOUT_SECONDS
        is_expired &= is_active & records["is_tracked"]
        has_left = is_expired & is_inside
        self._table.clear_records(is_expired)
        depths = np.where(is_active, self._compute_depths(points), np.nan)
        was_outside = ~is_inside
        has_left |= self._table.update(timestamp, depths) & ~is_inside
        entry_times[is_inside & was_outside] = timestamp
        dwells = _split_rows(timestamp - entry_times, is_inside & ~np.isnan(depths))
        completed_dwells = _split_rows(previous_dwells, has_left)
        return tuple(
            self._update_state(timestamp, row, name, dwells[row], completed_dwells[row])
            if is_covered[row]
            else self._update_unknown_state(row, name)
            for row, name in enumerate(self._configs)
        )

    def update_unknown(self) -> tuple[ZoneState, ...]:
        """Clear the alerts, and return the states while no live camera covers any zone."""
        return tuple(self._update_unknown_state(*item) for item in enumerate(self._configs))

    def _update_state(
        self, timestamp: float, row: int, name: str, dwells: list[float], completed: list[float]
    ) -> ZoneState:
        capacity = self._configs[name].capacity
        return ZoneState(
            name,
            len(dwells),
            capacity,
            self._alerts[row].update(timestamp, len(dwells), capacity),
            fmean(dwells) if dwells else 0.0,
            max(dwells, default=0.0),
            tuple(completed),
        )

    def _update_unknown_state(self, row: int, name: str) -> ZoneState:
        self._alerts[row].reset()
        return ZoneState(name, capacity=self._configs[name].capacity)

    def _compute_depths(self, points: ComplexPoints) -> Array:
        """Return the margins inside each zone; -inf outside its padded bounding box."""
        x, y = points.real, points.imag
        min_x, min_y, max_x, max_y = self._bounds
        depths = np.where(np.isnan(x), np.nan, -np.inf)
        rows, columns = ((x >= min_x) & (x <= max_x) & (y >= min_y) & (y <= max_y)).nonzero()
        x, y = x[rows, columns], y[rows, columns]
        distances = shapely.distance(self._outlines[rows], shapely.points(x, y))
        is_inside = shapely.contains_xy(self._polygons[rows], x, y)
        depths[rows, columns] = np.where(is_inside, distances, -distances)
        return depths / self._margins


def _split_rows(values: Array, mask: Array) -> list[list[float]]:
    """Return, for each row of `values`, the entries that `mask` selects."""
    rows: list[list[float]] = [[] for _ in range(len(values))]
    for row, value in zip(mask.nonzero()[0].tolist(), values[mask].tolist(), strict=True):
        rows[row].append(value)
    return rows
