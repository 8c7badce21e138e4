"""Hand counts. Anyone who sees the counts can list them; changes need the token."""

import time
from pathlib import Path

from flask import Blueprint, request
from werkzeug import exceptions

from fisheye_perception.config.namespaces import qualify_path
from fisheye_perception.config.outputs import HISTORY_SUFFIX
from fisheye_perception.dashboard.context import DashboardContext, JsonObject, read_json_body
from fisheye_perception.history import hand_counts
from fisheye_perception.history.database import HistoryError
from fisheye_perception.history.discovery import find_history


def create_blueprint(context: DashboardContext) -> Blueprint:
    """Return the routes. Each responds with all entries and their accuracy."""
    blueprint = Blueprint("hand_counts", __name__)

    def get_history_path() -> Path:
        """A room without a history keeps its hand counts where the default one would have them."""
        room = context.load_room()
        default_path = context.room_path.with_name(context.room_path.stem + HISTORY_SUFFIX)
        path = (
            room.history.path if room.history else qualify_path(str(default_path), room.namespace)
        )
        # Moving a renamed room's history would overwrite a file that was created at the new path.
        return find_history(Path(path), room)

    def read_field(key: str) -> object:
        context.policy.require_token(request)
        body = read_json_body()
        if not (isinstance(body, dict) and key in body):
            raise exceptions.BadRequest(f"the body must be a JSON object with `{key}`")
        return body[key]

    @blueprint.get("/api/hand-counts")
    def serve_entries() -> JsonObject:
        entries = hand_counts.read_hand_counts(get_history_path())
        accuracy = hand_counts.compute_accuracy(entries)
        return {
            "entries": [entry.model_dump() for entry in entries],
            "accuracy": accuracy and accuracy._asdict(),
        }

    @blueprint.post("/api/hand-counts")
    def add_entry() -> JsonObject:
        count = read_field("count")
        occupancy, now = context.get_occupancy(), time.time()
        hand_counts.add_hand_count(get_history_path(), count, occupancy, now)
        return serve_entries()

    @blueprint.post("/api/hand-counts/delete")
    def delete_entry() -> JsonObject:
        entry_id = str(read_field("id"))
        hand_counts.delete_hand_count(get_history_path(), entry_id)
        return serve_entries()

    @blueprint.errorhandler(HistoryError)
    def handle_storage_error(error: HistoryError) -> tuple[JsonObject, int]:
        return {"error": f"hand counts are unavailable: {error.reason}"}, 503

    return blueprint
