"""The zone editor's data model, and the atomic saving of its changes to the room file."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationError

from fisheye_perception.config.base import MAX_NAME_LENGTH, BaseConfig, RawConfig
from fisheye_perception.config.desks import MAX_DESKS, DeskConfig
from fisheye_perception.config.editor import parse_room_text, update_room_file
from fisheye_perception.config.loader import parse_room_config, read_text
from fisheye_perception.config.room import RoomConfig
from fisheye_perception.config.zones import (
    MAX_CAPACITY,
    MAX_SHAPES,
    MAX_VERTICES,
    Capacity,
    Label,
    LineConfig,
    Point,
    ZoneConfig,
    create_shape_id,
    get_shape_key,
)
from fisheye_perception.errors import InputError, format_validation_error

MAX_CHANGES = 3 * MAX_DESKS  # enough to replace every shape
# A mask has a zone's rules.
_CONFIG_TYPES: dict[str, type[BaseConfig]] = {
    "zone": ZoneConfig,
    "line": LineConfig,
    "desk": DeskConfig,
    "mask": ZoneConfig,
}
_FIELD_REQUIREMENTS = {
    "name": f"a name of 1 to {MAX_NAME_LENGTH} characters, on one line",
    "capacity": f"a capacity that is a whole number from 1 to {MAX_CAPACITY:,}, or none",
}

type KeyPath = tuple[str, ...]


class ChangeError(InputError):
    """A save is refused. `change_index` is that of the change at fault, if there is one."""

    def __init__(self, message: str, change_index: int | None = None) -> None:
        super().__init__(message)
        self.change_index = change_index


class ConflictError(ChangeError):
    """A change conflicts with the current content of the room file."""


class Shape(BaseConfig):
    """A shape in `camera`'s normalized image coordinates, or without one in floor meters."""

    type: Literal["zone", "line", "desk", "mask"]
    name: Label
    camera: str | None = None
    points: Annotated[tuple[Point, ...], Field(max_length=MAX_VERTICES)]
    capacity: Capacity | None = None

    @property
    def parent_path(self) -> KeyPath:
        """The key path of the room file's mapping that contains this shape."""
        if self.type == "mask":
            return "cameras", self.camera or "", "exclude"
        return (f"{self.type}s",)

    @property
    def key_path(self) -> KeyPath:
        """The key path of this shape in the room file."""
        return *self.parent_path, self.name


class Change(BaseConfig):
    """One edited shape. An addition has no `before`, and a deletion has no `after`."""

    before: Shape | None = None
    after: Shape | None = None


class ChangeSet(BaseConfig):
    """The body of a save request."""

    changes: Annotated[list[Change], Field(max_length=MAX_CHANGES)]


def parse_changes(body: Any) -> list[Change]:  # noqa: ANN401
    """Validate a request's body. What a user can type wrongly raises ChangeError."""
    try:
        return ChangeSet.model_validate(body).changes
    except ValidationError as error:
        match error.errors()[0]["loc"]:
            case ("changes", int(index), "after", str(key)) if key in _FIELD_REQUIREMENTS:
                message = f"the selected shape needs {_FIELD_REQUIREMENTS[key]}"
                raise ChangeError(message, index) from None
        raise InputError(format_validation_error(error)) from None


def list_shapes(room: RoomConfig) -> list[Shape]:
    """Return the room's zones, lines, desks and masks."""
    shapes = []
    for shape_type, configs in (("zone", room.zones), ("line", room.lines), ("desk", room.desks)):
        for name, config in configs.items():
            fields: RawConfig = {"type": shape_type, "name": name, "camera": config.camera}
            capacity = getattr(config, "capacity", None)
            shapes.append(Shape(**fields, points=config.points, capacity=capacity))
    for camera_name, camera in room.cameras.items():
        for name, points in camera.exclude.items():
            shapes.append(Shape(type="mask", name=name, camera=camera_name, points=points))
    return shapes


def preview_changes(path: Path, changes: list[Change]) -> RoomConfig:
    """Return the room with those `changes` applied that are valid. Nothing is written."""
    raw_config, room = parse_room_text(path, read_text(path)[0])
    changes = changes.copy()
    while True:
        try:
            _validate_changes(room, changes)
            break
        except ChangeError as error:
            del changes[error.change_index or 0]
    *_, raw_config = raw_config, *_generate_revisions(raw_config, changes)
    return parse_room_config(raw_config, path.absolute().parent)


def save_changes(path: Path, changes: list[Change]) -> None:
    """Apply all `changes` to the file's current content, or raise InputError and apply none.

    Repeating a save succeeds and changes nothing, because a client may have lost the response.
    """

    def get_revisions(raw_config: RawConfig, room: RoomConfig) -> Iterable[RawConfig]:
        try:
            _validate_changes(room, changes)
        except ConflictError:
            if _is_applied(room, changes):
                return []
            raise
        return _generate_revisions(raw_config, changes)

    update_room_file(path, get_revisions)


def _is_applied(room: RoomConfig, changes: list[Change]) -> bool:
    shapes = {shape.key_path: shape for shape in list_shapes(room)}
    new_shapes = [change.after for change in changes if change.after]
    # Each new shape takes its own entry, and no old shape's entry may remain.
    has_new_shapes = all(shapes.pop(shape.key_path, None) == shape for shape in new_shapes)
    return has_new_shapes and not any(
        change.before.key_path in shapes for change in changes if change.before
    )


def _validate_changes(room: RoomConfig, changes: list[Change]) -> None:
    """Each `before` must equal the saved shape, and each `after` be valid, with an unused name."""
    shapes = {shape.key_path: shape for shape in list_shapes(room)}
    for index, before in enumerate(change.before for change in changes):
        if before and shapes.pop(before.key_path, None) != before:
            message = f"the {before.type} “{before.name}” was modified by someone else: save again"
            raise ConflictError(message, index)
    shape_counts = Counter(shape.parent_path for shape in shapes.values())
    for index, change in enumerate(changes):
        before, after = change.before, change.after
        if not after:
            continue
        if after.key_path in shapes:
            raise ConflictError(f"a {after.type} named “{after.name}” already exists", index)
        shapes[after.key_path] = after
        problem = _find_problem(room, after)
        if before and (before.type, before.camera) != (after.type, after.camera):
            problem = "cannot change its type or camera"
        shape_counts[after.parent_path] += 1
        max_count = MAX_DESKS if after.type == "desk" else MAX_SHAPES
        if shape_counts[after.parent_path] > max_count:
            problem = f"exceeds the limit of {max_count} {after.type}s"
        if problem:
            raise ChangeError(f"the {after.type} “{after.name}” {problem}", index)


def _find_problem(room: RoomConfig, shape: Shape) -> str:
    """Return why the room file cannot hold `shape`, as the predicate of a sentence, or ""."""
    if (shape.camera or shape.type == "mask") and shape.camera not in room.cameras:
        return f"needs a camera, which must be one of {list(room.cameras)}"
    if shape.capacity and shape.type == "desk":
        return "cannot have a capacity"
    config_type = _CONFIG_TYPES[shape.type]
    try:
        config_type.model_validate({"picture" if shape.camera else "floor": shape.points})
    except ValidationError:
        if shape.camera and not all(0 <= value <= 1 for point in shape.points for value in point):
            return "extends beyond the image"
        if shape.type == "desk":
            return "needs one point"
        if shape.type == "line":
            return "needs two different endpoints"
        if len(set(shape.points)) < 3:
            return "needs 3 or more vertices: add some, or delete it"
        return "has edges that cross or overlap: move a vertex"
    return ""


def _generate_revisions(raw_config: RawConfig, changes: list[Change]) -> Iterator[RawConfig]:
    """Yield the config after the deletions, after the modifications, and after the additions.

    In a single step, `update_yaml` would take a deletion and an addition for a rename.
    """
    deletions = [change for change in changes if change.before and not change.after]
    modifications = [change for change in changes if change.before and change.after]
    additions = [change for change in changes if change.after and not change.before]
    for batch in filter(None, (deletions, modifications, additions)):
        changes_by_path = defaultdict(list)
        for change in batch:
            if shape := change.before or change.after:
                changes_by_path[shape.parent_path].append(change)
        for key_path, path_changes in changes_by_path.items():
            raw_config = _apply_changes(raw_config, key_path, path_changes)
        yield raw_config


def _apply_changes(mapping: RawConfig, key_path: KeyPath, changes: list[Change]) -> RawConfig:
    """Return a modified copy, because a YAML alias refers to the same dict as its anchor."""
    if key_path:
        child = _apply_changes(mapping.get(key_path[0]) or {}, key_path[1:], changes)
        return mapping | {key_path[0]: child or None}
    replacements = {change.before.name: change for change in changes if change.before}
    entries = {}
    for name, entry in mapping.items():
        if name not in replacements:
            entries[name] = entry
        elif shape := replacements[name].after:
            entries[shape.name] = _update_entry(entry, shape, replacements[name].before)
    is_mask = any(shape.type == "mask" for c in changes if (shape := c.before or c.after))
    used_keys = set() if is_mask else {get_shape_key(n, e.get("id")) for n, e in entries.items()}
    for shape in (change.after for change in changes if change.after and not change.before):
        entry = _update_entry(None, shape, None)
        if not is_mask:
            entry["id"] = create_shape_id(shape.name, used_keys)
            used_keys.add(get_shape_key(shape.name, entry["id"]))
        entries[shape.name] = entry
    return entries


def _update_entry(entry: Any, shape: Shape, before: Shape | None) -> Any:  # noqa: ANN401
    if shape.type == "mask":
        return _format_points(shape.points, entry)
    entry = dict(entry or {})
    frame_key = "picture" if shape.camera else "floor"
    raw_points = entry.get(frame_key)
    if shape.type == "desk" and not (raw_points and len(raw_points) == 1):  # as [x, y]
        (entry[frame_key],) = _format_points(shape.points, raw_points and [raw_points])
    else:
        entry[frame_key] = _format_points(shape.points, raw_points)
    if shape.camera and not before:
        entry["camera"] = shape.camera
    if shape.capacity is not None:
        entry["capacity"] = shape.capacity
    elif entry.get("capacity"):
        del entry["capacity"]
    # The figures follow `id`, whose default is the name.
    if before and (before.name, before.points) != (shape.name, shape.points):
        entry["id"] = entry.get("id") or before.name
    return entry


def _format_points(points: tuple[Point, ...], raw_points: list[list[str]] | None) -> list[Any]:
    """Preserve the spelling, such as `2.50`, of every number that is in `raw_points`."""
    literals = {float(literal): literal for point in raw_points or () for literal in point}
    return [[literals.get(number, number) for number in point] for point in points]
