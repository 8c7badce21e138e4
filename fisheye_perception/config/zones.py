"""Zones, counting lines and exclusion polygons, and the identity of a shape across edits."""

import math
import re
import secrets
import unicodedata
from collections.abc import Container, Mapping
from itertools import product
from typing import Annotated, NamedTuple, Self, TypeVar

from pydantic import AfterValidator, Field, model_validator

from fisheye_perception.config.base import (
    MAX_NAME_LENGTH,
    BaseConfig,
    Name,
    NullAsEmpty,
    require_any_key,
)

MAX_SHAPES = 64  # of each type
MAX_VERTICES = 200
MAX_CAPACITY = 10**6
MAX_COORDINATE_METERS = 1e7  # the floor frame may use map coordinates
_CONTROL_CATEGORIES = ("Cc", "Cs", "Zl", "Zp")
_ID_SUFFIX = re.compile(r"(?<=.)~[0-9a-f]{8}$")  # of `create_shape_id`

T = TypeVar("T")
Point = tuple[float, float]


def _validate_label(label: str) -> str:
    has_control_character = any(unicodedata.category(char) in _CONTROL_CATEGORIES for char in label)
    if has_control_character or label != label.strip() or not 0 < len(label) <= MAX_NAME_LENGTH:
        raise ValueError(
            f"{label!r} is not a valid name: use 1 to {MAX_NAME_LENGTH} characters on one line, "
            "without leading or trailing spaces"
        )
    return label


def _validate_normalized(points: tuple[Point, ...]) -> tuple[Point, ...]:
    for point in points:
        if min(point) < 0 or max(point) > 1:
            raise ValueError(
                f"{list(point)} is outside 0 to 1: use fractions of the image size, not pixels"
            )
    return points


def _validate_polygon(vertices: tuple[Point, ...]) -> tuple[Point, ...]:
    import shapely  # slow to import, and only needed for rooms with polygons

    if len(set(vertices)) < 3 or not shapely.Polygon(vertices).is_valid:
        raise ValueError("must be a polygon of 3 or more vertices that does not intersect itself")
    return vertices


def _validate_segment(endpoints: tuple[Point, ...]) -> tuple[Point, ...]:
    if len(endpoints) != 2 or endpoints[0] == endpoints[1]:
        raise ValueError("must be two different points, as in [[0, 1], [2, 1]]")
    return endpoints


Label = Annotated[str, AfterValidator(_validate_label)]
Capacity = Annotated[int, Field(ge=1, le=MAX_CAPACITY)]
Coordinate = Annotated[float, Field(ge=-MAX_COORDINATE_METERS, le=MAX_COORDINATE_METERS)]
FloorPoints = Annotated[tuple[tuple[Coordinate, Coordinate], ...], Field(max_length=MAX_VERTICES)]
ImagePoints = Annotated[FloorPoints, AfterValidator(_validate_normalized)]
ImagePolygon = Annotated[ImagePoints, AfterValidator(_validate_polygon)]
ShapesByName = NullAsEmpty[Annotated[dict[Label, T], Field(max_length=MAX_SHAPES)]]


class ShapeConfig(BaseConfig):
    """Points on the floor in meters, or in one camera's image as fractions of its size."""

    model_config = require_any_key("floor", "picture")

    floor: FloorPoints | None = None
    image: ImagePoints | None = Field(default=None, alias="picture")
    camera: Name | None = Field(
        default=None, description="The camera whose image `picture` refers to. Default: the first."
    )
    id: Label | None = Field(
        default=None,
        description="Keeps the figures across any edit. The dashboard sets it. Default: the name.",
    )

    @property
    def points(self) -> tuple[Point, ...]:
        """The points, in whichever frame they were given."""
        return self.floor or self.image or ()

    @model_validator(mode="after")
    def _validate_frame(self) -> Self:
        if (self.floor is None) == (self.image is None):
            raise ValueError("needs either `floor` or `picture`, and not both")
        if self.camera and self.floor:
            raise ValueError("`camera` needs `picture`; `floor` points belong to no camera")
        return self


class ZoneConfig(ShapeConfig):
    """A polygon with its own count and dwell time."""

    floor: Annotated[FloorPoints, AfterValidator(_validate_polygon)] | None = Field(
        default=None, description="3 to 200 vertices as [x, y], in the frame of the camera poses."
    )
    image: ImagePolygon | None = Field(
        default=None,
        alias="picture",
        description="Instead of `floor`: normalized image coordinates. A person is located at the "
        "center of their box.",
    )
    capacity: Capacity | None = Field(
        default=None, description="The highest count in the zone that raises no alert."
    )


class LineConfig(ShapeConfig):
    """A directed segment whose crossings are counted."""

    floor: Annotated[FloorPoints, AfterValidator(_validate_segment)] | None = Field(
        default=None,
        description="Two points as [x, y]. From the first to the second, `in` is on the left.",
    )
    image: Annotated[ImagePoints, AfterValidator(_validate_segment)] | None = Field(
        default=None,
        alias="picture",
        description="Instead of `floor`: normalized image coordinates.",
    )


class ShapeIdentity(NamedTuple):
    """The properties by which a zone or line is recognized after an edit."""

    name: str
    id: str | None = None
    points: tuple[Point, ...] = ()  # empty if unknown
    is_in_image: bool = False
    is_deleted: bool = False


def create_shape_id(name: str, used_keys: Container[str]) -> str:
    """Return an `id` that no earlier shape has, whose key is `name` unless that is used."""
    token = secrets.token_hex(4)
    shape_id = f"{name}~{token}"
    return f"shape-{token}" if name in used_keys or len(shape_id) > MAX_NAME_LENGTH else shape_id


def get_shape_key(name: str, shape_id: str | None) -> str:
    """Return what identifies a shape in MQTT and BACnet: its first name, where `id` has that."""
    return _ID_SUFFIX.sub("", shape_id) if shape_id else name


def get_identities(shapes: Mapping[str, ShapeConfig]) -> dict[str, ShapeIdentity]:
    """Return the identity of each shape, by name."""
    return {
        name: ShapeIdentity(name, shape.id, shape.points, bool(shape.image))
        for name, shape in shapes.items()
    }


def match_shapes(
    previous: Mapping[str, ShapeConfig], current: Mapping[str, ShapeConfig]
) -> dict[str, str]:
    """Return the previous name of each current shape that existed before an edit."""
    return match_identities(get_identities(previous), get_identities(current))


def match_identities(
    previous: Mapping[str, ShapeIdentity], current: Mapping[str, ShapeIdentity]
) -> dict[str, str]:
    """Return a one-to-one map from keys of `current` to the keys of the same `previous` shapes."""
    scores = {
        (key, previous_key): score
        for key, previous_key in product(current, previous)
        if (score := _score_match(previous[previous_key], current[key]))
    }
    matches: dict[str, str] = {}
    for key, previous_key in sorted(scores, key=scores.__getitem__, reverse=True):
        if key not in matches and previous_key not in matches.values():
            matches[key] = previous_key
    return matches


def _score_match(old: ShapeIdentity, new: ShapeIdentity) -> tuple[bool, ...] | None:
    """Return a sort key that is higher for a better match, or None for different shapes."""
    has_same_id = new.id == (old.id or old.name)
    has_same_name = new.name == old.name
    has_same_points = new.points == old.points
    if new.id or old.is_deleted:  # without equal ids, only an unmodified shape matches
        is_match = has_same_id or (has_same_name and has_same_points and not old.id)
    else:
        is_match = has_same_points or (has_same_name and not _is_distant(old, new))
    return (has_same_id, not old.is_deleted, has_same_points, has_same_name) if is_match else None


def _is_distant(old: ShapeIdentity, new: ShapeIdentity) -> bool:
    """Return whether both are in one frame, and further apart than the smaller one is long."""
    if not old.points or old.is_in_image != new.is_in_image:
        return False
    import shapely

    old_hull, new_hull = (shapely.MultiPoint(shape.points).convex_hull for shape in (old, new))
    diagonals = (math.dist(hull.bounds[:2], hull.bounds[2:]) for hull in (old_hull, new_hull))
    return old_hull.distance(new_hull) > min(diagonals)
