"""The routes of the floor plan: its drawing, and the cameras' top-down views."""

import io
from contextlib import suppress

import cv2
from flask import Blueprint, Response, request
from PIL import Image
from werkzeug import exceptions

from fisheye_perception.config.base import BaseConfig
from fisheye_perception.config.floor_plan import DrawingPlacement
from fisheye_perception.config.loader import validate_config
from fisheye_perception.dashboard.context import DashboardContext, JsonObject, read_json_body
from fisheye_perception.dashboard.floor_plan import DrawingUpload, save_floor_plan
from fisheye_perception.errors import InputError
from fisheye_perception.fusion.camera_view import UNCALIBRATED_POSE
from fisheye_perception.geometry.floor_view import RADIUS_PER_HEIGHT, SIDE_PIXELS, project_to_floor
from fisheye_perception.geometry.lens import Lens
from fisheye_perception.io.drawing import load_drawing
from fisheye_perception.io.image_codec import decode_downscaled
from fisheye_perception.io.robot_calibration import RobotCalibration
from fisheye_perception.timing import get_camera_timeout


class _SaveRequest(BaseConfig):
    placement: DrawingPlacement | None  # None removes the drawing
    upload_id: str | None = None


class _ChunkQuery(BaseConfig):
    upload_id: str
    offset: int
    size: int


class _FloorPlanRoutes:
    def __init__(self, context: DashboardContext) -> None:
        self._context = context
        self._upload = DrawingUpload()

    def serve_description(self) -> JsonObject:
        """Return the drawing's placement, and the cameras whose views this client may request."""
        body: JsonObject = {
            "drawing": None,
            "error": "",
            "view_cameras": self._list_view_cameras(),
            "view_radius_per_height": RADIUS_PER_HEIGHT,
        }
        if config := self._context.load_room().floor_plan:
            try:
                drawing = load_drawing(config)
                properties = {"aspect_ratio": drawing.aspect_ratio, "checksum": drawing.checksum}
                body["drawing"] = config.model_dump(exclude={"image"}) | properties
            except InputError as error:  # it names a path
                body["error"] = str(error) if self._context.policy.has_token(request) else ""
        return body

    def serve_drawing(self) -> Response:
        """Return the saved drawing, or with `upload_id` the unsaved one."""
        if upload_id := request.args.get("upload_id"):
            self._context.policy.require_token(request)
            return Response(self._upload.get_drawing(upload_id).content, mimetype="image/webp")
        if config := self._context.load_room().floor_plan:
            with suppress(InputError):
                return Response(load_drawing(config).content, mimetype="image/webp")
        raise exceptions.NotFound("the room has no usable `floor_plan`")

    def receive_chunk(self) -> JsonObject:
        """Append the body to an upload."""
        self._context.policy.require_token(request)
        if request.mimetype != "application/octet-stream":  # which no form can send
            raise exceptions.UnsupportedMediaType("Content-Type must be application/octet-stream")
        query = validate_config(_ChunkQuery, request.args.to_dict())
        self._upload.append_chunk(query.upload_id, query.offset, query.size, request.get_data())
        return {}

    def save_placement(self) -> JsonObject:
        """Save or remove `floor_plan`, and return the new description."""
        self._context.policy.require_token(request)
        body = validate_config(_SaveRequest, read_json_body())
        has_upload = body.placement and body.upload_id
        drawing = self._upload.get_drawing(body.upload_id or "") if has_upload else None
        with self._context.save_lock:
            save_floor_plan(self._context.room_path, body.placement, drawing)
        return self.serve_description()

    def serve_view(self) -> Response:
        """Return the latest image of `camera` as `project_to_floor` does."""
        self._context.policy.authorize_images(request)
        room = self._context.load_room()
        if (name := request.args.get("camera", "")) not in (names := self._list_view_cameras()):
            raise exceptions.NotFound(f"`camera` must be one of {names}")
        if self._context.get_occupancy().paused:
            raise exceptions.ServiceUnavailable("counting is paused")
        max_age = 2 * get_camera_timeout(room.rate)
        jpeg = self._context.topic_cache.request_topic(("image", name), max_age).values.get("")
        if not jpeg:
            return Response(status=204)  # the first request only starts the subscription
        camera = room.cameras[name]
        image, size = decode_downscaled(jpeg, SIDE_PIXELS)
        lens = camera.lens or Lens.from_image_size(size)
        view = project_to_floor(image, lens, camera.pose or UNCALIBRATED_POSE)
        rgba = Image.fromarray(cv2.cvtColor(view, cv2.COLOR_BGRA2RGBA))
        # These settings are five times faster than OpenCV's, which cannot be changed.
        rgba.save(content := io.BytesIO(), "WEBP", method=0, exact=True)
        return Response(content.getvalue(), mimetype="image/webp")

    def _list_view_cameras(self) -> list[str]:
        try:
            self._context.policy.authorize_images(request)
        except exceptions.HTTPException:
            return []
        room = self._context.load_room()
        # The dashboard does not receive CameraInfo or TF, and a nominal lens would misplace these.
        calibration = RobotCalibration(room)
        excluded_names = {*calibration.lens_cameras, *calibration.pose_cameras}
        return [name for name in room.image_cameras if name not in excluded_names]


def create_blueprint(context: DashboardContext) -> Blueprint:
    """Return the routes under /api/floor-plan."""
    routes = _FloorPlanRoutes(context)
    blueprint = Blueprint("floor_plan", __name__, url_prefix="/api/floor-plan")
    blueprint.get("")(routes.serve_description)
    blueprint.post("")(routes.save_placement)
    blueprint.get("/drawing")(routes.serve_drawing)
    blueprint.post("/upload")(routes.receive_chunk)
    blueprint.get("/view")(routes.serve_view)
    return blueprint
