"""Counts a room, its zones, lines and desks from the fused people, and sums a building's rooms."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from fisheye_perception.config.room import RoomConfig
from fisheye_perception.fusion.camera_view import (
    MAX_RELATIVE_RADIUS,
    NOMINAL_IMAGE_SIZE,
    CameraView,
)
from fisheye_perception.geometry.image_circle import Circle
from fisheye_perception.occupancy.coverage import ShapeCoverage
from fisheye_perception.occupancy.desks import DeskCounter
from fisheye_perception.occupancy.hysteresis import PersonPositions
from fisheye_perception.occupancy.lines import LineCounter
from fisheye_perception.occupancy.zones import CapacityAlert, ZoneCounter
from fisheye_perception.types import (
    DeskState,
    FusionResult,
    ImageSize,
    LineTotals,
    Occupancy,
    Status,
    ZoneState,
    count_free_desks,
)


def make_initial_occupancy(timestamp: float, room: RoomConfig) -> Occupancy:
    """Return an UNKNOWN occupancy with the room file's zones, desks and capacities."""
    zones = tuple(ZoneState(name, capacity=zone.capacity) for name, zone in room.zones.items())
    desks = tuple(map(DeskState, room.desks))
    return Occupancy(timestamp, zones=zones, capacity=room.capacity, desks=desks)


class OccupancyCounter:
    """Keeps the state of a room's alert, zones, lines and desks. Line totals start at zero."""

    def __init__(self, room: RoomConfig) -> None:
        self._camera_count = len(room.cameras)
        self._alert = CapacityAlert()
        self._timestamp = -np.inf
        # Of a camera without a lens. The circle spans the longer side, unless a box disproves it.
        self._image_geometries: dict[str, tuple[ImageSize, Circle | None]] = dict.fromkeys(
            room.cameras, (NOMINAL_IMAGE_SIZE, Circle.from_image_size(NOMINAL_IMAGE_SIZE))
        )
        self._zones = ZoneCounter()
        self._lines = LineCounter()
        self._desks = DeskCounter()
        self.apply_config(room)

    def apply_config(self, room: RoomConfig) -> None:
        """Apply the room's capacity and shapes. Edited shapes keep their figures."""
        self._capacity = room.capacity
        self._zone_configs = list(room.zones.values())
        self._shape_cameras = {shape.camera for shape in room.shapes if shape.camera}
        self._zones.apply_config(room.zones)
        self._lines.apply_config(room.lines)
        self._desks.apply_config(room)
        self.apply_cameras(room)

    def apply_cameras(self, room: RoomConfig) -> None:
        """Apply the cameras' views. A camera that awaits its calibration has none."""
        excluded = room.uncalibrated_cameras
        self._cameras = {name: item for name, item in room.cameras.items() if name not in excluded}
        self._update_coverages()

    def reset(self) -> None:
        """Discard all people, and set the line totals to zero."""
        self._reset_people()
        self._lines.totals = [LineTotals(totals.name) for totals in self._lines.totals]

    def update(
        self,
        timestamp: float,
        fusion_result: FusionResult,
        unreliable_cameras: Collection[str] = (),
    ) -> Occupancy:
        """Return the occupancy. It is DEGRADED if `fusion_result` lacks a camera.

        `unreliable_cameras`, such as obscured or displaced ones, cover no desk.
        """
        if timestamp < self._timestamp:
            self._reset_people()
        self._timestamp = timestamp
        self._update_image_geometry(fusion_result)
        positions = self._get_positions(fusion_result)
        zones = self._zones.update(timestamp, positions, self._find_covered_zones(fusion_result))
        self._lines.update(timestamp, positions)
        count = len(fusion_result.people)
        return Occupancy(
            timestamp,
            Status.OK if len(fusion_result.boxes) == self._camera_count else Status.DEGRADED,
            count,
            tuple(fusion_result.boxes),
            zones,
            tuple(self._lines.totals),
            self._capacity,
            self._alert.update(timestamp, count, self._capacity),
            desks=self._desks.update(timestamp, fusion_result, unreliable_cameras),
        )

    def update_unknown(self, timestamp: float) -> Occupancy:
        """Clear the alerts, and return the occupancy while no camera is live."""
        self._alert.reset()
        zones = self._zones.update_unknown()
        lines = tuple(self._lines.totals)
        desks = self._desks.get_unknown_states()
        return Occupancy(timestamp, zones=zones, lines=lines, capacity=self._capacity, desks=desks)

    def update_empty_desks(
        self, timestamp: float, unreliable_cameras: Collection[str]
    ) -> tuple[DeskState, ...]:
        """Return the desks while every camera is dark, and the room is known to be empty."""
        return self._desks.update_empty(timestamp, unreliable_cameras)

    def _update_image_geometry(self, fusion_result: FusionResult) -> None:
        for name, boxes in fusion_result.boxes.items():
            if self._cameras[name].lens_config or not all(boxes.image_size):
                continue
            image_size, circle = self._image_geometries[name]
            if boxes.image_size != image_size:
                circle = Circle.from_image_size(boxes.image_size)
                self._image_geometries[name] = boxes.image_size, circle
                self._update_coverages()
            centers = boxes.xywha[:, :2]
            if circle and (circle.get_relative_radii(centers) >= MAX_RELATIVE_RADIUS).any():
                self._image_geometries[name] = boxes.image_size, None
                self._update_coverages()

    def _update_coverages(self) -> None:
        views = {}
        for name, camera in self._cameras.items():
            image_size, circle = self._image_geometries[name]
            # Another detector's camera need not be a fisheye.
            views[name] = CameraView(camera, image_size, None if camera.detections else circle)
        self._coverages = [ShapeCoverage(config, views) for config in self._zone_configs if views]
        self._desks.apply_views(views)
        self._live_cameras: dict[str, bool] | None = None

    def _find_covered_zones(self, fusion_result: FusionResult) -> list[bool]:
        """Return which zones can be counted. That changes only with the live cameras."""
        has_size = {name: all(boxes.image_size) for name, boxes in fusion_result.boxes.items()}
        if has_size != self._live_cameras:
            self._live_cameras = has_size
            self._is_covered = [
                coverage.is_covered_by(has_size) and (not config.camera or has_size[config.camera])
                for config, coverage in zip(self._zone_configs, self._coverages, strict=True)
            ]
        return self._is_covered

    def _get_positions(self, fusion_result: FusionResult) -> PersonPositions:
        people = fusion_result.people
        ids = [person.id for person in people]
        floor_points = np.reshape([person.position for person in people], (-1, 2)) @ [1, 1j]
        positions = PersonPositions(ids, {None: floor_points})
        counted_boxes = fusion_result.get_counted_boxes() if self._shape_cameras else {}
        for name, boxes in counted_boxes.items():
            if name in self._shape_cameras and all(boxes.image_size):
                columns = {person_id: column for column, person_id in enumerate(ids)}
                positions.points[name] = points = np.full(len(ids), complex(np.nan, np.nan))
                centers = boxes.xywha[:, :2] / boxes.image_size @ [1, 1j]
                points[[columns[person_id] for person_id in boxes.ids.tolist()]] = centers
        return positions

    def _reset_people(self) -> None:
        self._alert.reset()
        self._zones.reset()
        self._lines.reset()
        self._desks.reset()


@dataclass(frozen=True)
class BuildingTotal:
    """A building's count, and the rooms that it rests on. A count is None if it is unknown."""

    status: Status
    count: int | None
    room_counts: dict[str, int | None]
    missing_rooms: list[str]
    degraded_rooms: list[str]
    free_desk_count: int | None = None


def compute_building_total(rooms: dict[str, Occupancy]) -> BuildingTotal:
    """Return the total. A room without a count is listed as missing, never as empty."""
    room_counts = {name: room.count for name, room in rooms.items()}
    known_counts = [count for count in room_counts.values() if count is not None]
    missing_rooms = [name for name, count in room_counts.items() if count is None]
    degraded_rooms = [name for name, room in rooms.items() if room.status == Status.DEGRADED]
    if not known_counts:
        return BuildingTotal(Status.UNKNOWN, None, room_counts, missing_rooms, [])
    status = Status.DEGRADED if missing_rooms or degraded_rooms else Status.OK
    free_desk_count = count_free_desks(desk for room in rooms.values() for desk in room.desks)
    return BuildingTotal(
        status, sum(known_counts), room_counts, missing_rooms, degraded_rooms, free_desk_count
    )
