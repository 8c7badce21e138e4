"""Places cameras on the floor plan: solves a pose from matched points, and saves poses."""

import numpy as np
from flask import Blueprint, request
from pydantic import Field

from fisheye_perception.calibration.floor_shapes import Projection, move_floor_shapes
from fisheye_perception.calibration.placement import solve_pose
from fisheye_perception.config.base import BaseConfig, RawConfig
from fisheye_perception.config.camera import CameraConfig, PoseConfig, pose_to_raw_config
from fisheye_perception.config.editor import update_room_file
from fisheye_perception.config.loader import validate_config
from fisheye_perception.config.room import RoomConfig
from fisheye_perception.config.zones import FloorPoints, ImagePoints
from fisheye_perception.dashboard.context import DashboardContext, JsonObject, read_json_body
from fisheye_perception.errors import InputError
from fisheye_perception.fusion.camera_view import NOMINAL_IMAGE_SIZE, UNCALIBRATED_POSE
from fisheye_perception.geometry.lens import Lens


class _SolveRequest(BaseConfig):
    camera: str
    aspect_ratio: float = Field(ge=0.1, le=10)  # of the image; it gives the nominal lens
    image: ImagePoints
    floor: FloorPoints


class _SaveRequest(BaseConfig):
    poses: dict[str, PoseConfig]
    moves_shapes: bool = True  # whether `floor` shapes follow the room's `sole_camera`


def create_blueprint(context: DashboardContext) -> Blueprint:
    """Return the routes, which all need the token."""
    blueprint = Blueprint("placement", __name__, url_prefix="/api/placement")
    blueprint.before_request(lambda: context.policy.require_token(request))

    @blueprint.get("")
    def serve_cameras() -> JsonObject:
        room = context.load_room()
        has_floor_shapes = any(shape.floor for shape in room.shapes)
        return {
            "cameras": [_describe_camera(room, name) for name in _list_placeable_cameras(room)],
            "shape_camera": room.sole_camera if has_floor_shapes else None,
            "has_drawing": bool(room.floor_plan),
        }

    @blueprint.post("/solve")
    def serve_solution() -> JsonObject:
        body = validate_config(_SolveRequest, read_json_body())
        if len(body.image) != len(body.floor):
            raise InputError("`image` and `floor` must have the same number of points")
        height = NOMINAL_IMAGE_SIZE[1]
        nominal_lens = Lens.from_image_size((round(height * body.aspect_ratio), height))
        lens = _get_camera(context.load_room(), body.camera).lens or nominal_lens
        pixels = np.reshape(body.image, (-1, 2)) * lens.size
        fit = solve_pose(lens, pixels, np.reshape(body.floor, (-1, 2)))
        pose = pose_to_raw_config(fit.pose)
        return {"pose": pose, "residuals": fit.residuals, "rms_residual": fit.rms_residual}

    @blueprint.post("")
    def save_poses() -> JsonObject:
        body = validate_config(_SaveRequest, read_json_body())
        with context.save_lock:
            update_room_file(
                context.room_path, lambda raw_config, room: [_apply_poses(raw_config, room, body)]
            )
        return {}

    return blueprint


def _list_placeable_cameras(room: RoomConfig) -> list[str]:
    """Return the cameras that do not take their pose from TF."""
    return [n for n, item in room.cameras.items() if item.pose or item.source or not room.frame_id]


def _get_camera(room: RoomConfig, name: str) -> CameraConfig:
    if name not in (names := _list_placeable_cameras(room)):
        raise InputError(f"camera {name!r} cannot be placed; expected one of {', '.join(names)}")
    return room.cameras[name]


def _describe_camera(room: RoomConfig, name: str) -> JsonObject:
    camera = room.cameras[name]
    return {
        "name": name,
        "pose": pose_to_raw_config(camera.pose or UNCALIBRATED_POSE),
        "is_unplaced": name in room.unplaced_cameras,
        "is_manual": camera.has_manual_pose,
        "is_measured": name in room.measured_poses,
    }


def _apply_poses(raw_config: RawConfig, room: RoomConfig, body: _SaveRequest) -> RawConfig:
    poses = {name: config.to_pose() for name, config in body.poses.items()}
    sections = {}
    if poses and (name := room.sole_camera):
        camera = room.cameras[name]
        if not camera.pose:  # it would no longer be counted once another camera has a pose
            poses.setdefault(name, UNCALIBRATED_POSE)
        if body.moves_shapes and name in poses:
            lens = camera.lens or Lens.from_image_size(NOMINAL_IMAGE_SIZE)
            sections = move_floor_shapes(raw_config, room, name, Projection(lens, poses[name]))
    cameras = dict(raw_config["cameras"])
    for name, pose in poses.items():
        _get_camera(room, name)
        cameras[name] = cameras[name] | {"pose": pose_to_raw_config(pose) | {"manual": True}}
    return raw_config | sections | {"cameras": cameras}
