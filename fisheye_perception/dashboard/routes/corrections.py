"""Lists and edits corrections, which each camera's detector stores. All of it needs the token."""

from concurrent.futures import ThreadPoolExecutor
from typing import Literal

from flask import Blueprint, request
from pydantic import BaseModel, ConfigDict, ValidationError
from werkzeug import exceptions

from fisheye_perception.dashboard.context import DashboardContext, JsonObject
from fisheye_perception.detection.correction_file import CorrectionId
from fisheye_perception.detection.correction_requests import (
    NO_IMAGES_MESSAGE,
    CorrectionAction,
    CorrectionRequest,
)
from fisheye_perception.errors import InputError


class _Edit(BaseModel):
    """Without `camera`, it applies to every camera."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    action: Literal["add_box", "add_all", "remove", "remove_all"]
    camera: str | None = None
    box: tuple[float, float, float, float, float] = (0, 0, 0, 0, 0)
    ids: tuple[CorrectionId, ...] = ()


def create_blueprint(context: DashboardContext) -> Blueprint:
    """Return the routes. Each responds with the cameras that it addressed, and their errors."""
    blueprint = Blueprint("corrections", __name__)
    blueprint.before_request(lambda: context.policy.require_token(request))

    def send_requests(camera_name: str | None, correction_request: CorrectionRequest) -> JsonObject:
        room = context.load_room()
        if camera_name not in (None, *room.cameras):
            raise exceptions.NotFound(f"`camera` must be one of {', '.join(room.cameras)}")

        def send_request(name: str) -> JsonObject:
            try:
                if name not in room.image_cameras:
                    raise InputError(NO_IMAGES_MESSAGE)
                if not context.correction_client:
                    raise InputError("the dashboard is not connected to its detector")
                states, file_error = context.correction_client(name, correction_request)
            except InputError as error:
                return {"name": name, "error": str(error), "corrections": None}
            corrections = [state._asdict() for state in states]
            return {"name": name, "error": file_error, "corrections": corrections}

        names = [camera_name] if camera_name else list(room.cameras)
        # Concurrently, so that unresponsive detectors cost one timeout in all.
        with ThreadPoolExecutor(len(names)) as executor:
            return {"cameras": list(executor.map(send_request, names))}

    @blueprint.get("/api/corrections")
    def list_corrections() -> JsonObject:
        return send_requests(None, CorrectionRequest())

    @blueprint.post("/api/corrections")
    def edit_corrections() -> JsonObject:
        edit = _parse_edit()
        action = CorrectionAction[edit.action.upper()]
        return send_requests(edit.camera, CorrectionRequest(action, edit.box, edit.ids))

    return blueprint


def _parse_edit() -> _Edit:
    if not request.is_json:
        raise exceptions.UnsupportedMediaType("the body must be application/json")
    try:
        edit = _Edit.model_validate_json(request.get_data())
    except ValidationError as error:
        cause = error.errors()[0]
        key = ".".join(map(str, cause["loc"])) or "the body"
        raise exceptions.BadRequest(f"{key}: {cause['msg']}") from None
    if edit.action == "add_box" and edit.camera is None:
        raise exceptions.BadRequest("the action `add_box` needs `camera`")
    return edit
