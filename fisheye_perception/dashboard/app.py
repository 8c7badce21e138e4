"""The dashboard's Flask application."""

import json
import logging
import threading
import time
import zlib
from collections.abc import Callable
from pathlib import Path

from flask import Flask, Response, render_template, request
from werkzeug import exceptions

from fisheye_perception.config.camera import pose_to_raw_config
from fisheye_perception.config.editor import FileConflictError
from fisheye_perception.config.loader import ConfigReloader
from fisheye_perception.config.outputs import DashboardConfig
from fisheye_perception.config.room import RoomConfig, describe_withheld_outputs
from fisheye_perception.dashboard import camera_view, editor, state
from fisheye_perception.dashboard.auth import AccessPolicy
from fisheye_perception.dashboard.context import DashboardContext, JsonObject, read_json_body
from fisheye_perception.dashboard.coverage import list_warnings
from fisheye_perception.dashboard.metrics import format_metrics, occupancy_to_json
from fisheye_perception.dashboard.routes import (
    corrections,
    desks,
    floor_plan,
    hand_counts,
    placement,
    reports,
)
from fisheye_perception.detection.correction_requests import CorrectionClient
from fisheye_perception.errors import InputError
from fisheye_perception.fusion.camera_view import UNCALIBRATED_POSE
from fisheye_perception.timing import get_camera_timeout
from fisheye_perception.types import Occupancy

SAVE_LOCK_TIMEOUT_SECONDS = 2
HISTORY_CACHE_SECONDS = 5
SECURITY_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob:; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}

log = logging.getLogger(__name__)


class DashboardApp(Flask):
    """The dashboard's routes. `get_occupancy` is called from the request threads."""

    def __init__(
        self,
        room_path: Path,
        get_occupancy: Callable[[], Occupancy],
        topic_cache: state.TopicCache,
        room_name: str = "",
        session_token: str = "",
        node_namespace: str = "",
        correction_client: CorrectionClient | None = None,
    ) -> None:
        super().__init__(__name__)
        self._room_path = room_path
        self._get_occupancy = get_occupancy
        self._topic_cache = topic_cache
        self._reloader = ConfigReloader(room_path, room_name, node_namespace)
        self._room = self._reloader.room  # read only for the keys that need a restart
        self._layout = _build_layout(self._room)
        self._layout_lock = threading.Lock()
        self._save_lock = threading.Lock()
        self._history_lock = threading.Lock()
        self._max_message_age = 2 * get_camera_timeout(self._room.rate)
        self._policy = AccessPolicy(self._room.dashboard or DashboardConfig(), session_token)
        self.recent_counts = state.RecentCounts()
        apply_access_policy(self, self._policy)
        self.add_url_rule("/", "index", lambda: render_template("index.html"))
        self.get("/api/occupancy")(self._serve_occupancy)
        self.get("/metrics")(self._serve_metrics)
        self.get("/api/state")(self._serve_state)
        self.get("/api/history")(self._serve_history)
        self.get("/api/image")(self._serve_image)
        self.get("/api/layout")(self._reload_layout)
        self.post("/api/layout")(self._save_layout)
        self.post("/api/warnings")(self._serve_warnings)
        context = DashboardContext(
            room_path,
            self._load_room,
            get_occupancy,
            topic_cache,
            self._policy,
            self._save_lock,
            correction_client,
        )
        for module in (corrections, desks, floor_plan, hand_counts, placement, reports):
            self.register_blueprint(module.create_blueprint(context))

    def _load_room(self) -> RoomConfig:
        self._reload_layout()
        return self._reloader.room

    def _serve_occupancy(self) -> JsonObject:
        return occupancy_to_json(self._room, self._get_occupancy())

    def _serve_metrics(self) -> Response:
        text = format_metrics(self._room, self._get_occupancy())
        return Response(text, content_type="text/plain; version=0.0.4; charset=utf-8")

    def _serve_state(self) -> JsonObject:
        """With `camera`, the positions are normalized coordinates in that camera's image."""
        occupancy = self._get_occupancy()
        camera_name = self._get_camera_name() if "camera" in request.args else ""
        positions = camera_view.get_positions(self._topic_cache, camera_name, self._max_message_age)
        max_age = state.DIAGNOSTICS_TIMEOUT_SECONDS
        diagnostics = self._topic_cache.request_topic(("diagnostics", ""), max_age)
        body = occupancy_to_json(self._room, occupancy) | {
            "revision": self._reload_layout()["revision"],
            "has_token": self._policy.has_token(request),
            "is_lower_bound": 0 < len(occupancy.live_cameras) < len(self._room.cameras),
            "positions": None if occupancy.count is None else positions,
            "cameras": {
                name: state.get_camera_health(self._room, name, occupancy, diagnostics)
                for name in self._room.cameras
            },
        }
        config_fault = self._reloader.fault
        body["fault_messages"] = state.list_fault_messages(occupancy, diagnostics, config_fault)
        if "image" in request.args:
            try:
                body["image"] = self._describe_image(occupancy)
            except exceptions.HTTPException as error:
                body["image"] = {"unavailable_reason": error.description}
        return body

    def _describe_image(self, occupancy: Occupancy) -> JsonObject:
        images = self._request_images()
        view = camera_view.describe_frame(
            self._topic_cache, self._get_camera_name(), images, self._max_message_age
        )
        return view if occupancy.count is not None else view | {"boxes": None}

    def _serve_image(self) -> Response:
        """With `frame`, the image of that frame; otherwise the latest."""
        if jpeg := self._request_images().get(request.args.get("frame", "")):
            return Response(jpeg, mimetype="image/jpeg")
        raise exceptions.NotFound("the image of `frame` has expired")

    def _request_images(self) -> dict[str, bytes]:
        """Return the camera's recent JPEGs by frame key. Raises unless one may be sent."""
        camera_name = self._get_camera_name()
        self._policy.authorize_images(request)
        images, age = self._topic_cache.request_topic(("image", camera_name), self._max_message_age)
        if images.get(""):
            return images
        raise exceptions.ServiceUnavailable(
            state.get_image_unavailable_reason(self._room, camera_name, self._get_occupancy(), age)
        )

    def _serve_history(self) -> JsonObject:
        if (range_name := request.args.get("range", "day")) == "live":
            return self.recent_counts.get_series()._asdict()
        if range_name not in state.TIME_RANGES:
            raise exceptions.BadRequest(f"`range` must be one of {['live', *state.TIME_RANGES]}")
        now = int(time.time()) // HISTORY_CACHE_SECONDS * HISTORY_CACHE_SECONDS
        room = self._room.without_withheld_outputs()
        with self._history_lock:  # concurrent requests share one read
            series = state.read_history_series(room.history, room.rate, range_name, now)
        if "history" in self._room.withheld_outputs:
            series = series._replace(unavailable_reason=describe_withheld_outputs(["the history"]))
        return series._asdict()

    def _reload_layout(self) -> JsonObject:
        with self._layout_lock:
            if self._reloader.reload():
                self._layout = _build_layout(self._reloader.room)
            return self._layout

    def _read_changes(self) -> list[editor.Change]:
        self._policy.require_token(request)
        return editor.parse_changes(read_json_body())

    def _serve_warnings(self) -> JsonObject:
        room = editor.preview_changes(self._room_path, self._read_changes())
        return {"warnings": list_warnings(room, self._get_single_image_size())}

    def _get_single_image_size(self) -> tuple[int, int] | None:
        if len(self._room.cameras) > 1 or not self._room.image_cameras:
            return None
        topic: state.Topic = "counted", self._room.image_cameras[0]
        boxes = self._topic_cache.request_topic(topic, self._max_message_age).values.get("")
        return boxes.image_size if boxes is not None and all(boxes.image_size) else None

    def _save_layout(self) -> JsonObject:
        changes = self._read_changes()
        if not self._save_lock.acquire(timeout=SAVE_LOCK_TIMEOUT_SECONDS):
            raise exceptions.ServiceUnavailable("another save is in progress: try again")
        try:
            editor.save_changes(self._room_path, changes)
        finally:
            self._save_lock.release()
        return self._reload_layout()

    def _get_camera_name(self) -> str:
        if (camera_name := request.args.get("camera", "")) not in self._room.cameras:
            raise exceptions.NotFound(f"`camera` must be one of {list(self._room.cameras)}")
        return camera_name


def _build_layout(room: RoomConfig) -> JsonObject:
    """Return everything that the page receives of the room file."""
    layout = {
        "room": room.qualified_name,
        "rate": room.rate,
        "has_drawing": room.floor_plan is not None,
        "desk_hold": room.desk_hold,
        "cameras": [_describe_camera(room, name) for name in room.cameras],
        "shapes": [shape.model_dump() for shape in editor.list_shapes(room)],
    }
    return layout | {"revision": zlib.crc32(json.dumps(layout).encode())}


def _describe_camera(room: RoomConfig, name: str) -> JsonObject:
    camera = room.cameras[name]
    pose = camera.pose or UNCALIBRATED_POSE
    # A single uncalibrated camera is above the origin. Any other could be anywhere.
    has_position = camera.pose or name not in room.uncalibrated_cameras
    return {
        "name": name,
        "position": pose.position[:2] if has_position else None,
        "height": pose.position[2],
        "yaw": pose.yaw,
        "pose": pose_to_raw_config(camera.pose) if camera.pose else None,
        "is_calibrated": bool(camera.pose or room.frame_id),
        "is_unplaced": name in room.unplaced_cameras,
        "remote_host": camera.host if room.is_remote(name) else None,
        "image_size": camera.lens.size if camera.lens else None,
    }


def apply_access_policy(app: Flask, policy: AccessPolicy) -> None:
    """Authorize each request of `app`, add the security headers, and send errors as JSON."""
    app.json.sort_keys = False  # type: ignore[attr-defined]
    app.before_request(lambda: policy.authorize_request(request))
    app.after_request(_add_security_headers)
    app.register_error_handler(Exception, _handle_error)


def _add_security_headers(response: Response) -> Response:
    """A route may set a stricter header. Flask's Cache-Control for static files is replaced."""
    response.headers.pop("Cache-Control", None)
    for name, value in SECURITY_HEADERS.items():
        response.headers.setdefault(name, value)
    return response


def _handle_error(error: Exception) -> tuple[JsonObject, int, list[tuple[str, str]]]:
    change_index = error.change_index if isinstance(error, editor.ChangeError) else None
    if isinstance(error, editor.ConflictError | FileConflictError):
        error = exceptions.Conflict(str(error))
    elif isinstance(error, InputError):
        error = exceptions.UnprocessableEntity(str(error))
    elif not isinstance(error, exceptions.HTTPException):
        log.warning("a request failed: %s", type(error).__name__)  # its text may quote a secret
        error = exceptions.InternalServerError()
    headers = [header for header in error.get_headers() if header[0] != "Content-Type"]
    return {"error": error.description, "change_index": change_index}, error.code or 500, headers
