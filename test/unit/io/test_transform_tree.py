"""The rules of tf2's buffer_core.cpp and cache.cpp."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation, Slerp
from support import robots

from fisheye_perception.errors import InputError
from fisheye_perception.io.transform_tree import TransformTree


@pytest.fixture
def tree():
    return TransformTree()


def make_message(parent, child, x, timestamp=0):
    matrix = np.eye(4)
    matrix[0, 3] = x
    return robots.make_tf_message(parent, child, matrix, timestamp)


def add_dynamic_transforms(tree, *rows):
    for parent, x, timestamp in rows:
        tree.update(make_message(parent, "lens", x, timestamp), is_static=False)


def lookup_x(tree, timestamp):
    return tree.lookup_transform("map", "lens", timestamp)[0, 3]


def test_lookup_passes_through_common_ancestor_and_ignores_leading_slashes(tree):
    expected = np.eye(4)
    expected[:3] = np.c_[Rotation.from_rotvec([0.3, -2, 1]).as_matrix(), [1, 2, 3]]
    lens_in_earth = robots.FLOOR_IN_MAP @ expected
    tree.update(robots.make_tf_message("earth", "/map", robots.FLOOR_IN_MAP), is_static=True)
    tree.update(robots.make_tf_message("/earth", "lens", lens_in_earth), is_static=True)
    tree.update(make_message("sun", "earth", 9), is_static=False)  # timed out, but unused

    assert tree.lookup_transform("map", "/lens", 1000) == pytest.approx(expected)


@pytest.mark.parametrize("sign", [1, -1])
def test_lookup_interpolates_translation_and_rotation(tree, sign):
    rotations = Rotation.from_rotvec([[0.2, 0, 1], [1.5, -1, 0.3]])
    for timestamp, quaternion in zip((10, 12), rotations.as_quat() * [[1], [sign]], strict=True):
        message = make_message("map", "lens", timestamp, timestamp)
        message.transforms[0].transform.rotation = robots.TYPES["Quaternion"](*quaternion)
        tree.update(message, is_static=False)

    matrix = tree.lookup_transform("map", "lens", 10.5)

    assert matrix[:3, 3] == pytest.approx([10.5, 0, 0])
    assert matrix[:3, :3] == pytest.approx(Slerp([10, 12], rotations)(10.5).as_matrix())


def test_lookup_holds_first_and_last_transform(tree):
    add_dynamic_transforms(tree, ("map", 2, 11), ("map", 1, 10))

    assert [lookup_x(tree, timestamp) for timestamp in (6, 10, 11, 15)] == [1, 1, 2, 2]


def test_new_parent_applies_from_its_stamp(tree):
    tree.update(make_message("map", "rail", 100), is_static=True)
    add_dynamic_transforms(tree, ("map", 1, 10), ("rail", 2, 11))

    assert [lookup_x(tree, timestamp) for timestamp in (10.9, 11)] == [1, 102]


def test_static_and_dynamic_transforms_replace_each_other(tree):
    add_dynamic_transforms(tree, ("map", 1, 10))
    tree.update(make_message("map", "lens", 2, 11), is_static=True)
    assert lookup_x(tree, 10) == 2

    add_dynamic_transforms(tree, ("map", 3, 12))

    assert lookup_x(tree, 11) == 3


def test_transform_replaces_one_of_equal_stamp(tree):
    add_dynamic_transforms(tree, ("map", 1, 10), ("map", 3, 10))

    assert [lookup_x(tree, timestamp) for timestamp in (9, 10, 11)] == [3, 3, 3]


def test_clock_reset_discards_later_transforms(tree):
    add_dynamic_transforms(tree, ("map", 1, 2), ("map", 1, 20), ("map", 7, 1))

    assert lookup_x(tree, 2) == 7


@pytest.mark.parametrize(
    ("parent", "x", "w"), [("lens", 5, 1), ("", 5, 1), ("map", np.nan, 1), ("map", 5, 1.006)]
)
def test_invalid_transform_is_named_but_replaces_no_valid_one(tree, parent, x, w):
    invalid_message = make_message(parent, "lens", x)
    invalid_message.transforms[0].transform.rotation.w = w
    tree.update(invalid_message, is_static=True)
    with pytest.raises(InputError, match=r"ends at `lens`, whose transform needs"):
        lookup_x(tree, 0)

    for message in (make_message("map", "lens", 1), invalid_message):
        tree.update(message, is_static=True)

    assert lookup_x(tree, 0) == 1


def test_lookup_rejects_cycle(tree):
    for parent, child in [("rail", "lens"), ("lens", "rail")]:
        tree.update(make_message(parent, child, 0), is_static=True)

    with pytest.raises(InputError, match="its own ancestor"):
        lookup_x(tree, 0)
