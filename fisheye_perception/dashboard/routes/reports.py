"""The report and its CSV table, for a chosen period. They need the same access as the counts."""

import base64
import hashlib
import io
import math
import re
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import date, timedelta
from pathlib import Path

from flask import Blueprint, Response, request
from werkzeug import exceptions

from fisheye_perception.config.room import RoomConfig, describe_withheld_outputs
from fisheye_perception.dashboard.context import DashboardContext, JsonObject
from fisheye_perception.errors import InputError
from fisheye_perception.history import local_time
from fisheye_perception.history.database import (
    HOUR_SECONDS,
    MINUTE_SECONDS,
    HistoryError,
    HistoryReader,
)
from fisheye_perception.history.report import render_html, write_csv
from fisheye_perception.history.shapes import apply_current_names
from fisheye_perception.history.steps import CountSource
from fisheye_perception.history.time_range import DEFAULT_STEP_COUNT, resolve_time_range

MAX_CSV_ROWS = 9000  # a year of hours; a longer period gets longer steps
REPORT_LOCK_TIMEOUT_SECONDS = 10
_REPORT_POLICY = (
    "default-src 'none'; style-src {}; img-src data:; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'"
)

# Shared by all rooms of a process, so that reports take at most one core from the pipelines.
_report_lock = threading.Lock()


def create_blueprint(context: DashboardContext) -> Blueprint:
    """Return the routes. Each takes `period`, or `since` and `until`."""
    blueprint = Blueprint("reports", __name__)

    @blueprint.get("/api/report-range")
    def serve_range() -> JsonObject:
        room = context.load_room()
        with _open_history(room) as reader:
            return describe_range(*resolve_requested_range(reader, reader.path), room.working_hours)

    @blueprint.get("/report.html")
    def serve_html() -> Response:
        room = context.load_room()
        with guard_report(), _open_history(room) as reader:
            start, end = resolve_requested_range(reader, reader.path)
            apply_current_names(reader, room)
            step = local_time.choose_step(end - start, DEFAULT_STEP_COUNT)
            html = render_html(reader, start, end, step, room.qualified_name, room)
        return make_html_response(html)

    @blueprint.get("/report.csv")
    def serve_csv() -> Response:
        room = context.load_room()
        with guard_report(), _open_history(room) as reader:
            boundaries = list_csv_boundaries(*resolve_requested_range(reader, reader.path))
            apply_current_names(reader, room)
            write_csv(table := io.StringIO(), reader, boundaries, room, shows_progress=False)
        return make_csv_response(table.getvalue(), room.qualified_name, boundaries)

    return blueprint


def get_period_dates(period: str, today: date) -> tuple[date, date]:
    """Return the first and the last day of a named period, or raise InputError."""
    day = timedelta(days=1)
    last_month_end = today.replace(day=1) - day
    periods = {
        "today": (today, today),
        "yesterday": (today - day, today - day),
        "week": (today - 6 * day, today),
        "month": (today - 29 * day, today),
        "last-month": (last_month_end.replace(day=1), last_month_end),
        "year": (today - 364 * day, today),
    }
    if period not in periods:
        raise InputError(f"`period` must be one of {list(periods)}")
    return periods[period]


def resolve_requested_range(source: CountSource, path: Path) -> local_time.Interval:
    """Return the request's range, without the time before the first count and after the present."""
    now = time.time()
    since, until = request.args.get("since") or None, request.args.get("until") or None
    if period := request.args.get("period"):
        since, until = map(date.isoformat, get_period_dates(period, date.fromtimestamp(now)))
    start, end = resolve_time_range(source, path, since, until, prefix="")
    start = max(start, (source.get_time_range() or (start, end))[0])
    present = math.ceil(now / MINUTE_SECONDS) * MINUTE_SECONDS
    return start, min(end, present) if start < present else end


def describe_range(start: int, end: int, working_hours: str) -> JsonObject:
    """Return what the page shows of a range. Dates are in the server's time zone."""
    first, last = map(local_time.to_local_datetime, (start, end - 1))
    dates = {"first_date": first.date().isoformat(), "last_date": last.date().isoformat()}
    return dates | {"working_hours": working_hours, "time_zone": last.tzname()}


def list_csv_boundaries(start: int, end: int) -> list[int]:
    """Return the boundaries of hourly rows, or of longer ones for over a year."""
    step = max(HOUR_SECONDS, local_time.choose_step(end - start, MAX_CSV_ROWS))
    return list(local_time.generate_boundaries(start, end, step))


@contextmanager
def guard_report() -> Iterator[None]:
    """Generate one report at a time. Errors are plain text, because a browser tab displays them."""
    if not _report_lock.acquire(timeout=REPORT_LOCK_TIMEOUT_SECONDS):
        message = "Another report is being generated: try again."
        exceptions.abort(Response(message, 503, mimetype="text/plain"))
    try:
        yield
    except InputError as error:
        reason = error.reason if isinstance(error, HistoryError) else error
        exceptions.abort(Response(f"No report: {reason}", 422, mimetype="text/plain"))
    finally:
        _report_lock.release()


def make_html_response(html: str) -> Response:
    """Return a report with a policy that allows no script, and its stylesheet only by its hash."""
    stylesheet = re.split(r"</?style>", html)[1]
    digest = base64.b64encode(hashlib.sha256(stylesheet.encode()).digest()).decode()
    policy = _REPORT_POLICY.format(f"'sha256-{digest}'")
    return Response(html, headers={"Content-Security-Policy": policy})


def make_csv_response(table: str, name: str, boundaries: list[int]) -> Response:
    """Return a download that is named after `name` and its dates."""
    first, last = map(local_time.to_local_datetime, (boundaries[0], boundaries[-1] - 1))
    file_name = f"{name.replace('/', '.')}-{first:%Y-%m-%d}-to-{last:%Y-%m-%d}.csv"
    # Without the byte order mark, Excel decodes names in the system's legacy encoding.
    response = Response(table.encode("utf-8-sig"), mimetype="text/csv")
    response.headers.set("Content-Disposition", "attachment", filename=file_name)
    return response


@contextmanager
def _open_history(room: RoomConfig) -> Iterator[HistoryReader]:
    """Errors omit the history's path, which viewers have no need to know."""
    if not room.history:
        raise InputError("the room file disables the history")
    if "history" in room.withheld_outputs:
        raise InputError(describe_withheld_outputs(["the history"]))
    try:
        with closing(HistoryReader(Path(room.history.path))) as reader:
            yield reader
    except HistoryError as error:
        subject = "the history " if error.reason.startswith(("has ", "is ")) else ""
        raise InputError(subject + error.reason) from error
