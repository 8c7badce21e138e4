from pathlib import Path

import pytest
from support.common import read_demo_config

from fisheye_perception.config.loader import parse_room_config
from fisheye_perception.errors import InputError

SQUARE = [[0, 0], [2, 0], [2, 2], [0, 2]]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"zones": {"z": {"floor": [[0, 0], [1, 1], [1, 0], [0, 1]]}}}, r"zones\.z.*intersect"),
        ({"zones": {"z": {"picture": SQUARE}}}, r"zones\.z.*not pixels"),
        ({"zones": {"z": {}}}, r"zones\.z.*`floor`.*`picture`"),
        ({"zones": {"a\nb": {"floor": SQUARE}}}, r"(?s)zones.*name"),
        ({"lines": {"l": {"floor": SQUARE}}}, r"lines\.l.*two different points"),
        ({"zones": {"z": {"floor": SQUARE, "camera": "door"}}}, r"zones\.z.*needs `picture`"),
        (
            read_demo_config() | {"lines": {"l": {"picture": [[0, 0], [1, 1]], "camera": "x"}}},
            r"lines.*'l' has `camera: x`; expected one of camera_1",
        ),
    ],
)
def test_invalid_shape_is_refused_with_its_key(overrides, message):
    with pytest.raises(InputError, match=message):
        parse_room_config({"cameras": {"a": {"source": "a.mp4"}}} | overrides, Path())
