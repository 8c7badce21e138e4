"""A building's dashboard: the total, the rooms, and links to their own dashboards."""

from collections.abc import Callable, Iterator, Mapping
from ipaddress import ip_address
from types import SimpleNamespace
from urllib.parse import urlsplit

from flask import Flask, Response, render_template, request
from prometheus_client import Metric, generate_latest
from werkzeug import exceptions

from fisheye_perception.config.building import LoadedBuilding
from fisheye_perception.config.outputs import DashboardConfig, is_loopback
from fisheye_perception.dashboard.app import apply_access_policy
from fisheye_perception.dashboard.auth import AccessPolicy
from fisheye_perception.dashboard.building_history import SeriesCache, create_blueprint
from fisheye_perception.dashboard.context import JsonObject
from fisheye_perception.dashboard.metrics import build_metric_families
from fisheye_perception.dashboard.state import TIME_RANGES, RecentCounts
from fisheye_perception.faults import Fault
from fisheye_perception.occupancy.building import BuildingState
from fisheye_perception.types import Occupancy, Status

_METRIC_DESCRIPTIONS = {
    "people": "People in the rooms that have a count. Absent while none has.",
    "lower_bound": "Whether the total lacks a room or a camera. Absent while unknown.",
    "status": "1 for the current status, and 0 for the others.",
    "room_missing": "Whether the total lacks the room.",
    "capacity": "The sum of the rooms' capacities, if each has one.",
    "free_desks": "Desks that are known to be free. Absent while unknown.",
}


class BuildingApp(Flask):
    """The building's routes. `get_state` and `get_faults` are called from the request threads.

    `room_ports` has the port of each room's dashboard, by name.
    """

    def __init__(
        self,
        building: LoadedBuilding,
        get_state: Callable[[], BuildingState],
        get_faults: Callable[[], list[Fault]],
        room_ports: Mapping[str, int],
        namespace: str = "",
    ) -> None:
        super().__init__(__name__)
        self._building = building
        self._get_state = get_state
        self._get_faults = get_faults
        self._room_ports = room_ports
        self._name = f"{namespace}/{building.config.name}".removeprefix("/")
        self._rooms = {
            room.name: room.with_namespace(namespace) for room in building.rooms.values()
        }
        self._recent_counts = RecentCounts()
        self._series_cache = SeriesCache(building, namespace)
        config = building.config.dashboard or DashboardConfig()
        apply_access_policy(self, AccessPolicy(config, session_token=""))
        self.add_url_rule("/", "index", lambda: render_template("building.html", name=self._name))
        self.add_url_rule("/api/occupancy", "occupancy", lambda: self._to_json(get_state()))
        self.get("/metrics")(self._serve_metrics)
        self.get("/api/state")(self._serve_state)
        self.get("/api/history")(self._serve_history)
        self.register_blueprint(create_blueprint(building, namespace))

    def record_state(self, state: BuildingState) -> None:
        """Add the total to the live chart."""
        total = state.total
        self._recent_counts.record_count(Occupancy(state.timestamp, total.status, total.count))

    def _to_json(self, state: BuildingState) -> JsonObject:
        total = state.total
        rooms = {
            name: {
                "count": room.count,
                "status": room.status.name,
                "paused": room.paused,
                "capacity": room.capacity,
                "over_capacity": None if room.count is None else room.over_capacity,
                "free_desks": room.free_desk_count,
            }
            for name, room in state.rooms.items()
        }
        return {
            "building": self._name,
            "stamp": state.timestamp,
            "count": total.count,
            "status": total.status.name,
            "lower_bound": None if total.count is None else state.is_lower_bound,
            "missing_rooms": total.missing_rooms,
            "degraded_rooms": total.degraded_rooms,
            "capacity": state.capacity,
            "free_desks": total.free_desk_count,
            "rooms": rooms,
        }

    def _serve_state(self) -> JsonObject:
        state = self._get_state()
        body = self._to_json(state)
        page_host = urlsplit(f"//{request.host}").hostname or ""
        body["rooms"] = [
            values
            | {
                "name": name,
                "is_valid": name in self._rooms,
                "is_lower_bound": name in state.partial_rooms,
                "desk_count": len(state.rooms[name].desks),
                "has_dashboard": name in self._room_ports,
                "url": self._get_room_url(name, page_host),
            }
            for name, values in body["rooms"].items()
        ]
        return body | {"fault_messages": [fault.message for fault in self._get_faults()]}

    def _get_room_url(self, name: str, page_host: str) -> str | None:
        """Return the room's dashboard, if a browser that reached `page_host` can reach it."""
        room = self._rooms.get(name)
        if not (room and room.dashboard and name in self._room_ports):
            return None
        address = ip_address(room.dashboard.address)
        remote_host = room.host if room.host != self._building.config.host else None
        if address.is_loopback and (remote_host or not is_loopback(page_host)):
            return None
        host = (remote_host or page_host) if address.is_unspecified else str(address)
        return f"http://{f'[{host}]' if ':' in host else host}:{self._room_ports[name]}/"

    def _serve_metrics(self) -> Response:
        state = self._get_state()
        families = {
            name: Metric(f"fisheye_building_{name}", description, "gauge")
            for name, description in _METRIC_DESCRIPTIONS.items()
        }
        for name, labels, value in _generate_samples(self._to_json(state)):
            if value is not None:
                family = families[name]
                family.add_sample(family.name, {"building": self._name} | labels, value)
        rooms = [(room, state.rooms[name]) for name, room in self._rooms.items()]
        metrics = [*families.values(), *build_metric_families(rooms)]
        text = generate_latest(SimpleNamespace(collect=lambda: metrics))
        return Response(text, content_type="text/plain; version=0.0.4; charset=utf-8")

    def _serve_history(self) -> JsonObject:
        if (range_name := request.args.get("range", "day")) == "live":
            return self._recent_counts.get_series()._asdict()
        if range_name not in TIME_RANGES:
            raise exceptions.BadRequest(f"`range` must be one of {['live', *TIME_RANGES]}")
        return self._series_cache.get_series(range_name)._asdict()


def _generate_samples(values: JsonObject) -> Iterator[tuple[str, dict[str, str], float | None]]:
    yield "people", {}, values["count"]
    for key in ("lower_bound", "capacity", "free_desks"):
        yield key, {}, values[key]
    for status in Status:
        yield "status", {"status": status.name}, status.name == values["status"]
    prefix = values["building"].rpartition("/")[0]  # the namespace, as in the rooms' own metrics
    for name, room in values["rooms"].items():
        yield "room_missing", {"room": f"{prefix}/{name}".removeprefix("/")}, room["count"] is None
