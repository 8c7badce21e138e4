"""What the dashboard's blueprints share."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from flask import request
from werkzeug.exceptions import BadRequest

from fisheye_perception.config.room import RoomConfig
from fisheye_perception.dashboard.auth import AccessPolicy
from fisheye_perception.dashboard.state import TopicCache
from fisheye_perception.detection.correction_requests import CorrectionClient
from fisheye_perception.types import Occupancy

type JsonObject = dict[str, Any]


@dataclass(frozen=True)
class DashboardContext:
    """One room's state. Request threads use it concurrently.

    Attributes
    ----------
    load_room
        Returns the room, after rereading its file if that has changed.
    save_lock
        Held while the room file is edited.
    correction_client
        Lists and edits a camera's corrections, in its detector.
    """

    room_path: Path
    load_room: Callable[[], RoomConfig]
    get_occupancy: Callable[[], Occupancy]
    topic_cache: TopicCache
    policy: AccessPolicy
    save_lock: threading.Lock = field(default_factory=threading.Lock)
    correction_client: CorrectionClient | None = None


def read_json_body() -> Any:  # noqa: ANN401
    """Parse the request's body. No form, and no script without a preflight, can send JSON."""
    try:
        return request.get_json()
    except RecursionError:
        raise BadRequest("the JSON is nested too deeply") from None
