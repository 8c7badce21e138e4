"""Box files: CEPDOF's JSON, FRIDA's flat list of annotations, and MOTChallenge's text."""

import json
import logging
import os
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Annotated, Any, NotRequired, TextIO, TypedDict

import numpy as np
from pydantic import Field, SkipValidation, TypeAdapter, ValidationError

from fisheye_perception.datasets.coco import convert_coco_document
from fisheye_perception.errors import (
    InputError,
    format_error_details,
    format_validation_error,
    prefix_errors,
)
from fisheye_perception.faults import DEGRADING_CODES, Fault, FaultCode
from fisheye_perception.files import (
    get_natural_sort_key,
    is_stream,
    read_bytes_limited,
    write_atomically,
)
from fisheye_perception.geometry.boxes import compute_half_extents
from fisheye_perception.types import (
    APPEARANCE_BINS,
    FEATURE_LENGTHS,
    MAX_BOXES,
    NO_ID,
    Boxes,
    stack_features,
)

MAX_FILE_BYTES = 512 * 2**20
_NO_APPEARANCE = [0.0] * APPEARANCE_BINS
_ARRAY_TYPECODES = {"bbox": "d", "appearance": "f"} | dict.fromkeys(FEATURE_LENGTHS, "f")
_BRACE_OR_STRING = re.compile(r'[{}]|("(?:[^"\\]|\\.)*+")(\s*:)?')
_DOCUMENT_PARTS = (
    '{"images":[',
    '],"annotations":[',
    '],"categories":[{"id":1,"name":"person"}]}\n',
)
_encode_json = json.JSONEncoder(separators=(",", ":")).encode
_Side = Annotated[int, Field(ge=0, le=2**20)]
_Fraction = Annotated[float, Field(ge=0, le=1)]
_UnitComponent = Annotated[float, Field(ge=-1, le=1)]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class BoxFrame:
    """One image of a box file. `boxes.image_size` is (0, 0) if the file gives none."""

    image_id: str | int
    file_name: str
    boxes: Boxes
    axis_aligned: bool = False  # the labels were drawn without rotation
    crowds: tuple[Sequence[float], ...] = ()  # xywha of regions whose people have no boxes
    faults: tuple[Fault, ...] = ()
    skipped_count: int = 0  # the unreadable frames just before this one

    @property
    def is_usable(self) -> bool:
        """Whether the boxes can be counted. If not, their absence is no empty room either."""
        return all(fault.code in DEGRADING_CODES for fault in self.faults)


AlignedBoxFrames = dict[str, dict[str, BoxFrame]]  # by image id in time order, then by camera


def _require_length(length: int) -> Any:  # noqa: ANN401
    return Field(min_length=length, max_length=length)


class _Image(TypedDict):
    id: str | int
    file_name: NotRequired[str]
    width: NotRequired[_Side]
    height: NotRequired[_Side]
    crowds: NotRequired[list[Annotated[list[float], _require_length(5)]]]
    faults: NotRequired[dict[FaultCode, str]]
    skipped_before: NotRequired[Annotated[int, Field(ge=0, lt=2**31)]]


class _Annotation(TypedDict):
    category_id: NotRequired[Any]
    image_id: str | int
    bbox: Annotated[list[float], _require_length(5)]
    score: NotRequired[_Fraction]
    person_id: NotRequired[Annotated[int, Field(ge=NO_ID, lt=2**63)] | None]
    appearance: NotRequired[Annotated[list[_Fraction], _require_length(APPEARANCE_BINS)]]
    ch: NotRequired[Annotated[list[_Fraction], _require_length(FEATURE_LENGTHS["ch"])]]
    dl: NotRequired[Annotated[list[_UnitComponent], _require_length(FEATURE_LENGTHS["dl"])]]
    width: NotRequired[_Side]
    height: NotRequired[_Side]


class _Document(TypedDict):
    images: NotRequired[list[SkipValidation[_Image]]]
    annotations: list[SkipValidation[_Annotation]]
    axis_aligned: NotRequired[bool]


class _PackedAnnotation(dict[str, Any]):
    """A validated annotation whose lists are arrays, which take a quarter of the memory."""

    __slots__ = ()


def read_box_file(path: Path) -> list[BoxFrame]:
    """Return the frames in time order. Empty and non-finite boxes are dropped with a warning."""
    document = _parse_document(path)
    annotations: dict[str, list[_Annotation]] = defaultdict(list)
    for annotation in document["annotations"]:
        annotations[str(annotation["image_id"])].append(annotation)
    images = document.get("images") or [
        _infer_image(annotations[key][0]) for key in sorted(annotations, key=get_natural_sort_key)
    ]
    counts = Counter(str(image["id"]) for image in images)
    for key in counts.keys() | annotations.keys():
        if counts[key] != 1:
            raise InputError(f"{path}: image {key!r} is in `images` {counts[key]} times, not once")
        if len(annotations[key]) > MAX_BOXES:
            raise InputError(f"{path}: image {key!r} has more than the limit of {MAX_BOXES} boxes")
    aligned = document.get("axis_aligned", False)
    frames = [_make_frame(image, annotations[str(image["id"])], aligned) for image in images]
    if dropped_count := len(document["annotations"]) - sum(len(frame.boxes) for frame in frames):
        log.warning("%s: dropped %d boxes that are empty or not finite", path, dropped_count)
    return frames


def write_box_file(path: Path, frames: Iterable[BoxFrame]) -> None:
    """Write CEPDOF's JSON, with `person_id`, `appearance` and features where boxes have them."""
    frames = list(frames)
    with path.open("w") as file:
        # Encoding all frames at once would take ten times the file's size in memory.
        _write_document(file, map(_format_image, frames), map(_format_annotations, frames))


@contextmanager
def open_box_writer(path: Path) -> Iterator[Callable[[BoxFrame], None]]:
    """Yield a function that adds a frame to the box file that replaces `path` at the end.

    It reserves each frame's disk space, and raises OSError if it cannot. After an OSError or an
    InputError in the block, the frames so far are still saved.
    """
    images: list[str] = []
    annotations: list[str] = []
    size = sum(map(len, _DOCUMENT_PARTS))
    failure: Exception | None = None
    with write_atomically(path) as temporary_path, temporary_path.open("w") as file:
        is_regular_file = not is_stream(temporary_path)

        def write_frame(frame: BoxFrame) -> None:
            nonlocal size
            image, annotation = _format_image(frame), _format_annotations(frame)
            added_size = len(image) + len(annotation) + 2  # with their commas
            if is_regular_file:
                offset = size if images else 0
                os.posix_fallocate(file.fileno(), offset, size + added_size - offset)
            size += added_size
            images.append(image)
            annotations.append(annotation)

        try:
            yield write_frame
        except (OSError, InputError) as error:
            if not images:
                raise
            failure = error
        _write_document(file, images, annotations)
        if is_regular_file:
            file.truncate()
    if failure:
        cause = getattr(failure, "strerror", None) or failure
        raise InputError(f"{cause}; {path} has the first {len(images)} frames") from failure


def write_mot(path: Path, frames: Iterable[Boxes]) -> None:
    """Write each track's axis-aligned bounding box. Frames and pixels are 1-based."""
    with path.open("w") as file:
        for frame_number, boxes in enumerate(frames, 1):
            extents = compute_half_extents(boxes.xywha)
            rows = np.column_stack([boxes.xywha[:, :2] - extents + 1, 2 * extents, boxes.scores])
            for track_id, row in zip(boxes.ids.tolist(), rows.tolist(), strict=True):
                values = ",".join(f"{value:.3f}" for value in row)
                file.write(f"{frame_number},{track_id},{values},-1,-1,-1\n")


def compute_timestamps(skipped_counts: Iterable[int], fps: float) -> list[float]:
    """Return the seconds of consecutive frames, from each one's `BoxFrame.skipped_count`."""
    return [(index + total) / fps for index, total in enumerate(accumulate(skipped_counts))]


def align_box_frames(frames_by_camera: dict[str, list[BoxFrame]]) -> AlignedBoxFrames:
    """Group the cameras' frames by image id. Raise InputError if a camera has no id in common."""
    clips = {
        name: {str(frame.image_id): frame for frame in frames}
        for name, frames in frames_by_camera.items()
    }
    reference = max(clips.values(), key=len)
    for name, clip in clips.items():
        if clip and reference.keys().isdisjoint(clip):
            raise InputError(
                f"{name}: its image ids, such as {next(iter(clip))!r}, match none of the other "
                f"cameras', such as {next(iter(reference))!r}. Simultaneous frames need equal ids"
            )
    all_ids = set().union(*clips.values())
    ids = reference if len(all_ids) == len(reference) else sorted(all_ids, key=get_natural_sort_key)
    return {key: {name: clip[key] for name, clip in clips.items() if key in clip} for key in ids}


def _write_document(file: TextIO, images: Iterable[str], annotations: Iterable[str]) -> None:
    for prefix, entries in zip(_DOCUMENT_PARTS, (images, annotations, ()), strict=True):
        file.write(prefix)
        for index, entry in enumerate(filter(None, entries)):
            file.write(("," if index else "") + entry)


def _format_image(frame: BoxFrame) -> str:
    width, height = frame.boxes.image_size
    image = _Image(id=frame.image_id, file_name=frame.file_name, width=width, height=height)
    if frame.faults:
        image["faults"] = {fault.code: fault.message for fault in frame.faults}
    if frame.skipped_count:
        image["skipped_before"] = frame.skipped_count
    return _encode_json(image)


def _format_annotations(frame: BoxFrame) -> str:
    boxes = frame.boxes
    annotations = []
    for xywha, score, person_id, appearance in zip(
        boxes.xywha.round(3).tolist(),
        boxes.scores.round(5).tolist(),
        boxes.ids.tolist(),
        boxes.appearance.astype(float).round(3).tolist(),
        strict=True,
    ):
        annotation = {"image_id": frame.image_id, "bbox": xywha, "category_id": 1, "score": score}
        if person_id != NO_ID:
            annotation["person_id"] = person_id
        if any(appearance):
            annotation["appearance"] = appearance
        annotations.append(annotation)
    for name, values in boxes.features.items():
        for annotation, row in zip(annotations, values.astype(float).round(5), strict=True):
            annotation[name] = row.tolist()
    return _encode_json(annotations)[1:-1]


def _parse_document(path: Path) -> _Document:
    validate_annotation = TypeAdapter(_Annotation).validator.validate_python

    def parse_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        mapping = dict(pairs)
        if len(mapping) < len(pairs):
            _raise_duplicate_key(text)
        if "bbox" not in mapping:
            return mapping
        try:
            annotation = _PackedAnnotation(validate_annotation(mapping))
        except ValidationError:
            return mapping  # reported later, with its index
        for key in annotation.keys() & _ARRAY_TYPECODES.keys():
            annotation[key] = array(_ARRAY_TYPECODES[key], annotation[key])
        return annotation

    try:
        content = read_bytes_limited(path, MAX_FILE_BYTES)
        text = content.decode(json.detect_encoding(content))
        del content  # halves the peak memory of parsing
        data = json.loads(text, object_pairs_hook=parse_object)
        data = {"annotations": data} if isinstance(data, list) else data
        with prefix_errors(str(path)):
            document = TypeAdapter(_Document).validate_python(convert_coco_document(data))
    except ValidationError as error:
        raise InputError(f"{path}: {format_validation_error(error)}") from error
    except ValueError as error:
        raise InputError(f"{path}: not a JSON box file: {error}") from error
    except RecursionError:
        raise InputError(f"{path}: not a JSON box file: nested too deeply") from None
    _validate_items(path, "images", document.get("images", []), TypeAdapter(_Image).validate_python)
    _validate_items(path, "annotations", document["annotations"], validate_annotation)
    return document


def _raise_duplicate_key(text: str) -> None:
    """Locate the duplicate by scanning, since `json` passes no position to its hook."""
    key_stack: list[set[str]] = []
    for token in _BRACE_OR_STRING.finditer(text):
        if token[0] == "{":
            key_stack.append(set())
        elif token[0] == "}":
            key_stack.pop()
        elif token[2]:
            if (key := json.loads(token[1])) in key_stack[-1]:
                raise json.JSONDecodeError(f"the key {key!r} is repeated", text, token.start())
            key_stack[-1].add(key)


def _validate_items(path: Path, key: str, items: list[Any], validate: Callable[..., Any]) -> None:
    """Stop at the first error. Validating the list at once would collect all errors in memory."""
    for index, item in enumerate(items):
        try:
            if key == "images" or not isinstance(item, _PackedAnnotation):
                items[index] = validate(item)
        except ValidationError as error:
            details = error.errors()[0]
            details["loc"] = (key, index, *details["loc"])
            raise InputError(f"{path}: {format_error_details(details)}") from error


def _infer_image(annotation: _Annotation) -> _Image:
    width, height = annotation.get("width", 0), annotation.get("height", 0)
    return {"id": annotation["image_id"], "width": width, "height": height}


def _make_frame(image: _Image, annotations: list[_Annotation], axis_aligned: bool) -> BoxFrame:
    person_ids = [annotation.get("person_id") for annotation in annotations]
    appearance = [annotation.get("appearance", _NO_APPEARANCE) for annotation in annotations]
    boxes = Boxes(
        np.array([annotation["bbox"] for annotation in annotations], float).reshape(-1, 5),
        np.array([annotation.get("score", 1.0) for annotation in annotations], float),
        np.array([NO_ID if person_id is None else person_id for person_id in person_ids], int),
        np.array(appearance, np.float32).reshape(-1, APPEARANCE_BINS),
        (image.get("width", 0), image.get("height", 0)),
        stack_features(annotations),
    )
    file_name = image.get("file_name", f"{image['id']}.jpg")
    return BoxFrame(
        image["id"],
        file_name,
        boxes[boxes.get_valid_mask()],
        axis_aligned,
        tuple(image.get("crowds", ())),
        tuple(Fault(code, message) for code, message in image.get("faults", {}).items()),
        image.get("skipped_before", 0),
    )
