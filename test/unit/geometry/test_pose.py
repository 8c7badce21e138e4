import numpy as np
import pytest

from fisheye_perception.geometry.pose import Pose, wrap_degrees


@pytest.mark.parametrize(
    ("angles", "floor_point", "optical"),
    [
        ({}, (1, 0, 0), (1, 0, 3)),
        ({}, (0, 1, 0), (0, -1, 3)),
        ({"yaw": 90}, (0, 1, 0), (1, 0, 3)),
        ({"roll": 45}, (0, 3, 0), (0, 0, 18**0.5)),
        ({"pitch": 45}, (-3, 0, 0), (0, 0, 18**0.5)),
    ],
)
def test_to_optical_follows_the_documented_rotations(angles, floor_point, optical):
    actual = Pose((0, 0, 3), **angles).to_optical(np.array(floor_point))
    assert actual == pytest.approx(optical, abs=1e-9)


def test_matrix_is_a_proper_rotation(rng):
    matrix = Pose((0, 0, 3), *rng.uniform(-180, 180, 3)).matrix
    assert matrix @ matrix.T == pytest.approx(np.eye(3))
    assert np.linalg.det(matrix) == pytest.approx(1)


def test_wrap_degrees_preserves_the_direction(rng):
    degrees = rng.uniform(-2000, 2000, 100)
    wrapped = wrap_degrees(degrees)
    assert ((wrapped >= -180) & (wrapped < 180)).all()
    assert np.exp(1j * np.radians(wrapped)) == pytest.approx(np.exp(1j * np.radians(degrees)))
