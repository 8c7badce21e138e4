"""What the formats of labeling tools have in common: class names and polygons."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from fisheye_perception.errors import InputError

PERSON_CLASS_NAMES = ("person", "persons", "people", "pedestrian", "human")
_MAX_LISTED_NAMES = 10


def is_person_class(name: str) -> bool:
    """Return whether a class name denotes people."""
    return name.strip().casefold() in PERSON_CLASS_NAMES


def select_person_classes[K](class_names: Mapping[K, str]) -> set[K]:
    """Return the keys of the classes that denote people. Raise InputError if there is none."""
    if keys := {key for key, name in class_names.items() if is_person_class(name)}:
        return keys
    names = ", ".join(map(repr, list(class_names.values())[:_MAX_LISTED_NAMES]))
    raise InputError(
        f"has no class named person; rename the class of people, among: {names or 'no classes'}"
    )


def fit_rotated_box(vertices: ArrayLike) -> list[float]:
    """Return the smallest xywha around x, y, x, y, ... Its height is the longer side."""
    import cv2  # slow to import, and most box files need no polygon

    (x, y), (width, height), angle = cv2.minAreaRect(np.array(vertices, np.float32).reshape(-1, 2))
    if width > height:
        width, height, angle = height, width, angle + 90
    return [x, y, width, height, wrap_box_angle(angle)]


def wrap_box_angle(degrees: float) -> float:
    """Return the equivalent angle of a rectangle in [-90, 90)."""
    return (degrees + 90) % 180 - 90
