"""The route that sets a room's hold time. Desks themselves are saved as shapes."""

from flask import Blueprint, request
from werkzeug import exceptions

from fisheye_perception.config.desks import parse_hold
from fisheye_perception.config.editor import update_room_file
from fisheye_perception.dashboard.context import DashboardContext, JsonObject, read_json_body
from fisheye_perception.errors import InputError


def create_blueprint(context: DashboardContext) -> Blueprint:
    """Return the route `api/desk-hold`, whose body is `{"hold": "5 min"}`."""
    blueprint = Blueprint("desks", __name__)

    @blueprint.post("/api/desk-hold")
    def save_hold() -> JsonObject:
        context.policy.require_token(request)
        match read_json_body():
            case {"hold": str(hold)}:
                hold = " ".join(hold.split())
            case _:
                raise exceptions.BadRequest("`hold` must be text, such as 5 min")
        try:
            parse_hold(hold)
        except ValueError as error:
            raise InputError(str(error)) from None
        with context.save_lock:
            update_room_file(context.room_path, lambda raw, _: [raw | {"desk_hold": hold}])
        return {"hold": context.load_room().desk_hold}

    return blueprint
