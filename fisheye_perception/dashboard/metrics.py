"""A room's occupancy for other programs: the JSON of /api/occupancy, and Prometheus metrics."""

from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any

from prometheus_client import Metric, generate_latest

from fisheye_perception.config.room import RoomConfig
from fisheye_perception.types import Occupancy, Status, ZoneState

_METRIC_DESCRIPTIONS = {
    "people": "People in the room. Absent while unknown.",
    "status": "1 for the current status, and 0 for the others.",
    "paused": "Whether counting is paused.",
    "capacity": "The room's capacity, if it has one.",
    "over_capacity": "Whether the capacity alert is raised. Absent while unknown.",
    "camera_live": "Whether the count includes the camera.",
    "zone_people": "People in the zone. Absent while unknown.",
    "zone_capacity": "The zone's capacity, if it has one.",
    "zone_over_capacity": "Whether the zone's capacity alert is raised. Absent while unknown.",
    "zone_mean_dwell_seconds": "The mean dwell time in the zone so far. Absent while unknown.",
    "zone_longest_dwell_seconds": "The longest such dwell time. Absent while unknown.",
    "line_crossings_total": "Crossings of the line since the last reset.",
    "free_desks": "Desks that are known to be free. Absent while unknown.",
    "desk_occupied": "Whether the desk is occupied. Absent while unknown.",
}
_DESK_STATE_NAMES = {False: "free", True: "occupied", None: "unknown"}


def occupancy_to_json(room: RoomConfig, occupancy: Occupancy) -> dict[str, Any]:
    """Return the body of /api/occupancy. Times are seconds, and an unknown value is None."""
    return {
        "room": room.qualified_name,
        "stamp": occupancy.timestamp,
        "count": occupancy.count,
        "status": occupancy.status.name,
        "paused": occupancy.paused,
        "capacity": occupancy.capacity,
        "over_capacity": None if occupancy.count is None else occupancy.over_capacity,
        "live_cameras": occupancy.live_cameras,
        "zones": {zone.name: _zone_to_json(zone) for zone in occupancy.zones},
        "lines": {
            line.name: {"in": line.total_in, "out": line.total_out} for line in occupancy.lines
        },
        "free_desks": occupancy.free_desk_count,
        "desks": {desk.name: _DESK_STATE_NAMES[desk.occupied] for desk in occupancy.desks},
    }


def _zone_to_json(zone: ZoneState) -> dict[str, Any]:
    is_known = zone.count is not None
    return {
        "count": zone.count,
        "capacity": zone.capacity,
        "over_capacity": zone.over_capacity if is_known else None,
        "mean_dwell": round(zone.mean_dwell, 1) if is_known else None,
        "longest_dwell": round(zone.max_dwell, 1) if is_known else None,
    }


def format_metrics(room: RoomConfig, occupancy: Occupancy) -> bytes:
    """Return the body of /metrics. An unknown value has no sample."""
    families = build_metric_families([(room, occupancy)])
    return generate_latest(SimpleNamespace(collect=lambda: families))


def build_metric_families(rooms: Iterable[tuple[RoomConfig, Occupancy]]) -> list[Metric]:
    """Return each metric, with the samples of all `rooms`."""
    families = {}
    for name, description in _METRIC_DESCRIPTIONS.items():
        metric_type = "counter" if name.endswith("_total") else "gauge"
        families[name] = Metric(f"fisheye_{name.removesuffix('_total')}", description, metric_type)
    for room, occupancy in rooms:
        room_label = {"room": room.qualified_name}
        for name, labels, value in _generate_samples(room, occupancy_to_json(room, occupancy)):
            if value is not None:
                families[name].add_sample(f"fisheye_{name}", room_label | labels, value)
    return list(families.values())


def _generate_samples(
    room: RoomConfig, values: dict[str, Any]
) -> Iterator[tuple[str, dict[str, str], float | None]]:
    yield "people", {}, values["count"]
    for key in ("paused", "capacity", "over_capacity", "free_desks"):
        yield key, {}, values[key]
    for status in Status:
        yield "status", {"status": status.name}, status.name == values["status"]
    for camera_name in room.cameras:
        yield "camera_live", {"camera": camera_name}, camera_name in values["live_cameras"]
    for zone_name, zone in values["zones"].items():
        yield "zone_people", {"zone": zone_name}, zone["count"]
        for key in ("capacity", "over_capacity"):
            yield f"zone_{key}", {"zone": zone_name}, zone[key]
        for key in ("mean_dwell", "longest_dwell"):
            yield f"zone_{key}_seconds", {"zone": zone_name}, zone[key]
    for line_name, totals in values["lines"].items():
        for direction, total in totals.items():
            yield "line_crossings_total", {"line": line_name, "direction": direction}, total
    for desk_name, state in values["desks"].items():
        is_occupied = None if state == "unknown" else state == "occupied"
        yield "desk_occupied", {"desk": desk_name}, is_occupied
