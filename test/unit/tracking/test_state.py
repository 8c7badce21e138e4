import numpy as np
import pytest

from fisheye_perception.tracking.state import NominalGroundPlane


@pytest.mark.parametrize("size", [(1920, 1080), (0, 0)])
def test_ground_plane_maps_every_pixel_there_and_back(rng, size):
    plane, pixels = NominalGroundPlane(size), rng.uniform(-3000, 5000, (100, 2)) @ [1, 1j]
    positions, scales = plane.to_ground(pixels)
    assert np.array(plane.to_image(positions)) == pytest.approx(np.array([pixels, scales]))
