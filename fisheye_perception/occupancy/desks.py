"""Assigns people to desks, and decides which desks are occupied, free or unknown."""

from collections.abc import Collection, Mapping

import numpy as np

from fisheye_perception.config.desks import ENTRY_DELAY_SECONDS, DeskConfig, parse_hold
from fisheye_perception.config.room import RoomConfig
from fisheye_perception.fusion.camera_view import CameraView
from fisheye_perception.geometry.assignment import solve_assignment
from fisheye_perception.occupancy.coverage import find_covering_cameras
from fisheye_perception.occupancy.hysteresis import FLOOR_MARGIN_METERS
from fisheye_perception.timing import get_camera_timeout
from fisheye_perception.types import NO_ID, Array, DeskState, FusionResult

BODY_SIZE_METERS = 0.7  # the geometric mean of a seated person's sides; it scales an image
_RECORD_TYPE = np.dtype(
    [
        ("candidate_id", int),  # the person who was last assigned to the desk
        ("candidate_dwell", float),
        ("occupant_id", int),
        ("last_occupied_time", float),
        ("last_observed_time", float),
        ("gap_end_time", float),  # of the last gap in which someone could have occupied it
        ("creation_time", float),
    ]
)


class DeskCounter:
    """All desks of a room. A desk is free only if it was observed empty for its hold time."""

    def __init__(self) -> None:
        self._configs: Mapping[str, DeskConfig] = {}
        self._locations: list[tuple[str | None, complex]] = []  # camera name, and point
        self._records = np.zeros(0, _RECORD_TYPE)
        self._timestamp = -np.inf

    def apply_config(self, room: RoomConfig) -> None:
        """Apply an edit. A desk keeps its state unless it has moved. Call `apply_views` next."""
        previous_records = dict(zip(self._locations, self._records, strict=True))
        self._configs = room.desks
        self._locations = [(desk.camera, complex(*desk.points[0])) for desk in room.desks.values()]
        records = [previous_records.pop(key, self._make_record()) for key in self._locations]
        self._records = np.array(records, _RECORD_TYPE)
        self._points = np.array([point for _, point in self._locations], complex)
        self._rows_by_camera = {
            name: np.flatnonzero([camera == name for camera, _ in self._locations])
            for name in {camera for camera, _ in self._locations}
        }
        self._holds = np.array([parse_hold(d.hold or room.desk_hold) for d in room.desks.values()])
        self._radius = room.desk_radius
        self._max_gap = max(ENTRY_DELAY_SECONDS, get_camera_timeout(room.rate))
        # Indexed by `_get_states`, so that a frame creates no object for each desk.
        self._states = [[DeskState(name, s) for s in (False, True, None)] for name in room.desks]

    def apply_views(self, views: Mapping[str, CameraView]) -> None:
        """Find the desks that each camera covers."""
        is_covered = np.zeros((len(views), len(self._points)), bool)
        for name, rows in self._rows_by_camera.items():
            if views:
                points = np.c_[self._points[rows].real, self._points[rows].imag]
                is_covered[:, rows] = find_covering_cameras(points, views, name)
        self._is_covered_by = dict(zip(views, is_covered, strict=True))

    def reset(self) -> None:
        """Discard all observations."""
        self._timestamp = -np.inf
        self._records[:] = self._make_record()

    def update(
        self, timestamp: float, fusion_result: FusionResult, unreliable_cameras: Collection[str]
    ) -> tuple[DeskState, ...]:
        """Return each desk's state, which is unknown unless a live, reliable camera covers it."""
        if not self._configs:
            self._timestamp = timestamp
            return ()
        is_covered = np.zeros(len(self._records), bool)
        for name, boxes in fusion_result.boxes.items():
            if name not in unreliable_cameras:
                is_covered |= self._is_covered_by[name]
            if name in self._rows_by_camera and not all(boxes.image_size):
                is_covered[self._rows_by_camera[name]] = False
        elapsed = self._record_observation(timestamp, is_covered)
        if fusion_result.people:
            distances = self._compute_distances(fusion_result)
            distances[~is_covered] = np.nan
            ids = np.array([person.id for person in fusion_result.people])
            self._update_occupants(ids, distances, elapsed)
        return self._get_states(is_covered)

    def update_empty(
        self, timestamp: float, unreliable_cameras: Collection[str]
    ) -> tuple[DeskState, ...]:
        """Return the states while every camera is dark, and the room is known to be empty."""
        is_covered = np.zeros(len(self._records), bool)
        for name in self._is_covered_by.keys() - unreliable_cameras:
            is_covered |= self._is_covered_by[name]
        self._record_observation(timestamp, is_covered)
        return self._get_states(is_covered)

    def get_unknown_states(self) -> tuple[DeskState, ...]:
        """Return the states while no camera is live."""
        return self._get_states(np.zeros(len(self._records), bool))

    def _make_record(self) -> tuple[float, ...]:
        """Return a new desk's record. One that is added to a running room has no earlier hold."""
        return NO_ID, 0.0, NO_ID, -np.inf, self._timestamp, -np.inf, self._timestamp

    def _record_observation(self, timestamp: float, is_covered: Array) -> Array:
        """Return the seconds since each desk's previous observation, or 0 after a gap."""
        records = self._records
        self._timestamp = timestamp
        elapsed = timestamp - records["last_observed_time"]
        has_gap = elapsed > self._max_gap
        records["gap_end_time"][is_covered & has_gap] = timestamp
        records["candidate_dwell"][has_gap] = 0
        records["last_observed_time"][is_covered] = timestamp
        return np.where(has_gap, 0, elapsed)

    def _compute_distances(self, fusion_result: FusionResult) -> Array:
        """Return (desks, people) meters; NaN for a person who has no box in a desk's image."""
        people = fusion_result.people
        distances = np.full((len(self._points), len(people)), np.nan)
        columns = {person.id: column for column, person in enumerate(people)}
        for name, rows in self._rows_by_camera.items():
            points = self._points[rows, None]
            if name is None:
                distances[rows] = np.abs(points - [complex(*person.position) for person in people])
            elif boxes := fusion_result.boxes.get(name):
                boxes = boxes[np.isin(boxes.ids, list(columns))]
                x, y, width, height, _ = boxes.xywha.T
                image_width, image_height = boxes.image_size
                pixels = np.hypot(points.real * image_width - x, points.imag * image_height - y)
                box_columns = np.array([columns[item] for item in boxes.ids.tolist()], int)
                meters_per_pixel = BODY_SIZE_METERS / np.sqrt(width * height)
                distances[rows[:, None], box_columns] = pixels * meters_per_pixel
        return distances

    def _update_occupants(self, ids: Array, distances: Array, elapsed: Array) -> None:
        records = self._records
        is_candidate = records["candidate_id"][:, None] == ids
        is_occupant = records["occupant_id"][:, None] == ids
        # The margin keeps a person at one desk while their position jitters between two.
        has_margin = is_occupant | (is_candidate & (records["candidate_dwell"] > 0)[:, None])
        radii = self._radius + FLOOR_MARGIN_METERS * has_margin
        rows, columns = solve_assignment(radii - distances)

        # A dwell falls while its person is seen elsewhere, and outlasts missed detections.
        is_seen = (is_candidate & ~np.isnan(distances)).any(1)
        dwells = np.maximum(records["candidate_dwell"] - elapsed * is_seen, 0)
        increased_dwells = np.minimum(records["candidate_dwell"] + elapsed, ENTRY_DELAY_SECONDS)
        dwells[rows] = increased_dwells[rows] * is_candidate[rows, columns]
        records["candidate_dwell"] = dwells
        records["candidate_id"][rows] = ids[columns]

        is_held = self._timestamp - records["last_occupied_time"] <= self._holds
        is_seated = dwells[rows] >= ENTRY_DELAY_SECONDS
        is_seated |= is_occupant[rows, columns] & is_held[rows]
        rows, columns = rows[is_seated], columns[is_seated]
        is_released = is_occupant[:, columns].any(1)  # a person gives up their previous desk
        records["last_occupied_time"][is_released] = -np.inf
        records["occupant_id"][is_released | ~is_held] = NO_ID
        records["last_occupied_time"][rows] = self._timestamp
        records["occupant_id"][rows] = ids[columns]

    def _get_states(self, is_covered: Array) -> tuple[DeskState, ...]:
        records = self._records
        is_occupied = records["last_occupied_time"] >= self._timestamp - self._holds
        is_free = records["gap_end_time"] < self._timestamp - self._holds
        is_free &= records["creation_time"] < self._timestamp - ENTRY_DELAY_SECONDS
        indices = np.where(is_covered & (is_occupied | is_free), is_occupied, 2)
        return tuple(map(list.__getitem__, self._states, indices.tolist()))
