"""A building's rooms at one time, as its outputs present them."""

from collections.abc import Mapping
from dataclasses import dataclass

from fisheye_perception.config.building import LoadedBuilding
from fisheye_perception.occupancy.counter import (
    BuildingTotal,
    compute_building_total,
    make_initial_occupancy,
)
from fisheye_perception.types import Occupancy


@dataclass(frozen=True)
class BuildingState:
    """The occupancy of every room, by `LoadedBuilding.get_room_label`, and their total.

    `partial_rooms` have a count that lacks some of their cameras.
    """

    timestamp: float
    rooms: dict[str, Occupancy]
    total: BuildingTotal
    partial_rooms: frozenset[str]

    @property
    def is_lower_bound(self) -> bool:
        """Whether there is a count, and it lacks a room or a camera."""
        return self.total.count is not None and bool(self.total.missing_rooms or self.partial_rooms)

    @property
    def capacity(self) -> int | None:
        """The sum of the rooms' capacities, or None unless every room has one."""
        capacities = [room.capacity for room in self.rooms.values()]
        return None if None in capacities else sum(filter(None, capacities))

    @property
    def desk_count(self) -> int:
        """The number of desks in all valid rooms."""
        return sum(len(room.desks) for room in self.rooms.values())


def build_building_state(
    building: LoadedBuilding, occupancies: Mapping[str, Occupancy], timestamp: float
) -> BuildingState:
    """Return the state from `occupancies`, by room name. Any other room is missing."""
    rooms = {}
    partial_rooms = set()
    for path in building.room_paths:
        if not (room := building.rooms.get(path)):
            rooms[building.get_room_label(path)] = Occupancy(timestamp)
            continue
        rooms[room.name] = occupancies.get(room.name) or make_initial_occupancy(timestamp, room)
        if 0 < len(rooms[room.name].live_cameras) < len(room.cameras):
            partial_rooms.add(room.name)
    return BuildingState(timestamp, rooms, compute_building_total(rooms), frozenset(partial_rooms))
