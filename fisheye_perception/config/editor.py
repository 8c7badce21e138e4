"""Writing room files, and editing them without losing comments.

ruamel.yaml parses and emits the node graph, which keeps quotes, anchors and flow or block style.
Comments are restored by line number, because the library's round-trip mode drops those in flow
collections, and those that follow a deleted entry.
"""

import io
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from copy import copy
from itertools import product
from pathlib import Path
from typing import Any

from ruamel.yaml.anchor import Anchor
from ruamel.yaml.composer import Composer
from ruamel.yaml.nodes import CollectionNode, MappingNode, Node, ScalarNode, SequenceNode

from fisheye_perception.config.base import BOOLEAN_LITERALS, RawConfig
from fisheye_perception.config.loader import (
    MAX_FILE_BYTES,
    create_yaml,
    parse_room_config,
    parse_yaml,
    read_text,
)
from fisheye_perception.config.room import FORMAT_VERSION, MODEL_NAMES, OUTPUT_NAMES, RoomConfig
from fisheye_perception.config.secrets import is_url, redact_url
from fisheye_perception.errors import InputError, prefix_errors
from fisheye_perception.files import copy_permissions, write_atomically

CALIBRATION_HEADING = "Calibrated by `fisheye calibrate`. Lengths are meters; angles are degrees."
_PATH_KEYS = {
    "floor_plan": ["image"],
    "fusion": ["ctl"],
    "history": ["path"],
    "mqtt": ["ca_file", "cert_file", "key_file"],
}
_TAG_PREFIX = "tag:yaml.org,2002:"

RawCameraConfigs = dict[str, RawConfig]  # by camera name


class FileConflictError(InputError):
    """The room file is invalid, or was modified while it was being edited."""


def update_yaml(text: str, raw_config: RawConfig) -> str:
    """Return `text`, edited so that it parses as `raw_config`.

    Comments, blank lines, indentation, line endings and a byte order mark are preserved. A new key
    at the position of a removed one, in a mapping of unchanged length, is treated as a rename.
    Raises InputError if the result would not parse as `raw_config`.
    """
    current, target = parse_yaml(text), _stringify_scalars(raw_config)
    if current == target:
        return text
    bom = "\ufeff" if text.startswith("\ufeff") else ""
    line_ending = match[0] if (match := re.search(r"\r\n?|\n", text)) else "\n"
    text = re.sub(r"\r\n?", "\n", text.removeprefix(bom))
    masked_text = _mask_tokens(text)
    root = create_yaml(_LayoutComposer).compose(text) or _create_node(None)
    root = _update_node(root, current, target, modified=set())
    output = _serialize_node(root, masked_text)
    line_pairs = list(_pair_lines(root, create_yaml().compose(output)))
    output = _restore_comments(text, masked_text, output, dict(reversed(line_pairs)))
    with suppress(InputError):
        if parse_yaml(output) == target:
            return bom + output.replace("\n", line_ending)
    raise InputError("cannot be edited in place; write each value on one line")


def format_scalar(text: str) -> str:
    """Return `text` as YAML on one line, quoted unless it is a string in every YAML version."""
    if text.isascii() and text.isidentifier() and text.lower() not in ("null", *BOOLEAN_LITERALS):
        return text
    return _serialize_node(ScalarNode(_TAG_PREFIX + "str", text, style='"')).strip()


class _LayoutComposer(Composer):
    """Marks each node so that the serializer reproduces its anchor and its lines."""

    def compose_node(self, parent: Node | None, index: object) -> Node:
        node = super().compose_node(parent, index)
        node.comment = None  # the blank lines after a block scalar
        if isinstance(name := node.anchor, str):
            node.anchor = Anchor()
            node.anchor.value = name
            node.anchor.always_dump = True
        if isinstance(node, CollectionNode) and node.start_mark.line != node.end_mark.line:
            node.flow_style = False  # the emitter would join the lines of a flow collection
        return node


def _stringify_scalars(value: object) -> Any:  # noqa: ANN401
    """Return `value` as `parse_yaml` would read it."""
    if isinstance(value, dict):
        return {str(key): _stringify_scalars(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_stringify_scalars, value))
    if value is None:
        return None
    return str(value).lower() if isinstance(value, bool) else str(value)


def _create_node(value: Any, flow_style: bool = True) -> Node:  # noqa: ANN401
    if isinstance(value, dict):
        entries = [(_create_node(key), _create_node(item)) for key, item in value.items()]
        return MappingNode(_TAG_PREFIX + "map", entries, flow_style=False)
    if isinstance(value, list):
        items = list(map(_create_node, value))
        return SequenceNode(_TAG_PREFIX + "seq", items, flow_style=flow_style)
    if value is None:
        return ScalarNode(_TAG_PREFIX + "null", "")
    return ScalarNode(_TAG_PREFIX + "str", value, style=None if value.isprintable() else '"')


def _update_node(node: Any, old: Any, new: Any, modified: set[Node]) -> Node:  # noqa: ANN401
    """Return a node for `new`, laid out like `node`, which represents `old`.

    `node` is copied, so its aliases keep their value. `modified` collects the replaced nodes.
    """
    if old == new and node.anchor:
        return node
    modified.add(node)
    if isinstance(node, MappingNode) and isinstance(new, dict):
        value: Any = list(_update_entries(node, old, new, modified))
    elif isinstance(node, SequenceNode) and isinstance(new, list) and len(old) == len(new):
        value = [_update_node(*item, modified) for item in zip(node.value, old, new, strict=True)]
    elif old == new:
        value = node.value
    else:
        replacement = _create_node(new, getattr(node, "flow_style", True))
        replacement.start_mark = node.start_mark
        return replacement
    node = copy(node)
    node.value = value
    node.anchor = None
    return node


def _update_entries(
    node: MappingNode, old: RawConfig, new: RawConfig, modified: set[Node]
) -> Iterator[tuple[Node, Node]]:
    key_pairs = zip(old, new, strict=True) if len(old) == len(new) else ()
    renames = {name: other for name, other in key_pairs if name not in new and other not in old}
    explicit_keys = {key.value for key, _ in node.value if not key.tag.endswith(":merge")}
    inherited_keys = old.keys() - explicit_keys
    written_keys = set()
    for key, value in node.value:
        name = renames.get(key.value, key.value)
        if key.tag.endswith(":merge"):
            bases = value.value if isinstance(value, SequenceNode) else [value]
            if old.keys() <= new.keys() and modified.isdisjoint(bases):
                written_keys |= {name for name in inherited_keys if old[name] == new[name]}
                yield copy(key), value
        elif name in new:
            written_keys.add(name)
            key_node = _update_node(key, key.value, name, modified)
            yield key_node, _update_node(value, old.get(key.value), new[name], modified)
    for name, item in new.items():
        if name not in written_keys:
            yield _create_node(name), _create_node(item)


def _mask_tokens(text: str) -> str:
    """Return `text` without a `#` in any token, so that each remaining one starts a comment."""
    characters = list(text)
    for token in create_yaml().scan(text):
        start, end = token.start_mark.index, token.end_mark.index
        if getattr(token, "style", None) in ("|", ">"):  # its header line may have a comment
            start += len(text[start:end].partition("\n")[0])
        characters[start:end] = text[start:end].replace("#", "_")
    return "".join(characters)


def _serialize_node(node: Node, example_text: str = "") -> str:
    """Serialize with the indentation of the first mapping and sequence in `example_text`."""
    example_text = re.sub(r"(?m)(^|\s)#.*", "", example_text)
    mapping = re.search(r"(?m)^( {2,8})[^\s-]", example_text)
    sequence = re.search(r"(?m)^( *)\S.*:\s*\n\1( *)- ", example_text)
    offset = len(sequence[2]) if sequence else 0
    yaml = create_yaml()
    yaml.indent(mapping=len(mapping[1]) if mapping else 2, sequence=offset + 2, offset=offset)
    yaml.serialize(node, stream := io.StringIO())
    return stream.getvalue()


def _pair_lines(node: Node, output_node: Node) -> Iterator[tuple[int, int]]:
    """Yield the input and output line index of each node that comes from the input."""
    is_block = isinstance(node, CollectionNode) and not node.flow_style
    # An empty scalar has the position of the next token.
    if node.start_mark and node.value and not is_block:
        yield node.start_mark.line, output_node.start_mark.line
    if is_block:
        for children in zip(node.value, output_node.value, strict=True):
            pairs = zip(*children, strict=True) if isinstance(node, MappingNode) else [children]
            for pair in pairs:
                yield from _pair_lines(*pair)


def _restore_comments(text: str, masked_text: str, output: str, line_map: dict[int, int]) -> str:
    """Append inline comments to their lines, and insert the others before the next mapped line."""
    output_lines = output.split("\n")
    pending = ""
    lines = zip(text.removesuffix("\n").split("\n"), masked_text.split("\n"), strict=False)
    for index, (line, masked_line) in enumerate(lines if text else ()):
        match = re.search(r"[ \t]*#", masked_line)
        comment = line[match.start() :] if match else ""
        if index in line_map:
            comment = re.sub("^#", " #", comment)  # or it would become part of a plain scalar
            output_lines[line_map[index]] = pending + output_lines[line_map[index]] + comment
            pending = ""
        elif line.removesuffix(comment).strip() in ("", "---"):
            pending += line + "\n"
        elif comment:
            pending += line.removesuffix(line.lstrip()) + comment.lstrip() + "\n"
    output = "\n".join(output_lines)
    return output + pending if line_map else pending + output


def room_to_raw_config(room: RoomConfig) -> RawConfig:
    """Return the keys that were set explicitly, with absolute paths."""
    raw_config = room.model_dump(mode="json", by_alias=True, exclude_unset=True)
    # A disabled output is None, but null in a file would enable it.
    return raw_config | {name: False for name in OUTPUT_NAMES if getattr(room, name) is None}


def write_room_config(path: Path, raw_config: RawConfig, heading: str) -> None:
    """Write a new room file that starts with the comment `heading`."""
    path.write_text(update_yaml(f"# {heading}\n", raw_config), encoding="utf-8")


def parse_room_text(
    path: Path, text: str, *, allow_uncalibrated: bool = False
) -> tuple[RawConfig, RoomConfig]:
    """Parse the `text` of the room file at `path`. Raises FileConflictError if it is invalid."""
    try:
        raw_config = parse_yaml(text)
        directory = path.absolute().parent
        room = parse_room_config(raw_config, directory, allow_uncalibrated=allow_uncalibrated)
    except InputError:  # its message may quote a mistyped secret
        raise FileConflictError("the room file is invalid; run `fisheye check`") from None
    return raw_config, room


def update_room_file(
    path: Path,
    get_revisions: Callable[[RawConfig, RoomConfig], Iterable[RawConfig]],
    *,
    allow_uncalibrated: bool = False,
) -> None:
    """Edit a room file atomically, or raise InputError and leave it unchanged.

    `get_revisions` receives the current content, and returns modified copies that `update_yaml`
    applies in order. The last one must be a valid room. Without any, nothing is written.
    """
    original_text, encoding = read_text(path)
    current = parse_room_text(path, original_text, allow_uncalibrated=allow_uncalibrated)
    if not (revisions := list(get_revisions(*current))):
        return
    parse_room_config(revisions[-1], path.absolute().parent, allow_uncalibrated=allow_uncalibrated)
    text = original_text
    with prefix_errors(path.name):
        for revision in revisions:
            text = update_yaml(text, revision)
    if len(content := text.encode(encoding)) > MAX_FILE_BYTES:
        raise InputError(f"{path.name}: would have {len(content)} bytes; the limit is 1 MB")
    try:
        _replace_file(path, original_text.encode(encoding), content)
    except OSError as error:
        raise InputError(f"{path}: cannot be written: {error.strerror}") from error


def _replace_file(path: Path, expected_content: bytes, new_content: bytes) -> None:
    # A rename only needs write permission on the directory, and root needs none.
    if not (path.stat().st_mode & 0o222 and os.access(path, os.W_OK)):
        raise InputError(f"{path}: is read-only, so nothing was saved")
    with write_atomically(path, mode=0o600) as temporary_path, temporary_path.open("wb") as file:
        copy_permissions(path, temporary_path)
        file.write(new_content)
        file.flush()
        os.fsync(file.fileno())
        if path.read_bytes() != expected_content:
            raise FileConflictError("the room file was modified concurrently: save again")


class ConfigEditor:
    """Edits the cameras of the room file at `base_path`, or of a new one, for `directory`."""

    def __init__(self, base_path: Path | None, directory: Path) -> None:
        self._base_path = base_path
        self._directory = directory.absolute()
        self._name = str(base_path or "the new room")
        new_text = f"# {CALIBRATION_HEADING}\nversion: {FORMAT_VERSION}\n"
        self._text, self._encoding = read_text(base_path) if base_path else (new_text, "utf-8")
        with prefix_errors(self._name):
            raw_config = _copy_mapping(parse_yaml(self._text), "")
            cameras = _copy_mapping(raw_config.get("cameras"), "cameras: ")
            self.cameras: RawCameraConfigs = {
                name: _copy_mapping(cameras[name], f"cameras.{name}: ") for name in cameras
            }
        self.raw_config = raw_config | {"cameras": self.cameras}
        if base_path and base_path.absolute().parent.resolve() != self._directory.resolve():
            self._rebase_paths(base_path.absolute().parent)

    def add_cameras(self, sources: RawCameraConfigs) -> None:
        """Add these keys to each camera that has neither `source` nor `topic` yet."""
        for name, source in sources.items():
            camera = self.cameras.setdefault(name, {})
            if not (camera.get("source") or camera.get("topic")):
                camera |= source

    def parse_room(self) -> RoomConfig:
        """Validate the current state, which may be uncalibrated."""
        with prefix_errors(self._name):
            return parse_room_config(self.raw_config, self._directory, allow_uncalibrated=True)

    def format_location(self, source: str) -> str:
        """Convert a path relative to the working directory to its form in the saved file."""
        if is_url(source):
            return source
        path = Path(source).absolute()
        is_inside = path.is_relative_to(self._directory) and path != self._directory
        return str(path.relative_to(self._directory) if is_inside else path)

    def save(self, path: Path, changes: RawCameraConfigs) -> None:
        """Apply `changes` and write the file, with the base file's owner and permissions."""
        for name, raw_camera in changes.items():
            self.cameras[name] |= raw_camera
        self.parse_room()
        with prefix_errors(self._name):
            text = update_yaml(self._text, self.raw_config)
        sources = [camera.get("source") or "" for camera in self.cameras.values()]
        has_secret = any(redact_url(source) != source for source in sources)
        with path.open("wb") as file:
            # Restrict access before writing passwords. Not every file system has permissions.
            with suppress(OSError, InputError):
                if path.is_file() and (self._base_path or has_secret):
                    path.chmod(0o600)  # remains if the base file's group cannot be set
                    if self._base_path:
                        copy_permissions(self._base_path, path)
            file.write(text.encode(self._encoding))

    def _rebase_paths(self, base_directory: Path) -> None:
        """Make the relative paths of a copy in another directory refer to the same files."""
        entries = list(product(self.cameras.values(), ("source", "mask", "ca_file")))
        if self.raw_config.get("model") not in MODEL_NAMES:
            entries.append((self.raw_config, "model"))
        for name, keys in _PATH_KEYS.items():
            if isinstance(section := self.raw_config.get(name), dict):
                entries += [(section, key) for key in keys]
        for mapping, key in entries:
            path = mapping.get(key)
            is_path = path and isinstance(path, str) and not is_url(path)
            if is_path and not str(path).startswith(("/", "~/")):
                mapping[key] = self.format_location(f"{base_directory}/{path}")


def _copy_mapping(value: object, error_prefix: str) -> RawConfig:
    """Copy, because an alias shares its anchor's dict."""
    if not isinstance(value, dict | None):
        raise InputError(f"{error_prefix}should hold keys and values")
    return dict(value or {})
