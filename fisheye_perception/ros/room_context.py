"""A node's room: its configuration with the parameters applied, and its pause."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from rcl_interfaces.msg import (
    FloatingPointRange,
    IntegerRange,
    ParameterDescriptor,
)
from rclpy.parameter import Parameter
from std_msgs.msg import Bool

from fisheye_perception.bags.topics import get_topic_name
from fisheye_perception.config.base import RawConfig
from fisheye_perception.config.camera import CameraConfig
from fisheye_perception.config.fusion import FUSION_KEYS_BY_METHOD
from fisheye_perception.config.loader import ConfigReloader, parse_room_config, validate_config
from fisheye_perception.config.room import MIN_SCORE_LIMIT, ModelConfig, RoomConfig
from fisheye_perception.errors import InputError, prefix_errors
from fisheye_perception.faults import Fault, FaultCode
from fisheye_perception.live.pause import PauseMarker, PauseStore
from fisheye_perception.ros.nodes.base import BaseNode
from fisheye_perception.ros.parameters import (
    declare_config_keys,
    declare_parameter,
    refuse_overrides,
)
from fisheye_perception.ros.process import read_restart_state, update_restart_state
from fisheye_perception.ros.qos import LATCHED

RELOAD_INTERVAL_SECONDS = 1.0
STANDALONE_CAMERA_NAME = "camera"
_FILE_ONLY_KEYS = ("fusion.method", "fusion.features", "fusion.ctl")


@dataclass(frozen=True)
class _StaticRoom:
    """Replaces `ConfigReloader` in a node without a room file."""

    room: RoomConfig
    fault: Fault | None = None

    def reload(self) -> bool:
        return False


def _get_camera_key_name(key: str) -> str:
    return CameraConfig.model_fields[key].alias or key


def _declare_standalone_room(
    node: BaseNode, room_keys: Iterable[str], camera_keys: Iterable[str]
) -> RoomConfig:
    """Return a room of one camera on the topic `image`, with these keys from parameters."""
    raw_camera: RawConfig = {"topic": "/image"}
    raw_room = {"cameras": {STANDALONE_CAMERA_NAME: raw_camera}, "history": False}
    defaults = parse_room_config(raw_room, Path.cwd())
    raw_room |= declare_config_keys(node, defaults, room_keys)
    raw_camera |= declare_config_keys(node, defaults.cameras[STANDALONE_CAMERA_NAME], camera_keys)
    raw_camera["topic"] = "image"
    with prefix_errors("parameters"):
        return parse_room_config(raw_room, Path.cwd()).as_standalone(node.get_namespace())


class RoomContext:
    """A node's room: its configuration with the parameters applied, and its pause.

    With `standalone_keys`, the node also runs without a room file. Those keys, and the camera's
    `standalone_camera_keys`, are then parameters.
    """

    def __init__(
        self,
        node: BaseNode,
        standalone_keys: Sequence[str] = (),
        standalone_camera_keys: Sequence[str] = (),
    ) -> None:
        self._node = node
        declare = node.declare_read_only_parameter
        self._reloader: ConfigReloader | _StaticRoom
        if standalone_keys:
            path = declare("config", "", "The room file. Without one, parameters replace it.")
        else:
            path = str(node.declare_config_path("room"))
        self.path = Path(path)
        if path:
            keys = [*standalone_keys, *map(_get_camera_key_name, standalone_camera_keys)]
            refuse_overrides(node, keys, "with `config`, set that key in the room file")
            name = declare("room", "", "Replaces the room's name in topics.")
            self._reloader = ConfigReloader(self.path, name, node.get_namespace())
        else:
            room = _declare_standalone_room(node, standalone_keys, standalone_camera_keys)
            self._reloader = _StaticRoom(room)
        self.config = self._reloader.room.without_withheld_outputs()
        self.withheld_outputs = self._reloader.room.withheld_outputs
        self.is_paused = bool(read_restart_state().get("is_paused"))
        self._pause_marker = PauseMarker(self.path, self.config.qualified_name)
        self.pause_store: PauseStore | None = None
        self._awaits_pause_state = False
        self._pause_callbacks: list[Callable[[], None]] = []
        self._overrides: dict[str, float | None] = {}
        self._static_overrides: RawConfig = {}
        self._changed_parameters: set[str] = set()
        node.hardware_id = self.config.qualified_name
        node.fault_sources.append(self._get_faults)

    def declare_camera_names(self, *, allow_several: bool = False) -> list[str]:
        """Declare `camera`, and return the names in it. The node must `subscribe_to_pause`."""
        camera_names = list(self.config.cameras)
        if self.config.is_standalone:
            return camera_names
        node, first_name = self._node, camera_names[0]
        if allow_several:
            default = (self.config.image_cameras or camera_names)[:1]
            selected_names = node.declare_list_parameter("camera", default, "The cameras' names.")
        else:
            selected_names = [node.declare_read_only_parameter("camera", first_name, "The camera.")]
        if not selected_names or not set(selected_names) <= set(camera_names):
            value = ",".join(selected_names)
            raise InputError(f"parameter `camera` is {value!r}; the room has {camera_names}")
        # A frame could precede the fusion's message, and only the fusion's host has the marker.
        self._awaits_pause_state = self.config.is_remote(selected_names[0])
        self.is_paused = self.is_paused or self._awaits_pause_state or self._pause_marker.exists()
        return selected_names

    def declare_keys(self, section_name: str) -> None:
        """Declare read-only parameters for the keys of `tracker`, `fusion` or `model`."""
        if section_name == "model":
            section = ModelConfig.model_construct(
                **self.config.model_dump(include=set(ModelConfig.model_fields))
            )
            prefix = ""
        else:
            section = getattr(self.config, section_name)
            prefix = f"{section_name}."
        # The detectors' features depend on the other keys of `fusion`.
        keys = [key for key in type(section).model_fields if prefix + key not in _FILE_ONLY_KEYS]
        changes = declare_config_keys(self._node, section, keys, prefix)
        self._changed_parameters |= {prefix + key for key in changes}
        if section_name == "fusion":
            self._refuse_unused_fusion_keys()
        if changes:
            with prefix_errors("parameters"):
                raw_section = section.model_dump(exclude_unset=True) | changes
                section = validate_config(type(section), raw_section, directory=Path.cwd())
            self._static_overrides |= {section_name: section} if prefix else vars(section)
            self._apply_overrides([])

    def refuse_parameters(self, names: Iterable[str], reason: str) -> None:
        """Raise InputError if one of these parameters differs from the room's value."""
        if changed_names := sorted(self._changed_parameters.intersection(names)):
            raise InputError(f"parameter `{changed_names[0]}` has no effect: {reason}")

    def declare_override(self, key: str, max_value: float, description: str) -> None:
        """Declare a dynamic parameter that overrides a numeric key of the room. 0 means None."""
        descriptor = ParameterDescriptor(description=description)
        if isinstance(max_value, int):
            descriptor.integer_range = [IntegerRange(to_value=max_value)]
        else:
            descriptor.floating_point_range = [FloatingPointRange(to_value=max_value)]
        default = type(max_value)(getattr(self.config, key) or 0)
        self._overrides[key] = None
        if declare_parameter(self._node, key, default, descriptor) != default:
            self._changed_parameters.add(key)
        if (value := read_restart_state().get(self._get_state_key(key))) is not None:
            self._node.set_parameters([Parameter(key, value=value)])
        self._apply_overrides([self._node.get_parameter(key)])

    def monitor_config(self, on_change: Callable[[], None]) -> None:
        """Call `on_change` when the room file or a dynamic parameter has changed `config`."""

        def on_parameters(parameters: list[Parameter]) -> None:
            overrides = (parameter for parameter in parameters if parameter.name in self._overrides)
            update_restart_state(**{self._get_state_key(p.name): p.value for p in overrides})
            if self._apply_overrides(parameters):
                on_change()

        def reload() -> None:
            previous_capacity = self._reloader.room.capacity
            if self._reloader.reload():
                capacity = self._reloader.room.capacity
                if capacity != previous_capacity and "capacity" in self._overrides:
                    self._node.set_parameters([Parameter("capacity", value=capacity or 0)])
                on_parameters([])

        self._node.add_post_set_parameters_callback(on_parameters)
        self._node.create_steady_timer(RELOAD_INTERVAL_SECONDS, reload)

    def reload_config(self) -> None:
        """Apply the room file's edits to `config`, in a node that does not `monitor_config`."""
        if self._reloader.reload():
            self._apply_overrides([])

    def persist_pause(self) -> None:
        """Load the pause of an earlier launch, and make `set_paused` store it for later ones."""
        self.pause_store = PauseStore(self._pause_marker)
        self._node.exit_stack.callback(self.pause_store.close)
        self.is_paused = self.is_paused or self._pause_marker.exists()

    def add_pause_callback(self, callback: Callable[[], None]) -> None:
        """Call `callback` whenever `is_paused` has changed."""
        self._pause_callbacks.append(callback)

    def set_paused(self, is_paused: bool) -> None:
        """Save the pause too: after a respawn, a frame can precede the latched topic's message."""
        has_changed = is_paused != self.is_paused
        self.is_paused = is_paused
        self._awaits_pause_state = False
        update_restart_state(is_paused=is_paused)
        if self.pause_store:
            self.pause_store.store(is_paused)
        for callback in self._pause_callbacks if has_changed else ():
            callback()

    def subscribe_to_pause(
        self, camera_name: str | None = None, on_change: Callable[[Bool], None] | None = None
    ) -> None:
        """Follow the fusion's pause, or for a remote camera the copy that its tracker relays."""

        def on_message(message: Bool) -> None:
            self.set_paused(message.data)
            if on_change:
                on_change(message)

        prefix = [camera_name] if camera_name and self.config.is_remote(camera_name) else []
        topic = get_topic_name(self.config, *prefix, "paused")
        self._node.create_subscription(Bool, topic, on_message, LATCHED)

    def _refuse_unused_fusion_keys(self) -> None:
        for method, keys in FUSION_KEYS_BY_METHOD.items():
            names = [f"fusion.{key}" for key in keys]
            if method != self.config.fusion.method:
                self.refuse_parameters(names, f"the room's `fusion.method` is not `{method}`")
            if len(self.config.cameras) == 1:
                self.refuse_parameters(names, "the room has a single camera")

    def _get_state_key(self, key: str) -> str:
        """The room file's value is included, so that editing it also replaces a saved override."""
        return f"{self._node.get_fully_qualified_name()}/{key}={getattr(self._reloader.room, key)}"

    def _apply_overrides(self, parameters: list[Parameter]) -> bool:
        for parameter in parameters:
            if parameter.name in self._overrides:
                value = parameter.value
                self._overrides[parameter.name] = max(value, MIN_SCORE_LIMIT) if value else None
        previous_config = self.config
        update = self._static_overrides | self._overrides | dict.fromkeys(self.withheld_outputs)
        self.config = self._reloader.room.model_copy(update=update)
        return self.config != previous_config

    def _get_faults(self) -> list[Fault]:
        fault = self._reloader.fault
        if self._awaits_pause_state:
            message = f"paused until the fusion on {self.config.host} is reachable"
            fault = Fault(FaultCode.HOST_UNREACHABLE, message)
        elif self.is_paused:
            fault = Fault(FaultCode.PAUSED, f"paused by {get_topic_name(self.config, 'pause')}")
        return list(filter(None, [fault, self.pause_store.fault if self.pause_store else None]))
