"""The drawing behind a room's people, zones and heatmap."""

from pydantic import Field, field_validator

from fisheye_perception.config.base import BaseConfig, Location
from fisheye_perception.config.secrets import is_url
from fisheye_perception.config.zones import Coordinate

MIN_WIDTH_METERS = 0.1
MAX_WIDTH_METERS = 10_000


class DrawingPlacement(BaseConfig):
    """The scale and the pose of a drawing on the floor."""

    width: float = Field(
        ge=MIN_WIDTH_METERS,
        le=MAX_WIDTH_METERS,
        description="The meters that the whole image spans from left to right, 0.1 to 10,000.",
    )
    position: tuple[Coordinate, Coordinate] = Field(
        default=(0.0, 0.0), description="The x and y of the image's center, in meters."
    )
    yaw: float = Field(
        default=0.0,
        ge=-360,
        le=360,
        description="The counterclockwise rotation about the center, -360 to 360 degrees.",
    )


class FloorPlanConfig(DrawingPlacement):
    """A drawing of the floor. It has no effect on the count."""

    image: Location = Field(description="A PNG, JPEG, WebP, TIFF, BMP, GIF or PDF file.")

    @field_validator("image")
    @classmethod
    def _reject_url(cls, image: str) -> str:
        if is_url(image):
            raise ValueError("is a URL; download the drawing, and give its path")
        return image
