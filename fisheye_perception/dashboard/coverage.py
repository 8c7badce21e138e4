"""The editor's warnings about shapes in which nobody can be counted."""

from contextlib import suppress

from fisheye_perception.config.room import RoomConfig
from fisheye_perception.detection.mask import Mask
from fisheye_perception.errors import InputError
from fisheye_perception.geometry.image_circle import Circle
from fisheye_perception.occupancy.coverage import find_coverage_gaps


def list_warnings(room: RoomConfig, image_size: tuple[int, int] | None = None) -> list[str]:
    """Return a sentence for each wholly excluded image, and each shape that is not seen.

    `image_size` is that of a single fisheye camera, whose corners are black.
    """
    warnings = []
    for name, camera in room.cameras.items():
        with suppress(InputError):  # the mask file may exist only on the camera's host
            if (mask := Mask.from_config(camera)) and mask.is_empty():
                warnings.append(f"The masks of {name} cover its whole image, so it counts nobody.")
    view = (image_size, Circle.from_image_size(image_size)) if image_size else ()
    return warnings + [gap.message for gap in find_coverage_gaps(room, *view)]
