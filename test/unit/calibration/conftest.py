import numpy as np
import pytest

from fisheye_perception.calibration.alignment import FloorTransform
from fisheye_perception.calibration.report import Calibration, Residuals


@pytest.fixture
def true_calibration(demo_room):
    return Calibration(
        {name: camera.lens for name, camera in demo_room.cameras.items()},
        demo_room.poses,
        dict.fromkeys(demo_room.cameras, Residuals(100, 1.0, 0.2, 0.05)),
        np.array([1 + 4j, 9 + 8j, 8 + 1.5j, 3 + 8j, 5 + 5j]),
    )


@pytest.fixture
def transform_randomly(rng):
    """A function that moves some of a calibration's cameras into a random frame."""

    def transform(calibration, scale=1.0, names=None):
        factor = scale * np.exp(1j * rng.uniform(-3, 3))
        poses = {name: calibration.poses[name] for name in names or calibration.poses}
        floor_transform = FloorTransform(factor, complex(*rng.uniform(-9, 9, 2)))
        return floor_transform.transform_calibration(calibration._replace(poses=poses))

    return transform
