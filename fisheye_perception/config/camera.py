"""A camera's source, lens and pose."""

import re
from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

from fisheye_perception.config.base import BaseConfig, Host, Location, RawConfig, require_any_key
from fisheye_perception.config.detections import DetectionTopicConfig
from fisheye_perception.config.secrets import get_url_scheme
from fisheye_perception.config.zones import MAX_COORDINATE_METERS, ImagePolygon, ShapesByName
from fisheye_perception.geometry.lens import DEFAULT_LENS_MODEL, Lens, LensModel
from fisheye_perception.geometry.pose import Pose
from fisheye_perception.timing import MAX_RATE, MIN_RATE

MIN_CAMERA_HEIGHT_METERS = 1.5
MAX_CAMERA_HEIGHT_METERS = 30.0
DEFAULT_FREEZE_TIMEOUT_SECONDS = 12.0
TOPIC_PATTERN = re.compile(r"/?[A-Za-z_]\w*(/[A-Za-z_]\w*)*", re.ASCII)

Rate = Annotated[float, Field(ge=MIN_RATE, le=MAX_RATE)]


class LensConfig(BaseConfig):
    """Intrinsic calibration, in pixels of an image of `size`. It has the fields of `Lens`."""

    size: tuple[PositiveInt, PositiveInt] = Field(
        description="Width and height of the calibrated images. Other sizes are rescaled; another "
        "aspect ratio is an error."
    )
    center: tuple[float, float] = Field(
        alias="centre",
        description="Principal point, in pixels from the top left corner: OpenCV's `cx` and `cy` "
        "plus 0.5.",
    )
    focal: tuple[PositiveFloat, PositiveFloat] = Field(
        description="Horizontal and vertical focal length, in pixels per radian. For a 180-degree "
        "lens, about the image circle's diameter / 3.14."
    )
    distortion: tuple[float, ...] = Field(
        default=(),
        max_length=4,
        description="Radial coefficients k1 to k4: in the default model, OpenCV's fisheye ones.",
    )
    model: LensModel = Field(
        default=DEFAULT_LENS_MODEL,
        description="`kannala-brandt`, `equidistant`, `equisolid` or `unified`.",
    )
    xi: float = Field(
        default=0.0,
        ge=0,
        le=100,
        description="Required by `unified`, and only by it: above 0, up to 100.",
    )

    @model_validator(mode="after")
    def _validate_xi(self) -> Self:
        if (self.model == "unified") != (self.xi > 0):
            raise ValueError("`model: unified` needs an `xi` above 0, and no other model takes one")
        return self


class PoseConfig(BaseConfig):
    """Extrinsic calibration in the floor frame, in meters and degrees, as in `Pose`."""

    position: tuple[float, float, float] = Field(
        description="x, y and the height above the floor, which is 1.5 to 30."
    )
    roll: float = Field(default=0.0, description="Rotation about the room's x axis, applied first.")
    pitch: float = Field(default=0.0, description="Rotation about its y axis, applied second.")
    yaw: float = Field(default=0.0, description="Rotation about its z axis (up), applied last.")
    is_manual: bool = Field(
        default=False,
        alias="manual",
        description="Set by the dashboard: the pose is approximate, so the fusion allows for its "
        "error, and the camera needs no `lens`.",
    )

    def to_pose(self) -> Pose:
        """Return the geometry, without `manual`."""
        return Pose(self.position, self.yaw, self.pitch, self.roll)

    @field_validator("position")
    @classmethod
    def _validate_position(cls, position: tuple[float, ...]) -> tuple[float, ...]:
        if max(map(abs, position[:2])) > MAX_COORDINATE_METERS:
            raise ValueError(f"x and y must be within {MAX_COORDINATE_METERS:,.0f} meters of 0")
        if not MIN_CAMERA_HEIGHT_METERS <= position[2] <= MAX_CAMERA_HEIGHT_METERS:
            raise ValueError(
                f"the height is {position[2]:g}; expected {MIN_CAMERA_HEIGHT_METERS:g} to "
                f"{MAX_CAMERA_HEIGHT_METERS:g} meters"
            )
        return position


class CameraConfig(BaseConfig):
    """A camera's image source and, optionally, its calibration."""

    model_config = require_any_key("source", "topic", "detections")

    source: Location | None = Field(
        default=None,
        description="A video, an image, an image directory, an `rtsp`, `rtsps`, `http` or `https` "
        "URL, or a V4L2 device.",
    )
    topic: str | None = Field(
        default=None,
        description="Instead of `source`: another driver's `Image` or `CompressedImage` topic, "
        "reliable or best effort. A relative name is resolved in the launch's namespace.",
    )
    detections: DetectionTopicConfig | None = Field(
        default=None,
        description="Instead of `source`: another detector's boxes. The camera gets no driver or "
        "detector.",
    )
    ca_file: Location | None = Field(
        default=None,
        description="For `rtsps` and `https`: PEM certificates to trust instead of the system's; "
        "may be self-signed.",
    )
    verify: bool = Field(
        default=True,
        description="`false` accepts any certificate, so an impostor can read the password.",
    )
    fps: Rate | None = Field(
        default=None,
        description="Frame rate of an image directory, a snapshot URL, or a video file that "
        "states none. Default: `rate`.",
    )
    freeze_timeout: float = Field(
        default=DEFAULT_FREEZE_TIMEOUT_SECONDS,
        ge=0,
        le=86400,
        alias="frozen_after",
        description="Seconds of identical images after which the camera is frozen; 0 disables it.",
    )
    skip_static_frames: bool = Field(
        default=True,
        description="For RTSP: decode only key frames while nothing moves, and repeat them. "
        "`false` decodes every frame.",
    )
    hwaccel: Literal["cuda", "vaapi", "drm"] | None = Field(
        default=None,
        description="Decodes a live camera in hardware: `cuda`, `vaapi` or `drm`. Default: the "
        "CPU.",
    )
    mask: Location | None = Field(
        default=None,
        description="An image of any size. Boxes centered on a black or transparent pixel are "
        "dropped.",
    )
    exclude: ShapesByName[ImagePolygon] = Field(
        default_factory=dict,
        description="Polygons by name, in normalized image coordinates, whose boxes are dropped.",
    )
    host: Host | None = Field(
        default=None, description="The machine that reads this camera. Default: the room's `host`."
    )
    lens_config: LensConfig | None = Field(
        default=None,
        alias="lens",
        description="Intrinsic calibration. Default: the CameraInfo of a `topic`, else 180 degrees "
        "across the image's shorter side.",
    )
    pose_config: PoseConfig | None = Field(
        default=None,
        alias="pose",
        description="Extrinsic calibration. Of several cameras, one without it is not counted. "
        "Default with a `topic` and the room's `frame_id`: from TF.",
    )

    @property
    def lens(self) -> Lens | None:
        """The calibrated lens."""
        return Lens(**vars(self.lens_config)) if self.lens_config else None

    @property
    def pose(self) -> Pose | None:
        """The calibrated pose."""
        return self.pose_config.to_pose() if self.pose_config else None

    @property
    def has_manual_pose(self) -> bool:
        """Whether the pose was placed by hand, and not measured."""
        return bool(self.pose_config and self.pose_config.is_manual)

    @property
    def can_locate(self) -> bool:
        """Whether it has a pose, and awaits no lens. The nominal one serves a fisheye `source`."""
        return bool(self.pose_config and (self.lens_config or self.source or self.has_manual_pose))

    @property
    def is_calibrated(self) -> bool:
        """Whether the camera has both a lens and a pose."""
        return bool(self.lens_config and self.pose_config)

    @property
    def has_camera_info(self) -> bool:
        """Whether a CameraInfo topic can give the lens."""
        return bool(self.topic or (self.detections and self.detections.camera_info))

    def has_calibration_source(self, *, uses_tf: bool) -> bool:
        """Return whether the room file, CameraInfo and TF can give what `can_locate` needs."""
        has_pose = self.pose_config or (uses_tf and not self.source)
        return self.can_locate or bool(has_pose and (self.lens_config or self.has_camera_info))

    def with_calibration(self, lens: Lens | None, pose: Pose | None) -> Self:
        """Return a copy with the given parts, which are rounded as in a room file."""
        changes: dict[str, BaseConfig] = {}
        if lens:
            changes["lens_config"] = LensConfig.model_validate(lens_to_raw_config(lens))
        if pose:
            changes["pose_config"] = PoseConfig.model_validate(pose_to_raw_config(pose))
        return self.model_copy(update=changes)

    @field_validator("topic")
    @classmethod
    def _validate_topic(cls, topic: str | None) -> str | None:
        if topic is not None and not TOPIC_PATTERN.fullmatch(topic):
            raise ValueError("must be a ROS topic, such as /usb_cam/image_raw")
        return topic

    @model_validator(mode="after")
    def _validate_source(self) -> Self:
        if sum(value is not None for value in (self.source, self.topic, self.detections)) != 1:
            raise ValueError("needs either `source` or `topic` or `detections`, and only one")
        if self.ca_file and get_url_scheme(self.source or "") in ("rtsp", "http"):
            raise ValueError("`ca_file` is for TLS, so `source` must be rtsps:// or https://")
        return self


def lens_to_raw_config(lens: Lens) -> RawConfig:
    """Return the value of a camera's `lens` key, rounded and without defaults."""
    raw_config = {
        "size": [int(length) for length in lens.size],
        "centre": [_round_number(value, 2) for value in lens.center],
        "focal": [_round_number(value, 2) for value in lens.focal],
        "distortion": [float(f"{value:.6g}") for value in lens.distortion],
        "model": lens.model if lens.model != DEFAULT_LENS_MODEL else None,
        "xi": _round_number(lens.xi, 6),
    }
    return {key: value for key, value in raw_config.items() if value}


def pose_to_raw_config(pose: Pose) -> RawConfig:
    """Return the value of a camera's `pose` key, rounded to 1 mm and 0.01 degrees."""
    angles = {name: _round_number(getattr(pose, name), 2) for name in ("yaw", "pitch", "roll")}
    return {"position": [_round_number(value, 3) for value in pose.position], **angles}


def _round_number(value: float, digits: int) -> float:
    return round(float(value), digits) + 0.0  # the addition converts -0.0 to 0.0
