"""The room file's top-level model, with its detection settings."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    PrivateAttr,
    ValidationInfo,
    field_validator,
    model_validator,
)

from fisheye_perception.config import namespaces
from fisheye_perception.config.base import (
    BaseConfig,
    Host,
    Name,
    NullAsEmpty,
    Toggle,
    resolve_location,
)
from fisheye_perception.config.camera import CameraConfig, Rate
from fisheye_perception.config.desks import (
    DEFAULT_HOLD,
    DEFAULT_RADIUS_METERS,
    DeskRadius,
    DesksByName,
    HoldTime,
)
from fisheye_perception.config.floor_plan import FloorPlanConfig
from fisheye_perception.config.fusion import FusionConfig
from fisheye_perception.config.outputs import (
    BacnetConfig,
    DashboardConfig,
    HistoryConfig,
    MqttConfig,
)
from fisheye_perception.config.secrets import is_live
from fisheye_perception.config.tracker import TrackerSettings
from fisheye_perception.config.working_hours import DEFAULT_WORKING_HOURS, WorkingHoursText
from fisheye_perception.config.zones import (
    Capacity,
    LineConfig,
    ShapeConfig,
    ShapesByName,
    ZoneConfig,
)
from fisheye_perception.errors import InputError
from fisheye_perception.geometry.pose import Pose
from fisheye_perception.timing import DEFAULT_RATE

FORMAT_VERSION = 1
MAX_CAMERAS = 32  # three processes each, of the 120 that DDS allows per domain and machine
DEFAULT_MODEL = "compact"
MODEL_NAMES = (DEFAULT_MODEL, "compact-float", "accurate")
DEFAULT_RAPID_SIZE = 1024
MAX_REPP_DELAY = 15  # seconds; REPP links no further
MIN_SCORE_LIMIT = 0.001
SHAPE_KEYS = ("zones", "lines", "desks")
OUTPUT_NAMES = ("history", "dashboard", "mqtt", "bacnet")
LIVE_OUTPUT_NAMES = ("history", "mqtt", "bacnet")  # their readers take a count as the real room's

Device = Literal["cpu", "cuda"]
Aggregation = Literal["fa", "fgfa"]


def is_onnx(path: Path) -> bool:
    """Return whether a model file is ONNX; any other is read as a PyTorch checkpoint."""
    return path.suffix.lower() == ".onnx"


def describe_withheld_outputs(names: list[str]) -> str:
    """Return why the outputs in `RoomConfig.withheld_outputs` are off, and how to turn them on."""
    return (
        f"a `source` is a recording, so no count goes to {', '.join(names)}; "
        "set `recordings_as_live: true` to send them"
    )


class ModelConfig(BaseConfig):
    """The detection model and how it runs."""

    model: str = Field(
        default=DEFAULT_MODEL,
        description="`compact`, `compact-float`, `accurate`, or a model's path.",
    )
    device: Device | None = Field(
        default=None,
        description="`cpu` or `cuda`. Default: the CPU for ONNX models, else CUDA if present.",
    )
    aggregation: Aggregation | None = Field(
        default=None, description="`fa` or `fgfa`, for a RAPiD checkpoint with feature aggregation."
    )
    rapid_size: Annotated[int, Field(ge=64, le=2048, multiple_of=32)] = Field(
        default=DEFAULT_RAPID_SIZE,
        description="RAPiD's input size: a multiple of 32, from 64 to 2048.",
    )


class RoomConfig(ModelConfig):
    """A validated room file. Its paths are absolute."""

    version: int = Field(
        default=FORMAT_VERSION,
        description="The file format's version.",
        json_schema_extra={"enum": [FORMAT_VERSION, str(FORMAT_VERSION)]},
    )
    name: Name = Field(default="room", description="The ROS namespace, and the default `frame_id`.")
    frame_id: Annotated[str, Field(pattern=r"^[^/\s]\S*$", max_length=255)] | None = Field(
        default=None,
        description="The TF frame of all positions, such as `map`, whose z is 0 at the floor. With "
        "it, a `topic` camera without a `pose` is looked up in TF. Default: `name`.",
    )
    rate: Rate = Field(
        default=DEFAULT_RATE, description="Frames per second sampled from each camera, 0.01 to 120."
    )
    loop: bool = Field(
        default=True,
        description="Whether recordings restart when the longest ends. `fisheye count` reads a "
        "room of recordings once.",
    )
    recordings_as_live: bool = Field(
        default=False,
        description="Send a launch's counts to the history, MQTT and BACnet even if a `source` is "
        "a file or directory.",
    )
    min_score: Annotated[float, Field(ge=MIN_SCORE_LIMIT, le=1)] | None = Field(
        default=None,
        description="The lowest detection score reported, 0.001 to 1. Default: adaptive.",
    )
    repp_delay: Annotated[float, Field(ge=0, le=MAX_REPP_DELAY)] | None = Field(
        default=None,
        description="Enables REPP, which delays boxes and counts by these seconds, 0 to 15.",
    )
    tracker: NullAsEmpty[TrackerSettings] = Field(
        default=TrackerSettings(), description="Each camera's tracker."
    )
    fusion: FusionConfig = Field(default=FusionConfig(), description="Cross-camera association.")
    cameras: dict[Name, CameraConfig] = Field(
        min_length=1, max_length=MAX_CAMERAS, description="1 to 32 cameras, by name."
    )
    capacity: Capacity | None = Field(
        default=None, description="The highest count in the room that raises no alert."
    )
    working_hours: WorkingHoursText = Field(
        default=DEFAULT_WORKING_HOURS,
        description="The local hours that reports headline, such as `Mon-Fri 8:30-18:00, Sat "
        "22-06`, or `always`.",
    )
    zones: ShapesByName[ZoneConfig] = Field(
        default_factory=dict, description="Polygons with their own count and dwell time, by name."
    )
    lines: ShapesByName[LineConfig] = Field(
        default_factory=dict, description="Segments whose crossings are counted, by name."
    )
    desks: DesksByName = Field(
        default_factory=dict, description="Up to 500 seats that are occupied or free, by name."
    )
    desk_hold: HoldTime = Field(
        default=DEFAULT_HOLD,
        description="How long a desk stays occupied after its person leaves, with a unit: `90 s`, "
        "`5 min` or `1 h`. 10 s to 24 h.",
    )
    desk_radius: DeskRadius = Field(
        default=DEFAULT_RADIUS_METERS,
        description="Meters from a desk within which a person can occupy it, 0.2 to 3.",
    )
    floor_plan: FloorPlanConfig | None = Field(
        default=None, description="A drawing behind the people, the zones and the heatmap."
    )
    host: Host | None = Field(
        default=None,
        description="The machine that runs the fusion. Required if a camera has a `host`.",
    )
    shared_detector: bool = Field(
        default=False, description="Run one detector process for all cameras."
    )
    vision_msgs: bool = Field(default=False, description="Also publish `vision_msgs` detections.")
    history: Toggle[HistoryConfig] = Field(
        default=None,
        validate_default=True,
        description="Counts stored in SQLite. On unless `false`.",
    )
    dashboard: Toggle[DashboardConfig] = Field(
        default=None, validate_default=True, description="The web dashboard. On unless `false`."
    )
    mqtt: Toggle[MqttConfig] = Field(
        default=None, description="MQTT and Home Assistant. Off by default."
    )
    bacnet: Toggle[BacnetConfig] = Field(
        default=None, description="A BACnet/IP device. Off by default."
    )

    _namespace: str = PrivateAttr(default="")
    _is_standalone: bool = PrivateAttr(default=False)

    @property
    def namespace(self) -> str:
        """The ROS namespace that contains the room's own, such as `/site`. The root is empty."""
        return self._namespace

    @property
    def qualified_name(self) -> str:
        """The name with its namespace, such as `site/room`, which identifies a running room."""
        return f"{self._namespace}/{self.name}"[1:]

    @property
    def is_standalone(self) -> bool:
        """Whether this configures one node without a room file, whose topics have no prefix."""
        return self._is_standalone

    @property
    def floor_frame(self) -> str:
        """The TF frame of all floor positions."""
        return self.frame_id or self.name

    @property
    def sole_camera(self) -> str | None:
        """The camera that counts alone, and so needs no calibration, if there is no `frame_id`.

        That is the only camera with a pose, or the first if none has one.
        """
        names = [name for name, camera in self.cameras.items() if camera.pose_config]
        return None if self.frame_id or len(names) > 1 else next(iter(names or self.cameras))

    @property
    def uncalibrated_cameras(self) -> list[str]:
        """The cameras that cannot count yet: the `unplaced_cameras`, and those that await ROS."""
        sole_camera = self.sole_camera
        return [
            n for n, camera in self.cameras.items() if n != sole_camera and not camera.can_locate
        ]

    @property
    def unplaced_cameras(self) -> list[str]:
        """The cameras that are not counted until the room file gives them a pose."""
        cameras = {name: self.cameras[name] for name in self.uncalibrated_cameras}
        return [
            name
            for name, camera in cameras.items()
            if not camera.pose_config and (camera.source or not self.frame_id)
        ]

    @property
    def shapes(self) -> list[ShapeConfig]:
        """All zones, lines and desks. Each `picture` shape names its `camera`."""
        return [shape for key in SHAPE_KEYS for shape in getattr(self, key).values()]

    @property
    def image_cameras(self) -> list[str]:
        """The cameras that have images, and not another detector's boxes."""
        return [name for name, camera in self.cameras.items() if not camera.detections]

    @property
    def input_paths(self) -> list[str | None]:
        """The files and URLs that the room reads, which no command may overwrite."""
        sources = [camera.source for camera in self.cameras.values()]
        masks = [camera.mask for camera in self.cameras.values()]
        drawing = self.floor_plan.image if self.floor_plan else None
        return [self.model, self.fusion.ctl, drawing, *sources, *masks]

    @property
    def poses(self) -> dict[str, Pose]:
        """The poses of the cameras that have one, by camera name."""
        return {name: pose for name, camera in self.cameras.items() if (pose := camera.pose)}

    @property
    def measured_poses(self) -> dict[str, Pose]:
        """The `poses` that are precise: not `manual`, and of a camera with a calibrated lens."""
        return {
            name: pose
            for name, pose in self.poses.items()
            if self.cameras[name].lens_config and not self.cameras[name].has_manual_pose
        }

    @property
    def hosts(self) -> set[str]:
        """The names of all the room's machines; empty if it names none."""
        return set(filter(None, [self.host, *map(self.get_camera_host, self.cameras)]))

    @property
    def withheld_outputs(self) -> list[str]:
        """The outputs that a launch leaves off, because a camera plays a recording."""
        sources = filter(None, (camera.source for camera in self.cameras.values()))
        # A udev alias such as /dev/ceiling can be unplugged, or on another host.
        is_real = all(is_live(source) or Path(source).parent == Path("/dev") for source in sources)
        if is_real or self.recordings_as_live:
            return []
        return [name for name in LIVE_OUTPUT_NAMES if getattr(self, name)]

    def without_withheld_outputs(self) -> Self:
        """Return the configuration that a launch runs."""
        return self.model_copy(update=dict.fromkeys(self.withheld_outputs))

    def with_name(self, name: str) -> Self:
        """Return a renamed copy, or this config if `name` is empty."""
        return self.model_copy(update={"name": name}) if name else self

    def with_namespace(self, namespace: str) -> Self:
        """Return a room file's configuration under a ROS namespace, which has its own history."""
        room = self.model_copy()
        room._namespace = namespaces.normalize_namespace(namespace)
        if not self.history:
            return room
        path = namespaces.qualify_path(self.history.path, room.namespace)
        return room.model_copy(update={"history": self.history.model_copy(update={"path": path})})

    def with_node_namespace(self, node_namespace: str) -> Self:
        """Return `with_namespace` for a node, which may be in its room's or camera's namespace."""
        own_names = [*(f"{self.name}/{name}" for name in self.cameras), self.name]
        return self.with_namespace(namespaces.get_parent_namespace(node_namespace, own_names))

    def as_standalone(self, node_namespace: str) -> Self:
        """Return a copy that `is_standalone`, with its topics in `node_namespace`."""
        room = self.with_namespace(node_namespace)
        room._is_standalone = True
        return room

    def require_images(self, alternative: str) -> None:
        """Raise InputError, which ends with `alternative`, if a camera has `detections`."""
        for name in self.cameras:
            if name not in self.image_cameras:
                raise InputError(f"cameras.{name}.detections: has no images; {alternative}")

    def get_camera_host(self, camera_name: str) -> str | None:
        """Return the machine that reads a camera, or None if the room names no hosts."""
        return self.cameras[camera_name].host or self.host

    def is_remote(self, camera_name: str) -> bool:
        """Return whether a camera is read on another machine than the fusion's."""
        return self.get_camera_host(camera_name) != self.host

    @model_validator(mode="before")
    @classmethod
    def _validate_version(cls, raw_config: object) -> object:
        """Runs first, because another version's keys would be reported as unknown."""
        expected = str(FORMAT_VERSION)
        if isinstance(raw_config, dict) and str(raw_config.get("version", expected)) != expected:
            raise ValueError(f"version: this release reads version {FORMAT_VERSION} only")
        return raw_config

    @field_validator("model")
    @classmethod
    def _resolve_model(cls, model: str, info: ValidationInfo) -> str:
        return model if model in MODEL_NAMES else resolve_location(model, info)

    @model_validator(mode="after")
    def _require_host(self) -> Self:
        if not self.host and any(camera.host for camera in self.cameras.values()):
            raise ValueError("host: is required if a camera has one; it names the fusion's machine")
        return self

    @field_validator(*SHAPE_KEYS)
    @classmethod
    def _resolve_shape_cameras(
        cls, shapes: dict[str, ShapeConfig], info: ValidationInfo
    ) -> dict[str, ShapeConfig]:
        if not (cameras := list(info.data.get("cameras", ()))):  # they are invalid
            return shapes
        for name, shape in shapes.items():
            if shape.camera and shape.camera not in cameras:
                raise ValueError(
                    f"{name!r} has `camera: {shape.camera}`; expected one of {', '.join(cameras)}"
                )
            if shape.image and not shape.camera:
                shapes[name] = shape.model_copy(update={"camera": cameras[0]})
        return shapes

    @model_validator(mode="after")
    def _validate_detection_topics(self) -> Self:
        for name, camera in self.cameras.items():
            output_topics = [f"{self.name}/{name}/{suffix}" for suffix in ("detections", "tracks")]
            if camera.detections and camera.detections.topic.lstrip("/") in output_topics:
                raise ValueError(
                    f"cameras.{name}.detections.topic: is an output of this camera; publish the "
                    "boxes on another topic"
                )
        return self

    @model_validator(mode="after")
    def _require_calibration(self, info: ValidationInfo) -> Self:
        """A `topic` camera can take its lens from CameraInfo, and its pose from TF."""
        if (info.context or {}).get("allow_uncalibrated"):
            return self
        unplaced_cameras = self.unplaced_cameras
        if len(unplaced_cameras) == len(self.cameras):
            raise ValueError(
                f"cameras.{unplaced_cameras[0]}.pose: is required, because positions are in "
                f"`{self.frame_id}`. Run `fisheye calibrate`, or give a camera its `pose`"
            )
        for name in self.uncalibrated_cameras:
            has_source = self.cameras[name].has_calibration_source(uses_tf=bool(self.frame_id))
            if not has_source and name not in unplaced_cameras:
                raise ValueError(
                    f"cameras.{name}.lens: is required, because another detector's camera need "
                    "not be a fisheye. Run `fisheye calibrate`, or set `detections.camera_info`"
                )
        return self
