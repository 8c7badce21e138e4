"""COCO's format, as the data set is distributed and as labeling tools export it."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, NotRequired, TypedDict

import numpy as np
from pydantic import Field, FiniteFloat, TypeAdapter, ValidationError

from fisheye_perception.datasets.annotations import (
    fit_rotated_box,
    is_person_class,
    select_person_classes,
    wrap_box_angle,
)
from fisheye_perception.errors import InputError, format_validation_error, prefix_errors
from fisheye_perception.files import get_natural_sort_key, read_bytes_limited
from fisheye_perception.geometry.boxes import compute_half_extents
from fisheye_perception.types import Array

MAX_FILE_BYTES = 1024 * 2**20
_PATTERNS = ("instances.json", "annotations/instances_train*.json", "annotations/instances_*.json")


@dataclass(frozen=True)
class CocoImage:
    """A perspective image. Box arrays are (N, 4): left, top, right and bottom in pixels."""

    path: Path
    person_boxes: Array
    crowd_boxes: Array  # regions with people who are not annotated individually

    @property
    def is_empty(self) -> bool:
        """Whether the image contains no person."""
        return not len(self.person_boxes) + len(self.crowd_boxes)


class _Image(TypedDict):
    id: int | str
    file_name: str
    width: NotRequired[int]
    height: NotRequired[int]


class _Attributes(TypedDict, total=False):
    """CVAT's extension. `rotation` is degrees clockwise, about the center of `bbox`."""

    rotation: FiniteFloat
    track_id: int


class _Annotation(TypedDict):
    image_id: int | str
    category_id: int
    bbox: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]
    iscrowd: NotRequired[bool]
    score: NotRequired[float]
    attributes: NotRequired[_Attributes]


class _Category(TypedDict):
    id: int
    name: str


class _Instances(TypedDict):
    images: Annotated[list[_Image], Field(min_length=1)]
    annotations: Annotated[list[_Annotation], Field(fail_fast=True)]
    categories: list[_Category]


def read_coco(path: Path) -> list[CocoImage]:
    """Read an `instances` file, or the training split of a COCO directory."""
    file = _find_instances_file(path) if path.is_dir() else path
    text = read_bytes_limited(file, MAX_FILE_BYTES).removeprefix(b"\xef\xbb\xbf")
    with prefix_errors(str(file)), _translate_errors():
        instances = TypeAdapter(_Instances).validate_json(text)
        person_ids = _select_person_categories(instances["categories"])
    boxes = defaultdict(list)
    for annotation in instances["annotations"]:
        if annotation["category_id"] in person_ids and min(annotation["bbox"][2:]) > 0:
            key = (annotation["image_id"], annotation.get("iscrowd", False))
            boxes[key].append(_get_xywha(annotation))
    directory = _find_image_directory(file, instances["images"][0]["file_name"])
    return [
        CocoImage(
            directory / image["file_name"],
            person_boxes=_compute_bounds(boxes[image["id"], False]),
            crowd_boxes=_compute_bounds(boxes[image["id"], True]),
        )
        for image in instances["images"]
    ]


def convert_coco_document(document: Any) -> Any:  # noqa: ANN401
    """Return parsed JSON as a box file's document that contains only people.

    COCO's format is recognized by `categories` and by boxes of four values. Its images are sorted
    and identified by file name, as those of a directory are. Raises InputError if it is invalid.
    """
    match document:
        case {"categories": list(), "annotations": [{"bbox": [_, _, _, _]}, *_]}:
            with _translate_errors():
                return _convert_instances(document)
        case {"categories": [_, _, *_] as categories, "annotations": list(annotations)}:
            return document | {"annotations": _drop_other_categories(annotations, categories)}
    return document


def _convert_instances(document: dict[str, Any]) -> dict[str, Any]:
    instances = TypeAdapter(_Instances).validate_python(document)
    person_ids = _select_person_categories(instances["categories"])
    images = _convert_images(instances["images"])
    annotations: list[dict[str, Any]] = []
    quads = []
    for index, annotation in enumerate(instances["annotations"]):
        if not (image := images.get(str(annotation["image_id"]))):
            raise InputError(f"annotations.{index}.image_id: is not the id of one of `images`")
        if annotation["category_id"] not in person_ids:
            continue
        xywha = _get_xywha(annotation)
        if annotation.get("iscrowd"):
            image["crowds"].append(xywha)
            continue
        quads.append(_get_quad(document["annotations"][index]))
        annotations.append(
            {
                "image_id": image["id"],
                "bbox": xywha,
                "score": annotation.get("score", 1.0),
                "person_id": annotation.get("attributes", {}).get("track_id"),
            }
        )
    # Some tools export each rotated box as a polygon. Elsewhere, a polygon is an outline.
    if all(quads) and not any(item["bbox"][4] for item in annotations):
        for item, quad in zip(annotations, quads, strict=True):
            item["bbox"] = fit_rotated_box(quad)
    return {
        "images": sorted(images.values(), key=lambda item: get_natural_sort_key(item["file_name"])),
        "annotations": annotations,
        "axis_aligned": not any(annotation["bbox"][4] % 90 for annotation in annotations),
    }


def _convert_images(images: list[_Image]) -> dict[str, dict[str, Any]]:
    """Return a box file's images by their COCO id."""
    paths = [PurePosixPath(image["file_name"].replace("\\", "/")) for image in images]
    has_unique_stems = len({path.stem for path in paths}) == len(paths)
    converted = {
        str(image["id"]): {
            **image,
            "id": path.stem if has_unique_stems else image["id"],
            "file_name": str(path),
            "crowds": [],
        }
        for image, path in zip(images, paths, strict=True)
    }
    if len(converted) < len(images):
        raise InputError("images: an `id` is repeated")
    return converted


def _drop_other_categories(annotations: list[Any], categories: list[Any]) -> list[Any]:
    """Drop the annotations of other classes, if `categories` has a class of people."""
    try:
        categories = TypeAdapter(list[_Category]).validate_python(categories)
    except ValidationError:
        return annotations  # a box file needs no `categories`
    other_ids = [item["id"] for item in categories if not is_person_class(item["name"])]
    if len(other_ids) == len(categories):
        return annotations
    return [
        annotation
        for annotation in annotations
        if not (isinstance(annotation, dict) and annotation.get("category_id") in other_ids)
    ]


def _select_person_categories(categories: list[_Category]) -> set[int]:
    return select_person_classes({category["id"]: category["name"] for category in categories})


def _get_xywha(annotation: _Annotation) -> list[float]:
    left, top, width, height = annotation["bbox"]
    angle = wrap_box_angle(annotation.get("attributes", {}).get("rotation", 0.0))
    return [left + width / 2, top + height / 2, width, height, angle]


def _get_quad(raw_annotation: dict[str, Any]) -> list[float]:
    """Return the coordinates of a segmentation that has four vertices, or else none."""
    match raw_annotation.get("segmentation"):
        case [list(values)] if all(isinstance(value, int | float) for value in values):
            is_closed = values[:2] == values[-2:]
            return values if len(values) == (10 if is_closed else 8) else []
    return []


def _compute_bounds(boxes: list[list[float]]) -> Array:
    xywha = np.reshape(boxes, (-1, 5))
    half_extents = compute_half_extents(xywha)
    return np.hstack([xywha[:, :2] - half_extents, xywha[:, :2] + half_extents])


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        raise InputError(f"not in COCO's format: {format_validation_error(error)}") from error


def _find_instances_file(directory: Path) -> Path:
    for pattern in _PATTERNS:
        if files := sorted(directory.glob(pattern)):
            return files[-1]
    raise InputError(f"{directory}: has neither instances.json nor annotations/instances_*.json")


def _find_image_directory(instances_file: Path, image_name: str) -> Path:
    split = instances_file.stem.removeprefix("instances_")
    for root in (instances_file.parent, instances_file.parent.parent):
        for directory in (root / split, root / "images" / split, root / "images", root):
            if (directory / image_name).is_file():
                return directory
    raise InputError(f"{instances_file}: the image {image_name} is in neither {split}/ nor images/")
