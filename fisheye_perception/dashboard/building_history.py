"""The routes of a building's dashboard that read its rooms' histories."""

import io
import threading
import time
from functools import lru_cache

from flask import Blueprint, Response

from fisheye_perception.config.building import LoadedBuilding
from fisheye_perception.dashboard.context import JsonObject
from fisheye_perception.dashboard.routes import reports
from fisheye_perception.dashboard.state import TIME_RANGES, CountSeries, build_count_series
from fisheye_perception.errors import InputError
from fisheye_perception.history.building import BuildingHistory
from fisheye_perception.history.building_report import render_building_html, write_building_csv
from fisheye_perception.history.database import HistoryError
from fisheye_perception.history.local_time import Interval, choose_step
from fisheye_perception.history.steps import read_room_steps
from fisheye_perception.history.time_range import DEFAULT_STEP_COUNT

REFRESHES_PER_STEP = 4  # a longer range costs more, and changes less


class SeriesCache:
    """The total over each of `TIME_RANGES`. Concurrent requests share one read."""

    def __init__(self, building: LoadedBuilding, namespace: str) -> None:
        self._building = building
        self._namespace = namespace
        self._lock = threading.Lock()
        self._read_cached_series = lru_cache(2 * len(TIME_RANGES))(self._read_series)

    def get_series(self, range_name: str) -> CountSeries:
        """Return the chart's data up to the present."""
        max_age = TIME_RANGES[range_name][1] // REFRESHES_PER_STEP
        with self._lock:
            return self._read_cached_series(range_name, int(time.time()) // max_age * max_age)

    def _read_series(self, range_name: str, now: int) -> CountSeries:
        duration, step = TIME_RANGES[range_name]
        end = (now // step + 1) * step
        history = BuildingHistory(self._building, self._namespace)
        steps = read_room_steps(history, end - duration, end, step, history.written_time)
        return build_count_series(end - duration, end, step, steps)


def create_blueprint(building: LoadedBuilding, namespace: str) -> Blueprint:
    """Return the routes of the building's report, which take the same query as a room's."""
    blueprint = Blueprint("reports", __name__)

    def open_history() -> tuple[BuildingHistory, Interval]:
        history = BuildingHistory(building, namespace)
        try:
            return history, reports.resolve_requested_range(history, building.path)
        except HistoryError as error:  # its text has a path
            raise InputError(f"the building {error.reason}") from error

    @blueprint.get("/api/report-range")
    def serve_range() -> JsonObject:
        history, interval = open_history()
        return reports.describe_range(*interval, history.working_hours.text)

    @blueprint.get("/report.html")
    def serve_html() -> Response:
        with reports.guard_report():
            history, (start, end) = open_history()
            step = choose_step(end - start, DEFAULT_STEP_COUNT)
            return reports.make_html_response(render_building_html(history, start, end, step))

    @blueprint.get("/report.csv")
    def serve_csv() -> Response:
        with reports.guard_report():
            history, interval = open_history()
            boundaries = reports.list_csv_boundaries(*interval)
            write_building_csv(table := io.StringIO(), history, boundaries)
        return reports.make_csv_response(table.getvalue(), history.name, boundaries)

    return blueprint
