"""Desks: points that are occupied or free, and their hold time."""

import re
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field

from fisheye_perception.config.base import NullAsEmpty, SchemaAlternatives
from fisheye_perception.config.zones import FloorPoints, ImagePoints, Label, ShapeConfig

MAX_DESKS = 500
ENTRY_DELAY_SECONDS = 10.0  # longer than anyone takes to walk past
MAX_HOLD_SECONDS = 24 * 3600
DEFAULT_HOLD = "5 min"
DEFAULT_RADIUS_METERS = 0.7
_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600}
_DURATION_TERM = (
    r"([0-9]+(?:\.[0-9]+)?)\s*(s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:(?:ou)?rs?)?)\s*"
)
_PAIR_SCHEMA = {"type": "array", "items": {"type": "number"}, "minItems": 2, "maxItems": 2}


def parse_hold(text: str) -> float:
    """Return the seconds of a hold time such as `90s` or `1 h 30 min`. Raises ValueError."""
    terms = text.strip().lower()
    if not re.fullmatch(f"(?:{_DURATION_TERM})+", terms):
        raise ValueError(f"{text!r} is not a hold time: give a unit, as in 90 s, 5 min or 1 h")
    seconds = sum(
        float(number) * _UNIT_SECONDS[unit[0]] for number, unit in re.findall(_DURATION_TERM, terms)
    )
    if not ENTRY_DELAY_SECONDS <= seconds <= MAX_HOLD_SECONDS:
        raise ValueError(f"{text!r} is not a hold time from {ENTRY_DELAY_SECONDS:.0f} s to 24 h")
    return seconds


def _validate_hold(text: str) -> str:
    parse_hold(text)
    return text


def _wrap_point(value: object) -> object:
    """Return [x, y] as a list of one point, which is also accepted as it is."""
    match value:
        case None | [[_, _]]:
            return value
        case [str() | int() | float(), str() | int() | float()]:
            return [value]
    raise ValueError("must be one point, as in [0.4, 0.6]")


HoldTime = Annotated[str, Field(max_length=60), AfterValidator(_validate_hold)]
DeskRadius = Annotated[float, Field(ge=0.2, le=3)]
_AS_POINT = BeforeValidator(_wrap_point)


class DeskConfig(ShapeConfig):
    """A seat that is occupied or free."""

    floor: Annotated[FloorPoints | None, _AS_POINT, SchemaAlternatives([_PAIR_SCHEMA])] = Field(
        default=None, description="The seat as [x, y], in the frame of the camera poses."
    )
    image: Annotated[ImagePoints | None, _AS_POINT, SchemaAlternatives([_PAIR_SCHEMA])] = Field(
        default=None,
        alias="picture",
        description="Instead of `floor`: the center of a seated person, in normalized image "
        "coordinates.",
    )
    hold: HoldTime | None = Field(
        default=None, description="This desk's hold time. Default: the room's `desk_hold`."
    )


DesksByName = NullAsEmpty[Annotated[dict[Label, DeskConfig], Field(max_length=MAX_DESKS)]]
