"""The topic of another detector, which replaces a camera's images."""

from typing import Annotated

from pydantic import Field, PositiveInt

from fisheye_perception.config.base import BaseConfig

DEFAULT_CLASS_IDS = ("person", "0")  # COCO's name and index

Topic = Annotated[str, Field(pattern=r"^/?[A-Za-z_][A-Za-z0-9_]*(/[A-Za-z_][A-Za-z0-9_]*)*$")]


class DetectionTopicConfig(BaseConfig):
    """Where another detector's boxes arrive, and which of them are people."""

    topic: Topic = Field(
        description="A `RotatedBoxArray` or `vision_msgs/Detection2DArray` topic, with a "
        "message for every image. A relative name is resolved in the launch's namespace."
    )
    camera_info: Topic | None = Field(
        default=None,
        description="The CameraInfo topic of that detector's images. It gives the lens and the "
        "image size of a camera without `lens`.",
    )
    classes: tuple[str, ...] = Field(
        default=DEFAULT_CLASS_IDS,
        min_length=1,
        description="The `class_id` values of people, in any case. `RotatedBoxArray` has none.",
    )
    min_score: float = Field(
        default=0.3,
        ge=0,
        lt=1,
        description="That detector's score from which a box is a person: 0 to below 1.",
    )
    image_size: tuple[PositiveInt, PositiveInt] | None = Field(
        default=None,
        description="Width and height of that detector's images, for messages that state none. "
        "Default: the `size` of `lens`.",
    )
