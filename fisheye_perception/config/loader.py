"""Loading, validating and reloading YAML files. Errors never quote a line, which may be secret."""

import codecs
import math
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.composer import Composer
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.events import AliasEvent
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode
from ruamel.yaml.resolver import VersionedResolver
from ruamel.yaml.scanner import Scanner
from ruamel.yaml.tokens import ScalarToken

from fisheye_perception.config.base import BaseConfig
from fisheye_perception.config.base import RawConfig as RawConfig
from fisheye_perception.config.room import SHAPE_KEYS, RoomConfig
from fisheye_perception.config.snapshot import read_snapshot, write_snapshot
from fisheye_perception.errors import InputError, format_validation_error, prefix_errors
from fisheye_perception.faults import Fault, FaultCode
from fisheye_perception.files import read_bytes_limited, read_file_version

MAX_FILE_BYTES = 2**20
MAX_ALIAS_CHARACTERS = 2**18  # the expanded length of all aliases in a file
_ENCODING_BY_BOM = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}
_RELOADABLE_FIELDS = ("capacity", "desk_hold", "desk_radius", "floor_plan", "working_hours")


class _FlowScanner(Scanner):
    """Ends a plain key at the colon in `{floor:[1]}` and `{mask:}`, as the YAML spec requires."""

    def scan_plain(self) -> ScalarToken:
        token = super().scan_plain()
        if self.flow_level and len(token.value) > 1 and token.value.endswith(":"):
            token.value = token.value[:-1].rstrip()
            self.reader.pointer -= 1
            self.reader.index -= 1
            self.reader.column -= 1
        return token


class _StringResolver(VersionedResolver):
    """Leaves scalars as strings for the models to convert, so `no` and `010` stay as written."""

    def add_version_implicit_resolver(self, version: Any, tag: str, *rule: object) -> None:  # noqa: ANN401
        """Register the implicit tags of null and `<<` only."""
        if tag.endswith((":null", ":merge")):
            super().add_version_implicit_resolver(version, tag, *rule)


class _LimitedComposer(Composer):
    """Limits alias expansion, by which a few lines can describe gigabytes."""

    def __init__(self, loader: YAML) -> None:
        super().__init__(loader)
        self._expanded_length = 0.0
        self._alias_length = 0.0
        self._anchor_lengths: dict[str, float] = {}

    def compose_node(self, parent: Node | None, index: object) -> Node:
        event = self.parser.peek_event()
        if isinstance(event, AliasEvent):
            node = super().compose_node(parent, index)
            length = self._anchor_lengths.get(event.anchor, math.inf)  # infinite if recursive
            self._expanded_length += length
            self._alias_length += length
            if self._alias_length > MAX_ALIAS_CHARACTERS:
                problem = f"aliases repeat more than the limit of {MAX_ALIAS_CHARACTERS >> 10} KB"
                raise MarkedYAMLError(problem=problem, problem_mark=event.start_mark)
            return node
        if event.anchor in self.anchors:  # the library's warning would quote the line
            raise MarkedYAMLError(problem="the anchor is repeated", problem_mark=event.start_mark)
        start_length = self._expanded_length
        node = super().compose_node(parent, index)
        self._expanded_length += len(getattr(event, "value", "")) + len(", ")
        if event.anchor:
            self._anchor_lengths[event.anchor] = self._expanded_length - start_length
        return node


class _StrictConstructor(SafeConstructor):
    """Reports bad tags and repeated keys by line, without their values."""

    def construct_object(self, node: Node, deep: bool = False) -> object:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError):
            problem = "the value does not match its `!!` tag"
            raise MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None

    def flatten_mapping(self, node: MappingNode) -> None:
        keys = set()
        for key, _ in node.value:
            if not isinstance(key, ScalarNode) or key.value in keys:
                problem = f"`{key.value}` is repeated" if isinstance(key.value, str) else "bad key"
                raise MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            keys.add(key.value)
        super().flatten_mapping(node)
        # A mapping is flattened again whenever it is merged, so overridden keys must go.
        node.value = list({key.value: (key, value) for key, value in node.value}.values())


def read_text(path: Path, max_bytes: int = MAX_FILE_BYTES) -> tuple[str, str]:
    """Return a file's text, with its byte order mark and line endings, and its encoding."""
    content = read_bytes_limited(path, max_bytes)
    encoding = _ENCODING_BY_BOM.get(content[:2], "utf-8")
    try:
        return content.decode(encoding), encoding
    except UnicodeError:
        raise InputError(f"{path}: not UTF-8 text; save it as UTF-8") from None


def create_yaml(composer_type: type[Composer] = _LimitedComposer) -> YAML:
    """Return a reader and writer whose scalars are all strings or null."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Scanner = _FlowScanner
    yaml.Resolver = _StringResolver
    yaml.Composer = composer_type
    yaml.Constructor = _StrictConstructor
    yaml.width = 10**7
    return yaml


def parse_yaml(text: str) -> Any:  # noqa: ANN401
    """Parse YAML to dicts, lists, strings and None. An empty document is an empty dict."""
    try:
        document = create_yaml().load(text)
    except MarkedYAMLError as error:
        line_number = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = "; replace the file's no-break spaces" if "\xa0" in text else ""
        raise InputError(f"line {line_number}: {error.problem}{hint}") from None
    except YAMLError:
        raise InputError("not UTF-8 text; save it as UTF-8") from None
    except (AssertionError, KeyError, ValueError, OverflowError):
        raise InputError("invalid `%YAML` version, `!!` tag or `\\U` escape") from None
    except RecursionError:
        raise InputError("nested too deeply") from None
    return {} if document is None else document


def _read_launched_text(path: Path) -> str:
    """Return the text that the launch read first. Outside a launch, that is the file's."""
    if (text := read_snapshot(path, "launched")) is None:
        text, _ = read_text(path)
        write_snapshot(path, "launched", text)
    return text


def read_yaml(path: Path, *, from_snapshot: bool = False) -> Any:  # noqa: ANN401
    """Read a file, or with `from_snapshot` the launch's copy of it. Errors name the file."""
    text = _read_launched_text(path) if from_snapshot else read_text(path)[0]
    with prefix_errors(str(path)):
        return parse_yaml(text)


def validate_config[T: BaseConfig](
    model_type: type[T], raw_config: RawConfig, **context: object
) -> T:
    """Validate `raw_config`, raising InputError for the first error."""
    try:
        return model_type.model_validate(raw_config, context=context)
    except ValidationError as error:
        raise InputError(format_validation_error(error)) from None


def is_building_config(raw_config: object) -> bool:
    """Return whether parsed YAML is a building file, and not a room file."""
    return isinstance(raw_config, dict) and "rooms" in raw_config and not raw_config.get("cameras")


def parse_room_config(
    raw_config: RawConfig, directory: Path, *, stem: str = "room", allow_uncalibrated: bool = False
) -> RoomConfig:
    """Validate a room, resolving paths against `directory`. `stem` names the default history."""
    if is_building_config(raw_config):
        raise InputError(
            "is a building file, but one of its room files is expected here; a building is for "
            "`fisheye check`, `serve`, `report` and building.launch.py"
        )
    context = {"directory": directory, "stem": stem, "allow_uncalibrated": allow_uncalibrated}
    return validate_config(RoomConfig, raw_config, **context)


def load_room_config(
    path: Path | str, *, allow_uncalibrated: bool = False, from_snapshot: bool = False
) -> RoomConfig:
    """Load a room file, resolving its relative paths against the file's directory.

    With `allow_uncalibrated`, a room that cannot be counted for lack of a calibration is accepted.
    With `from_snapshot`, a launched process gets the text that its launch read.
    Raises InputError, which names the file and the first invalid key.
    """
    path = Path(path)
    text = _read_launched_text(path) if from_snapshot else read_text(path)[0]
    return _parse_room_text(text, path, allow_uncalibrated)


def _parse_room_text(text: str, path: Path, allow_uncalibrated: bool = False) -> RoomConfig:
    with prefix_errors(str(path)):
        return parse_room_config(
            parse_yaml(text),
            path.absolute().parent,
            stem=path.stem,
            allow_uncalibrated=allow_uncalibrated,
        )


def is_room_file(argument: str) -> bool:
    """Return whether a command-line argument has a YAML file's extension."""
    return argument.lower().endswith((".yaml", ".yml"))


def _copy_reloadable_fields(saved: RoomConfig, running: RoomConfig) -> RoomConfig:
    """Return `running` with the values of `saved` that need no restart. Both have equal cameras."""
    pairs = [(name, camera, saved.cameras[name]) for name, camera in running.cameras.items()]
    # A pose is only valid with its lens, and TF subscriptions are made at the start.
    can_apply_poses = saved.frame_id == running.frame_id and all(
        old.lens_config == new.lens_config
        and (old.source or not saved.frame_id or bool(old.pose_config) == bool(new.pose_config))
        for _, old, new in pairs
    )
    camera_keys = ["exclude", "pose_config"] if can_apply_poses else ["exclude"]
    cameras = {
        name: old.model_copy(update={key: getattr(new, key) for key in camera_keys})
        for name, old, new in pairs
    }
    # Floor shapes can have moved with the poses.
    shape_keys = SHAPE_KEYS if can_apply_poses or saved.poses == running.poses else ()
    fields = {key: getattr(saved, key) for key in (*_RELOADABLE_FIELDS, *shape_keys)}
    return running.model_copy(update={"cameras": cameras, **fields})


class ConfigReloader:
    """Applies edits of shapes, exclusions, poses and `_RELOADABLE_FIELDS` to a running room.

    `room` is the configuration in effect, renamed to `room_name` if that is given. `fault` is set
    while the file is invalid or has changes that need a restart. Under a launch, it starts from
    the launch's text and the edits applied since, so that a respawned node equals its peers.
    """

    def __init__(self, path: Path, room_name: str = "", node_namespace: str = "") -> None:
        self._path = path
        self._room_name = room_name
        self._node_namespace = node_namespace
        self._file_version: tuple[int, ...] | None = None
        self.room = self._qualify_room(load_room_config(path, from_snapshot=True))
        self.fault: Fault | None = None
        if (applied_text := read_snapshot(path, "applied")) is not None:
            self._apply_text(applied_text)
        self.reload()

    def reload(self) -> bool:
        """Load the file if it was modified, and return whether `room` changed."""
        file_version = read_file_version(self._path)
        if file_version == self._file_version:
            return False
        self._file_version = file_version
        previous = self.room
        try:
            text, _ = read_text(self._path)
            if self._apply_text(text):
                write_snapshot(self._path, "applied", text)
        except InputError as error:
            message = "the edited room file is invalid and was not applied; run `fisheye check`"
            self.fault = Fault(FaultCode.CONFIG_INVALID, message, detail=str(error))
        return self.room != previous

    def _qualify_room(self, room: RoomConfig) -> RoomConfig:
        return room.with_name(self._room_name).with_node_namespace(self._node_namespace)

    def _apply_text(self, text: str) -> bool:
        """Apply the reloadable fields, and return whether `room` changed."""
        saved = self._qualify_room(_parse_room_text(text, self._path))
        previous = self.room
        if saved.cameras.keys() == previous.cameras.keys():
            self.room = _copy_reloadable_fields(saved, previous)
        message = "the room file has changes that need a restart"
        self.fault = None if saved == self.room else Fault(FaultCode.CONFIG_INVALID, message)
        return self.room != previous
